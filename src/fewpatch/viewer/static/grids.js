// The Patches and Similar tabs: grids in which many patches are selected and labelled at once.

import { address, coalesced, get } from "./api.js";
import { $, fillMenu, make, number, percent, rgb, swatch, toast } from "./dom.js";
import { act, emit, now, on, showTab } from "./session.js";

const PAGE = 60;

class Grid {
  constructor(page) {
    const button = (text, key, onclick) => make("button", { onclick }, `${text} `, make("kbd", {}, key));
    this.keys = {
      a: () => this.select(this.selected.size ? [] : this.patches),
      e: () => this.label(null),
      f: () => this.selected.size && emit("similar", [...this.selected].at(-1)),
    };
    this.status = make("span", { className: "status" });
    this.cards = make("div", { className: "grid" });
    this.whenSelected = [button("Erase label", "E", this.keys.e), button("More like this", "F", this.keys.f)];
    const all = button("Select all or none", "A", this.keys.a);
    this.bar = make("div", { className: "selection", hidden: true }, this.status, all, ...this.whenSelected);
    page.append(this.cards, this.bar);
    Object.assign(this, { patches: [], selected: new Set(), anchor: 0 });
  }

  /** Cards that stay keep their picture and their selection. */
  show(patches) {
    const old = new Map(this.patches.map((patch, i) => [patch.row, this.cards.children[i]]));
    this.cards.replaceChildren(...patches.map((patch, i) => this.fill(old.get(patch.row), patch, i)));
    this.patches = patches;
    this.bar.hidden = !patches.length;
    this.select(patches.filter(({ row }) => this.selected.has(row)));
  }

  fill(card, patch, i) {
    card ??= make("button", { title: patch.name },
      make("img", { loading: "lazy", src: address(`patches/${patch.row}/picture`), alt: patch.name }), make("small"));
    const [label, likeliest] = [now.classes[patch.label], now.classes[patch.likeliest]];
    const guess = likeliest ? `${percent(patch.probability)} ${likeliest.name}?` : "Unlabelled";
    $("small", card).replaceChildren(...(label ? [swatch(label.colour), make("b", {}, label.name)] : [make("span", {}, guess)]));
    card.style.setProperty("--label", label ? rgb(label.colour) : "transparent");
    card.ondblclick = () => patch.slide !== null && emit("locate", patch);
    card.onclick = (event) => {
      const [first, last] = event.shiftKey ? [Math.min(i, this.anchor), Math.max(i, this.anchor)] : [i, i];
      const on = event.shiftKey || !this.selected.has(patch.row);
      this.select(this.patches.filter(({ row }, j) => (j >= first && j <= last ? on : this.selected.has(row))));
      this.anchor = i;
    };
    return card;
  }

  select(patches) {
    this.selected = new Set(patches.map(({ row }) => row));
    this.patches.forEach(({ row }, i) => (this.cards.children[i].ariaPressed = this.selected.has(row)));
    for (const button of this.whenSelected) button.disabled = !patches.length;
    this.status.textContent = patches.length
      ? `${patches.length} selected. Press a class's number, or click the class.`
      : "Click patches to select them. Shift-click selects a range.";
  }

  /** Label the selection, or clear it for null. */
  async label(target) {
    const sent = this.selected;
    if (!sent.size) return toast("Select some patches first.");
    this.select([]);
    const saved = await act(target === null ? "clear" : "label", [...sent], target);
    if (!saved) this.select(this.patches.filter(({ row }) => sent.has(row)));
  }
}

export const grids = { patches: new Grid($("#patches")), similar: new Grid($("#similar")) };

let start = 0;
let query = null;

const browse = coalesced(async () => {
  if (now.tab !== "patches") return;
  const [only, target] = $("#filter").value.split(" ");
  const { total, patches } = await get("patches", { only, target, start, count: PAGE });
  if (start && !patches.length) return turnTo(0);
  grids.patches.show(patches);
  $("#range").textContent = total ? `${number(start + 1)}–${number(start + patches.length)} of ${number(total)}` : "None";
  $("#earlier").disabled = !start;
  $("#later").disabled = start + PAGE >= total;
});

function turnTo(first) {
  start = first;
  grids.patches.cards.scrollTop = 0;
  browse();
}

const search = coalesced(async () => {
  if (now.tab !== "similar" || query === null) return;
  const asked = query;
  const found = await get(`patches/${asked}/similar`, { count: PAGE, unlabelled: $("#only-unlabelled").checked });
  if (asked !== query) return;
  const partly = now.running ? " · among the patches embedded so far" : "";
  $("#query-name").textContent = found.query.name + partly;
  grids.similar.show(found.patches);
});

function showFilters() {
  const each = (only, text) => now.classes.map(({ name }, target) => [`${only} ${target}`, `${text} ${name}`]);
  const general = [["all", "All patches"], ["unlabelled", "Unlabelled"], ["labelled", "Labelled, newest first"]];
  fillMenu($("#filter"), [...general, ...each("labelled", "Labelled"), ...each("predicted", "Predicted")]);
}

export function startGrids() {
  $("#filter").onchange = () => turnTo(0);
  $("#earlier").onclick = () => turnTo(start - PAGE);
  $("#later").onclick = () => turnTo(start + PAGE);
  $("#only-unlabelled").onchange = search;
  on("classes", showFilters);
  // Not on "learnt": a grid that moved under the pointer would cause wrong labels.
  on("tab labels", () => (browse(), search()));
  on("similar", (row) => {
    query = row;
    grids.similar.show([]);
    $("#no-query").hidden = true;
    $("#similar .bar").hidden = false;
    $("#query").src = address(`patches/${row}/picture`);
    $("#query-name").textContent = "Searching…";
    showTab("similar");
  });
  showFilters();
}
