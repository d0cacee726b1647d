// The browser's side of `POST /lake/write`: the state of every write, and a mirror of the server's undo stack.
//
// A write is { id, request, status, result, error, settled }. `request` and `result` are the WriteRequest and the
// WriteResult of writes/schema.py, and `settled` resolves to the write when its latest request ends. `status` is:
// - "pending", then "saved", "conflict" (every sample was rejected) or "failed";
// - "undoing", then "undone", or "saved" again if the undo failed;
// - "discarded" for a failed write that was dismissed or replaced.
import { fetchJson } from "./api.js";

export { createWriteStatus } from "./write_status.js";

const MAX_RETAINED_ANNOTATIONS = 50; // saved writes that keep their boxes or mask

// At module level, so that writes continue, in order, after their component is removed.
const logsByScope = new Map();
let requestQueue = Promise.resolve();

addEventListener("beforeunload", (event) => {
  if ([...logsByScope.values()].some((log) => log.hasUnsavedWork())) event.preventDefault();
});

// Returns the log of `data.scope`, updated with the writes that the server lists in the component's `data`.
export function getWriteLog(data) {
  const key = JSON.stringify(data.scope);
  if (!logsByScope.has(key)) logsByScope.set(key, new WriteLog(data.scope));
  logsByScope.get(key).merge(data);
  return logsByScope.get(key);
}

// `crypto.randomUUID` is unavailable on a plain HTTP origin other than localhost.
const createRequestId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const listRejectedIds = ({ result }) => [...(result?.conflicts ?? []), ...(result?.outranked ?? [])];

function hasSample(write, sampleId) {
  write.sampleIds ??= new Set(write.request.samples);
  return write.sampleIds.has(sampleId);
}

class WriteLog {
  writes = []; // oldest first
  version = -1; // the latest version of the lake that the server has reported
  classes; // as of `classesVersion`; see classes.js
  lastMessage = "";
  draftKeys = new Set();
  #classesVersion = -1;
  #listeners = new Set();

  constructor(scope) {
    this.scope = scope;
  }

  merge({ version, writes, classes }) {
    this.#updateClasses(classes, version);
    if (version < this.version) return;
    this.version = version;
    const changedWrites = writes.map((entry) => this.#mergeEntry(entry)).filter(Boolean);
    if (!changedWrites.length) return;
    const getOrder = (write) => write.result?.version ?? Number.MAX_SAFE_INTEGER;
    this.writes.sort((first, second) => getOrder(first) - getOrder(second));
    // The caller is in the middle of its own update.
    queueMicrotask(() => changedWrites.forEach((write) => this.#notify(write)));
  }

  submit(request) {
    const write = { id: createRequestId(), request };
    for (const failed of this.writes.filter(({ status }) => status === "failed")) {
      if (failed.request.samples?.every((id) => hasSample(write, id))) failed.status = "discarded";
    }
    const expired = this.writes.at(-MAX_RETAINED_ANNOTATIONS);
    if (expired?.status === "saved") expired.request = { ...expired.request, boxes: undefined, mask: undefined };
    this.writes.push(write);
    return this.retry(write);
  }

  // Sends `write` under its own request id, so the server applies it at most once.
  retry(write) {
    this.writes = [...this.writes.filter((other) => other !== write), write];
    return this.#enqueue(write, "pending", async () => {
      try {
        write.result = await this.#post({ request_id: write.id, ...write.request });
      } catch (error) {
        write.error = error.message;
        return "failed";
      }
      const isRejected = listRejectedIds(write).length > 0;
      this.lastMessage = isRejected ? "" : write.result.message; // a rejection is listed as a problem instead
      return isRejected && !write.result.run ? "conflict" : "saved";
    });
  }

  // Repeats `write` for the samples or objects that it did not change, over the change or the review that prevented it.
  overrule(write) {
    this.dismiss(write);
    return this.submit({
      ...write.request,
      [write.request.objects ? "objects" : "samples"]: listRejectedIds(write),
      version: write.result.version,
      review: true,
    });
  }

  dismiss(write) {
    if (write.status === "failed") write.status = "discarded";
    else if (write.error) write.error = undefined;
    else write.isDismissed = true;
    this.#notify(write);
  }

  // Returns the latest write that stored something or may yet do so.
  findUndoTarget() {
    return this.writes.findLast(({ status, result }) => status === "pending" || (status === "saved" && result.run));
  }

  undo(write = this.findUndoTarget()) {
    if (!write) return undefined;
    // Requests run in order, so the result of `write` is known by the time that this callback runs.
    return this.#enqueue(write, "undoing", async () => {
      if (!write.result) return "failed";
      if (!write.result.run) {
        this.lastMessage = "Nothing was stored, so nothing was undone.";
        return "undone";
      }
      try {
        write.undoRequestId ??= createRequestId();
        const result = await this.#post({ request_id: write.undoRequestId, action: "undo", run: write.result.run });
        this.lastMessage = result.message;
        write.undoRequestId = undefined;
        return "undone";
      } catch (error) {
        write.error = error.message;
        return "saved";
      }
    });
  }

  findLatest(sampleId) {
    return this.writes.findLast((write) => hasSample(write, sampleId));
  }

  // Returns the writes that failed, whose undo failed, or that left samples unchanged against the user's intention.
  listProblems() {
    return this.writes.filter(
      (write) =>
        ["failed", "saved", "conflict"].includes(write.status) &&
        (write.error || (!write.isDismissed && listRejectedIds(write).length > 0)),
    );
  }

  isBusy() {
    return this.writes.some(({ status }) => status === "pending" || status === "undoing");
  }

  hasUnsavedWork() {
    return this.isBusy() || this.draftKeys.size > 0 || this.writes.some(({ status }) => status === "failed");
  }

  setUnsavedDraft(key, isUnsaved) {
    if (this.draftKeys.has(key) === isUnsaved) return;
    this.draftKeys[isUnsaved ? "add" : "delete"](key);
    this.#notify(undefined);
  }

  // Calls `callback(write)` after each change to a write, until `root` is removed from the document.
  // With `includeDrafts`, it is also called, without a write, when the unsaved drafts change.
  subscribe(root, callback, { includeDrafts = false } = {}) {
    this.#listeners.add({ root, callback, includeDrafts, wasConnected: root.isConnected });
  }

  #notify(write) {
    for (const listener of [...this.#listeners]) {
      if (listener.wasConnected && !listener.root.isConnected) this.#listeners.delete(listener);
      else if (write || listener.includeDrafts) listener.callback(write);
      listener.wasConnected ||= listener.root.isConnected;
    }
  }

  // Returns the write if `entry`, which is from the server, is new or has changed its status.
  #mergeEntry(entry) {
    let write = this.writes.find(({ id }) => id === entry.id);
    if (write && (write.status === entry.status || ["pending", "undoing"].includes(write.status))) return undefined;
    if (write) {
      Object.assign(write, { status: entry.status, result: write.result ?? entry.result, error: undefined });
    } else {
      write = { ...entry };
      write.settled = Promise.resolve(write);
      this.writes.push(write);
    }
    this.lastMessage = "";
    return write;
  }

  // Runs `send` after all earlier requests. It resolves to the status that follows `status`.
  #enqueue(write, status, send) {
    Object.assign(write, { status, error: undefined });
    const settled = requestQueue.then(send).then((finalStatus) => {
      if (write.settled === settled) write.status = finalStatus; // otherwise its undo is already queued
      this.#notify(write);
      return write;
    });
    write.settled = settled;
    requestQueue = settled.catch(reportError);
    this.#notify(write);
    return write;
  }

  async #post(fields) {
    const body = JSON.stringify({ ...this.scope, ...fields });
    const result = await fetchJson("/lake/write", { method: "POST", body });
    this.version = Math.max(this.version, result.version);
    this.#updateClasses(result.classes, result.version);
    return result;
  }

  #updateClasses(classes, version) {
    if (!classes || version <= this.#classesVersion) return;
    this.classes = classes;
    this.#classesVersion = version;
  }
}
