// The cross-validated accuracy of the labels so far.

import { get } from "../api.js";
import { refresher } from "../connection.js";
import { $, make, percent } from "../dom.js";
import { on } from "../events.js";

const AFTER_MS = 700; // of quiet, so that cross-validation does not compete with the overlay
const CAUTION =
  "Suggested patches are harder than average, and look-alikes easier. For a figure to report, evaluate on new slides.";

const muted = (text) => make("p", { className: "muted" }, text);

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
  if (!estimate) return $("#accuracy").replaceChildren(muted("An estimate needs two classes, and two labels of each."));
  const figure = [make("b", {}, percent(estimate.accuracy)), ` balanced ${percent(estimate.balanced_accuracy)}`];
  $("#accuracy").replaceChildren(make("p", { className: "figure" }, ...figure), muted(estimate.text), muted(CAUTION));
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
