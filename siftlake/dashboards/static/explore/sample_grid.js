// A scrolling grid of a result's tiles, which loads further pages as they come into view.
// One tile is in the tab order. Arrow keys move, Space selects, Enter opens, and S sorts by similarity.
import { clamp, createDiv, createElement } from "../dom.js";
import { listThresholds } from "../predictions/model_controls.js";
import { createComparisonTile, createOutcomeTile } from "../predictions/tiles.js";
import { createColourLookup, createTile } from "../rendering.js";
import { PAGE_SIZE } from "./client.js";
import { formatValue } from "./format.js";

const MAX_PANE_RATIO = 2; // of its width to its height

// `handlers` has `onOpen(preview)`, `onSimilar(id)`, `onSelectAll()` and `onError(error)`.
export function createSampleGrid(selection, handlers) {
  const grid = createElement("div", { className: "grid", role: "listbox" });
  const endMarker = createDiv("grid-end");
  const element = createDiv("grid-scroller", grid, endMarker);
  const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && appendPage(), {
    root: element,
    rootMargin: "600px",
  });
  let result, data, anchorId, focusedId, loadingResult, loadedCount, thresholds;
  grid.ariaMultiSelectable = "true";

  const listTiles = () => [...grid.children];
  const findTile = (id) => listTiles().find((tile) => tile.dataset.id === id);

  function createPreviewTile(preview, getColour) {
    if (preview.overlays) return createComparisonTile(preview, getColour, thresholds);
    if (thresholds.length) return createOutcomeTile(preview, getColour, thresholds.length);
    return createTile(preview, getColour);
  }

  function createTiles(previews) {
    const getColour = createColourLookup(data.class_names, data.palette);
    return previews.map((sample) => {
      const tile = createPreviewTile(sample, getColour);
      Object.assign(tile, { role: "option", tabIndex: -1, preview: sample });
      tile.ariaLabel = [sample.path, sample.label].filter(Boolean).join(", ");
      tile.classList.toggle("current", sample.id === data.current_id);
      tile.append(
        createElement("i", { className: "checkbox", title: "Select (Space)" }),
        createElement("i", { className: "similar", title: `Sort by similarity to this ${result.unit} (S)` }, "≈"),
      );
      if (typeof sample.sort_value === "number") {
        tile.append(createElement("span", { className: "sort-value" }, formatValue(sample.sort_value)));
      }
      return tile;
    });
  }

  function renderSelection() {
    for (const tile of grid.children) {
      const isSelected = selection.ids.has(tile.dataset.id);
      tile.classList.toggle("selected", isSelected);
      tile.ariaSelected = String(isSelected);
    }
    grid.classList.toggle("has-selection", selection.ids.size > 0);
  }

  // Observing again reports the marker if it is still in view.
  function observeEnd() {
    observer.unobserve(endMarker);
    observer.observe(endMarker);
  }

  async function appendPage() {
    if (!result || loadingResult === result || loadedCount >= result.count) return;
    const pagedResult = (loadingResult = result);
    try {
      const previews = await pagedResult.loadPreviews(loadedCount, loadedCount + PAGE_SIZE);
      if (pagedResult !== result) return;
      loadedCount += PAGE_SIZE;
      grid.append(...createTiles(previews));
      renderSelection();
      observeEnd();
    } catch (error) {
      handlers.onError(error);
    } finally {
      if (loadingResult === pagedResult) loadingResult = null;
    }
  }

  function setTabStop(tile) {
    for (const other of grid.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
    if (tile) tile.tabIndex = 0;
    focusedId = tile?.dataset.id;
  }

  // Sets the tiles from the anchor to `tile` if `isRange`, and otherwise `tile` alone.
  function selectTiles(tile, isSelected, isRange) {
    const ids = listTiles().map((other) => other.dataset.id);
    const index = ids.indexOf(tile.dataset.id);
    const anchorIndex = isRange && ids.includes(anchorId) ? ids.indexOf(anchorId) : index;
    anchorId = tile.dataset.id;
    selection.setSelected(ids.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1), isSelected);
  }

  function moveFocus(tile, event) {
    const tiles = listTiles();
    const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const offsets = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount };
    const offset = { ...offsets, Home: -Infinity, End: Infinity }[event.key];
    if (!offset) return false;
    const target = tiles[clamp(tiles.indexOf(tile) + offset, 0, tiles.length - 1)];
    target.focus();
    if (event.shiftKey) {
      anchorId = tile.dataset.id;
      selectTiles(target, true, true);
    }
    return true;
  }

  function handleKey(tile, event) {
    const { id } = tile.dataset;
    const key = (event.ctrlKey || event.metaKey ? "ctrl+" : "") + event.key.toLowerCase();
    const action = {
      " ": () => selectTiles(tile, !selection.ids.has(id), event.shiftKey),
      enter: () => handlers.onOpen(tile.preview),
      s: () => tile.matches(".predicted") || handlers.onSimilar(id),
      "ctrl+a": handlers.onSelectAll,
      escape: selection.ids.size ? () => selection.replace([]) : null,
    }[key];
    if (action && !event.repeat) action();
    return Boolean(action) || moveFocus(tile, event);
  }

  grid.addEventListener("focusin", (event) => setTabStop(event.target));
  grid.onkeydown = (event) => {
    if (event.altKey || !handleKey(event.target, event)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  grid.onclick = (event) => {
    const tile = event.target.closest(".tile");
    if (!tile) return;
    const { id } = tile.dataset;
    const isSelecting = event.ctrlKey || event.metaKey || event.shiftKey || event.target.matches(".checkbox");
    if (isSelecting) selectTiles(tile, !selection.ids.has(id), event.shiftKey);
    else if (event.detail > 1)
      return; // the second half of a double click, possibly on a form that has closed
    else if (event.target.matches(".similar")) handlers.onSimilar(id);
    else handlers.onOpen(tile.preview);
  };
  selection.subscribe(renderSelection);

  return {
    element,
    getLoadedCount: () => loadedCount ?? 0,
    waitForImages: () =>
      Promise.allSettled([...grid.querySelectorAll("img")].slice(0, PAGE_SIZE / 2).map((image) => image.decode())),

    // Redraws the predictions with these minimum confidences, one for each model.
    setThresholds(newThresholds) {
      thresholds = newThresholds;
      for (const tile of grid.children) tile.setThresholds?.(thresholds);
    },

    // `result.previews` are those of the first `result.loadedCount` ids.
    render(newResult, componentData, keepsPosition) {
      [result, data, loadedCount] = [newResult, componentData, newResult?.loadedCount];
      thresholds = listThresholds(data.models ?? [], result?.query?.models ?? []);
      const [{ overlays = [], width = 1, height = 1 } = {}] = result?.previews ?? [];
      grid.classList.toggle("one-model", overlays.length === 1);
      grid.classList.toggle("two-models", overlays.length === 2);
      grid.style.setProperty("--pane-ratio", clamp(width / height, 1, MAX_PANE_RATIO));
      grid.ariaLabel = result?.unit === "object" ? "Objects" : "Samples";
      const hadFocus = grid.matches(":focus-within");
      const { scrollTop } = element;
      grid.replaceChildren(...createTiles(result?.previews ?? []));
      const tabStop = (keepsPosition && findTile(focusedId)) || grid.firstElementChild;
      setTabStop(tabStop);
      if (hadFocus) tabStop?.focus({ preventScroll: true });
      renderSelection();
      element.scrollTop = keepsPosition ? scrollTop : 0;
      observeEnd();
    },
  };
}
