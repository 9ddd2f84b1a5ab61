// The fine map of the tissue in view: squares far smaller than a tile, and each class's outlines.

import { rgb } from "../dom.js";
import { now } from "../session.js";
import { Heat, NONE, rasterise } from "./heat.js";
import { makePath, trace } from "./shapes.js";

const FILL = 0.75; // of the heatmap's opacity, so that the outlines stand out
const OUTLINE_PX = 2;
const BLACK = [0, 0, 0, 255];

export class FineMap {
  /** With `isPartial`, some of its squares are still to come, and the tiles' heatmap stays in their place. */
  constructor({ x, y, step, columns, rows, planes, outlines }, layer, isPartial) {
    Object.assign(this, { step, columns, rows, layer });
    this.box = [x, y, columns * step, rows * step];
    const bytes = Uint8Array.from(atob(planes), (character) => character.charCodeAt(0));
    this.heat = new Heat(bytes, layer);
    this.outlines = outlines.map(({ target, rings }) => ({ target, path: makePath(rings, true) }));
    this.raster = rasterise(columns, rows, (square) => this.heat.colour(square));
    const isKnown = (square) => !isPartial || this.heat.likeliest[square] !== NONE;
    this.covered = rasterise(columns, rows, (square) => (isKnown(square) ? BLACK : undefined));
  }

  /** The square at a level-0 point, or undefined. */
  at([x, y]) {
    const column = Math.floor((x - this.box[0]) / this.step);
    const row = Math.floor((y - this.box[1]) / this.step);
    const isInside = column >= 0 && column < this.columns && row >= 0 && row < this.rows;
    return isInside ? row * this.columns + column : undefined;
  }

  /** Paint it in place of what the pen has painted there. `px` is the length of a screen pixel. */
  paint(pen, px, opacity) {
    Object.assign(pen, { globalCompositeOperation: "destination-out", globalAlpha: 1 });
    pen.drawImage(this.covered, ...this.box);
    pen.globalCompositeOperation = "source-over";
    // A map of speckle comes without outlines.
    if (this.layer === "classes" && this.outlines.length) return this.#paintOutlines(pen, px, opacity);
    Object.assign(pen, { globalAlpha: opacity, imageSmoothingEnabled: true });
    pen.drawImage(this.raster, ...this.box);
  }

  #paintOutlines(pen, px, opacity) {
    for (const { target, path } of this.outlines) {
      const colour = now.classes[target]?.colour;
      if (!colour) continue;
      pen.fillStyle = rgb(colour, FILL * opacity);
      pen.fill(path, "evenodd");
      pen.save();
      pen.clip(path, "evenodd"); // each class draws on its own side of a shared edge
      trace(pen, path, rgb(colour, Math.min(2 * opacity, 1)), 2 * OUTLINE_PX * px);
      pen.restore();
    }
  }
}
