// The heatmap: its layout, and what the mouse and the keys do on it.

import { BORROWED, NONFINITE } from "./api.js";
import { html, px, replace } from "./dom.js";
import { drawGutter, gutterWidth } from "./gutter.js";
import { clamp, formatValue, nearest, stepTicks } from "./numbers.js";
import { bandAt, bandOf, bands, gridRows, paint, standout } from "./paint.js";

const TALL_ROW = 20;
const TALLEST_ROW = 40;
const TITLE_HEIGHT = 22;
const AXIS_HEIGHT = 24;
const PANEL_GAP = 12;
const TICK_SPACING = 72;

export class Heatmap {
  /** `onSelect` gets {name, step, panel} or null; `onFold` gets blocks, and whether to fold them. */
  constructor({ onSelect, onFold }) {
    this.onSelect = onSelect;
    this.onFold = (blocks, fold) => {
      // The button that was pressed is about to be redrawn, and would take the focus with it.
      this.element.focus({ preventScroll: true });
      onFold(blocks, fold);
    };
    this.view = null;
    this.selection = null;
    this.gutter = html("div", { class: "gutter" });
    this.stage = html("div", { class: "stage" });
    this.spacer = html("div", {}, this.stage);
    this.tooltip = html("div", { class: "tooltip", role: "tooltip", hidden: true });
    this.announcer = html("div", { class: "unseen", role: "status" });
    this.element = html(
      "div",
      {
        class: "heatmap",
        tabindex: 0,
        role: "application",
        "aria-label": "Layers by step. Arrow keys move, minus folds a block and plus unfolds it.",
        onkeydown: (event) => this.press(event),
        onscroll: () => this.draw(),
      },
      this.spacer,
      this.tooltip,
      this.announcer,
    );
    new ResizeObserver(() => this.layOut()).observe(this.element);
  }

  show(view, selection) {
    [this.view, this.selection] = [view, selection];
    this.layOut();
  }

  select(selection) {
    this.selection = selection;
    if (!this.geometry) return;
    const row = this.selectedRow();
    if (row >= 0) {
      const { rowHeight, height } = this.geometry;
      const least = (row + 1) * rowHeight - height;
      this.element.scrollTop = clamp(this.element.scrollTop, least, row * rowHeight);
      const panel = this.view.panels[selection.panel] ?? this.view.panels[0];
      const cell = this.cellIn(panel, { first: row, end: row + 1 }, this.selectedColumns(panel));
      this.announcer.textContent = this.describe(panel, cell).join(", ");
    }
    this.drawSelection();
  }

  layOut() {
    const { clientWidth, clientHeight } = this.element;
    // A hidden tab has no size; the observer calls again when it gets one.
    if (!this.view?.rows.length || !clientHeight) return void (this.geometry = null);
    const { rows, panels, tall } = this.view;
    const titleHeight = panels.length > 1 ? TITLE_HEIGHT : 0;
    const room = Math.max(20, clientHeight - titleHeight - AXIS_HEIGHT);
    const rowHeight = clamp(room / rows.length, tall ? TALL_ROW : 0, TALLEST_ROW);
    const fullHeight = rowHeight * rows.length;
    const height = Math.min(room, fullHeight);
    const left = Math.round(gutterWidth(this.view, clientWidth * 0.36));
    const width = Math.floor((clientWidth - left - PANEL_GAP * (panels.length - 1)) / panels.length);
    this.geometry = { rowHeight, width, height, rowBands: bands(rows.length, fullHeight) };

    this.spacer.style.height = px(Math.floor(fullHeight + titleHeight + AXIS_HEIGHT));
    Object.assign(this.gutter.style, { width: px(left), height: px(height), marginTop: px(titleHeight) });
    this.surfaces = panels.map((panel, index) => this.makeSurface(panel, index));
    replace(
      this.stage,
      this.gutter,
      this.surfaces.map(({ element }) => element),
    );
    this.draw();
  }

  makeSurface(panel, index) {
    const { width, height } = this.geometry;
    const { steps } = panel.grid;
    const columnBands = bands(steps.length, width);
    const canvas = html("canvas");
    const overlay = html("div", { class: "overlay" });
    const under = (event) => {
      const box = canvas.getBoundingClientRect();
      const rowBand = bandAt(this.geometry.rowBands, event.clientY - box.top + this.element.scrollTop);
      return this.cellIn(panel, rowBand, bandAt(columnBands, event.clientX - box.left));
    };
    const cells = html(
      "div",
      {
        class: "cells",
        style: { height: px(height) },
        onclick: (event) => steps.length && this.onSelect({ ...under(event), panel: index }),
        onmousemove: (event) => steps.length && this.showTooltip(event, this.describe(panel, under(event))),
        onmouseleave: () => (this.tooltip.hidden = true),
      },
      canvas,
      overlay,
      steps.length === 0 && html("p", { class: "absent" }, "This run did not record this metric."),
    );
    const ticks = stepTicks(steps, Math.max(1, Math.floor(width / TICK_SPACING)))
      .map(({ step, column }) => ({ text: String(step), x: ((column + 0.5) * width) / steps.length }))
      .filter(({ text, x }) => x < width - 4 * text.length)
      .map(({ text, x }) => html("span", { style: { left: px(x) } }, text));
    const element = html(
      "div",
      { class: `panel run-${index}`, style: { width: px(width), marginLeft: px(index ? PANEL_GAP : 0) } },
      this.view.panels.length > 1 && html("h3", { class: "run-name" }, panel.run.name),
      cells,
      html("div", { class: "axis" }, index === 0 && html("b", {}, "step"), ticks),
    );
    return { element, canvas, overlay, columnBands, panel };
  }

  draw() {
    if (!this.geometry) return;
    const top = this.element.scrollTop;
    for (const { canvas, panel, columnBands } of this.surfaces) {
      paint(canvas, panel, this.view, { ...this.geometry, columnBands, top });
    }
    this.drawSelection();
  }

  drawSelection() {
    const top = this.element.scrollTop;
    const { rowBands } = this.geometry;
    const selectedRow = this.selectedRow();
    const actions = { onFold: this.onFold, onPickRow: (row) => this.moveTo(row, (column) => column) };
    replace(this.gutter, drawGutter(this.view, { ...this.geometry, top }, selectedRow, actions));
    for (const { overlay, panel, columnBands } of this.surfaces) {
      if (columnBands.length === 0) continue;
      const box = (kind, row, step) => {
        const [y, x] = [bandOf(rowBands, row), bandOf(columnBands, nearest(panel.grid.steps, step))];
        const [width, height] = [px(x.to - x.from), px(y.to - y.from)];
        return html("div", {
          class: kind,
          style: { left: px(x.from), top: px(y.from - top), width, height },
        });
      };
      const cursor = selectedRow >= 0 && box("cursor", selectedRow, this.selection.step);
      replace(
        overlay,
        panel.marks.map(({ row, step }) => box("mark", row, step)),
        cursor,
      );
    }
  }

  /** The cell that is drawn for a band of rows and columns. */
  cellIn(panel, rowBand, columns) {
    const { grid } = panel;
    const rows = this.view.rows.slice(rowBand.first, rowBand.end);
    const cell = standout(panel, this.view.scale, gridRows(grid, rows), columns);
    if (cell < 0) return { name: rows[0].names[0], step: grid.steps[columns.first], cell };
    const width = grid.steps.length;
    return { name: grid.names[Math.floor(cell / width)], step: grid.steps[cell % width], cell };
  }

  describe({ grid, shown }, { name, step, cell }) {
    const { metric, scale, relative } = this.view;
    const state = grid.states[cell];
    const lines = [name, `step ${step}`];
    if (!state) return [...lines, "no value"];
    const value = formatValue(grid.values[cell], metric);
    if (!(state & NONFINITE)) lines.push(relative ? `${value} (${scale.format(shown[cell])})` : value);
    else if (Number.isFinite(grid.values[cell]))
      lines.push("holds NaN or inf", `${value} over the finite values`);
    else lines.push(Number.isNaN(grid.values[cell]) ? "NaN or inf" : value);
    if (state & BORROWED) lines.push("from a nearby step: TensorBoard dropped this one");
    return lines;
  }

  showTooltip({ clientX, clientY }, lines) {
    replace(
      this.tooltip,
      lines.map((line) => html("div", {}, line)),
    ).hidden = false;
    const { offsetWidth, offsetHeight } = this.tooltip;
    const place = (at, size, limit) => px(at + 14 + size > limit ? Math.max(0, at - 14 - size) : at + 14);
    this.tooltip.style.left = place(clientX, offsetWidth, window.innerWidth);
    this.tooltip.style.top = place(clientY, offsetHeight, window.innerHeight);
  }

  selectedRow() {
    return this.selection ? this.view.rowFor(this.selection) : -1;
  }

  selectedColumns({ grid }) {
    const first = this.selection ? nearest(grid.steps, this.selection.step) : grid.steps.length - 1;
    return { first, end: first + 1 };
  }

  moveTo(row, moveColumn) {
    const { panels, rows } = this.view;
    const hasSteps = (panel) => panel?.grid.steps.length > 0;
    const index = hasSteps(panels[this.selection?.panel]) ? this.selection.panel : panels.findIndex(hasSteps);
    if (index < 0) return;
    const panel = panels[index];
    const column = clamp(moveColumn(this.selectedColumns(panel).first), 0, panel.grid.steps.length - 1);
    const first = clamp(row, 0, rows.length - 1);
    const cell = this.cellIn(panel, { first, end: first + 1 }, { first: column, end: column + 1 });
    this.onSelect({ ...cell, panel: index });
  }

  press(event) {
    if (!this.geometry || event.ctrlKey || event.metaKey || event.altKey) return;
    const row = this.selectedRow();
    const far = event.shiftKey ? 10 : 1;
    const move = (rows, columns) => () => this.moveTo(row < 0 ? 0 : row + rows, (column) => column + columns);
    const around = this.view.blocks.filter(({ first, end }) => first <= row && row < end);
    const unfold = () =>
      this.onFold(
        around.filter(({ folded }) => folded),
        false,
      );
    const action = {
      ArrowUp: move(-far, 0),
      ArrowDown: move(far, 0),
      ArrowLeft: move(0, -far),
      ArrowRight: move(0, far),
      PageUp: move(-10, 0),
      PageDown: move(10, 0),
      Home: move(0, -Infinity),
      End: move(0, Infinity),
      "-": () => this.onFold(around.filter(({ folded }) => !folded).slice(-1), true),
      "+": unfold,
      "=": unfold,
      Escape: () => this.onSelect(null),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
