// Each class's predicted area on the slide on show.

import { get } from "../api.js";
import { choices } from "../choices.js";
import { refresher } from "../connection.js";
import { $, make, percent, swatch } from "../dom.js";
import { on } from "../events.js";
import { classes } from "../session.js";

const BASES = { outlines: "by the fine map", sample: "from a sample", tiles: "by whole tiles" };

let isComplete = true;

const squareMillimetres = (area) => `${area.toLocaleString("en", { maximumSignificantDigits: 3 })} mm²`;

function showAreas({ mm2, by, complete }) {
  $("#areas").hidden = !mm2;
  if (!mm2) return;
  const total = mm2.reduce((sum, area) => sum + area, 0);
  const rows = classes().map(({ name, colour, target }) => {
    const area = mm2[target] ?? 0;
    const figures = [squareMillimetres(area), percent(total && area / total)].map((text) => make("small", {}, text));
    return make("div", { className: "area" }, swatch(colour), make("span", {}, name), ...figures);
  });
  $("#areas div").replaceChildren(...rows);
  $("#areas h2 span").textContent = complete ? BASES[by] : "so far";
}

const refreshAreas = refresher(async () => {
  if (choices.tab !== "slide") return;
  const asked = choices.slide;
  const areas = await get(`slides/${asked}/areas`, { from_model: choices.fromModel });
  isComplete = areas.complete;
  if (asked === choices.slide) showAreas(areas);
});

export function startAreas() {
  on("slide", () => showAreas({ mm2: null }));
  on("heat classes", refreshAreas);
  on("state", () => isComplete || refreshAreas());
}
