// A confusion matrix. `cells` holds [label, predicted, count]. Pressing a cell sets `selection` to [label, predicted].
import { createElement, mountComponent } from "./dom.js";

const CORRECT_RGB = "37 99 235";
const ERROR_RGB = "220 38 38";

function render(root, { data: { matrix_classes: classes, cells, selected_cell }, setStateValue }) {
  function createRow(label) {
    const rowCells = cells.filter(([cellLabel]) => cellLabel === label);
    const counts = new Map(rowCells.map(([, predicted, count]) => [predicted, count]));
    const rowTotal = rowCells.reduce((sum, [, , count]) => sum + count, 0);
    const cellElements = classes.map((predicted) => {
      const count = counts.get(predicted);
      if (!count) return createElement("td");
      const opacity = 0.1 + 0.6 * Math.sqrt(count / rowTotal);
      const properties = {
        title: `${label}, predicted as ${predicted}`,
        style: `background: rgb(${label === predicted ? CORRECT_RGB : ERROR_RGB} / ${opacity})`,
        ariaPressed: String(label === selected_cell?.[0] && predicted === selected_cell[1]),
        onclick: () => setStateValue("selection", [label, predicted]),
      };
      return createElement("td", {}, createElement("button", properties, count));
    });
    return createElement("tr", {}, createElement("th", {}, label), cellElements);
  }

  const columnHeaders = classes.map((name) => createElement("th", {}, createElement("span", {}, name)));
  const headerRow = createElement("tr", {}, createElement("th", {}, "label ↓ prediction →"), columnHeaders);
  const focusedTitle = root.querySelector(":focus")?.title;
  root.replaceChildren(createElement("table", {}, headerRow, classes.map(createRow)));
  [...root.querySelectorAll("button")].find((button) => button.title === focusedTitle)?.focus();
}

export default (component) => mountComponent(component, (root) => (update) => render(root, update));
