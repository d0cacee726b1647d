// Copy and paste of shapes and masks, also between images.
import { translateShape, withBox } from "../canvas/shapes.js";
import { withUid } from "./annotation.js";

const PASTE_OFFSET = 12; // in screen pixels, for a copy that would lie exactly on a shape

let content = null; // { boxes, mask, width, height }

const isSameBox = (a, b) => ["x1", "y1", "x2", "y2"].every((name) => Math.abs(a[name] - b[name]) < 0.01);

// Copies the mask, the selected shape, or else every visible shape.
export function copyAnnotation({ state, canvas, showNotice }) {
  const { mask } = state.annotation;
  const boxes = state.selectedShape ? [state.selectedShape] : state.visibleShapes;
  if (!mask && !boxes.length) return;
  content = { boxes, mask, width: canvas.sample.width, height: canvas.sample.height };
  showNotice(mask ? "Copied the mask." : `Copied ${boxes.length} ${boxes.length === 1 ? "object" : "objects"}.`);
}

function pasteMask({ state, canvas, showNotice }) {
  const isSameSize = content.width === canvas.sample.width && content.height === canvas.sample.height;
  if (isSameSize) state.commit({ mask: content.mask });
  else showNotice(`The copied mask is ${content.width}×${content.height}, which is not this image's size.`);
}

const getTrackId = (shape) => JSON.parse(shape.attributes ?? "{}").track_id;

// A track has one object in each frame, so a copy beside its original is a new object.
function withUniqueTrack(shape, otherShapes) {
  const { track_id: trackId, ...attributes } = JSON.parse(shape.attributes ?? "{}");
  const isTaken = trackId !== undefined && otherShapes.some((other) => getTrackId(other) === trackId);
  return isTaken ? { ...shape, attributes: JSON.stringify(attributes) } : shape;
}

// Shapes keep their position relative to the size of the image.
function pasteShapes({ state, canvas }) {
  const { sample } = canvas;
  const [scaleX, scaleY] = [sample.width / content.width, sample.height / content.height];
  const offset = PASTE_OFFSET / canvas.viewport.scale;
  const shapes = content.boxes.map((source) => {
    const box = { x1: source.x1 * scaleX, y1: source.y1 * scaleY, x2: source.x2 * scaleX, y2: source.y2 * scaleY };
    let shape = withBox(source, box, sample);
    const [dx, dy] = [shape.x1 + shape.x2 < sample.width, shape.y1 + shape.y2 < sample.height].map((isBeforeCentre) =>
      isBeforeCentre ? offset : -offset,
    );
    while (state.annotation.boxes.some((other) => isSameBox(other, shape))) {
      const shiftedShape = translateShape(shape, dx, dy, sample);
      if (isSameBox(shiftedShape, shape)) break;
      shape = shiftedShape;
    }
    return withUid(withUniqueTrack(shape, state.annotation.boxes));
  });
  state.addShapes(shapes, { selectedShape: shapes.length === 1 ? shapes[0] : null });
}

export function pasteAnnotation(context) {
  const hasMask = Boolean(context.state.annotation.mask);
  if (!content || Boolean(content.mask) !== hasMask) context.showNotice("There is nothing to paste. Ctrl+C copies.");
  else if (hasMask) pasteMask(context);
  else pasteShapes(context);
}
