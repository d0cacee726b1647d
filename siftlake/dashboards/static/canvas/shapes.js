// The geometry of a shape: `{ label, x1, y1, x2, y2, outline }` in image pixels, as in formats/annotations/schema.py.
// `outline` is a COCO segmentation as JSON, or null. Shapes are immutable; a point is [x, y].
// A shape that is only displayed may have a `style`, with any of `colour`, `isDashed`, `lineWidth` (relative to the
// default), `caption` (in place of its class; an empty one is not drawn) and `isCaptionBelow`.
import { clamp } from "../dom.js";
import { decodeColumns, encodeColumns, traceRings } from "./rle.js";

const ringsByShape = new WeakMap();

const roundCoordinate = (value) => Math.round(value * 100) / 100;
const toPoints = (ring) => Array.from({ length: ring.length / 2 }, (_, index) => ring.slice(2 * index, 2 * index + 2));

export const getArea = (box) => (box.x2 - box.x1) * (box.y2 - box.y1);
export const getDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);
export const isPolygon = (shape) => shape.outline?.startsWith("[") && getRings(shape).length > 0;

// Returns the class, followed by the confidence if there is one.
export const formatLabel = ({ label, confidence }) =>
  confidence == null ? label : `${label} ${Math.round(100 * confidence)}%`;

export function containsPoint(box, [x, y], padding = 0) {
  return x >= box.x1 - padding && x <= box.x2 + padding && y >= box.y1 - padding && y <= box.y2 + padding;
}

// Returns a function of y that returns whether (x, y) is inside `rings`, by the even-odd rule, as a function of x.
export function createRowTest(rings) {
  const edges = rings.flatMap((ring) => ring.map((point, index) => [...ring.at(index - 1), ...point]));
  return (y) => {
    const crossings = edges
      .filter(([, y1, , y2]) => y1 > y !== y2 > y)
      .map(([x1, y1, x2, y2]) => x1 + ((y - y1) * (x2 - x1)) / (y2 - y1));
    return (x) => crossings.reduce((isInside, crossing) => isInside !== x < crossing, false);
  };
}

export const isInOutline = (shape, [x, y]) => createRowTest(getRings(shape))(y)(x);

export function computeBounds(points) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => roundCoordinate(point[axis])));
  return { x1: Math.min(...xs), y1: Math.min(...ys), x2: Math.max(...xs), y2: Math.max(...ys) };
}

// Returns the smallest box that contains all of `boxes`.
export const computeUnion = (boxes) =>
  computeBounds(
    boxes.flatMap(({ x1, y1, x2, y2 }) => [
      [x1, y1],
      [x2, y2],
    ]),
  );

// Returns the outline as a list of closed rings, each a list of points. A plain box has none.
export function getRings(shape) {
  if (!ringsByShape.has(shape)) {
    const outline = JSON.parse(shape.outline ?? "[]");
    ringsByShape.set(shape, (Array.isArray(outline) ? outline : traceRings(decodeColumns(outline))).map(toPoints));
  }
  return ringsByShape.get(shape);
}

// Returns `shape` with the polygons `rings` and their bounding box. `native` holds a COCO area, which no longer applies.
export function withRings(shape, rings) {
  const outline = JSON.stringify(rings.map((ring) => ring.flat().map(roundCoordinate)));
  return { ...shape, ...computeBounds(rings.flat()), outline, native: null };
}

function resampleRle(rle, from, to, { width, height }) {
  const sourceColumns = decodeColumns(rle);
  const columns = new Map();
  for (let x = Math.max(0, Math.floor(to.x1)); x < Math.min(width, to.x2); x++) {
    const ys = sourceColumns.get(Math.floor(mapPoint([x + 0.5, 0], to, from)[0])) ?? [];
    const mappedYs = ys.map((y) => clamp(Math.round(mapPoint([0, y], from, to)[1]), 0, height));
    columns.set(x, mappedYs);
  }
  return encodeColumns(columns, [height, width]);
}

function mapPoint([x, y], from, to) {
  return [
    to.x1 + ((x - from.x1) * (to.x2 - to.x1)) / (from.x2 - from.x1),
    to.y1 + ((y - from.y1) * (to.y2 - to.y1)) / (from.y2 - from.y1),
  ];
}

// Returns `shape` with the corners of `box`, in either order, and with its outline mapped onto them.
export function withBox(shape, { x1, y1, x2, y2 }, imageSize) {
  const box = computeBounds([
    [x1, y1],
    [x2, y2],
  ]);
  let outline = null;
  if (isPolygon(shape)) {
    const rings = getRings(shape).map((ring) => ring.map((point) => mapPoint(point, shape, box)));
    outline = withRings(shape, rings).outline;
  } else if (getRings(shape).length && getArea(box) > 0) {
    outline = JSON.stringify(resampleRle(JSON.parse(shape.outline), shape, box, imageSize));
  }
  return { ...shape, ...box, outline, native: null };
}

// Returns `shape` shifted by the offset, but no further than the edge of the image.
export function translateShape(shape, offsetX, offsetY, imageSize) {
  const dx = clamp(offsetX, -shape.x1, imageSize.width - shape.x2);
  const dy = clamp(offsetY, -shape.y1, imageSize.height - shape.y2);
  return withBox(shape, { x1: shape.x1 + dx, y1: shape.y1 + dy, x2: shape.x2 + dx, y2: shape.y2 + dy }, imageSize);
}
