// What the user has chosen in this browser tab. It outlasts a reload.

import { emit, on } from "./events.js";
import { now, setup } from "./session.js";

const KEY = `fewpatch ${setup.identity}`;

function firstTab() {
  if (setup.slides.length) return "slide";
  return now.classes.some((each) => each.count) ? "patches" : "suggested";
}

export const choices = {
  browserTab: crypto.randomUUID(),
  tab: firstTab(),
  active: 0, // the brush's class
  slide: 0,
  views: {}, // the box last seen of each slide
  tool: "move",
  widthUm: setup.brush.defaultUm,
  layer: "classes", // or "uncertainty", or a class's number as text
  showHeatmap: true,
  opacity: 50,
  fromModel: false,
  filter: "all",
  start: 0,
  example: null, // the row whose look-alikes are shown
  onlyUnlabelled: false,
  done: [],
  undone: [],
  ...JSON.parse(sessionStorage.getItem(KEY)),
};

/** Each choice that is set is also an event. */
export function choose(some) {
  Object.assign(choices, some);
  sessionStorage.setItem(KEY, JSON.stringify(choices));
  for (const name in some) emit(name);
}

/** Make a checkbox, menu or slider show and set the choice `name`. */
export function bind(control, name) {
  const property = { checkbox: "checked", range: "valueAsNumber" }[control.type] ?? "value";
  const show = () => (control[property] = choices[name]);
  control.oninput = () => choose({ [name]: control[property] });
  on(name, show);
  show();
}
