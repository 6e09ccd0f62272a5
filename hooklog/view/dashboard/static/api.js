// What the page asks of a run, and the form in which it keeps the answers.

import { IS_FILE, Refusal, request } from "./transport.js";

export { IS_FILE, Refusal };

// Bits of a cell's state, as in grid.py. A missing cell has none.
export const PRESENT = 1;
export const NONFINITE = 2;
export const BORROWED = 4;
export const FAR_OFF = 8;

const MOST_CACHED = 32;
const cache = new Map();

/** An answer holds for as long as the run's stamp does. A run with a `window` of steps is read from its files. */
function cached(run, route, own, parse) {
  const query = [...own, ...Object.entries(run.window ?? {})];
  const key = JSON.stringify([run.name, run.stamp, route, query]);
  const answer =
    cache.get(key) ?? request(route, [["run", run.name], ["stamp", run.stamp], ...query]).then(parse);
  answer.catch(() => cache.delete(key));
  cache.delete(key);
  cache.set(key, answer);
  if (cache.size > MOST_CACHED) cache.delete(cache.keys().next().value);
  return answer;
}

export async function fetchRuns() {
  return (await request("runs")).json();
}

export async function fetchRun(name) {
  const run = await (await request("run", [["run", name]])).json();
  const byName = (entries) => new Map(entries.map((entry) => [entry.name, entry]));
  return { ...run, name, layers: byName(run.layers), parameters: byName(run.parameters) };
}

/** One metric by name and step. A run without that metric has an empty grid. */
export async function fetchGrid(run, metric) {
  if (!run.metrics.some(({ name }) => name === metric)) {
    const [values, states] = [new Float32Array(), new Uint8Array()];
    return { names: [], rowOf: new Map(), amounts: new Map(), steps: [], values, states };
  }
  return cached(run, "grid", [["metric", metric]], async (response) => {
    const buffer = await response.arrayBuffer();
    const length = new DataView(buffer).getUint32(0, true);
    const header = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
    const { names, steps, width, amounts } = JSON.parse(header);
    const count = names.length * steps.length;
    return {
      names,
      rowOf: new Map(names.map((name, row) => [name, row])),
      amounts: new Map(amounts),
      steps,
      values: new (width === 4 ? Float32Array : Float64Array)(buffer, 4 + length, count),
      states: new Uint8Array(buffer, 4 + length + count * width, count),
    };
  });
}

/** Every scalar of these names, by tag. */
export async function fetchCurves(run, names) {
  if (run.metrics.length === 0) return new Map();
  const query = [...run.metrics.map(({ name }) => ["metric", name]), ...names.map((name) => ["name", name])];
  return cached(run, "curves", query, async (response) => {
    // NaN and the infinities arrive as strings.
    const parse = ([tag, { steps, values }]) => [tag, { steps, values: values.map(Number) }];
    return new Map(Object.entries(await response.json()).map(parse));
  });
}

const json = (response) => response.json();

export function fetchOverview(run, tag, from, to) {
  return cached(run, "overview", Object.entries({ tag, from, to }), async (response) => {
    const curve = await response.json();
    return { ...curve, values: curve.values.map(Number) };
  });
}

export const fetchChanges = (run, step) => cached(run, "changes", [["step", step]], json);

export const fetchEvidence = (run, { kind, layer, step }) =>
  cached(run, "evidence", Object.entries({ kind, layer, step }), json);

/** The `layers` and `parameters` that a pattern selects in any of the runs, and a `hint` or the `error` in it. */
export async function fetchMatches(runs, filter) {
  const ask = ({ name, stamp }) => request("matches", { run: name, stamp, filter }).then(json);
  try {
    const answers = await Promise.all(runs.map(ask));
    // A guess at what was meant gives way to a run in which the pattern matches as it stands.
    const plain = answers.filter(
      ({ hint, layers, parameters }) => !hint && layers.length + parameters.length,
    );
    const found = plain.length ? plain : answers;
    const all = (key) => new Set(found.flatMap((one) => one[key]));
    return {
      layers: all("layers"),
      parameters: all("parameters"),
      hint: found.find(({ hint }) => hint)?.hint,
    };
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { layers: new Set(), parameters: new Set(), error: error.message };
  }
}

export function fetchHistograms(run, tag) {
  return cached(run, "histograms", [["tag", tag]], json);
}
