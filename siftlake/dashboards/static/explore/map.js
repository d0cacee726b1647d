// The embedding map, from the points of services/map_points.py. Dragging draws a lasso, and a click clears it.
import { clamp, createDiv, createElement } from "../dom.js";
import { createChip, packColour } from "../rendering.js";
import { postExplore } from "./client.js";

const CANVAS_SIDE = 1100;
const MARGIN_FRACTION = 0.02;
const COORDINATE_SCALE = 65535;
const MAX_LASSO_VERTICES = 100;
const LASSO_DECIMALS = 4;
const DIMMED_COLOUR = packColour("#888888", "38");
const LAYERS = { dimmed: 0, uncategorised: 1, coloured: 2 }; // in drawing order

const toCanvasPixels = (coordinate) => (MARGIN_FRACTION + coordinate * (1 - 2 * MARGIN_FRACTION)) * CANVAS_SIDE;

function getLayer(code) {
  if (!(code & 1)) return LAYERS.dimmed;
  return code >> 1 ? LAYERS.coloured : LAYERS.uncategorised;
}

function drawPoints(canvas, fields, legend) {
  const image = new ImageData(CANVAS_SIDE, CANVAS_SIDE);
  const pixels = new Uint32Array(image.data.buffer);
  const radius = clamp(Math.round(420 / Math.sqrt(fields.length)), 1, 7);
  const colours = legend.map(([, colour]) => packColour(colour, "e0"));
  for (const layer of Object.values(LAYERS)) {
    for (let index = 0; index < fields.length; index += 3) {
      const code = fields[index + 2];
      if (getLayer(code) !== layer) continue;
      const colour = layer === LAYERS.dimmed ? DIMMED_COLOUR : colours[code >> 1];
      const x = Math.round(toCanvasPixels(fields[index] / COORDINATE_SCALE));
      const y = Math.round(toCanvasPixels(fields[index + 1] / COORDINATE_SCALE));
      for (let dy = -radius; dy <= radius; dy++) {
        const halfWidth = Math.floor(Math.sqrt(radius * radius + 1 - dy * dy));
        const centre = (y + dy) * CANVAS_SIDE + x;
        pixels.fill(colour, centre - halfWidth, centre + halfWidth + 1);
      }
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawLasso(canvas, vertices) {
  const context = canvas.getContext("2d");
  context.reset();
  for (const vertex of vertices) context.lineTo(...vertex.map(toCanvasPixels));
  context.closePath();
  Object.assign(context, { fillStyle: "#3b82f622", strokeStyle: "#3b82f6", lineWidth: 3 });
  context.fill("evenodd");
  context.stroke();
}

export function createMap(scope, state) {
  const pointCanvas = createElement("canvas", { width: CANVAS_SIDE, height: CANVAS_SIDE });
  const lassoCanvas = createElement("canvas", { width: CANVAS_SIDE, height: CANVAS_SIDE });
  const colourSelect = createElement("select", { ariaLabel: "Colour by", hidden: true });
  const message = createElement("p", {}, "Computing the map");
  const legendBar = createDiv("bar");
  const plotProperties = { className: "plot", title: "Drag a lasso to filter the grid", hidden: true };
  const plot = createElement("div", plotProperties, pointCanvas, lassoCanvas);
  const element = createDiv("map", colourSelect, message, plot, legendBar);
  let draggedVertices, loadedKey;

  function toMapCoordinates(event) {
    const { left, top, width } = lassoCanvas.getBoundingClientRect();
    const offsets = [event.clientX - left, event.clientY - top];
    return offsets.map(
      (offset) => +((offset / width - MARGIN_FRACTION) / (1 - 2 * MARGIN_FRACTION)).toFixed(LASSO_DECIMALS),
    );
  }

  function renderPoints({ points, legend, colour_column }, columns) {
    const text = atob(points);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const fields = new Uint16Array(bytes.buffer);
    drawPoints(pointCanvas, fields, legend);
    const usedIndices = new Set();
    for (let index = 2; index < fields.length; index += 3) usedIndices.add(fields[index] >> 1);
    const usedEntries = legend.filter((_, index) => usedIndices.has(index));
    legendBar.replaceChildren(...usedEntries.map(([name, colour]) => createChip(name, colour)));
    colourSelect.replaceChildren(...columns.map((name) => new Option(`Colour by ${name}`, name)));
    colourSelect.value = colour_column;
    plot.hidden = colourSelect.hidden = fields.length === 0;
    message.textContent = fields.length ? "" : `The map appears once the ${state.fields.unit}s are embedded.`;
  }

  function renderLasso() {
    drawLasso(lassoCanvas, draggedVertices ?? state.fields.lasso.filter(Array.isArray));
  }

  lassoCanvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    lassoCanvas.setPointerCapture(event.pointerId);
    draggedVertices = [toMapCoordinates(event)];
  };
  lassoCanvas.onpointermove = (event) => {
    if (draggedVertices?.push(toMapCoordinates(event))) renderLasso();
  };
  lassoCanvas.onpointerup = () => {
    if (!draggedVertices) return;
    const stride = Math.ceil(draggedVertices.length / MAX_LASSO_VERTICES);
    const lasso = draggedVertices.length > 3 ? draggedVertices.filter((_, index) => index % stride === 0) : [];
    draggedVertices = null;
    state.update({ lasso });
    renderLasso();
  };
  lassoCanvas.onpointercancel = () => {
    draggedVertices = null;
    renderLasso();
  };
  colourSelect.onchange = () => state.update({ colour: colourSelect.value });

  // The points do not depend on the lasso or the sort order, so a change of those requests nothing.
  async function load({ query, version, columns }) {
    const { colour } = state.fields;
    const key = JSON.stringify([{ ...query, lasso: null, sort: null, descending: null }, colour, version]);
    if (element.hidden || key === loadedKey) return;
    loadedKey = key;
    try {
      const response = await postExplore(scope, "map", { query, colour });
      if (key === loadedKey) renderPoints(response, columns);
    } catch (error) {
      message.textContent = error.message;
      loadedKey = null;
    }
  }

  return { element, load, renderLasso };
}
