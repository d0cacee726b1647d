// The image canvas of the viewer, the editor and the reviewer. From bottom to top it shows the image, a mask, shapes
// with their overlays, and the nodes of a tool. The tool has a layer of its own, so a drag redraws no other shape.
//
// The canvas holds no annotation state. A tool is an object with any of these members:
// - `press(pointer)`, `move(pointer)`, `release(pointer)`, `doubleClick(pointer)`, and `cancel()`, which aborts a drag
// - `createNodes(pointer, pixelSize)`, which returns Konva nodes in image coordinates, and `getCursor(pointer)`
// - `hasCrosshair`, the default of that display setting
// A `pointer` has `point` ([x, y], clamped to the image), `unclampedPoint`, `pixelSize` (image pixels per screen
// pixel), `tolerance` (the hit radius in image pixels) and `event`. It is null while it is outside the canvas.
import { getImageUrl, getThumbnailUrl } from "../api.js";
import { clamp, createDiv, createElement } from "../dom.js";
import { attachGestures } from "./gestures.js";
import Konva from "./konva.js";
import { MaskLayer } from "./mask_layer.js";
import { ShapeLayer } from "./shape_layer.js";
import { createViewControls, displaySettings } from "./view_controls.js";
import { Viewport } from "./viewport.js";

const HIT_RADIUS = { mouse: 7, pen: 10, touch: 18 }; // in screen pixels
const MIN_PIXELATED_SCALE = 4;

Konva.autoDrawEnabled = false; // `render` draws each layer at most once a frame

class ImageCanvas {
  viewport = new Viewport(() => {
    this.#requestRender(true);
    this.#updatePeer();
  });
  mask = new MaskLayer();
  toolbar = createDiv("tool-controls"); // for the owner's buttons
  sample = null;
  isImageShown = false; // the original has loaded, or has failed and its thumbnail is shown
  #picture = createDiv("picture");
  #frame = createDiv("frame", this.#picture, this.mask.element);
  #message = createDiv("message");
  #crosshair = [createDiv("crosshair horizontal"), createDiv("crosshair vertical")];
  #vectors = createDiv("vectors");
  #surface = createDiv("stage", this.#frame, this.#vectors, this.#crosshair, this.#message);
  #stage = new Konva.Stage({ container: this.#vectors, width: 1, height: 1, listening: false });
  #shapeLayer = new ShapeLayer();
  #toolLayer = new Konva.Layer({ listening: false });
  #shapes = this.#shapeLayer.addGroup();
  #overlays = new Set();
  #controls = createViewControls(this.viewport, {
    onChange: () => {
      this.#invalidateShapes();
      this.#updatePeer();
    },
    toggleAnnotations: () => this.#setHidden(!this.#isHidden),
    showsCrosshair: () => this.#showsCrosshair(),
  });
  #gestures;
  #getColour;
  #peer = null;
  #tool = null;
  #hover = null; // { position, event }
  #isHidden = false;
  #isRenderRequested = false;
  #isSceneStale = false;
  element = createDiv("image-canvas", createDiv("canvas-toolbar", this.toolbar, this.#controls.element), this.#surface);

  constructor() {
    Konva.stages.splice(Konva.stages.indexOf(this.#stage), 1); // that registry would keep a removed canvas in memory
    this.#surface.tabIndex = -1; // a click takes the focus from any field
    this.#stage.add(this.#shapeLayer.node, this.#toolLayer);
    const callTool = (method) => (position, event) => {
      this.#hover = position && { position, event };
      if (position) this.#tool?.[method]?.(this.#getPointer());
      this.#requestRender(false);
    };
    this.#gestures = attachGestures(this.#surface, this.viewport, {
      hasTool: () => Boolean(this.#tool),
      press: (position, event) => {
        this.#setHidden(false); // a tool never changes annotations that are not visible
        callTool("press")(position, event);
      },
      hover: callTool("move"),
      release: callTool("release"),
      doubleClick: callTool("doubleClick"),
      cancel: () => {
        this.#tool?.cancel?.();
        this.#requestRender(false);
      },
    });
    this.#surface.addEventListener("pointerdown", () => {
      for (const menu of this.element.querySelectorAll("details[open]")) menu.open = false;
    });
    new ResizeObserver(([{ contentRect }]) => this.#resize(contentRect)).observe(this.#surface);
  }

  get isDragging() {
    return this.#gestures.isToolDragging();
  }

  // Shows `sample`, a SamplePreview, with its `boxes` and `mask`. The zoom is kept within one sample or one video.
  // `onShown()` is called when a new image has loaded.
  showSample(sample, getColour, onShown) {
    const previous = this.sample;
    this.cancelDrag();
    this.sample = sample;
    this.#getColour = getColour;
    for (const overlay of this.#overlays) overlay.remove();
    this.setShapes(sample.boxes ?? []);
    this.setMask(sample.mask ?? null);
    if (sample.id === previous?.id) return;
    this.#setHidden(false);
    this.#loadImage(sample, onShown);
    const isSameVideo = sample.video && ["video", "width", "height"].every((name) => sample[name] === previous?.[name]);
    if (!isSameVideo) this.viewport.setImageSize(sample.width, sample.height);
  }

  // Replaces the image with `text`.
  showMessage(text) {
    this.setTool(null);
    this.setShapes([]);
    this.setMask(null);
    this.sample = null;
    this.isImageShown = false;
    this.#picture.replaceChildren();
    this.#frame.hidden = true;
    this.#message.replaceChildren(text);
  }

  setShapes(shapes) {
    this.#shapes.shapes = shapes;
    this.#invalidateShapes();
  }

  // See `MaskLayer.show`.
  setMask(mask, hiddenClasses, values) {
    this.mask.show(mask, this.#getColour, hiddenClasses, values);
  }

  // Draws further shapes, such as predictions, until `remove()` of the result or the next `showSample`.
  addOverlay(shapes, { isDashed = true } = {}) {
    const group = Object.assign(this.#shapeLayer.addGroup({ isDashed }), { shapes });
    const overlay = {
      remove: () => {
        this.#overlays.delete(overlay);
        this.#shapeLayer.removeGroup(group);
        this.#invalidateShapes();
      },
    };
    this.#overlays.add(overlay);
    this.#invalidateShapes();
    return overlay;
  }

  // Makes this canvas and `peer`, which has the same size, share their zoom, pan and display settings.
  // Null separates them again.
  setPeer(peer) {
    if (this.#peer) this.#peer.#peer = null;
    this.#peer = peer;
    if (peer) peer.#peer = this;
  }

  // Without a tool, a drag pans.
  setTool(tool) {
    if (tool !== this.#tool) this.cancelDrag();
    this.#tool = tool;
    this.#requestRender(false);
  }

  cancelDrag() {
    this.#gestures.cancelTool();
  }

  // Returns whether `key` is one of the canvas's keys.
  handleKey(key) {
    if (key !== "space") return this.#controls.handleKey(key);
    this.#gestures.holdSpace();
    return true;
  }

  #loadImage(sample, onShown) {
    const image = createElement("img", { src: getImageUrl(sample), alt: sample.path, draggable: false });
    image.onload = image.onerror = (event) => {
      if (image.parentNode !== this.#picture) return;
      if (event.type === "load") this.#picture.style.backgroundImage = "";
      else
        this.#message.replaceChildren(
          createDiv("notice", "The original is missing or has changed. This is its thumbnail."),
        );
      image.style.opacity = event.type === "load" ? "" : 0;
      this.isImageShown = true;
      onShown?.();
    };
    this.isImageShown = false;
    this.#picture.style.backgroundImage = image.complete ? "" : `url("${getThumbnailUrl(sample)}")`;
    this.#picture.replaceChildren(image);
    this.#message.replaceChildren();
    this.#frame.hidden = false;
  }

  #showsCrosshair() {
    return displaySettings.showsCrosshair ?? Boolean(this.#tool?.hasCrosshair);
  }

  #setHidden(isHidden) {
    if (isHidden === this.#isHidden) return;
    this.#isHidden = isHidden;
    this.#invalidateShapes();
    this.#updatePeer();
  }

  #updatePeer() {
    if (!this.#peer) return;
    this.#peer.viewport.copyFrom(this.viewport);
    this.#peer.#isHidden = this.#isHidden;
    this.#peer.#invalidateShapes();
  }

  #resize({ width, height }) {
    if (!width || !height) return;
    this.#stage.size({ width, height });
    this.viewport.setScreenSize(width, height);
    this.#shapeLayer.invalidate();
    this.#render(); // resizing has cleared the layers
  }

  #getPointer() {
    if (!this.#hover || !this.sample) return null;
    const { position, event } = this.#hover;
    const unclampedPoint = this.viewport.toImagePoint(position);
    const point = [clamp(unclampedPoint[0], 0, this.sample.width), clamp(unclampedPoint[1], 0, this.sample.height)];
    const pixelSize = 1 / this.viewport.scale;
    const tolerance = (HIT_RADIUS[event.pointerType] ?? HIT_RADIUS.mouse) * pixelSize;
    return { point, unclampedPoint, pixelSize, tolerance, event };
  }

  #invalidateShapes() {
    this.#shapeLayer.invalidate();
    this.#requestRender(true);
  }

  #requestRender(isSceneStale) {
    this.#isSceneStale ||= isSceneStale;
    if (this.#isRenderRequested) return;
    this.#isRenderRequested = true;
    requestAnimationFrame(() => this.#render());
  }

  #render() {
    if (this.#isSceneStale) this.#renderScene();
    this.#renderTool();
    this.#isRenderRequested = this.#isSceneStale = false;
  }

  #renderScene() {
    const { scale, x, y, isFitted } = this.viewport;
    const { brightness, contrast, opacity, showsNames } = displaySettings;
    const { width = 1, height = 1 } = this.sample ?? {};
    const size = { width: `${width * scale}px`, height: `${height * scale}px` };
    Object.assign(this.#frame.style, size, { translate: `${x}px ${y}px` });
    this.#frame.classList.toggle("pixelated", !isFitted && scale >= MIN_PIXELATED_SCALE);
    const isAdjusted = brightness !== 1 || contrast !== 1;
    this.#picture.style.filter = isAdjusted ? `brightness(${brightness}) contrast(${contrast})` : "";
    this.mask.element.style.opacity = this.#isHidden ? 0 : opacity;
    this.#vectors.hidden = this.#isHidden;
    this.#controls.render(this.#isHidden);
    this.#toolLayer.setAttrs({ x, y, scaleX: scale, scaleY: scale });
    this.#shapeLayer.render(this.viewport, { getColour: this.#getColour, opacity, showsNames });
  }

  #renderTool() {
    const pointer = this.#getPointer();
    const nodes = this.#tool?.createNodes?.(pointer, 1 / this.viewport.scale) ?? [];
    if (nodes.length || this.#toolLayer.hasChildren()) {
      this.#toolLayer.destroyChildren();
      if (nodes.length) this.#toolLayer.add(...nodes);
      this.#toolLayer.drawScene();
    }
    const cursor = this.#tool ? ((pointer && this.#tool.getCursor?.(pointer)) ?? "crosshair") : "grab";
    this.#surface.style.cursor = cursor;
    const hasCrosshair = pointer && ["crosshair", "grab"].includes(cursor) && this.#showsCrosshair();
    const [horizontal, vertical] = this.#crosshair;
    horizontal.hidden = vertical.hidden = !hasCrosshair;
    if (!hasCrosshair) return;
    const [x, y] = this.#hover.position;
    horizontal.style.translate = `0 ${Math.floor(y)}px`;
    vertical.style.translate = `${Math.floor(x)}px 0`;
  }
}

export const createImageCanvas = () => new ImageCanvas();
