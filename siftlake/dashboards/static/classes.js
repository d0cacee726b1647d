// The list of a task's classes, with their keys and colours from the lake, a search field and the class editor.
import { formatKey, openClassEditor } from "./class_editor.js";
import { createButton, createDiv, createElement, updateChildren } from "./dom.js";
import { createChip } from "./rendering.js";
import { getWriteLog } from "./writes.js";

const UNKNOWN_CLASS_COLOUR = "#808080";

// Returns the { task, name, key, colour } of every class, including those whose addition is still being stored.
function listStyles(log) {
  const { styles } = log.classes;
  const isStored = ({ task, label }) => styles.some((style) => style.task === task && style.name === label);
  const additions = log.writes
    .filter(({ status, request }) => status === "pending" && request.action === "add_class" && !isStored(request))
    .map(({ request }) => ({ ...request, name: request.label }));
  return [...styles, ...additions];
}

// `onSelect(name)` receives the class that the user chose by key, by click or by name.
// Call `update(data, task)` before any other method. Assign `onChange` to learn of a changed name or colour.
export function createClassPanel({ onSelect }) {
  const input = createElement("input", {
    placeholder: "Find or add a class (N)",
    ariaLabel: "Find or add a class",
    oninput: render,
    onkeydown: handleInputKey,
  });
  const editButton = createButton("", "Edit classes", () => openClassEditor(element, log, task, addClass));
  const list = createDiv("class-list");
  const element = createDiv("class-panel", createDiv("class-search", input, editButton), list);
  const subscribedLogs = new Set();
  let log, task, styles, colours, stylesJson;
  let activeNames = [];

  const getTaskStyles = () => styles.filter((style) => style.task === task);
  const getNames = () => getTaskStyles().map(({ name }) => name);
  const getTypedName = () => input.value.trim().replace(/\s+/g, " ");
  const findMatches = () =>
    getTaskStyles().filter(({ name }) => name.toLowerCase().includes(getTypedName().toLowerCase()));
  const findExactMatch = (text) =>
    getNames().find((name) => name === text) ?? getNames().find((name) => name.toLowerCase() === text.toLowerCase());

  function addClass(name) {
    const usedKeys = new Set(getTaskStyles().map(({ key }) => key));
    const usedColours = new Set(colours.values());
    const key = log.classes.keys.find((candidate) => !usedKeys.has(candidate)) ?? "";
    const colour = colours.get(name) ?? log.classes.spare_colours.find((candidate) => !usedColours.has(candidate));
    log.submit({ action: "add_class", task, label: name, key, colour });
  }

  function closeSearch() {
    input.value = "";
    input.blur();
    render();
  }

  function selectClass(text) {
    const name = findExactMatch(text) ?? text;
    if (!getNames().includes(name)) addClass(name);
    closeSearch();
    onSelect(name);
  }

  // Enter selects the best match. Shift+Enter takes the text literally, and Escape cancels.
  function handleInputKey(event) {
    const text = getTypedName();
    if (event.key === "Escape") {
      closeSearch();
    } else if (event.key === "Enter" && text && !event.isComposing) {
      selectClass(event.shiftKey ? text : (findExactMatch(text) ?? findMatches()[0]?.name ?? text));
    }
  }

  function createClassButtons() {
    const buttons = findMatches().map(({ name, key, colour }) => {
      const isActive = activeNames.includes(name);
      const properties = { className: isActive ? "active" : "", ariaPressed: String(isActive) };
      return createButton(formatKey(key), createChip(name, colour), () => selectClass(name), properties);
    });
    const text = getTypedName();
    if (text && !findExactMatch(text)) {
      buttons.push(createButton(buttons.length ? "Shift+Enter" : "Enter", `Add ${text}`, () => selectClass(text)));
    }
    return buttons.length ? buttons : [createElement("small", {}, "There is no class yet. Press N and type a name.")];
  }

  function render() {
    list.classList.toggle("compact", getTaskStyles().length > 12);
    updateChildren(list, [stylesJson, task, activeNames, input.value], createClassButtons);
  }

  function reloadStyles() {
    const previousJson = stylesJson;
    styles = listStyles(log);
    colours = new Map(styles.map(({ name, colour }) => [name, colour]));
    stylesJson = JSON.stringify(styles.map((style) => [style.task, style.name, style.key, style.colour]));
    render();
    if (previousJson && previousJson !== stylesJson) panel.onChange?.();
  }

  const panel = {
    element,
    getNames,
    getKey: (name) => getTaskStyles().find((style) => style.name === name)?.key,
    getColour: (name) => colours.get(name) ?? UNKNOWN_CLASS_COLOUR,
    update(data, currentTask) {
      log = getWriteLog(data);
      task = currentTask;
      if (!subscribedLogs.has(log)) log.subscribe(element, reloadStyles);
      subscribedLogs.add(log);
      reloadStyles();
    },
    setActive(...names) {
      activeNames = names;
      render();
    },
    handleKey(key) {
      const style = getTaskStyles().find((candidate) => candidate.key === key);
      if (style) onSelect(style.name);
      else if (key === "n") input.focus();
      return Boolean(style) || key === "n";
    },
  };
  return panel;
}
