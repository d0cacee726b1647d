// Tiles that show the outcomes of one or two models. `thresholds` has the minimum confidence of each.
import { getThumbnailUrl } from "../api.js";
import { formatLabel } from "../canvas/shapes.js";
import { createDiv } from "../dom.js";
import { createAnnotationLayers, createImageFrame, createTile } from "../rendering.js";
import { compareWithGroundTruth, createOutcomeChip, OUTCOMES } from "./comparison.js";
import { MODEL_LETTERS } from "./model_controls.js";

const COLUMN_SUFFIXES = ["", "_b"]; // of each model's columns; see services/error_columns.py
const SHORT_TITLES = { true_positive: "TP", false_positive: "FP", false_negative: "miss" };

// Returns a tile with a pane for each of the sample's `overlays`. Its `setThresholds(thresholds)` redraws them.
export function createComparisonTile(sample, getColour, thresholds) {
  const frames = sample.overlays.map(() => createImageFrame(sample, getThumbnailUrl(sample)));
  const summaries = frames.map(() => createDiv("outcomes"));
  const panes = frames.map((frame, index) => createDiv("pane", frame, summaries[index]));
  const tile = createTile({ ...sample, prediction: null, predicted_tags: null }, getColour, panes);
  tile.setThresholds = (newThresholds) => {
    frames.forEach((frame, index) => {
      const comparison = compareWithGroundTruth(sample, sample.overlays[index], { threshold: newThresholds[index] });
      frame.replaceChildren(frame.firstChild, ...createAnnotationLayers(comparison, getColour));
      const letter = frames.length > 1 ? MODEL_LETTERS[index] : "";
      summaries[index].replaceChildren(letter, ...comparison.summary.map(createOutcomeChip));
    });
  };
  tile.setThresholds(thresholds);
  return tile;
}

// Returns the tile of an object or a false positive, which has the columns of `add_object_outcomes`.
export function createOutcomeTile(object, getColour, modelCount) {
  const matches = COLUMN_SUFFIXES.map((suffix, index) => ({
    letter: modelCount > 1 ? `${MODEL_LETTERS[index]}: ` : "",
    outcome: object[`outcome${suffix}`],
    confidence: object[`confidence${suffix}`],
  })).filter(({ outcome }) => outcome);
  if (!matches.length) return createTile(object, getColour);
  const [{ outcome }] = matches;
  const isPredicted = outcome === "false_positive";
  const colour = OUTCOMES[outcome === "true_positive" ? "ground_truth" : outcome].colour;
  const shapes = object.crop_shapes.map((shape) => ({ ...shape, style: { colour, isDashed: isPredicted } }));
  const tile = createTile({ ...object, crop_shapes: shapes }, getColour);
  const chips = matches.map((match) => {
    const confidence = match.outcome === "false_negative" ? null : match.confidence;
    const text = match.letter + formatLabel({ label: SHORT_TITLES[match.outcome], confidence });
    return createOutcomeChip({ outcome: match.outcome, text });
  });
  tile.append(createDiv("outcomes", chips));
  tile.classList.toggle("predicted", isPredicted);
  return tile;
}
