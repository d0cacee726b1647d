// DOM construction and event handling. Strings become text nodes, never HTML, so user data cannot inject markup.

const TEXT_INPUT_SELECTOR =
  "input:not([type=range], [type=checkbox], [type=radio]), textarea, select, [contenteditable]";
const CONTROL_SELECTOR = "a, button, input, summary, [tabindex]:not([tabindex='-1'], section, main, [role=dialog])";
const ARROW_CONTROL_SELECTOR = "[type=range], [type=radio], [role=radio], [role=slider], [role=tab], [role=option]";
const ACTIVATION_KEY_PATTERN = /(enter|space)$/;
const NAVIGATION_KEY_PATTERN = /(arrow\w+|page\w+|home|end)$/;
const REPEATING_KEY_PATTERN = /^((shift\+)?arrow\w+|page\w+|space|[-+=[\];',.]|ctrl\+(shift\+)?[zy])$/;
const REPEAT_INTERVAL_MS = 500; // the usual double-click time

// Children may be nested one array deep. Falsy children other than 0 are omitted.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function createDiv(className, ...children) {
  return createElement("div", { className }, ...children);
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// `shortcut` is only displayed. A click does not focus the button, so a later Enter does not press it again.
export function createButton(shortcut, label, onclick, properties = {}) {
  const onmousedown = (event) => event.preventDefault();
  const hint = shortcut && createElement("kbd", {}, shortcut);
  return createElement("button", { onclick, onmousedown, ...properties }, hint, label);
}

// Streamlit calls a module again whenever its data changes.
// `initialise(root)` runs once, and returns the function that receives the component on every call.
export function mountComponent(component, initialise) {
  const host = component.parentElement;
  host.update ??= initialise(host.appendChild(createDiv(`component ${component.data.module}`)));
  host.update(component);
}

// Replaces the children only if `signature` has changed, so that a re-render interrupts no click and moves no focus.
export function updateChildren(parent, signature, createChildren) {
  const serialised = JSON.stringify(signature);
  if (parent.signature === serialised) return;
  parent.signature = serialised;
  const focusedElement = parent.getRootNode().activeElement;
  const focusIndex = [...parent.querySelectorAll("button")].indexOf(focusedElement);
  parent.replaceChildren(...createChildren().filter(Boolean));
  parent.querySelectorAll("button")[focusIndex]?.focus();
}

// Returns a name such as "enter", "]", "shift+1" or "ctrl+shift+z". Shift is omitted if it only selects a symbol.
export function getKeyName(event) {
  const shiftedDigit = event.shiftKey && !/^\d$/.test(event.key) && event.code.match(/^Digit(\d)$/)?.[1];
  const key = shiftedDigit || (event.key === " " ? "space" : event.key.toLowerCase());
  const hasShift = event.shiftKey && (shiftedDigit || /^\p{L}/u.test(key));
  const hasCtrl = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  return `${hasCtrl ? "ctrl+" : ""}${hasShift ? "shift+" : ""}${key}`;
}

// Returns whether the focused element `target` handles `key` itself. So may a tile of a component other than `root`.
function isKeyOfControl(target, key, root) {
  if (target.matches?.(TEXT_INPUT_SELECTOR)) return true;
  if (ACTIVATION_KEY_PATTERN.test(key)) return target.matches?.(CONTROL_SELECTOR);
  const isInOtherComponent = ![document, root.getRootNode()].includes(target.getRootNode());
  return NAVIGATION_KEY_PATTERN.test(key) && (isInOtherComponent || target.matches?.(ARROW_CONTROL_SELECTOR));
}

function isCoveredByDialog(root) {
  const host = root.getRootNode().host ?? root;
  if (root.querySelector("dialog[open]")) return true;
  return [...document.querySelectorAll("[role=dialog]")].some((dialog) => !dialog.contains(host));
}

// Takes the focus from a control outside `root`, so that the next Enter goes to `root` and not to that control.
export function releaseOuterFocus(root) {
  const element = document.activeElement;
  if (element !== root.getRootNode().host && element?.matches(CONTROL_SELECTOR)) element.blur();
}

// Calls `handleKey(key, event)`, with a name of `getKeyName`, until `root` is removed. It returns true to consume the
// key. A focused control keeps its own keys, and only keys that adjust a value repeat when held.
export function addKeyHandler(root, handleKey) {
  const listener = (event) => {
    if (!root.isConnected) return document.removeEventListener("keydown", listener, true);
    if (!event.key || event.isComposing || (event.altKey && !event.getModifierState("AltGraph"))) return;
    const key = getKeyName(event);
    if (isKeyOfControl(event.composedPath()[0], key, root) || isCoveredByDialog(root)) return;
    if (event.repeat && !REPEATING_KEY_PATTERN.test(key)) return;
    if (handleKey(key, event)) {
      event.preventDefault();
      event.stopPropagation();
      releaseOuterFocus(root);
    }
  };
  document.addEventListener("keydown", listener, true);
  root.addEventListener("pointerdown", () => releaseOuterFocus(root), true);
}

// Detects the second half of a double press or double click. `record(trigger)` starts the interval in which
// `isRepeat(trigger)` is true.
export function createRepeatGuard() {
  let lastTrigger, lastTime;
  return {
    record(trigger = lastTrigger) {
      lastTrigger = trigger;
      lastTime = performance.now();
    },
    isRepeat: (trigger) => trigger === lastTrigger && performance.now() - lastTime < REPEAT_INTERVAL_MS,
  };
}

// Sets `--top` to the height of the page above `root`, so that its CSS can make it end at the bottom of the window.
export function fitToWindow(root) {
  const scrollOffset = root.getRootNode().host?.closest("[data-testid=stMain]")?.scrollTop ?? 0;
  root.style.setProperty("--top", `${Math.round(root.getBoundingClientRect().top + scrollOffset)}px`);
}

export function clamp(value, minimum, maximum) {
  return Math.max(minimum, Math.min(maximum, value));
}
