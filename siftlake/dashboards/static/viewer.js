// One sample on the canvas, with its objects. The arrow keys move through `results.ids` without waiting for the page,
// which learns the id of the displayed sample from `selection`.
// `options` may have the `models` whose predictions are shown at first, and a shape to `highlight` in the first sample.
import { createImageCanvas } from "./canvas/image_canvas.js";
import { addKeyHandler, createButton, createDiv, createElement, mountComponent, updateChildren } from "./dom.js";
import { createObjectList, listMaskRows, listShapeRows } from "./editor/object_list.js";
import { fetchSample, SampleCache } from "./editor/sample_cache.js";
import { createScrubber } from "./editor/scrubber.js";
import { OUTCOMES } from "./predictions/comparison.js";
import { MODEL_LETTERS } from "./predictions/model_controls.js";
import { createComparisonPanes } from "./predictions/panes.js";
import { createColourLookup } from "./rendering.js";

const KEY_OFFSETS = { arrowleft: -1, pageup: -1, arrowright: 1, pagedown: 1 };
const PREFETCH_OFFSETS = [1, -1, 2];
const HIGHLIGHT_MARGIN = 0.08; // of the shape's longer side

// Returns a light frame around `shape`.
function createHighlight({ x1, y1, x2, y2 }) {
  const margin = HIGHLIGHT_MARGIN * Math.max(x2 - x1, y2 - y1);
  const style = { colour: "#ffffff", lineWidth: 1.5, caption: "" };
  return { x1: x1 - margin, y1: y1 - margin, x2: x2 + margin, y2: y2 + margin, style };
}

// Returns the rows of the object list for a pane's shapes. A shape's `uid` does not depend on the threshold.
function listComparisonRows({ boxes }, index, comparisons) {
  const prefix = comparisons.length > 1 ? `${MODEL_LETTERS[index]}: ` : "";
  return (boxes ?? []).map((shape) => {
    shape.uid = JSON.stringify([index, shape.box_index, shape.label, shape.x1, shape.y1, shape.x2, shape.y2]);
    const confidence = shape.confidence == null ? "" : ` ${Math.round(100 * shape.confidence)}%`;
    const { title = "", colour } = OUTCOMES[shape.outcome] ?? {};
    return { id: shape.uid, label: shape.label, detail: prefix + title + confidence, colour, shape };
  });
}

function createViewer(root, initialComponent) {
  let component = initialComponent;
  let currentId = component.data.sample.id;
  let resultIndex = component.data.results.ids.indexOf(currentId); // the last result shown, also during scrubbing
  let shownSample, shapes, getColour;
  let selectedRow; // of the object list: a shape to show alone, or the class to which a mask's errors are limited
  const { models: initialChoices = [], highlight } = component.data.options;
  const highlights = new Map(highlight ? [[currentId, createHighlight(highlight)]] : []);
  const hidden = new Set(); // shape uids and mask classes
  const canvas = createImageCanvas();
  const panes = createComparisonPanes(canvas, initialChoices, render);
  const loadSample = (id) =>
    id === component.data.sample.id ? component.data.sample : fetchSample(component.data.scope, id);
  const cache = new SampleCache(loadSample, render);
  const scrubber = createScrubber(openSample, (error) => canvas.showMessage(error.message));
  const objectList = createObjectList({
    flags: { hidden },
    setFlag(flag, ids, isSet) {
      for (const id of ids) hidden[isSet ? "add" : "delete"](id);
      render();
    },
    onSelect(row) {
      selectedRow = row.id === selectedRow?.id ? undefined : row;
      if (selectedRow?.shape) canvas.viewport.revealBox(selectedRow.shape);
      render();
    },
    getColour: (label) => getColour(label),
  });
  root.append(createDiv("main", panes.element, scrubber.element), objectList.element);

  const getResultId = (offset) => component.data.results.ids[resultIndex + offset];
  const move = (offset) => getResultId(offset) && openSample(getResultId(offset));

  function openSample(id) {
    currentId = id;
    if (component.data.results.ids.includes(id)) resultIndex = component.data.results.ids.indexOf(id);
    cache.clearErrors();
    render();
  }

  function showSample(sample) {
    const hasMoved = shownSample && sample.id !== shownSample.id;
    shownSample = sample;
    shapes = (sample.boxes ?? []).map((shape, index) => ({ ...shape, uid: `${sample.id} ${index}` }));
    if (selectedRow?.shape) selectedRow = undefined;
    canvas.showSample(sample, (label) => getColour(label));
    if (hasMoved) component.setStateValue("selection", sample.id);
  }

  function renderNavigation() {
    const { offset, total_count: totalCount } = component.data.results;
    const position = `${(offset + resultIndex + 1).toLocaleString("en")} of ${totalCount.toLocaleString("en")}`;
    updateChildren(canvas.toolbar, [resultIndex, canvas.sample?.path], () => [
      createButton(null, "←", () => move(-1), { ariaLabel: "Previous image", disabled: !getResultId(-1) }),
      createButton(null, "→", () => move(1), { ariaLabel: "Next image", disabled: !getResultId(1) }),
      createElement("small", { className: "position" }, [position, canvas.sample?.path].filter(Boolean).join(": ")),
    ]);
  }

  function renderAnnotations(sample) {
    const maskRows = sample.mask ? listMaskRows(sample.mask) : [];
    const selectedClass = maskRows.find(({ id }) => id === selectedRow?.id)?.label;
    const { canvases, comparisons } = panes.update(component.data, sample, selectedClass);
    const shapeRows = comparisons.length ? comparisons.flatMap(listComparisonRows) : listShapeRows(shapes);
    const selectedShape = shapeRows.find(({ id }) => id === selectedRow?.id)?.shape;
    canvases.forEach((paneCanvas, index) => {
      const { boxes, mask } = comparisons[index] ?? { boxes: shapes, mask: sample.mask };
      const isShown = (shape) => (boxes.includes(selectedShape) ? shape === selectedShape : !hidden.has(shape.uid));
      if (paneCanvas.sample !== sample) paneCanvas.showSample(sample, (label) => getColour(label));
      paneCanvas.setShapes([...(boxes ?? []).filter(isShown), highlights.get(sample.id)].filter(Boolean));
      paneCanvas.setMask(mask ?? null, hidden);
    });
    const rows = [...shapeRows, ...maskRows];
    // With a model, the list stays while its overlay loads, so that the canvas keeps its size.
    objectList.element.hidden = !rows.length && !(comparisons.length && shapes.length);
    objectList.render(maskRows.length && !shapeRows.length ? "In this mask" : "Objects", rows, selectedRow?.id);
  }

  function render() {
    const { sample, error } = cache.get(currentId);
    scrubber.update(component.data.scope, (sample ?? shownSample)?.video, currentId);
    if (error) canvas.showMessage(`This sample cannot be opened. ${error}`);
    const isNewSample = sample && sample.id !== shownSample?.id;
    if (sample && (sample !== shownSample || !canvas.sample)) showSample(sample);
    renderNavigation();
    if (!sample) return;
    renderAnnotations(sample);
    if (isNewSample && highlights.has(sample.id)) canvas.viewport.focusBox(highlights.get(sample.id));
    if (getResultId(1)) panes.prefetch(component.data, getResultId(1));
    cache.prefetch(
      [...PREFETCH_OFFSETS.map(getResultId), scrubber.getFrameId(1), scrubber.getFrameId(-1)].filter(Boolean),
    );
  }

  addKeyHandler(root, (key) => {
    if (key in KEY_OFFSETS) move(KEY_OFFSETS[key]);
    return key in KEY_OFFSETS || scrubber.handleKey(key) || canvas.handleKey(key);
  });

  return (newComponent) => {
    if (newComponent.data.version !== component.data.version) cache.delete(newComponent.data.sample.id);
    component = newComponent;
    getColour = createColourLookup(component.data.class_names, component.data.palette);
    render();
  };
}

export default (component) => mountComponent(component, (root) => createViewer(root, component));
