// The keyboard: undo and redo everywhere, and the other keys to the tab on show.

import { choices } from "./choices.js";
import { $ } from "./dom.js";
import { redo, undo } from "./history.js";
import { classes } from "./session.js";
import { toast } from "./toast.js";

/** The digit pressed, or null. The top row goes by place, since some layouts need Shift there for digits. */
function readDigit({ code, key }) {
  if (/^Digit\d$/.test(code)) return Number(code.at(-1));
  return /^\d$/.test(key) ? Number(key) : null; // without Num Lock, the keypad's digits are arrows
}

function findAction(event, tab) {
  const key = event.key.toLowerCase();
  if (key === "z") return event.shiftKey ? redo : undo;
  if (key === "y") return redo;
  const withAltGr = event.getModifierState("AltGraph"); // which many layouts need for [ and ]
  if ((event.ctrlKey || event.metaKey || event.altKey) && !withAltGr) return undefined;
  if (key in tab.keys) return tab.keys[key];
  const digit = readDigit(event);
  if (digit === null) return undefined;
  const chosen = classes()[(digit + 9) % 10];
  return () => (chosen ? tab.useClass(chosen.target) : toast(`No class has the key ${digit}.`));
}

/** Each of `tabs` has `keys`, its actions by key, and `useClass(target)`, what a class's number does there. */
export function startKeys(tabs) {
  const onKey = (event) => {
    if (event.target.matches("input:not([type])") || $("dialog[open]")) return;
    if (event.repeat && event.key === "Enter") event.preventDefault(); // or a held key would click again and again
    const action = findAction(event, tabs[choices.tab]);
    if (!action) return;
    event.preventDefault(); // or a menu that has the focus would jump to an entry
    if (!event.repeat) action();
  };
  addEventListener("keydown", onKey, true);
}
