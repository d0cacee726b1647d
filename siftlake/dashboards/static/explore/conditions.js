// A removable tag for each condition of the query, so that none applies unseen.
import { createDiv, createElement } from "../dom.js";
import { formatValue } from "./format.js";
import { createLinkButton } from "./results_panel.js";
import { EMPTY_QUERY } from "./state.js";

function describeFilter(column, { values, minimum, maximum, contains }) {
  const parts = [
    values && values.map(formatValue).join(" or "),
    minimum != null && `≥ ${minimum}`,
    maximum != null && `≤ ${maximum}`,
    contains != null && `contains ${contains}`,
  ];
  return `${column}: ${parts.filter(Boolean).join(", ")}`;
}

// Returns [description, function that removes the condition] pairs.
function listConditions(state, referencePath) {
  const { filters, where, lasso, subset, subset_title, saved_subset, text, similar_to } = state.fields;
  const reference = state.fields.unit === "object" && referencePath ? `an object in ${referencePath}` : referencePath;
  const clearedFilter = { values: null, minimum: null, maximum: null, contains: null };
  return [
    saved_subset && [`Subset: ${saved_subset}`, () => state.update({ saved_subset: "" })],
    subset && [subset_title || "A list of samples", () => state.update({ subset: "", subset_title: "" })],
    text && [`Text: ${text}`, () => state.updateSimilarity({ text: "" })],
    similar_to && [`Similar to ${reference ?? similar_to}`, () => state.updateSimilarity({ similar_to: "" })],
    where && [`SQL: ${where}`, () => state.update({ where: "" })],
    lasso.length > 0 && ["Lasso on the map", () => state.update({ lasso: [] })],
    ...Object.entries(filters).map(([column, filter]) => [
      describeFilter(column, filter),
      () => state.updateFilter(column, clearedFilter),
    ]),
  ].filter(Boolean);
}

export function createConditionBar(state) {
  const element = createDiv("conditions");
  let renderedJson;

  function render(referencePath) {
    const conditions = listConditions(state, referencePath);
    const conditionsJson = JSON.stringify([conditions, state.isAddressInvalid]);
    if (conditionsJson === renderedJson) return;
    renderedJson = conditionsJson;
    const tags = conditions.map(([title, onclick]) =>
      createElement(
        "button",
        { className: "condition", title: `Remove ${title}`, onclick },
        createElement("span", {}, title),
        "×",
      ),
    );
    const clearButton = createLinkButton("Clear filters", () => state.update({ ...EMPTY_QUERY, subset_title: "" }));
    element.replaceChildren(...tags, ...(tags.length || state.isAddressInvalid ? [clearButton] : []));
  }

  return { element, render };
}
