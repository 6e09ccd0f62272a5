// Draws one run's cells, and knows which cell stands at each place.

import { NONFINITE } from "./api.js";
import { clamp } from "./numbers.js";
import { pixel, ramp } from "./scale.js";

// A single sick layer among a thousand must still be wide enough to see.
const LEAST_PIXELS = 2;

/** Cuts `count` items over `length` pixels into bands of {first, end, from, to}. */
export function bands(count, length) {
  const total = Math.min(count, Math.max(1, Math.floor(length / LEAST_PIXELS)));
  return Array.from({ length: total }, (_, band) => ({
    first: Math.floor((band * count) / total),
    end: Math.floor(((band + 1) * count) / total),
    from: (band * length) / total,
    to: ((band + 1) * length) / total,
  }));
}

/** The same for columns of any widths. Thin neighbours share a band, unless a gap lies between them. */
export function bandsOf(columns) {
  const all = [];
  columns.forEach(({ from, to }, column) => {
    const last = all.at(-1);
    const joins = last && from - last.to < 1e-6 && last.to - last.from < LEAST_PIXELS;
    if (joins) Object.assign(last, { end: column + 1, to });
    else all.push({ first: column, end: column + 1, from, to });
  });
  const [before, last] = [all.at(-2), all.at(-1)];
  if (before && last.to - last.from < LEAST_PIXELS) before.to = last.from = last.to - LEAST_PIXELS;
  return all;
}

export const bandAt = (all, place) => all.find(({ to }) => place < to) ?? all.at(-1);
export const bandOf = (all, index) => all.find(({ end }) => index < end);

/** For each of some rows of the heatmap, where its cells start in a run's grid, or a folded block's chosen cells. */
export function gridRows({ grid, folded }, rows) {
  const start = (name) => (grid.rowOf.has(name) ? [grid.rowOf.get(name) * grid.steps.length] : []);
  return rows.flatMap((row) => (row.block ? [folded.get(row).cells] : start(row.label)));
}

/**
 * The cell that stands for several, or -1: the first non-finite one, else the least typical.
 * An average would hide exactly the cells that matter.
 */
export function standout({ grid, shown }, scale, rows, { first, end }) {
  let [low, high] = [-1, -1];
  for (let column = first; column < end; column++) {
    for (const row of rows) {
      const cell = typeof row === "number" ? row + column : row[column];
      if (grid.states[cell] & NONFINITE) return cell;
      if (!grid.states[cell]) continue;
      if (low < 0 || shown[cell] < shown[low]) low = cell;
      if (high < 0 || shown[cell] > shown[high]) high = cell;
    }
  }
  if (low === high) return low;
  const distance = (cell) => Math.abs(scale.reach(shown[cell]) - scale.typical);
  return distance(low) > distance(high) ? low : high;
}

/** Missing cells stay transparent, and the dots behind the canvas show through. */
export function paint(canvas, panel, { rows, scale, colors }, { rowBands, columnBands, width, height, top }) {
  const ratio = window.devicePixelRatio || 1;
  const device = (length) => Math.round(length * ratio);
  [canvas.width, canvas.height] = [Math.max(1, device(width)), Math.max(1, device(height))];
  const image = new ImageData(canvas.width, canvas.height);
  const pixels = new Uint32Array(image.data.buffer);
  const shades = ramp(colors.stops);
  const [nonfinite, stripe, zero, page] = [colors.nonfinite, "#ffffff", colors.zero, colors.page].map(pixel);
  const [period, stripeWidth] = [device(7), device(2)];

  for (const band of rowBands) {
    if (band.to <= top || band.from >= top + height) continue;
    const members = gridRows(panel, rows.slice(band.first, band.end));
    const [from, to] = [band.from, band.to].map((edge) => clamp(device(edge - top), 0, image.height));
    for (const columns of columnBands) {
      const cell = standout(panel, scale, members, columns);
      if (cell < 0) continue;
      const isNonfinite = panel.grid.states[cell] & NONFINITE;
      const position = scale.position(panel.shown[cell]);
      const shade = position < 0 ? zero : shades[Math.min(255, Math.round(position * 255))];
      const [left, right] = [device(columns.from), device(columns.to)];
      for (let y = from; y < to; y++) {
        for (let x = left; x < right; x++) {
          pixels[y * image.width + x] = !isNonfinite
            ? shade
            : (x + y) % period < stripeWidth
              ? stripe
              : nonfinite;
        }
      }
    }
    if (band.to - band.from >= 10 && to > from) pixels.fill(page, (to - 1) * image.width, to * image.width);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}
