// What the tooltip, and a screen reader, say of a cell.

import { BORROWED, NONFINITE } from "./api.js";
import { formatValue } from "./numbers.js";

export function describeCell({ metric, scale, relative, runs }, { grid, shown }, { name, step, cell }) {
  const state = grid.states[cell];
  const lines = [name, `step ${step}`];
  if (!state) return [...lines, "no value"];
  const value = formatValue(grid.values[cell], metric);
  if (grid.against) {
    const sides = [
      `${runs[0].label}: ${formatValue(grid.against[cell], metric)}`,
      `${runs[1].label}: ${value}`,
    ];
    return [...lines, state & NONFINITE ? "NaN or inf" : scale.format(shown[cell]), ...sides];
  }
  if (!(state & NONFINITE)) lines.push(relative ? `${value} (${scale.format(shown[cell])})` : value);
  else if (Number.isFinite(grid.values[cell]))
    lines.push("holds NaN or inf", `${value} over the finite values`);
  else lines.push(Number.isNaN(grid.values[cell]) ? "NaN or inf" : value);
  if (state & BORROWED) lines.push("from a nearby step: TensorBoard dropped this one");
  return lines;
}
