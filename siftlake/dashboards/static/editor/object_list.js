// The list of an image's objects, or of its mask's classes, with a hide and a lock toggle for each.
import { createButton, createDiv, createElement, createSvgElement, updateChildren } from "../dom.js";
import { createChip } from "../rendering.js";

const EYE = "M1.5 8Q8 0 14.5 8Q8 16 1.5 8ZM6.2 8a1.8 1.8 0 1 0 3.6 0a1.8 1.8 0 1 0 -3.6 0";
const PADLOCK_BODY = "M3.5 7.5h9v6.5h-9Z";
// `paths` are the icons for the cleared and the set flag.
const FLAGS = {
  hidden: { verb: "Hide", paths: [EYE, `${EYE}M2.5 13.5L13.5 2.5`] },
  locked: {
    verb: "Lock",
    paths: [`${PADLOCK_BODY}M5.5 7.5V4a2.5 2.5 0 0 1 5 0`, `${PADLOCK_BODY}M5.5 7.5V5a2.5 2.5 0 0 1 5 0v2.5`],
  },
};

// Returns a row, `{ id, label, detail, shape }`, for each shape.
export function listShapeRows(shapes) {
  return shapes.map((shape) => {
    const detail = `${Math.round(shape.x2 - shape.x1)}×${Math.round(shape.y2 - shape.y1)}`;
    return { id: shape.uid, label: shape.label, detail, shape };
  });
}

// Returns a row for each class that has pixels in `mask`.
export function listMaskRows({ runs, classes, width, height }) {
  const pixelCounts = classes.map(() => 0);
  for (let index = 0; index < runs.length; index += 2) pixelCounts[runs[index]] += runs[index + 1];
  const formatShare = (count) => `${((100 * count) / (width * height)).toFixed(1)}%`;
  const rows = classes.map((label, index) => ({ id: label, label, detail: formatShare(pixelCounts[index]) }));
  return rows.filter((_, index) => pixelCounts[index]);
}

// `flags` maps "hidden", and optionally "locked", to a Set of row ids. `setFlag(flag, ids, isSet)` changes one.
export function createObjectList({ flags, setFlag, onSelect, getColour }) {
  const header = createDiv("object-row header");
  const body = createDiv("object-rows");
  let rowsById = new Map();
  let elementsById = new Map();
  let revealedId;

  const areAllSet = (flag, ids) => ids.length > 0 && ids.every((id) => flags[flag].has(id));
  const getFlagValues = (ids) => Object.keys(flags).map((flag) => areAllSet(flag, ids));

  function createToggles(getIds, name) {
    return Object.keys(flags).map((flag) => {
      const isSet = areAllSet(flag, getIds());
      const path = createSvgElement("path", { d: FLAGS[flag].paths[Number(isSet)] });
      const title = `${FLAGS[flag].verb} ${name}`;
      const properties = { className: "toggle", title, ariaLabel: title, ariaPressed: String(isSet) };
      const icon = createSvgElement("svg", { viewBox: "0 0 16 16" }, path);
      return createButton(null, icon, () => setFlag(flag, getIds(), !isSet), properties);
    });
  }

  // A row's own `colour` replaces that of its class.
  function renderRow({ id, label, detail, colour = getColour(label) }, isSelected) {
    const element = elementsById.get(id) ?? createDiv("object-row");
    element.classList.toggle("active", isSelected);
    updateChildren(element, [label, detail, colour, getFlagValues([id])], () => [
      createButton(null, [createChip(label, colour), createElement("small", {}, detail)], () =>
        onSelect(rowsById.get(id)),
      ),
      ...createToggles(() => [id], label),
    ]);
    return element;
  }

  function render(title, rows, selectedId) {
    rowsById = new Map(rows.map((row) => [row.id, row]));
    elementsById = new Map(rows.map((row) => [row.id, renderRow(row, row.id === selectedId)]));
    const getAllIds = () => [...rowsById.keys()];
    updateChildren(header, [title, rows.length, getFlagValues(getAllIds())], () => [
      createElement("b", {}, `${title} (${rows.length})`),
      ...createToggles(getAllIds, "all"),
    ]);
    const elements = [...elementsById.values()];
    const currentElements = new Set(elements);
    for (const child of [...body.children]) if (!currentElements.has(child)) child.remove();
    elements.forEach(
      (element, index) => body.children[index] === element || body.insertBefore(element, body.children[index]),
    );
    if (selectedId !== revealedId) revealRow(elementsById.get(selectedId));
    revealedId = selectedId;
  }

  // Scrolls only the list, since scrolling the page would move the image under the pointer.
  function revealRow(element) {
    if (!element) return;
    const { offsetTop, offsetHeight } = element;
    body.scrollTop = Math.max(offsetTop + offsetHeight - body.clientHeight, Math.min(body.scrollTop, offsetTop));
  }

  return { element: createDiv("object-list", header, body), render };
}
