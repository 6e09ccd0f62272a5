// Chooses the cell that a folded block shows: the one least like its siblings at that step.

import { NONFINITE } from "./api.js";
import { groupBy } from "./lists.js";
import { median } from "./numbers.js";

const LEAST_KIN = 3;
// Members of one block may differ by design, so that counts for less than differing from the same layer of others.
const WITHIN_BLOCK = 0.3;
const NAMED_FACTOR = 10;

/** For each folded row: `cells`, with one for each column or -1, and the `odd` member if there is a clear one. */
export function foldedCells({ grid, shown }, { rows, names, scale, metric }) {
  const folded = rows.filter(({ block }) => block);
  if (folded.length === 0) return new Map();
  const width = grid.steps.length;
  const places = Float32Array.from(shown, (value) => (Number.isNaN(value) ? NaN : scale.reach(value)));
  const starts = (members) =>
    members.filter((name) => grid.rowOf.has(name)).map((name) => grid.rowOf.get(name) * width);
  const middles = (table, members) => {
    const own = starts(members);
    return grid.steps.map((_, column) =>
      median(own.map((start) => table[start + column]).filter((value) => !Number.isNaN(value))),
    );
  };
  const roleOf = (name) => name.replace(/(?<![^.])\d+(?![^.:])/g, "*");
  const kin = groupBy(names, roleOf);
  const usualOfRole = new Map(
    [...kin]
      .filter(([, members]) => members.length >= LEAST_KIN)
      .map(([role, members]) => [role, middles(places, members)]),
  );

  const choose = (row) => {
    const usualInBlock = middles(places, row.names);
    const [cells, scores] = [new Int32Array(width).fill(-1), new Float32Array(width).fill(-1)];
    let oddest = null;
    for (const name of row.names.filter((name) => grid.rowOf.has(name))) {
      const [start, usual] = [grid.rowOf.get(name) * width, usualOfRole.get(roleOf(name)) ?? usualInBlock];
      for (let column = 0; column < width; column++) {
        const [cell, place] = [start + column, places[start + column]];
        if (!grid.states[cell]) continue;
        const apart = Math.abs(place - usual[column]);
        const score =
          grid.states[cell] & NONFINITE
            ? Infinity
            : apart +
              WITHIN_BLOCK * Math.abs(place - usualInBlock[column]) +
              1e-3 * Math.abs(place - scale.typical);
        if (score > scores[column]) [cells[column], scores[column]] = [cell, score];
        if (shown[cell] > 0 && apart > (oddest?.apart ?? 0)) oddest = { name, apart, cell, column };
      }
    }
    if (!oddest || metric.kind !== "magnitude") return { cells };
    const siblings = usualOfRole.has(roleOf(oddest.name)) ? kin.get(roleOf(oddest.name)) : row.names;
    const others = starts(siblings.filter((name) => name !== oddest.name));
    const factor =
      shown[oddest.cell] /
      median(others.map((start) => shown[start + oddest.column]).filter((value) => value > 0));
    return { cells, odd: Math.max(factor, 1 / factor) >= NAMED_FACTOR && { name: oddest.name, factor } };
  };
  return new Map(folded.map((row) => [row, choose(row)]));
}
