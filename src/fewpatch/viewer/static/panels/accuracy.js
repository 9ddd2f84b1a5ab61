// The cross-validated accuracy of the labels so far.

import { get } from "../api.js";
import { refresher } from "../connection.js";
import { $, make, percent } from "../dom.js";
import { on } from "../events.js";

const AFTER_MS = 700; // of quiet, so that cross-validation does not compete with the overlay
const TOO_FEW = "An estimate needs two classes, each with two labels that are embedded.";
const CAUTION =
  "It scores whole patches, not the fine map. Corrections and suggestions are harder than average, and look-alikes " +
  "easier. For a figure to report, evaluate on new slides.";

const muted = (text) => make("p", { className: "muted" }, text);

/** Where the folds share slides, the accuracy is only an upper bound, and so the figure is a range. */
function makeFigure({ accuracy, balanced_accuracy, interval, is_upper_bound }) {
  const parts = is_upper_bound
    ? [make("b", {}, interval.map(percent).join(" to "))]
    : [make("b", {}, percent(accuracy)), ` balanced ${percent(balanced_accuracy)}`];
  return make("p", { className: "figure" }, ...parts);
}

function makeSlideRow({ slide, right, labels }) {
  const parts = [
    make("span", {}, slide),
    make("progress", { value: right / labels }),
    make("small", {}, `${right} / ${labels}`),
  ];
  return make("div", { className: "by-slide", title: slide }, ...parts);
}

const showAccuracy = refresher(async () => {
  const { estimate, slides } = await get("accuracy");
  if (!estimate) return $("#accuracy").replaceChildren(muted(TOO_FEW));
  $("#accuracy").replaceChildren(makeFigure(estimate), muted(estimate.text), muted(CAUTION));
  if (slides.length < 2) return;
  $("#accuracy").append(make("h2", {}, "By slide", make("span", {}, "right / labels")), ...slides.map(makeSlideRow));
});

export function startAccuracy() {
  let timer;
  on("labels learnt map", () => {
    clearTimeout(timer);
    timer = setTimeout(showAccuracy, AFTER_MS);
  });
  showAccuracy();
}
