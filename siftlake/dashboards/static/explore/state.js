// The one owner of the Explore page's query and selection. The controls and the results are rendered from it.
// It is stored in the URL's fragment, and in sessionStorage for a return through a link without a fragment.
import { createIdListReference, resolveIdListReference } from "./client.js";
import { Selection } from "./selection.js";

// The fields of SampleQuery in services/sample_query.py: what the grid shows, and its conditions.
const DEFAULT_VIEW = { unit: "sample", models: [] };
export const EMPTY_QUERY = {
  filters: {},
  where: "",
  lasso: [],
  subset: "",
  saved_subset: "",
  text: "",
  similar_to: "",
  sort: "",
  descending: false,
};
// `facets` is null until the user chooses the columns. `selected` is a reference to an id list.
const DEFAULT_FIELDS = { ...DEFAULT_VIEW, ...EMPTY_QUERY, subset_title: "", facets: null, colour: "", selected: "" };

// Streamlit drops the fragment when it removes the token from the URL, so the first one is read from the navigation.
let initialUrl = new URL(performance.getEntriesByType("navigation")[0].name);

const getStorageKey = (scope) => JSON.stringify(["explore", scope.dataset, scope.label_set]);

// Sets the fields with which the Explore page opens next, or at once if it is open.
export function presetExplore(scope, fields) {
  sessionStorage.setItem(getStorageKey(scope), encodeFragment(fields));
  if (location.pathname === "/explore") location.hash = encodeFragment(fields);
}

function encodeFragment(fields) {
  const parameters = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) {
    const isDefault = JSON.stringify(value) === JSON.stringify(DEFAULT_FIELDS[name]);
    if (!isDefault) parameters.set(name, typeof value === "string" ? value : JSON.stringify(value));
  }
  return parameters.toString();
}

// Throws for a damaged fragment, because ignoring one of its conditions would show samples that it excludes.
function decodeFragment(fragment) {
  const fields = { ...DEFAULT_FIELDS };
  for (const [name, text] of new URLSearchParams(fragment)) {
    const defaultValue = DEFAULT_FIELDS[name];
    fields[name] = typeof defaultValue === "string" ? text : JSON.parse(text);
    const expectedType = name === "facets" ? Array : defaultValue?.constructor;
    if (fields[name]?.constructor !== expectedType) throw Error(`Invalid field ${name}`);
  }
  for (const filter of Object.values(fields.filters)) {
    if (!Array.isArray(filter.values ?? [])) throw Error("Invalid field filters");
  }
  if (!fields.models.every((choice) => typeof choice.id === "string")) throw Error("Invalid field models");
  return fields;
}

export class ExploreState {
  selection = new Selection();
  fields = DEFAULT_FIELDS;
  isAddressInvalid = false;
  #scope;
  #pathname = location.pathname;
  #listeners;
  #selectionRevision = 0;
  #isRestoringSelection = false;

  // `listeners` has `onChange()`, and `onError(error)` for a selection that cannot be stored or restored.
  constructor(scope, listeners) {
    this.#scope = scope;
    this.#listeners = listeners;
    this.selection.subscribe(() => this.#isRestoringSelection || this.#storeSelection());
  }

  get query() {
    const names = Object.keys({ ...DEFAULT_VIEW, ...EMPTY_QUERY });
    return Object.fromEntries(names.map((name) => [name, this.fields[name]]));
  }

  restoreInitial() {
    const initialFragment = initialUrl?.pathname === location.pathname ? initialUrl.hash : "";
    initialUrl = null;
    this.#restore(
      (location.hash || initialFragment).slice(1) || (sessionStorage.getItem(getStorageKey(this.#scope)) ?? ""),
    );
  }

  restoreFromAddress() {
    if (this.#isCurrentPage()) this.#restore(location.hash.slice(1));
  }

  // Changes some fields. A changed query is a new entry of the browser's history.
  update(changes) {
    const [previousFields, previousQuery] = [this.fields, this.query].map((value) => JSON.stringify(value));
    this.fields = { ...this.fields, ...changes };
    if (JSON.stringify(this.fields) === previousFields && !this.isAddressInvalid) return;
    this.isAddressInvalid = false;
    this.writeAddress(JSON.stringify(this.query) === previousQuery ? "replaceState" : "pushState");
    this.#listeners.onChange();
  }

  // Merges `conditions` into the filter of `column`. A null condition is removed, and so is a filter without any.
  updateFilter(column, conditions) {
    const { [column]: filter, ...filters } = this.fields.filters;
    const entries = Object.entries({ ...filter, ...conditions }).filter(([, value]) => value != null);
    this.update({
      filters: entries.length ? { ...this.fields.filters, [column]: Object.fromEntries(entries) } : filters,
    });
  }

  // Changes the source of the column `similarity`. A threshold or sort order on the previous one no longer applies.
  updateSimilarity(changes) {
    const { similarity, ...filters } = this.fields.filters;
    this.update({ filters, sort: "", descending: false, ...changes });
  }

  // Changes some fields, and removes the filters, sort order and map colour of any column that is not in `columns`.
  updateColumns(changes, columns) {
    const { filters, sort, colour } = this.fields;
    this.update({
      filters: Object.fromEntries(Object.entries(filters).filter(([column]) => columns.includes(column))),
      ...(!columns.includes(sort) && { sort: "", descending: false }),
      colour: columns.includes(colour) ? colour : "",
      facets: null,
      ...changes,
    });
  }

  // Switches between samples and objects. The filters on `sharedColumns` and on the classes of objects stay.
  updateUnit(unit, sharedColumns, models) {
    const [previousColumn, classColumn] = unit === "object" ? ["drawn", "label"] : ["label", "drawn"];
    const { [previousColumn]: classFilter, ...otherFilters } = this.fields.filters;
    const filters = Object.fromEntries(Object.entries(otherFilters).filter(([name]) => sharedColumns.includes(name)));
    if (classFilter) filters[classColumn] = classFilter;
    const subset = unit === "object" ? {} : { subset: "", subset_title: "" }; // a list of samples has their objects
    this.selection.replace([]);
    this.updateColumns({ unit, models, filters, lasso: [], text: "", similar_to: "", ...subset }, sharedColumns);
  }

  writeAddress(method = "replaceState") {
    if (this.isAddressInvalid || !this.#isCurrentPage()) return;
    const fragment = encodeFragment(this.fields);
    sessionStorage.setItem(getStorageKey(this.#scope), fragment);
    history[method](history.state, "", location.pathname + location.search + (fragment && `#${fragment}`));
  }

  // The URL changes before Streamlit removes this page's component.
  #isCurrentPage() {
    const parameters = new URLSearchParams(location.search);
    const isInScope = (name) => (parameters.get(name) ?? this.#scope[name]) === this.#scope[name];
    return location.pathname === this.#pathname && isInScope("dataset") && isInScope("label_set");
  }

  async #restore(fragment) {
    try {
      [this.fields, this.isAddressInvalid] = [decodeFragment(fragment), false];
    } catch {
      [this.fields, this.isAddressInvalid] = [DEFAULT_FIELDS, true];
    }
    const revision = ++this.#selectionRevision;
    this.#showRestoredSelection([]);
    this.writeAddress();
    this.#listeners.onChange();
    if (!this.fields.selected) return;
    const { selected, unit, models } = this.fields;
    const ids = await resolveIdListReference(this.#scope, selected, { unit, models }).catch(this.#listeners.onError);
    if (ids && revision === this.#selectionRevision) this.#showRestoredSelection(ids);
  }

  #showRestoredSelection(ids) {
    this.#isRestoringSelection = true;
    this.selection.replace(ids);
    this.#isRestoringSelection = false;
  }

  // Until the new selection is stored, the address has none, so a reload cannot restore an earlier, larger one.
  async #storeSelection() {
    const revision = ++this.#selectionRevision;
    this.#setSelectedField("");
    const reference = await createIdListReference(this.#scope, [...this.selection.ids]).catch(this.#listeners.onError);
    if (reference && revision === this.#selectionRevision) this.#setSelectedField(reference);
  }

  #setSelectedField(selected) {
    this.fields = { ...this.fields, selected };
    this.writeAddress();
  }
}
