// The Similar tab: the look-alikes of one patch.

import { address, get } from "../api.js";
import { bind, choices } from "../choices.js";
import { picture, refresher } from "../connection.js";
import { $ } from "../dom.js";
import { on } from "../events.js";
import { now } from "../session.js";
import { Grid, PAGE } from "./grid.js";

const grid = new Grid("similar");

const listing = () => `${choices.example} ${choices.onlyUnlabelled}`;

const search = refresher(async () => {
  if (choices.tab !== "similar" || choices.example === null) return;
  const [asked, version] = [listing(), now.version];
  const found = await get(`patches/${choices.example}/similar`, { count: PAGE, unlabelled: choices.onlyUnlabelled });
  if (asked !== listing()) return;
  const partly = now.running ? " · among the patches embedded so far" : "";
  $("#query-name").textContent = found.query.name + partly;
  grid.show(found.patches, asked, version);
});

function showExample() {
  if (choices.example === null) return;
  grid.show([], null, now.version);
  $("#no-query").hidden = true;
  $("#similar .bar").hidden = false;
  $("#query").replaceChildren(picture(address(`patches/${choices.example}/picture`), { alt: "The example" }));
  $("#query-name").textContent = "Searching…";
}

export function startSimilar() {
  bind($("#only-unlabelled"), "onlyUnlabelled");
  on("example", showExample);
  on("tab labels onlyUnlabelled", search);
  on("learnt", () => grid.cards.children.length || search());
  showExample();
  return grid;
}
