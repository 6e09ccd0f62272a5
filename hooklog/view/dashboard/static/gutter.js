// The left side of the heatmap: a bracket for each block, and as many names as there is room for.

import { html, layerName, note, px } from "./dom.js";
import { clamp, plural } from "./numbers.js";

const INDENT = 11;
const LINE = 13;

const indent = (blocks) => INDENT * blocks.reduce((most, { level }) => Math.max(most, level + 1), 0) + 4;

/** A folded block names the first member that is far from its siblings, whose colour alone may look ordinary. */
function oddOf(row, { panels }) {
  const { name, amount } = panels.map(({ folded }) => folded.get(row)?.odd).find(Boolean) ?? {};
  return name && `${name.slice(row.label.length + 1) || "itself"} ${amount}`;
}

const noteOf = (row, view) =>
  row.block ? (oddOf(row, view) ?? plural(row.names.length, "row")) : (view.classOf(row.label) ?? "");

export function gutterWidth(view, most) {
  const { rows, blocks } = view;
  const widths = rows.map(
    (row) => 6.7 * row.label.length + 5.9 * Math.min(row.block ? 28 : 16, noteOf(row, view).length),
  );
  return Math.min(most, indent(blocks) + 26 + widths.reduce((a, b) => Math.max(a, b), 40));
}

export function drawGutter(view, { rowHeight, top, height }, selectedRow, { onFold, onPickRow }) {
  const isVisible = (first, end) => end * rowHeight > top && first * rowHeight < top + height;
  const brackets = view.blocks
    .filter(({ first, end, folded }) => isVisible(first, end) && (folded || (end - first) * rowHeight >= 10))
    .map((block) => {
      const action = `${block.folded ? "Unfold" : "Fold"} ${block.path}`;
      return html("button", {
        class: block.folded ? "bracket folded" : "bracket",
        tabindex: -1,
        title: action,
        "aria-label": action,
        style: {
          left: px(block.level * INDENT),
          top: px(block.first * rowHeight - top),
          height: px((block.end - block.first) * rowHeight),
        },
        onclick: () => onFold([block], !block.folded),
      });
    });

  const flagged = new Set(view.panels.flatMap(({ marks }) => marks.map(({ row }) => row)));
  const stride = Math.ceil(LINE / rowHeight);
  const lineHeight = Math.max(LINE, rowHeight);
  // Where rows are thinner than text, the outermost labels would be cut in half.
  const topOf = (index) =>
    stride > 1 ? clamp((index + 0.5) * rowHeight - LINE / 2, 0, height - LINE) : index * rowHeight - top;
  const odd = [...view.rows.keys()].filter(
    (index) => view.rows[index].block && oddOf(view.rows[index], view),
  );
  const favored = [...(selectedRow < 0 ? [] : [selectedRow]), ...flagged, ...odd];
  const regular = view.rows.map((_, index) => index).filter((index) => index % stride === stride >> 1);
  const labelled = [];
  for (const index of [...favored, ...regular].filter((index) => isVisible(index, index + 1))) {
    if (labelled.every((other) => Math.abs(topOf(other) - topOf(index)) > LINE - 1)) labelled.push(index);
  }

  const left = px(indent(view.blocks));
  const labels = labelled
    .sort((a, b) => a - b)
    .map((index) => {
      const row = view.rows[index];
      const marks = {
        selected: index === selectedRow,
        flagged: flagged.has(index),
        folded: row.block,
        odd: odd.includes(index),
      };
      return html(
        "div",
        {
          class: ["label", ...Object.keys(marks).filter((mark) => marks[mark])].join(" "),
          title: row.label,
          style: { left, top: px(topOf(index)), height: px(lineHeight) },
          onclick: () => (row.block ? onFold([row.block], false) : onPickRow(index)),
        },
        layerName(row.label),
        note(noteOf(row, view)),
      );
    });
  return [brackets, labels];
}
