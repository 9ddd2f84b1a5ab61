// What follows the view and the pointer: the scale bar, the tool's cursor, and a line on what lies under it.

import { choices } from "../choices.js";
import { $, percent, rgb } from "../dom.js";
import { on } from "../events.js";
import { classes, now } from "../session.js";
import { pad } from "./boxes.js";
import { pointAt, slide, view } from "./deep-zoom.js";
import { layers } from "./layers.js";
import { place } from "./overlay.js";
import { activeClass } from "./tools.js";

const LONGEST_SCALE_PX = 120;
const ADVICE = {
  move: "Drag to move, scroll to zoom.",
  brush: "Paint over tissue of the chosen class. Hold Shift to move.",
  tile: "Click or drag to label whole tiles. Hold Shift to move.",
  erase: "Paint over labels to remove them. Hold Shift to move.",
  similar: "Click a tile to find its look-alikes on all slides.",
};

let pointer = null; // its last event over the slide

function showScale() {
  $("#scale").hidden = !view();
  if ($("#scale").hidden) return;
  const umPerPx = slide().mpp / view().scale;
  const most = LONGEST_SCALE_PX * umPerPx;
  const unit = 10 ** Math.floor(Math.log10(most));
  const microns = unit * ([5, 2].find((step) => step * unit <= most) ?? 1);
  $("#scale span").textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
  $("#scale i").style.width = `${microns / umPerPx}px`;
}

/** The box that the tool would act on at a point, or null. */
function reachAt(point) {
  if (choices.tool === "move") return null;
  if (["brush", "erase"].includes(choices.tool)) return pad([...point, 0, 0], choices.widthUm / slide().mpp / 2);
  const tile = layers.tiles?.at(point);
  return tile === undefined ? null : layers.tiles.box(tile);
}

function describePoint(point) {
  const { tiles, fine } = layers;
  const tile = tiles?.at(point);
  const label = now.classes[tiles?.labels[tile]];
  const prediction = fine?.heat.prediction(fine.at(point)) ?? tiles?.heat.prediction(tile);
  const likeliest = now.classes[prediction?.target];
  const facts = [];
  if (label) facts.push(`Labelled ${label.name}`);
  if (likeliest) facts.push(`Predicted ${likeliest.name}, uncertainty ${percent(prediction.uncertainty)}`);
  return facts.join(" · ");
}

function showPointer() {
  const point = pointer && pointAt(pointer);
  const painted = ["brush", "tile"].includes(choices.tool) && activeClass();
  place($("#cursor"), point && reachAt(point));
  $("#cursor").style.borderColor = painted ? rgb(painted.colour) : "";
  const advice = classes().length ? ADVICE[choices.tool] : "Start by adding your classes, on the right.";
  $("#hint").textContent = (point && describePoint(point)) || advice;
}

export function startReadouts() {
  const follow = (event) => {
    pointer = event;
    showPointer();
  };
  $("#deep-zoom").addEventListener("pointermove", follow, true);
  $("#deep-zoom").addEventListener("pointerleave", () => follow(null));
  on("view", showScale);
  on("view layers classes tool active widthUm", showPointer);
}
