// Finds the objects that resemble the finished ones. A proposal joins the annotation only when it is accepted.
import { createLabelledShapeNodes } from "../canvas/nodes.js";
import { containsPoint, formatLabel, getArea, isInOutline } from "../canvas/shapes.js";
import { displaySettings } from "../canvas/view_controls.js";
import { clamp } from "../dom.js";

const HOLDOUT_SPLITS = ["val", "test"];
const MAX_NAMED_PROPOSALS = 12; // more name tags would hide the objects
const CONFIDENCE_STEPS = { "[": 0.1, "]": -0.1 };
const CONFIDENCE_RANGE = [0.1, 0.9];

export function createSimilarTool({ state, canvas, assistant, getColour, showNotice, addObjects, isActive }) {
  const { settings } = state;
  const proposalsByAnnotation = new WeakMap(); // so that undoing an acceptance shows its proposals again
  let currentSearch = null;

  const listProposals = () => proposalsByAnnotation.get(state.annotation) ?? [];
  const listShown = () => listProposals().filter(({ confidence }) => confidence >= settings.minConfidence);

  async function search() {
    const { annotation } = state;
    const thisSearch = (currentSearch = {});
    let message;
    showNotice(`Finding more ${settings.similarClass == null ? "objects" : `of ${settings.similarClass}`}…`);
    try {
      proposalsByAnnotation.set(annotation, await assistant.findSimilar(annotation, settings.similarClass));
    } catch (error) {
      message = error.message;
    }
    if (thisSearch !== currentSearch) return;
    currentSearch = null;
    if (!isActive()) return;
    showNotice(message ?? describeProposals());
    state.refresh();
  }

  function describeProposals() {
    const count = listShown().length;
    if (count) return `${count} proposed. Click accepts one, Shift+click rejects it, Enter accepts all.`;
    const [best] = listProposals();
    return best ? `The best match is only ${formatLabel(best)}. Press ] to show it.` : "Nothing similar was found.";
  }

  function resolveProposals(proposals, isAccepted) {
    const remainingProposals = listProposals().filter((proposal) => !proposals.includes(proposal));
    if (isAccepted) addObjects(proposals.map(({ confidence, ...shape }) => shape));
    proposalsByAnnotation.set(state.annotation, remainingProposals);
    state.refresh();
  }

  // Prefers an outline to a box around the pointer, and then the smaller one.
  function findProposal({ point }) {
    const proposals = listShown().filter((shape) => containsPoint(shape, point));
    proposals.sort((first, second) => getArea(first) - getArea(second));
    return proposals.find((shape) => isInOutline(shape, point)) ?? proposals[0];
  }

  // Lowering the threshold always shows the best proposal, which is the first.
  function changeThreshold(step) {
    const bestConfidence = (step < 0 && listProposals()[0]?.confidence) || 1;
    const tenths = Math.min(Math.round(10 * (settings.minConfidence + step)), Math.floor(10 * bestConfidence));
    const minConfidence = clamp(tenths / 10, ...CONFIDENCE_RANGE);
    state.changeSettings({ minConfidence });
    showNotice(`${listShown().length} proposed with a confidence of at least ${100 * minConfidence}%.`);
  }

  // During a search, Enter must not save the image without the objects that are about to appear.
  function handleKey(key) {
    if (key === "enter" && currentSearch) showNotice("Still searching. Escape cancels.");
    else if (key === "enter" && listShown().length) resolveProposals(listShown(), true);
    else if (key === "escape" && (currentSearch || listProposals().length)) {
      currentSearch = null;
      resolveProposals(listProposals(), false);
    } else if (key in CONFIDENCE_STEPS) changeThreshold(CONFIDENCE_STEPS[key]);
    else return false;
    return true;
  }

  return {
    title: "Find more",
    activate(selectedShape) {
      settings.similarClass = selectedShape?.label;
      search();
    },
    // The tool stays active on the next image, and searches it unless it has objects or is held out.
    resume() {
      const { boxes, mask } = state.annotation;
      const isEmpty = mask ? mask.runs.length === 2 : boxes.length === 0;
      if (isEmpty && !canvas.sample.isStored && !HOLDOUT_SPLITS.includes(canvas.sample.split)) search();
    },
    release(pointer) {
      const proposal = findProposal(pointer);
      if (proposal) resolveProposals([proposal], !pointer.event.shiftKey);
    },
    getCursor: (pointer) => (currentSearch ? "progress" : findProposal(pointer) ? "pointer" : "default"),
    createNodes(pointer) {
      const hoveredShape = pointer && findProposal(pointer);
      const shapes = listShown();
      return shapes.flatMap((shape) => {
        const isHovered = shape === hoveredShape;
        const hasName = isHovered || (displaySettings.showsNames && shapes.length <= MAX_NAMED_PROPOSALS);
        const style = { hasName, isDashed: true, fillOpacity: isHovered ? 0.4 : 0.1 };
        return createLabelledShapeNodes(shape, getColour(shape.label), canvas.viewport, style);
      });
    },
    handleKey,
    listCommands: () =>
      listProposals().length
        ? [
            ["enter", `Accept ${listShown().length}`, listShown().length > 0],
            ["[", "Fewer", true],
            ["]", "More", true],
          ]
        : [],
  };
}
