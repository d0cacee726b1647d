// The grid labeller: one class for a queued sample and those of its nearest neighbours that the user leaves ticked.
// `event` is sent when the queue has no sample left for a grid.
import { buildUrl, fetchJson, getImageUrl } from "./api.js";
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
import { createTile } from "./rendering.js";
import { createWriteStatus, getWriteLog } from "./writes.js";

const TILE_GAP = 4; // as in grid_labeller.css
const MAX_TILE_SIZE = 240;
const MIN_VIEWING_MS = 500; // an Enter sooner after a grid appears is the second half of a double press

// Returns the column count and the size of the largest square tiles of which `count` fit into the area.
function fitTiles(count, width, height) {
  const layouts = Array.from({ length: count }, (_, index) => {
    const columnCount = index + 1;
    const size = Math.min(width / columnCount, height / Math.ceil(count / columnCount), MAX_TILE_SIZE) - TILE_GAP;
    return { columnCount, size: Math.floor(size) };
  });
  return layouts.reduce((best, layout) => (layout.size >= best.size ? layout : best));
}

function initialise(root) {
  const notice = createDiv("notice");
  const tiles = createElement("div", {
    className: "grid-tiles",
    role: "group",
    ariaLabel: "Samples",
    onkeydown: handleTileKey,
  });
  const actions = createDiv("bar");
  const statusSlot = createDiv("status-slot");
  const preview = createDiv("grid-preview");
  const panel = createClassPanel({ onSelect: chooseClass });
  const hint = "Untick the images of another class. Arrow keys move, Space ticks, and Shift-click ticks a range.";
  root.append(
    createDiv("main", notice, tiles, createElement("p", {}, hint)),
    createElement("aside", {}, actions, preview, panel.element, statusSlot),
  );
  const handledStatuses = new WeakMap(); // write -> its status when the grid was last loaded for it
  let component, log;
  // The only selection state, so a write can name nothing but the tiles on the screen. It is null between two grids.
  // { samples, version, label, tickedIds, cursor, anchor, shownTime }
  let grid = null;
  let loadCount = 0;
  let columnCount = 1;

  const isLocked = () => !grid || log.writes.some(isPendingChange);
  const isPendingChange = ({ status, request }) => request.samples && (status === "pending" || status === "undoing");
  const listTickedIds = () => grid.samples.map(({ id }) => id).filter((id) => grid.tickedIds.has(id));

  // `undoneRequest` restores the ticks and the class of a grid whose write was undone.
  async function loadGrid(undoneRequest) {
    const loadIndex = ++loadCount;
    grid = null;
    render();
    try {
      const { samples, suggestion, version } = await fetchJson(buildUrl("grid", log.scope), { method: "POST" });
      if (loadIndex !== loadCount || !root.isConnected) return;
      if (!samples.length) return component.setTriggerValue("event", Date.now());
      const sampleIds = samples.map(({ id }) => id);
      const isRestored = undoneRequest?.label && undoneRequest.samples?.some((id) => sampleIds.includes(id));
      const tickedIds = new Set(isRestored ? undoneRequest.samples : sampleIds);
      const label = isRestored ? undoneRequest.label : suggestion;
      grid = { samples, version, label, tickedIds, cursor: 0, anchor: 0, shownTime: performance.now() };
      notice.replaceChildren();
      renderTiles();
    } catch (error) {
      notice.replaceChildren(
        `The grid could not be loaded. ${error.message} `,
        createButton("", "Retry", () => loadGrid()),
      );
    }
    render();
  }

  function handleWriteChange(write) {
    const hasChangedSamples =
      write.request.samples && !write.error && ["saved", "conflict", "undone"].includes(write.status);
    if (hasChangedSamples && write.status !== handledStatuses.get(write)) {
      handledStatuses.set(write, write.status); // dismissing a problem notifies again, and must not reset the ticks
      loadGrid(write.status === "undone" ? write.request : undefined);
    }
    render();
  }

  function chooseClass(name) {
    if (!grid) return;
    grid.label = name;
    render();
  }

  function submitGrid(fields) {
    if (isLocked() || performance.now() - grid.shownTime < MIN_VIEWING_MS) return;
    log.submit({ version: grid.version, hand_picked: true, ...fields });
  }

  function labelTickedSamples() {
    if (grid?.label == null || !listTickedIds().length) return;
    submitGrid({ action: "annotate", samples: listTickedIds(), label: grid.label });
  }

  const skipFirstSample = () => grid && submitGrid({ action: "skip", samples: [grid.samples[0].id] });

  function setTicks(samples, isTicked) {
    if (isLocked()) return;
    for (const { id } of samples) grid.tickedIds[isTicked ? "add" : "delete"](id);
    render();
  }

  const toggleAllTicks = () => grid && setTicks(grid.samples, listTickedIds().length < grid.samples.length);

  function toggleTick(index, isRange) {
    if (!grid) return;
    const start = isRange ? grid.anchor : index;
    grid.cursor = grid.anchor = index;
    const range = grid.samples.slice(Math.min(start, index), Math.max(start, index) + 1);
    setTicks(range, !grid.tickedIds.has(grid.samples[index].id));
  }

  function moveCursor(offset) {
    if (!grid) return;
    const hasFocus = tiles.matches(":focus-within");
    grid.cursor = clamp(grid.cursor + (hasFocus ? offset : 0), 0, grid.samples.length - 1);
    render();
    tiles.children[grid.cursor].focus({ focusVisible: true });
  }

  const shortcuts = new Map([
    ["enter", labelTickedSamples],
    ["space", () => toggleTick(grid?.cursor)],
    ["a", toggleAllTicks],
    ["s", skipFirstSample],
    ["u", () => log.undo()],
    ["arrowleft", () => moveCursor(-1)],
    ["arrowright", () => moveCursor(1)],
    ["arrowup", () => moveCursor(-columnCount)],
    ["arrowdown", () => moveCursor(columnCount)],
  ]);

  // `addKeyHandler` leaves Enter and Space to a focused control, such as a tile.
  function handleTileKey(event) {
    const handleKey = shortcuts.get({ Enter: "enter", " ": "space" }[event.key]);
    if (!handleKey) return;
    event.preventDefault();
    if (!event.repeat) handleKey();
  }

  function showPreview(sample) {
    preview.replaceChildren(createElement("img", { src: getImageUrl(sample), alt: sample.path }));
  }

  function renderTiles() {
    const hadFocus = tiles.matches(":focus-within");
    const elements = grid.samples.map((sample, index) => {
      const tile = createTile({ ...sample, prediction: null, issues: null }, panel.getColour);
      tile.append(createElement("i", { className: "tick" }));
      const onclick = (event) => toggleTick(index, event.shiftKey);
      tile.onpointerenter = tile.onfocus = () => showPreview(sample);
      return Object.assign(tile, { role: "checkbox", ariaLabel: sample.path, tabIndex: -1, onclick });
    });
    tiles.replaceChildren(...elements);
    showPreview(grid.samples[0]);
    if (hadFocus) elements[0].focus();
    layOutTiles();
  }

  // All the tiles are always on the screen, so that no image is labelled unseen.
  function layOutTiles() {
    if (!tiles.children.length) return;
    const layout = fitTiles(tiles.children.length, tiles.clientWidth, tiles.clientHeight);
    columnCount = layout.columnCount;
    tiles.style.gridTemplateColumns = `repeat(${columnCount}, ${layout.size}px)`;
  }

  function render() {
    if (grid && !panel.getNames().includes(grid.label)) grid.label = null; // its class was renamed or undone
    const isBusy = isLocked();
    tiles.ariaBusy = String(isBusy);
    grid?.samples.forEach(({ id }, index) => {
      tiles.children[index].ariaChecked = String(grid.tickedIds.has(id));
      tiles.children[index].tabIndex = index === grid.cursor ? 0 : -1;
    });
    panel.setActive(grid?.label);
    const tickedCount = grid ? listTickedIds().length : 0;
    const hasAllTicks = tickedCount === grid?.samples.length;
    let title = grid?.label == null ? "Choose their class first" : `Label ${tickedCount} as ${grid.label}`;
    if (isBusy) title = grid ? "Saving" : "Loading";
    const canLabel = !isBusy && grid.label != null && tickedCount > 0;
    updateChildren(actions, [title, canLabel, hasAllTicks], () => [
      createButton("Enter", title, labelTickedSamples, { className: "primary wide", disabled: !canLabel }),
      createButton("A", hasAllTicks ? "Untick all" : "Tick all", toggleAllTicks, { disabled: isBusy }),
      createButton("S", "Skip the first", skipFirstSample, { disabled: isBusy }),
    ]);
  }

  addKeyHandler(root, (key) => {
    if (panel.handleKey(key)) return true;
    shortcuts.get(key)?.();
    return shortcuts.has(key);
  });
  new ResizeObserver(layOutTiles).observe(tiles);

  return (update) => {
    component = update;
    const previousLog = log;
    log = getWriteLog(component.data);
    panel.update(component.data, "classify");
    fitToWindow(root);
    if (log !== previousLog) {
      const status = statusSlot.appendChild(createWriteStatus(log));
      status.previousSibling?.remove();
      for (const write of log.writes) handledStatuses.set(write, write.status);
      log.subscribe(status, handleWriteChange);
    }
    if (log !== previousLog || !grid) loadGrid();
  };
}

export default (component) => mountComponent(component, initialise);
