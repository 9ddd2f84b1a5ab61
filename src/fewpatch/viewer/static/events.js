// How the parts of the page tell each other what happened.
//
// From the server: "state" (any news), "classes", "labels", "map", "learnt" (more is embedded) and "link".
// Of changes: "outbox" (what waits, or why), "saved" and "refused" (with the change), and "undo", "redo" and "reveal"
// (with the change's place).
// On the slide: "view" and "rested" (it moves, and stops), "heat" (a new map has come), "layers", "gesture" and
// "locate" (with a patch).
// Each choice in choices.js is an event too.

const events = new EventTarget();

export const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

/** `names` are separated by spaces. */
export function on(names, listener) {
  for (const name of names.split(" ")) events.addEventListener(name, (event) => listener(event.detail));
}

export const next = (name) => new Promise((resolve) => events.addEventListener(name, resolve, { once: true }));
