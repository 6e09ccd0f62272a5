// The loss, or another curve of the whole model, above the heatmap and on its axis.

import { fetchOverview } from "./api.js";
import { pathsOf } from "./chart.js";
import { html, note, px, replace, svg } from "./dom.js";
import { extent, formatNumber, median } from "./numbers.js";

// A spike is a pixel wide, and a hand is not that steady.
const REACH = 6;
const MOST_DOTS = 40;
const PADDING = 4;

export class Strip {
  /** `onPick` gets a step and a panel. `onHover` gets the event and lines of text, or nothing. */
  constructor({ onPick, onHover, onRescale, onError }) {
    Object.assign(this, { onPick, onHover, onRescale, onError, turn: 0 });
  }

  /** `surfaces` are the heatmap's panels, each with an empty `strip` element. */
  async show(surfaces, view, scale, height) {
    const turn = ++this.turn;
    const wanted = view.runs.flatMap((run, index) =>
      run.overview.filter(({ name }) => name === view.curve.name).map((entry) => ({ run, index, entry })),
    );
    let curves;
    try {
      const load = async (one) => ({
        ...one,
        ...(await fetchOverview(one.run, one.entry.tag, scale.first, scale.last)),
      });
      curves = await Promise.all(wanted.map(load));
    } catch (error) {
      return void (turn === this.turn && this.onError(error));
    }
    if (turn !== this.turn) return;
    if (scale.fitTo(curves.flatMap(({ steps }) => steps))) this.onRescale();
    const y = heightScale(
      curves.flatMap(({ values }) => values),
      height,
    );
    surfaces.forEach(({ strip }, panel) => {
      const own = curves.filter(({ index }) => surfaces.length === 1 || index === panel);
      this.draw(strip, own, { x: scale.x, y, height });
    });
  }

  draw(element, curves, { x, y, height }) {
    const paths = curves.map(({ steps, values, index }, order) => {
      const isFurther = curves.findIndex((other) => other.index === index) < order;
      const line = {
        xs: steps,
        ys: values,
        style: `run-${index}${isFurther ? " further" : ""}`,
        dotted: values.length <= MOST_DOTS,
      };
      return pathsOf(line, { x, y, isPlaced: Number.isFinite, ticks: { nonfinite: `0v${height}` } });
    });
    const under = (event) => pointNear(curves, event.clientX - element.getBoundingClientRect().left, x);
    const chart = svg(
      "svg",
      {
        class: "chart pickable",
        style: { height: px(height) },
        onclick: (event) => under(event) && this.onPick(under(event).step, under(event).curve.index),
        onmousemove: (event) => {
          const { curve, step, value } = under(event) ?? {};
          if (curve)
            this.onHover(event, [
              curve.entry.tag,
              `step ${step}`,
              formatNumber(value),
              "Click for what changed",
            ]);
        },
        onmouseleave: () => this.onHover(),
      },
      paths,
    );
    const isThinned = curves.some(({ thinned }) => thinned);
    const warning = curves.length
      ? isThinned && "TensorBoard dropped points: a spike may be missing"
      : "not recorded";
    const range = y.range && html("span", { class: "range" }, y.range.map(formatNumber).join(" to "));
    replace(element, chart, range, warning && note(warning));
  }
}

function heightScale(values, height) {
  const range = extent(values);
  const [low, high] = range ?? [0, 1];
  const bend = low > 0 && high > 30 * low ? Math.log : (value) => value;
  const share = (value) => (high > low ? (bend(value) - bend(low)) / (bend(high) - bend(low)) : 0.5);
  return Object.assign((value) => height - PADDING - share(value) * (height - 2 * PADDING), { range });
}

/** A spike or the first NaN within reach of the pointer, or else the nearest point. */
function pointNear(curves, place, x) {
  const points = curves.flatMap((curve) => {
    const finite = curve.values.filter(Number.isFinite);
    const jitter = median(finite.slice(1).map((value, at) => Math.abs(value - finite[at]))) ?? 0;
    return curve.steps.map((step, at) => {
      const [value, before] = [curve.values[at], curve.values[at - 1] ?? NaN];
      const rise = Number.isFinite(value) ? value - before : Number.isFinite(before) ? Infinity : 0;
      return { curve, step, value, distance: Math.abs(x(step) - place), spike: rise > 5 * jitter ? rise : 0 };
    });
  });
  const weight = ({ distance, spike }) => (distance <= REACH ? spike : 0);
  const isBetter = (a, b) => weight(a) > weight(b) || (weight(a) === weight(b) && a.distance < b.distance);
  return points.reduce((best, point) => (!best || isBetter(point, best) ? point : best), null);
}
