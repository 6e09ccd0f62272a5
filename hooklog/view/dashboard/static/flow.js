// Gradient flow: the gradient's norm against depth, at one step, with a chart for each network.

import { FULL_WIDTH, lineChart } from "./chart.js";
import { heading, hint, html, replace } from "./dom.js";
import { groupBy, partOf } from "./lists.js";
import { clamp, nearest } from "./numbers.js";
import { layerOf } from "./view.js";

// Two of them fit side by side, even in a wide font.
const LONGEST_NAME = 20;

/** The gradient norm that goes with the heatmap's rows, or undefined if the runs have none. */
export function flowMetric(metrics, shown) {
  const order = shown.of_parameters ? ["grad_norm", "grad_output_norm"] : ["grad_output_norm", "grad_norm"];
  if (shown.when === "incident") order.unshift("flight_grad_output_norm");
  return order.map((name) => metrics.find((metric) => metric.name === name)).find(Boolean);
}

export function drawFlow(element, flow, { view, selection, onSelect }) {
  const { runs, grids, metric } = flow;
  const names = metric ? view.kept(grids, metric) : [];
  if (names.length === 0) {
    const advice = metric
      ? "No gradient matches the filter."
      : 'To see it, add "gradients" to the record option.';
    return replace(element, heading("Gradient flow"), hint(advice));
  }
  const table = metric.of_parameters ? "parameters" : "layers";
  const networks = groupBy(names, (name) => partOf(runs, table, name).network);
  const charts = [...networks].map(([network, members]) =>
    chartOf(members, flow, { network, isAlone: networks.size === 1, selection, onSelect, zoom: view.zoom }),
  );
  replace(element, heading("Gradient flow", metric.title.toLowerCase()), charts);
}

function chartOf(names, { runs, grids, metric }, { network, isAlone, selection, onSelect, zoom }) {
  const title = !isAlone && network;
  const xs = names.map((_, depth) => depth);
  const line = ({ rowOf, steps, states, values }, column, style) => {
    const cells = names.map((name) => rowOf.get(name) * steps.length + column);
    return { xs, ys: cells.map((cell) => (states[cell] ? values[cell] : null)), style, step: steps[column] };
  };
  // Networks that take turns are sampled at different steps.
  const ownColumns = ({ rowOf, steps, states }) =>
    [...steps.keys()].filter((column) =>
      names.some((name) => states[rowOf.get(name) * steps.length + column]),
    );
  const columns = grids.map(ownColumns);
  const lines = grids.flatMap((grid, index) => {
    const steps = columns[index].map((column) => grid.steps[column]);
    if (steps.length === 0) return [];
    return line(
      grid,
      columns[index][nearest(steps, selection?.step ?? (zoom ? zoom[1] : steps.at(-1)))],
      `run-${index}`,
    );
  });
  if (lines.length === 0) return null;
  const first = grids.length === 1 && line(grids[0], columns[0][0], "earlier");
  if (first && first.step !== lines[0].step) lines.push(first);

  const owner = (name) => layerOf(runs, name, metric.of_parameters);
  const exact = names.indexOf(selection?.name);
  const shorten = (name) => (name.length > LONGEST_NAME ? `…${name.slice(1 - LONGEST_NAME)}` : name);
  const chart = lineChart({
    label: `${metric.title} against depth${title ? ` in ${title}` : ""}`,
    series: [...lines].reverse(),
    width: FULL_WIDTH,
    height: isAlone ? 124 : 84,
    log: true,
    marker: exact >= 0 ? exact : names.findIndex((name) => owner(name) === selection?.layer),
    xTicks: [...new Set([0, names.length - 1])],
    xFormat: (depth) => shorten(names[depth]),
    onPick: (depth) =>
      onSelect({
        name: names[clamp(Math.round(depth), 0, names.length - 1)],
        step: selection?.step ?? lines[0].step,
      }),
  });
  const key = lines.map(({ style, step }) => html("span", { class: `run-name ${style}` }, `step ${step}`));
  return html(
    "div",
    { class: "network" },
    title && html("h3", {}, title),
    chart,
    html("div", { class: "chart-key" }, key),
  );
}
