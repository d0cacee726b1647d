// The display of an issue of one box or mask region. An `item` is from `build_object_items` in
// services/object_review.py.
import { createChip } from "./rendering.js";

const ANNOTATED_COLOUR = "#ef4444";
const SUGGESTED_COLOUR = "#22c55e";
const REGION_COLOUR = "#ffffff"; // differs from the colour of every class in the mask
const CONTEXT_STYLE = { lineWidth: 0.6 };

const hasSameBox = (first, second) => second && ["x1", "y1", "x2", "y2"].every((name) => first[name] === second[name]);

export const isObjectItem = (item) => item.resolution === "correct";

// Returns the shapes that the issue is about: as annotated, solid, and as suggested, dashed.
export function listIssueShapes({ annotated, suggested }) {
  if (annotated && hasSameBox(annotated, suggested)) {
    const caption = `${annotated.label} → ${suggested.label}`;
    const colour = annotated.outline ? REGION_COLOUR : ANNOTATED_COLOUR;
    return [{ ...annotated, style: { colour, lineWidth: 1.5, caption } }];
  }
  const shapes = [];
  if (annotated) {
    const caption = `${suggested ? "now" : "remove"}: ${annotated.label}`;
    shapes.push({ ...annotated, style: { colour: ANNOTATED_COLOUR, lineWidth: 1.5, caption, isCaptionBelow: true } });
  }
  if (suggested) {
    const caption = `${annotated ? "suggested" : "add"}: ${suggested.label}`;
    shapes.push({ ...suggested, style: { colour: SUGGESTED_COLOUR, lineWidth: 1.5, caption, isDashed: true } });
  }
  return shapes;
}

// Shows the issue's shapes on `canvas`, with the image's other boxes as thin lines.
export function showObjectIssue(canvas, item, sample, getColour) {
  const boxes = item.task === "detect" ? (sample.boxes ?? []) : [];
  const ownIndex = boxes.findIndex((box) => hasSameBox(box, item.annotated) && box.label === item.annotated.label);
  const otherBoxes = boxes.filter((_, index) => index !== ownIndex).map((box) => ({ ...box, style: CONTEXT_STYLE }));
  const mask = item.task === "segment" ? sample.mask : null;
  canvas.showSample({ ...sample, mask, boxes: [...listIssueShapes(item), ...otherBoxes] }, getColour);
}

// Returns the title of the button that accepts the suggestion.
export function describeCorrection({ kind, annotated, suggested }) {
  if (!suggested) return "Remove the box";
  if (!annotated) return `Add the ${suggested.label} box`;
  if (kind === "misplaced_box") return "Move the box";
  return `Label ${annotated.outline ? "the region" : "it"} ${suggested.label}`;
}

// Returns the chips of the object's class, and of the suggested one if that differs.
export function createClassChips({ annotated, suggested }, getColour) {
  const labels = [...new Set([annotated?.label, suggested?.label].filter((label) => label != null))];
  return labels.flatMap((label, index) => [index ? " → " : "", createChip(label, getColour(label))]);
}
