// Building the page. Text only ever goes in as text nodes, so that no name can become markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const rgb = (colour, alpha = 1) => `rgb(${colour.join(" ")} / ${alpha})`;
export const number = (value) => value.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

/** Whether this click is the second of a double click. */
export const isRepeated = (click) => click.detail > 1;

export function swatch(colour) {
  const element = make("i", { className: "swatch" });
  element.style.background = rgb(colour);
  return element;
}

/** The number key of the class at this place in the list: 1 to 9, then 0. */
export const classKey = (place) => make("kbd", { className: place < 10 ? "" : "none" }, `${(place + 1) % 10}`);

/** Replace a menu's options, given as [value, text]. */
export function fillMenu(menu, options) {
  menu.replaceChildren(...options.map(([value, text]) => make("option", { value }, text)));
}

/**
 * Give `parent` a child for each key, in order, and return them. `create(key)` makes those that are new.
 * The others stay in the page, and so keep their picture, the focus and the scroll.
 */
export function keepChildren(parent, keys, create) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = keys.map((key) => old.get(`${key}`) ?? create(key));
  for (const child of old.values()) if (!children.includes(child)) child.remove();
  children.forEach((child, i) => {
    child.dataset.key = keys[i];
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i]);
  });
  return children;
}
