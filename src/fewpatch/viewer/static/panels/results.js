// Saving the model and exporting the labels.

import { post } from "../api.js";
import { $, counted, make } from "../dom.js";
import { next } from "../events.js";
import { outbox } from "../outbox.js";

const code = (text) => make("code", {}, text);

function explainModel({ path, command, notes }) {
  return ["Model saved", code(path), "To make heatmaps with it:", code(command), ...notes];
}

function explainExport({ labels, shapes, paths: [table, qupath], command, notes }) {
  const exported = shapes ? `${counted(labels, "label")} and ${counted(shapes, "shape")}` : counted(labels, "label");
  const outlines = qupath ? ["A GeoJSON file for each slide, to drag into QuPath:", code(qupath)] : [];
  return [
    `${exported} exported`,
    "A label table:",
    code(table),
    ...outlines,
    "To train on them:",
    code(command),
    ...notes,
  ];
}

function showResult([title, ...parts]) {
  $("#result h1").textContent = title;
  $("#result div").replaceChildren(...parts.map((part) => (part instanceof Node ? part : make("p", {}, part))));
  $("#result").showModal();
}

/** Make `button` post to `path`, once every change is saved, and show what `explain` makes of the reply. */
function offer(button, path, { busy, failed, explain }) {
  const idle = button.textContent;
  button.onclick = async () => {
    Object.assign(button, { disabled: true, textContent: busy });
    while (outbox.waiting.length) await next("outbox");
    showResult(await post(path, {}, { signal: null }).then(explain, (error) => [failed, error.message]));
    Object.assign(button, { disabled: false, textContent: idle });
  };
}

export function startResults() {
  offer($("#save"), "model", { busy: "Saving…", failed: "The model was not saved", explain: explainModel });
  offer($("#export"), "export", { busy: "Exporting…", failed: "The labels were not exported", explain: explainExport });
}
