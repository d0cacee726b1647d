// The one owner of the labeller's position: the order of the samples, the current one, and what is stored for each.
// Whether a sample is done is derived from the WriteLog of writes.js, so a failure or an undo needs no bookkeeping.
import { buildUrl, fetchJson } from "../api.js";
import { fetchSample, SampleCache } from "./sample_cache.js";

const SAMPLE_ACTIONS = ["annotate", "skip", "unusable"];
const LIVE_STATUSES = ["pending", "saved"];
// The first read after a write rebuilds the server's table of samples, so results are loaded ahead in blocks that share
// one rebuild. A block leaves one of the browser's six connections free.
const RESULT_BLOCK_SIZE = 5;
// By task: the field of a sample and of a write that holds the annotation.
const ANNOTATION_FIELDS = { classify: "label", tag: "tags", detect: "boxes", segment: "mask" };

// Returns the id of the one sample that `write` finishes, or undefined for any other write.
function getSampleId({ request: { action, samples } }) {
  return SAMPLE_ACTIONS.includes(action) && samples?.length === 1 ? samples[0] : undefined;
}

export class Session {
  currentId = null; // null after the last sample of the queue
  #data;
  #log;
  #field;
  #onChange;
  #cache;
  #queuedSamples = new Map(); // by id: the server's queue, less the samples that have changed since
  #everQueuedIds = new Set();
  #returnedIds = new Set(); // samples whose write failed or was undone
  #earlierIds = []; // that the annotator finished before this session
  #submittedWrites = [];
  #minimumVersion = -1; // samples from an earlier version of the lake have outdated class names

  // `data` is that of pages/labeller.py. With `results`, the session follows that list instead of the queue.
  constructor(data, log, onChange) {
    this.#log = log;
    this.#field = ANNOTATION_FIELDS[data.task];
    this.#onChange = onChange;
    this.#cache = new SampleCache((id) => this.#loadSample(id), onChange);
    this.currentId = data.edited_id ?? null;
    this.update(data);
  }

  // A ResultWindow of services/result_window.py, or undefined for the queue.
  get results() {
    return this.#data.results;
  }

  get isQueue() {
    return !this.results;
  }

  get doneCount() {
    return new Set(this.#submittedWrites.filter(({ status }) => LIVE_STATUSES.includes(status)).map(getSampleId)).size;
  }

  update(data) {
    const isNewVersion = data.version !== this.#data?.version; // it may bring predictions or another person's labels
    if (isNewVersion && this.#data?.version < this.#minimumVersion) this.#cache.clear();
    this.#data = data;
    this.#queuedSamples = new Map(data.samples.map((sample) => [sample.id, { ...sample, version: data.version }]));
    for (const id of this.#queuedSamples.keys()) {
      if (isNewVersion && id !== this.currentId) this.#cache.delete(id);
      if (this.isQueue) this.#everQueuedIds.add(id);
    }
    this.currentId ??= this.listRemainingIds()[0] ?? null;
  }

  // Makes the next `update` replace every sample that was loaded before now, including the current one.
  expireSamples() {
    this.#minimumVersion = this.#log.version;
  }

  async loadEarlierIds() {
    this.#earlierIds = await fetchJson(buildUrl("editor/finished", { ...this.#data.scope, task: this.#data.task }));
    this.#onChange();
  }

  // Returns the ids of the queue's samples that are not done.
  listRemainingIds() {
    if (!this.isQueue) return [];
    const { version, samples } = this.#data;
    const isAnswered = ({ status, result }) =>
      status === "pending" ||
      (["saved", "conflict"].includes(status) && (result.run ? result.version > version : result.version >= version));
    const doneIds = new Set(this.#log.writes.filter(isAnswered).map(getSampleId));
    return [...new Set([...this.#returnedIds, ...samples.map(({ id }) => id)])].filter((id) => !doneIds.has(id));
  }

  // Returns the ids in the order of the previous and next keys: the finished samples, and then the remaining ones.
  listIds() {
    if (!this.isQueue) return this.results.ids;
    const remainingIds = new Set(this.listRemainingIds());
    const finishedIds = new Set([...this.#earlierIds, ...this.#submittedWrites.map(getSampleId)]);
    return [...finishedIds.difference(remainingIds), ...remainingIds];
  }

  // Returns the id at `offset` (1 or -1) from the current sample, null for the end of the queue, or else undefined.
  findNeighbourId(offset) {
    const ids = this.listIds();
    const remainingIds = this.listRemainingIds();
    const homeId = this.isQueue ? (remainingIds[0] ?? null) : this.#data.edited_id;
    if (this.currentId === null) return offset < 0 ? ids.at(-1) : remainingIds[0];
    const index = ids.indexOf(this.currentId);
    if (index < 0) return homeId; // a video frame or a draft outside the list
    return ids[index + offset] ?? (offset > 0 && this.isQueue && !remainingIds.length ? null : undefined);
  }

  open(id) {
    if (id === undefined) return;
    this.currentId = id;
    this.#cache.clearErrors();
    this.#onChange();
  }

  // Returns `{ sample, error }`. The sample has the annotation of its latest write, even while that is in flight.
  // Its `isStored` is false if the annotation is absent or a prediction.
  getSample(id) {
    const entry = this.#cache.get(id);
    const write = entry.sample && this.#listLiveWrites(id).findLast(({ request }) => request.action === "annotate");
    const isNewer = write && !(write.result?.version <= entry.sample.version);
    if (!isNewer) return entry;
    const annotation = write.request[this.#field];
    if (annotation != null) {
      const state = { isStored: true, has_predicted_boxes: false, proposal: undefined };
      return { sample: { ...entry.sample, [this.#field]: annotation, ...state } };
    }
    if (write.result) this.#invalidate(id); // the log no longer has the annotation
    return this.#cache.get(id);
  }

  getPath(id) {
    return (this.#cache.peek(id) ?? this.#queuedSamples.get(id))?.path;
  }

  listUpcomingSamples(count) {
    const ids = this.listIds();
    const start = this.currentId === null ? ids.length : ids.indexOf(this.currentId) + 1;
    return ids.slice(start, start + count).flatMap((id) => this.#queuedSamples.get(id) ?? this.#cache.peek(id) ?? []);
  }

  prefetch(count, extraIds) {
    const ids = this.listIds();
    const index = ids.indexOf(this.currentId);
    const neighbourIds = index < 0 ? [] : [...ids.slice(index + 1, index + 1 + count), ids[index - 1]];
    this.#cache.prefetch([...neighbourIds, ...extraIds].filter(Boolean));
    if (this.isQueue || index < 0) return;
    const blockEnd = RESULT_BLOCK_SIZE * (2 + Math.floor(index / RESULT_BLOCK_SIZE));
    for (const id of ids.slice(index + 1, blockEnd)) this.#cache.get(id);
  }

  // Returns whether a class label for `sample` corrects another person's label or a review.
  isReview(sample) {
    const isOwnLabel = this.#earlierIds.includes(sample.id) && !this.listRemainingIds().includes(sample.id);
    return sample.review && (!isOwnLabel || sample.source === "review");
  }

  // Writes `fields` for the current sample, and returns the write. The caller then calls `advance`.
  submit(fields) {
    const proposal = this.getSample(this.currentId).sample?.proposal;
    const write = this.#log.submit({ samples: [this.currentId], proposal, ...fields });
    this.#submittedWrites.push(write);
    return write;
  }

  // Moves to `nextId`, which was chosen before the write, or else to the first remaining sample.
  advance(nextId) {
    this.open(nextId ?? (this.isQueue ? (this.listRemainingIds()[0] ?? null) : this.currentId));
  }

  // Undoes the latest write, and shows its sample.
  undo() {
    const write = this.#log.undo();
    if (write) this.open(getSampleId(write));
  }

  // A failed write returns its sample to the queue, but never replaces the image that the user is working on.
  followWrite(write) {
    const id = getSampleId(write);
    const { status, result } = write;
    if (
      id &&
      ["failed", "undoing"].includes(status) &&
      this.#everQueuedIds.has(id) &&
      !this.#listLiveWrites(id).length
    ) {
      this.#returnedIds = new Set([id, ...this.#returnedIds]);
    }
    if (["saved", "conflict"].includes(status)) this.#returnedIds.delete(id);
    const isCachedWithWrite = result?.version <= this.#cache.peek(id)?.version;
    if (id && (status === "conflict" || (status === "undone" && isCachedWithWrite))) this.#invalidate(id);
    this.currentId ??= this.listRemainingIds()[0] ?? null;
    this.#onChange();
  }

  #listLiveWrites(id) {
    return this.#log.writes.filter((write) => getSampleId(write) === id && LIVE_STATUSES.includes(write.status));
  }

  #invalidate(id) {
    this.#cache.delete(id);
    this.#queuedSamples.delete(id);
  }

  #loadSample(id) {
    const { scope, task } = this.#data;
    const withStoredFlag = (sample) => {
      const isPredicted = sample.proposal || (this.#field === "boxes" && sample.has_predicted_boxes);
      const hasAnnotation = sample[this.#field] != null && !isPredicted;
      return { ...sample, isStored: this.#field === "label" ? sample.review : hasAnnotation };
    };
    const queuedSample = this.#queuedSamples.get(id);
    const preview = queuedSample ? withStoredFlag(queuedSample) : fetchSample(scope, id, task).then(withStoredFlag);
    if (this.#field !== "mask") return preview;
    const fullSizeMask = fetchJson(buildUrl("mask", { ...scope, sample: id }));
    return Promise.all([preview, fullSizeMask]).then(([sample, mask]) => ({ ...sample, mask }));
  }
}
