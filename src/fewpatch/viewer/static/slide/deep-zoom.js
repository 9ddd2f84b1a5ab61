// The slide's picture, by OpenSeadragon. A box is [x, y, width, height] in level-0 pixels.

import { address } from "../api.js";
import { choices, choose } from "../choices.js";
import { beforeRetry } from "../connection.js";
import { $ } from "../dom.js";
import { emit } from "../events.js";
import { setup } from "../session.js";

const REST_MS = 120;

let viewer;
let isOpen = false;
let restTimer;

export const slide = () => setup.slides[choices.slide];

const wantedBox = () => choices.views[choices.slide] ?? slide().bounds;
const rememberBox = (box) => choose({ views: { ...choices.views, [choices.slide]: box } });

/** The box on the screen, or the one that will be once the slide is open. */
export function viewBox() {
  if (!isOpen) return wantedBox();
  const { x, y, width, height } = viewer.viewport.getBounds(true).times(slide().width);
  return [x, y, width, height];
}

/** How the slide lies in its element: level-0 x is at `left + scale * x`, and y likewise. Null while it opens. */
export function view() {
  if (!isOpen) return null;
  const [x, y, width] = viewBox();
  const scale = viewer.viewport.getContainerSize().x / width;
  return { left: -x * scale, top: -y * scale, scale };
}

/** The level-0 [x, y] under a pointer event, or null while the slide opens. */
export function pointAt({ clientX, clientY }) {
  if (!isOpen) return null;
  const { left, top, scale } = view();
  const frame = $("#deep-zoom").getBoundingClientRect();
  return [(clientX - frame.left - left) / scale, (clientY - frame.top - top) / scale];
}

export function fit(box) {
  rememberBox(box);
  if (!isOpen) return;
  viewer.viewport.fitBounds(new OpenSeadragon.Rect(...box).times(1 / slide().width), true);
  moved();
}

export function openSlide() {
  const [index, { width, height }] = [choices.slide, slide()];
  const maxLevel = Math.ceil(Math.log2(Math.max(width, height)));
  const minLevel = Math.min(Math.log2(setup.tilePx), maxLevel);
  const getTileUrl = (level, x, y) => address(`slides/${index}/tiles/${maxLevel - level}/${x}/${y}`);
  isOpen = false;
  viewer.open({ width, height, tileSize: setup.tilePx, minLevel, maxLevel, getTileUrl });
  emit("view");
}

/** Keep a drag from moving the slide whenever `isHeld()`. */
export function holdStill(isHeld) {
  viewer.addHandler("canvas-drag", (event) => (event.preventDefaultAction = isHeld()));
}

function moved() {
  emit("view");
  clearTimeout(restTimer);
  restTimer = setTimeout(() => {
    if (!isOpen) return;
    rememberBox(viewBox());
    emit("rested");
  }, REST_MS);
}

const failures = new WeakMap();

/** OpenSeadragon takes a picture that failed once not to exist. */
async function fetchAgain({ tile, tiledImage }) {
  failures.set(tile, (failures.get(tile) ?? 0) + 1);
  await beforeRetry(failures.get(tile));
  if (tiledImage !== viewer.world.getItemAt(0)) return;
  tile.exists = true;
  tiledImage.update(true);
}

export function startDeepZoom() {
  viewer = OpenSeadragon({
    element: $("#deep-zoom"),
    drawer: "canvas",
    showNavigationControl: false,
    gestureSettingsMouse: { clickToZoom: false },
    gestureSettingsPen: { clickToZoom: false },
    gestureSettingsTouch: { flickEnabled: false, dblClickToZoom: false, dblClickDragToZoom: false },
    animationTime: 0.4,
    zoomPerScroll: 1.4,
    maxZoomPixelRatio: 4,
    minZoomImageRatio: 0.5,
    imageLoaderLimit: 3, // a browser keeps six connections, and a label must not queue behind pictures
  });
  viewer.addHandler("open", () => {
    isOpen = true;
    fit(wantedBox());
  });
  viewer.addHandler("viewport-change", moved);
  viewer.addHandler("after-resize", moved);
  viewer.addHandler("tile-load-failed", fetchAgain);
  viewer.addHandler("canvas-key", (event) => {
    event.preventDefaultAction = !/^(Arrow.*|[-+=])$/.test(event.originalEvent.key); // its letters flip and turn
  });
  $("#zoom-in").onclick = () => viewer.viewport.zoomBy(2).applyConstraints();
  $("#zoom-out").onclick = () => viewer.viewport.zoomBy(0.5).applyConstraints();
  $("#zoom-fit").onclick = () => fit(slide().bounds);
}
