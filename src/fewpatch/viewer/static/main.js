// Starts each part of the page, and shows the chosen tab.

import { Refusal } from "./api.js";
import { choices, choose } from "./choices.js";
import { $, all } from "./dom.js";
import { on } from "./events.js";
import { startHistory } from "./history.js";
import { startKeys } from "./keys.js";
import { startOutbox } from "./outbox.js";
import { startAccuracy } from "./panels/accuracy.js";
import { startClasses } from "./panels/classes.js";
import { startProgress } from "./panels/progress.js";
import { startResults } from "./panels/results.js";
import { startBrowsing } from "./patches/browse.js";
import { startSimilar } from "./patches/similar.js";
import { startSuggested } from "./patches/suggested.js";
import { poll, setup } from "./session.js";
import { startSlide } from "./slide/slide.js";
import { startStatus } from "./status.js";
import { toast } from "./toast.js";

function showTab() {
  document.body.dataset.tab = choices.tab;
  for (const button of all("#tabs button")) {
    button.ariaPressed = button.value === choices.tab;
    $(`#${button.value}`).hidden = button.value !== choices.tab;
  }
}

addEventListener("error", (event) => {
  if (event.error instanceof Refusal) event.preventDefault();
  if (event.error) toast(event.error.message);
});

const hasSlides = setup.slides.length > 0;
document.title = `${setup.name} · fewpatch`;
$("#data-name").textContent = setup.name;
for (const element of all(".needs-slides")) element.hidden = !hasSlides;
for (const button of all("#tabs button")) button.onclick = () => choose({ tab: button.value });
on("tab", showTab);

const tabs = { suggested: startSuggested(), patches: startBrowsing(), similar: startSimilar() };
if (hasSlides) tabs.slide = startSlide();
startKeys(tabs);
startClasses((target) => tabs[choices.tab].useClass(target));
startAccuracy();
startProgress();
startResults();
startHistory();
startOutbox();
startStatus();
choose({ tab: choices.tab });
poll();
