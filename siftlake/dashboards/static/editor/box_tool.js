// A drag draws a box and a click selects a shape. Only the selected shape can be moved or resized, so that a new box can
// start inside any other.
import { createLabelledShapeNodes } from "../canvas/nodes.js";
import { computeBounds, containsPoint, getArea, getDistance } from "../canvas/shapes.js";
import { displaySettings } from "../canvas/view_controls.js";
import { withUid } from "./annotation.js";
import { createHandleNodes, findHandle, removeVertex } from "./handles.js";

// In screen pixels.
export const MIN_DRAG_DISTANCE = 4; // a shorter drag is a click
const MIN_BOX_SIDE = 2;
const HIGHLIGHT_OPACITY = 0.15;

export function createBoxTool({ state, canvas, getColour, requireClass }) {
  let drag = null; // { origin: the pointer at the press, handle, shape: the result so far }

  const findSelectedHandle = (pointer) =>
    state.selectedShape && findHandle(state.selectedShape, pointer, canvas.sample);

  // Smallest first, since a large box can be clicked elsewhere.
  function listShapesAt({ unclampedPoint, tolerance }) {
    const shapes = state.editableShapes.filter((shape) => containsPoint(shape, unclampedPoint, tolerance / 2));
    return shapes.sort((a, b) => getArea(a) - getArea(b));
  }

  function move(pointer) {
    if (!drag) return;
    const [dx, dy] = [0, 1].map((axis) => pointer.unclampedPoint[axis] - drag.origin.unclampedPoint[axis]);
    if (!drag.shape && getDistance([0, 0], [dx, dy]) < MIN_DRAG_DISTANCE * pointer.pixelSize) return;
    if (drag.handle) drag.shape = drag.handle.drag(dx, dy);
    else if (requireClass()) {
      drag.shape = { label: state.settings.activeClass, ...computeBounds([drag.origin.point, pointer.point]) };
    }
  }

  function release(pointer) {
    move(pointer);
    const { shape, handle } = drag;
    drag = null;
    if (!shape) return selectAt(pointer, handle);
    const minSide = handle ? 0 : MIN_BOX_SIDE * pointer.pixelSize;
    if (shape.x2 - shape.x1 <= minSide || shape.y2 - shape.y1 <= minSide) return;
    if (handle) state.replaceShape(shape);
    else state.addShapes([withUid(shape)]);
  }

  // A click inside the selected shape passes the selection to the next larger shape there.
  function selectAt(pointer, handle) {
    if (handle && handle.cursor !== "move") return state.select(state.selectedShape);
    const shapes = listShapesAt(pointer);
    state.select(shapes[(shapes.indexOf(state.selectedShape) + 1) % shapes.length]);
  }

  function createHighlight(shape, hasName) {
    const options = { hasName, fillOpacity: HIGHLIGHT_OPACITY, isHighlighted: true };
    return createLabelledShapeNodes(shape, getColour(shape.label), canvas.viewport, options);
  }

  // The selected shape is drawn here, and not with the others, so that a drag redraws only this layer.
  function createNodes(pointer, pixelSize) {
    const nodes = [];
    const selectedShape = (drag?.handle && drag.shape) || state.selectedShape;
    const hoveredShape = pointer && !drag && !findSelectedHandle(pointer) && listShapesAt(pointer)[0];
    if (hoveredShape && pointer.event.pointerType !== "touch") {
      nodes.push(...createHighlight(hoveredShape, true));
    }
    if (drag?.shape && !drag.handle) nodes.push(...createHighlight(drag.shape, displaySettings.showsNames));
    if (selectedShape) {
      nodes.push(...createHighlight(selectedShape, displaySettings.showsNames));
      nodes.push(...createHandleNodes(selectedShape, pixelSize));
    }
    return nodes;
  }

  return {
    title: "Box",
    hasCrosshair: true,
    press(pointer) {
      drag = { origin: pointer, handle: findSelectedHandle(pointer) };
    },
    move,
    release,
    cancel() {
      drag = null;
    },
    doubleClick(pointer) {
      const shape = state.selectedShape && removeVertex(state.selectedShape, pointer);
      if (shape && getArea(shape) > 0) state.replaceShape(shape);
    },
    getCursor: (pointer) => (drag ? drag.handle : findSelectedHandle(pointer))?.cursor,
    createNodes,
  };
}
