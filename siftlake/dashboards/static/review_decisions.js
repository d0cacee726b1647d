// The decisions that a review item offers. An `item` is from `build_review_items` in services/issue_review.py, and
// `candidate` is the one of its candidates that the user has selected.
import { describeCorrection, isObjectItem } from "./object_review.js";
import { describeTagChange } from "./tags.js";

export const ISSUE_TITLES = {
  label: "The label is probably wrong",
  label_conflict: "Copies of one image have different labels",
  wrong_tags: "A tag is probably missing or wrong",
  disputed: "The annotators disagree",
  model_disagrees: "The model confidently predicts something else",
  leak: "A copy or a related image is in another split",
  duplicate: "Identical files",
  near_duplicate: "Nearly identical images",
  outlier: "Unlike every other sample",
  blurry: "Blurred",
  dark: "Too dark",
  synthetic: "A generated image that training uses",
  bad_box: "A box is invalid",
  wrong_class: "The class of a box is probably wrong",
  missing_box: "An object has no box",
  misplaced_box: "A box does not fit its object",
  spurious_box: "A box has no object",
  duplicate_box: "An object has two boxes",
  wrong_mask: "The class of a region is probably wrong",
};

const listCandidateIds = (item) => item.candidates.map(({ id }) => id);
const buildRequest = (item, action, fields) => ({ action, kind: item.kind, issues: item.issues, ...fields });

// Returns whether an item without a suggested class concerns boxes or a mask.
export const isAboutGeometry = (item, candidate) =>
  item.kind === "bad_box" || (item.kind === "model_disagrees" && candidate.drawn != null);

// Of several copies, the default is the one that the audit would keep.
export function getDefaultCandidate(item) {
  const id = item.resolution === "exclude" ? item.other_id : item.id;
  return item.candidates.find((candidate) => candidate.id === id) ?? item.candidates[0];
}

// Returns the `title` of the accept button and its write `request`. Without a request, the sample must be edited.
export function planAcceptance(item, candidate) {
  const candidateIds = listCandidateIds(item);
  if (isObjectItem(item))
    return { title: describeCorrection(item), request: buildRequest(item, "accept", { samples: candidateIds }) };
  if (item.resolution === "retag") {
    const request = buildRequest(item, "accept", { samples: candidateIds, tags: item.new_tags });
    return { title: describeTagChange(candidate.tags, item.new_tags), request };
  }
  if (item.resolution === "relabel") {
    return { title: `Label it ${item.new_label}`, request: planClassChoice(item, candidate, item.new_label) };
  }
  if (item.resolution === "unify" && candidate.label != null) {
    const title = `Label ${candidateIds.length === 2 ? "both" : `all ${candidateIds.length}`} ${candidate.label}`;
    return { title, request: planClassChoice(item, candidate, candidate.label) };
  }
  if (item.resolution !== "exclude") return { title: "Correct it" };
  if (candidateIds.length === 1)
    return { title: "Exclude it", request: buildRequest(item, "accept", { samples: candidateIds }) };
  const samples = candidateIds.filter((id) => id !== candidate.id);
  const title = `Keep this, exclude ${samples.length === 1 ? "the other" : `the other ${samples.length}`}`;
  return { title, request: buildRequest(item, "accept", { samples }) };
}

export const planDismissal = (item) =>
  buildRequest(item, "dismiss", { samples: isObjectItem(item) ? listCandidateIds(item) : item.issues });

// A class replaces that of the suggestion. Choosing the class that the object has already dismisses its class issue.
function planObjectClassChoice(item, label) {
  if (!item.suggested) return undefined;
  if (label === item.annotated?.label && item.kind !== "misplaced_box") return planDismissal(item);
  return buildRequest(item, "accept", { samples: listCandidateIds(item), label });
}

// A class resolves a label issue, for every copy. With any other issue it only corrects the selected sample's label.
export function planClassChoice(item, candidate, label) {
  if (isObjectItem(item)) return planObjectClassChoice(item, label);
  if (item.resolution === "retag") return undefined;
  const isLabelIssue = item.resolution === "edit" ? !isAboutGeometry(item, candidate) : item.resolution !== "exclude";
  if (isLabelIssue) return buildRequest(item, "accept", { samples: listCandidateIds(item), label });
  return { action: "annotate", kind: item.kind, samples: [candidate.id], label, review: true, hand_picked: true };
}

// Returns whether the write `request` resolves `item`, directly or by changing one of its copies.
export function resolvesItem({ action, kind, issues, samples }, item) {
  if (kind !== item.kind || !["accept", "dismiss"].includes(action)) return false;
  const changesCandidate =
    action === "accept" && !isObjectItem(item) && listCandidateIds(item).some((id) => samples.includes(id));
  return changesCandidate || item.issues.some((id) => issues.includes(id));
}

// Returns a line of guidance for an item with several candidates.
export function describeCandidates(item) {
  if (item.resolution === "unify") return "Select the copy with the correct label (← →), or press a class key.";
  const hasOneLabel = new Set(item.candidates.map(({ label }) => label)).size === 1;
  return `Select the image to keep (← →).${hasOneLabel ? "" : " Their labels differ."}`;
}
