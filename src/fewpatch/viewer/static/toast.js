// A message that goes by itself.

import { $, make } from "./dom.js";

const SHOWN_MS = 5000;

let timer;

export function toast(text, pictures = []) {
  $("#toast").replaceChildren(...pictures, make("span", {}, text));
  $("#toast").hidden = false;
  clearTimeout(timer);
  timer = setTimeout(hideToast, SHOWN_MS);
}

export function hideToast() {
  $("#toast").hidden = true;
}
