// The choice of one or two models, each with its confidence slider. `models` are the ModelInfo, and `choices` the
// ModelChoice, of services/model_predictions.py.
import { createDiv, createElement, updateChildren } from "../dom.js";
import { createOutcomeChip, OUTCOMES } from "./comparison.js";

export const MODEL_LETTERS = ["A", "B"];
const SLIDER_RANGE = { min: 0.01, max: 1, step: 0.01 };
const SLOT_TITLES = [
  { ariaLabel: "Model", emptyTitle: "No predictions" },
  { ariaLabel: "Second model", emptyTitle: "Compare with…" },
];
const LEGEND_OUTCOMES = ["ground_truth", "true_positive", "false_positive", "false_negative"];

export const findModel = (models, choice) => models.find(({ id }) => id === choice?.id);
export const listThresholds = (models, choices) =>
  choices.map((choice) => choice.threshold ?? findModel(models, choice)?.threshold);

// `onChange(choices)` reports a change, and `onInput(choices)` each step of a slider that is being dragged.
export function createModelControls({ onChange, onInput }) {
  const legend = createDiv(
    "outcome-legend",
    LEGEND_OUTCOMES.map((outcome) => createOutcomeChip({ outcome, text: OUTCOMES[outcome].title })),
  );
  const slots = SLOT_TITLES.map(createSlot);
  const element = createDiv(
    "model-controls",
    slots.map((slot) => slot.element),
    legend,
  );
  let models = [];
  let choices = [];

  // A second model stays only beside another model of its task.
  function chooseModel(index, id) {
    const [first, second] = Object.assign([...choices], { [index]: id && { id } });
    const isComparable = first && second && findModel(models, first)?.task === findModel(models, second)?.task;
    onChange(isComparable ? [first, second] : first ? [first] : []);
  }

  function createSlot({ ariaLabel, emptyTitle }, index) {
    const letter = createElement("b", {}, MODEL_LETTERS[index]);
    const select = createElement("select", { ariaLabel, onchange: () => chooseModel(index, select.value) });
    const slider = createElement("input", { type: "range", ariaLabel: `${ariaLabel} confidence`, ...SLIDER_RANGE });
    const output = createElement("output");
    const confidence = createElement("label", { title: "Minimum confidence" }, slider, output);
    const getChoices = () => choices.with(index, { ...choices[index], threshold: slider.valueAsNumber });
    let renderedThreshold;
    slider.oninput = () => {
      output.textContent = `≥ ${slider.valueAsNumber.toFixed(2)}`;
      onInput(getChoices());
    };
    slider.onchange = () => onChange(getChoices());
    slider.onpointerup = () => setTimeout(() => slider.blur()); // the arrow keys return to the images

    function render(offeredModels) {
      const choice = choices[index];
      const titles = new Map(offeredModels.map(({ id, architecture }) => [id, `${id} (${architecture})`]));
      if (choice && !titles.has(choice.id)) titles.set(choice.id, choice.id);
      updateChildren(select, [...titles], () => [
        new Option(emptyTitle, ""),
        ...[...titles].map(([id, title]) => new Option(title, id)),
      ]);
      select.value = choice?.id ?? "";
      letter.hidden = choices.length < 2;
      confidence.hidden = findModel(models, choice)?.task !== "detect";
      // A result that arrives during a drag must not reset the slider.
      const threshold = listThresholds(models, choices)[index];
      if (threshold == null || threshold === renderedThreshold) return;
      slider.value = renderedThreshold = threshold;
      output.textContent = `≥ ${threshold.toFixed(2)}`;
    }

    return { element: createDiv("model-slot", letter, select, confidence), render };
  }

  function render(newModels, newChoices) {
    [models, choices] = [newModels, newChoices];
    const task = findModel(models, choices[0])?.task;
    slots[0].render(models);
    slots[1].render(models.filter((model) => model.task === task));
    slots[1].element.hidden = !choices.length;
    legend.hidden = task !== "detect";
    element.hidden = !models.length && !choices.length;
  }

  return { element, render };
}
