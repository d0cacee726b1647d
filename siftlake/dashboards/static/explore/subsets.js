// The controls that open, save and remove the data set's subsets. Saving and removing are writes that Undo reverts.
import { createDiv, createElement, updateChildren } from "../dom.js";
import { getWriteLog } from "../writes.js";

export const NAME_REQUIRED_MESSAGE = "Enter your name at the top of the page. It is stored with your changes.";
const MAX_NAME_LENGTH = 100;

// Returns the `fields` that ask for a subset's name and warn about one of `existingNames`, and `getName()`.
export function createNameField(existingNames) {
  const input = createElement("input", { required: true, pattern: ".*\\S.*", maxLength: MAX_NAME_LENGTH });
  const warning = createElement("p", { hidden: true }, "This replaces the subset of that name.");
  const getName = () => input.value.trim();
  input.oninput = () => (warning.hidden = !existingNames.includes(getName()));
  return { fields: [createElement("label", {}, "Subset name", input), warning], getName };
}

// A lasso, an id list, a search by text and a condition on objects have no equivalent in `--where`.
const canBeLive = ({ unit, lasso, subset, text }) => unit === "sample" && !(lasso.length || subset || text);

function createSaveForm(query, existingNames, onSubmit) {
  const { fields, getName } = createNameField(existingNames);
  const liveOption = new Option("Live: follows these filters", "live");
  const kind = createElement("select", { ariaLabel: "Kind" }, liveOption, new Option("Frozen: these samples", "frozen"));
  liveOption.disabled = !canBeLive(query);
  kind.value = liveOption.disabled ? "frozen" : "live";
  const form = createElement("form", {}, fields, kind, createElement("button", { className: "primary" }, "Save"));
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit({ action: "save_subset", subset: getName(), query, frozen: kind.value === "frozen" });
  };
  return form;
}

export function createSubsetControls(state) {
  const select = createElement("select", { ariaLabel: "Open a subset" });
  const saveButton = createElement("button", { onclick: toggleForm }, "Save filters");
  const removeButton = createElement("button", { onclick: removeSubset }, "Remove subset");
  const formContainer = createDiv("bulk-form");
  const element = createDiv("subset-controls", select, saveButton, removeButton, formContainer);
  let data, renderedQuery;

  const closeForm = () => formContainer.replaceChildren();
  const askForName = () => formContainer.replaceChildren(createElement("p", { role: "alert" }, NAME_REQUIRED_MESSAGE));

  function submitWrite(request) {
    closeForm();
    getWriteLog(data).submit(request);
  }

  function toggleForm() {
    if (formContainer.hasChildNodes()) return closeForm();
    if (!data.scope.annotator) return askForName();
    formContainer.append(createSaveForm(state.query, data.subset_names, submitWrite));
    formContainer.querySelector("input").focus();
  }

  function removeSubset() {
    if (!data.scope.annotator) return askForName();
    const subset = state.fields.saved_subset;
    state.update({ saved_subset: "" });
    submitWrite({ action: "remove_subset", subset });
  }

  select.onchange = () => state.update({ saved_subset: select.value });
  element.addEventListener("keydown", (event) => event.key === "Escape" && closeForm());

  // A form is bound to the query that it was opened for, and closes when that changes.
  function render(componentData) {
    data = componentData;
    const query = JSON.stringify(state.query);
    if (query !== renderedQuery) closeForm();
    renderedQuery = query;
    const openName = state.fields.saved_subset;
    const names = [...new Set([...data.subset_names, openName])].filter(Boolean);
    updateChildren(select, names, () => [new Option("All samples", ""), ...names.map((name) => new Option(name, name))]);
    select.value = openName;
    select.hidden = names.length === 0;
    removeButton.hidden = !data.subset_names.includes(openName);
  }

  return { element, render };
}
