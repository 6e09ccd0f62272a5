// Everything that the heatmap shows, worked out from the loaded runs and the user's choices.

import { difference, mergeSteps, onAxis, zoomed } from "./axis.js";
import { partOf, uniqueBy } from "./lists.js";
import { filterNames, foldRows, mergeNames } from "./rows.js";
import { defaultScale, makeScale, shownValues } from "./scale.js";
import { foldedCells } from "./siblings.js";

export const layerOf = (runs, name, isParameter = true) =>
  (isParameter && partOf(runs, "parameters", name)?.layer) || name;

/** `matches` are the layers and parameters that a pattern in the filter selects, or null for plain words. */
export function makeView({ runs, grids, metric, palette }, choices, matches, theme) {
  const owner = (name) => layerOf(runs, name, metric.of_parameters);
  const classOf = (name) => partOf(runs, "layers", layerOf(runs, name))?.class_name;
  const kept = (lists, { of_parameters }) => {
    const matched = matches?.[of_parameters ? "parameters" : "layers"];
    const all = mergeNames(lists.map(({ names }) => names));
    return matched ? all.filter((name) => matched.has(name)) : filterNames(all, choices.filter, classOf);
  };
  const names = kept(grids, metric);
  const { rows, blocks } = foldRows(names, new Set(choices.folded));

  // A selection or finding keeps its place when the rows change from layers to parameters and back.
  const [byName, byLayer] = [new Map(), new Map()];
  rows.forEach((row, index) => {
    for (const name of row.names) {
      byName.set(name, index);
      if (!byLayer.has(owner(name))) byLayer.set(owner(name), index);
    }
  });
  const rowFor = ({ name, layer }) => byName.get(name) ?? byLayer.get(layer) ?? -1;
  const marksOf = (run) =>
    run.findings
      .map(({ layer, step }) => ({ row: rowFor({ name: layer, layer }), step }))
      .filter(({ row }) => row >= 0);

  const isDifference = choices.difference && runs.length > 1;
  const relative = choices.relative && !isDifference;
  const allSteps = mergeSteps(grids, isDifference);
  const axis = zoomed(allSteps, choices.from, choices.to);
  let panels = runs.map((run, index) => ({
    title: runs.length > 1 && run.name,
    ...onAxis(grids[index], shownValues(grids[index], names, metric, relative), axis),
    isAbsent: grids[index].steps.length === 0,
    marks: marksOf(run),
  }));
  if (isDifference) {
    const title = `${runs[1].name} ${metric.kind === "magnitude" ? "÷" : "−"} ${runs[0].name}`;
    panels = [
      { title, ...difference(panels[0].grid, panels[1].grid, names, metric), marks: runs.flatMap(marksOf) },
    ];
  }

  const isLog = (choices.scale || defaultScale(metric)) !== "linear";
  const tables = panels.map(({ shown }) => shown);
  // Noise in a steady run stays pale. Two runs from one seed lie much closer.
  const leastFactor = isDifference ? 1.05 : 2;
  const scale = makeScale(tables, metric, isLog, relative || isDifference, { ...choices, leastFactor });
  for (const panel of panels) panel.folded = foldedCells(panel, { rows, names, scale, metric });
  const stops = scale.diverging ? palette.diverging[theme.name] : palette.sequential;
  const colors = { ...palette, stops, page: theme.page };
  const curves = uniqueBy(
    runs.flatMap((run) => run.overview),
    "name",
  );
  const curve = curves.find(({ name }) => name === choices.curve) ?? curves[0];
  const parts = { runs, metric, rows, blocks, axis, panels, scale, colors, curves, curve };
  return { ...parts, isLog, isDifference, relative, tall: choices.tall, classOf, rowFor, kept };
}
