// A slider over the frames of the current sample's video. It is hidden for a still image.
import { buildUrl, fetchJson } from "../api.js";
import { createButton, createDiv, createElement } from "../dom.js";

function formatTime(seconds) {
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(2).padStart(5, "0")}`;
}

// `openFrame(id)` is called for the frame that the user moves to.
export function createScrubber(openFrame, onError) {
  const slider = createElement("input", {
    type: "range",
    ariaLabel: "Video frame",
    oninput: () => openFrame(frames.id[slider.valueAsNumber]),
    onpointerup: () => setTimeout(() => slider.blur()),
  });
  const position = createElement("small");
  const element = createDiv(
    "scrubber",
    createButton(",", "‹ Frame", () => step(-1), { ariaLabel: "Previous frame" }),
    slider,
    createButton(".", "Frame ›", () => step(1), { ariaLabel: "Next frame" }),
    position,
  );
  let frames = { id: [], time_s: [] };
  let framesUrl = null;
  let currentId;
  element.hidden = true;

  // Returns the id of the frame at `offset` from the current one, if there is one.
  function getFrameId(offset) {
    const index = frames.id.indexOf(currentId);
    return index < 0 ? undefined : frames.id[index + offset];
  }

  function step(offset) {
    if (getFrameId(offset)) openFrame(getFrameId(offset));
  }

  function render() {
    const index = frames.id.indexOf(currentId);
    Object.assign(slider, { max: frames.id.length - 1, value: index, disabled: index < 0 });
    position.textContent =
      index < 0 ? "" : `${formatTime(frames.time_s[index])}, frame ${index + 1} of ${frames.id.length}`;
  }

  // `sampleId` is the current sample, which may still be loading, and `video` that of the displayed one.
  async function update({ dataset, label_set }, video, sampleId) {
    const url = video ? buildUrl("editor/frames", { dataset, label_set, video }) : null;
    const isNewVideo = url !== framesUrl;
    [framesUrl, currentId] = [url, sampleId];
    element.hidden = !video;
    if (isNewVideo) frames = { id: [], time_s: [] };
    render();
    if (!url || !isNewVideo) return;
    const loadedFrames = await fetchJson(url).catch(onError);
    if (loadedFrames && url === framesUrl) frames = loadedFrames;
    render();
  }

  function handleKey(key) {
    const offset = element.hidden ? 0 : { ",": -1, ".": 1 }[key];
    if (offset) step(offset);
    return Boolean(offset);
  }

  return { element, update, getFrameId, handleKey };
}
