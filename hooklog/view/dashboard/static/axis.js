// The one axis of steps that all runs, the loss and the heatmap share.

import { BORROWED, NONFINITE, PRESENT } from "./api.js";
import { clamp, linearTicks, nearest } from "./numbers.js";

const TICK_SPACING = 72;

/** The steps of all grids, or with `common` only those that each one has. */
export function mergeSteps(grids, common) {
  const sets = grids.map(({ steps }) => new Set(steps));
  const all = [...new Set(grids.flatMap(({ steps }) => steps))].sort((a, b) => a - b);
  return common ? all.filter((step) => sets.every((set) => set.has(step))) : all;
}

/** The steps within the zoom. One that holds none shows the two around it. */
export function zoomed(steps, from, to) {
  const inside = steps.filter((step) => step >= (from ?? -Infinity) && step <= (to ?? Infinity));
  if (inside.length) return inside;
  return [steps.findLast((step) => step < from), steps.find((step) => step > (to ?? Infinity))].filter(
    (step) => step !== undefined,
  );
}

/**
 * A run's grid and shown values on the shared axis. A sample stands until the run's next one, so the cells of a
 * run with a longer interval are wider. `taken` is the step that each column's cells were really recorded at.
 */
export function onAxis(grid, shown, axis) {
  const { steps } = grid;
  if (steps.length === axis.length && steps.every((step, column) => step === axis[column])) {
    return { grid: { ...grid, taken: steps }, shown };
  }
  const sources = axis.map((step) => {
    if (!(step >= steps[0] && step <= steps.at(-1))) return -1;
    const column = nearest(steps, step);
    return steps[column] > step ? column - 1 : column;
  });
  const moved = (table, blank) => {
    const result = new table.constructor(grid.names.length * axis.length);
    for (let row = 0, cell = 0; row < grid.names.length; row++) {
      for (const source of sources) result[cell++] = source < 0 ? blank : table[row * steps.length + source];
    }
    return result;
  };
  const taken = sources.map((source, column) => steps[source] ?? axis[column]);
  const [values, states] = [moved(grid.values, NaN), moved(grid.states, 0)];
  return { grid: { ...grid, steps: axis, taken, values, states }, shown: moved(shown, NaN) };
}

/** The second grid against the first, which stand on one axis: a ratio of magnitudes, else a difference. */
export function difference(first, second, names, metric) {
  const width = second.steps.length;
  const [states, shown] = [new Uint8Array(second.states.length), new Float64Array(second.states.length)];
  const against = new Float64Array(shown.fill(NaN));
  for (const name of names.filter((name) => first.rowOf.has(name) && second.rowOf.has(name))) {
    for (let column = 0; column < width; column++) {
      const [a, b] = [first.rowOf.get(name) * width + column, second.rowOf.get(name) * width + column];
      const state = first.states[a] | second.states[b];
      // A cell that was borrowed from another step would show a difference that is not there.
      if (!(first.states[a] & second.states[b] & PRESENT) || state & BORROWED) continue;
      [states[b], against[b]] = [state, first.values[a]];
      if (state & NONFINITE) continue;
      if (metric.kind !== "magnitude") shown[b] = second.values[b] - against[b];
      else shown[b] = second.values[b] === against[b] ? 1 : second.values[b] / against[b];
    }
  }
  const amounts = new Map([...first.amounts, ...second.amounts]);
  return { grid: { ...second, states, against, amounts }, shown };
}

/** Each column's place, and its two edges, on a scale of steps. A column reaches halfway to its neighbours. */
function evenLayout(axis) {
  const half = (column) => (axis[column + 1] - axis[column]) / 2;
  const last = axis.length - 1;
  return axis.map((step, column) => ({
    place: step,
    from: step - (last ? half(Math.max(0, column - 1)) : 1),
    to: step + (last ? half(Math.min(last - 1, column)) : 1),
  }));
}

/** The flight recorder's few steps would be too thin on an even scale. They are equally wide, with a gap for the rest. */
function brokenLayout(axis) {
  const gap = Math.max(1, axis.length / 20);
  let place = -1;
  return axis.map((step, column) => {
    place += step - axis[column - 1] > 1 ? 1 + gap : 1;
    return { place, from: place - 0.5, to: place + 0.5 };
  });
}

/**
 * Where steps lie across `width` pixels: `x` of any step, the `columns`, the `gaps` between them, and the `ticks`.
 * Each end reaches one interval beyond the last column, for the losses there. A lone column has no interval, so
 * `fitTo` takes the steps of a curve for it, and tells whether `x` has changed.
 */
export function stepScale(axis, width, isBroken) {
  const layout = (isBroken ? brokenLayout : evenLayout)(axis);
  const pixel = (place) => ((place - layout[0].from) * width) / (layout.at(-1).to - layout[0].from);
  const columns = layout.map(({ from, to }) => ({ from: pixel(from), to: pixel(to) }));
  const gaps = columns.slice(1).flatMap(({ from }, at) => {
    const gap = { from: columns[at].to, to: from, steps: axis[at + 1] - axis[at] - 1 };
    return isBroken && gap.steps > 0 ? gap : [];
  });

  const interval = isBroken
    ? 1
    : axis.length > 1
      ? Math.ceil((axis.at(-1) - axis[0]) / (axis.length - 1))
      : 1000;
  const steps = [axis[0] - interval, ...axis, axis.at(-1) + interval];
  const places = [0, ...layout.map(({ place }) => pixel(place)), width];
  const x = (step) => {
    const at = nearest(steps, step);
    const low = clamp(steps[at] > step ? at - 1 : at, 0, steps.length - 2);
    return (
      places[low] + ((step - steps[low]) / (steps[low + 1] - steps[low])) * (places[low + 1] - places[low])
    );
  };

  const fitTo = (shown) => {
    if (axis.length > 1 || isBroken) return false;
    const reach = shown.reduce((far, step) => Math.max(far, Math.abs(step - axis[0])), 0) + 1;
    [steps[0], steps[2]] = [axis[0] - reach, axis[0] + reach];
    return true;
  };

  const most = Math.max(2, Math.floor(width / TICK_SPACING));
  const isClear = (one, other) => Math.abs(x(one) - x(other)) >= (0.6 * width) / most;
  const fitsAll = axis.length <= most && axis.slice(1).every((step, at) => isClear(step, axis[at]));
  let ticks = fitsAll ? axis : linearTicks(axis[0], axis.at(-1), most).filter(Number.isInteger);
  if (isBroken && !fitsAll) {
    // The step that went wrong ends each stretch, so it is labelled first.
    const ends = axis.filter((step, at) => axis[at + 1] !== step + 1);
    ticks = [];
    for (const step of [...ends, ...axis]) if (ticks.every((other) => isClear(step, other))) ticks.push(step);
    ticks.sort((a, b) => a - b);
  }
  return { x, fitTo, columns, gaps, ticks, first: steps[0], last: steps.at(-1) };
}

/** A line for a difference that leaves steps out, or null. */
export function describeShared(grids) {
  const [shared, all] = [mergeSteps(grids, true).length, mergeSteps(grids, false).length];
  if (shared === all) return null;
  const [first, second] = grids.map(({ steps }) => steps.length);
  const advice = 2 * shared < Math.min(first, second) ? " Record both with the same every." : "";
  return `The runs share only ${shared} of their ${first} and ${second} sampled steps, and no other is compared.${advice}`;
}
