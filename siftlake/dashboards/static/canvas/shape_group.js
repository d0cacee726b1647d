// A set of shapes with their name tags, drawn in one Konva group. Nodes are reused while their shape is unchanged.
import Konva from "./konva.js";
import { createNameTag, createShapeNode, positionNameTag } from "./nodes.js";

const MAX_NAME_TAGS = 60; // more would hide the image; zooming in shows the others

const isOverlapping = (a, b) => a.x1 < b.x2 && b.x1 < a.x2 && a.y1 < b.y2 && b.y1 < a.y2;

export class ShapeGroup {
  #shapeNodes = new Konva.Group();
  #tagNodes = new Konva.Group();
  #entries = new Map(); // shape -> { node, tag, style }
  #isDashed;
  node = new Konva.Group().add(this.#shapeNodes, this.#tagNodes);
  shapes = [];

  constructor({ isDashed = false } = {}) {
    this.#isDashed = isDashed;
  }

  // Brings the nodes up to date with `shapes`, and returns how many are in view. A name tag that would cover another
  // is omitted.
  update({ getColour, visibleBox, pixelSize, fillOpacity, showsNames }) {
    const shapes = new Set(this.shapes);
    const getShapeColour = (shape) => shape.style?.colour ?? getColour(shape.label);
    for (const [shape, entry] of this.#entries) {
      if (shapes.has(shape) && entry.style === `${getShapeColour(shape)} ${fillOpacity}`) continue;
      entry.node.destroy();
      entry.tag?.destroy();
      this.#entries.delete(shape);
    }
    const visibleShapes = new Set(this.shapes.filter((shape) => isOverlapping(shape, visibleBox)));
    const tagBoxes = [];
    for (const shape of shapes) {
      const entry = this.#entries.get(shape) ?? this.#addEntry(shape, getShapeColour(shape), fillOpacity);
      entry.node.visible(visibleShapes.has(shape));
      const hasCaption = showsNames && shape.style?.caption !== "";
      let hasTag = hasCaption && visibleShapes.has(shape) && tagBoxes.length < MAX_NAME_TAGS;
      if (hasTag) {
        if (!entry.tag) this.#tagNodes.add((entry.tag = createNameTag(shape, getShapeColour(shape))));
        const tagBox = positionNameTag(entry.tag, shape, visibleBox, pixelSize);
        hasTag = !tagBoxes.some((other) => isOverlapping(other, tagBox));
        if (hasTag) tagBoxes.push(tagBox);
      }
      entry.tag?.visible(hasTag);
    }
    return visibleShapes.size;
  }

  #addEntry(shape, colour, fillOpacity) {
    const node = createShapeNode(shape, colour, { fillOpacity, isDashed: this.#isDashed });
    const entry = { node, style: `${colour} ${fillOpacity}` };
    this.#shapeNodes.add(node);
    this.#entries.set(shape, entry);
    return entry;
  }
}
