// The right-hand column (classes, accuracy, notes, progress), and saving and exporting.

import { coalesced, get, post } from "./api.js";
import { $, classKey, counted, make, number, percent, swatch } from "./dom.js";
import { accept, emit, now, on, setup } from "./session.js";

const ACCURACY_AFTER_MS = 700; // of quiet, so that cross-validation does not compete with the overlay

let chooseClass;
let accuracyTimer;

async function nameClass(name, target) {
  const reply = await post("classes", { name, target });
  accept(reply.state);
  return reply.target;
}

function rename(row, target) {
  const input = make("input", { value: now.classes[target].name, maxLength: 100, ariaLabel: "New name" });
  input.onblur = () => input.replaceWith(row);
  input.onkeydown = async ({ key }) => {
    if (key === "Enter") await nameClass(input.value, target);
    if (key === "Enter" || key === "Escape") input.blur();
  };
  row.replaceWith(input);
  input.select();
}

function showClasses() {
  document.activeElement.closest("#classes input")?.blur();
  $("#classes").replaceChildren(...now.classes.map(({ name, colour }, target) => {
    const parts = [classKey(target), swatch(colour), make("span", {}, name), make("small")];
    const row = make("div", { className: "class" },
      make("button", { className: "choose", title: name, onclick: () => chooseClass(target) }, ...parts),
      make("button", { className: "rename", title: "Rename", ariaLabel: `Rename ${name}`, onclick: () => rename(row, target) }, "✎"));
    row.dataset.target = target;
    return row;
  }));
  showCounts();
}

function showCounts() {
  for (const row of $("#classes").querySelectorAll(".class")) {
    $("small", row).textContent = number(now.classes[row.dataset.target].count);
    $(".choose", row).ariaPressed = now.tab === "slide" && Number(row.dataset.target) === now.active;
  }
  $("#label-count").textContent = counted(now.classes.reduce((sum, each) => sum + each.count, 0), "label");
  $("#heatmap").hidden = now.tab !== "slide";
}

function showProgress() {
  const { running, prepared, embedded } = now;
  const all = counted(setup.patches, "patch", "patches");
  const embedding = prepared < 1 ? `Getting to know the tissue: ${percent(prepared)}` : `Embedded ${number(embedded)} of ${all}`;
  const finished = embedded === setup.patches ? `All ${all} are embedded` : `Embedded ${number(embedded)} of ${all}`;
  $("#progress-text").textContent = running ? embedding : finished;
  Object.assign($("#progress"), { hidden: !running, value: prepared < 1 ? prepared : embedded / setup.patches });
}

const showAccuracy = coalesced(async () => {
  const { estimate, slides } = await get("accuracy");
  const muted = (text) => make("p", { className: "muted" }, text);
  emit("calibrated");
  if (!estimate) return $("#accuracy").replaceChildren(muted("An estimate needs two classes, and two labels of each."));
  const rows = slides.map(({ slide, right, labels }) => make("div", { className: "by-slide", title: slide },
    make("span", {}, slide), make("progress", { value: right / labels }), make("small", {}, `${right} / ${labels}`)));
  $("#accuracy").replaceChildren(
    make("p", { className: "figure" }, make("b", {}, percent(estimate.accuracy)), ` balanced ${percent(estimate.balanced_accuracy)}`),
    muted(`On ${counted(estimate.patches, "label")}, ${estimate.method}. ${estimate.caveat}`),
    muted("Suggested patches are harder than average, and look-alikes easier. For a figure to report, evaluate on new slides."),
    ...(rows.length > 1 ? [make("h2", {}, "By slide", make("span", {}, "right / labels")), ...rows] : []),
  );
});

function assessSoon() {
  clearTimeout(accuracyTimer);
  accuracyTimer = setTimeout(showAccuracy, ACCURACY_AFTER_MS);
}

/** A button that posts to `path` and shows the title and paragraphs that `explain` makes of the reply. */
function offer(button, path, explain) {
  button.onclick = async () => {
    button.disabled = true;
    const [title, ...body] = await post(path).finally(() => (button.disabled = false)).then(explain);
    $("#result h1").textContent = title;
    $("#result div").replaceChildren(...body.map((part) => (part instanceof Node ? part : make("p", {}, part))));
    $("#result").showModal();
  };
}

/** `onClass(target)` is what a click on a class does. */
export function startPanels(onClass) {
  chooseClass = onClass;
  const code = (text) => make("code", {}, text);
  offer($("#save"), "model", ({ path }) => [
    "Model saved", code(path), "To make heatmaps of any slides with it:", code(`fewpatch predict "${path}" SLIDES -o heatmaps`),
  ]);
  offer($("#export"), "export", ({ labels, paths: [table, qupath] }) => [
    `${counted(labels, "label")} exported`, "A label table for “fewpatch train” or a spreadsheet:", code(table),
    ...(qupath ? ["A GeoJSON file for each slide, to drag into QuPath:", code(qupath)] : []),
  ]);
  $("#result button").onclick = () => $("#result").close();
  $("#new-class").onsubmit = async (event) => {
    event.preventDefault();
    const input = $("#new-class input");
    now.active = await nameClass(input.value);
    input.value = "";
    input.blur(); // so that the next number key labels
    emit("active");
  };
  $("#notes").hidden = !setup.notes.length;
  $("#notes summary").textContent = `${counted(setup.notes.length, "note")} on this data`;
  $("#notes ul").append(...setup.notes.map((note) => make("li", {}, note)));
  on("classes", showClasses);
  on("labels active tab", showCounts);
  on("state", showProgress);
  on("labels learnt", assessSoon);
  showClasses();
  showProgress();
  showAccuracy();
}
