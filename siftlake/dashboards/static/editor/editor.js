// The editor of one image's boxes or mask: it connects the editor state to the canvas, the tools and the keys.
import { getArea, getRings, translateShape, withRings } from "../canvas/shapes.js";
import { clamp } from "../dom.js";
import { withUid } from "./annotation.js";
import { createBoxTool } from "./box_tool.js";
import { createBrushTool } from "./brush_tool.js";
import { copyAnnotation, pasteAnnotation } from "./clipboard.js";
import { EditorState } from "./editor_state.js";
import { MaskEdit } from "./mask_edit.js";
import { createObjectList, listMaskRows, listShapeRows } from "./object_list.js";
import { createOutlineTool, MIN_OUTLINE_VERTICES } from "./outline_tool.js";
import { createPromptTool, getOpenShape } from "./prompt_tool.js";
import { createSimilarTool } from "./similar_tool.js";
import { createToolbar, MAX_BRUSH_RADIUS } from "./toolbar.js";

const [BOX, BRUSH, OUTLINE, ERASER, PROMPT, SIMILAR] = ["v", "b", "o", "e", "a", "d"]; // a tool is identified by its key
// The first tool of a task is its default. canvas/image_canvas.js describes a tool. In the editor, it may also have:
// - `activate(selectedShape)`, called by its key, and `resume()`, called if it is the active tool of a new editor
// - `handleKey(key)`, which precedes the editor's, and `listCommands()`, which returns [key, title, isEnabled] entries
const ASSISTED_TOOLS = { [PROMPT]: createPromptTool, [SIMILAR]: createSimilarTool };
const BOX_TOOLS = { [BOX]: createBoxTool, [OUTLINE]: createOutlineTool, ...ASSISTED_TOOLS };
const MASK_TOOLS = {
  [BRUSH]: (context) => createBrushTool(context, { isEraser: false }),
  [OUTLINE]: createOutlineTool,
  [ERASER]: (context) => createBrushTool(context, { isEraser: true }),
  ...ASSISTED_TOOLS,
};
const NUDGE_DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const LONG_NUDGE = 10; // in image pixels
const BRUSH_STEP = 1.25;

// `canvas` must show the sample. `onChange(hasAnnotationChanged)` is called after every change of the editor state.
// `isOpen()` returns false once the editor has been replaced.
export function createEditor({ canvas, history, settings, assistant, getColour, showNotice, isOpen, onChange }) {
  const state = new EditorState(history, settings, (hasAnnotationChanged) => {
    render();
    onChange(hasAnnotationChanged);
  });
  const hasMask = Boolean(state.annotation.mask);
  const context = { state, canvas, assistant, getColour, showNotice, requireClass, closeOutline, addObjects };
  const tools = new Map(
    Object.entries(hasMask ? MASK_TOOLS : BOX_TOOLS).map(([key, create]) => [
      key,
      create({ ...context, isActive: () => isOpen() && settings.toolKey === key }),
    ]),
  );
  const toolbar = createToolbar(state, tools, handleKey);
  const objectList = createObjectList({
    flags: { hidden: settings.hidden, locked: settings.locked },
    setFlag: (flag, ids, isSet) => state.setFlag(flag, ids, isSet),
    onSelect: ({ shape, label }) => (shape ? selectShape(shape) : selectClass(label)),
    getColour,
  });

  function requireClass() {
    if (settings.activeClass == null) showNotice("Add a class first: press N.");
    return settings.activeClass != null;
  }

  // Adds `shapes` as objects, or paints them into the mask, as one undo step that also closes the open outline.
  function addObjects(shapes) {
    if (!hasMask) return state.addShapes(shapes.map(withUid));
    const mergeKey = Symbol();
    for (const [label, classShapes] of Map.groupBy(shapes, ({ label }) => label)) {
      const edit = new MaskEdit(context, label);
      for (const shape of classShapes) edit.paintRings(getRings(shape));
      edit.commit({ mergeKey });
    }
  }

  // Turns the open outline, if any, into a shape or into pixels. Returns false if it encloses nothing.
  function closeOutline() {
    const { openOutline } = state.annotation;
    if (!openOutline) return true;
    const { label, points, prompt } = openOutline;
    const shape = prompt ? getOpenShape(openOutline) : withRings({ label }, [points]);
    if (points?.length < MIN_OUTLINE_VERTICES || getArea(shape) === 0) {
      showNotice("The outline needs three points. Add one, or press Escape to remove it.");
      return false;
    }
    if (prompt) settings.isClassChosen = false;
    addObjects([shape]);
    return true;
  }

  // An assisted outline that the box tool closes stays selected, so that its vertices can be edited.
  function activateTool(toolKey) {
    const { selectedShape, annotation } = state;
    if (!selectTool(toolKey)) return;
    if (toolKey === BOX && annotation.openOutline?.prompt) state.select(state.annotation.boxes.at(-1));
    tools.get(toolKey).activate?.(selectedShape);
  }

  function selectTool(toolKey) {
    if (toolKey === settings.toolKey) return true;
    if (!closeOutline()) return false;
    state.select(null);
    state.changeSettings({ toolKey });
    return true;
  }

  function selectShape(shape) {
    if (!selectTool(BOX)) return;
    state.select(shape);
    canvas.viewport.revealBox(shape);
  }

  function selectClass(label) {
    const { classTarget, annotation } = state;
    Object.assign(settings, { activeClass: label, isClassChosen: true });
    if (classTarget && classTarget.label !== label) state.replaceShape({ ...classTarget, label }, {});
    else if (annotation.openOutline) state.commit({ openOutline: { ...annotation.openOutline, label } });
    else if (settings.toolKey === ERASER && !settings.paintsBehind) selectTool(BRUSH);
    else state.select(null);
  }

  function deleteSelection() {
    const { selectedShape, annotation } = state;
    if (selectedShape) state.commit({ boxes: annotation.boxes.filter((shape) => shape !== selectedShape) });
    else if (annotation.openOutline) {
      const points = annotation.openOutline.points?.slice(0, -1) ?? [];
      state.commit({ openOutline: points.length ? { ...annotation.openOutline, points } : null });
    }
  }

  function nudgeSelection([dx, dy], distance) {
    const shape = translateShape(state.selectedShape, dx * distance, dy * distance, canvas.sample);
    state.replaceShape(shape, { selectedShape: shape, mergeKey: `nudge ${shape.uid}` });
  }

  function resizeBrush(factor, round) {
    state.changeSettings({ brushRadius: clamp(round(settings.brushRadius * factor), 1, MAX_BRUSH_RADIUS) });
  }

  function toggleLock() {
    const id = hasMask ? settings.activeClass : state.selectedShape?.uid;
    if (id != null) state.setFlag("locked", [id], !settings.locked.has(id));
  }

  const commands = new Map([
    ...[...tools.keys()].map((key) => [key, () => activateTool(key)]),
    ["ctrl+z", () => state.undo()],
    ["ctrl+shift+z", () => state.redo()],
    ["ctrl+y", () => state.redo()],
    ["ctrl+c", () => copyAnnotation(context)],
    ["ctrl+v", () => selectTool(hasMask ? BRUSH : BOX) && pasteAnnotation(context)],
    ["delete", deleteSelection],
    ["backspace", deleteSelection],
    ["escape", () => (state.annotation.openOutline ? state.commit({ openOutline: null }) : state.select(null))],
    ["l", toggleLock],
  ]);
  if (hasMask) {
    commands.set("[", () => resizeBrush(1 / BRUSH_STEP, Math.floor));
    commands.set("]", () => resizeBrush(BRUSH_STEP, Math.ceil));
    commands.set("p", () => state.changeSettings({ paintsBehind: !settings.paintsBehind }));
  }

  // Returns whether `key` is one of the editor's keys in its current state.
  function handleKey(key) {
    if (tools.get(settings.toolKey).handleKey?.(key)) return true;
    const direction = state.selectedShape && NUDGE_DIRECTIONS[key.replace("shift+", "")];
    if (direction) nudgeSelection(direction, key.startsWith("shift+") ? LONG_NUDGE : 1);
    else if (key === "enter" && state.annotation.openOutline) closeOutline();
    else if (commands.has(key)) commands.get(key)();
    else return false;
    return true;
  }

  function render() {
    const { annotation, selectedShape } = state;
    if (annotation.openOutline) settings.toolKey = annotation.openOutline.prompt ? PROMPT : OUTLINE;
    canvas.setTool(tools.get(settings.toolKey));
    canvas.setShapes(state.visibleShapes.filter((shape) => shape !== selectedShape || settings.toolKey !== BOX));
    if (!canvas.isDragging) canvas.setMask(annotation.mask, settings.hidden);
    toolbar.render();
    if (hasMask) objectList.render("In this mask", listMaskRows(annotation.mask), settings.activeClass);
    else objectList.render("Objects", listShapeRows(annotation.boxes), selectedShape?.uid);
  }

  settings.toolKey ??= [...tools.keys()][0];
  canvas.toolbar.replaceChildren(...toolbar.elements);
  render();
  tools.get(settings.toolKey).resume?.();
  return { state, objectList: objectList.element, handleKey, selectClass, closeOutline, render };
}
