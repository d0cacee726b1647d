// The handles of a selected shape: the corners and edges of a box, or the vertices and edge midpoints of a polygon.
// A handle has a `cursor`, and `drag(dx, dy)`, which returns the changed shape.
import { createHandles } from "../canvas/nodes.js";
import {
  containsPoint,
  getDistance,
  getRings,
  isPolygon,
  translateShape,
  withBox,
  withRings,
} from "../canvas/shapes.js";
import { clamp } from "../dom.js";

const COMPASS_LETTERS = { y1: "n", y2: "s", x1: "w", x2: "e" };
const MIN_RING_VERTICES = 3;
// In screen pixels.
const MIN_EDGE_WITH_MIDPOINT = 24;
const MIDPOINT_RADIUS = 2.5;

// Returns `{ ringIndex, index, point }` for each vertex.
function listVertices(shape) {
  return getRings(shape).flatMap((ring, ringIndex) => ring.map((point, index) => ({ ringIndex, index, point })));
}

// Returns the same for the midpoint of each long edge, where `index` is the index at which it would be inserted.
function listMidpoints(shape, pixelSize) {
  return listVertices(shape).flatMap(({ ringIndex, index, point }) => {
    const previous = getRings(shape)[ringIndex].at(index - 1);
    if (getDistance(previous, point) < MIN_EDGE_WITH_MIDPOINT * pixelSize) return [];
    return [
      { ringIndex, index, point: [(previous[0] + point[0]) / 2, (previous[1] + point[1]) / 2], isMidpoint: true },
    ];
  });
}

// Returns the item whose `point` is nearest to the pointer, if that is within its tolerance.
export function findNearest(items, { unclampedPoint, tolerance }) {
  const measure = (item) => getDistance(item.point, unclampedPoint);
  return items.filter((item) => measure(item) <= tolerance).sort((a, b) => measure(a) - measure(b))[0];
}

function spliceRing(shape, { ringIndex, index }, deleteCount, ...points) {
  const rings = getRings(shape);
  return withRings(shape, rings.with(ringIndex, rings[ringIndex].toSpliced(index, deleteCount, ...points)));
}

function findVertexHandle(shape, pointer, { width, height }) {
  const vertex = findNearest([...listVertices(shape), ...listMidpoints(shape, pointer.pixelSize)], pointer);
  if (!vertex) return null;
  const [x, y] = vertex.point;
  return {
    cursor: vertex.isMidpoint ? "copy" : "pointer",
    drag: (dx, dy) =>
      spliceRing(shape, vertex, vertex.isMidpoint ? 0 : 1, [clamp(x + dx, 0, width), clamp(y + dy, 0, height)]),
  };
}

// Returns the name of the coordinate near `value`, if any. The middle half of a small box stays free for moving it.
function findEdge(shape, axis, value, tolerance) {
  const [low, high] = [`${axis}1`, `${axis}2`];
  const inset = Math.min(tolerance, (shape[high] - shape[low]) / 4);
  if (value <= shape[low] + inset) return low;
  return value >= shape[high] - inset ? high : null;
}

function findEdgeHandle(shape, { unclampedPoint: [x, y], tolerance }, imageSize) {
  const edges = [findEdge(shape, "y", y, tolerance), findEdge(shape, "x", x, tolerance)].filter(Boolean);
  if (!edges.length || !containsPoint(shape, [x, y], tolerance)) return null;
  function drag(dx, dy) {
    const box = { ...shape };
    for (const edge of edges) {
      const [offset, limit] = edge.startsWith("x") ? [dx, imageSize.width] : [dy, imageSize.height];
      box[edge] = clamp(shape[edge] + offset, 0, limit);
    }
    return withBox(shape, box, imageSize);
  }
  return { cursor: `${edges.map((edge) => COMPASS_LETTERS[edge]).join("")}-resize`, drag };
}

// Returns the handle of `shape` under `pointer`, if any. The inside of the shape is the handle that moves it.
export function findHandle(shape, pointer, imageSize) {
  const handle = (isPolygon(shape) ? findVertexHandle : findEdgeHandle)(shape, pointer, imageSize);
  if (handle || !containsPoint(shape, pointer.unclampedPoint)) return handle;
  return { cursor: "move", drag: (dx, dy) => translateShape(shape, dx, dy, imageSize) };
}

// Returns `shape` without the vertex under `pointer`, or null if there is none that it can lose.
export function removeVertex(shape, pointer) {
  const vertex = isPolygon(shape) && findNearest(listVertices(shape), pointer);
  return vertex && getRings(shape)[vertex.ringIndex].length > MIN_RING_VERTICES ? spliceRing(shape, vertex, 1) : null;
}

export function createHandleNodes(shape, pixelSize) {
  if (isPolygon(shape)) {
    const midpoints = listMidpoints(shape, pixelSize).map(({ point }) => point);
    return [createHandles(midpoints, pixelSize, MIDPOINT_RADIUS), createHandles(getRings(shape).flat(), pixelSize)];
  }
  const { x1, y1, x2, y2 } = shape;
  const grid = [y1, (y1 + y2) / 2, y2].flatMap((y) => [x1, (x1 + x2) / 2, x2].map((x) => [x, y]));
  return [createHandles(grid.toSpliced(4, 1), pixelSize)]; // without the centre
}
