// The one owner of what is being edited: the annotation with its undo history, and the selection.
// Tools and panels read it, change it through its methods, and are redrawn by `onChange`.

const DEFAULT_BRUSH_RADIUS = 12; // in screen pixels
const DEFAULT_MIN_CONFIDENCE = 0.5; // of the similar objects that are shown

// Returns the settings that carry over to the next image. `hidden` and `locked` hold shape uids and mask classes.
export function createToolSettings() {
  return {
    activeClass: undefined,
    toolKey: undefined,
    brushRadius: DEFAULT_BRUSH_RADIUS,
    paintsBehind: false,
    isClassChosen: false, // since the last assisted outline; it then takes precedence over a suggested class
    similarClass: undefined, // the class that the search for similar objects is limited to
    minConfidence: DEFAULT_MIN_CONFIDENCE,
    hidden: new Set(),
    locked: new Set(),
  };
}

export class EditorState {
  #selectedUid = null;
  #isClassTarget = false;
  #onChange;

  // `onChange(hasAnnotationChanged)` is called after every change.
  constructor(history, settings, onChange) {
    this.history = history;
    this.settings = settings;
    this.#onChange = onChange;
  }

  get annotation() {
    return this.history.present;
  }

  get visibleShapes() {
    return (this.annotation.boxes ?? []).filter(({ uid }) => !this.settings.hidden.has(uid));
  }

  get editableShapes() {
    return this.visibleShapes.filter(({ uid }) => !this.settings.locked.has(uid));
  }

  get selectedShape() {
    return this.#selectedUid && this.editableShapes.find(({ uid }) => uid === this.#selectedUid);
  }

  // The shape that a class key relabels: one that was selected by a click, and has not been edited since.
  get classTarget() {
    return this.#isClassTarget ? this.selectedShape : null;
  }

  select(shape) {
    this.#selectedUid = shape?.uid ?? null;
    this.#isClassTarget = true;
    this.#onChange(false);
  }

  // Redraws the editor after a change in the state of a tool.
  refresh() {
    this.#onChange(false);
  }

  changeSettings(changes) {
    Object.assign(this.settings, changes);
    this.#onChange(false);
  }

  // `flag` is "hidden" or "locked".
  setFlag(flag, ids, isSet) {
    for (const id of ids) this.settings[flag][isSet ? "add" : "delete"](id);
    this.#onChange(false);
  }

  // Applies `changes` to the annotation as one undo step, and selects `selectedShape`.
  commit(changes, { selectedShape, mergeKey } = {}) {
    this.history.push({ ...this.annotation, ...changes }, mergeKey);
    this.#selectedUid = selectedShape?.uid ?? null;
    this.#finishChange();
  }

  replaceShape(shape, options = { selectedShape: shape }) {
    this.commit({ boxes: this.annotation.boxes.map((other) => (other.uid === shape.uid ? shape : other)) }, options);
  }

  addShapes(shapes, options) {
    this.commit({ boxes: [...this.annotation.boxes, ...shapes], openOutline: null }, options);
  }

  undo() {
    this.history.undo();
    this.#finishChange();
  }

  redo() {
    this.history.redo();
    this.#finishChange();
  }

  #finishChange() {
    this.#isClassTarget = false;
    this.#onChange(true);
  }
}
