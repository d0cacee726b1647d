// The labeller for one image at a time: a queue, or a list of results that was opened on another page. The next sample
// appears at once, while the last is saved. `event` is sent when every sample of the queue is done and saved.
import { createImageCanvas } from "./canvas/image_canvas.js";
import { createClassPanel } from "./classes.js";
import { addKeyHandler, createRepeatGuard, mountComponent, releaseOuterFocus } from "./dom.js";
import { Assistant } from "./editor/assistant.js";
import { getDraftStore } from "./editor/drafts.js";
import { createLabellerView } from "./editor/labeller_view.js";
import { createScrubber } from "./editor/scrubber.js";
import { Session } from "./editor/session.js";
import { Workbench } from "./editor/workbench.js";
import { formatTags } from "./tags.js";
import { createWriteStatus, getWriteLog } from "./writes.js";

const PREFETCH_COUNT = 3;
const KEYS_DURING_DRAG = ["f", "+", "=", "-", ";", "'"]; // they change only the view

function createLabeller(root, initialComponent) {
  let component = initialComponent;
  let needsBatch = false;
  let isSubmitting = false;
  const { task, scope, lake_id: lakeId } = component.data;
  const log = getWriteLog(component.data);
  const drafts = getDraftStore(lakeId, task, log);
  const repeatGuard = createRepeatGuard();
  const canvas = createImageCanvas();
  const classPanel = createClassPanel({ onSelect: selectClass });
  const session = new Session(component.data, log, render);
  const showNotice = (text) => view.showNotice(text);
  const showError = (error) => showNotice(error.message);
  const onImageShown = () => repeatGuard.record();
  const assistant = new Assistant({ scope, task, log, session, onError: showError });
  const workbenchContext = { canvas, task, drafts, classPanel, assistant, showNotice, onImageShown, onChange: render };
  const workbench = new Workbench(workbenchContext);
  const scrubber = createScrubber((id) => session.open(id), showError);
  const getSamplePath = (id) => session.getPath(id) ?? drafts.drafts.get(id)?.path;
  const writeStatus = createWriteStatus(log, { onUndo: () => session.undo(), getSamplePath });
  const commands = {
    confirm: () => isIntended("enter") && confirmSample(),
    skip: () => isIntended("s") && submit({ action: "skip" }),
    markUnusable: () => isIntended("x") && submit({ action: "unusable" }),
    move(offset) {
      repeatGuard.record("move"); // a key after it is no longer the second half of a double press
      session.open(session.findNeighbourId(offset));
    },
  };
  const parts = { canvas, scrubber, classPanel, writeStatus, session, workbench, drafts };
  const view = createLabellerView(root, task, parts, commands);
  const shortcuts = new Map([
    ["enter", commands.confirm],
    ["s", commands.skip],
    ["x", commands.markUnusable],
    ["u", () => session.undo()],
    ["?", view.toggleKeyHelp],
    ...["arrowleft", "pageup"].map((key) => [key, () => commands.move(-1)]),
    ...["arrowright", "pagedown"].map((key) => [key, () => commands.move(1)]),
  ]);

  // Returns false for an untouched image that the user cannot have seen: the second half of a double press.
  function isIntended(trigger) {
    if (!workbench.sample) return false;
    const isUnseen = repeatGuard.isRepeat(trigger) || (trigger === "enter" && !canvas.isImageShown);
    if (isUnseen && !workbench.hasEdits) {
      showNotice("That was ignored, because this image had only just appeared.");
      return false;
    }
    repeatGuard.record(trigger);
    return true;
  }

  // A frame that was reached with the scrubber leads to the next frame.
  function findNextId() {
    return (!session.listIds().includes(session.currentId) && scrubber.getFrameId(1)) || session.findNeighbourId(1);
  }

  function submit(fields) {
    const nextId = findNextId();
    const { version } = workbench.draft ?? workbench.sample;
    needsBatch ||= session.listRemainingIds().includes(session.currentId);
    showNotice("");
    isSubmitting = true; // the sample is about to be left, so its editor is not rebuilt for the write
    drafts.attachToWrite(session.submit({ version, ...fields }));
    isSubmitting = false;
    session.advance(nextId);
  }

  function selectClass(label) {
    const { sample, editor } = workbench;
    if (editor) editor.selectClass(label);
    else if (sample?.isStored && sample.label === label && !needsWrite()) session.advance(findNextId());
    else if (sample) submit({ action: "annotate", label, review: session.isReview(sample) });
  }

  // An unchanged annotation is written again only if the queue asks for its review.
  function needsWrite() {
    const { sample, draft } = workbench;
    const isUnsaved = workbench.isModified || (draft && !log.isBusy());
    return isUnsaved || !sample.isStored || session.listRemainingIds().includes(sample.id);
  }

  function confirmSample() {
    if (!needsWrite()) return session.advance(findNextId());
    if (!workbench.editor) return workbench.sample.suggestion != null && selectClass(workbench.sample.suggestion);
    const fields = workbench.finishAnnotation();
    if (fields) submit({ action: "annotate", ...fields });
  }

  function getConfirmTitle() {
    const { sample, editor } = workbench;
    if (!sample) return task === "classify" ? null : "Save and go on";
    if (!needsWrite()) return "Go on";
    const annotation = editor?.state.annotation;
    if (annotation?.boxes?.length === 0 && !annotation.openOutline) return "Save and go on: no objects";
    if (annotation?.tags) return `Save and go on: ${formatTags(annotation.tags)}`;
    if (editor) return "Save and go on";
    const confidence = sample.confidence ? ` (${Math.round(100 * sample.confidence)}%)` : "";
    return sample.suggestion == null ? null : `Accept ${sample.suggestion}${confidence}`;
  }

  function getEndMessage() {
    if (component.data.is_exhausted) return "Nothing is left to label.";
    return session.doneCount ? "The batch is done." : "Your queue is empty.";
  }

  function render() {
    if (isSubmitting || !root.isConnected) return;
    const { currentId } = session;
    const { sample, error } = currentId === null ? {} : session.getSample(currentId);
    if (sample) assistant.update(sample);
    if (sample) workbench.open(sample);
    else workbench.close();
    if (error || currentId === null)
      canvas.showMessage(error ? `This sample cannot be opened. ${error}` : getEndMessage());
    scrubber.update(scope, canvas.sample?.video, currentId);
    if (sample) session.prefetch(PREFETCH_COUNT, [scrubber.getFrameId(1), scrubber.getFrameId(-1)]);
    const pendingWrites = log.writes.filter(({ status }) => status === "pending");
    view.render({
      confirmTitle: getConfirmTitle(),
      pendingIds: new Set(pendingWrites.flatMap(({ request }) => request.samples)),
    });
    if (needsBatch && currentId === null && !log.isBusy()) {
      needsBatch = false;
      component.setTriggerValue("event", Date.now());
    }
  }

  // A renamed class is also in the drafts, and in the labels and suggestions of the samples that are already loaded.
  function followClassRename({ request: { action, label, new_name: newName }, status }) {
    if (action !== "rename_class" || !["saved", "undone"].includes(status)) return;
    if (status === "saved") workbench.renameClass(label, newName);
    else workbench.renameClass(newName, label);
    if (component.data.version >= log.version) return;
    session.expireSamples();
    component.setStateValue("selection", log.version); // reruns the page, which sends the queue again
  }

  function handleKey(key) {
    if (canvas.isDragging) {
      if (key === "escape") canvas.cancelDrag();
      else if (KEYS_DURING_DRAG.includes(key)) canvas.handleKey(key);
      return true;
    }
    if (key === "ctrl+c" && getSelection().toString()) return false; // the user is copying text
    if ([classPanel, workbench.editor, scrubber, canvas].some((part) => part?.handleKey(key))) return true;
    shortcuts.get(key)?.();
    return shortcuts.has(key);
  }

  addKeyHandler(root, handleKey);
  // A class chosen by Enter in the search field, or by a click, must not repeat on the next image.
  classPanel.element.addEventListener("keydown", (event) => event.key === "Enter" && repeatGuard.record("enter"));
  classPanel.element.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), true);
  classPanel.onChange = () => workbench.editor?.render();
  classPanel.update(component.data, task); // it subscribes first, so the listener below sees the new names
  log.subscribe(root, (write) => {
    followClassRename(write);
    session.followWrite(write);
  });
  if (session.isQueue) session.loadEarlierIds().catch(showError);

  return function update(newComponent) {
    component = newComponent;
    const hadSample = Boolean(workbench.sample);
    classPanel.update(component.data, task);
    session.update(component.data);
    render();
    view.fitToWindow();
    // The control that brought the first image, such as "Get a batch", must not receive the next Enter.
    if (!hadSample && session.currentId && !document.activeElement?.matches("input:not([type=radio])"))
      releaseOuterFocus(root);
  };
}

// The component's key holds its scope and task, so one labeller never sees them change.
export default (component) => mountComponent(component, (root) => createLabeller(root, component));
