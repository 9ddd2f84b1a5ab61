// One slide's tiles, and how to paint what is known of them. Lengths are level-0 pixels.

import { rgb } from "./dom.js";

export const NONE = 255;
const OUTLINES_FROM_PX = 12; // a labelled tile that is smaller on screen is filled instead

// Stops of viridis, which keeps its order for the colour-blind and stands out from H&E.
export const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

const SHADES = Array.from({ length: 256 }, (_, byte) => {
  const position = (byte / 256) * (RAMP.length - 1);
  const stop = Math.floor(position);
  return RAMP[stop].map((value, i) => Math.round(value + (position - stop) * (RAMP[stop + 1][i] - value)));
});

/** Most tiles lie on the slide's grid. The `loose` ones are centred on a small annotation or an earlier label. */
export class Tiles {
  constructor(slide, corners) {
    Object.assign(this, { extent: slide.extent, count: slide.tiles, corners, loose: [] });
    this.columns = Math.ceil(slide.width / slide.extent);
    this.rows = Math.ceil(slide.height / slide.extent);
    this.gridIndexOfTile = new Int32Array(slide.tiles).fill(-1);
    this.tileAtGridIndex = new Int32Array(this.columns * this.rows).fill(-1);
    for (let tile = 0; tile < this.count; tile++) {
      const [column, row] = this.corner(tile).map((value) => value / this.extent);
      if (column % 1 || row % 1) {
        this.loose.push(tile);
      } else {
        const index = row * this.columns + column;
        this.gridIndexOfTile[tile] = index;
        this.tileAtGridIndex[index] = tile;
      }
    }
    this.update(new Uint8Array(4 * this.count).fill(NONE), "classes", []);
  }

  corner(tile) {
    return [this.corners[2 * tile], this.corners[2 * tile + 1]];
  }

  /** The tiles within `reach` tiles of a point. A single click prefers a loose one, since that lies on top. */
  near({ x, y }, reach) {
    const { extent } = this;
    const within = (start, value) => Math.abs(start + extent / 2 - value) <= (reach + 0.5) * extent;
    const found = this.loose.filter((tile) => within(this.corners[2 * tile], x) && within(this.corners[2 * tile + 1], y));
    const [column, row] = [Math.floor(x / extent), Math.floor(y / extent)];
    for (let r = Math.max(row - reach, 0); r <= Math.min(row + reach, this.rows - 1); r++) {
      for (let c = Math.max(column - reach, 0); c <= Math.min(column + reach, this.columns - 1); c++) {
        const tile = this.tileAtGridIndex[r * this.columns + c];
        if (tile >= 0) found.push(tile);
      }
    }
    return reach ? found : found.slice(0, 1);
  }

  /** Take the server's four planes. `layer` is classes, uncertainty or probability. */
  update(planes, layer, colours) {
    const plane = (index) => planes.subarray(index * this.count, (index + 1) * this.count);
    [this.labels, this.likeliest, this.uncertainty, this.probability] = [0, 1, 2, 3].map(plane);
    this.colours = colours;
    this.heatColour = (tile) => {
      if (this.likeliest[tile] === NONE) return undefined;
      return layer === "classes" ? colours[this.likeliest[tile]] : SHADES[this[layer][tile]];
    };
    const fade = layer === "classes" ? 0.65 : 0;
    this.heat = this.raster(this.heatColour, (tile) => 255 - fade * this.uncertainty[tile]);
    this.marks = this.raster((tile) => colours[this.labels[tile]], () => 230);
  }

  raster(colourOf, alphaOf) {
    const image = new ImageData(this.columns, this.rows);
    for (let tile = 0; tile < this.count; tile++) {
      const colour = colourOf(tile);
      const index = this.gridIndexOfTile[tile];
      if (!colour || index < 0) continue;
      image.data.set(colour, 4 * index);
      image.data[4 * index + 3] = alphaOf(tile);
    }
    const canvas = new OffscreenCanvas(this.columns, this.rows);
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  /** `view` has the screen's `width` and `height`, and maps level-0 x to `left + scale * x`, and y likewise. */
  paint(pen, view, opacity, outlined) {
    const side = this.extent * view.scale;
    const box = (tile, inset = 0) => [
      view.left + view.scale * this.corners[2 * tile] + inset,
      view.top + view.scale * this.corners[2 * tile + 1] + inset,
      side - 2 * inset,
      side - 2 * inset,
    ];
    const stretch = (raster) => pen.drawImage(raster, view.left, view.top, this.columns * side, this.rows * side);
    const fill = (tile, colour) => {
      pen.fillStyle = rgb(colour);
      pen.fillRect(...box(tile));
    };
    const outline = (tile, strokeStyle, lineWidth, inset) => {
      Object.assign(pen, { strokeStyle, lineWidth });
      pen.strokeRect(...box(tile, inset));
    };

    Object.assign(pen, { imageSmoothingEnabled: false, globalAlpha: opacity });
    stretch(this.heat);
    for (const tile of this.loose) {
      if (this.labels[tile] === NONE && this.heatColour(tile)) fill(tile, this.heatColour(tile));
    }
    pen.globalAlpha = 1;
    if (side < OUTLINES_FROM_PX) {
      stretch(this.marks);
      for (const tile of this.loose) if (this.colours[this.labels[tile]]) fill(tile, this.colours[this.labels[tile]]);
    } else {
      const width = Math.min(side / 8, 4);
      for (let tile = 0; tile < this.count; tile++) {
        const colour = this.colours[this.labels[tile]];
        const [x, y] = colour ? box(tile) : [Infinity];
        if (x > view.width || y > view.height || x + side < 0 || y + side < 0) continue;
        outline(tile, "white", width + 2, width / 2 + 1);
        outline(tile, rgb(colour), width, width / 2 + 1);
      }
    }
    for (const tile of outlined) {
      outline(tile, "white", 3, 0);
      outline(tile, "#1d1b2e", 1, 0);
    }
  }
}
