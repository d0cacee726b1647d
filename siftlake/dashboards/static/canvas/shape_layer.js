// The Konva layer with an image's shapes and overlays. While many shapes are panned, it shifts its last drawing instead
// of redrawing in every frame.
import Konva from "./konva.js";
import { ShapeGroup } from "./shape_group.js";

const MAX_SHAPES_PER_FRAME = 100;
const PAN_PAUSE_MS = 80; // after which the shapes that came into view are drawn
const OUTLINE_FILL_RATIO = 0.5; // of the opacity setting

export class ShapeLayer {
  node = new Konva.Layer({ listening: false });
  #groups = new Set();
  #lastDrawing = null; // { x, y, scale, shapeCount }, or null if it is out of date
  #redrawTimeout;

  // Returns a ShapeGroup above the existing ones. Call `invalidate` after changing its shapes.
  addGroup(options) {
    const group = new ShapeGroup(options);
    this.#groups.add(group);
    this.node.add(group.node);
    return group;
  }

  removeGroup(group) {
    this.#groups.delete(group);
    group.node.destroy();
  }

  invalidate() {
    this.#lastDrawing = null;
  }

  // `style` has `getColour`, `opacity` and `showsNames`.
  render(viewport, style) {
    const drawing = this.#lastDrawing;
    clearTimeout(this.#redrawTimeout);
    if (drawing?.scale !== viewport.scale || drawing.shapeCount <= MAX_SHAPES_PER_FRAME)
      return this.#draw(viewport, style);
    this.#shiftDrawing(viewport.x - drawing.x, viewport.y - drawing.y);
    this.#redrawTimeout = setTimeout(() => this.#draw(viewport, style), PAN_PAUSE_MS);
  }

  #draw(viewport, { getColour, opacity, showsNames }) {
    const { x, y, scale } = viewport;
    const visibleBox = viewport.getVisibleBox();
    const style = {
      getColour,
      showsNames,
      visibleBox,
      pixelSize: 1 / scale,
      fillOpacity: opacity * OUTLINE_FILL_RATIO,
    };
    let shapeCount = 0;
    for (const group of this.#groups) shapeCount += group.update(style);
    this.node.setAttrs({ x, y, scaleX: scale, scaleY: scale }).drawScene();
    this.#shiftDrawing(0, 0);
    this.#lastDrawing = { x, y, scale, shapeCount };
  }

  #shiftDrawing(dx, dy) {
    this.node.getNativeCanvasElement().style.translate = `${Math.round(dx)}px ${Math.round(dy)}px`;
  }
}
