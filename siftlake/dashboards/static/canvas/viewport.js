// The mapping between image pixels and screen pixels: screen = image * scale + (x, y).
import { clamp } from "../dom.js";

const FIT_MARGIN = 8; // in screen pixels, so that handles on the image's edge stay visible
const MIN_VISIBLE_SIZE = 48; // screen pixels of the image that a pan leaves in view
const MIN_ZOOM = 0.5; // relative to the fitted scale
const MAX_ZOOM = 8;
const MAX_SCALE = 64; // applies where it exceeds MAX_ZOOM
const FOCUSED_BOX_FRACTION = 0.25; // of the screen's side
const MAX_FOCUS_ZOOM = 6; // relative to the fitted scale, or to 100% if that is larger

export class Viewport {
  scale = 1;
  x = 0;
  y = 0;
  isFitted = true; // a fitted image follows the size of the screen
  #image = { width: 1, height: 1 };
  #screen = { width: 1, height: 1 };
  #focusedBox = null; // follows the size of the screen, until the view is changed
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get #fittedScale() {
    const getRatio = (side) => Math.max(1, this.#screen[side] - 2 * FIT_MARGIN) / this.#image[side];
    return Math.min(getRatio("width"), getRatio("height"));
  }

  setImageSize(width, height) {
    this.#image = { width, height };
    this.fit();
  }

  setScreenSize(width, height) {
    this.#screen = { width, height };
    if (this.#focusedBox) this.focusBox(this.#focusedBox);
    else if (this.isFitted) this.fit();
    else this.panBy(0, 0);
  }

  fit() {
    this.scale = this.#fittedScale;
    this.x = (this.#screen.width - this.#image.width * this.scale) / 2;
    this.y = (this.#screen.height - this.#image.height * this.scale) / 2;
    this.isFitted = true;
    this.#focusedBox = null;
    this.#onChange();
  }

  // Zooms in on `box` until it is large enough to judge. An image in which it already is stays fitted.
  focusBox(box) {
    this.fit();
    const { width, height } = this.#screen;
    const boxScale = FOCUSED_BOX_FRACTION * Math.min(width / (box.x2 - box.x1), height / (box.y2 - box.y1));
    const scale = Math.min(boxScale, MAX_FOCUS_ZOOM * Math.max(1, this.scale));
    if (scale > this.scale) {
      const getOffset = (side, centre) => {
        const excess = this.#screen[side] - this.#image[side] * scale;
        return excess > 0 ? excess / 2 : clamp(this.#screen[side] / 2 - centre * scale, excess, 0);
      };
      const [x, y] = [getOffset("width", (box.x1 + box.x2) / 2), getOffset("height", (box.y1 + box.y2) / 2)];
      Object.assign(this, { scale, x, y, isFitted: false });
    }
    this.#focusedBox = box;
    this.#onChange();
  }

  // Takes the view of `source`, a Viewport of the same image and screen size, without calling `onChange`.
  copyFrom(source) {
    const { scale, x, y, isFitted } = source;
    Object.assign(this, { scale, x, y, isFitted });
    this.#focusedBox = source.#focusedBox;
  }

  panBy(dx, dy) {
    const clampOffset = (offset, side) =>
      clamp(offset, MIN_VISIBLE_SIZE - this.#image[side] * this.scale, this.#screen[side] - MIN_VISIBLE_SIZE);
    this.x = clampOffset(this.x + dx, "width");
    this.y = clampOffset(this.y + dy, "height");
    this.isFitted = false;
    this.#focusedBox = null;
    this.#onChange();
  }

  // Multiplies the scale by `factor`. The image point under the screen point `anchor` does not move.
  zoomBy(factor, anchor = [this.#screen.width / 2, this.#screen.height / 2]) {
    const [imageX, imageY] = this.toImagePoint(anchor);
    const maxScale = Math.max(MAX_SCALE, MAX_ZOOM * this.#fittedScale);
    this.scale = clamp(this.scale * factor, MIN_ZOOM * this.#fittedScale, maxScale);
    this.panBy(anchor[0] - imageX * this.scale - this.x, anchor[1] - imageY * this.scale - this.y);
  }

  // Centres `box` if it is off the screen.
  revealBox({ x1, y1, x2, y2 }) {
    const { width, height } = this.#screen;
    const x = ((x1 + x2) / 2) * this.scale + this.x;
    const y = ((y1 + y2) / 2) * this.scale + this.y;
    if (x < 0 || y < 0 || x > width || y > height) this.panBy(width / 2 - x, height / 2 - y);
  }

  toImagePoint([x, y]) {
    return [(x - this.x) / this.scale, (y - this.y) / this.scale];
  }

  // Returns the part of the image plane that is on the screen.
  getVisibleBox() {
    const [x1, y1] = this.toImagePoint([0, 0]);
    const [x2, y2] = this.toImagePoint([this.#screen.width, this.#screen.height]);
    return { x1, y1, x2, y2 };
  }
}
