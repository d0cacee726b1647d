// The one owner of unsaved annotations. A draft is `{ path, version, text }`: the sample's path, the version of the lake
// on which it was started, and the serialised annotation. Drafts are kept in localStorage, so they survive a reload.
import { parseAnnotation, renameAnnotationClass, serialiseAnnotation, toRequestFields } from "./annotation.js";
import { History } from "./history.js";

const MAX_HISTORIES = 20;

const storesByPrefix = new Map();

// Returns the drafts of one annotator for one task of one label set.
export function getDraftStore(lakeId, task, log) {
  const prefix = `siftlake-draft ${JSON.stringify([lakeId, log.scope, task])} `;
  if (!storesByPrefix.has(prefix)) storesByPrefix.set(prefix, new DraftStore(prefix, log));
  return storesByPrefix.get(prefix);
}

class DraftStore {
  drafts = new Map(); // by sample id
  #histories = new Map(); // by sample id, least recently opened first
  #submittedDrafts = new WeakMap(); // by write, for its undo
  #prefix;
  #log;

  constructor(prefix, log) {
    this.#prefix = prefix;
    this.#log = log;
    for (const [key, json] of Object.entries(localStorage)) {
      if (key.startsWith(prefix)) this.set(key.slice(prefix.length), JSON.parse(json));
    }
    log.subscribe(document.body, (write) => this.#followWrite(write)); // a write can end after its page is left
  }

  // Returns false if the browser's storage is full. The draft then lasts only until the page is reloaded.
  set(sampleId, draft) {
    this.drafts.set(sampleId, draft);
    this.#log.setUnsavedDraft(this.#prefix + sampleId, true);
    try {
      localStorage.setItem(this.#prefix + sampleId, JSON.stringify(draft));
      return true;
    } catch {
      localStorage.removeItem(this.#prefix + sampleId);
      return false;
    }
  }

  delete(sampleId) {
    this.drafts.delete(sampleId);
    localStorage.removeItem(this.#prefix + sampleId);
    this.#log.setUnsavedDraft(this.#prefix + sampleId, false);
  }

  renameClass(oldName, newName) {
    for (const [sampleId, draft] of this.drafts) {
      this.set(sampleId, { ...draft, text: renameAnnotationClass(draft.text, oldName, newName) });
    }
  }

  // Returns the undo history of the sample's draft, or of `storedAnnotation` if it has none.
  openHistory(sampleId, storedAnnotation) {
    const text = this.drafts.get(sampleId)?.text ?? serialiseAnnotation(storedAnnotation);
    let history = this.#histories.get(sampleId);
    if (!history || serialiseAnnotation(history.present) !== text) {
      history = new History(storedAnnotation);
      if (this.drafts.has(sampleId)) history.push(parseAnnotation(text));
    }
    this.#histories.delete(sampleId);
    this.#histories.set(sampleId, history);
    if (this.#histories.size > MAX_HISTORIES) this.#histories.delete(this.#histories.keys().next().value);
    return history;
  }

  // Records that `write` ends the sample's draft, whether it stores that draft or skips the sample.
  attachToWrite(write) {
    this.#submittedDrafts.set(write, this.drafts.get(write.request.samples[0]));
  }

  // A draft ends when its write is confirmed, and returns when that write is undone.
  #followWrite(write) {
    const { samples, boxes, mask, tags } = write.request;
    if (samples?.length !== 1) return;
    const draft = this.drafts.get(samples[0]);
    const submittedDraft = this.#submittedDrafts.get(write);
    if (write.status === "undoing" && submittedDraft && !draft) this.set(samples[0], submittedDraft);
    if (write.status !== "saved" || !draft) return;
    const isStored = () =>
      JSON.stringify(toRequestFields(JSON.parse(draft.text))) === JSON.stringify({ boxes, mask, tags });
    if (draft === submittedDraft || (!JSON.parse(draft.text).openOutline && isStored())) this.delete(samples[0]);
  }
}
