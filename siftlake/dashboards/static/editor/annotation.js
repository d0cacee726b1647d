// The immutable value that the editor changes: `{ boxes, mask, openOutline }`.
// - `boxes` are the shapes of canvas/shapes.js. Each has a `uid`, which lasts through edits and is never stored.
// - `mask` is a RunLengthMask of media/mask.py, whose first class is that of the unpainted pixels.
// - `openOutline` is `{ label, points }` while a polygon is being drawn, or `{ label, prompt, candidates, index }` while
//   prompt_tool.js shows `candidates[index]`.
// The members that do not apply are null. For the task tag, it also has `tags`, a sorted list of names.

let lastUid = 0;

export const withUid = (shape) => ({ ...shape, uid: ++lastUid });

function createMask(storedMask, { width, height }, backgroundClass) {
  const classes = [...new Set([backgroundClass, ...(storedMask?.classes ?? [])])];
  const runs = storedMask?.runs.map((value, index) => (index % 2 ? value : classes.indexOf(storedMask.classes[value])));
  return { width, height, runs: runs ?? [0, width * height], classes };
}

// Returns the annotation that `sample` starts with. `backgroundClass` is undefined for a task with boxes.
export function createAnnotation(sample, backgroundClass) {
  if (backgroundClass === undefined) return { boxes: (sample.boxes ?? []).map(withUid), mask: null, openOutline: null };
  return { boxes: null, mask: createMask(sample.mask, sample, backgroundClass), openOutline: null };
}

// Returns the annotation that `sample` starts with for the task tag: its stored tags, or else the suggested ones.
export function createTagAnnotation(sample) {
  return { boxes: null, mask: null, openOutline: null, tags: (sample.tags ?? sample.suggested_tags ?? []).toSorted() };
}

export function serialiseAnnotation(annotation) {
  return JSON.stringify(annotation, (name, value) => (name === "uid" ? undefined : value));
}

export function parseAnnotation(text) {
  const annotation = JSON.parse(text);
  return { ...annotation, boxes: annotation.boxes?.map(withUid) ?? null };
}

// Returns a serialised annotation in which the class `oldName` is called `newName`.
export function renameAnnotationClass(text, oldName, newName) {
  const rename = (name) => (name === oldName ? newName : name);
  const { boxes, mask, openOutline, tags } = JSON.parse(text);
  const renameShape = (shape) => ({ ...shape, label: rename(shape.label) });
  return JSON.stringify({
    boxes: boxes && boxes.map(renameShape),
    mask: mask && { ...mask, classes: mask.classes.map(rename) },
    openOutline: openOutline && renameShape(openOutline),
    tags: tags && [...new Set(tags.map(rename))].sort(),
  });
}

// Returns the fields of the request that stores `annotation`.
export function toRequestFields(annotation) {
  const { boxes, mask, tags } = JSON.parse(serialiseAnnotation(annotation));
  if (tags) return { tags };
  return mask ? { mask } : { boxes };
}
