// A mask over the image, at the mask's own resolution. The browser scales it, so panning and zooming redraw nothing.
import { createElement } from "../dom.js";
import { decodeMask, drawMask, packMaskColours } from "../rendering.js";

export class MaskLayer {
  element = createElement("canvas", { className: "mask", hidden: true });
  values = null; // an index into `mask.classes` for each pixel, row by row
  #mask = null;
  #colours = [];

  // `mask` is a RunLengthMask of media/mask.py, or null. `values` is its decoded form, if the caller has that.
  show(mask, getColour, hiddenClasses, values) {
    const colours = (mask ? packMaskColours(mask, getColour) : []).map((colour, index) =>
      hiddenClasses?.has(mask.classes[index]) ? 0 : colour,
    );
    const isDrawn = (mask === this.#mask || (values && values === this.values)) && this.#hasColours(colours);
    if (mask !== this.#mask) this.values = values ?? (mask && decodeMask(mask, [...mask.classes.keys()]));
    this.#mask = mask;
    this.#colours = colours;
    this.element.hidden = !mask;
    if (!mask || isDrawn) return;
    Object.assign(this.element, { width: mask.width, height: mask.height });
    this.redraw();
  }

  // Draws `values` after a change within `bounds`, which is [left, top, right, bottom].
  redraw(bounds) {
    drawMask(this.element, this.values, this.#colours, bounds);
  }

  // Appended classes have no pixels yet, so they need no redraw.
  #hasColours(colours) {
    return this.#colours.every((colour, index) => colour === colours[index]);
  }
}
