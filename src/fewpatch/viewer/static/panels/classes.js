// The list of classes: choosing, adding, renaming, merging and deleting them.

import { choices, choose } from "../choices.js";
import { $, classKey, counted, fillMenu, isRepeated, keepChildren, make, number, swatch } from "../dom.js";
import { on } from "../events.js";
import { perform } from "../history.js";
import { changesSince } from "../outbox.js";
import { classes, now } from "../session.js";

const waiting = (kind) => changesSince(now.version).filter((change) => change.kind === kind);
const nameOf = (target) =>
  waiting("rename").findLast((each) => each.target === target)?.name ?? now.classes[target].name;

function describeLabels(count, shapes) {
  const labels = counted(count, "label");
  return shapes ? `${labels} · ${counted(shapes, "shape")}` : labels;
}

/** Leaving the box keeps the new name, and only Escape drops it. */
function rename(row, target) {
  const old = nameOf(target);
  const input = make("input", { value: old, maxLength: 100, ariaLabel: "New name" });
  input.onkeydown = ({ key, isComposing }) => {
    if (isComposing) return;
    if (key === "Escape") input.value = old;
    if (key === "Enter" || key === "Escape") input.blur();
  };
  input.onblur = () => {
    const name = input.value.trim();
    input.onblur = null;
    input.remove();
    if (name && name !== old) perform({ kind: "rename", target, name });
  };
  row.append(input);
  input.focus();
  input.select();
}

function offerRemoval(target) {
  const { name, count, shapes } = now.classes[target];
  const others = classes().filter((each) => each.target !== target);
  const options = others.map((each) => [each.target, each.name]);
  const finish = (change) => {
    $("#removal").close();
    perform(change);
  };
  $("#removal h1").textContent = `Merge or delete ${name}`;
  $("#removal b").textContent = describeLabels(count, shapes);
  fillMenu($("#merge-into"), options);
  $("#merging").hidden = !others.length;
  $("#merge").onclick = () => finish({ kind: "merge", target, into: Number($("#merge-into").value) });
  $("#delete").onclick = () => finish({ kind: "delete", target });
  $("#removal").showModal();
}

function makeRow(target, useClass) {
  const parts = [make("kbd"), make("i"), make("span"), make("small")];
  const row = make(
    "div",
    { className: "class" },
    make("button", { className: "choose", onclick: (click) => isRepeated(click) || useClass(target) }, ...parts),
    make("button", { className: "rename", title: "Rename", onclick: () => rename(row, target) }, "✎"),
    make("button", { className: "remove", title: "Merge or delete", onclick: () => offerRemoval(target) }, "⋯"),
  );
  return row;
}

function fillRow(row, { target, colour, count, shapes }, place) {
  const name = nameOf(target);
  $("kbd", row).replaceWith(classKey(place));
  $("i", row).replaceWith(swatch(colour));
  $("span", row).textContent = name;
  $("small", row).textContent = shapes ? `${number(count)} · ${number(shapes)}` : number(count);
  $(".choose", row).title = `${name}: ${describeLabels(count, shapes)}`;
  $(".choose", row).ariaPressed = choices.tab === "slide" && target === choices.active;
  $(".rename", row).ariaLabel = `Rename ${name}`;
  $(".remove", row).ariaLabel = `Merge or delete ${name}`;
}

function showClasses(useClass) {
  const listed = classes();
  const targets = listed.map((each) => each.target);
  const rows = keepChildren($("#classes"), targets, (target) => makeRow(target, useClass));
  rows.forEach((row, place) => fillRow(row, listed[place], place));
  const total = (field) => listed.reduce((sum, each) => sum + each[field], 0);
  $("#label-count").textContent = describeLabels(total("count"), total("shapes"));
  $("#classes-to-add").replaceChildren(...waiting("add").map(({ name }) => make("p", {}, `Adding ${name}…`)));
}

/** `useClass(target)` is what a click on a class does. */
export function startClasses(useClass) {
  $("#new-class").onsubmit = (event) => {
    event.preventDefault();
    const input = $("#new-class input");
    perform({ kind: "add", name: input.value });
    if (choices.tab === "slide") choose({ active: null }); // or a quick stroke would get the class before
    input.value = "";
    input.blur(); // so that the next number key labels
  };
  on("saved", ({ kind, tab, outcome }) => {
    const isNewest = kind === "add" && tab === choices.browserTab && !waiting("add").length;
    if (isNewest && choices.active === null) choose({ active: outcome.target });
  });
  on("labels classes outbox active tab", () => showClasses(useClass));
}
