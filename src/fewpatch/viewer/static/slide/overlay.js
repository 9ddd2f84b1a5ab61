// Painting over the slide: the heatmap on one canvas, the labels on another, and a mark around one place.

import { choices } from "../choices.js";
import { $ } from "../dom.js";
import { on } from "../events.js";
import { changesSince } from "../outbox.js";
import { now } from "../session.js";
import { overlaps } from "./boxes.js";
import { slide, view, viewBox } from "./deep-zoom.js";
import { layers } from "./layers.js";
import { makePath, paintErasure, paintStroke, trace } from "./shapes.js";
import { gesture } from "./tools.js";

const ERASER_TRAIL = "#fff8";

let marked = null;

/** Clear a canvas, and return a pen that takes level-0 pixels; or null while the slide opens. */
function takePen(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  if (!view()) return null;
  const { left, top, scale } = view();
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.transform(scale, 0, 0, scale, left, top);
  return Object.assign(pen, { imageSmoothingEnabled: false, lineCap: "round", lineJoin: "round" });
}

function paintHeat() {
  const pen = takePen($("#heat"));
  if (!pen || !choices.showHeatmap) return;
  pen.globalAlpha = choices.opacity / 100;
  layers.tiles?.paintHeat(pen);
  layers.fine?.paint(pen, 1 / view().scale, choices.opacity / 100);
}

function paintBrushing(pen, px, change) {
  const [path, width] = [makePath([change.path.flat()]), change.widthUm / slide().mpp];
  if (change.kind === "paint") return paintStroke(pen, px, path, width, now.classes[change.target].colour);
  paintErasure(pen, path, width);
  if (change === gesture?.change) trace(pen, path, ERASER_TRAIL, width);
}

/** The saved labels, and over them those that the server has not sent back yet. */
function paintLabels() {
  const pen = takePen($("#labels"));
  if (!pen) return;
  const px = 1 / view().scale;
  const { tiles, shapes, shapesVersion } = layers;
  const unshown = (version) => [...changesSince(version), ...(gesture ? [gesture.change] : [])];
  const inView = viewBox();
  for (const shape of shapes) if (overlaps(inView, shape.box)) shape.paint(pen, px);
  for (const change of unshown(shapesVersion)) if (change.slide === choices.slide) paintBrushing(pen, px, change);
  if (!tiles) return;
  tiles.paintLabels(pen, px);
  for (const { rows, target } of unshown(tiles.version).filter(({ kind }) => kind === "label")) {
    const here = rows.map((row) => row - tiles.first).filter((tile) => tile >= 0 && tile < tiles.count);
    tiles.frame(pen, px, here, target);
  }
}

/** Lay an element over a level-0 box, or hide it for null. */
export function place(element, box) {
  element.hidden = !box || !view();
  if (element.hidden) return;
  const [x, y, width, height] = box.map((length) => length * view().scale);
  const { left, top } = view();
  Object.assign(element.style, {
    left: `${left + x}px`,
    top: `${top + y}px`,
    width: `${width}px`,
    height: `${height}px`,
  });
}

/** Mark a box until the next label, or another slide. */
export function mark(box) {
  marked = box;
  place($("#mark"), marked);
}

export function startOverlay() {
  on("view layers showHeatmap opacity", paintHeat);
  on("view layers outbox gesture", paintLabels);
  on("view", () => mark(marked));
  on("slide gesture", () => mark(null));
}
