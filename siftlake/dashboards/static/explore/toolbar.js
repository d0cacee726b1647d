// The Explore page's searches, SQL condition and sort order, and the layout, which is a preference of the browser.
import { createDiv, createElement } from "../dom.js";

const TILE_SIZES = { min: 64, max: 320, default: 112 }; // CSS pixels
const MIN_WINDOW_WIDTHS = { Filters: 700, Map: 1100 }; // at which each panel is open by default

// Commits on Enter, on losing the focus and on being cleared, so it never shows text that is not applied.
function createTextInput(ariaLabel, placeholder, commit) {
  const input = createElement("input", { type: "search", ariaLabel, placeholder, spellcheck: false });
  let renderedText;
  input.onchange = () => commit(input.value.trim());
  input.oninput = () => input.value === "" && commit("");

  function render(text) {
    if (text !== renderedText) input.value = renderedText = text;
  }

  return { input, render };
}

function createPanelToggle(title, panelElement, onToggle) {
  const storageKey = `explore ${title}`;
  const button = createElement("button", {}, title);

  function setOpen(isOpen) {
    panelElement.hidden = !isOpen;
    button.classList.toggle("active", isOpen);
    button.ariaPressed = String(isOpen);
  }

  button.onclick = () => {
    setOpen(panelElement.hidden);
    localStorage.setItem(storageKey, !panelElement.hidden);
    onToggle?.();
  };
  setOpen(JSON.parse(localStorage.getItem(storageKey)) ?? innerWidth >= MIN_WINDOW_WIDTHS[title]);
  return button;
}

function createTileSizeSlider(root) {
  const slider = createElement("input", { type: "range", ariaLabel: "Tile size", title: "Tile size" });
  const applySize = () => root.style.setProperty("--tile-size", `${slider.value}px`);
  Object.assign(slider, { min: TILE_SIZES.min, max: TILE_SIZES.max, oninput: applySize });
  slider.value = localStorage.getItem("explore tile size") ?? TILE_SIZES.default;
  slider.onchange = () => localStorage.setItem("explore tile size", slider.value);
  applySize();
  return slider;
}

function describeDefaultOrder({ similar_to, text, subset }, columns) {
  if (similar_to || text) return "Most similar first";
  if (subset || !columns.includes("errors")) return "Sort by…";
  return columns.includes("error_change") ? "Largest change first" : "Most errors first";
}

export function createToolbar(root, state, { facetElement, mapElement, onMapToggle, onImage }) {
  const searchText = (text) => text !== state.fields.text && state.updateSimilarity({ text, similar_to: "" });
  const text = createTextInput("Search by text", "Search by text, such as a rusty bolt", searchText);
  const where = createTextInput("SQL condition", "SQL condition, such as confidence < 0.6", (where) =>
    state.update({ where }),
  );
  const fileInput = createElement("input", { type: "file", hidden: true });
  const imageButton = createElement("button", { onclick: () => fileInput.click() }, "Search by image");
  const sortSelect = createElement("select", { ariaLabel: "Sort by" });
  const directionButton = createElement("button", {
    onclick: () => state.update({ descending: !state.fields.descending }),
  });
  let renderedOptions;
  fileInput.onchange = () => {
    if (fileInput.files.length) onImage(fileInput.files[0]);
    fileInput.value = "";
  };
  sortSelect.onchange = () => state.update({ sort: sortSelect.value });

  const element = createDiv(
    "explore-toolbar",
    createPanelToggle("Filters", facetElement),
    text.input,
    imageButton,
    fileInput,
    where.input,
    createDiv("sort-order", sortSelect, directionButton),
    createTileSizeSlider(root),
    createPanelToggle("Map", mapElement, onMapToggle),
  );

  function render(columns) {
    const { fields } = state;
    text.render(fields.text);
    where.render(fields.where);
    const defaultOrder = describeDefaultOrder(fields, columns);
    const sortColumns = [...new Set([...columns, fields.sort])].filter(Boolean);
    if (`${defaultOrder}${sortColumns}` !== renderedOptions) {
      sortSelect.replaceChildren(new Option(defaultOrder, ""), ...sortColumns.map((name) => new Option(name, name)));
    }
    renderedOptions = `${defaultOrder}${sortColumns}`;
    sortSelect.value = fields.sort;
    directionButton.disabled = !fields.sort;
    directionButton.textContent = fields.descending ? "↓" : "↑";
    directionButton.ariaLabel = directionButton.title = fields.descending ? "Descending" : "Ascending";
  }

  return { element, render };
}
