// The buttons and forms that label, tag, queue, exclude, restore, save, export or delete samples, and that edit objects.
// A form is bound to the exact ids that it was opened for, and closes when those change.
import { createDiv, createElement } from "../dom.js";
import { postExplore } from "./client.js";
import { buildDeletionForm } from "./deletion_form.js";
import { formatUnitCount } from "./format.js";
import { createNameField, NAME_REQUIRED_MESSAGE } from "./subsets.js";

const MAX_QUEUE_COUNT = 1000;
const TAG_ACTIONS = { add_tags: "Add", remove_tags: "Remove", annotate: "Replace all with" };
const OBJECT_TASKS = ["detect", "segment"];

const createField = (title, ...controls) => createElement("label", {}, title, ...controls);
const createOptions = (values) => values.map((value) => createElement("option", { value }, value));

function buildClassForm(classNames, requestFields) {
  const input = createElement("input", { required: true, pattern: ".*\\S.*", placeholder: "Choose or type" });
  input.setAttribute("list", "bulk-classes");
  input.autocomplete = "off";
  const classList = createElement("datalist", { id: "bulk-classes" }, createOptions(classNames));
  return {
    fields: [createField("Class", input), classList],
    getRequest: () => ({ ...requestFields, label: input.value }),
  };
}

// Each returns a form's `fields`, and `getRequest()` for the fields of its write or export.
const SAMPLE_FORM_BUILDERS = {
  Label: ({ label_classes }) => buildClassForm(label_classes, { action: "annotate", hand_picked: true }),
  Tag({ classes }) {
    const actions = Object.entries(TAG_ACTIONS).map(([value, title]) => createElement("option", { value }, title));
    const action = createElement("select", { ariaLabel: "Change" }, actions);
    const names = classes.styles.filter(({ task }) => task === "tag").map(({ name }) => name);
    const input = createElement("input", { placeholder: "One, or several with |", autocomplete: "off" });
    input.setAttribute("list", "bulk-tags");
    action.onchange = () => (input.required = action.value !== "annotate");
    action.onchange();
    const tagList = createElement("datalist", { id: "bulk-tags" }, createOptions(names));
    const description = "Add and Remove skip unlabelled samples. Replace with nothing confirms that there are no tags.";
    const getTags = () => (names.includes(input.value) ? [input.value] : input.value.split("|"));
    return {
      fields: [createField("Change", action), createField("Tags", input), tagList, createElement("p", {}, description)],
      getRequest: () => ({ action: action.value, tags: getTags().filter((tag) => tag.trim()), hand_picked: true }),
    };
  },
  Queue(_, sampleCount) {
    const value = Math.min(sampleCount, MAX_QUEUE_COUNT);
    const input = createElement("input", { type: "number", required: true, min: 1, max: MAX_QUEUE_COUNT, value });
    const description = "Adds the most informative unlabelled training samples to your queue.";
    return {
      fields: [createField("At most", input), createElement("p", {}, description)],
      getRequest: () => ({ action: "queue", count: input.valueAsNumber }),
    };
  },
  Exclude: () => ({
    fields: [
      createElement("p", {}, "An excluded sample is never queued, trained on or scored on. Nothing is deleted."),
    ],
    getRequest: () => ({ action: "unusable" }),
  }),
  Restore: () => ({
    fields: [createElement("p", {}, "Returns excluded and skipped samples to their splits.")],
    getRequest: () => ({ action: "restore" }),
  }),
  Save({ subset_names }) {
    const { fields, getName } = createNameField(subset_names);
    return { fields, getRequest: () => ({ action: "save_subset", subset: getName() }) };
  },
  Export({ export_formats }) {
    const format = createElement("select", { ariaLabel: "Format" }, createOptions(export_formats));
    const directory = createElement("input", { required: true, pattern: ".*\\S.*" });
    format.value = "csv";
    return {
      fields: [createField("New directory on the server", directory), createField("Format", format)],
      getRequest: () => ({ format: format.value, output_directory: directory.value.trim() }),
    };
  },
  Delete: buildDeletionForm,
};

const OBJECT_FORM_BUILDERS = {
  Label({ classes }) {
    const names = classes.styles.filter(({ task }) => OBJECT_TASKS.includes(task)).map(({ name }) => name);
    return buildClassForm([...new Set(names)], { action: "relabel_objects" });
  },
  Remove: () => ({
    fields: [createElement("p", {}, "Removes these boxes from their images. Undo restores them.")],
    getRequest: () => ({ action: "remove_objects" }),
  }),
};
const FORM_BUILDERS = { sample: SAMPLE_FORM_BUILDERS, object: OBJECT_FORM_BUILDERS };

// `handlers` has `submitWrite(request)`, which resolves once the write has settled, `onExport()`, `onDelete()` and
// `onError(error)`.
export function createBulkActions(handlers) {
  const formContainer = createDiv("bulk-form");
  const buttons = Object.keys({ ...SAMPLE_FORM_BUILDERS, ...OBJECT_FORM_BUILDERS }).map((title) =>
    createElement("button", { type: "button", onclick: () => toggleForm(title) }, title),
  );
  let data, target, openTitle;

  function closeForm() {
    const openButton = buttons.find((button) => button.textContent === openTitle);
    if (formContainer.matches(":focus-within")) openButton.focus();
    openButton?.classList.remove("active");
    openTitle = null;
    formContainer.replaceChildren();
  }

  function toggleForm(title) {
    const wasOpen = openTitle === title;
    closeForm();
    if (wasOpen) return;
    openTitle = title;
    buttons.find((button) => button.textContent === title).classList.add("active");
    const needsName = !["Export", "Delete"].includes(title) && !data.scope.annotator;
    formContainer.append(needsName ? createElement("p", { role: "alert" }, NAME_REQUIRED_MESSAGE) : createForm(title));
    formContainer.querySelector("input, button")?.focus();
  }

  function createForm(title) {
    const { ids, version, unit } = target;
    const { fields, getRequest } = FORM_BUILDERS[unit][title](data, ids.length, ids);
    const submitTitle = `${title} ${formatUnitCount(ids.length, unit)}`;
    const submitButton = createElement("button", { className: "primary" }, submitTitle);
    const form = createElement("form", {}, fields, submitButton);
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (submitButton.disabled) return;
      submitButton.disabled = true;
      const request = { ...getRequest(), [`${unit}s`]: ids };
      if (request.action) await handlers.submitWrite({ ...request, version });
      else await postExplore(data.scope, title.toLowerCase(), request).then(handlers[`on${title}`], handlers.onError);
      if (form.isConnected) closeForm();
    };
    return form;
  }

  const element = createDiv("bulk-actions", buttons, formContainer);
  element.onkeydown = (event) => {
    if (event.key !== "Escape" || !openTitle) return;
    event.stopPropagation();
    closeForm();
  };

  return {
    element,

    // `newTarget` has the `ids` to act on, their `unit`, and the `version` of the lake at which they were shown.
    render(componentData, newTarget) {
      const { ids, unit } = newTarget;
      const isSameTarget = ids.length === target?.ids.length && ids.every((id, index) => id === target.ids[index]);
      if (!isSameTarget || componentData.scope.annotator !== data.scope.annotator) closeForm();
      [data, target] = [componentData, newTarget];
      for (const button of buttons) {
        button.hidden = !(button.textContent in FORM_BUILDERS[unit]);
        button.disabled = ids.length === 0;
        button.title = ids.length ? "" : `Select ${unit}s first`;
      }
    },
  };
}
