// Talks to plugin.py. Addresses are relative, which is all that --path_prefix needs.

// Bits of a cell's state, as in grid.py. A missing cell has none.
export const PRESENT = 1;
export const NONFINITE = 2;
export const BORROWED = 4;

const MOST_CACHED = 32;
const cache = new Map();

class Refusal extends Error {}

async function request(route, query = []) {
  let response;
  try {
    response = await fetch(`./${route}?${new URLSearchParams(query)}`);
  } catch {
    throw new Error("TensorBoard does not answer. Start it again, then press Retry.");
  }
  if (response.status === 400) throw new Refusal(await response.text());
  if (!response.ok) {
    throw new Error(`TensorBoard answered with status ${response.status}. Its terminal shows the reason.`);
  }
  return response;
}

/** An answer holds for as long as the run's stamp does. */
function cached(run, route, query, parse) {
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
    return { names: [], rowOf: new Map(), steps: [], values: new Float32Array(), states: new Uint8Array() };
  }
  return cached(run, "grid", [["metric", metric]], async (response) => {
    const buffer = await response.arrayBuffer();
    const length = new DataView(buffer).getUint32(0, true);
    const { names, steps, width } = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, length)));
    const count = names.length * steps.length;
    return {
      names,
      rowOf: new Map(names.map((name, row) => [name, row])),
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

/** The `layers` and `parameters` that a pattern selects in any of the runs, or the `error` in it. */
export async function fetchMatches(runs, filter) {
  const ask = ({ name, stamp }) => request("matches", { run: name, stamp, filter }).then(json);
  try {
    const found = await Promise.all(runs.map(ask));
    const all = (key) => new Set(found.flatMap((one) => one[key]));
    return { layers: all("layers"), parameters: all("parameters") };
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { layers: new Set(), parameters: new Set(), error: error.message };
  }
}

export function fetchHistograms(run, tag) {
  return cached(run, "histograms", [["tag", tag]], json);
}
