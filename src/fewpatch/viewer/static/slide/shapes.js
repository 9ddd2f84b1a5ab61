// Painting strokes and annotations. Lengths are level-0 pixels, and `px` is the length of a screen pixel.

import { rgb } from "../dom.js";

const STROKE_FILL = 0.55;
const ANNOTATION_FILL = 0.15; // they are often large, and the tissue must show through
const EDGE_PX = 1.5;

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

function trace(pen, path, strokeStyle, lineWidth) {
  Object.assign(pen, { strokeStyle, lineWidth }).stroke(path);
}

/** A shape as the server has it: an `area`, and `lines` for annotations that have none. */
export function paintShape(pen, px, { area, lines, own }, colour) {
  pen.fillStyle = rgb(colour, own ? ANNOTATION_FILL : STROKE_FILL);
  pen.fill(area, "evenodd");
  trace(pen, area, "white", 3 * EDGE_PX * px);
  trace(pen, area, rgb(colour), EDGE_PX * px);
  trace(pen, lines, "white", 6 * EDGE_PX * px);
  trace(pen, lines, rgb(colour), 4 * EDGE_PX * px);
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
