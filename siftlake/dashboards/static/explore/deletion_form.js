// The form that deletes samples permanently. It shows the server's preview, and needs a typed confirmation.
import { createElement } from "../dom.js";
import { postExplore } from "./client.js";

export function buildDeletionForm({ scope }, sampleCount, samples) {
  const preview = createElement("pre", { className: "deletion-preview" }, "Finding what would be deleted…");
  const title = createElement("span", {}, "This cannot be undone");
  const input = createElement("input", { required: true, readOnly: true, autocomplete: "off" });
  postExplore(scope, "delete", { samples }).then(
    ({ summary, confirmation }) => {
      preview.textContent = summary.join("\n");
      title.textContent = `This cannot be undone. Type "${confirmation}" to confirm`;
      Object.assign(input, { pattern: confirmation, readOnly: false });
    },
    (error) => (preview.textContent = error.message),
  );
  return {
    fields: [preview, createElement("label", {}, title, input)],
    getRequest: () => ({ confirmation: input.value }),
  };
}
