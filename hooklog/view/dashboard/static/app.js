// Holds the user's choices, loads what they need, and hands it to the parts of the page.

import { drawAbout } from "./about.js";
import { NO_SELECTION, onAddressChange, readAddress, writeAddress } from "./address.js";
import { fetchEvidence, fetchGrid, fetchMatches, fetchRun, fetchRuns } from "./api.js";
import { Changes } from "./changes.js";
import { Detail } from "./detail.js";
import { heading, hint, html, replace } from "./dom.js";
import { Exact } from "./exact.js";
import { Findings } from "./findings.js";
import { drawFlow, flowMetric } from "./flow.js";
import { Heatmap } from "./heatmap.js";
import { drawLegend } from "./legend.js";
import { shortNames, uniqueBy } from "./lists.js";
import { nearest } from "./numbers.js";
import { Ranges } from "./ranges.js";
import { isPattern } from "./rows.js";
import { Toolbar } from "./toolbar.js";
import { layerOf, makeView } from "./view.js";

const NO_MATCH = "No name or class matches the filter. Shorten or clear it.";
const ZOOMED_COLUMNS = 10;
const SELECTING = Object.keys(NO_SELECTION);
// A range of colours that suits one picture would blot out the next.
const RESCALING = ["metric", "relative", "difference"];

export class App {
  constructor(theme) {
    Object.assign(this, { theme, choices: readAddress(), live: true, turn: 0 });
    Object.assign(this, { data: null, flow: null, matches: null, exact: new Exact() });

    const onChoose = (changes, gesture) => this.choose(changes, gesture);
    const onFold = (blocks, fold) => this.fold(blocks, fold);
    const onError = (error) => this.fail(error);
    const onLive = (live) => (this.live = live) && this.load();
    this.toolbar = new Toolbar({ onChoose, onFold, onLive });
    this.findings = new Findings((finding) => this.openFinding(finding).catch(onError));
    this.heatmap = new Heatmap({ onChoose, onFold, onError });
    this.ranges = new Ranges(onChoose);
    this.changes = new Changes({ onOpen: (cell) => this.reveal(cell), onError });
    this.detail = new Detail({ onStep: (step) => this.choose({ step }), onError });
    this.legend = html("div", { class: "legend" });
    this.flowChart = html("section", { class: "flow", "aria-label": "Gradient flow" });
    this.alert = html("div", { class: "alert", role: "alert", hidden: true });
    this.notice = html("div", { class: "notice" }, html("p", {}, "Loading…"));
    this.noMatch = html("p", { class: "notice", hidden: true });
    this.remark = html("p", { class: "remark", "aria-live": "polite", hidden: true });
    this.caveats = html("div", { class: "caveats" });
    this.about = html("section", { class: "about", "aria-label": "About the run" });
    this.body = html(
      "main",
      { hidden: true },
      this.findings.element,
      html(
        "div",
        { class: "map" },
        this.caveats,
        this.remark,
        this.noMatch,
        this.heatmap.element,
        this.legend,
        this.ranges.element,
      ),
      html(
        "aside",
        {},
        this.findings.advice,
        this.changes.element,
        this.flowChart,
        this.detail.element,
        this.about,
      ),
    );
    this.element = html("div", { class: "app" }, this.toolbar.element, this.alert, this.notice, this.body);
    onAddressChange(() => {
      [this.choices, this.gesture, this.remark.hidden] = [readAddress(), null, true];
      this.load(true);
    });
  }

  get selection() {
    const { name, step, panel } = this.choices;
    return step === null ? null : { name, layer: layerOf(this.data.runs, name), step, panel };
  }

  /** Changes of one `gesture` in a row, such as typing or a held key, are one step for Back. */
  async choose(changes, gesture = null) {
    const differs = (key) => key in changes && changes[key] !== this.choices[key];
    const mustLoad =
      ["run", "other", "metric"].some(differs) || (differs("filter") && isPattern(changes.filter));
    const isNewZoom = ["from", "to"].some(differs);
    const resets = [
      RESCALING.some(differs) && { low: null, high: null },
      // Each metric starts on the scale that suits it.
      differs("metric") && { scale: "" },
      differs("run") && { from: null, to: null, finding: "" },
      changes.step === null && NO_SELECTION,
    ];
    this.choices = Object.assign({ ...this.choices }, ...resets, changes);
    writeAddress(this.choices, !gesture || gesture !== this.gesture);
    [this.gesture, this.remark.hidden] = [gesture, true];
    if (mustLoad) await this.load(true);
    else if (Object.keys(changes).every((key) => SELECTING.includes(key))) this.drawSelection();
    else this.draw();
    if (isNewZoom && !mustLoad) await this.loadExact().catch((error) => this.fail(error));
  }

  async loadExact() {
    const { data, choices } = this;
    const isNew = data && (await this.exact.load(data, choices, flowMetric(data.metrics, data.metric)));
    if (!isNew || !this.data) return;
    if (this.exact.of(this.data, this.choices).grids || this.view.isExact) this.draw();
    else this.drawCaveats();
  }

  /** Fetches what has changed. Of loads that overlap, only the latest has any effect. */
  async load(mustDraw = false) {
    const turn = ++this.turn;
    this.mustDraw ||= mustDraw;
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
    const { runs: names, palette, kinds } = await unlessReplaced(fetchRuns());
    this.choices.run ||= names[0] ?? "";
    const { run, other } = this.choices;
    const wanted = [...new Set([run, other].filter(Boolean))];
    this.toolbar.showRuns(names, this.choices);
    const gone = wanted.find((name) => !names.includes(name));
    if (gone !== undefined) {
      const advice =
        "It has been deleted or moved, or TensorBoard is still loading it. Choose another run, or wait.";
      return this.showNotice(`The run ${gone} is not here`, advice);
    }
    if (names.length === 0) {
      const advice =
        "Call hooklog.watch(model) before training, and point --logdir at the folder that it names.";
      return this.showNotice("No hooklog runs here yet", advice);
    }

    const labels = shortNames(wanted);
    const fetched = await unlessReplaced(Promise.all(wanted.map(fetchRun)));
    const runs = fetched.map((run, at) => ({ ...run, label: labels[at] }));
    const metrics = uniqueBy(
      runs.flatMap((run) => run.metrics),
      "name",
    );
    const metric = metrics.find(({ name }) => name === this.choices.metric) ?? metrics[0];
    if (!metric) {
      const advice =
        'The heatmap appears after the first sampled step, if the record option has "activations" or "gradients".';
      const found = runs[0].findings.map(({ step, message }) => `Step ${step}: ${message}`);
      return this.showNotice("This run has no samples yet", advice, ...found);
    }
    const gridsOf = (wanted) => unlessReplaced(Promise.all(runs.map((run) => fetchGrid(run, wanted?.name))));
    const key = JSON.stringify([metric.name, runs.map(({ name, stamp }) => [name, stamp])]);
    if (key !== this.data?.key || this.mustDraw) {
      const [grids, { filter }] = [await gridsOf(metric), this.choices];
      this.matches = isPattern(filter) ? await unlessReplaced(fetchMatches(runs, filter)) : null;
      const pair = JSON.stringify(wanted);
      // During a refresh the earlier flow stays up, but it must never stand beside another run.
      if (pair !== this.data?.pair) this.flow = null;
      [this.data, this.mustDraw] = [{ key, pair, runs, metrics, metric, grids, palette, kinds }, false];
      this.dropStrays();
      this.draw();
    }
    // After the heatmap, which should not wait for a second grid.
    if (key !== this.flow?.key || !this.alert.hidden) {
      const gradient = flowMetric(metrics, metric);
      this.flow = { key, runs, metric: gradient, grids: await gridsOf(gradient) };
      this.drawSide();
    }
    await this.loadExact();
  }

  /** Forgets a selection or fold of layers that the chosen runs lack. */
  dropStrays() {
    const { name, folded } = this.choices;
    const names = this.data.runs.flatMap((run) => [...run.layers.keys(), ...run.parameters.keys()]);
    this.choices.folded = folded.filter((path) => names.some((known) => known.startsWith(path)));
    const has = (run) =>
      run.layers.has(name) || run.parameters.has(name) || run.findings.some(({ layer }) => layer === name);
    if (name && !this.data.runs.some(has)) Object.assign(this.choices, NO_SELECTION);
    writeAddress(this.choices, false);
  }

  draw() {
    if (!this.data) return;
    const matches = isPattern(this.choices.filter) ? this.matches : null;
    const exact = this.exact.of(this.data, this.choices).grids;
    this.view = makeView(this.data, this.choices, { matches, theme: this.theme, exact });
    this.notice.hidden = true;
    this.body.hidden = false;
    const noSteps =
      this.view.axis.length === 0 && "No step to show: these runs have none in common, or none in the zoom.";
    const hasRows = this.view.rows.length > 0;
    const obstacle = matches?.error || (!hasRows && `${NO_MATCH} ${matches?.hint ?? ""}`) || noSteps;
    this.drawCaveats();
    replace(this.noMatch, obstacle).hidden = !obstacle;
    this.heatmap.element.hidden = this.legend.hidden = Boolean(obstacle);
    this.toolbar.showView(this.data.metrics, this.view, this.choices);
    this.ranges.show(this.choices, this.view.metric);
    this.findings.show(this.data.runs, this.data.kinds);
    drawLegend(this.legend, this.view);
    drawAbout(this.about, this.data.runs);
    this.heatmap.show(this.view, this.selection);
    this.drawSide();
  }

  /** What the picture leaves out, or guesses. */
  drawCaveats() {
    const { data, view, choices } = this;
    const guess = isPattern(choices.filter) && view.rows.length > 0 && this.matches?.hint;
    const caveats = [data.runs[0].caveat, this.exact.of(data, choices).caveat, view.shared, guess];
    replace(
      this.caveats,
      caveats.filter(Boolean).map((text) => html("p", {}, text)),
    );
  }

  drawSelection() {
    if (!this.data) return;
    this.heatmap.select(this.selection);
    this.drawSide();
  }

  drawSide() {
    const { view, selection, choices } = this;
    const { runs } = this.data;
    const exact = this.exact.of(this.data, choices);
    this.findings.open(choices.finding);
    const onSelect = (chosen) => this.choose(chosen);
    const flow = this.flow && {
      ...this.flow,
      ...(exact.flows && { grids: exact.flows, metric: exact.flowMetric }),
    };
    if (flow) drawFlow(this.flowChart, flow, { view, selection, onSelect });
    else replace(this.flowChart, heading("Gradient flow"), hint("Loading…"));
    this.changes.show(choices.changes && selection && (runs[selection.panel] ?? runs[0]), choices.step);
    this.detail.show({
      runs: exact.runs ?? runs,
      zoom: view.zoom,
      finding: choices.finding,
      metric: view.metric,
      colors: view.colors,
      selection: choices.name ? selection : null,
    });
  }

  fold(blocks, fold) {
    const paths = new Set(blocks.map(({ path }) => path));
    const others = this.choices.folded.filter((path) => !paths.has(path));
    this.choose({ folded: fold ? [...others, ...paths] : others });
  }

  async openFinding(finding) {
    const { layer, step, panel, key } = finding;
    const before = this.choices;
    const { metric, name, note, curve, changes } = await fetchEvidence(this.data.runs[panel], finding);
    if (this.choices !== before) return;
    const subject = curve === null ? { name: name ?? layer } : { name: "", curve };
    await this.reveal(
      { metric: metric ?? before.metric, step, panel, changes, finding: key, ...subject },
      !note,
    );
    replace(this.remark, note).hidden = !note;
  }

  /** Selects a cell, and undoes whatever would hide it. One that `exists` may be among those that TensorBoard dropped. */
  async reveal(cell, exists = true) {
    const { folded, from, to } = this.choices;
    const isAround = (path) => `${cell.name.split(":")[0]}.`.startsWith(`${path}.`);
    const isInZoom = cell.step >= (from ?? -Infinity) && cell.step <= (to ?? Infinity);
    const zoom = isInZoom ? {} : { from: null, to: null };
    const gesture = Symbol();
    await this.choose(
      { ...cell, ...zoom, difference: false, folded: folded.filter((path) => !isAround(path)) },
      gesture,
    );
    if (!this.data || this.gesture !== gesture) return;
    if (cell.name && this.view.rowFor(this.selection) < 0) await this.choose({ filter: "" }, gesture);
    const { axis } = this.view;
    if (exists && this.exact.of(this.data, this.choices).caveat && !axis.includes(cell.step)) {
      const column = nearest(axis, cell.step);
      const [from, to] = [axis[column - ZOOMED_COLUMNS] ?? null, axis[column + ZOOMED_COLUMNS] ?? null];
      await this.choose({ from, to }, gesture);
    }
    this.drawSelection();
  }

  showNotice(title, ...advice) {
    this.data = this.flow = null;
    this.body.hidden = true;
    replace(
      this.notice,
      html("h2", {}, title),
      advice.map((text) => html("p", {}, text)),
    ).hidden = false;
  }

  fail(error) {
    const retry = html("button", { onclick: () => this.load(true) }, "Retry");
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
