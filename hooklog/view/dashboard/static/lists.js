// Small helpers for lists.

/** The last item of each key, at the place of the first. */
export const uniqueBy = (items, key) => [...new Map(items.map((item) => [item[key], item])).values()];

export function groupBy(items, keyOf) {
  const groups = new Map(items.map((item) => [keyOf(item), []]));
  for (const item of items) groups.get(keyOf(item)).push(item);
  return groups;
}

/** What the first of the runs that knows a layer or parameter says of it. */
export const partOf = (runs, table, name) => runs.map((run) => run[table].get(name)).find(Boolean);

const LONGEST_LABEL = 22;

/** Short forms of long names that still tell them apart. Runs of a sweep differ at the end, so the start is cut. */
export function shortNames(names) {
  return names.map((name) => {
    const others = names.filter((other) => other !== name);
    const starts = [...name.matchAll(/[^\p{L}\p{N}.=]+|^/gu)].map((gap) => gap.index + gap[0].length);
    const isOwn = (start) => !others.some((other) => other.endsWith(name.slice(start)));
    const fitting = Math.max(0, name.length - LONGEST_LABEL);
    const inSight = starts.find((start) => start >= fitting && start < name.length - 4) ?? fitting;
    const start = [inSight, ...starts.filter((start) => start < inSight).reverse()].find(isOwn) ?? 0;
    return start > 1 ? `…${name.slice(start)}` : name;
  });
}
