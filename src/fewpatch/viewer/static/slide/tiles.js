// One slide's tiles, and how to paint what is known of them. Lengths are level-0 pixels.

import { rgb } from "../dom.js";
import { now } from "../session.js";
import { Heat, NONE, rasterise } from "./heat.js";
import { trace } from "./shapes.js";

const FRAMES_FROM_PX = 12; // a labelled tile that is smaller on screen is filled instead

/** Most tiles lie on the slide's grid. The `loose` ones are centred on a small annotation or an earlier label. */
export class Tiles {
  constructor(slide, corners) {
    Object.assign(this, { extent: slide.extent, first: slide.first, count: slide.tiles, corners, loose: [] });
    this.columns = Math.ceil(slide.width / slide.extent);
    this.rows = Math.ceil(slide.height / slide.extent);
    this.tileAtGridIndex = new Int32Array(this.columns * this.rows).fill(-1);
    for (let tile = 0; tile < this.count; tile++) {
      const [column, row] = this.box(tile).map((value) => value / this.extent);
      if (column % 1 || row % 1) this.loose.push(tile);
      else this.tileAtGridIndex[row * this.columns + column] = tile;
    }
    this.update(new Uint8Array(4 * this.count).fill(NONE), "classes", 0);
  }

  box(tile) {
    return [this.corners[2 * tile], this.corners[2 * tile + 1], this.extent, this.extent];
  }

  /** The tile at a point, or undefined. A loose one comes first, since it lies on top. */
  at([x, y]) {
    const holds = (tile) => {
      const [left, top] = this.box(tile);
      return x >= left && x < left + this.extent && y >= top && y < top + this.extent;
    };
    const onGrid = this.tileAtGridIndex[Math.floor(y / this.extent) * this.columns + Math.floor(x / this.extent)];
    return [...this.loose, onGrid].find(holds);
  }

  /** Take the server's four planes, of which the first holds the labels as of `version`. */
  update(planes, layer, version) {
    this.version = version;
    this.labels = planes.subarray(0, this.count);
    const labelled = [...this.labels.keys()].filter((tile) => this.labels[tile] !== NONE);
    this.labelled = Map.groupBy(labelled, (tile) => this.labels[tile]);
    this.heat = new Heat(planes.subarray(this.count), layer);
    this.heatRaster = rasterise(this.columns, this.rows, (index) => this.heat.colour(this.tileAtGridIndex[index]));
  }

  paintHeat(pen) {
    pen.drawImage(this.heatRaster, 0, 0, this.columns * this.extent, this.rows * this.extent);
    for (const tile of this.loose) {
      const colour = this.heat.colour(tile);
      if (!colour || this.labels[tile] !== NONE) continue;
      pen.fillStyle = rgb(colour.slice(0, 3));
      pen.fillRect(...this.box(tile));
    }
  }

  /** Paint the labels that the server has sent. `px` is the length of a screen pixel. */
  paintLabels(pen, px) {
    for (const [target, tiles] of this.labelled) this.frame(pen, px, tiles, target);
  }

  frame(pen, px, tiles, target) {
    if (!now.classes[target]) return;
    const width = Math.min(this.extent / 8, 4 * px);
    const isSmall = this.extent < FRAMES_FROM_PX * px;
    const inset = isSmall ? 0 : width / 2 + px;
    const path = new Path2D();
    for (const tile of tiles) {
      const [x, y] = this.box(tile);
      path.rect(x + inset, y + inset, this.extent - 2 * inset, this.extent - 2 * inset);
    }
    pen.fillStyle = rgb(now.classes[target].colour);
    if (isSmall) return pen.fill(path);
    trace(pen, path, "white", width + 2 * px);
    trace(pen, path, pen.fillStyle, width);
  }
}
