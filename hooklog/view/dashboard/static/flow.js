// Gradient flow: the gradient's norm against depth, at one step.

import { FULL_WIDTH, lineChart } from "./chart.js";
import { html, replace } from "./dom.js";
import { clamp, nearest } from "./numbers.js";
import { filterNames, mergeNames } from "./rows.js";
import { layerOf } from "./view.js";

const LONGEST_NAME = 24;

/** The gradient norm that goes with the heatmap's rows, or undefined if the runs have none. */
export function flowMetric(metrics, shown) {
  const order = shown.of_parameters ? ["grad_norm", "grad_output_norm"] : ["grad_output_norm", "grad_norm"];
  if (shown.base.startsWith("flight_")) order.unshift("flight_grad_output_norm");
  return order.map((name) => metrics.find((metric) => metric.name === name)).find(Boolean);
}

export function drawFlow(element, { runs, grids, metric }, { view, filter, selection, onSelect }) {
  const heading = (note) => html("h2", {}, "Gradient flow", html("span", { class: "note" }, note));
  const names = filterNames(mergeNames(grids.map((grid) => grid.names)), filter, view.classOf);
  if (names.length === 0) {
    const advice = metric
      ? "No gradient matches the filter."
      : 'To see it, add "gradients" to the record option.';
    return replace(element, heading(""), html("p", { class: "hint" }, advice));
  }
  const xs = names.map((_, depth) => depth);
  const line = ({ rowOf, steps, states, values }, column, style) => {
    const cells = names.map((name) => rowOf.get(name) * steps.length + column);
    return { xs, ys: cells.map((cell) => (states[cell] ? values[cell] : null)), style, step: steps[column] };
  };
  const lines = grids.flatMap((grid, index) =>
    grid.steps.length
      ? line(grid, nearest(grid.steps, selection?.step ?? grid.steps.at(-1)), `run-${index}`)
      : [],
  );
  if (grids.length === 1 && lines[0].step !== grids[0].steps[0]) lines.push(line(grids[0], 0, "earlier"));

  const owner = (name) => layerOf(runs, name, metric.of_parameters);
  const exact = names.indexOf(selection?.name);
  const shorten = (name) => (name.length > LONGEST_NAME ? `…${name.slice(1 - LONGEST_NAME)}` : name);
  const chart = lineChart({
    label: `${metric.title} against depth`,
    series: [...lines].reverse(),
    width: FULL_WIDTH,
    height: 124,
    log: true,
    marker: exact >= 0 ? exact : names.findIndex((name) => owner(name) === selection?.layer),
    xTicks: [...new Set([0, names.length - 1])],
    xFormat: (depth) => shorten(names[depth]),
    onPick(depth) {
      const name = names[clamp(Math.round(depth), 0, names.length - 1)];
      onSelect({
        name,
        layer: owner(name),
        step: selection?.step ?? lines[0].step,
        panel: selection?.panel ?? 0,
      });
    },
  });
  const key = lines.map(({ style, step }) => html("span", { class: `run-name ${style}` }, `step ${step}`));
  replace(element, heading(metric.title.toLowerCase()), chart, html("div", { class: "chart-key" }, key));
}
