// Rendering of samples and their annotations. A `sample` is a SamplePreview of services/dataset_view.py.
import { getCropUrl, getThumbnailUrl } from "./api.js";
import { computeUnion, getRings } from "./canvas/shapes.js";
import { clamp, createElement, createSvgElement } from "./dom.js";

export const TRANSPARENT_CLASS_PATTERN = /^(background|void|ignored?|unlabell?ed)$/i;
export const NO_LABELS = { label: null, prediction: null, tags: null, predicted_tags: null }; // hides a tile's chips
const MAX_TILE_TAGS = 4;
const CROP_CONTEXT_RATIO = 1.35; // of a crop's side to its object's longer side
const MIN_CROP_SIDE = 32; // image pixels

// Returns a function from a class name to its CSS colour. An unknown class gets the next unused colour.
export function createColourLookup(classNames, palette) {
  const knownNames = [...classNames];
  return (name) => {
    if (!knownNames.includes(name)) knownNames.push(name);
    return palette[knownNames.indexOf(name) % palette.length];
  };
}

// Converts "#rrggbb" and a two-digit hexadecimal alpha to a little-endian ImageData pixel.
export function packColour(colour, alpha) {
  const [red, green, blue] = colour.match(/\w\w/g);
  return parseInt(`${alpha}${blue}${green}${red}`, 16);
}

// A mask that is only displayed may have its own `colours`, one for each of its `classes`.
export function packMaskColours({ classes, colours }, getColour) {
  return classes.map((name, index) =>
    TRANSPARENT_CLASS_PATTERN.test(name) ? 0 : packColour(colours?.[index] ?? getColour(name), "ff"),
  );
}

// `runs` alternates a class index and a length. Returns `valueByClassIndex[index]` for each pixel, row by row.
export function decodeMask({ width, height, runs }, valueByClassIndex) {
  const values = new Uint16Array(width * height);
  let offset = 0;
  for (let index = 0; index < runs.length; index += 2) {
    const length = runs[index + 1];
    values.fill(valueByClassIndex[runs[index]], offset, offset + length);
    offset += length;
  }
  return values;
}

export function encodeRuns(values) {
  const runs = [];
  for (let start = 0, end = 1; start < values.length; start = end++) {
    while (end < values.length && values[end] === values[start]) end++;
    runs.push(values[start], end - start);
  }
  return runs;
}

// Draws the mask `values` within `bounds`, which is [left, top, right, bottom].
export function drawMask(canvas, values, packedColours, bounds = [0, 0, canvas.width, canvas.height]) {
  const [left, top, right, bottom] = bounds;
  const image = new ImageData(right - left, bottom - top);
  const pixels = new Uint32Array(image.data.buffer);
  let offset = 0;
  for (let y = top; y < bottom; y++) {
    for (let x = left; x < right; x++) pixels[offset++] = packedColours[values[y * canvas.width + x]];
  }
  canvas.getContext("2d").putImageData(image, left, top);
}

export function createChip(name, colour, isPrediction = false) {
  const className = isPrediction ? "chip prediction" : "chip";
  return createElement("span", { className, style: `--colour: ${colour}`, title: name }, name);
}

function getStrokeAttributes({ label, style = {} }, getColour) {
  const dash = style.isDashed ? { "stroke-dasharray": "4 2" } : {};
  return { stroke: style.colour ?? getColour(label), style: `--line-width: ${style.lineWidth ?? 1}`, ...dash };
}

function createBoxRect(box, getColour) {
  const geometry = { x: box.x1, y: box.y1, width: box.x2 - box.x1, height: box.y2 - box.y1 };
  const tooltip = createSvgElement("title", {}, box.style?.caption || box.label);
  return createSvgElement("rect", { ...geometry, ...getStrokeAttributes(box, getColour) }, tooltip);
}

const formatRings = (shape) => getRings(shape).map((ring) => `M${ring.join(" ")}Z`);

function createOutlinePath(shape, getColour) {
  const attributes = { class: "outline", d: formatRings(shape).join(""), color: getColour(shape.label) };
  return createSvgElement("path", { ...attributes, ...getStrokeAttributes(shape, getColour) });
}

// Returns the outline of `shape` with the rest of `sample` dimmed, or its box if it has no outline.
function createCropShapeNodes(shape, { width, height }, getColour) {
  const rings = formatRings(shape);
  if (!rings.length) return [createBoxRect(shape, getColour)];
  return [
    createSvgElement("path", { class: "exterior", d: `M0 0H${width}V${height}H0Z${rings.join("")}` }),
    createSvgElement("path", { d: rings.join(""), ...getStrokeAttributes(shape, getColour) }),
  ];
}

// Returns [left, top, right, bottom] of a square around `shapes`, shifted and cut to lie within the image.
function computeCropBounds(shapes, { width, height }) {
  const { x1, y1, x2, y2 } = computeUnion(shapes);
  const side = Math.ceil(Math.max(MIN_CROP_SIDE, CROP_CONTEXT_RATIO * Math.max(x2 - x1, y2 - y1)));
  const getStart = (centre, length) => clamp(Math.round(centre - side / 2), 0, length - side);
  const [left, top] = [getStart((x1 + x2) / 2, width), getStart((y1 + y2) / 2, height)];
  return [left, top, Math.min(width, left + side), Math.min(height, top + side)];
}

function createCropFrame(sample, getColour) {
  const bounds = computeCropBounds(sample.crop_shapes, sample);
  const [left, top, right, bottom] = bounds;
  const size = { width: right - left, height: bottom - top };
  const nodes = sample.crop_shapes.flatMap((shape) => createCropShapeNodes(shape, sample, getColour));
  const layer = createSvgElement("svg", { viewBox: `${left} ${top} ${size.width} ${size.height}` }, ...nodes);
  return createImageFrame({ ...sample, ...size }, getCropUrl(sample, bounds), layer);
}

// Returns an image that fits its parent. Every other child of the frame is stacked exactly over the image.
export function createImageFrame(sample, url, ...layers) {
  const image = createElement("img", { src: url, alt: sample.path, draggable: false });
  const style = `--ratio: ${sample.width / sample.height}`;
  return createElement("div", { className: "frame", style }, image, ...layers);
}

export function createAnnotationLayers({ mask, boxes, width, height, showsOutlines }, getColour) {
  const layers = [];
  if (mask) {
    const canvas = createElement("canvas", { width: mask.width, height: mask.height });
    drawMask(canvas, decodeMask(mask, [...mask.classes.keys()]), packMaskColours(mask, getColour));
    layers.push(canvas);
  }
  if (boxes?.length) {
    const nodes = boxes.map((box) => (showsOutlines && box.outline ? createOutlinePath : createBoxRect)(box, getColour));
    layers.push(createSvgElement("svg", { viewBox: `0 0 ${width} ${height}` }, ...nodes));
  }
  return layers;
}

function createTileFrame(sample, getColour) {
  if (sample.crop_shapes) return createCropFrame(sample, getColour);
  return createImageFrame(sample, getThumbnailUrl(sample), ...createAnnotationLayers(sample, getColour));
}

// Returns a thumbnail with the sample's annotations, its labels or predictions, and a badge for its flags.
// With `crop_shapes`, it shows only the part of the image around those shapes. `content` replaces the image.
export function createTile(sample, getColour, content = createTileFrame(sample, getColour)) {
  const label = sample.label ?? (sample.drawn ? null : sample.prediction);
  const isPrediction = sample.label == null || sample.source === "model";
  const flags = [sample.split === "excluded" && "excluded", sample.synthetic && "synthetic", sample.issues && "!"];
  const badgeText = flags.filter(Boolean).join(" ");
  const tags = sample.tags ?? sample.predicted_tags ?? [];
  const tagChips = tags.slice(0, MAX_TILE_TAGS).map((tag) => createChip(tag, getColour(tag), !sample.tags));
  const hiddenTagCount = tags.length - tagChips.length;
  const tile = createElement(
    "figure",
    { className: "tile", title: [sample.path, ...tags, ...(sample.issues ?? [])].join("\n") },
    content,
    tags.length > 0 &&
      createElement(
        "div",
        { className: "tile-tags" },
        tagChips,
        hiddenTagCount > 0 && createElement("span", {}, `+${hiddenTagCount}`),
      ),
    label != null && createChip(label, getColour(label), isPrediction),
    badgeText && createElement("span", { className: "badge" }, badgeText),
  );
  tile.dataset.id = sample.id;
  return tile;
}
