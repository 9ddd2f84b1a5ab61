// Changes on their way to the label store: sent one at a time, in order, until each is saved or refused.
//
// The server applies an id only once, so a change may safely be sent again after a lost reply, or by two tabs. Each
// also waits in localStorage, from where any page of this project sends what a reloaded or closed one left.

import { Outage, post } from "./api.js";
import { choices } from "./choices.js";
import { beforeRetry, link } from "./connection.js";
import { emit, on } from "./events.js";
import { accept, setup } from "./session.js";

const PREFIX = `fewpatch ${setup.identity} `;
const RECENT = 100;

/** `outage` is why the first of `waiting` is held up, and `refusals` say why others never will be saved. */
export const outbox = { waiting: [], outage: null, refusals: [] };

let recent = []; // saved changes, each with the version of the labels that first had it
let lastTime = 0;
let sending = false;

/** Queue a change, and return its id. */
export function send(fields) {
  lastTime = Math.max(lastTime + 1, Date.now());
  const change = { id: `${lastTime}-${crypto.randomUUID()}`, tab: choices.browserTab, ...fields }; // ids sort by time
  try {
    localStorage.setItem(PREFIX + change.id, JSON.stringify(change));
  } catch {
    // The storage is full. The change still waits here, and leaving the page asks first.
  }
  outbox.waiting.push(change);
  drain();
  return change.id;
}

/** The changes in force, oldest first, that something fetched at this `version` of the labels does not show yet. */
export function changesSince(version) {
  const saved = recent.filter((each) => each.version > version).map((each) => each.change);
  const changes = [...saved, ...outbox.waiting];
  return changes.filter(({ id }) => changes.findLast((later) => later.of === id)?.kind !== "undo");
}

/** Stop trying the change that holds up the others. */
export function giveUp() {
  refuse(outbox.waiting[0], outbox.outage);
}

export function dismissRefusals() {
  outbox.refusals = [];
  emit("outbox");
}

function remove(change) {
  localStorage.removeItem(PREFIX + change.id);
  outbox.waiting = outbox.waiting.filter(({ id }) => id !== change.id);
  outbox.outage = null;
}

function refuse(change, error) {
  remove(change);
  outbox.refusals.push(error.message);
  emit("refused", change);
  emit("outbox");
}

async function save(change) {
  const { change: outcome, state } = await post("changes", change);
  remove(change);
  recent = [...recent, { change, version: state.version }].slice(-RECENT);
  accept(state);
  emit("saved", { ...change, outcome });
}

async function drain() {
  emit("outbox");
  if (sending) return;
  sending = true;
  let failures = 0;
  while (outbox.waiting.length) {
    const [change] = outbox.waiting;
    try {
      await save(change);
      failures = 0;
    } catch (error) {
      if (error instanceof Outage) outbox.outage = error;
      else refuse(change, error);
      failures += 1;
    }
    emit("outbox");
    if (outbox.outage) await beforeRetry(failures);
  }
  outbox.outage = null;
  sending = false;
}

function adoptStored() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const stored = keys.map((key) => JSON.parse(localStorage.getItem(key))).filter(Boolean);
  const byId = new Map([...stored, ...outbox.waiting].map((change) => [change.id, change]));
  outbox.waiting = [...byId.keys()].sort().map((id) => byId.get(id));
  drain();
}

export function startOutbox() {
  let wasCut = false;
  on("link", () => {
    if (wasCut && !link.outage) adoptStored();
    wasCut = Boolean(link.outage);
  });
  // A page at an old address can send nothing, but sees that the page at the new one has.
  addEventListener("storage", ({ key, newValue }) => {
    const change = outbox.waiting.find(({ id }) => PREFIX + id === key);
    if (!change || newValue !== null || link.outage?.cause !== "old address") return;
    remove(change);
    emit("outbox");
  });
  addEventListener("beforeunload", (event) => outbox.waiting.length && event.preventDefault());
  adoptStored();
}
