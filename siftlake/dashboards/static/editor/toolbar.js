// The editor's buttons, which give a touch screen every command that has a key.
import { createButton, createDiv, createElement, updateChildren } from "../dom.js";

export const MAX_BRUSH_RADIUS = 120; // in screen pixels

const formatShortcut = (key) => key.replace(/\b\w/g, (letter) => letter.toUpperCase());

// `runKey(key)` runs the command of a key.
export function createToolbar(state, tools, runKey) {
  const toolButtons = createDiv("tool-controls");
  const commandButtons = createDiv("tool-controls");
  const toolCommandButtons = createDiv("tool-controls tool-commands");
  const radiusInput = createElement("input", {
    type: "range",
    min: 1,
    max: MAX_BRUSH_RADIUS,
    title: "Brush size ( [ ] )",
    ariaLabel: "Brush size",
    oninput: () => state.changeSettings({ brushRadius: radiusInput.valueAsNumber }),
    onpointerup: () => setTimeout(() => radiusInput.blur()),
  });

  function createToggle(key, title, isActive) {
    const properties = { className: isActive ? "active" : "", ariaPressed: String(isActive) };
    return createButton(key.toUpperCase(), title, () => runKey(key), properties);
  }

  function createCommand([key, title, isEnabled]) {
    return createButton(null, title, () => runKey(key), { disabled: !isEnabled, title: formatShortcut(key) });
  }

  function createToolCommand([key, title, isEnabled]) {
    return createButton(formatShortcut(key), title, () => runKey(key), { disabled: !isEnabled });
  }

  function render() {
    const { annotation, history, settings, selectedShape } = state;
    const hasMask = Boolean(annotation.mask);
    radiusInput.hidden = !hasMask;
    radiusInput.value = settings.brushRadius;
    updateChildren(toolButtons, [settings.toolKey, settings.paintsBehind], () => [
      ...[...tools].map(([key, tool]) => createToggle(key, tool.title, key === settings.toolKey)),
      hasMask && createToggle("p", "Behind", settings.paintsBehind),
    ]);
    const commands = [
      ["ctrl+z", "Undo edit", history.canUndo],
      ["ctrl+shift+z", "Redo", history.canRedo],
      ["ctrl+c", "Copy", true],
      ["ctrl+v", "Paste", true],
      ...(hasMask ? [] : [["delete", "Delete", Boolean(selectedShape || annotation.openOutline)]]),
    ];
    updateChildren(commandButtons, commands, () => commands.map(createCommand));
    const toolCommands = tools.get(settings.toolKey).listCommands?.() ?? [];
    updateChildren(toolCommandButtons, toolCommands, () => toolCommands.map(createToolCommand));
  }

  return { elements: [toolButtons, radiusInput, commandButtons, toolCommandButtons], render };
}
