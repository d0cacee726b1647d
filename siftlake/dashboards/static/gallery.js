// A grid of the samples `ids`, with selection and bulk actions. `previews` are those of the first page.
// Opening a tile sends its id as `event`. `title` names the samples' source, and a new one clears the selection.
// `current_id` highlights one sample, and `max_height` is a CSS length.
import { mountComponent } from "./dom.js";
import { createIdListReference } from "./explore/client.js";
import { Result } from "./explore/result.js";
import { createResultsPanel } from "./explore/results_panel.js";
import { Selection } from "./explore/selection.js";
import { presetExplore } from "./explore/state.js";

function initialise(root) {
  let component, selection, panel, renderedData;

  function openExplore(fields) {
    presetExplore(component.data.scope, fields);
    component.setTriggerValue("navigation", "explore");
  }

  const handlers = {
    onOpen: ({ id }) => component.setTriggerValue("event", id),
    onChange: () => component.setTriggerValue("refresh", true),
    onSimilar: (id) => openExplore({ similar_to: id }),
    onExplore: (ids) =>
      createIdListReference(component.data.scope, ids).then(
        (subset) => openExplore({ subset, subset_title: component.data.title }),
        panel.showError,
      ),
  };

  async function render(data, keepsPosition) {
    const { ids, previews, version } = data;
    const result = new Result(data.scope, { ids, previews, version, count: ids.length });
    if (keepsPosition) await result.preload(panel.getLoadedCount()).catch(panel.showError);
    else panel.startLoading();
    if (data !== renderedData) return;
    selection.replace(keepsPosition ? selection.ids.intersection(new Set(ids)) : []);
    panel.setResult(result, keepsPosition);
  }

  return (update) => {
    component = update;
    const { data } = component;
    if (JSON.stringify(data.scope) !== JSON.stringify(renderedData?.scope)) {
      selection = new Selection();
      panel = createResultsPanel(data, selection, handlers);
      root.replaceChildren(panel.element);
      renderedData = null;
    }
    panel.setData(data);
    root.style.setProperty("--grid-height", data.max_height);
    const isSameSource = data.title === renderedData?.title && data.current_id === renderedData?.current_id;
    if (isSameSource && data.version === renderedData.version && `${data.ids}` === `${renderedData.ids}`) return;
    render((renderedData = data), isSameSource);
  };
}

export default (component) => mountComponent(component, initialise);
