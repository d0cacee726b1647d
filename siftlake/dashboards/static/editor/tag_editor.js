// The editor of one image's tags. It has the interface of editor.js, and a class key toggles that tag.
import { EditorState } from "./editor_state.js";

// `onChange(hasAnnotationChanged)` is called after every change.
export function createTagEditor({ history, settings, onChange }) {
  const state = new EditorState(history, settings, onChange);
  const clearTags = () => state.commit({ tags: [] });
  const commands = new Map([
    ["ctrl+z", () => state.undo()],
    ["ctrl+shift+z", () => state.redo()],
    ["ctrl+y", () => state.redo()],
    ["delete", clearTags],
    ["backspace", clearTags],
  ]);

  return {
    state,
    selectClass(name) {
      state.commit({ tags: [...new Set(state.annotation.tags).symmetricDifference(new Set([name]))].sort() });
    },
    handleKey(key) {
      commands.get(key)?.();
      return commands.has(key);
    },
    closeOutline: () => true,
    render() {},
  };
}
