// Paints or erases the mask with a round brush, whose radius is in screen pixels.
import Konva from "../canvas/konva.js";
import { createGuide } from "../canvas/nodes.js";
import { MaskEdit } from "./mask_edit.js";

const MIN_RADIUS = 0.71; // in image pixels: half a diagonal, so that a stroke always covers a pixel centre

export function createBrushTool(context, { isEraser }) {
  const { state, getColour, requireClass } = context;
  let stroke = null; // { edit, lastPoint }

  const getRadius = (pixelSize) => Math.max(MIN_RADIUS, state.settings.brushRadius * pixelSize);

  function move({ unclampedPoint, pixelSize }) {
    if (!stroke) return;
    stroke.edit.paintSegment(stroke.lastPoint, unclampedPoint, getRadius(pixelSize));
    stroke.lastPoint = unclampedPoint;
  }

  function endStroke(method) {
    stroke?.edit[method]();
    stroke = null;
  }

  return {
    title: isEraser ? "Erase" : "Brush",
    press(pointer) {
      if (!isEraser && !requireClass()) return;
      const edit = new MaskEdit(context, isEraser ? null : state.settings.activeClass);
      stroke = { edit, lastPoint: pointer.unclampedPoint };
      move(pointer);
    },
    move,
    release: () => endStroke("commit"),
    cancel: () => endStroke("cancel"),
    createNodes(pointer, pixelSize) {
      if (!pointer) return [];
      const [x, y] = pointer.unclampedPoint;
      const { activeClass } = state.settings;
      const colour = isEraser || activeClass == null ? undefined : getColour(activeClass);
      return [createGuide(Konva.Circle, { x, y, radius: getRadius(pixelSize) }, colour)];
    },
  };
}
