// Painting strokes and annotations. Lengths are level-0 pixels, and `px` is the length of a screen pixel.

import { rgb } from "../dom.js";
import { now } from "../session.js";
import { enclose } from "./boxes.js";

const STROKE_FILL = 0.55;
const ANNOTATION_FILL = 0.15; // they are often large, and the tissue must show through
const EDGE_PX = 1.5;
const LINE_PX = 6;
const EDGES_FROM_PX = 16; // a shape that is smaller on screen is only filled, which is far quicker

/** One path of several lines, each [x0, y0, x1, y1, ...]. A single point becomes a dot when stroked. */
export function makePath(lines, closed = false) {
  const path = new Path2D();
  for (const line of lines) {
    path.moveTo(line[0], line[1]);
    for (let i = 2; i < line.length; i += 2) path.lineTo(line[i], line[i + 1]);
    if (line.length === 2) path.lineTo(line[0] + 0.1, line[1]);
    if (closed) path.closePath();
  }
  return path;
}

export function trace(pen, path, strokeStyle, lineWidth) {
  Object.assign(pen, { strokeStyle, lineWidth });
  pen.stroke(path);
}

/** A stroke or an annotation as the server has it: `rings` of an area, or `lines` if it has none. */
export class Shape {
  constructor({ target, own, rings, lines }) {
    Object.assign(this, { target, own, hasArea: rings.length > 0 });
    this.path = this.hasArea ? makePath(rings, true) : makePath(lines);
    this.box = enclose([...rings, ...lines].flat());
  }

  paint(pen, px) {
    const colour = now.classes[this.target]?.colour;
    if (!colour) return;
    const isSmall = this.hasArea && Math.max(this.box[2], this.box[3]) < EDGES_FROM_PX * px;
    const alpha = this.own ? ANNOTATION_FILL : STROKE_FILL;
    pen.fillStyle = rgb(colour, isSmall ? 1 : alpha);
    if (this.hasArea) pen.fill(this.path, "evenodd");
    if (isSmall) return;
    const width = (this.hasArea ? EDGE_PX : LINE_PX) * px;
    trace(pen, this.path, "white", width + 2 * EDGE_PX * px);
    trace(pen, this.path, rgb(colour), width);
  }
}

export function paintErasure(pen, path, width) {
  pen.globalCompositeOperation = "destination-out";
  trace(pen, path, "black", width);
  pen.globalCompositeOperation = "source-over";
}

/** A stroke that the server has not yet made into a shape, in the same look. */
export function paintStroke(pen, px, path, width, colour) {
  const edge = EDGE_PX * px;
  trace(pen, path, "white", width + 3 * edge);
  trace(pen, path, rgb(colour), width + edge);
  if (width <= 3 * edge) return;
  trace(pen, path, "white", width - edge);
  paintErasure(pen, path, width - 3 * edge);
  trace(pen, path, rgb(colour, STROKE_FILL), width - 3 * edge);
}
