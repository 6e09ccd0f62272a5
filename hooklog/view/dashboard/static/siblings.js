// Chooses the cells that a folded block shows. blocks.py marks those that are far from the other blocks'.

import { FAR_OFF, NONFINITE } from "./api.js";

/** For each folded row: `cells`, with one for each column or -1, and the `odd` member if there is one. */
export function foldedCells({ grid }, { rows, metric }) {
  const { states, rowOf, amounts } = grid;
  const width = grid.steps.length;

  const choose = (row) => {
    const members = row.names
      .filter((name) => rowOf.has(name))
      .map((name) => {
        const member = { name, start: rowOf.get(name) * width, present: 0, far: 0 };
        for (const state of states.subarray(member.start, member.start + width)) {
          if (state) member.present++;
          if (state & FAR_OFF) member.far++;
        }
        return member;
      });
    // While all is well one member stands for the block at every step, and the same one in every block.
    const fullest = Math.max(...members.map(({ present }) => present));
    const full = members.filter(({ present }) => 2 * present > fullest);
    const usual =
      (metric.of_parameters && full.findLast(({ name }) => name.endsWith("weight"))) || full.at(-1);
    if (metric.backward) members.reverse();
    const longest = Math.max(...members.map(({ far }) => far));
    const odd = members.find(({ far }) => 2 * far > longest);

    const cells = Int32Array.from({ length: width }, (_, column) => {
      const first = (among, bits) => among.find((member) => member && states[member.start + column] & bits);
      const shown =
        first(members, NONFINITE) ??
        first([odd], FAR_OFF) ??
        first(members, FAR_OFF) ??
        first([usual], ~0) ??
        first(members, ~0);
      return shown ? shown.start + column : -1;
    });
    return { cells, odd: odd && { name: odd.name, amount: amounts.get(odd.name) ?? "" } };
  };
  return new Map(rows.filter(({ block }) => block).map((row) => [row, choose(row)]));
}
