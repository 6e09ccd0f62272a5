// The heatmap: its layout, and what the mouse and the keys do on it.

import { stepScale } from "./axis.js";
import { describeCell } from "./describe.js";
import { html, metricOptions, px, replace, setOptions } from "./dom.js";
import { drawGutter, gutterWidth } from "./gutter.js";
import { clamp, nearest, plural } from "./numbers.js";
import { bandAt, bandOf, bands, bandsOf, gridRows, paint, standout } from "./paint.js";
import { Strip } from "./strip.js";
import { zoomByDragging } from "./zoom.js";

const TALL_ROW = 20;
const TALLEST_ROW = 40;
const TITLE_HEIGHT = 22;
const CURVE_MENU = 128;
const STRIP_GAP = 6;
const AXIS_HEIGHT = 24;
const PANEL_GAP = 12;
const WIDE_GAP = 56;

export class Heatmap {
  /** `onChoose` gets the choices that changed; `onFold` gets blocks, and whether to fold them. */
  constructor({ onChoose, onFold, onError }) {
    this.onChoose = onChoose;
    this.strip = new Strip({
      onRescale: () => this.draw(),
      onPick: (step, panel) => onChoose({ name: "", step, panel, changes: true }),
      onHover: (event, lines) => (event ? this.showTooltip(event, lines) : (this.tooltip.hidden = true)),
      onError,
    });
    this.curve = html("select", {
      "aria-label": "Curve",
      onchange: () => onChoose({ curve: this.curve.value }),
      onkeydown: (event) => event.stopPropagation(),
    });
    this.corner = html("div", { class: "corner" }, this.curve);
    this.onFold = (blocks, fold) => {
      // The button that was pressed is about to be redrawn, and would take the focus with it.
      this.element.focus({ preventScroll: true });
      onFold(blocks, fold);
    };
    this.gutter = html("div", { class: "gutter" });
    this.panels = html("div", { class: "panels" });
    this.stage = html("div", { class: "stage" }, html("div", {}, this.corner, this.gutter), this.panels);
    this.spacer = html("div", {}, this.stage);
    this.tooltip = html("div", { class: "tooltip", role: "tooltip", hidden: true });
    this.announcer = html("div", { class: "unseen", role: "status" });
    this.element = html(
      "div",
      {
        class: "heatmap",
        tabindex: 0,
        role: "application",
        "aria-label":
          "Layers by step. Arrow keys move, minus folds a block and plus unfolds it. Enter lists what changed.",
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
    this.tooltip.hidden = true;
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
      const isRecorded = this.view.axis.includes(selection.step);
      const lines = describeCell(this.view, panel, isRecorded ? cell : { ...selection, cell: -1 });
      this.announcer.textContent = lines.join(", ");
    }
    this.drawSelection();
  }

  layOut() {
    const { clientWidth, clientHeight } = this.element;
    // A hidden tab has no size; the observer calls again when it gets one.
    if (!this.view?.rows.length || !this.view.axis.length || !clientHeight)
      return void (this.geometry = null);
    const { rows, panels, tall, axis, curve, curves } = this.view;
    const stripHeight = curve ? clamp(Math.round(clientHeight / 9), 40, 72) : 0;
    const titleHeight = (panels[0].title ? TITLE_HEIGHT : 0) + (curve ? stripHeight + STRIP_GAP : 0);
    const room = Math.max(20, clientHeight - titleHeight - AXIS_HEIGHT);
    const rowHeight = clamp(room / rows.length, tall ? TALL_ROW : 0, TALLEST_ROW);
    const fullHeight = rowHeight * rows.length;
    const height = Math.min(room, fullHeight);
    const left = Math.round(Math.max(curve ? CURVE_MENU : 0, gutterWidth(this.view, clientWidth * 0.36)));
    const width = Math.floor((clientWidth - left - PANEL_GAP * (panels.length - 1)) / panels.length);
    this.geometry = { rowHeight, width, height, stripHeight, rowBands: bands(rows.length, fullHeight) };
    this.steps = stepScale(axis, width, this.view.metric.when === "incident");

    this.spacer.style.height = px(Math.floor(fullHeight + titleHeight + AXIS_HEIGHT));
    Object.assign(this.gutter.style, { width: px(left), height: px(height) });
    Object.assign(this.corner.style, { width: px(left), height: px(titleHeight) });
    setOptions(this.curve, metricOptions(curves), curve?.name ?? "");
    Object.assign(this.curve, { hidden: !curve, title: curve?.meaning ?? "" });
    this.surfaces = panels.map((panel, index) => this.makeSurface(panel, index));
    replace(
      this.panels,
      this.surfaces.map(({ element }) => element),
    );
    if (curve) this.strip.show(this.surfaces, this.view, this.steps, stripHeight);
    this.draw();
  }

  makeSurface(panel, index) {
    const { width, height, stripHeight } = this.geometry;
    const { steps } = panel.grid;
    const columnBands = bandsOf(this.steps.columns);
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
        onclick: (event) => this.pick(under(event), index),
        onmousemove: (event) => this.showTooltip(event, describeCell(this.view, panel, under(event))),
        onmouseleave: () => (this.tooltip.hidden = true),
      },
      canvas,
      overlay,
      panel.isAbsent && html("p", { class: "absent" }, "This run did not record this metric."),
    );
    const ticks = this.steps.ticks
      .filter((step) => this.steps.x(step) < width - 4 * String(step).length)
      .map((step) => html("span", { style: { left: px(this.steps.x(step)) } }, String(step)));
    const strip = html("div", { class: "strip", hidden: !stripHeight, style: { height: px(stripHeight) } });
    const gaps = this.steps.gaps.map(({ from, to, steps }) =>
      html(
        "div",
        {
          class: to - from < WIDE_GAP ? "gap narrow" : "gap",
          style: { left: px(from), width: px(to - from), height: px(height) },
        },
        `${plural(steps, "step")} not shown`,
      ),
    );
    const guide = html("div", { class: "guide", hidden: true });
    const element = html(
      "div",
      { class: `panel run-${index}`, style: { width: px(width), marginLeft: px(index ? PANEL_GAP : 0) } },
      panel.title &&
        html("h3", { class: this.view.isDifference ? "" : "run-name", title: panel.fullTitle }, panel.title),
      html("div", { class: "plots" }, strip, cells, gaps, guide),
      html("div", { class: "axis" }, index === 0 && html("b", {}, "step"), ticks),
    );
    zoomByDragging(element, (left, right) =>
      this.onChoose({
        from: steps[bandAt(columnBands, left).first],
        to: steps[bandAt(columnBands, right).end - 1],
      }),
    );
    return { element, canvas, overlay, strip, guide, columnBands, panel };
  }

  pick({ name, step }, panel, gesture) {
    // The list of changes belongs to one step, and takes a while to work out.
    this.onChoose({ name, step, panel, ...(step !== this.selection?.step && { changes: false }) }, gesture);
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
    const { axis } = this.view;
    const isInSight = (step) => step >= this.steps.first && step <= this.steps.last;
    for (const { overlay, guide, panel, columnBands } of this.surfaces) {
      // A step with no column of its own stands between two, and must not be taken for either.
      const box = (kind, row, step) => {
        const [column, place] = [axis.indexOf(step), this.steps.x(step)];
        const [y, x] = [
          bandOf(rowBands, row),
          column < 0 ? { from: place, to: place } : bandOf(columnBands, column),
        ];
        const [width, height] = [px(x.to - x.from), px(y.to - y.from)];
        return html("div", {
          class: kind,
          style: { left: px(x.from), top: px(y.from - top), width, height },
        });
      };
      const step = this.selection?.step;
      const hasCursor =
        selectedRow >= 0 && !panel.isAbsent && axis.includes(step) && panel.grid.taken.includes(step);
      guide.hidden = !(this.selection && isInSight(step));
      if (!guide.hidden) {
        Object.assign(guide.style, {
          left: px(this.steps.x(step)),
          height: hasCursor ? px(this.geometry.stripHeight) : "",
        });
      }
      replace(
        overlay,
        panel.marks.filter(({ step }) => isInSight(step)).map(({ row, step }) => box("mark", row, step)),
        hasCursor && box("cursor", selectedRow, step),
      );
    }
  }

  /** The cell that is drawn for a band of rows and columns. */
  cellIn(panel, rowBand, columns) {
    const { grid } = panel;
    const rows = this.view.rows.slice(rowBand.first, rowBand.end);
    const cell = standout(panel, this.view.scale, gridRows(panel, rows), columns);
    if (cell < 0) return { name: rows[0].names[0], step: grid.taken[columns.first], cell };
    const width = grid.steps.length;
    return { name: grid.names[Math.floor(cell / width)], step: grid.taken[cell % width], cell };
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
    const hasSteps = (panel) => panel && !panel.isAbsent;
    const index = hasSteps(panels[this.selection?.panel]) ? this.selection.panel : panels.findIndex(hasSteps);
    if (index < 0) return;
    const panel = panels[index];
    const column = clamp(moveColumn(this.selectedColumns(panel).first), 0, panel.grid.steps.length - 1);
    const first = clamp(row, 0, rows.length - 1);
    const cell = this.cellIn(panel, { first, end: first + 1 }, { first: column, end: column + 1 });
    // The axis's step, or a key could never leave a cell that is several columns wide.
    this.pick({ name: cell.name, step: panel.grid.steps[column] }, index, "keys");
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
      Enter: () => this.selection && this.onChoose({ changes: true }),
      Escape: () => this.onChoose({ step: null }),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
