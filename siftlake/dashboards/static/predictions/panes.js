// The viewer's canvases: one, or two side by side with the same zoom, each with one model's comparison.
import { buildUrl, fetchJson } from "../api.js";
import { createImageCanvas } from "../canvas/image_canvas.js";
import { createButton, createDiv, createElement, updateChildren } from "../dom.js";
import { compareWithGroundTruth, createOutcomeChip } from "./comparison.js";
import { createModelControls, findModel, listThresholds, MODEL_LETTERS } from "./model_controls.js";

const MASK_LAYERS = { errors: "Errors", prediction: "Prediction", ground_truth: "Ground truth" };
const MAX_CACHED_OVERLAYS = 40;

// `canvas` is the first one. `onChange()` is called when the comparisons need to be drawn again.
export function createComparisonPanes(canvas, initialChoices, onChange) {
  const controls = createModelControls({ onChange: setChoices, onInput: setChoices });
  const layerButtons = createDiv("mask-layers");
  const headers = MODEL_LETTERS.map(() => createDiv("pane-header"));
  const element = createDiv("panes", canvas.element, createDiv("model-bar", controls.element, layerButtons), headers);
  const overlays = new Map(); // URL -> { overlay, error }, where both are undefined during loading
  let choices = initialChoices;
  let maskLayer = "errors";
  let secondCanvas, comparisons, comparedInputs;

  function setChoices(newChoices) {
    choices = newChoices;
    onChange();
  }

  function setMaskLayer(name) {
    maskLayer = name;
    onChange();
  }

  function getOverlay({ scope: { dataset, label_set }, version }, sampleId, modelId) {
    const url = buildUrl("editor/overlay", { dataset, label_set, sample: sampleId, model: modelId, version });
    if (!overlays.has(url)) {
      if (overlays.size >= MAX_CACHED_OVERLAYS) overlays.delete(overlays.keys().next().value);
      overlays.set(url, {});
      fetchJson(url)
        .then(
          (overlay) => overlays.set(url, { overlay }),
          (error) => overlays.set(url, { error: error.message }),
        )
        .then(onChange);
    }
    return overlays.get(url);
  }

  function getCanvases() {
    const isPair = choices.length > 1;
    if (isPair && !secondCanvas) {
      secondCanvas = createImageCanvas();
      element.append(secondCanvas.element);
    } else if (!isPair) {
      secondCanvas?.element.remove();
      secondCanvas = undefined;
    }
    canvas.setPeer(secondCanvas ?? null);
    element.classList.toggle("pair", isPair);
    return isPair ? [canvas, secondCanvas] : [canvas];
  }

  // Returns `sample` as each chosen model's pane shows it. The result is reused while its inputs are the same.
  function compareSample(data, sample, className) {
    const entries = choices.map(({ id }) => getOverlay(data, sample.id, id));
    const thresholds = listThresholds(data.models, choices);
    const inputs = [sample, className, maskLayer, `${thresholds}`, entries[0], entries[1]];
    if (inputs.every((input, index) => input === comparedInputs?.[index])) return comparisons;
    comparedInputs = inputs;
    comparisons = entries.map(({ overlay, error }, index) =>
      overlay === undefined
        ? { ...sample, boxes: [], mask: null, summary: [{ text: error ?? "loading" }] }
        : compareWithGroundTruth(sample, overlay, { threshold: thresholds[index], maskLayer, className }),
    );
    return comparisons;
  }

  function renderControls({ models }) {
    controls.render(models, choices);
    layerButtons.hidden = findModel(models, choices[0])?.task !== "segment";
    updateChildren(layerButtons, maskLayer, () =>
      Object.entries(MASK_LAYERS).map(([name, title]) =>
        createButton(null, title, () => setMaskLayer(name), { className: name === maskLayer ? "active" : "" }),
      ),
    );
    headers.forEach((header, index) => {
      const comparison = comparisons[index];
      const title = choices.length > 1 && createElement("b", {}, `${MODEL_LETTERS[index]}: ${choices[index].id}`);
      header.hidden = !comparison;
      header.replaceChildren(title || "", ...(comparison?.summary ?? []).map(createOutcomeChip));
    });
  }

  return {
    element,

    // Returns the `canvases`, and the `comparisons` of `sample` to draw on them; none without a model.
    // `data` is the component's, and `className` limits the errors of a mask to one class.
    update(data, sample, className) {
      compareSample(data, sample, className);
      renderControls(data);
      return { canvases: getCanvases(), comparisons };
    },

    prefetch(data, sampleId) {
      for (const { id } of choices) getOverlay(data, sampleId, id);
    },
  };
}
