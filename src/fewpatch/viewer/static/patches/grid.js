// A grid of patches, in which many are selected and labelled at once.

import { address } from "../api.js";
import { choose } from "../choices.js";
import { isLoaded, picture } from "../connection.js";
import { $, counted, keepChildren, make, percent, rgb, swatch } from "../dom.js";
import { emit, on } from "../events.js";
import { perform } from "../history.js";
import { changesSince } from "../outbox.js";
import { now, setup } from "../session.js";
import { toast } from "../toast.js";

const NONE_SELECTED = "Select some patches first.";

export const PAGE = 60;

/** The lines under a card: its label, and the prediction unless that says the same. */
function describe(patch, target) {
  const [label, likeliest] = [now.classes[target], now.classes[patch.likeliest]];
  const lines = [];
  if (label) lines.push([swatch(label.colour), make("b", {}, label.name)]);
  else if (patch.skipped) lines.push([make("span", {}, "Skipped")]);
  if (likeliest && likeliest !== label) {
    lines.push([make("span", {}, `${percent(patch.probability)} ${likeliest.name}?`)]);
  }
  if (!lines.length) lines.push([make("span", {}, "Unlabelled")]);
  return lines.map((parts) => make("small", {}, ...parts));
}

export class Grid {
  #patches = [];
  #selected = new Set(); // rows, in the order of their selection
  #anchor = null; // the row that a Shift-click runs from
  #listing = null;
  #version = 0;

  keys = {
    a: () => this.#select(this.#selected.size ? [] : this.#rows()),
    e: () => this.#change({ kind: "clear" }),
    f: () => this.#withLast(({ row }) => choose({ example: row, tab: "similar" })),
    l: () => this.#withLast((patch) => emit("locate", patch)),
  };

  constructor(tab) {
    const button = (text, key) =>
      make("button", { onclick: this.keys[key] }, `${text} `, make("kbd", {}, key.toUpperCase()));
    this.tab = tab;
    this.cards = make("div", { className: "grid" });
    this.status = make("span", { className: "status" });
    this.whenSelected = [button("Erase label", "e"), button("More like this", "f")];
    if (setup.slides.length) this.whenSelected.push(button("Show on slide", "l"));
    this.bar = make("div", { className: "selection", hidden: true });
    this.bar.append(this.status, button("All or none", "a"), ...this.whenSelected);
    $(`#${tab}`).append(this.cards, this.bar);
    on("outbox", () => this.#showLabels());
  }

  useClass(target) {
    this.#change({ kind: "label", target });
  }

  /** Show patches as of this `version` of the labels. Another `listing`, a page or a search, starts afresh. */
  show(patches, listing, version) {
    const isNew = listing !== this.#listing;
    const scrollTop = isNew ? 0 : this.cards.scrollTop;
    [this.#patches, this.#listing, this.#version] = [patches, listing, version];
    keepChildren(this.cards, this.#rows(), (row) => this.#makeCard(patches.find((patch) => patch.row === row)));
    this.#showLabels();
    this.#select(isNew ? [] : [...this.#selected].filter((row) => this.#rows().includes(row)));
    this.bar.hidden = !patches.length;
    this.cards.scrollTop = scrollTop;
  }

  #rows() {
    return this.#patches.map(({ row }) => row);
  }

  #makeCard(patch) {
    const image = picture(address(`patches/${patch.row}/picture`), { fetchPriority: "low" }); // so that changes go first
    const card = make("button", { title: patch.name }, image, make("div"));
    card.onclick = (click) => this.#click(patch.row, click.shiftKey);
    card.ondblclick = () => emit("locate", patch);
    return card;
  }

  #showLabels() {
    const changes = changesSince(this.#version).filter(({ kind }) => kind === "label" || kind === "clear");
    this.#patches.forEach((patch, i) => {
      const change = changes.findLast(({ rows }) => rows.includes(patch.row));
      const target = change ? change.target : patch.label;
      const card = this.cards.children[i];
      $("div", card).replaceChildren(...describe(patch, target));
      card.style.setProperty("--label", now.classes[target] ? rgb(now.classes[target].colour) : "transparent");
    });
  }

  #click(row, asRange) {
    const rows = this.#rows();
    const ends = [rows.indexOf(this.#anchor), rows.indexOf(row)];
    const selected = [...this.#selected];
    this.#anchor = row;
    if (asRange && ends[0] >= 0) this.#select([...selected, ...rows.slice(Math.min(...ends), Math.max(...ends) + 1)]);
    else if (this.#selected.has(row)) this.#select(selected.filter((other) => other !== row));
    else this.#select([...selected, row]);
  }

  #select(rows) {
    this.#selected = new Set(rows);
    if (!rows.length) this.#anchor = null;
    this.#rows().forEach((row, i) => (this.cards.children[i].ariaPressed = this.#selected.has(row)));
    for (const button of this.whenSelected) button.disabled = !rows.length;
    this.status.textContent = rows.length
      ? `${this.#selected.size} selected. Press a class's number, or click the class.`
      : "Click patches to select them. Shift-click selects a range.";
  }

  #withLast(action) {
    const last = [...this.#selected].at(-1);
    if (last === undefined) return toast(NONE_SELECTED);
    action(this.#patches.find(({ row }) => row === last));
  }

  /** Apply a change to the selection. Patches whose picture is not there stay selected, and unchanged. */
  #change(change) {
    if (!this.#selected.size) return toast(NONE_SELECTED);
    const visible = this.#rows().filter((row, i) => isLoaded($("img", this.cards.children[i])));
    const rows = visible.filter((row) => this.#selected.has(row));
    const unseen = [...this.#selected].filter((row) => !visible.includes(row));
    this.#select(unseen);
    if (rows.length) perform({ ...change, rows }, { tab: this.tab });
    if (unseen.length) {
      toast(`Left as before: ${counted(unseen.length, "patch", "patches")} whose picture has not loaded.`);
    }
  }
}
