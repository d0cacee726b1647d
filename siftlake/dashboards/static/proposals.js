// A grid of `previews` with their proposed objects or mask. A click on one sends its id as `event`.
import { createElement, mountComponent } from "./dom.js";
import { createColourLookup, createTile, NO_LABELS } from "./rendering.js";

function createProposalButton(preview, getColour, onclick) {
  const { path, split, status, confidence } = preview;
  const notes = [status === "unsure" ? "unsure" : `${Math.round(100 * confidence)}%`, split !== "train" && split];
  return createElement(
    "button",
    { className: `proposal ${status}`, onclick },
    createTile({ ...preview, ...NO_LABELS, showsOutlines: true }, getColour),
    createElement("small", { title: path }, [...notes.filter(Boolean), path.split("/").at(-1)].join(" · ")),
  );
}

export default (component) =>
  mountComponent(component, (root) => (update) => {
    const { previews, class_names: classNames, palette } = update.data;
    const getColour = createColourLookup(classNames, palette);
    const buttons = previews.map((preview) =>
      createProposalButton(preview, getColour, () => update.setTriggerValue("event", preview.id)),
    );
    root.replaceChildren(createElement("div", { className: "proposal-grid" }, buttons));
  });
