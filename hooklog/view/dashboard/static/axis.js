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
  return { grid: { ...second, states, against }, shown };
}

/** Where steps lie between equally wide columns. Each end reaches one interval beyond the last column. */
export function stepScale(axis, width) {
  const gap = axis.length > 1 ? (axis.at(-1) - axis[0]) / (axis.length - 1) : 1000;
  const steps = [axis[0] - Math.ceil(gap), ...axis, axis.at(-1) + Math.ceil(gap)];
  const places = [0, ...axis.map((_, column) => ((column + 0.5) * width) / axis.length), width];
  const x = (step) => {
    const at = nearest(steps, step);
    const low = clamp(steps[at] > step ? at - 1 : at, 0, steps.length - 2);
    return (
      places[low] + ((step - steps[low]) / (steps[low + 1] - steps[low])) * (places[low + 1] - places[low])
    );
  };
  // Ticks stand at round steps, unless the columns are too uneven for that.
  const most = Math.max(1, Math.floor(width / TICK_SPACING));
  const round = axis.length > most ? linearTicks(axis[0], axis.at(-1), most) : [];
  const least = Math.max(width / axis.length, (0.6 * width) / most) - 1e-6;
  const isSpread = round.length > 1 && round.slice(1).every((step, at) => x(step) - x(round[at]) >= least);
  const ticks = isSpread ? round : axis.filter((_, column) => column % Math.ceil(axis.length / most) === 0);
  return { x, ticks, first: steps[0], last: steps.at(-1) };
}
