// The Slide tab: the list of slides, which one is on show, and going to a place on one.

import { address } from "../api.js";
import { choices, choose } from "../choices.js";
import { picture } from "../connection.js";
import { $, all, counted, make, number } from "../dom.js";
import { on } from "../events.js";
import { now, setup } from "../session.js";
import { toast } from "../toast.js";
import { startAreas } from "./areas.js";
import { contains, pad } from "./boxes.js";
import { fit, openSlide, startDeepZoom, viewBox } from "./deep-zoom.js";
import { startLayers } from "./layers.js";
import { startLegend } from "./legend.js";
import { mark, startOverlay } from "./overlay.js";
import { startReadouts } from "./readouts.js";
import { startTools, toolKeys } from "./tools.js";

const MARGIN = 2; // tiles around a place that is gone to

function makeCard({ name }, slide) {
  const onclick = () => {
    if (slide !== choices.slide) choose({ slide });
    choose({ tab: "slide" });
  };
  const thumbnail = picture(address(`slides/${slide}/thumbnail`), { loading: "lazy" });
  return make("button", { title: name, onclick }, thumbnail, make("b", {}, name), make("small"), make("progress"));
}

function showCards() {
  all("#slides button").forEach((card, slide) => {
    const { embedded, labels } = now.slides[slide];
    const { tiles } = setup.slides[slide];
    card.ariaPressed = slide === choices.slide;
    $("small", card).textContent = `${number(labels)} of ${counted(tiles, "tile")} labelled`;
    Object.assign($("progress", card), { value: embedded / tiles, hidden: embedded === tiles || !now.running });
  });
}

/** Mark a box on a slide. The view moves to it if it is out of sight, or with `closely`. */
function goTo(slide, box, closely) {
  if (slide !== choices.slide) choose({ slide });
  if (closely || !contains(viewBox(), box)) fit(pad(box, MARGIN * setup.slides[slide].extent));
  mark(box);
}

export function startSlide() {
  $("#slides").append(...setup.slides.map(makeCard));
  startDeepZoom();
  startLayers();
  startOverlay();
  startTools();
  startReadouts();
  startLegend();
  startAreas();
  on("state slide", showCards);
  on("slide", openSlide);
  on("slide", () => $("#slides").children[choices.slide].scrollIntoView({ block: "nearest" }));
  on("reveal", ({ slide, box }) => box && goTo(slide, box, false));
  on("locate", ({ slide, x, y }) => {
    if (slide === null) return toast("This patch is an image file, and lies on no slide here.");
    const { extent } = setup.slides[slide];
    choose({ tab: "slide" });
    goTo(slide, [x, y, extent, extent], true);
  });
  choose({ slide: choices.slide });
  return {
    keys: { ...toolKeys, h: () => choose({ showHeatmap: !choices.showHeatmap }) },
    useClass: (active) => choose({ active }),
  };
}
