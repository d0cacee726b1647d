// The zoom buttons and display settings of a canvas, and their keys. They change no annotation.
import { clamp, createButton, createDiv, createElement } from "../dom.js";

const ZOOM_STEP = 1.4;
const OPACITY_STEP = 0.1;
// While `showsCrosshair` is null, the tool decides.
const DEFAULT_SETTINGS = { brightness: 1, contrast: 1, opacity: 0.5, showsNames: true, showsCrosshair: null };
const SLIDERS = [
  { name: "brightness", title: "Brightness", min: 0.2, max: 4 },
  { name: "contrast", title: "Contrast", min: 0.2, max: 4 },
  { name: "opacity", title: "Opacity ( ; ' )", min: 0, max: 1 },
];
const TOGGLES = [
  { name: "showsNames", title: "Class names (T)" },
  { name: "showsCrosshair", title: "Crosshair (C)" },
];

// Shared by every canvas, so that the settings apply to the next image and on other pages.
export const displaySettings = { ...DEFAULT_SETTINGS };

// `onChange()` is called after a change to `displaySettings`, and `toggleAnnotations()` for the Hide button.
export function createViewControls(viewport, { onChange, toggleAnnotations, showsCrosshair }) {
  const inputs = new Map();

  function changeSettings(changes) {
    Object.assign(displaySettings, changes);
    onChange();
  }

  function createInput(name, title, properties, readValue) {
    const input = createElement("input", {
      ...properties,
      oninput: () => changeSettings({ [name]: readValue(input) }),
    });
    input.onpointerup = () => setTimeout(() => input.blur()); // the arrow keys and Enter return to the image
    inputs.set(name, input);
    return createElement("label", {}, title, input);
  }

  const stepOpacity = (step) => changeSettings({ opacity: clamp(displaySettings.opacity + step, 0, 1) });
  const zoomIn = () => viewport.zoomBy(ZOOM_STEP);
  const zoomOut = () => viewport.zoomBy(1 / ZOOM_STEP);
  const shortcuts = new Map([
    ["f", () => viewport.fit()],
    ["+", zoomIn],
    ["=", zoomIn],
    ["-", zoomOut],
    ["h", toggleAnnotations],
    ["t", () => changeSettings({ showsNames: !displaySettings.showsNames })],
    ["c", () => changeSettings({ showsCrosshair: !showsCrosshair() })],
    [";", () => stepOpacity(-OPACITY_STEP)],
    ["'", () => stepOpacity(OPACITY_STEP)],
  ]);

  const zoomButton = createButton(null, "", () => viewport.zoomBy(1 / viewport.scale), {
    className: "zoom",
    title: "Show at 100%",
  });
  const hideButton = createButton("H", "Hide", toggleAnnotations, { title: "Hide the annotations" });
  const summary = createElement("summary", { onmousedown: (event) => event.preventDefault() }, "Display");
  const menu = createDiv(
    "menu",
    SLIDERS.map(({ name, title, min, max }) =>
      createInput(name, title, { type: "range", min, max, step: 0.05 }, (input) => input.valueAsNumber),
    ),
    TOGGLES.map(({ name, title }) => createInput(name, title, { type: "checkbox" }, (input) => input.checked)),
    createButton(null, "Reset", () => changeSettings(DEFAULT_SETTINGS)),
  );
  const element = createDiv(
    "view-controls",
    createButton(null, "−", zoomOut, { ariaLabel: "Zoom out" }),
    zoomButton,
    createButton(null, "+", zoomIn, { ariaLabel: "Zoom in" }),
    createButton("F", "Fit", () => viewport.fit()),
    hideButton,
    createElement("details", { className: "dropdown" }, summary, menu),
  );

  function render(isHidden) {
    const zoomText = `${Math.round(100 * viewport.scale)}%`;
    if (zoomButton.textContent !== zoomText) zoomButton.textContent = zoomText;
    hideButton.classList.toggle("active", isHidden);
    summary.classList.toggle("active", displaySettings.brightness !== 1 || displaySettings.contrast !== 1);
    const values = { ...displaySettings, showsCrosshair: showsCrosshair() };
    for (const [name, input] of inputs) input[input.type === "range" ? "value" : "checked"] = values[name];
  }

  function handleKey(key) {
    shortcuts.get(key)?.();
    return shortcuts.has(key);
  }

  return { element, render, handleKey };
}
