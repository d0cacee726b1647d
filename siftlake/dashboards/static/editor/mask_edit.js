// One change to the mask. It paints into the canvas's pixel buffer, and reaches the editor state only on `commit`.
import { computeBounds, createRowTest } from "../canvas/shapes.js";
import { clamp } from "../dom.js";
import { encodeRuns } from "../rendering.js";

const UNPAINTED = 0;

export class MaskEdit {
  #state;
  #canvas;
  #mask;
  #value;
  #isWritable; // by pixel value
  #hasChanged = false;

  // Paints `label`, or erases if that is null. Hidden and locked classes are never overwritten. With `paintsBehind`,
  // painting fills only unpainted pixels, and erasing removes only the active class.
  constructor({ state, canvas }, label) {
    const { hidden, locked, paintsBehind, activeClass } = state.settings;
    const { mask } = state.annotation;
    const classes = [...new Set([...mask.classes, label ?? mask.classes[UNPAINTED]])];
    const onlyWritableClass = label === null ? activeClass : classes[UNPAINTED];
    if (hidden.has(label)) state.setFlag("hidden", [label], false);
    this.#state = state;
    this.#canvas = canvas;
    this.#mask = { ...mask, classes };
    this.#value = label === null ? UNPAINTED : classes.indexOf(label);
    this.#isWritable = classes.map(
      (name) => !hidden.has(name) && !locked.has(name) && (!paintsBehind || name === onlyWritableClass),
    );
    canvas.setMask(this.#mask, hidden, canvas.mask.values);
  }

  paintSegment(start, end, radius) {
    const [x1, y1] = start;
    const [dx, dy] = [end[0] - x1, end[1] - y1];
    const squaredLength = dx ** 2 + dy ** 2 || 1;
    this.#paintRegion(computeBounds([start, end]), radius, (y) => (x) => {
      const projection = clamp(((x - x1) * dx + (y - y1) * dy) / squaredLength, 0, 1);
      return (x - x1 - projection * dx) ** 2 + (y - y1 - projection * dy) ** 2 <= radius ** 2;
    });
  }

  paintRings(rings) {
    this.#paintRegion(computeBounds(rings.flat()), 0, createRowTest(rings));
  }

  // Stores the pixels, and closes the open outline, as one undo step. An edit that changes neither is dropped.
  commit(options) {
    const { annotation, settings } = this.#state;
    const { values } = this.#canvas.mask;
    const mask = this.#hasChanged ? { ...this.#mask, runs: encodeRuns(values) } : annotation.mask;
    this.#canvas.setMask(mask, settings.hidden, values);
    if (this.#hasChanged || annotation.openOutline) this.#state.commit({ mask, openOutline: null }, options);
  }

  cancel() {
    this.#canvas.setMask(this.#state.annotation.mask, this.#state.settings.hidden);
  }

  // Paints each writable pixel within `padding` of `bounds` whose centre satisfies `testRow(y)(x)`.
  #paintRegion(bounds, padding, testRow) {
    const { width, height } = this.#mask;
    const { values } = this.#canvas.mask;
    const left = Math.max(0, Math.floor(bounds.x1 - padding));
    const top = Math.max(0, Math.floor(bounds.y1 - padding));
    const right = Math.min(width, Math.ceil(bounds.x2 + padding));
    const bottom = Math.min(height, Math.ceil(bounds.y2 + padding));
    for (let y = top; y < bottom; y++) {
      const isInside = testRow(y + 0.5);
      for (let x = left, offset = y * width + left; x < right; x++, offset++) {
        if (values[offset] === this.#value || !this.#isWritable[values[offset]] || !isInside(x + 0.5)) continue;
        values[offset] = this.#value;
        this.#hasChanged = true;
      }
    }
    if (right > left && bottom > top) this.#canvas.mask.redraw([left, top, right, bottom]);
  }
}
