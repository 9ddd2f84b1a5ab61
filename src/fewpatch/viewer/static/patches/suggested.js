// The Suggested tab: one patch at a time, in its surroundings, answered by number keys.
//
// Neither a prediction nor a name is shown here, since they would sway the answer.

import { address, get } from "../api.js";
import { choices, choose } from "../choices.js";
import { isLoaded, picture, refresher } from "../connection.js";
import { $, classKey, isRepeated, keepChildren, make, swatch } from "../dom.js";
import { emit, on } from "../events.js";
import { perform } from "../history.js";
import { outbox } from "../outbox.js";
import { classes, now, setup } from "../session.js";
import { toast } from "../toast.js";

const QUEUE = 9;
const KEPT = 2; // the patch on show and the next stay put while the rest are picked anew
const LOOK_MS = 300; // an answer that comes sooner was meant for the patch before

let queue = [];
let previous = null; // the row last answered, whose picture is kept for an undo
let seen = null; // the row that has been on show for long enough to be answered
let exhausted = false;

const rowsOf = (patches) => patches.map(({ row }) => row);
const without = (row) => queue.filter((patch) => patch.row !== row);
const isVisible = (row) =>
  choices.tab === "suggested" && queue[0]?.row === row && isLoaded($(`#pictures [data-key="${row}"]`));

const refill = refresher(async () => {
  if (choices.tab !== "suggested" || outbox.waiting.length) return; // the server would suggest what is answered
  const before = queue;
  const { patches } = await get("suggestions", { count: QUEUE, keep: rowsOf(queue.slice(0, KEPT)) });
  exhausted = !patches.length;
  if (queue === before) {
    queue = patches;
  } else {
    const known = rowsOf([...before, ...queue]);
    queue = [...queue, ...patches.filter(({ row }) => !known.includes(row))].slice(0, QUEUE);
  }
  show();
});

function explainEmpty() {
  if (now.running) return "Suggestions appear as soon as the first patches are embedded.";
  return exhausted
    ? "Every patch is labelled or skipped. Review the labels under Patches."
    : "Waiting for suggestions…";
}

function show() {
  const [patch, ...rest] = queue;
  $("#current").hidden = $("#upcoming").hidden = !patch;
  Object.assign($("#no-suggestion"), { hidden: Boolean(patch), textContent: explainEmpty() });
  if (!patch) return;
  const rows = new Set([...rowsOf(queue.slice(0, KEPT)), previous ?? patch.row]);
  const inSurroundings = (row) => picture(address(`patches/${row}/picture`, { surroundings: true }), { onload: show });
  keepChildren($("#pictures"), [...rows], inSurroundings).forEach((image, i) => (image.hidden = i > 0));
  keepChildren($("#queue"), rowsOf(rest), (row) => picture(address(`patches/${row}/picture`)));
  $("#context i").hidden = patch.slide === null;
  Object.assign($("#current").dataset, { row: patch.row, seen: seen === patch.row });
  if (seen !== patch.row && isVisible(patch.row)) setTimeout(() => markSeen(patch.row), LOOK_MS);
}

function markSeen(row) {
  if (!isVisible(row)) return;
  seen = row;
  show();
}

function advance(row) {
  [queue, previous, seen] = [without(row), row, null];
  show();
}

function answer(change) {
  const [patch] = queue;
  if (!patch) return toast("There is no patch to answer yet.");
  if (change.kind === "label" && !isVisible(patch.row)) return toast("Not labelled: the picture has not loaded.");
  if (isVisible(patch.row) && seen !== patch.row) return toast("Ignored: this patch has only just appeared.");
  perform({ ...change, rows: [patch.row] }, { tab: "suggested", patch });
  advance(patch.row);
}

function bringBack(patch) {
  seen = patch.row === previous ? patch.row : null; // it was on show a moment ago, so a quick digit corrects it
  queue = [patch, ...without(patch.row)];
  show();
}

const useClass = (target) => answer({ kind: "label", target });
const once = (action) => (click) => (isRepeated(click) ? toast("A double click counts once.") : action());

function showAnswers() {
  const buttons = classes().map(({ name, colour, target }, place) =>
    make("button", { onclick: once(() => useClass(target)) }, swatch(colour), make("span", {}, name), classKey(place)),
  );
  $("#answers").replaceChildren(...buttons);
  if (!buttons.length) $("#answers").append(make("p", { className: "muted" }, "Add your classes first, on the right."));
}

const keys = {
  s: () => answer({ kind: "skip" }),
  f: () => queue.length && choose({ example: queue[0].row, tab: "similar" }),
  l: () => queue.length && emit("locate", queue[0]),
};

export function startSuggested() {
  $("#context i").style.inset = `${50 - 50 / setup.surroundings}%`;
  $("#skip").onclick = once(keys.s);
  $("#more").onclick = keys.f;
  $("#locate").onclick = keys.l;
  on("classes", showAnswers);
  on("tab state", show);
  on("tab labels outbox", refill);
  on("learnt", () => queue.length < QUEUE && refill());
  on("undo", ({ patch }) => patch && bringBack(patch));
  on("redo", ({ patch }) => patch && advance(patch.row));
  showAnswers();
  return { keys, useClass };
}
