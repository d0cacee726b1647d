// Konva nodes in image coordinates whose lines, text and handles keep their size on the screen.
// `pixelSize` is the size of one screen pixel in image pixels.
import Konva from "./konva.js";
import { formatLabel, getRings } from "./shapes.js";

const LINE = { strokeScaleEnabled: false, perfectDrawEnabled: false, shadowForStrokeEnabled: false };
// In screen pixels.
const LINE_WIDTH = 2;
const HANDLE_RADIUS = 4;
const DASH = [6, 4];
const FONT = { fontSize: 12, fontFamily: "sans-serif", padding: 2 };

function getContrastColour(colour) {
  const { r, g, b } = Konva.Util.getRGB(colour);
  return 0.299 * r + 0.587 * g + 0.114 * b > 150 ? "#000" : "#fff";
}

// Returns the box of `shape`, and its outline if it has one. `fillOpacity` is from 0 to 1.
export function createShapeNode(shape, colour, { fillOpacity = 0, isDashed = false, isHighlighted = false } = {}) {
  const { r, g, b } = Konva.Util.getRGB(colour);
  const strokeWidth = LINE_WIDTH * (shape.style?.lineWidth ?? 1);
  const stroke = { ...LINE, stroke: colour, strokeWidth, dash: (shape.style?.isDashed ?? isDashed) ? DASH : undefined };
  const box = { x: shape.x1, y: shape.y1, width: shape.x2 - shape.x1, height: shape.y2 - shape.y1 };
  const rings = getRings(shape);
  if (!rings.length)
    return new Konva.Rect({ ...stroke, ...box, fill: isHighlighted ? `rgba(${r},${g},${b},.15)` : null });
  const outline = new Konva.Shape({
    ...stroke,
    fill: `rgba(${r},${g},${b},${fillOpacity})`,
    fillRule: "evenodd",
    lineJoin: "round",
    sceneFunc(context, node) {
      context.beginPath();
      for (const ring of rings) {
        ring.forEach((point, index) => (index ? context.lineTo(...point) : context.moveTo(...point)));
        context.closePath();
      }
      context.fillStrokeShape(node);
    },
  });
  return new Konva.Group().add(outline, new Konva.Rect({ ...stroke, ...box, strokeWidth: 1, dash: DASH }));
}

// Returns a tag with the shape's class, and its confidence if it is a prediction. See `positionNameTag`.
export function createNameTag(shape, colour) {
  const text = shape.style?.caption ?? formatLabel(shape);
  const textNode = new Konva.Text({ ...FONT, text, fill: getContrastColour(colour), perfectDrawEnabled: false });
  return new Konva.Label().add(new Konva.Tag({ fill: colour, perfectDrawEnabled: false }), textNode);
}

// Puts `tag` above or below the left end of `shape`, but within `visibleBox`. Returns the box that it covers.
export function positionNameTag(tag, shape, visibleBox, pixelSize) {
  const [width, height] = [tag.width() * pixelSize, tag.height() * pixelSize];
  const x1 = Math.max(visibleBox.x1, Math.min(shape.x1 - (LINE_WIDTH / 2) * pixelSize, visibleBox.x2 - width));
  const y1 = shape.style?.isCaptionBelow
    ? Math.min(visibleBox.y2 - height, shape.y2)
    : Math.max(visibleBox.y1, shape.y1 - height);
  tag.setAttrs({ x: x1, y: y1, scaleX: pixelSize, scaleY: pixelSize });
  return { x1, y1, x2: x1 + width, y2: y1 + height };
}

// Returns the node of `shape` and, with `hasName`, its name tag. The other options are those of `createShapeNode`.
export function createLabelledShapeNodes(shape, colour, viewport, { hasName = true, ...options }) {
  const node = createShapeNode(shape, colour, options);
  if (!hasName) return [node];
  const tag = createNameTag(shape, colour);
  positionNameTag(tag, shape, viewport.getVisibleBox(), 1 / viewport.scale);
  return [node, tag];
}

// Returns one node with a square handle at each of `points`.
export function createHandles(points, pixelSize, radius = HANDLE_RADIUS) {
  const half = radius * pixelSize;
  return new Konva.Shape({
    ...LINE,
    fill: "#fff",
    stroke: "#000",
    strokeWidth: 1,
    sceneFunc(context, node) {
      context.beginPath();
      for (const [x, y] of points) context.rect(x - half, y - half, 2 * half, 2 * half);
      context.fillStrokeShape(node);
    },
  });
}

// Returns a light line on a dark one, which is visible on any image. `NodeClass` is a Konva shape class.
export function createGuide(NodeClass, attributes, colour = "#fff") {
  return new Konva.Group().add(
    new NodeClass({ ...LINE, ...attributes, stroke: "#0008", strokeWidth: 3, lineJoin: "round" }),
    new NodeClass({ ...LINE, ...attributes, stroke: colour, strokeWidth: 1.25, lineJoin: "round" }),
  );
}
