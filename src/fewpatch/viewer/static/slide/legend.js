// The Heatmap panel: its controls, and the words that say what is on show.

import { bind, choices, choose } from "../choices.js";
import { $, all, fillMenu, rgb } from "../dom.js";
import { on } from "../events.js";
import { classes, now, setup } from "../session.js";
import { RAMP } from "./heat.js";
import { layers } from "./layers.js";

function showLayers() {
  const probabilities = classes().map(({ name, target }) => [`${target}`, `Probability of ${name}`]);
  const options = [["classes", "Likeliest class"], ["uncertainty", "Uncertainty"], ...probabilities];
  fillMenu($("#layer"), options);
  if (options.some(([value]) => value === choices.layer)) $("#layer").value = choices.layer;
  else choose({ layer: "classes" });
}

function describeGrain() {
  if (layers.isPending) return "Working out the fine map of this view…";
  if (layers.fine) return "Fine map of this view.";
  const tiles = choices.layer === "classes" ? "Whole tiles, fainter where unsure." : "Whole tiles.";
  return setup.hasFineMap ? `${tiles} Zoom in on tissue for the fine map.` : tiles;
}

function showLegend() {
  const exists = choices.fromModel || now.map.stage !== "none";
  const ends = choices.layer === "uncertainty" ? ["Sure", "Toss-up"] : ["0%", "100%"];
  $("#ramp").hidden = !exists || choices.layer === "classes";
  all("#ramp span").forEach((end, i) => (end.textContent = ends[i]));
  $("#source").textContent = choices.fromModel ? "The given model as it is, without your corrections." : now.map.text;
  $("#grain").textContent = exists ? describeGrain() : "";
}

export function startLegend() {
  if (!setup.hasModel) choose({ fromModel: false }); // the viewer may have been started again without it
  $("#model-choice").hidden = !setup.hasModel;
  $("#ramp i").style.background = `linear-gradient(to right, ${RAMP.map((colour) => rgb(colour))})`;
  bind($("#layer"), "layer");
  bind($("#opacity"), "opacity");
  bind($("#show-heatmap"), "showHeatmap");
  bind($("#from-model"), "fromModel");
  on("classes", showLayers);
  on("state layers layer fromModel", showLegend);
  showLayers();
}
