// Holds the user's choices, loads what they need, and hands it to the parts of the page.

import { fetchGrid, fetchRun, fetchRuns } from "./api.js";
import { Detail } from "./detail.js";
import { html, replace } from "./dom.js";
import { Findings, evidenceFor } from "./findings.js";
import { drawFlow, flowMetric } from "./flow.js";
import { Heatmap } from "./heatmap.js";
import { drawLegend } from "./legend.js";
import { Toolbar } from "./toolbar.js";
import { layerOf, makeView } from "./view.js";

export class App {
  constructor(theme) {
    this.theme = theme;
    this.choices = {
      run: "",
      other: "",
      metric: "",
      scale: null,
      relative: false,
      filter: "",
      folded: new Set(),
      tall: false,
      live: true,
    };
    this.selection = null;
    this.data = null;
    this.flow = null;
    this.turn = 0;

    const onFold = (blocks, fold) => this.fold(blocks, fold);
    this.toolbar = new Toolbar({ onChoose: (changes) => this.choose(changes), onFold });
    this.findings = new Findings((finding) => this.openFinding(finding).catch((error) => this.fail(error)));
    this.heatmap = new Heatmap({ onSelect: (cell) => this.selectCell(cell), onFold });
    this.detail = new Detail({
      onStep: (step) => this.select({ ...this.selection, step }),
      onError: (error) => this.fail(error),
    });
    this.legend = html("div", { class: "legend" });
    this.flowChart = html("section", { class: "flow", "aria-label": "Gradient flow" });
    this.alert = html("div", { class: "alert", role: "alert", hidden: true });
    this.notice = html("div", { class: "notice" }, html("p", {}, "Loading…"));
    this.noMatch = html(
      "p",
      { class: "notice", hidden: true },
      "No name or class matches the filter. Shorten or clear it.",
    );
    this.body = html(
      "main",
      { hidden: true },
      this.findings.element,
      html("div", { class: "map" }, this.noMatch, this.heatmap.element, this.legend),
      html("aside", {}, this.flowChart, this.detail.element),
    );
    this.element = html("div", { class: "app" }, this.toolbar.element, this.alert, this.notice, this.body);
  }

  /** Fetches what has changed. Of loads that overlap, only the latest has any effect. */
  async load() {
    const turn = ++this.turn;
    const unlessReplaced = async (request) => {
      const answer = await request;
      if (turn !== this.turn) throw new Error("A later load has replaced this one.");
      return answer;
    };
    this.element.setAttribute("aria-busy", "true");
    try {
      await this.loadInto(unlessReplaced);
      this.alert.hidden = true;
    } catch (error) {
      if (turn === this.turn) this.fail(error);
    }
    if (turn === this.turn) this.element.setAttribute("aria-busy", "false");
  }

  async loadInto(unlessReplaced) {
    const { choices } = this;
    const { runs: names, palette } = await unlessReplaced(fetchRuns());
    if (!names.includes(choices.run)) choices.run = names[0] ?? "";
    if (!names.includes(choices.other) || choices.other === choices.run) choices.other = "";
    this.toolbar.showRuns(names, choices);
    if (names.length === 0) {
      const advice =
        "Call hooklog.watch(model) before training, and point --logdir at the folder that it names.";
      return this.showNotice("No hooklog runs here yet", advice);
    }

    const runs = await unlessReplaced(
      Promise.all([choices.run, choices.other].filter(Boolean).map(fetchRun)),
    );
    const metrics = [
      ...new Map(runs.flatMap((run) => run.metrics).map((entry) => [entry.name, entry])).values(),
    ];
    const metric = metrics.find(({ name }) => name === choices.metric) ?? metrics[0];
    if (!metric) {
      const advice =
        'The heatmap appears after the first sampled step, if the record option has "activations" or "gradients".';
      return this.showNotice("This run has no samples yet", advice);
    }
    const gridsOf = (wanted) => unlessReplaced(Promise.all(runs.map((run) => fetchGrid(run, wanted?.name))));
    const key = JSON.stringify([metric.name, runs.map(({ name, stamp }) => [name, stamp])]);
    if (key !== this.data?.key) {
      const grids = await gridsOf(metric);
      const pair = JSON.stringify(runs.map(({ name }) => name));
      // During a refresh the earlier flow stays up, but it must never stand beside another run.
      if (pair !== this.data?.pair) this.flow = null;
      this.data = { key, pair, runs, metrics, metric, grids, palette };
      this.draw();
    }
    // After the heatmap, which should not wait for a second grid.
    if (key !== this.flow?.key || !this.alert.hidden) {
      const gradient = flowMetric(metrics, metric);
      this.flow = { key, runs, metric: gradient, grids: await gridsOf(gradient) };
      this.drawSide();
    }
  }

  draw() {
    if (!this.data) return;
    this.view = makeView(this.data, this.choices, this.theme);
    this.notice.hidden = true;
    this.body.hidden = false;
    const isEmpty = this.view.rows.length === 0;
    this.noMatch.hidden = !isEmpty;
    this.heatmap.element.hidden = this.legend.hidden = isEmpty;
    this.toolbar.showView(this.data.metrics, this.view, this.choices.filter);
    this.findings.show(this.data.runs);
    drawLegend(this.legend, this.view);
    this.heatmap.show(this.view, this.selection);
    this.drawSide();
  }

  drawSide() {
    const { view, selection } = this;
    const onSelect = (chosen) => this.select(chosen);
    if (this.flow)
      drawFlow(this.flowChart, this.flow, { view, filter: this.choices.filter, selection, onSelect });
    else replace(this.flowChart, html("h2", {}, "Gradient flow"), html("p", { class: "hint" }, "Loading…"));
    this.detail.show({ runs: this.data.runs, metric: view.metric, colors: view.colors, selection });
  }

  async choose(changes) {
    // Each metric starts on the scale that suits it.
    Object.assign(this.choices, "metric" in changes && { scale: null }, changes);
    if ("run" in changes || "other" in changes || "metric" in changes || changes.live) await this.load();
    else this.draw();
  }

  fold(blocks, fold) {
    for (const { path } of blocks) this.choices.folded[fold ? "add" : "delete"](path);
    this.draw();
  }

  selectCell(cell) {
    const layer = cell && layerOf(this.data.runs, cell.name, this.data.metric.of_parameters);
    this.select(cell && { name: cell.name, layer, step: cell.step, panel: cell.panel });
  }

  select(selection) {
    this.selection = selection;
    this.heatmap.select(selection);
    this.drawSide();
  }

  async openFinding(finding) {
    const { layer, step, panel } = finding;
    const selection = { name: layer, layer, step, panel };
    this.select(selection);
    const metric = await evidenceFor(this.data.runs[panel], finding);
    if (metric && metric !== this.data.metric.name && this.selection === selection)
      await this.choose({ metric });
    if (this.selection !== selection || !this.data) return;
    if (this.view.rowFor(selection) < 0) this.choices.filter = "";
    for (const path of this.choices.folded) {
      if (`${layer.split(":")[0]}.`.startsWith(`${path}.`)) this.choices.folded.delete(path);
    }
    this.draw();
    this.heatmap.select(selection);
  }

  showNotice(title, advice) {
    this.data = this.flow = null;
    this.body.hidden = true;
    replace(this.notice, html("h2", {}, title), html("p", {}, advice)).hidden = false;
  }

  fail(error) {
    const retry = html("button", { onclick: () => this.load() }, "Retry");
    if (this.alert.hidden || this.alert.firstChild.textContent !== error.message) {
      replace(this.alert, html("span", {}, error.message), retry).hidden = false;
    }
    // The last good picture stays, unless it is of a run other than the one now chosen.
    if (this.data?.runs[0].name !== this.choices.run) {
      this.data = this.flow = null;
      this.body.hidden = this.notice.hidden = true;
    }
  }
}
