// How much of the data is embedded, and the notes on reading it.

import { $, counted, make, number, percent } from "../dom.js";
import { on } from "../events.js";
import { now, setup } from "../session.js";

function describeProgress() {
  const patches = counted(setup.patches, "patch", "patches");
  if (now.running && now.prepared < 1) return `Getting to know the tissue: ${percent(now.prepared)}`;
  if (now.embedded < setup.patches) return `Embedded ${number(now.embedded)} of ${patches}`;
  return `All ${patches} are embedded`;
}

function showProgress() {
  $("#progress-text").textContent = describeProgress();
  $("#progress").hidden = !now.running;
  $("#progress").value = now.prepared < 1 ? now.prepared : now.embedded / setup.patches;
}

export function startProgress() {
  $("#notes").hidden = !setup.notes.length;
  $("#notes summary").textContent = `${counted(setup.notes.length, "note")} on this data`;
  $("#notes").open = !now.classes.length; // a new project, so they have not been read yet
  $("#notes ul").append(...setup.notes.map((note) => make("li", {}, note)));
  on("state", showProgress);
  showProgress();
}
