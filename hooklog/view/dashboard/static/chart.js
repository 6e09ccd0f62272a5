// Small SVG charts for the side panel.

import { svg } from "./dom.js";
import { extent, formatNumber, linearTicks, logTicks } from "./numbers.js";

export const FULL_WIDTH = 368;
export const HALF_WIDTH = 178;
const LINE_HEIGHT = 13;

export function widen([low, high]) {
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  return [low - margin, high + margin];
}

/** Axes with ticks. Gives the `element`, its plotting `area`, and the functions `x` and `y`. */
export function frame(options) {
  const { label, width, height, xRange, yRange, log, xTicks, yTicks, xFormat, yFormat, onPick } = options;
  const area = { left: 44, right: width - 10, top: 6, bottom: height - 18 };
  const bend = options.bend ?? (log ? Math.log : (value) => value);
  const [yLow, yHigh] = yRange.map(bend);
  const x = (value) => area.left + ((value - xRange[0]) / (xRange[1] - xRange[0])) * (area.right - area.left);
  const y = (value) => area.bottom - ((bend(value) - yLow) / (yHigh - yLow)) * (area.bottom - area.top);

  const levels = [];
  for (const value of yTicks ?? (log ? logTicks : linearTicks)(...yRange, height > 100 ? 5 : 3)) {
    if (levels.every((other) => Math.abs(y(other) - y(value)) >= LINE_HEIGHT)) levels.push(value);
  }
  const across = levels.map((value) => [
    svg("line", { class: "rule", x1: area.left, x2: area.right, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { x: area.left - 5, y: y(value) + 3, "text-anchor": "end" },
      (yFormat ?? formatNumber)(value),
    ),
  ]);
  const along = (xTicks ?? linearTicks(...xRange, width > HALF_WIDTH ? 6 : 3)).map((value) => {
    const text = (xFormat ?? formatNumber)(value);
    const reach = text.length * 3;
    const anchor = x(value) + reach > width ? "end" : x(value) - reach < 0 ? "start" : "middle";
    return svg("text", { x: x(value), y: height - 4, "text-anchor": anchor }, text);
  });
  const base = svg("line", {
    class: "base",
    x1: area.left,
    x2: area.right,
    y1: area.bottom,
    y2: area.bottom,
  });
  const attributes = { class: onPick ? "chart pickable" : "chart", viewBox: `0 0 ${width} ${height}` };
  const element = svg("svg", { ...attributes, role: "img", "aria-label": label }, across, along, base);
  element.addEventListener("click", ({ clientX }) => {
    const box = element.getBoundingClientRect();
    const share = (((clientX - box.left) / box.width) * width - area.left) / (area.right - area.left);
    onPick?.(xRange[0] + share * (xRange[1] - xRange[0]));
  });
  const markAt = (value) => {
    if (!(value >= xRange[0] && value <= xRange[1])) return;
    element.append(svg("line", { class: "now", x1: x(value), x2: x(value), y1: area.top, y2: area.bottom }));
  };
  return { element, area, x, y, markAt };
}

/**
 * `series` are {xs, ys, style}. A null is a gap. What has no place on the axis is still shown: non-finite
 * values as ticks along the top, and zeros of a log axis as ticks along the bottom.
 */
export function lineChart({ series, marker, log: mayLog, ...options }) {
  const ys = series.flatMap((line) => line.ys);
  const positive = extent(ys, (value) => value > 0);
  const log = Boolean(mayLog && positive && positive[1] > 10 * positive[0]);
  const xRange = widen(extent(series.flatMap((line) => line.xs)) ?? [0, 1]);
  const yRange = options.yRange ?? (log ? positive : widen(extent(ys) ?? [0, 1]));
  const { element, area, x, y, markAt } = frame({ ...options, xRange, yRange, log });
  markAt(marker);
  const isPlaced = (value) => Number.isFinite(value) && (!log || value > 0);
  const ticks = { nonfinite: `${area.top}v6`, zeros: `${area.bottom}v-5` };
  element.append(...series.flatMap((line) => pathsOf(line, { x, y, isPlaced, ticks })));
  return element;
}

/** A line, a dot for each lone point or with `dotted` for all, and `ticks` for the values that have no place. */
export function pathsOf({ xs, ys, style, dotted }, { x, y, isPlaced, ticks }) {
  const paths = { nonfinite: "", zeros: "", line: "", dots: "" };
  ys.forEach((value, index) => {
    const at = x(xs[index]).toFixed(1);
    if (isPlaced(value)) {
      const [point, continues] = [`${at},${y(value).toFixed(1)}`, isPlaced(ys[index - 1])];
      paths.line += (continues ? "L" : "M") + point;
      if (dotted || !(continues || isPlaced(ys[index + 1]))) paths.dots += `M${point}h0`;
    } else if (value !== null) {
      const kind = Number.isFinite(value) ? "zeros" : "nonfinite";
      paths[kind] += `M${at},${ticks[kind]}`;
    }
  });
  return Object.entries(paths).flatMap(([kind, d]) =>
    d ? svg("path", { class: `${kind} ${style}`, d }) : [],
  );
}

/** Options that make the horizontal axis one of steps. */
export function stepAxis(steps, width) {
  const ticks = linearTicks(...(extent(steps) ?? [0, 1]), width > HALF_WIDTH ? 6 : 3);
  const xFormat = (step) => (step >= 1e4 && step % 1000 === 0 ? `${step / 1000}k` : String(step));
  return { width, xTicks: ticks.filter(Number.isInteger), xFormat };
}
