// The open issues of one kind, with the one at the cursor on the image canvas. One key resolves it.
// `event` is { open: id } to show a sample's dialog, or { edit: id, task, ids } to open the editor on a list of samples.
import { buildUrl, fetchJson } from "./api.js";
import { createImageCanvas } from "./canvas/image_canvas.js";
import { computeUnion } from "./canvas/shapes.js";
import { createClassPanel } from "./classes.js";
import {
  addKeyHandler,
  clamp,
  createButton,
  createDiv,
  createElement,
  fitToWindow,
  mountComponent,
  updateChildren,
} from "./dom.js";
import { createClassChips, isObjectItem, listIssueShapes, showObjectIssue } from "./object_review.js";
import { createChip, createTile, NO_LABELS } from "./rendering.js";
import * as decisions from "./review_decisions.js";
import { describeTagChange, formatTags } from "./tags.js";
import { createWriteStatus, getWriteLog } from "./writes.js";

const PAGE_SIZE = 12;
const MIN_VIEWING_MS = 500; // a decision sooner after the cursor has advanced is the second half of a double press
const KIND_STORAGE_KEY = "siftlake review kind";

function initialise(root) {
  const kinds = createDiv("bar kinds");
  const notice = createDiv("notice");
  const list = createDiv("issues");
  const heading = createDiv("issue-heading");
  const canvas = createImageCanvas();
  const comparison = createDiv("comparison");
  const actions = createDiv("bar decisions");
  const statusSlot = createDiv("status-slot");
  const panel = createClassPanel({ onSelect: chooseClass });
  root.append(
    createDiv("review-top", kinds, notice),
    list,
    createDiv("main", heading, createDiv("review-canvas", canvas.element), comparison),
    createElement("aside", {}, actions, panel.element, statusSlot),
  );
  let component, log;
  let page = null; // the response of /lake/issues
  let kind = "";
  let loadCount = 0;
  let cursor = { index: 0 }; // with the item's `id`, the selected `candidateId`, and `advanceTime`
  let undoneWrite = null; // until the cursor has returned to its issue, no decision is taken
  let shownSignature, focusedItemId, panelTask;

  // The items that no write since `page` was loaded has resolved.
  function listItems() {
    if (page?.kind !== kind) return [];
    const isNewer = ({ status, result }) =>
      status === "pending" || (status === "saved" && result.version > page.version);
    const requests = log.writes.filter(isNewer).map(({ request }) => request);
    return page.items.filter(
      (item) => item.candidates.length && !requests.some((request) => decisions.resolvesItem(request, item)),
    );
  }

  // Returns the item at the cursor, and its selected candidate. If that item has gone, the cursor takes its successor.
  function resolveCursor() {
    const items = listItems();
    const index = items.findIndex(({ id }) => id === cursor.id);
    if (index >= 0) {
      cursor.index = index;
    } else if (items.length) {
      const nextIndex = clamp(cursor.index, 0, items.length - 1);
      cursor = { index: nextIndex, id: items[nextIndex].id, advanceTime: cursor.id && performance.now() };
    }
    const item = items[cursor.index];
    const candidate = item?.candidates.find(({ id }) => id === cursor.candidateId);
    return { items, item, candidate: candidate ?? (item && decisions.getDefaultCandidate(item)) };
  }

  async function loadPage() {
    const loadIndex = ++loadCount;
    const count = PAGE_SIZE * (1 + Math.ceil(cursor.index / PAGE_SIZE));
    try {
      const response = await fetchJson(buildUrl("issues", { ...log.scope, kind, count }));
      if (loadIndex !== loadCount) return;
      if (!page && kind && !response.items.length) return selectKind(""); // the kind of an earlier visit is finished
      page = response;
      kind = page.kind;
      notice.replaceChildren();
      if (undoneWrite && undoneWrite.status !== "undoing") returnToUndoneIssue();
    } catch (error) {
      if (loadIndex !== loadCount) return;
      if (!log.isBusy()) undoneWrite = null;
      notice.replaceChildren(`The issues could not be loaded. ${error.message} `, createButton("", "Retry", loadPage));
    }
    render();
  }

  function returnToUndoneIssue() {
    const { issues, samples } = undoneWrite.request;
    const ids = issues?.length ? issues : (samples ?? []);
    const item = listItems().find((other) => [other, ...other.candidates].some(({ id }) => ids.includes(id)));
    if (item && item.id !== cursor.id) cursor = { index: 0, id: item.id };
    undoneWrite = null;
  }

  function selectKind(name) {
    kind = name;
    cursor = { index: 0 };
    sessionStorage.setItem(KIND_STORAGE_KEY, name);
    loadPage();
    render();
  }

  function undoLastWrite() {
    const write = log.undo();
    if (!write) return;
    undoneWrite = write;
    if (write.request.kind && write.request.kind !== kind) selectKind(write.request.kind);
    render();
  }

  // `plan(item, candidate)` returns the request to write, if any.
  function submitDecision(plan) {
    const { item, candidate } = resolveCursor();
    if (!item || undoneWrite || performance.now() - cursor.advanceTime < MIN_VIEWING_MS) return;
    const request = plan(item, candidate);
    if (request) log.submit({ ...request, version: page.version });
  }

  function acceptIssue() {
    submitDecision((item, candidate) => {
      const { request } = decisions.planAcceptance(item, candidate);
      if (request) return request;
      if (!decisions.isAboutGeometry(item, candidate)) return openSample(candidate);
      const isMaskIssue = candidate.mask && item.kind !== "bad_box" && !item.predicted_boxes.length;
      return openEditor(item, candidate, isMaskIssue ? "segment" : "detect");
    });
  }

  function openEditor(item, candidate, task) {
    const ids = new Set(listItems().map((other) => (other === item ? candidate : other.candidates[0]).id));
    component.setTriggerValue("event", { edit: candidate.id, task, ids: [...ids] });
  }

  const getEditorTask = (item) => (item?.resolution === "retag" ? "tag" : item && isObjectItem(item) && item.task);

  function editIssue() {
    const { item, candidate } = resolveCursor();
    if (getEditorTask(item)) openEditor(item, candidate, getEditorTask(item));
  }

  const dismissIssue = () => submitDecision(decisions.planDismissal);

  function chooseClass(name) {
    submitDecision((item, candidate) => decisions.planClassChoice(item, candidate, name));
  }

  function openSample(sample) {
    if (sample) component.setTriggerValue("event", { open: sample.sample_id ?? sample.id });
  }

  function selectItem(index) {
    const items = listItems();
    if (!items[index]) return;
    cursor = { index, id: items[index].id };
    const loadedIssueCount = page.items.flatMap(({ issues }) => issues).length;
    if (index >= items.length - 2 && loadedIssueCount < page.counts[kind]) loadPage();
    render();
  }

  function selectCandidate({ id }) {
    cursor.candidateId = id;
    render();
  }

  function moveCandidate(offset) {
    const { item, candidate } = resolveCursor();
    if (item)
      selectCandidate(item.candidates.at((item.candidates.indexOf(candidate) + offset) % item.candidates.length));
  }

  function createKindButtons(counts) {
    return Object.entries(counts).map(([name, count]) => {
      const properties = { className: name === kind ? "active" : "", ariaPressed: String(name === kind) };
      return createButton(
        "",
        `${name.replace("_", " ")} ${count.toLocaleString("en")}`,
        () => selectKind(name),
        properties,
      );
    });
  }

  function describeChange(item) {
    if (isObjectItem(item)) return createClassChips(item, panel.getColour);
    if (item.resolution === "retag") {
      const tags = item.candidates[0].tags ?? [];
      return `${describeTagChange(tags, item.new_tags)}. It has: ${formatTags(tags)}`;
    }
    const createLabelChip = (label) => label != null && createChip(label, panel.getColour(label));
    if (item.resolution === "relabel")
      return [createLabelChip(item.candidates[0].label), " → ", createLabelChip(item.new_label)];
    if (item.candidates.length === 1) return item.suggestion ?? createLabelChip(item.candidates[0].label);
    const labels = [...new Set(item.candidates.map(({ label }) => label))];
    return labels.flatMap((label) => [createLabelChip(label), " "]);
  }

  function createIssueRow(item, index) {
    const [sample] = item.candidates;
    const copies = item.candidates.length > 1 ? ` and ${item.candidates.length - 1} more` : "";
    const details = createDiv(
      "details",
      createElement("small", {}, sample.path + copies),
      createElement("div", {}, describeChange(item)),
    );
    const crop = isObjectItem(item) && { crop_shapes: listIssueShapes(item) };
    const plainSample = { ...sample, ...NO_LABELS, issues: null, mask: null, ...crop };
    const tile = createTile(plainSample, panel.getColour);
    return createElement("section", { onclick: () => selectItem(index) }, tile, details);
  }

  function createSampleButton(sample, onclick, isSelected) {
    const [{ x1 = 0, y1 = 0, x2 = sample.width, y2 = sample.height } = {}] = sample.crop_shapes ?? [];
    const caption = createElement("small", {}, `${sample.split ?? ""} ${Math.round(x2 - x1)}×${Math.round(y2 - y1)}`);
    const properties = { className: isSelected ? "active" : "", title: sample.path, ariaLabel: sample.path };
    const button = createButton("", "", onclick, properties);
    button.append(createTile({ ...sample, issues: null }, panel.getColour), caption);
    return button;
  }

  function createComparison(item, candidate) {
    if (item.candidates.length > 1) {
      const buttons = item.candidates.map((sample) =>
        createSampleButton(sample, () => selectCandidate(sample), sample === candidate),
      );
      return [createElement("small", {}, decisions.describeCandidates(item)), createDiv("samples", buttons)];
    }
    const buttons = item.related.map((sample) => createSampleButton(sample, () => openSample(sample)));
    const title = createElement("small", {}, item.sources ? "Generated from" : "Its nearest neighbours");
    return buttons.length ? [title, createDiv("samples", buttons)] : [];
  }

  function createHeading(item, candidate) {
    const score = item.score == null ? "" : `, score ${item.score.toFixed(2)}`;
    return [
      createElement("b", {}, decisions.ISSUE_TITLES[item.kind] ?? item.kind),
      createElement("span", {}, describeChange(item)),
      createElement(
        "small",
        {},
        candidate.path + score,
        item.predicted_boxes?.length > 0 && "; dashed boxes are the model's",
        item.model && `, by the model ${item.model}`,
      ),
    ];
  }

  function createActions(item, candidate) {
    const disabled = Boolean(undoneWrite);
    return [
      createButton("A", decisions.planAcceptance(item, candidate).title, acceptIssue, {
        className: "primary wide",
        disabled,
      }),
      createButton("D", "It is fine", dismissIssue, { disabled }),
      getEditorTask(item) && createButton("E", "Edit", editIssue),
      createButton("O", "Details", () => openSample(candidate)),
    ];
  }

  function describeEmptyList(counts) {
    if (page?.kind !== kind || counts[kind] > 0) return "Loading";
    if (Object.values(counts).some(Boolean)) return "No issue of this kind is open.";
    return component.data.has_audit ? "No issue is open." : "The audit has not run.";
  }

  function render() {
    const { items, item, candidate } = resolveCursor();
    const counts = { ...page?.counts };
    if (page?.kind === kind && kind) {
      const resolvedItems = page.items.filter((other) => !items.includes(other));
      counts[kind] = (counts[kind] ?? 0) - resolvedItems.flatMap(({ issues }) => issues).length;
    }
    if (panelTask !== (item?.task ?? "classify")) panel.update(component.data, (panelTask = item?.task ?? "classify"));
    const pageSignature = [page?.version, log.classes.styles];
    const signature = [pageSignature, kind, item?.id, candidate?.id];
    updateChildren(kinds, [counts, kind], () => createKindButtons(counts));
    updateChildren(list, [pageSignature, kind, items.map(({ id }) => id)], () => items.map(createIssueRow));
    [...list.children].forEach((row, index) => row.classList.toggle("active", index === cursor.index));
    updateChildren(heading, signature, () => (item ? createHeading(item, candidate) : []));
    updateChildren(comparison, signature, () => (item ? createComparison(item, candidate) : []));
    updateChildren(actions, [signature, !undoneWrite], () => (item ? createActions(item, candidate) : []));
    panel.element.hidden = !panel.getNames().length || item?.suggested === null || item?.resolution === "retag";
    panel.setActive((item && isObjectItem(item) ? item.annotated : candidate)?.label);
    if (!item) canvas.showMessage(describeEmptyList(counts));
    if (shownSignature === JSON.stringify(signature)) return;
    shownSignature = JSON.stringify(signature);
    if (item) showItem(item, candidate);
    focusedItemId = item?.id;
    list.children[cursor.index]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function showItem(item, candidate) {
    if (isObjectItem(item)) {
      showObjectIssue(canvas, item, candidate, panel.getColour);
      if (item.id !== focusedItemId) canvas.viewport.focusBox(computeUnion(listIssueShapes(item)));
    } else {
      canvas.showSample(candidate, panel.getColour);
      if (item.predicted_boxes.length) canvas.addOverlay(item.predicted_boxes);
    }
  }

  const shortcuts = new Map([
    ["a", acceptIssue],
    ["d", dismissIssue],
    ["e", editIssue],
    ["u", undoLastWrite],
    ["o", () => openSample(resolveCursor().candidate)],
    ["arrowdown", () => selectItem(cursor.index + 1)],
    ["arrowup", () => selectItem(cursor.index - 1)],
    ["arrowright", () => moveCandidate(1)],
    ["arrowleft", () => moveCandidate(-1)],
  ]);
  addKeyHandler(root, (key) => {
    shortcuts.get(key)?.();
    return shortcuts.has(key) || panel.handleKey(key) || canvas.handleKey(key);
  });

  function startReview() {
    const getSamplePath = (id) =>
      page?.items.flatMap(({ candidates }) => candidates).find((sample) => sample.id === id)?.path;
    const status = createWriteStatus(log, { onUndo: undoLastWrite, getSamplePath });
    statusSlot.replaceChildren(status);
    log.subscribe(status, () => {
      if (!log.isBusy()) loadPage();
      render();
    });
    page = undoneWrite = null;
    selectKind(sessionStorage.getItem(KIND_STORAGE_KEY) ?? "");
  }

  return (update) => {
    component = update;
    const previousLog = log;
    log = getWriteLog(component.data);
    panel.update(component.data, (panelTask ??= "classify"));
    fitToWindow(root);
    if (log !== previousLog) startReview();
    else if (component.data.version !== page?.version) loadPage();
  };
}

export default (component) => mountComponent(component, initialise);
