// Routes pointer input on the canvas. Only the primary button, a pen or one finger reaches the tool. The other buttons
// and Space with a drag pan, the wheel zooms, and two fingers do both.

const PRIMARY_BUTTON = 0;
const ZOOM_PER_WHEEL_PIXEL = 0.002;
const TRACKPAD_PINCH_GAIN = 5; // a trackpad pinch arrives as a wheel event with ctrlKey and a small delta
const MAX_WHEEL_PIXELS = 150;

function measurePinch([[x1, y1], [x2, y2]]) {
  return { centre: [(x1 + x2) / 2, (y1 + y2) / 2], distance: Math.hypot(x2 - x1, y2 - y1) || 1 };
}

// `receiver` has `hasTool()`, `hover(position, event)`, and `press`, `release`, `doubleClick` with the same
// parameters, and `cancel()`. A position is [x, y] in the screen pixels of `surface`, or null outside it.
export function attachGestures(surface, viewport, receiver) {
  const positions = new Map(); // pointer id -> position, for the pointers that are down
  let mode = null; // "tool", "pan" or null
  let firstPointerType;
  let isSpaceDown = false;

  function getPosition(event) {
    const { left, top } = surface.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  function setMode(newMode) {
    mode = newMode;
    surface.classList.toggle("panning", mode === "pan" || isSpaceDown);
  }

  function cancelTool() {
    if (mode !== "tool") return;
    setMode("pan");
    receiver.cancel();
  }

  function panWithPointer(pointerId, position) {
    const previousPositions = [...positions.values()];
    const previous = positions.get(pointerId);
    positions.set(pointerId, position);
    if (positions.size === 1) return viewport.panBy(position[0] - previous[0], position[1] - previous[1]);
    const [before, after] = [previousPositions, [...positions.values()]].map(measurePinch);
    viewport.panBy(after.centre[0] - before.centre[0], after.centre[1] - before.centre[1]);
    viewport.zoomBy(after.distance / before.distance, after.centre);
  }

  surface.onpointerdown = (event) => {
    if (positions.size && !(event.pointerType === "touch" && firstPointerType === "touch")) return; // a resting palm
    surface.setPointerCapture(event.pointerId);
    positions.set(event.pointerId, getPosition(event));
    if (positions.size > 1) return cancelTool();
    firstPointerType = event.pointerType;
    const isContextClick = event.ctrlKey; // on macOS
    setMode(event.button === PRIMARY_BUTTON && !isContextClick && !isSpaceDown && receiver.hasTool() ? "tool" : "pan");
    if (mode === "tool") receiver.press(getPosition(event), event);
  };

  surface.onpointermove = (event) => {
    if (mode && !positions.has(event.pointerId)) return;
    const position = getPosition(event);
    if (mode === "pan") panWithPointer(event.pointerId, position);
    else if (mode === "tool") positions.set(event.pointerId, position);
    receiver.hover(position, event);
  };

  surface.onpointerup = surface.onpointercancel = (event) => {
    if (!positions.delete(event.pointerId)) return;
    if (event.type === "pointercancel") cancelTool();
    const endedMode = mode;
    if (!positions.size) setMode(null);
    if (endedMode === "tool") receiver.release(getPosition(event), event);
  };

  surface.onpointerleave = (event) => mode || receiver.hover(null, event);
  surface.ondblclick = (event) => receiver.doubleClick(getPosition(event), event);
  surface.oncontextmenu = (event) => event.preventDefault();
  surface.onmousedown = (event) => event.button === PRIMARY_BUTTON || event.preventDefault(); // no autoscroll

  surface.onwheel = (event) => {
    event.preventDefault();
    const pixels = Math.min(MAX_WHEEL_PIXELS, Math.abs(event.deltaY) * (event.ctrlKey ? TRACKPAD_PINCH_GAIN : 1));
    viewport.zoomBy(Math.exp(-Math.sign(event.deltaY) * pixels * ZOOM_PER_WHEEL_PIXEL), getPosition(event));
  };

  return {
    isToolDragging: () => mode === "tool",
    cancelTool,

    // Makes every drag a pan until Space is released or the window loses the focus.
    holdSpace() {
      if (isSpaceDown) return;
      const listeners = new AbortController();
      const releaseSpace = (event) => {
        if (event.type === "keyup" && event.key !== " ") return;
        listeners.abort();
        isSpaceDown = false;
        setMode(mode);
      };
      for (const type of ["keyup", "blur"]) addEventListener(type, releaseSpace, { signal: listeners.signal });
      isSpaceDown = true;
      setMode(mode);
    },
  };
}
