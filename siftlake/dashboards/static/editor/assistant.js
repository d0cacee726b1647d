// The client of assist_routes.py. SAM 2 is loaded, and images are encoded ahead, only once this browser has used it.
import { buildUrl, fetchJson } from "../api.js";
import { toRequestFields } from "./annotation.js";

const STORAGE_KEY = "siftlake uses assistance";
const ASSISTED_TASKS = ["detect", "segment"];
const UPCOMING_SAMPLE_COUNT = 50;

export class Assistant {
  #parameters;
  #log;
  #session;
  #onError;
  #sample = null;
  #preparedKey;
  #preparation = Promise.resolve();

  // `onError(error)` is called if the model cannot be loaded in the background.
  constructor({ scope, task, log, session, onError }) {
    this.#parameters = { ...scope, task };
    this.#log = log;
    this.#session = session;
    this.#onError = onError;
  }

  // Follows the current `sample`.
  update(sample) {
    this.#sample = sample;
    if (ASSISTED_TASKS.includes(this.#parameters.task) && localStorage.getItem(STORAGE_KEY)) this.#prepare();
  }

  enable() {
    localStorage.setItem(STORAGE_KEY, "true");
    this.#prepare();
  }

  // Resolves to `{ candidates, label }` for the members of an OutlineRequest.
  requestOutline(annotation, fields) {
    return this.#request("outline", annotation, fields);
  }

  // Resolves to the shapes, each with a `confidence`, that resemble the finished objects of `label`, or of any class.
  async findSimilar(annotation, label) {
    const { content_hash } = this.#sample;
    await Promise.all(this.#log.writes.map(({ settled }) => settled)); // their objects are examples too
    return this.#request("similar", annotation, { label, content_hash });
  }

  async #request(route, annotation, fields) {
    const body = { content_hash: this.#sample.content_hash, ...toRequestFields(annotation), ...fields };
    this.enable();
    await this.#preparation;
    return this.#post(route, body);
  }

  // Has the server encode the current and the upcoming samples, and read the examples of the latest version.
  #prepare() {
    const samples = [this.#sample, ...this.#session.listUpcomingSamples(UPCOMING_SAMPLE_COUNT)];
    const hashes = samples.map((sample) => sample.content_hash);
    const key = `${this.#log.version} ${hashes}`;
    if (key === this.#preparedKey) return;
    this.#preparedKey = key;
    const send = () => this.#post("prepare", hashes);
    const preparation = (this.#preparation = this.#preparation.then(send));
    preparation.catch((error) => {
      if (preparation !== this.#preparation) return;
      localStorage.removeItem(STORAGE_KEY);
      this.#preparedKey = undefined;
      this.#preparation = Promise.resolve();
      this.#onError(error);
    });
  }

  #post(route, body) {
    return fetchJson(buildUrl(`assist/${route}`, this.#parameters), { method: "POST", body: JSON.stringify(body) });
  }
}
