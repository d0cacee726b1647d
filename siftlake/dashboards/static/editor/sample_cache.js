// Samples that were loaded ahead of time, with their images, so that moving to one takes a single frame.
import { buildUrl, fetchJson, getImageUrl } from "../api.js";

const MAX_SAMPLES = 300;

// Returns a sample of editor_routes.py: as it is stored or, with a `task`, as the editor starts with it.
export function fetchSample({ dataset, label_set }, id, task = "") {
  return fetchJson(buildUrl("editor/sample", { dataset, label_set, sample: id, task }));
}

export class SampleCache {
  #entries = new Map(); // id -> { sample, error }, where both are undefined during loading
  #images = new Map(); // URL -> Image, referenced so that the browser keeps it
  #load;
  #onLoad;

  // `load(id)` returns a sample or a promise of one. `onLoad()` is called when such a promise settles.
  constructor(load, onLoad) {
    this.#load = load;
    this.#onLoad = onLoad;
  }

  // Returns `{ sample, error }`, and starts to load the sample if it is not cached.
  get(id) {
    const entry = this.#entries.get(id) ?? this.#createEntry(id);
    this.#entries.delete(id);
    this.#entries.set(id, entry);
    if (this.#entries.size > MAX_SAMPLES) this.delete(this.#entries.keys().next().value);
    return entry;
  }

  peek(id) {
    return this.#entries.get(id)?.sample;
  }

  delete(id) {
    this.#entries.delete(id);
  }

  clear() {
    this.#entries.clear();
  }

  // Makes the next `get` retry the samples that failed to load.
  clearErrors() {
    for (const [id, { error }] of this.#entries) if (error) this.delete(id);
  }

  prefetch(ids) {
    const urls = ids.flatMap((id) => this.get(id).sample ?? []).map(getImageUrl);
    this.#images = new Map(urls.map((src) => [src, this.#images.get(src) ?? Object.assign(new Image(), { src })]));
  }

  #createEntry(id) {
    const result = this.#load(id);
    if (!(result instanceof Promise)) return { sample: result };
    const entry = {};
    result
      .then(
        (sample) => (entry.sample = sample),
        (error) => (entry.error = error.message),
      )
      .then(this.#onLoad);
    return entry;
  }
}
