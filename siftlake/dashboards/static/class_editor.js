// A modal dialog that edits the name, key and colour of each class. Every edit is a write of its own.
import { createButton, createDiv, createElement, updateChildren } from "./dom.js";
import { createWriteStatus } from "./writes.js";

export const formatKey = (key) => key.replace("shift+", "⇧").toUpperCase();

// An arrow key would change a closed list at every step, and so swap keys with each class on the way.
function openPicker(event) {
  if (!/^(Arrow|Page|Home|End)/.test(event.key)) return;
  event.preventDefault();
  event.target.showPicker?.();
}

// `addClass(name)` stores a new class of `task`.
export function openClassEditor(parent, log, task, addClass) {
  const rows = createDiv("class-rows");
  const newName = createElement("input", { placeholder: "New class", ariaLabel: "New class" });
  const form = createElement("form", { className: "bar", onsubmit: submitNewClass }, newName, createButton("", "Add"));
  const dialog = createElement(
    "dialog",
    { className: "class-editor", ariaLabel: "Classes", onclose: () => dialog.remove() },
    createDiv(
      "bar",
      createElement("b", {}, "Classes"),
      createButton("Esc", "Close", () => dialog.close()),
    ),
    createElement("small", {}, "Stored in the lake for everyone. Choosing a key that is in use swaps the two keys."),
    rows,
    form,
    createWriteStatus(log, { shortcut: "" }),
  );
  const listStyles = () => log.classes.styles.filter((style) => style.task === task);

  function submitNewClass(event) {
    event.preventDefault();
    if (newName.value.trim()) addClass(newName.value.trim());
    newName.value = "";
  }

  function renameClass(name, input) {
    input.isEditing = false;
    const text = input.value.trim();
    const isMerge = log.classes.styles.some((style) => style.name === text);
    const isConfirmed = text && text !== name && (!isMerge || confirm(`Merge all labels of ${name} into ${text}?`));
    if (isConfirmed) log.submit({ action: "rename_class", label: name, new_name: text });
    else input.value = name;
  }

  function createRow({ name, key, colour }) {
    const editClass = (fields) => log.submit({ action: "edit_class", task, label: name, ...fields });
    const owners = new Map(listStyles().map((style) => [style.key, style.name]));
    const createOption = (value) => {
      const owner = value !== key && owners.has(value) ? ` (${owners.get(value)})` : "";
      return createElement("option", { value, selected: value === key }, value ? formatKey(value) + owner : "No key");
    };
    return createDiv(
      "class-row",
      createElement("input", {
        type: "color",
        value: colour,
        ariaLabel: `Colour of ${name}`,
        onchange: ({ target }) => editClass({ colour: target.value }),
      }),
      createElement("input", {
        value: name,
        ariaLabel: `Name of ${name}`,
        oninput: ({ target }) => (target.isEditing = true),
        onchange: ({ target }) => renameClass(name, target),
      }),
      createElement(
        "select",
        {
          ariaLabel: `Key of ${name}`,
          onchange: ({ target }) => editClass({ key: target.value }),
          onkeydown: openPicker,
        },
        [...log.classes.keys, ""].map(createOption),
      ),
    );
  }

  // The inputs show stored values only: a failed edit changes the signature too, which restores them.
  function render() {
    if (log.isBusy() && rows.children.length) return;
    const listControls = () => [...rows.querySelectorAll("input, select")];
    const focusedControl = rows.getRootNode().activeElement;
    const focusIndex = listControls().indexOf(focusedControl);
    if (focusIndex >= 0 && focusedControl.isEditing) return; // the write of that name renders again
    updateChildren(rows, [listStyles(), log.writes.length], () => listStyles().map(createRow));
    listControls()[focusIndex]?.focus();
  }

  parent.append(dialog);
  log.subscribe(dialog, render);
  render();
  dialog.showModal();
}
