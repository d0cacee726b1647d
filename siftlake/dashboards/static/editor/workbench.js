// Shows one sample on the canvas and, for tags, boxes and masks, keeps an editor and the sample's draft in step.
import { createAnnotation, createTagAnnotation, serialiseAnnotation, toRequestFields } from "./annotation.js";
import { createEditor } from "./editor.js";
import { createToolSettings } from "./editor_state.js";
import { createTagEditor } from "./tag_editor.js";

// By task: how to create the editor, and the annotation that it starts with from a sample and the class names.
const EDITORS = {
  tag: { create: createTagEditor, getAnnotation: createTagAnnotation },
  detect: { create: createEditor, getAnnotation: (sample) => createAnnotation(sample) },
  segment: { create: createEditor, getAnnotation: (sample, names) => createAnnotation(sample, names[0]), hasMask: true },
};

const settingsByDraftStore = new WeakMap(); // so that the tool and the class survive a visit to another page

export class Workbench {
  sample = null; // null while nothing can be labelled
  editor = null;
  hasEdits = false; // since the sample was opened
  #context;
  #storedAnnotation;
  #storedText;
  #annotationSource = [];

  // `context` has `canvas`, `task`, `drafts`, `classPanel`, `assistant`, `showNotice(text)`, `onImageShown()` and
  // `onChange()`.
  constructor(context) {
    this.#context = context;
    if (!settingsByDraftStore.has(context.drafts)) settingsByDraftStore.set(context.drafts, createToolSettings());
    this.settings = settingsByDraftStore.get(context.drafts);
  }

  get draft() {
    return this.#context.drafts.drafts.get(this.sample?.id);
  }

  // Whether the editor's annotation differs from the one that the sample has.
  get isModified() {
    return Boolean(this.editor && this.draft && this.draft.text !== this.#storedText);
  }

  // The editor is replaced only if the sample or its stored annotation has changed.
  open(sample) {
    const { canvas, task, classPanel, onImageShown } = this.#context;
    const source = [sample.id, sample.boxes, sample.mask, task === "tag" && JSON.stringify(sample.tags)];
    const isSameSample = sample.id === this.sample?.id;
    this.sample = sample;
    if (isSameSample && source.every((value, index) => value === this.#annotationSource[index])) return;
    this.#annotationSource = source;
    this.hasEdits = false;
    canvas.showSample({ ...sample, boxes: null, mask: null }, classPanel.getColour, onImageShown);
    if (task in EDITORS) this.#openEditor(EDITORS[task]);
  }

  // Leaves the image on the screen, but accepts no input for it.
  close() {
    this.sample = this.editor = null;
    this.#context.canvas.setTool(null);
  }

  // Renames a class in the drafts and the tool settings, unless `oldName` is still a class. Call `open` afterwards.
  renameClass(oldName, newName) {
    if (this.#context.classPanel.getNames().includes(oldName)) return;
    this.#context.drafts.renameClass(oldName, newName);
    if (this.settings.activeClass === oldName) this.settings.activeClass = newName;
    this.close();
  }

  // Returns to the stored annotation, as a step that can be undone.
  discardDraft() {
    this.editor.state.commit(this.#storedAnnotation);
    this.#context.drafts.delete(this.sample.id);
  }

  // Returns the annotation fields of a write, or null if the open outline cannot be closed.
  finishAnnotation() {
    return this.editor.closeOutline() ? toRequestFields(this.editor.state.annotation) : null;
  }

  #openEditor({ create, getAnnotation, hasMask }) {
    const { canvas, drafts, classPanel, assistant, showNotice, onChange } = this.#context;
    const classNames = classPanel.getNames();
    if (!classNames.includes(this.settings.activeClass)) this.settings.activeClass = classNames[hasMask ? 1 : 0];
    this.#storedAnnotation = getAnnotation(this.sample, classNames);
    this.#storedText = serialiseAnnotation(this.#storedAnnotation);
    const editor = create({
      canvas,
      assistant,
      isOpen: () => this.editor === editor,
      history: drafts.openHistory(this.sample.id, this.#storedAnnotation),
      settings: this.settings,
      getColour: classPanel.getColour,
      showNotice,
      onChange: (hasAnnotationChanged) => {
        if (hasAnnotationChanged) this.#updateDraft();
        onChange();
      },
    });
    this.editor = editor;
  }

  #updateDraft() {
    const { drafts, showNotice } = this.#context;
    const { id, path, version } = this.sample;
    const text = serialiseAnnotation(this.editor.state.annotation);
    this.hasEdits = true;
    if (text === this.#storedText) drafts.delete(id);
    else if (!drafts.set(id, { path, version: this.draft?.version ?? version, text })) {
      showNotice("The browser's storage is full, so this draft will not survive a reload. Save it with Enter.");
    }
  }
}
