// The Explore page. It queries explore_routes.py directly, so a filter needs no Streamlit rerun.
// It sends `{ sample, query, viewer }` as `event` to open a sample, `{ prepare_text, objects }` to start the job of a
// text search, and `{ embed }` to start `embed`.
import { createDiv, createElement, mountComponent } from "./dom.js";
import { createIdListReference, postExplore } from "./explore/client.js";
import { createConditionBar } from "./explore/conditions.js";
import { createFacetPanel } from "./explore/facets.js";
import { createMap } from "./explore/map.js";
import { Result } from "./explore/result.js";
import { createResultsPanel } from "./explore/results_panel.js";
import { EMPTY_QUERY, ExploreState } from "./explore/state.js";
import { createSubsetControls } from "./explore/subsets.js";
import { createToolbar } from "./explore/toolbar.js";
import { createViewBar } from "./explore/view_bar.js";
import { listThresholds } from "./predictions/model_controls.js";
import { createColourLookup } from "./rendering.js";

const INVALID_ADDRESS_MESSAGE = "The filters in this address are damaged. Copy the whole address again, or clear them.";

// Queries with the same key differ at most in their models' thresholds, so the grid keeps its scroll position.
const getPositionKey = (query) => JSON.stringify({ ...query, models: query?.models.map(({ id }) => id) });

function createPage(root, initialComponent) {
  const { scope } = initialComponent.data;
  const showError = (error) => panel.showError(error);
  const sendEvent = (event) => component.setTriggerValue("event", event);
  const state = new ExploreState(scope, { onChange: loadResult, onError: showError });
  const panel = createResultsPanel(initialComponent.data, state.selection, {
    onOpen({ id, sample_id: sample = id, crop_shapes: [highlight] = [] }) {
      sendEvent({ sample, query: result.query, viewer: { models: result.query.models, highlight } });
    },
    onSimilar: (id) => state.updateSimilarity({ similar_to: id }),
    onExplore: showOnly,
    onChange() {
      loadResult();
      component.setTriggerValue("refresh", true); // for the classes' colours, and the progress of a job
    },
    hasUndoKey: true,
    onOutdated: loadResult,
  });
  const facetPanel = createFacetPanel(state);
  const conditionBar = createConditionBar(state);
  const map = createMap(scope, state);
  const toolbar = createToolbar(root, state, {
    facetElement: facetPanel.element,
    mapElement: map.element,
    onMapToggle: () => result && map.load(result),
    onImage: searchByImage,
  });
  const viewBar = createViewBar(state, {
    onThresholdInput: (choices) => panel.setThresholds(listThresholds(component.data.models, choices)),
    onEmbed: () => sendEvent({ embed: true }),
  });
  const subsetControls = createSubsetControls(state);
  toolbar.element.firstChild.after(subsetControls.element);
  const workspace = createDiv(
    "explore-workspace",
    createDiv("gallery", conditionBar.element, panel.element),
    map.element,
  );
  const body = createDiv("explore-body", facetPanel.element, workspace);
  const element = createDiv("explore-page", toolbar.element, viewBar.element, body);
  let component = initialComponent;
  let result = null;
  // Supplies the controls while a query loads or fails.
  let lastResult = { columns: [], plain_columns: [], shared_columns: [], facets: {} };
  let requestCount = 0;

  async function showOnly(ids) {
    const subset = await createIdListReference(scope, ids).catch(showError);
    if (subset) state.update({ ...EMPTY_QUERY, subset, subset_title: `Selected ${state.fields.unit}s` });
  }

  async function searchByImage(file) {
    panel.startLoading();
    try {
      const subset = await postExplore(scope, `${state.fields.unit}-search`, file);
      state.updateSimilarity({ subset, subset_title: `Similar to ${file.name}`, text: "", similar_to: "" });
    } catch (error) {
      showError(error);
    }
    if (JSON.stringify(state.query) === JSON.stringify(result?.query)) panel.setResult(result, true);
  }

  function renderControls() {
    const { class_names, palette } = component.data;
    toolbar.render(lastResult.columns);
    viewBar.render(component.data, lastResult);
    subsetControls.render(component.data);
    facetPanel.render(lastResult, createColourLookup(class_names, palette));
    conditionBar.render(lastResult.query?.similar_to === state.fields.similar_to ? lastResult.reference_path : null);
    map.renderLasso();
  }

  async function fetchResult(query, preloadCount) {
    if (state.isAddressInvalid) throw Error(INVALID_ADDRESS_MESSAGE);
    const response = await postExplore(scope, "result", { query, facets: state.fields.facets });
    if (response.preparation) {
      const onclick = () => sendEvent({ prepare_text: query.text, objects: query.unit === "object" });
      const controls = [createElement("button", { onclick }, "Prepare it in the background")];
      throw Object.assign(Error(response.preparation), { controls });
    }
    const newResult = new Result(scope, response, query);
    await newResult.preload(preloadCount);
    return newResult;
  }

  // A query that fails shows no samples, so that nothing is mistaken for its result. The state is not changed.
  async function loadResult() {
    const { query } = state;
    const requestNumber = ++requestCount;
    const isSameQuery = JSON.stringify(query) === JSON.stringify(result?.query);
    if (!isSameQuery) panel.startLoading();
    const keepsPosition = getPositionKey(query) === getPositionKey(result?.query);
    renderControls();
    const outcome = await fetchResult(query, keepsPosition ? panel.getLoadedCount() : 0).catch((error) => error);
    if (requestNumber !== requestCount) return;
    result = outcome instanceof Result ? outcome : null;
    panel.setResult(result, keepsPosition);
    if (!result) return panel.showError(outcome, ...(outcome.controls ?? []));
    lastResult = result;
    renderControls();
    await panel.waitForImages(); // so that the map does not compete with them
    if (requestNumber === requestCount) map.load(result);
  }

  function handleHistoryNavigation() {
    if (element.isConnected) state.restoreFromAddress();
    else removeEventListener("popstate", handleHistoryNavigation);
  }

  root.replaceChildren(element);
  addEventListener("popstate", handleHistoryNavigation);
  state.restoreInitial();

  return (update) => {
    const hasNewVersion = update.data.version > Math.max(component.data.version, result?.version ?? 0);
    const hasNewColours = `${update.data.palette}` !== `${component.data.palette}`;
    component = update;
    panel.setData(component.data);
    viewBar.render(component.data, lastResult);
    subsetControls.render(component.data);
    state.writeAddress();
    if (hasNewVersion || hasNewColours) loadResult();
  };
}

function initialise(root) {
  let updatePage, renderedScope;
  return (component) => {
    // A page belongs to one data set, label set and annotator. A new one restores its state from the address.
    const scope = JSON.stringify(component.data.scope);
    if (scope !== renderedScope) updatePage = createPage(root, component);
    renderedScope = scope;
    updatePage(component);
  };
}

export default (component) => mountComponent(component, initialise);
