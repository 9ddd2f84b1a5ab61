// The Patches tab: all patches, or those of one kind, a page at a time.

import { get } from "../api.js";
import { bind, choices, choose } from "../choices.js";
import { refresher } from "../connection.js";
import { $, clamp, fillMenu, number } from "../dom.js";
import { on } from "../events.js";
import { classes, now } from "../session.js";
import { Grid, PAGE } from "./grid.js";

const FILTERS = [
  ["all", "All patches"],
  ["unlabelled", "Unlabelled"],
  ["labelled", "Labelled, newest first"],
  ["doubtful", "Suspected label errors, surest first"],
  ["skipped", "Skipped"],
];

const grid = new Grid("patches");
let lastStart = 0;

const listing = () => `${choices.filter} from ${choices.start}`;

const browse = refresher(async () => {
  if (choices.tab !== "patches") return;
  const [asked, version] = [listing(), now.version];
  const [only, target] = choices.filter.split(" ");
  const { total, start, patches, note } = await get("patches", { only, target, start: choices.start, count: PAGE });
  if (asked !== listing()) return;
  lastStart = Math.max(Math.ceil(total / PAGE) - 1, 0) * PAGE;
  if (start !== choices.start) choose({ start }); // the list has shrunk
  grid.show(patches, listing(), version);
  $("#range").textContent = total
    ? `${number(start + 1)}–${number(start + patches.length)} of ${number(total)}`
    : "None";
  $("#list-note").textContent = note;
  $("#earlier").disabled = !start;
  $("#later").disabled = start >= lastStart;
});

function turn(pages) {
  choose({ start: clamp(choices.start + pages * PAGE, 0, lastStart) });
}

function showFilters() {
  const each = (only, text) => classes().map(({ name, target }) => [`${only} ${target}`, `${text} ${name}`]);
  const filters = [...FILTERS, ...each("labelled", "Labelled"), ...each("predicted", "Predicted")];
  fillMenu($("#filter"), filters);
  if (filters.some(([value]) => value === choices.filter)) $("#filter").value = choices.filter;
  else choose({ filter: "all" });
}

export function startBrowsing() {
  bind($("#filter"), "filter");
  $("#earlier").onclick = () => turn(-1);
  $("#later").onclick = () => turn(1);
  on("filter", () => choose({ start: 0 }));
  on("classes", showFilters);
  // Not on "learnt" or "map": a grid that moved by itself under the pointer would cause wrong labels.
  on("tab labels start", browse);
  on("learnt", () => grid.cards.children.length || browse());
  showFilters();
  return grid;
}
