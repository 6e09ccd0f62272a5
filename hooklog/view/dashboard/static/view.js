// Everything that the heatmap shows, worked out from the loaded runs and the user's choices.

import { describeShared, difference, mergeSteps, onAxis, zoomed } from "./axis.js";
import { partOf, uniqueBy } from "./lists.js";
import { filterNames, foldRows, mergeNames } from "./rows.js";
import { defaultScale, makeScale, shownValues } from "./scale.js";
import { foldedCells } from "./siblings.js";

export const layerOf = (runs, name, isParameter = true) =>
  (isParameter && partOf(runs, "parameters", name)?.layer) || name;

/**
 * `matches` are the layers and parameters that a pattern in the filter selects, or null for plain words.
 * `exact` are grids with every sample within the zoom, where TensorBoard's own lack some.
 */
export function makeView({ runs, grids: wholes, metric, palette }, choices, { matches, theme, exact }) {
  const grids = exact ?? wholes;
  const owner = (name) => layerOf(runs, name, metric.of_parameters);
  const classOf = (name) => partOf(runs, "layers", layerOf(runs, name))?.class_name;
  const kept = (lists, { of_parameters }) => {
    const matched = matches?.[of_parameters ? "parameters" : "layers"];
    const all = mergeNames(lists.map(({ names }) => names));
    return matched ? all.filter((name) => matched.has(name)) : filterNames(all, choices.filter, classOf);
  };
  const names = kept(grids, metric);
  const table = metric.of_parameters ? "parameters" : "layers";
  const isRepeated = (name) => runs.some((run) => run[table].get(name)?.repeated);
  const { rows, blocks } = foldRows(names, new Set(choices.folded), isRepeated);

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
  const panelsOf = (own, axis) => {
    const panels = runs.map((run, index) => ({
      title: runs.length > 1 && run.label,
      fullTitle: run.name,
      ...onAxis(own[index], shownValues(own[index], names, metric, relative, wholes[index]), axis),
      isAbsent: wholes[index].steps.length === 0,
      marks: marksOf(run),
    }));
    if (!isDifference) return panels;
    const titleBy = (key) => `${runs[1][key]} ${metric.kind === "magnitude" ? "÷" : "−"} ${runs[0][key]}`;
    const titles = { title: titleBy("label"), fullTitle: titleBy("name") };
    return [
      {
        ...titles,
        ...difference(panels[0].grid, panels[1].grid, names, metric),
        marks: runs.flatMap(marksOf),
      },
    ];
  };
  const axis = zoomed(mergeSteps(grids, isDifference), choices.from, choices.to);
  const panels = panelsOf(grids, axis);
  const isZoomed = choices.from !== null || choices.to !== null;

  const isLog = (choices.scale || defaultScale(metric)) !== "linear";
  const tablesOf = (some) => some.map(({ shown }) => shown);
  const unzoomed = tablesOf(
    choices.clip && isZoomed ? panelsOf(wholes, mergeSteps(wholes, isDifference)) : panels,
  );
  // Noise in a steady run stays pale. Two runs from one seed lie much closer.
  const limits = { ...choices, unzoomed, leastFactor: isDifference ? 1.05 : 2 };
  const scale = makeScale(tablesOf(panels), metric, isLog, relative || isDifference, limits);
  for (const panel of panels) panel.folded = foldedCells(panel, { rows, metric });
  const stops = scale.diverging ? palette.diverging[theme.name] : palette.sequential;
  const colors = { ...palette, stops, page: theme.page };
  const curves = uniqueBy(
    runs.flatMap((run) => run.overview),
    "name",
  );
  const curve = curves.find(({ name }) => name === choices.curve) ?? curves[0];
  const parts = { runs, metric, rows, blocks, axis, panels, scale, colors, curves, curve };
  const [zoom, shared] = [isZoomed && [axis[0], axis.at(-1)], isDifference && describeShared(grids)];
  return {
    ...parts,
    zoom,
    shared,
    isExact: Boolean(exact),
    isLog,
    isDifference,
    relative,
    tall: choices.tall,
    classOf,
    rowFor,
    kept,
  };
}
