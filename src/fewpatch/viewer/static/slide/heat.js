// The heatmap's colours, for tiles and for the fine map's squares alike.

import { now } from "../session.js";

export const NONE = 255;
const UNSURE_FADE = 0.65;

// Stops of viridis, which keeps its order for the colour-blind and stands out from H&E.
export const RAMP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];

const SHADES = Array.from({ length: 256 }, (_, byte) => {
  const position = (byte / 256) * (RAMP.length - 1);
  const stop = Math.floor(position);
  return RAMP[stop].map((value, i) => Math.round(value + (position - stop) * (RAMP[stop + 1][i] - value)));
});

/** The server's three planes, with a byte for each place: likeliest class, uncertainty, and one class's probability. */
export class Heat {
  constructor(planes, layer) {
    const count = planes.length / 3;
    [this.likeliest, this.uncertainty, this.probability] = [0, 1, 2].map((i) =>
      planes.subarray(i * count, (i + 1) * count),
    );
    this.layer = layer;
  }

  /** [red, green, blue, alpha] as bytes, or undefined where nothing is predicted. */
  colour(place) {
    const likeliest = now.classes[this.likeliest[place]];
    if (!likeliest) return undefined;
    if (this.layer === "classes") return [...likeliest.colour, 255 - UNSURE_FADE * this.uncertainty[place]];
    const plane = this.layer === "uncertainty" ? this.uncertainty : this.probability;
    return [...SHADES[plane[place]], 255];
  }

  /** The class `target` and the `uncertainty` from 0 to 1, or undefined where nothing is predicted. */
  prediction(place) {
    const target = this.likeliest[place] ?? NONE;
    return target === NONE ? undefined : { target, uncertainty: this.uncertainty[place] / 255 };
  }
}

/** A canvas with a pixel for each square. `colourAt(index)` counts along rows, and may return undefined. */
export function rasterise(columns, rows, colourAt) {
  const image = new ImageData(columns, rows);
  for (let index = 0; index < columns * rows; index++) {
    const colour = colourAt(index);
    if (colour) image.data.set(colour, 4 * index);
  }
  const canvas = new OffscreenCanvas(columns, rows);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
