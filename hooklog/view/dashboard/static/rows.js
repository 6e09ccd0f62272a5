// Which rows the heatmap has: names merged across runs, filtered, and folded by block.

/** One order for several runs. A name that only a later run has follows its predecessor there. */
export function mergeNames(lists) {
  return lists.reduce((merged, names) => {
    const followers = new Map([null, ...merged].map((name) => [name, []]));
    let anchor = null;
    for (const name of names) {
      if (followers.has(name)) anchor = name;
      else followers.get(anchor).push(name);
    }
    return [...followers].flatMap(([name, after]) => (name === null ? after : [name, ...after]));
  }, []);
}

/** A glob, `re:` or `type:`, as the include option takes them. The server matches those with include's own code. */
export const isPattern = (filter) => /^\s*(re|type):|[*?[]/.test(filter);

/** The names in which, or in whose class, every word of the filter occurs. */
export function filterNames(names, filter, classOf) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  return names.filter((name) => {
    const text = `${name} ${classOf(name) ?? ""}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

/**
 * A block is two or more neighbours under one dotted path, all of them `isRepeated`. A folded one is a single row.
 * Gives `rows` of {label, names, block?} and `blocks` of {path, level, first, end, folded}, outermost first.
 */
export function foldRows(names, folded, isRepeated) {
  const paths = names.map((name) => name.split(":")[0].split("."));
  const rows = [];
  const blocks = [];

  function addRange(start, stop, depth, level) {
    for (let from = start, to; from < stop; from = to) {
      const segment = paths[from][depth];
      to = from + 1;
      while (segment !== undefined && to < stop && paths[to][depth] === segment) to++;
      if (to - from === 1) rows.push({ label: names[from], names: [names[from]] });
      else addBlock(from, to, depth + 1, level);
    }
  }

  function addBlock(from, to, depth, level) {
    const members = paths.slice(from, to);
    const isShared = (at) => at < members[0].length && members.every((path) => path[at] === members[0][at]);
    while (isShared(depth)) depth++;
    // One row would say nothing of the whole model, or of layers that have no kin to be held against.
    if (to - from === names.length || !names.slice(from, to).every(isRepeated))
      return addRange(from, to, depth, level);
    const path = members[0].slice(0, depth).join(".");
    const block = { path, level, first: rows.length, folded: folded.has(path) };
    blocks.push(block);
    if (block.folded) rows.push({ label: path, names: names.slice(from, to), block });
    else addRange(from, to, depth, level + 1);
    block.end = rows.length;
  }

  addRange(0, names.length, 0, 0);
  return { rows, blocks };
}

/** The open blocks that lie deepest, which the Fold button closes. */
export function innermostOpen(blocks) {
  const open = blocks.filter((block) => !block.folded);
  const level = Math.max(...open.map((block) => block.level));
  return open.filter((block) => block.level === level);
}
