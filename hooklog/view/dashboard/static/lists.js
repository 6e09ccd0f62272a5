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
