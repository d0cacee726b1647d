// The comparison of a sample's ground truth with one model's `overlay`, which is from services/model_predictions.py.
// Shapes are coloured by outcome. The ground truth is solid, and predictions are dashed.
import { formatLabel } from "../canvas/shapes.js";
import { createChip, decodeMask, encodeRuns, TRANSPARENT_CLASS_PATTERN } from "../rendering.js";

export const OUTCOMES = {
  ground_truth: { title: "ground truth", colour: "#22c55e" },
  true_positive: { title: "true positive", colour: "#38bdf8" },
  false_positive: { title: "false positive", colour: "#f43f5e" },
  false_negative: { title: "miss", colour: "#fbbf24" },
  wrong_class: { title: "wrong class", colour: "#c026d3" },
};
const IGNORED_COLOUR = "#9ca3af";
const CAUSE_TITLES = { class: "wrong class", localisation: "misplaced", duplicate: "duplicate" };
const VOID_CLASS_PATTERN = /^(void|ignored?|unlabell?ed)$/i;
const MASK_OUTCOMES = ["false_positive", "false_negative", "wrong_class"];

const formatPercentage = (fraction) => `${(100 * fraction).toFixed(1)}%`;

export const createOutcomeChip = ({ outcome, text }) => createChip(text, OUTCOMES[outcome]?.colour ?? IGNORED_COLOUR);

function styleTarget(target, threshold) {
  if (target.iscrowd) return { ...target, style: { colour: IGNORED_COLOUR, caption: `crowd: ${target.label}` } };
  const isMissed = target.match_confidence == null || target.match_confidence < threshold;
  const outcome = isMissed ? "false_negative" : "ground_truth";
  const emphasis = isMissed ? { caption: `miss: ${target.label}`, lineWidth: 1.3 } : { caption: "", lineWidth: 0.75 };
  return { ...target, outcome, style: { colour: OUTCOMES[outcome].colour, isCaptionBelow: true, ...emphasis } };
}

// A box without an outcome keeps its class's colour: its image is not annotated, or it lies in a crowd region.
function styleBox(box) {
  const style = { colour: OUTCOMES[box.outcome]?.colour, isDashed: true, lineWidth: 0.75 };
  if (box.outcome !== "false_positive") return { ...box, style };
  const caption = `${CAUSE_TITLES[box.cause] ?? "FP"}: ${formatLabel(box)}`;
  return { ...box, style: { ...style, caption, lineWidth: 1.3 } };
}

function compareBoxes({ boxes, targets }, threshold) {
  const shapes = [
    ...(targets ?? []).map((target) => styleTarget(target, threshold)),
    ...boxes.filter(({ confidence }) => confidence >= threshold).map(styleBox),
  ];
  const select = (outcome) => shapes.filter((shape) => (shape.outcome ?? null) === outcome);
  const count = (outcome, name) => ({ outcome, text: `${select(outcome).length} ${name}` });
  return {
    // Errors come first, so that their captions take precedence.
    boxes: ["false_negative", "false_positive", "ground_truth", "true_positive", null].flatMap(select),
    summary: targets
      ? [count("true_positive", "TP"), count("false_positive", "FP"), count("false_negative", "missed")]
      : [{ text: `${shapes.length} predicted, not annotated` }],
  };
}

// Returns an index into MASK_OUTCOMES plus 1, or 0 if the pixel is correct or irrelevant to `className`.
function classifyPixel(expected, predicted, className) {
  if (expected === predicted || VOID_CLASS_PATTERN.test(expected)) return 0;
  if (className != null) return [predicted, expected].indexOf(className) + 1;
  return [expected, predicted].findIndex((name) => TRANSPARENT_CLASS_PATTERN.test(name)) + 1 || MASK_OUTCOMES.length;
}

// Both masks have the same size.
function compareMasks(expected, predicted, className) {
  const outcomeTable = expected.classes.map((name) =>
    predicted.classes.map((other) => classifyPixel(name, other, className)),
  );
  const isLabelled = expected.classes.map((name) => !VOID_CLASS_PATTERN.test(name));
  const [values, predictedValues] = [expected, predicted].map((mask) => decodeMask(mask, [...mask.classes.keys()]));
  const counts = [0, ...MASK_OUTCOMES.map(() => 0)];
  for (let index = 0; index < values.length; index++) {
    const outcomeIndex = outcomeTable[values[index]][predictedValues[index]];
    if (isLabelled[values[index]]) counts[outcomeIndex]++;
    values[index] = outcomeIndex;
  }
  const labelledCount = counts.reduce((sum, count) => sum + count) || 1;
  const summary = MASK_OUTCOMES.map((outcome, index) => ({ outcome, fraction: counts[index + 1] / labelledCount }))
    .filter(({ fraction }) => fraction > 0)
    .map(({ outcome, fraction }) => ({ outcome, text: `${formatPercentage(fraction)} ${OUTCOMES[outcome].title}` }));
  const mask = {
    ...expected,
    runs: encodeRuns(values),
    classes: ["background", ...MASK_OUTCOMES],
    colours: [null, ...MASK_OUTCOMES.map((outcome) => OUTCOMES[outcome].colour)],
  };
  return { mask, summary: summary.length ? summary : [{ outcome: "true_positive", text: "no wrong pixel" }] };
}

function compareLabels({ label, source, tags }, { task, labels }) {
  const expected = task === "tag" ? tags : label != null && source !== "model" && [label];
  const getOutcome = (entry) => expected && (expected.includes(entry.label) ? "true_positive" : "false_positive");
  const summary = labels.map((entry) => ({ outcome: getOutcome(entry), text: formatLabel(entry) }));
  return { summary: summary.length ? summary : [{ text: "no tag predicted" }] };
}

function compareWithSample(sample, overlay, { threshold, maskLayer = "errors", className = null }) {
  if (!overlay) return { boxes: sample.boxes, mask: sample.mask, summary: [{ text: "not predicted" }] };
  if (overlay.boxes) return compareBoxes(overlay, threshold);
  if (overlay.labels) return compareLabels(sample, overlay);
  if (!sample.mask) return { mask: overlay.mask, summary: [{ text: "predicted, not annotated" }] };
  const { mask, summary } = compareMasks(sample.mask, overlay.mask, className);
  return { mask: { errors: mask, prediction: overlay.mask, ground_truth: sample.mask }[maskLayer], summary };
}

// Returns `sample` with the `boxes` and `mask` to draw, and a `summary` for `createOutcomeChip`. `options` has a
// detector's `threshold`, the `maskLayer` to show, and the `className` to which a mask's errors are limited.
export function compareWithGroundTruth(sample, overlay, options) {
  return { ...sample, boxes: [], mask: null, ...compareWithSample(sample, overlay, options) };
}
