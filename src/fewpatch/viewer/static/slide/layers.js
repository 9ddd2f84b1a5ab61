// Fetching what lies over the slide on show, whenever that may have changed.

import { bytes, get } from "../api.js";
import { choices } from "../choices.js";
import { refresher } from "../connection.js";
import { emit, on } from "../events.js";
import { now, setup } from "../session.js";
import { slide, viewBox } from "./deep-zoom.js";
import { FineMap } from "./fine.js";
import { Shape } from "./shapes.js";
import { Tiles } from "./tiles.js";

const PENDING_MS = 300;

const makeLayers = () => ({ tiles: null, fine: null, isPending: false, shapes: [], shapesVersion: 0 });

/** A new object for each slide opened, so that a late reply lands on the slide that it was asked of. */
export let layers = makeLayers();

let pendingTimer;

function heatQuery() {
  const shown = /^\d+$/.test(choices.layer) ? choices.layer : null;
  return { shown, from_model: choices.fromModel };
}

/** The whole tiles that the view touches, as a box for /fine; or null if there are none. */
function fineBox() {
  const [left, top, across, down] = viewBox();
  const { extent } = slide();
  const [x, y] = [left, top].map((start) => Math.max(Math.floor(start / extent), 0) * extent);
  const width = Math.ceil(Math.min(left + across, slide().width) / extent) * extent - x;
  const height = Math.ceil(Math.min(top + down, slide().height) / extent) * extent - y;
  return width > 0 && height > 0 ? { x, y, width, height } : null;
}

/** A refresher of `work(layers, path)`, where `path` begins the slide's addresses. */
function layerRefresher(work) {
  return refresher(async () => {
    if (choices.tab !== "slide") return;
    await work(layers, `slides/${choices.slide}`);
    emit("layers");
  });
}

const refreshTiles = layerRefresher(async (mine, path) => {
  mine.tiles ??= new Tiles(slide(), new Int32Array(await bytes(`${path}/corners`)));
  const [layer, version] = [choices.layer, now.version];
  mine.tiles.update(new Uint8Array(await bytes(`${path}/overlay`, heatQuery())), layer, version);
});

const refreshFine = layerRefresher(async (mine, path) => {
  const [box, layer] = [setup.hasFineMap && fineBox(), choices.layer];
  const { map, pending } = box ? await get(`${path}/fine`, { ...box, ...heatQuery() }) : {};
  mine.isPending = pending > 0;
  mine.fine = map ? new FineMap(map, layer, mine.isPending) : null;
  clearTimeout(pendingTimer);
  if (pending) pendingTimer = setTimeout(refreshFine, PENDING_MS);
});

const refreshShapes = layerRefresher(async (mine, path) => {
  const { version } = now;
  const { shapes } = await get(`${path}/shapes`);
  mine.shapes = shapes.map((shape) => new Shape(shape));
  mine.shapesVersion = version;
});

/** The fine map comes first, since it is what the user is looking at. */
async function refreshHeat() {
  await refreshFine();
  refreshTiles();
  emit("heat");
}

export function startLayers() {
  on("slide", () => {
    layers = makeLayers();
    emit("layers");
  });
  on("slide tab map learnt layer fromModel", refreshHeat);
  on("slide tab labels", refreshShapes);
  on("rested", refreshFine);
}
