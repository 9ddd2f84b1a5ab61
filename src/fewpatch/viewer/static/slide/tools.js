// The tools, and the gestures that make labels with them. Points are level-0 [x, y].

import { choices, choose } from "../choices.js";
import { $, all, clamp } from "../dom.js";
import { emit, on } from "../events.js";
import { perform } from "../history.js";
import { classes, setup } from "../session.js";
import { toast } from "../toast.js";
import { holdStill, pointAt, slide, view } from "./deep-zoom.js";
import { layers } from "./layers.js";

const MOST_POINTS = 10_000; // the server's limit for one stroke
const LEAST_STEP_PX = 2; // on screen, between a stroke's points
const CLICK_PX = 5; // a press that moves further is a drag
const WIDTHS_UM = [1, 1.5, 2, 3, 5, 7].flatMap((step) => [1, 10, 100, 1000].map((unit) => step * unit));

/** The gesture under way, or null. Its `change` is fixed as it begins, whatever keys are pressed before it ends. */
export let gesture = null;

const { leastUm, defaultUm, mostUm } = setup.brush;
const widths = [...new Set([...WIDTHS_UM, defaultUm])].filter((um) => um >= leastUm && um <= mostUm).sort((a, b) => a - b);

const distance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);

export const activeClass = () => classes().find(({ target }) => target === choices.active);

/** The smallest box that holds these boxes. */
function enclose(boxes) {
  const [x, y] = [0, 1].map((axis) => Math.min(...boxes.map((box) => box[axis])));
  const [right, bottom] = [0, 1].map((axis) => Math.max(...boxes.map((box) => box[axis] + box[axis + 2])));
  return [x, y, right - x, bottom - y];
}

/** A stroke of the brush, or of the eraser if `fields` has no class. */
class Stroke {
  constructor(fields) {
    this.change = { ...fields, slide: choices.slide, widthUm: choices.widthUm, path: [] };
    this.width = choices.widthUm / slide().mpp;
  }

  reach(point) {
    const { path } = this.change;
    const isNear = path.length && distance(path.at(-1), point) * view().scale < LEAST_STEP_PX;
    if (!isNear && path.length < MOST_POINTS) path.push(point.map((value) => Math.round(10 * value) / 10));
  }

  boxes() {
    return this.change.path.map(([x, y]) => [x - this.width / 2, y - this.width / 2, this.width, this.width]);
  }
}

/** A click or drag that labels whole tiles. */
class TileRun {
  constructor(tiles, target) {
    this.tiles = tiles;
    this.change = { kind: "label", target, rows: [] };
  }

  reach(point) {
    const [tiles, from] = [this.tiles, this.last ?? point];
    const steps = Math.ceil((2 * distance(from, point)) / tiles.extent) || 1;
    for (let step = 1; step <= steps; step++) {
      const tile = tiles.at(from.map((start, axis) => start + ((point[axis] - start) * step) / steps));
      if (tile !== undefined && !this.change.rows.includes(tiles.first + tile)) this.change.rows.push(tiles.first + tile);
    }
    this.last = point;
  }

  boxes() {
    return this.change.rows.map((row) => this.tiles.box(row - this.tiles.first));
  }
}

function setGesture(wanted) {
  gesture = wanted;
  emit("gesture");
}

/** The gesture that the tool makes; or nothing, having said why if it should have made one. */
function makeGesture() {
  const { tool, active: target } = choices;
  if (tool === "erase") return new Stroke({ kind: "erase" });
  if (tool !== "brush" && tool !== "tile") return undefined;
  if (!activeClass()) return toast(classes().length ? "Choose a class first, on the right." : "Add a class first, on the right.");
  if (tool === "brush") return new Stroke({ kind: "paint", target });
  return layers.tiles ? new TileRun(layers.tiles, target) : toast("Not labelled: this slide's tiles have not arrived yet.");
}

function begin(event) {
  if (!event.isPrimary) return setGesture(null); // a second finger makes it a pinch
  if (event.button || event.shiftKey || event.ctrlKey || !view()) return;
  const begun = makeGesture();
  if (!begun) return;
  begun.reach(pointAt(event));
  setGesture(Object.assign(begun, { pointerId: event.pointerId }));
}

function extend(event) {
  if (gesture?.pointerId !== event.pointerId) return;
  gesture.reach(pointAt(event));
  emit("gesture");
}

function finish(event) {
  if (gesture?.pointerId !== event.pointerId) return;
  extend(event);
  const [{ change }, boxes] = [gesture, gesture.boxes()];
  setGesture(null);
  if (boxes.length) perform(change, { tab: "slide", slide: choices.slide, box: enclose(boxes) });
  else toast("No tissue was found here, so there is no tile.");
}

/** With the More like this tool, a click searches and a drag moves the slide. */
function listenForExample(surface) {
  let pressed = null;
  surface.addEventListener("pointerdown", (event) => (pressed = event.isPrimary && !event.button ? [event.x, event.y] : null), true);
  surface.addEventListener("pointerup", (event) => {
    const isClick = pressed && distance(pressed, [event.x, event.y]) < CLICK_PX;
    if (choices.tool !== "similar" || !isClick || !view()) return;
    const tile = layers.tiles?.at(pointAt(event));
    if (tile === undefined) toast("There is no tile here.");
    else choose({ example: slide().first + tile, tab: "similar" });
  }, true);
}

function resize(steps) {
  choose({ widthUm: widths[clamp(widths.indexOf(choices.widthUm) + steps, 0, widths.length - 1)] });
}

function showTools() {
  const { tool, widthUm } = choices;
  $("#slide").dataset.tool = tool;
  for (const button of all("#tools button")) button.ariaPressed = button.value === tool;
  $("#brush").value = widths.indexOf(widthUm);
  $("#brush-size").textContent = `${widthUm} µm`;
  $("#brush").ariaValueText = $("#brush-size").textContent;
}

export const toolKeys = {
  v: () => choose({ tool: "move" }),
  b: () => choose({ tool: "brush" }),
  t: () => choose({ tool: "tile" }),
  e: () => choose({ tool: "erase" }),
  f: () => choose({ tool: "similar" }),
  "[": () => resize(-1),
  "]": () => resize(1),
  escape: () => setGesture(null),
};

export function startTools() {
  $("#deep-zoom").addEventListener("pointerdown", begin, true);
  addEventListener("pointermove", extend, true);
  addEventListener("pointerup", finish, true);
  addEventListener("pointercancel", () => setGesture(null), true);
  listenForExample($("#deep-zoom"));
  holdStill(() => gesture !== null);
  for (const button of all("#tools button")) button.onclick = () => choose({ tool: button.value });
  $("#brush").max = widths.length - 1;
  $("#brush").oninput = () => choose({ widthUm: widths[$("#brush").value] });
  on("slide tab", () => setGesture(null));
  on("active", () => choices.tool === "tile" || choose({ tool: "brush" }));
  on("tool widthUm", showTools);
  showTools();
}
