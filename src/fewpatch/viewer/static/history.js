// Undo and redo, of this browser tab's own changes, and only where the user can see them.
//
// A change's place is where it was made: a `tab`, with the `slide` and `box` or the suggested `patch`. A change to
// the classes has none, since they are always on show.

import { address } from "./api.js";
import { choices, choose } from "./choices.js";
import { link, picture } from "./connection.js";
import { $, isRepeated } from "./dom.js";
import { emit, on } from "./events.js";
import { send } from "./outbox.js";
import { hideToast, toast } from "./toast.js";

const MOST_STEPS = 200;
const MOST_PICTURES = 5;

const STEPS = {
  undo: { from: "done", to: "undone", word: "Undo", result: "Undone" },
  redo: { from: "undone", to: "done", word: "Redo", result: "Redone" },
};

/** Make a change that can be undone. */
export function perform(change, place = {}) {
  hideToast();
  const id = send(change);
  choose({ done: [...choices.done, { id, place }].slice(-MOST_STEPS), undone: [] });
}

function isOnShow({ tab = choices.tab, slide = choices.slide }) {
  return tab === choices.tab && slide === choices.slide;
}

function step(kind) {
  const { from, to, word } = STEPS[kind];
  const last = choices[from].at(-1);
  if (!last) return toast(`Nothing to ${kind}.`);
  const wasOnShow = isOnShow(last.place);
  if (!wasOnShow) choose({ tab: last.place.tab });
  emit("reveal", last.place);
  if (!wasOnShow) return toast(`That change was made here. ${word} again to ${kind} it.`);
  send({ kind, of: last.id });
  choose({ [from]: choices[from].slice(0, -1), [to]: [...choices[to], last] });
  emit(kind, last.place);
  if (link.outage) toast(`${word} will be saved when the connection is back.`);
}

export const undo = () => step("undo");
export const redo = () => step("redo");

/** A change that did nothing is no step. */
function forget({ id, of = id }) {
  const without = (steps) => steps.filter((each) => each.id !== of);
  choose({ done: without(choices.done), undone: without(choices.undone) });
}

function announce({ kind, outcome }) {
  const rows = choices.tab === "slide" ? [] : outcome.rows.slice(0, MOST_PICTURES);
  toast(
    `${STEPS[kind].result}: ${outcome.text}`,
    rows.map((row) => picture(address(`patches/${row}/picture`))),
  );
}

function showButtons() {
  $("#undo").disabled = !choices.done.length;
  $("#redo").disabled = !choices.undone.length;
}

export function startHistory() {
  for (const kind in STEPS) $(`#${kind}`).onclick = (click) => isRepeated(click) || step(kind);
  on("refused", forget);
  on("saved", (change) => {
    if (!change.outcome) forget(change);
    else if (change.kind in STEPS) announce(change);
  });
  on("done", showButtons);
  showButtons();
}
