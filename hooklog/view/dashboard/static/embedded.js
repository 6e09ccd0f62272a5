// Answers the page's questions from the contents of its own file, in place of transport.js. view/page writes them.

export const IS_FILE = true;

export class Refusal extends Error {}

// The codes of values, as in page/grids.py.
const [INFINITE, NAN, FIRST_FINITE, LEAST_EXPONENT, MANTISSAS] = [1, 2, 3, -330, 900];

async function unpack() {
  const text = atob(document.getElementById("contents").textContent);
  const packed = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  let offset = 4 + new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, offset - 4)));
  const grids = header.grids.map((grid) => {
    const cells = new Uint8Array(buffer, offset, 4 * grid.names.length * grid.steps.length);
    offset += cells.length;
    return [grid.metric, { ...grid, cells }];
  });
  const lists = ["overview", "changes", "histograms"].map((key) => [key, new Map(header[key])]);
  return { ...header, ...Object.fromEntries(lists), grids: new Map(grids) };
}

export const contents = unpack();

function decode(code) {
  const size = Math.abs(code);
  if (size < FIRST_FINITE) return size === NAN ? NaN : size === INFINITE ? code * Infinity : 0;
  const [exponent, mantissa] = [
    Math.floor((size - FIRST_FINITE) / MANTISSAS),
    (size - FIRST_FINITE) % MANTISSAS,
  ];
  return Math.sign(code) * (mantissa + 100) * 10 ** (exponent + LEAST_EXPONENT);
}

function cellsOf(grid) {
  const { cells } = grid;
  const count = cells.length / 4;
  let code = 0;
  grid.values ??= new Float64Array(count).map((_, at) => {
    const move = cells[at] | (cells[count + at] << 8) | (cells[2 * count + at] << 16);
    code += (move >>> 1) ^ -(move & 1);
    return grid.indices ? code : decode(code);
  });
  return { values: grid.values, states: cells.subarray(3 * count) };
}

/** Looser than include's own matching, which needs Python: a `*` stands for anything, anywhere in a name. */
function testOf(filter) {
  if (filter.startsWith("type:")) {
    const wanted = filter.slice(5).trim().split(".").at(-1).toLowerCase();
    return (layer) => layer.class_name?.toLowerCase() === wanted;
  }
  const wildcards = { "**.": ".*", "**": ".*", "*": ".*", "?": ".", "[!": "[^" };
  const glob = filter.replace(/\*\*\.?|\[!|[*?.+^${}()|\\]/g, (mark) => wildcards[mark] ?? `\\${mark}`);
  try {
    const pattern = new RegExp(filter.startsWith("re:") ? filter.slice(3).trim() : glob);
    return ({ name }) => pattern.test(name);
  } catch (error) {
    throw new Refusal(`The filter is no pattern: ${error.message}.`);
  }
}

const ROUTES = {
  runs: ({ runs }) => runs,
  run: ({ run }) => run,

  grid({ grids }, query) {
    const grid = grids.get(query.get("metric"));
    const { names, steps, amounts } = grid;
    const header = new TextEncoder().encode(JSON.stringify({ names, steps, amounts, width: 8 }));
    const padding = " ".repeat(7 - ((header.length + 3) % 8));
    const { values, states } = cellsOf(grid);
    return new Blob([Uint32Array.of(header.length + padding.length), header, padding, values, states]);
  },

  curves({ grids }, query) {
    const curves = [...grids].flatMap(([metric, grid]) =>
      query.getAll("name").flatMap((name) => {
        const start = grid.names.indexOf(name) * grid.steps.length;
        if (start < 0) return [];
        const { values, states } = cellsOf(grid);
        const columns = [...grid.steps.keys()].filter((column) => states[start + column]);
        const [steps, own] = [
          columns.map((at) => grid.steps[at]),
          columns.map((at) => String(values[start + at])),
        ];
        return steps.length ? [[`${metric}/${name}`, { steps, values: own }]] : [];
      }),
    );
    return Object.fromEntries(curves);
  },

  histograms({ histograms }, query) {
    const found = histograms.get(query.get("tag"));
    if (!found) return { absence: "To stay small, this file leaves out this layer's histograms." };
    const bucketsOf = (edges, at) =>
      found.counts[at].map((count, bin) => [edges[bin], edges[bin + 1], count].map(Number));
    return { steps: found.steps, buckets: found.edges.map(bucketsOf) };
  },

  overview({ overview }, query) {
    const { steps, values } = overview.get(query.get("tag"));
    const isInside = (_, at) =>
      steps[at] >= Number(query.get("from")) && steps[at] <= Number(query.get("to"));
    return { steps: steps.filter(isInside), values: values.filter(isInside) };
  },

  changes({ changes }, query) {
    const step = Number(query.get("step"));
    const summary = `This file has no ranking for this step. hooklog report RUN --step ${step} gives it.`;
    return changes.get(step) ?? { step, summary, ranked: [], origin: null };
  },

  evidence: ({ evidence }, query) =>
    evidence.find(([kind, layer]) => kind === query.get("kind") && layer === query.get("layer"))[2],

  matches({ run }, query) {
    const test = testOf(query.get("filter").trim());
    const layers = new Set(run.layers.filter(test).map(({ name }) => name));
    const parameters = run.parameters.filter((entry) => layers.has(entry.layer) || test(entry));
    return { layers: [...layers], parameters: parameters.map(({ name }) => name) };
  },
};

export async function request(route, query = []) {
  const answer = ROUTES[route](await contents, new URLSearchParams(query));
  return new Response(answer instanceof Blob ? answer : JSON.stringify(answer));
}
