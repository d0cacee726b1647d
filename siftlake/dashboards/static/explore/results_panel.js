// A result's grid, with its selection and bulk actions. Explore and every gallery use it.
// An action applies to the rows that are both selected and in the displayed result. No selection means no action.
import { addKeyHandler, createDiv, createElement } from "../dom.js";
import { createWriteStatus, getWriteLog } from "../writes.js";
import { createBulkActions } from "./bulk_actions.js";
import { formatCount, formatUnitCount } from "./format.js";
import { createSampleGrid } from "./sample_grid.js";

export const createLinkButton = (title, onclick) => createElement("button", { className: "link", onclick }, title);

// `handlers` has `onOpen(preview)`, `onSimilar(id)`, `onExplore(ids)`, `onChange()` for a finished write or a started job,
// and optionally `onOutdated()`. Without `hasUndoKey`, the write status appears only after a write of this panel.
export function createResultsPanel(initialData, selection, handlers) {
  const writes = getWriteLog(initialData);
  const summary = createElement("span", { className: "result-summary", role: "status" });
  const selectAllButton = createLinkButton("", selectAll);
  const clearButton = createLinkButton("Clear selection", () => selection.replace([]));
  const exploreButton = createLinkButton("", () =>
    handlers.onExplore(selection.ids.size ? [...selection.ids] : result.ids),
  );
  const notice = createElement("div", { className: "notice", role: "alert" });
  const grid = createSampleGrid(selection, { ...handlers, onSelectAll: selectAll, onError: showError });
  const bulkActions = createBulkActions({ submitWrite, onExport: handlers.onChange, onDelete, onError: showError });
  const header = createDiv("result-header", summary, selectAllButton, clearButton, exploreButton);
  const writeStatus = createWriteStatus(writes, { shortcut: handlers.hasUndoKey ? "U" : "" });
  const element = createDiv(
    "results",
    header,
    notice,
    grid.element,
    createDiv("result-footer", writeStatus, bulkActions.element),
  );
  let data = initialData;
  let result = null;
  let unit = "sample"; // of the last result
  let isLoading = true;

  function onDelete() {
    selection.replace([]);
    handlers.onChange();
  }

  function showError(error, ...controls) {
    notice.replaceChildren(error.message, ...controls);
    if (error.isOutdated) handlers.onOutdated();
  }

  // Disables the actions until the next `setResult`, because the displayed samples are about to be replaced.
  function startLoading() {
    isLoading = true;
    element.ariaBusy = "true";
    notice.replaceChildren();
    renderHeader();
  }

  async function selectAll() {
    const shownResult = result;
    if (isLoading || !shownResult) return;
    const ids = await shownResult.loadAllIds().catch(showError);
    if (ids && shownResult === result && !isLoading) selection.replace(ids);
  }

  async function submitWrite(request) {
    writeStatus.hidden = false;
    const write = await writes.submit(request).settled;
    if (write.status !== "failed") selection.setSelected(request.objects ?? request.samples, false);
  }

  function renderHeader() {
    const selectedIds = result && !isLoading ? result.ids.filter((id) => selection.ids.has(id)) : [];
    const hiddenCount = selection.ids.size - selectedIds.length;
    const needsAllIds = hiddenCount > 0 && result && !isLoading && !result.hasAllIds;
    if (needsAllIds) result.loadAllIds().then(renderHeader, showError);
    bulkActions.render(data, { ids: needsAllIds ? [] : selectedIds, version: result?.version, unit });
    if (isLoading || needsAllIds) return;
    const parts = [];
    if (result)
      parts.push(
        result.total
          ? `${formatCount(result.count)} of ${formatUnitCount(result.total, unit)}`
          : formatUnitCount(result.count, unit),
      );
    if (selectedIds.length) parts.push(`${formatCount(selectedIds.length)} selected`);
    if (hiddenCount) parts.push(`${formatCount(hiddenCount)} selected but not shown`);
    summary.textContent = parts.join(", ");
    selectAllButton.textContent = `Select all ${formatCount(result?.count ?? 0)}`;
    selectAllButton.hidden = !result || selectedIds.length === result.count;
    clearButton.hidden = selection.ids.size === 0;
    exploreButton.textContent = result?.query || !result ? "Show selected" : "Open in Explore";
    exploreButton.hidden = selection.ids.size === 0 && (!result?.count || Boolean(result.query));
  }

  selection.subscribe(renderHeader);
  writes.subscribe(element, () => {
    if (writeStatus.hidden || writes.version <= (result?.version ?? data.version)) return;
    startLoading();
    handlers.onChange();
  });
  if (handlers.hasUndoKey) addKeyHandler(element, (key) => key === "u" && Boolean(writes.undo()));
  writeStatus.hidden = !handlers.hasUndoKey;
  for (const button of [selectAllButton, clearButton, exploreButton]) button.hidden = true;
  renderHeader();

  return {
    element,
    showError,
    startLoading,
    getLoadedCount: grid.getLoadedCount,
    waitForImages: grid.waitForImages,
    setThresholds: grid.setThresholds,

    setData(componentData) {
      data = componentData;
      getWriteLog(data);
      renderHeader();
    },

    // `newResult` is null if the query failed.
    setResult(newResult, keepsPosition) {
      [result, isLoading, element.ariaBusy] = [newResult, false, "false"];
      unit = result?.unit ?? unit;
      grid.render(result, data, keepsPosition);
      renderHeader();
    },
  };
}
