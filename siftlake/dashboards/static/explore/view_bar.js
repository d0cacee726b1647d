// What the Explore page shows: images or objects, and the predictions of which models.
import { createDiv, createElement, updateChildren } from "../dom.js";
import { createModelControls, findModel } from "../predictions/model_controls.js";
import { formatUnitCount } from "./format.js";
import { createLinkButton } from "./results_panel.js";

const UNIT_TITLES = { sample: "Images", object: "Objects" };

// Objects are matched only with the boxes of a detector.
const canShow = (unit, model) => unit === "sample" || model?.task === "detect";

function describeUnembedded({ objects, masks }) {
  if (masks) return `The regions of ${formatUnitCount(masks, "mask")} appear after embedding.`;
  return objects ? `The map and the search lack ${formatUnitCount(objects, "object")}.` : "";
}

// `onThresholdInput(choices)` is called while a confidence slider is dragged, and `onEmbed()` to start `embed`.
export function createViewBar(state, { onThresholdInput, onEmbed }) {
  const unitButtons = Object.entries(UNIT_TITLES).map(([unit, title]) =>
    createElement("button", { value: unit, onclick: () => chooseUnit(unit) }, title),
  );
  const unitToggle = createDiv("unit-toggle", unitButtons);
  const modelControls = createModelControls({ onChange: chooseModels, onInput: onThresholdInput });
  const hint = createElement("small", { className: "embedding-hint" });
  const element = createDiv("view-bar", unitToggle, modelControls.element, hint);
  let models, result;

  function chooseUnit(unit) {
    const choices = state.fields.models.filter((choice) => canShow(unit, findModel(models, choice)));
    if (unit !== state.fields.unit) state.updateUnit(unit, result.shared_columns, choices);
  }

  // The conditions on a model's columns stay as long as those columns do.
  function chooseModels(choices) {
    const previousChoices = state.fields.models;
    const [previousTask, task] = [previousChoices, choices].map(([first]) => findModel(models, first)?.task);
    if (!previousChoices.length || (task === previousTask && choices.length >= previousChoices.length))
      return state.update({ models: choices });
    const isKept = (column) =>
      task === previousTask ? !/_b$|^error_change$/.test(column) : column === "similarity";
    return state.updateColumns({ models: choices }, [...result.plain_columns, ...result.columns.filter(isKept)]);
  }

  // `lastResult` is the latest one that loaded.
  function render(data, lastResult) {
    const { unit, models: choices } = state.fields;
    [models, result] = [data.models, lastResult];
    for (const button of unitButtons) {
      button.classList.toggle("active", button.value === unit);
      button.ariaPressed = String(button.value === unit);
    }
    unitToggle.hidden = !data.has_objects && unit === "sample";
    modelControls.render(
      models.filter((model) => canShow(unit, model)),
      choices,
    );
    const text = unit === "object" && result.unembedded ? describeUnembedded(result.unembedded) : "";
    updateChildren(hint, text, () => (text ? [text, createLinkButton("Embed", onEmbed)] : []));
    element.hidden = unitToggle.hidden && modelControls.element.hidden;
  }

  return { element, render };
}
