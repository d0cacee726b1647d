// The list of the labeller's keys, which `?` opens.
import { createDiv, createElement } from "../dom.js";

const EDITOR_KEYS = [
  ["O", "Outline: click or trace points, drag one to move it, Enter closes"],
  ["A", "Assist: click an object or drag a box, A for the next candidate, Enter keeps it"],
  ["Click, Shift+click", "Extend an assisted outline, or cut it back from inside or with Shift"],
  ["D", "Find more like the selected object or the finished ones, [ ] for fewer or more"],
  ["Ctrl+Z, Ctrl+Shift+Z", "Undo or redo an edit"],
  ["Ctrl+C, Ctrl+V", "Copy and paste, also to another image"],
  ["Escape", "Cancel a drag, an outline or the selection"],
  ["H, T, C", "Hide the annotations, the class names, the crosshair"],
  ["; '", "Opacity"],
];
const KEYS_BY_TASK = {
  classify: [],
  tag: [
    ["Class key", "Add or remove a tag"],
    ["Delete", "Remove all tags"],
    ["Ctrl+Z, Ctrl+Shift+Z", "Undo or redo an edit"],
  ],
  detect: [
    ["V", "Box: drag to draw, click to select, then drag it or an edge"],
    ["Click, class key", "Change an object's class"],
    ["Arrows, Shift+arrows", "Nudge the selection by 1 or 10 pixels"],
    ["Delete, L", "Delete or lock the selection"],
    ["Double click", "Remove a point of the selected polygon"],
    ...EDITOR_KEYS,
  ],
  segment: [
    ["B, E", "Brush, eraser"],
    ["[ ]", "Brush size"],
    ["P", "Paint behind other classes, and erase only the current class"],
    ["L", "Lock the current class against painting"],
    ...EDITOR_KEYS,
  ],
};
const COMMON_KEYS = [
  ["← →, Page Up/Down", "Previous or next image"],
  [", .", "Previous or next video frame"],
  ["Wheel, pinch, + −, F", "Zoom, fit"],
  ["Right, middle or Space drag", "Pan"],
];

export function createKeyHelp(task) {
  const cells = [...KEYS_BY_TASK[task], ...COMMON_KEYS].flatMap(([keys, action]) => [
    createElement("b", {}, keys),
    createElement("span", {}, action),
  ]);
  const summary = createElement("summary", { onmousedown: (event) => event.preventDefault() }, "Keys (?)");
  return createElement("details", { className: "dropdown key-help" }, summary, createDiv("menu", cells));
}
