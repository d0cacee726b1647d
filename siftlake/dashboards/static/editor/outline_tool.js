// Draws a polygon. A click adds a vertex, a drag from a vertex moves it, and any other drag traces freehand.
// The open polygon is part of the annotation, so it can be undone and survives a reload.
import Konva from "../canvas/konva.js";
import { createGuide, createHandles } from "../canvas/nodes.js";
import { getDistance } from "../canvas/shapes.js";
import { MIN_DRAG_DISTANCE } from "./box_tool.js";
import { findNearest } from "./handles.js";

export const MIN_OUTLINE_VERTICES = 3;
const FREEHAND_SPACING = 12; // in screen pixels

export function createOutlineTool({ state, getColour, requireClass, closeOutline }) {
  let drag = null; // { origin, vertexIndex, points: the result so far, hasMoved }

  const getPoints = () => state.annotation.openOutline?.points ?? [];
  const getLabel = () => state.annotation.openOutline?.label ?? state.settings.activeClass;
  const isClosable = () => getPoints().length >= MIN_OUTLINE_VERTICES;

  function findVertexIndex(pointer) {
    const vertices = getPoints().map((point, index) => ({ point, index }));
    return findNearest(vertices, pointer)?.index;
  }

  function press(pointer) {
    if (!state.annotation.openOutline && !requireClass()) return;
    const vertexIndex = findVertexIndex(pointer);
    const points = vertexIndex === undefined ? [...getPoints(), pointer.point] : getPoints();
    drag = { origin: pointer.point, vertexIndex, points };
  }

  function move({ point, pixelSize }) {
    if (!drag) return;
    drag.hasMoved ||= getDistance(drag.origin, point) >= MIN_DRAG_DISTANCE * pixelSize;
    if (drag.vertexIndex !== undefined) {
      if (drag.hasMoved) drag.points = drag.points.with(drag.vertexIndex, point);
    } else if (getDistance(drag.points.at(-1), point) >= FREEHAND_SPACING * pixelSize) drag.points.push(point);
  }

  function release() {
    if (!drag) return;
    const { points, vertexIndex, hasMoved } = drag;
    drag = null;
    if (points !== getPoints()) state.commit({ openOutline: { label: getLabel(), points } });
    else if (vertexIndex === 0 && !hasMoved && isClosable()) closeOutline();
  }

  function createNodes(pointer, pixelSize) {
    const points = drag?.points ?? getPoints();
    if (!points.length) return [];
    const previewPoints = pointer && !drag ? [...points, pointer.point] : points;
    const line = createGuide(Konva.Line, { points: previewPoints.flat() }, getColour(getLabel()));
    const fill = new Konva.Line({ points: previewPoints.flat(), closed: true, fill: `${getColour(getLabel())}33` });
    return [fill, line, createHandles(points, pixelSize)];
  }

  return {
    title: "Outline",
    hasCrosshair: true,
    press,
    move,
    release,
    cancel() {
      drag = null;
    },
    doubleClick: () => isClosable() && closeOutline(),
    getCursor: (pointer) => (findVertexIndex(pointer) === undefined ? undefined : "pointer"),
    createNodes,
  };
}
