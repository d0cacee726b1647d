// The labeller's layout and panels. They show the session and the workbench, and hold no state.
import { createButton, createDiv, createElement, fitToWindow, updateChildren } from "../dom.js";
import { createTile, NO_LABELS } from "../rendering.js";
import { createKeyHelp } from "./key_help.js";

const UPCOMING_TILE_COUNT = 8;
const IMAGE_TASK_HEADINGS = { classify: "Class of this image", tag: "Tags of this image" };
const NOTICE_DURATION_MS = 5000;
const NO_ANNOTATIONS = { ...NO_LABELS, boxes: null, mask: null };

// `parts` has the labeller's `canvas`, `scrubber`, `classPanel`, `writeStatus`, `session`, `workbench` and `drafts`.
// `commands` has the functions behind the buttons.
export function createLabellerView(root, task, parts, commands) {
  const { canvas, scrubber, classPanel, writeStatus, session, workbench, drafts } = parts;
  const notice = createElement("div", { className: "toast", role: "status" });
  const navigation = createDiv("navigation");
  const caption = createElement("p", { className: "caption" });
  const upcoming = createDiv("upcoming");
  const actions = createDiv("bar actions");
  const classHeading = createElement("b", { className: "heading" });
  const objects = createDiv("objects");
  const draftList = createDiv("draft-list");
  const status = createDiv("status");
  const keyHelp = createKeyHelp(task);
  let noticeTimeout;
  root.append(
    createDiv(
      "workspace",
      createDiv(
        "main",
        createDiv("canvas-area", canvas.element, notice),
        scrubber.element,
        createDiv("footer", navigation, caption, upcoming, keyHelp),
      ),
      createElement(
        "aside",
        {},
        actions,
        createDiv("class-section", classHeading, classPanel.element),
        objects,
        createDiv("progress", draftList, status, writeStatus),
      ),
    ),
  );
  const resizeObserver = new ResizeObserver(() => (root.isConnected ? fitToWindow(root) : resizeObserver.disconnect()));
  resizeObserver.observe(document.body);

  function showNotice(text) {
    clearTimeout(noticeTimeout);
    notice.textContent = text;
    noticeTimeout = setTimeout(() => (notice.textContent = ""), NOTICE_DURATION_MS);
  }

  function renderActions(confirmTitle) {
    const disabled = !workbench.sample;
    updateChildren(actions, [confirmTitle, disabled], () => [
      createButton("Enter", confirmTitle ?? "Choose a class", commands.confirm, {
        className: "primary wide",
        disabled: disabled || !confirmTitle,
      }),
      createButton("S", "Skip", commands.skip, { disabled }),
      createButton("X", "Unusable", commands.markUnusable, { disabled }),
    ]);
  }

  function renderFooter() {
    const { sample } = workbench;
    const [previousId, nextId] = [-1, 1].map((offset) => session.findNeighbourId(offset));
    updateChildren(navigation, [previousId === undefined, nextId === undefined], () => [
      createButton(null, "←", () => commands.move(-1), {
        ariaLabel: "Previous image",
        disabled: previousId === undefined,
      }),
      createButton(null, "→", () => commands.move(1), { ariaLabel: "Next image", disabled: nextId === undefined }),
    ]);
    const notes = [sample?.reason];
    if (sample?.proposal) notes.push("this is a proposal, and saving accepts it");
    else if (workbench.editor && sample.has_predicted_boxes) notes.push("the boxes are the model's");
    if (!sample?.isStored && sample?.suggested_tags?.length) notes.push("the tags are the model's");
    const storedNote = sample?.isStored && (workbench.editor ? "annotated" : `labelled ${sample.label}`);
    const noteText = [...notes, storedNote].filter(Boolean).join("; ");
    updateChildren(caption, [sample?.path, noteText], () => [sample && createElement("b", {}, sample.path), noteText]);
    const samples = session.listUpcomingSamples(UPCOMING_TILE_COUNT);
    const createUpcomingTile = (next) =>
      Object.assign(createTile({ ...next, ...NO_ANNOTATIONS }, classPanel.getColour), {
        onclick: () => session.open(next.id),
      });
    updateChildren(
      upcoming,
      samples.map(({ id }) => id),
      () => samples.map(createUpcomingTile),
    );
  }

  function renderClassSection() {
    const { sample, editor, settings } = workbench;
    const target = editor?.state.classTarget;
    const drawingHeading = target ? "Class of the selected object" : "Class to draw";
    classHeading.textContent = IMAGE_TASK_HEADINGS[task] ?? drawingHeading;
    classHeading.classList.toggle("targeted", Boolean(target));
    if (task === "classify") classPanel.setActive(sample?.isStored ? sample.label : sample?.suggestion);
    else if (task === "tag") classPanel.setActive(...(editor?.state.annotation.tags ?? []));
    else classPanel.setActive(target?.label ?? settings.activeClass);
  }

  // Lists the drafts that are not being saved.
  function renderDrafts(pendingIds) {
    const entries = [...drafts.drafts].filter(([id]) => !pendingIds.has(id));
    const currentId = workbench.sample?.id;
    const createRow = ([id, { path }]) =>
      createDiv(
        "draft",
        createElement("span", { title: path }, id === currentId ? "This image has unsaved edits" : `Unsaved: ${path}`),
        id === currentId
          ? createButton(null, "Discard", () => workbench.discardDraft())
          : createButton(null, "Open", () => session.open(id)),
      );
    updateChildren(draftList, [entries.map(([id]) => id), currentId], () => entries.map(createRow));
  }

  function describeProgress() {
    if (session.isQueue) return `${session.listRemainingIds().length} left`;
    const { ids, offset, total_count: totalCount } = session.results;
    const index = ids.indexOf(session.currentId);
    return index < 0 ? "Outside the results" : `Result ${offset + index + 1} of ${totalCount}`;
  }

  function render({ confirmTitle, pendingIds }) {
    const objectList = workbench.editor?.objectList;
    if (objects.firstChild !== objectList) objects.replaceChildren(...(objectList ? [objectList] : []));
    objects.hidden = task in IMAGE_TASK_HEADINGS;
    canvas.toolbar.inert = !workbench.editor;
    root.ariaBusy = String(session.currentId !== null && !workbench.sample);
    renderActions(confirmTitle);
    renderFooter();
    renderClassSection();
    renderDrafts(pendingIds);
    status.textContent = `${describeProgress()}, ${session.doneCount} done.`;
  }

  return {
    render,
    showNotice,
    fitToWindow: () => fitToWindow(root),
    toggleKeyHelp: () => (keyHelp.open = !keyHelp.open),
  };
}
