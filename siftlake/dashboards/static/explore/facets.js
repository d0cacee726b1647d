// The filter panel: a filter for each chosen column, beside its counts or histogram (services/column_filters.py).
import { clamp, createDiv, createElement } from "../dom.js";
import { createChip } from "../rendering.js";
import { formatCount, formatValue } from "./format.js";

const COLLAPSED_CHOICE_COUNT = 12;
const MAX_LISTED_CHOICES = 500;
const SLIDER_STEP_COUNT = 200;
const CLASS_COLUMNS = ["label", "prediction", "prediction_b", "drawn", "tags", "predicted_tags"];

// Replaces the children only if they differ, because moving an element takes away its focus.
function setChildren(parent, children) {
  const isUnchanged =
    children.length === parent.children.length && children.every((child, index) => child === parent.children[index]);
  if (isUnchanged) return;
  const focusedElement = parent.getRootNode().activeElement;
  parent.replaceChildren(...children);
  if (parent.contains(focusedElement)) focusedElement.focus();
}

// Each control calls `setConditions` with fields of a ColumnFilter, and has `render(facet, filter, getColour)`.
function createChoiceControl(column, setConditions) {
  const search = createElement("input", { type: "search", placeholder: "Find a value", ariaLabel: `Find a ${column}` });
  const list = createDiv("choices");
  const expandButton = createElement("button", { className: "link" });
  const rows = new Map();
  let isExpanded = false;
  let renderArguments;

  function getRow(value) {
    if (!rows.has(value)) {
      const checkbox = createElement("input", { type: "checkbox", ariaLabel: `${column}: ${formatValue(value)}` });
      checkbox.onchange = () => {
        const values = (renderArguments[1].values ?? []).filter((other) => other !== value);
        if (checkbox.checked) values.push(value);
        setConditions({ values: values.length ? values : null });
      };
      rows.set(
        value,
        createElement("label", { className: "choice" }, checkbox, createElement("span"), createElement("output")),
      );
    }
    return rows.get(value);
  }

  function render(facet, filter, getColour) {
    renderArguments = [facet, filter, getColour];
    const checkedValues = filter.values ?? [];
    // A chosen value stays in the list after its last sample is relabelled, since it still filters the grid.
    const absentValues = checkedValues.filter((value) => facet.choices.every((choice) => choice.value !== value));
    const choices = [...facet.choices, ...absentValues.map((value) => ({ value, count: 0, total: 0 }))];
    const maxCount = choices.reduce((maximum, { count }) => Math.max(maximum, count), 1);
    const matches = choices.filter(({ value }) =>
      formatValue(value).toLowerCase().includes(search.value.toLowerCase()),
    );
    const limit = isExpanded ? MAX_LISTED_CHOICES : COLLAPSED_CHOICE_COUNT;
    const listed = matches.filter(
      ({ value }, index) => index < limit || value === null || checkedValues.includes(value),
    );
    const listedRows = listed.map(({ value, count, total }) => {
      const row = getRow(value);
      const [checkbox, name, output] = row.children;
      const isClass = value !== null && CLASS_COLUMNS.includes(column);
      checkbox.checked = checkedValues.includes(value);
      name.replaceChildren(isClass ? createChip(value, getColour(value)) : formatValue(value));
      output.replaceChildren(
        formatCount(count),
        count === total ? "" : createElement("small", {}, ` / ${formatCount(total)}`),
      );
      row.title = formatValue(value);
      row.style.setProperty("--fraction", `${(100 * count) / maxCount}%`);
      row.classList.toggle("empty", count === 0);
      return row;
    });
    setChildren(list, listedRows);
    search.hidden = choices.length <= COLLAPSED_CHOICE_COUNT + 1 && !search.value;
    expandButton.hidden = listed.length === matches.length && !isExpanded;
    expandButton.textContent = isExpanded ? "Show fewer" : `Show ${formatCount(matches.length - listed.length)} more`;
  }

  search.oninput = () => render(...renderArguments);
  expandButton.onclick = () => {
    isExpanded = !isExpanded;
    render(...renderArguments);
  };
  return { element: createDiv("", search, list, expandButton), render };
}

// A slider at its end of the range sets no bound, so neither rounding nor a missing value drops a sample.
function createRangeControl(column, setConditions) {
  const histogram = createDiv("histogram");
  const missingNote = createElement("small");
  const bounds = ["minimum", "maximum"].map((name) => ({
    name,
    slider: createElement("input", { type: "range", min: 0, ariaLabel: `${column} ${name} slider` }),
    input: createElement("input", { type: "number", step: "any", ariaLabel: `${column} ${name}` }),
  }));
  const [lower, upper] = bounds;
  let facet, stepCount, renderedFilterJson;

  function getSliderValue({ name, slider }) {
    if (slider.valueAsNumber === (name === "minimum" ? 0 : stepCount)) return null;
    const span = facet.maximum - facet.minimum;
    const value = facet.minimum + (span * slider.valueAsNumber) / stepCount;
    if (value >= facet.maximum || value <= facet.minimum) return clamp(value, facet.minimum, facet.maximum);
    return +value.toFixed(facet.is_integer ? 0 : clamp(3 - Math.floor(Math.log10(span)), 0, 100));
  }

  function highlightBins() {
    const [start, end] = bounds.map(({ slider }) => (slider.valueAsNumber / stepCount) * histogram.children.length);
    [...histogram.children].forEach((bin, index) => bin.classList.toggle("outside", index + 1 < start || index > end));
    lower.slider.style.zIndex = lower.slider.valueAsNumber > stepCount / 2 ? 1 : ""; // both thumbs stay reachable
  }

  for (const bound of bounds) {
    const { name, slider, input } = bound;
    slider.oninput = () => {
      const limit = bound === lower ? Math.min : Math.max;
      slider.value = limit(lower.slider.valueAsNumber, upper.slider.valueAsNumber);
      input.value = getSliderValue(bound) ?? "";
      highlightBins();
    };
    slider.onchange = () => setConditions({ [name]: getSliderValue(bound) });
    input.onchange = () => setConditions({ [name]: input.value === "" ? null : input.valueAsNumber });
  }

  function render(newFacet, filter) {
    facet = newFacet;
    const span = facet.maximum - facet.minimum;
    const maxTotal = Math.max(...facet.totals);
    stepCount = facet.is_integer ? Math.min(span, SLIDER_STEP_COUNT) : SLIDER_STEP_COUNT;
    const bins = facet.totals.map((total, index) => {
      const count = facet.counts[index];
      const [start, end] = [index, index + 1].map((edge) =>
        formatValue(facet.minimum + (span * edge) / facet.totals.length),
      );
      // The square root keeps a few outliers visible beside a peak of thousands.
      const [totalHeight, countHeight] = [total, count].map((value) => 100 * Math.sqrt(value / maxTotal));
      const title = `${start} to ${end}: ${formatCount(count)} of ${formatCount(total)}`;
      return createElement("i", { title, style: `--total: ${totalHeight}%; --count: ${countHeight}%` });
    });
    histogram.replaceChildren(...bins);
    // New counts alone must not reset a bound that the user is typing or dragging.
    const filterJson = JSON.stringify([filter, facet.minimum, facet.maximum]);
    for (const { name, slider, input } of filterJson === renderedFilterJson ? [] : bounds) {
      slider.max = stepCount;
      slider.value = Math.round((stepCount * ((filter[name] ?? facet[name]) - facet.minimum)) / span);
      input.value = filter[name] ?? "";
      input.placeholder = formatValue(facet[name]);
    }
    renderedFilterJson = filterJson;
    missingNote.textContent = facet.missing ? `${formatCount(facet.missing)} have no value, and match no bound.` : "";
    highlightBins();
  }

  const sliders = createDiv("range-sliders", lower.slider, upper.slider);
  return {
    element: createDiv("", histogram, sliders, createDiv("range-inputs", lower.input, upper.input), missingNote),
    render,
  };
}

function createTextControl(column, setConditions) {
  const input = createElement("input", { placeholder: "contains", ariaLabel: `${column} contains` });
  let renderedText;
  input.onchange = () => setConditions({ contains: input.value || null });

  function render(_, { contains = "" }) {
    if (contains !== renderedText) input.value = renderedText = contains;
  }

  return { element: input, render };
}

const CONTROL_FACTORIES = { choices: createChoiceControl, range: createRangeControl, text: createTextControl };

export function createFacetPanel(state) {
  const sectionList = createDiv("facet-list");
  const columnSelect = createElement("select", { ariaLabel: "Filter by" });
  const sections = new Map();
  let shownColumns = [];
  let renderedOptions;

  const setColumns = (columns, changes) =>
    state.update({ facets: columns.filter((name) => name !== "similarity"), ...changes });

  function removeColumn(column) {
    const { [column]: _, ...filters } = state.fields.filters;
    setColumns(
      shownColumns.filter((name) => name !== column),
      { filters },
    );
  }

  function getSection(column, kind) {
    if (sections.get(column)?.kind !== kind) {
      const control = CONTROL_FACTORIES[kind](column, (conditions) => state.updateFilter(column, conditions));
      const removeProperties = {
        className: "link",
        ariaLabel: `Remove the filter ${column}`,
        hidden: column === "similarity",
      };
      const removeButton = createElement("button", { ...removeProperties, onclick: () => removeColumn(column) }, "×");
      const header = createElement("header", {}, createElement("h4", {}, column), removeButton);
      const element = createElement("section", { className: "facet" }, header, control.element);
      element.dataset.column = column;
      sections.set(column, { kind, control, element });
    }
    return sections.get(column);
  }

  columnSelect.onchange = () => {
    setColumns([columnSelect.value, ...shownColumns]);
    columnSelect.value = "";
  };

  return {
    element: createElement("aside", { className: "facets", ariaLabel: "Filters" }, columnSelect, sectionList),

    render({ facets, columns }, getColour) {
      shownColumns = Object.keys(facets);
      const elements = Object.entries(facets).map(([column, facet]) => {
        const { control, element } = getSection(column, facet.kind);
        control.render(facet, state.fields.filters[column] ?? {}, getColour);
        return element;
      });
      setChildren(sectionList, elements);
      const otherColumns = columns.filter((name) => !shownColumns.includes(name));
      if (`${otherColumns}` === renderedOptions) return;
      renderedOptions = `${otherColumns}`;
      const options = otherColumns.map((name) => new Option(name, name));
      columnSelect.replaceChildren(new Option("Filter by…", ""), ...options);
    },
  };
}
