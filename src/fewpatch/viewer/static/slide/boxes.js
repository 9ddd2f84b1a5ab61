// Boxes, each [x, y, width, height].

/** The smallest box around the points [x0, y0, x1, y1, ...]. */
export function enclose(values) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (let i = 0; i < values.length; i += 2) {
    [left, right] = [Math.min(left, values[i]), Math.max(right, values[i])];
    [top, bottom] = [Math.min(top, values[i + 1]), Math.max(bottom, values[i + 1])];
  }
  return [left, top, right - left, bottom - top];
}

export const pad = ([x, y, width, height], margin) => [x - margin, y - margin, width + 2 * margin, height + 2 * margin];

export function contains([left, top, across, down], [x, y, width, height]) {
  return x >= left && y >= top && x + width <= left + across && y + height <= top + down;
}

export function overlaps([left, top, across, down], [x, y, width, height]) {
  return x <= left + across && y <= top + down && x + width >= left && y + height >= top;
}
