// From values to colours. heatmap.py follows the same rules.

import { NONFINITE } from "./api.js";
import { clamp, extent, formatNumber, formatValue, linearTicks, logTicks, median } from "./numbers.js";

export const defaultScale = (metric) => (["share", "index"].includes(metric.kind) ? "linear" : "log");

/**
 * What each cell shows: NaN where there is nothing to colour, or the row is filtered out.
 * A `relative` value is held against the row's start in the `whole` run, of which `grid` may be a part.
 */
export function shownValues(grid, names, metric, relative, whole = grid) {
  const width = grid.steps.length;
  const shown = new Float64Array(grid.values.length).fill(NaN);
  const isRatio = metric.kind === "magnitude";
  for (const name of names) {
    if (!grid.rowOf.has(name)) continue;
    const first = grid.rowOf.get(name) * width;
    let start = relative && whole.steps[0] < grid.steps[0] ? startOf(whole, name, isRatio) : null;
    for (let cell = first; cell < first + width; cell++) {
      const value = grid.values[cell];
      if (!grid.states[cell] || grid.states[cell] & NONFINITE) continue;
      if (!relative || (isRatio && value === 0)) {
        shown[cell] = value;
      } else {
        start ??= value;
        shown[cell] = isRatio ? value / start : value - start;
      }
    }
  }
  return shown;
}

function startOf({ rowOf, steps, values, states }, name, isRatio) {
  const first = rowOf.get(name) * steps.length;
  const isUsable = (cell) => states[cell] && !(states[cell] & NONFINITE) && !(isRatio && values[cell] === 0);
  const column = steps.findIndex((_, column) => isUsable(first + column));
  return column < 0 ? null : values[first + column];
}

const CLIPPED_SHARE = 0.02;

/**
 * One scale for all `tables`. Its `position` runs from 0 to 1, and is below 0 for a zero on a log scale.
 * `reach` is the same without the clipping. The user may set `low` and `high`, or ask to `clip` outliers.
 * Those are outliers of the `unzoomed` tables, since in a close zoom one would be too large a share to count as such.
 */
export function makeScale(tables, metric, isLog, relative, { clip, low, high, leastFactor, unzoomed }) {
  const sample = sampleOf(tables);
  const isPositive = isLog && (metric.kind === "magnitude" || (metric.kind === "share" && !relative));
  const clipped = clip ? sampleOf(unzoomed).filter((value) => !isPositive || value > 0) : [];
  const sorted = Float64Array.from(clipped).sort();
  const cut = Math.min(Math.ceil(CLIPPED_SHARE * sorted.length), (sorted.length - 1) >> 1);
  const usable = (limit) => (limit !== null && (!isPositive || limit > 0) ? limit : undefined);
  [low, high] = [usable(low), usable(high)];
  if (low >= high) low = undefined;
  const whole = (keep) => extent(tables.flatMap((table) => extent(table, keep) ?? []));
  const span = (keep) => {
    const found = whole(keep);
    const ends = found && [low ?? sorted[cut] ?? found[0], high ?? sorted.at(-1 - cut) ?? found[1]];
    return ends && [Math.min(...ends), Math.max(...ends)];
  };
  const chosen = chooseScale(span, sample, metric, isLog, relative, { low, high, clip, leastFactor });
  const isZero = (value) => isPositive && value <= 0;
  const isClipped = clip || low !== undefined || high !== undefined;
  const scale = {
    ...chosen,
    reach: (value) => (isZero(value) ? -1 : chosen.position(value)),
    position: (value) => (isZero(value) ? -1 : clamp(chosen.position(value), 0, 1)),
    beyond: ((isClipped && whole((value) => !isZero(value))) || []).map(
      (value, end) => (chosen.position(value) - end) * (end ? 1 : -1) > 1e-9,
    ),
    format(value) {
      if (!relative) return formatValue(value, metric);
      if (metric.kind === "magnitude") return `×${formatNumber(value)}`;
      return (value > 0 ? "+" : "") + formatValue(value, metric);
    },
  };
  return { ...scale, typical: sample.length ? scale.position(median(sample)) : 0.5 };
}

function chooseScale(span, sample, metric, isLog, relative, limits) {
  const [low, high] = span((value) => value > 0) ?? [1, 1];
  if (relative && metric.kind === "magnitude") {
    const reach = limits.high > 1 ? limits.high : Math.max(limits.leastFactor, high, isLog ? 1 / low : 0);
    if (isLog) return { ...logScale(1 / reach, reach), ticks: [1 / reach, 1, reach], diverging: true };
    const position = (value) => (value < 1 ? value / 2 : 0.5 + (value - 1) / (reach - 1) / 2);
    return { position, ticks: [0, 1, reach], diverging: true };
  }
  if (relative || metric.kind === "signed") {
    // The middle stays at zero, so one given end sets both.
    const given = Math.max(Math.abs(limits.low ?? 0), Math.abs(limits.high ?? 0));
    const reach = given || Math.max(metric.kind === "share" ? 0.1 : 0, ...(span() ?? []).map(Math.abs)) || 1;
    const knee = Math.min(median(sample.filter(Boolean).map(Math.abs)) ?? reach, reach / 10);
    // asinh is a logarithm that passes smoothly through zero.
    const bend = isLog ? (value) => Math.asinh(value / knee) : (value) => value;
    const end = bend(reach);
    const half = isLog ? knee * Math.sinh(end / 2) : reach / 2;
    const ticks = [-reach, -half, 0, half, reach];
    return { position: (value) => 0.5 + bend(value) / end / 2, ticks, diverging: true };
  }
  if (isLog) return low === high ? logScale(low / 2, high * 2) : logScale(low, high);
  const top = (metric.kind === "share" && !limits.clip ? (limits.high ?? 1) : high) || 1;
  const bottom = limits.low < top ? limits.low : 0;
  const ticks = [bottom, ...linearTicks(bottom, top, 5), top];
  return { position: (value) => (value - bottom) / (top - bottom), ticks };
}

function logScale(low, high) {
  const [from, to] = [Math.log(low), Math.log(high)];
  const position = (value) => (Math.log(value) - from) / (to - from);
  return { position, ticks: [low, ...logTicks(low, high, 5), high] };
}

function sampleOf(tables) {
  return tables.flatMap((table) => {
    // The golden ratio's multiples spread evenly, where a fixed stride could stay in one column.
    const spread = (_, index) => table[Math.floor(((index * 0.6180339887) % 1) * table.length)];
    const drawn = table.length > 5000 ? Array.from({ length: 5000 }, spread) : [...table];
    return drawn.filter(Number.isFinite);
  });
}

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const pack = (rgb) => new Uint32Array(Uint8ClampedArray.of(...rgb, 255).buffer)[0];

/** A colour as one pixel of an ImageData. */
export const pixel = (hex) => pack(channels(hex));

/** 256 pixels that pass through evenly spaced stops. */
export function ramp(stops) {
  return Uint32Array.from({ length: 256 }, (_, index) => {
    const place = (index / 255) * (stops.length - 1);
    const before = Math.min(Math.floor(place), stops.length - 2);
    const [from, to] = [channels(stops[before]), channels(stops[before + 1])];
    return pack(from.map((value, channel) => value + (to[channel] - value) * (place - before)));
  });
}
