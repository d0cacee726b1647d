// Outlines an object from clicks or a box, with SAM 2. Until it is closed, the result is the annotation's open outline,
// so each click can be undone and a draft keeps it.
import Konva from "../canvas/konva.js";
import { createGuide, createLabelledShapeNodes } from "../canvas/nodes.js";
import { computeBounds, getArea, getDistance, isInOutline } from "../canvas/shapes.js";
import { MIN_DRAG_DISTANCE } from "./box_tool.js";

const CLICK_RADIUS = 5; // in screen pixels
const CLICK_COLOURS = { true: "#22c55e", false: "#ef4444" };
const SLOW_RESPONSE_MS = 700;

const toCorners = ({ x1, y1, x2, y2 }) => [x1, y1, x2, y2];

export function createPromptTool(context) {
  const { state, canvas, assistant, getColour, showNotice, requireClass, closeOutline, isActive } = context;
  let drag = null; // { origin, box }
  let pendingInputs = []; // `{ point, isNegative }`, `{ box }` or `{}`, which closes the outline; oldest first

  const getOutline = () => state.annotation.openOutline;

  function enqueue(input) {
    pendingInputs.push(input);
    if (pendingInputs.length === 1) processInputs(pendingInputs);
  }

  // Each input depends on the outline from the one before. Replacing `pendingInputs` cancels those in `inputs`.
  async function processInputs(inputs) {
    const isPending = () => isActive() && inputs === pendingInputs;
    const timeout = setTimeout(() => isPending() && showNotice("Waiting for SAM 2…"), SLOW_RESPONSE_MS);
    try {
      for (; inputs.length && isPending(); inputs.shift()) {
        const [input] = inputs;
        if (!input.point) closeOutline();
        if (input.point || input.box) await requestOutline(input, isPending);
      }
    } catch (error) {
      showNotice(error.message);
    }
    inputs.length = 0;
    clearTimeout(timeout);
    if (isActive()) state.refresh();
  }

  async function requestOutline({ point, isNegative, box }, isPending) {
    const outline = getOutline();
    const previous = outline && getOpenShape(outline);
    const click = point && [...point, !(previous && (isNegative || isInOutline(previous, point)))];
    const points = click ? [...(outline?.prompt.points ?? []), click] : [];
    const prompt = { box, ...outline?.prompt, points };
    const { candidates, label } = await assistant.requestOutline(state.annotation, {
      ...prompt,
      previous: previous?.outline,
      view: toCorners(canvas.viewport.getVisibleBox()),
      label: state.settings.activeClass,
    });
    if (!isPending() || getOutline()?.prompt !== outline?.prompt) return;
    showNotice(candidates.length ? "" : "No object was found there.");
    if (!candidates.length) return;
    if (!outline && label != null && !state.settings.isClassChosen) state.settings.activeClass = label;
    const openOutline = { label: getOutline()?.label ?? state.settings.activeClass, prompt, candidates, index: 0 };
    state.commit({ openOutline });
  }

  function cycleCandidates(offset) {
    const { index, candidates } = getOutline();
    const nextIndex = (index + offset + candidates.length) % candidates.length;
    state.commit({ openOutline: { ...getOutline(), index: nextIndex } }, { mergeKey: "cycle" });
  }

  function move({ point, pixelSize }) {
    if (!drag || (!drag.box && getDistance(drag.origin, point) < MIN_DRAG_DISTANCE * pixelSize)) return;
    drag.box = computeBounds([drag.origin, point]);
  }

  // A click on an earlier one adds nothing, so that a double click only closes the outline.
  function release(pointer) {
    if (!drag) return;
    move(pointer);
    const { origin, box } = drag;
    drag = null;
    if (box) return getArea(box) > 0 && enqueue({ box: toCorners(box) });
    const isRepeat = listClicks().some((click) => getDistance(click, origin) < pointer.tolerance);
    if (!isRepeat) enqueue({ point: origin, isNegative: pointer.event.shiftKey });
  }

  // Returns [x, y, isPositive] for each click. `isPositive` is undefined until the click has been processed.
  const listClicks = () => [
    ...(getOutline()?.prompt.points ?? []),
    ...pendingInputs.flatMap(({ point }) => (point ? [point] : [])),
  ];

  function createNodes(pointer, pixelSize) {
    const outline = getOutline();
    const nodes = [];
    if (outline) {
      const caption = `${outline.label} ${outline.index + 1}/${outline.candidates.length}`;
      const shape = { ...getOpenShape(outline), style: { caption } };
      nodes.push(...createLabelledShapeNodes(shape, getColour(outline.label), canvas.viewport, { fillOpacity: 0.3 }));
    }
    const boxes = [drag?.box && toCorners(drag.box), ...pendingInputs.map(({ box }) => box)];
    for (const [x1, y1, x2, y2] of boxes.filter(Boolean)) {
      nodes.push(createGuide(Konva.Rect, { x: x1, y: y1, width: x2 - x1, height: y2 - y1 }));
    }
    for (const [x, y, isPositive] of listClicks()) {
      const style = { fill: CLICK_COLOURS[isPositive] ?? "#888", stroke: "#fff", strokeWidth: 1.5 * pixelSize };
      nodes.push(new Konva.Circle({ x, y, radius: CLICK_RADIUS * pixelSize, ...style }));
    }
    return nodes;
  }

  function handleKey(key) {
    if (key === "enter" && pendingInputs.length) enqueue({});
    else if (key === "escape" && pendingInputs.length) {
      pendingInputs = [];
      state.refresh();
    } else if (["a", "shift+a"].includes(key) && getOutline()) cycleCandidates(key === "a" ? 1 : -1);
    else return false;
    return true;
  }

  return {
    title: "Assist",
    hasCrosshair: true,
    activate: () => assistant.enable(),
    press({ point }) {
      if (requireClass()) drag = { origin: point };
    },
    move,
    release,
    cancel() {
      drag = null;
    },
    doubleClick: () => enqueue({}),
    getCursor: () => (pendingInputs.length ? "progress" : undefined),
    createNodes,
    handleKey,
    listCommands: () =>
      getOutline()
        ? [
            ["a", "Next candidate", getOutline().candidates.length > 1],
            ["enter", "Keep", true],
          ]
        : [],
  };
}

// Returns the shape that an open outline of this tool shows.
export const getOpenShape = ({ label, candidates, index }) => ({ ...candidates[index], label });
