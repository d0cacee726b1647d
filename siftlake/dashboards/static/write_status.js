// The display of a WriteLog of writes.js: the undo button, the save state, the last result and every problem.
import { createButton, createDiv, createElement, updateChildren } from "./dom.js";

const OVERRULABLE_ACTIONS = ["annotate", "skip", "unusable", "restore", "relabel_objects", "remove_objects"];

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function describeSaveState(log) {
  if (log.isBusy()) return "Saving";
  const failedCount = log.writes.filter(({ status }) => status === "failed").length;
  const parts = [
    failedCount && `${formatCount(failedCount, "change")} not saved`,
    log.draftKeys.size && formatCount(log.draftKeys.size, "unsaved draft"),
  ];
  if (parts.some(Boolean)) return parts.filter(Boolean).join(", ");
  return log.listProblems().length ? "Not everything was applied" : "All saved";
}

function describeProblem(write, getSamplePath) {
  if (!write.error) return write.result.message;
  if (write.status === "saved") return `Not undone: ${write.result.summary} ${write.error}`;
  const { samples, objects, label, subset } = write.request;
  if (subset) return `The change to the subset ${subset} was not saved. ${write.error}`;
  if (objects) return `The change to ${formatCount(objects.length, "object")} was not saved. ${write.error}`;
  if (!samples) return `The change to the class ${label} was not saved. ${write.error}`;
  const subject =
    samples.length === 1 ? (getSamplePath?.(samples[0]) ?? "1 sample") : formatCount(samples.length, "sample");
  return `The change to ${subject} was not saved. ${write.error}`;
}

function createProblem(log, write, getSamplePath) {
  let remedy;
  if (write.error) {
    remedy = createButton("", "Retry", () => (write.status === "failed" ? log.retry(write) : log.undo(write)));
  } else if (OVERRULABLE_ACTIONS.includes(write.request.action)) {
    remedy = createButton("", "Overrule", () => log.overrule(write), { title: "Store your change in spite of that" });
  }
  const text = createElement("span", {}, describeProblem(write, getSamplePath));
  const dismissButton = createButton("", "Dismiss", () => log.dismiss(write));
  return createElement("div", { className: "write-problem", role: "alert" }, text, remedy, dismissButton);
}

// Returns an element that follows `log`. `getSamplePath(id)` lets a failed write be named by its sample's path.
export function createWriteStatus(log, { onUndo = () => log.undo(), getSamplePath, shortcut = "U" } = {}) {
  const undoButton = createButton(shortcut, "Undo", () => onUndo());
  const saveState = createElement("span", { className: "save-state" });
  const message = createElement("span", { className: "write-message", role: "status" });
  const undoTarget = createElement("small", { className: "undo-target" });
  const problems = createDiv("write-problems");
  const element = createDiv("write-status", createDiv("bar", undoButton, saveState), message, undoTarget, problems);

  function render() {
    const target = log.findUndoTarget();
    const summary = target?.result?.summary;
    undoButton.disabled = !target;
    undoButton.title = summary ?? "";
    saveState.textContent = describeSaveState(log);
    message.textContent = log.lastMessage;
    const problemWrites = log.listProblems();
    const isTargetShown = !summary || log.lastMessage.startsWith(summary) || problemWrites.includes(target);
    undoTarget.textContent = isTargetShown ? "" : `Next to undo: ${summary}`;
    const signature = problemWrites.map(({ id, error }) => [id, error]);
    updateChildren(problems, signature, () => problemWrites.map((write) => createProblem(log, write, getSamplePath)));
  }

  // The second half of a double click would undo, retry or overrule another write.
  element.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), true);
  log.subscribe(element, render, { includeDrafts: true });
  render();
  return element;
}
