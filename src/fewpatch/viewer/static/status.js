// The one status: whether all is saved, and a banner with the reason when something is wrong.

import { link } from "./connection.js";
import { $, counted } from "./dom.js";
import { on } from "./events.js";
import { dismissRefusals, giveUp, outbox } from "./outbox.js";
import { now } from "./session.js";

const CARRY_ON = "Carry on: this browser keeps your changes, and saves them when it is back.";
const RESTART = "If the viewer has stopped, start it again with the same --port and open the new address.";

function describeSaving(outage) {
  const { waiting, refusals } = outbox;
  if (outage && waiting.length) return ["bad", `${counted(waiting.length, "change")} not saved yet`];
  if (refusals.length) return ["bad", `${counted(refusals.length, "change")} not saved`];
  return waiting.length ? ["", "Saving…"] : ["good", "All saved"];
}

/** The banner's `text`, and its button's `label` and `action` if it has one. */
function describeTrouble(outage) {
  if (outage?.cause === "cut") {
    return { text: `${outage.message} ${CARRY_ON} ${RESTART}` };
  }
  if (outage?.cause === "old address") {
    const kept = outbox.waiting.length ? " Open it in this browser, and the changes that wait here are saved." : "";
    return { text: outage.message + kept };
  }
  if (outbox.outage) {
    return { text: `${outbox.outage.message} Trying again.`, label: "Drop this change", action: giveUp };
  }
  if (outage) return { text: outage.message };
  if (outbox.refusals.length) {
    return { text: `Not saved. ${[...new Set(outbox.refusals)].join(" ")}`, label: "Dismiss", action: dismissRefusals };
  }
  return { text: now.problem };
}

function showStatus() {
  const outage = link.outage ?? outbox.outage;
  const [className, textContent] = describeSaving(outage);
  Object.assign($("#saved"), { className, textContent });
  const { text, label = "", action = null } = describeTrouble(outage);
  $("#alarm").hidden = !text;
  if ($("#alarm span").textContent !== text) $("#alarm span").textContent = text; // or it would be read out again
  Object.assign($("#alarm button"), { hidden: !action, textContent: label, onclick: action });
}

export function startStatus() {
  on("link outbox state", showStatus);
  showStatus();
}
