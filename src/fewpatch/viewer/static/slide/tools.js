// The tools, and the gestures that make labels with them. Points are level-0 [x, y].

import { choices, choose } from "../choices.js";
import { $, all, clamp } from "../dom.js";
import { emit, on } from "../events.js";
import { perform } from "../history.js";
import { classes, setup } from "../session.js";
import { toast } from "../toast.js";
import { enclose, pad } from "./boxes.js";
import { holdStill, pointAt, slide, view } from "./deep-zoom.js";
import { layers } from "./layers.js";

const MOST_POINTS = 10_000; // the server's limit for one stroke
const LEAST_STEP_PX = 2; // on screen, between a stroke's points
const CLICK_PX = 5; // a press that moves further is a drag
const WIDTHS_UM = [1, 1.5, 2, 3, 5, 7].flatMap((step) => [1, 10, 100, 1000].map((unit) => step * unit));

/** The gesture under way, or null. Its `change` is fixed as it begins, whatever keys are pressed before it ends. */
export let gesture = null;

const { leastUm, defaultUm, mostUm } = setup.brush;
const widths = [...new Set([...WIDTHS_UM, defaultUm])]
  .filter((um) => um >= leastUm && um <= mostUm)
  .sort((a, b) => a - b);

const distance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);

export const activeClass = () => classes().find(({ target }) => target === choices.active);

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

  box() {
    return pad(enclose(this.change.path.flat()), this.width / 2);
  }
}

/** A click or drag that labels whole tiles. */
class TileRun {
  constructor(tiles, target) {
    this.tiles = tiles;
    this.change = { kind: "label", target, rows: [] };
  }

  reach(point) {
    const [tiles, rows, from] = [this.tiles, this.change.rows, this.last ?? point];
    const steps = Math.ceil((2 * distance(from, point)) / tiles.extent) || 1;
    for (let step = 1; step <= steps; step++) {
      const tile = tiles.at(from.map((start, axis) => start + ((point[axis] - start) * step) / steps));
      if (tile !== undefined && !rows.includes(tiles.first + tile)) rows.push(tiles.first + tile);
    }
    this.last = point;
  }

  /** Null if it met no tile. */
  box() {
    const boxes = this.change.rows.map((row) => this.tiles.box(row - this.tiles.first));
    return boxes.length ? enclose(boxes.flatMap(([x, y, width, height]) => [x, y, x + width, y + height])) : null;
  }
}

function setGesture(wanted) {
  gesture = wanted;
  emit("gesture");
}

/** Why the tool cannot be used now, or null. */
function findObstacle() {
  if (choices.tool === "erase") return null;
  if (!classes().length) return "Add a class first, on the right.";
  if (!activeClass()) return "Choose a class first, on the right.";
  if (choices.tool === "tile" && !layers.tiles) return "Not labelled: this slide's tiles have not arrived yet.";
  return null;
}

const GESTURES = {
  brush: () => new Stroke({ kind: "paint", target: choices.active }),
  tile: () => new TileRun(layers.tiles, choices.active),
  erase: () => new Stroke({ kind: "erase" }),
};

function begin(event) {
  if (!event.isPrimary) return setGesture(null); // a second finger makes it a pinch
  if (event.button || event.shiftKey || event.ctrlKey || !view() || !GESTURES[choices.tool]) return;
  if (findObstacle()) return toast(findObstacle());
  const begun = GESTURES[choices.tool]();
  begun.pointerId = event.pointerId;
  begun.reach(pointAt(event));
  setGesture(begun);
}

function extend(event) {
  if (gesture?.pointerId !== event.pointerId) return;
  gesture.reach(pointAt(event));
  emit("gesture");
}

function finish(event) {
  if (gesture?.pointerId !== event.pointerId) return;
  extend(event);
  const [change, box] = [gesture.change, gesture.box()];
  setGesture(null);
  if (box) perform(change, { tab: "slide", slide: choices.slide, box });
  else toast("No tissue was found here, so there is no tile.");
}

/** With the More like this tool, a click searches and a drag moves the slide. */
function listenForExample() {
  let pressed = null;
  const press = (event) => (pressed = event.isPrimary && !event.button ? [event.x, event.y] : null);
  const release = (event) => {
    const isClick = pressed && distance(pressed, [event.x, event.y]) < CLICK_PX;
    if (choices.tool !== "similar" || !isClick || !view()) return;
    const tile = layers.tiles?.at(pointAt(event));
    if (tile === undefined) toast("There is no tile here.");
    else choose({ example: slide().first + tile, tab: "similar" });
  };
  $("#deep-zoom").addEventListener("pointerdown", press, true);
  $("#deep-zoom").addEventListener("pointerup", release, true);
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
  listenForExample();
  holdStill(() => gesture !== null);
  for (const button of all("#tools button")) button.onclick = () => choose({ tool: button.value });
  $("#brush").max = widths.length - 1;
  $("#brush").oninput = () => choose({ widthUm: widths[$("#brush").value] });
  on("slide tab", () => setGesture(null));
  on("active", () => choices.tool === "tile" || choose({ tool: "brush" }));
  on("tool widthUm", showTools);
  showTools();
}
