// Everything that the heatmap shows, worked out from the loaded runs and the user's choices.

import { filterNames, foldRows, mergeNames } from "./rows.js";
import { defaultScale, makeScale, shownValues } from "./scale.js";

export function layerOf(runs, name, isParameter) {
  const owner = isParameter && runs.find((run) => run.parameters.has(name));
  return owner ? owner.parameters.get(name).layer : name;
}

export function makeView({ runs, grids, metric, palette }, choices, theme) {
  const owner = (name) => layerOf(runs, name, metric.of_parameters);
  const classOf = (name) => runs.map((run) => run.layers.get(owner(name))?.class_name).find(Boolean);
  const names = filterNames(mergeNames(grids.map((grid) => grid.names)), choices.filter, classOf);
  const { rows, blocks } = foldRows(names, choices.folded);

  // A selection or finding keeps its place when the rows change from layers to parameters and back.
  const [byName, byLayer] = [new Map(), new Map()];
  rows.forEach((row, index) => {
    for (const name of row.names) {
      byName.set(name, index);
      if (!byLayer.has(owner(name))) byLayer.set(owner(name), index);
    }
  });
  const rowFor = ({ name, layer }) => byName.get(name) ?? byLayer.get(layer) ?? -1;

  const panels = runs.map((run, index) => ({
    run,
    grid: grids[index],
    shown: shownValues(grids[index], names, metric, choices.relative),
    marks: run.findings
      .map(({ layer, step }) => ({ row: rowFor({ name: layer, layer }), step }))
      .filter(({ row }) => row >= 0),
  }));
  const isLog = (choices.scale ?? defaultScale(metric)) === "log";
  const scale = makeScale(
    panels.map(({ shown }) => shown),
    metric,
    isLog,
    choices.relative,
  );
  const stops = scale.diverging ? palette.diverging[theme.name] : palette.sequential;
  const colors = { ...palette, stops, page: theme.page };
  const { relative, tall } = choices;
  return { metric, names, rows, blocks, panels, scale, isLog, colors, relative, tall, classOf, rowFor };
}
