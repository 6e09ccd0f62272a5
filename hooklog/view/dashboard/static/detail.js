// The selected layer: what it is, its histograms and its curves. The steps whose batch was kept stand above it.

import { fetchCurves, fetchHistograms } from "./api.js";
import { drawBadSteps } from "./bad_steps.js";
import { HALF_WIDTH, lineChart, stepAxis } from "./chart.js";
import { heading, hint, html, note, replace, setOptions } from "./dom.js";
import { findingsOf } from "./findings.js";
import { histogramChart, historyAxis, historyChart } from "./histogram.js";
import { partOf, uniqueBy } from "./lists.js";
import { formatShape, formatValue, nearest } from "./numbers.js";

const MOST_PARAMETERS = 12;
const ONE_EXPERT = "One expert takes 100% of the load. TensorBoard has not kept which.";

/** The steps within the zoom and their values, or all where it holds none. */
function within(zoom, steps, values) {
  const isInside = (_, at) => steps[at] >= zoom[0] && steps[at] <= zoom[1];
  return zoom && steps.some(isInside) ? [steps.filter(isInside), values.filter(isInside)] : [steps, values];
}

export class Detail {
  constructor({ onStep, onError }) {
    Object.assign(this, { onStep, onError, turn: 0 });
    this.badSteps = html("div", { role: "group", "aria-label": "Bad steps", style: { marginBottom: "16px" } });
    this.heading = html("div");
    this.picker = html("select", {
      "aria-label": "Histogram",
      onchange: () => {
        this.chosenTag = this.picker.value;
        this.show(this.subject);
      },
    });
    this.pickerRow = html("div", { class: "picker", hidden: true }, this.picker);
    this.charts = html("div");
    const attributes = { class: "detail", "aria-label": "Selected layer" };
    this.element = html("section", attributes, this.badSteps, this.heading, this.pickerRow, this.charts);
  }

  /** `subject` is {runs, metric, selection, colors, zoom}, and the `finding` that is open. */
  async show(subject) {
    const turn = ++this.turn;
    const { runs, metric, selection } = subject;
    const isNewLayer = selection?.layer !== this.subject?.selection?.layer;
    this.subject = subject;
    drawBadSteps(this.badSteps, runs, { step: selection?.step, onStep: this.onStep });
    if (!selection) {
      this.pickerRow.hidden = true;
      replace(this.charts);
      replace(this.heading, hint("Click a cell to see that layer's histograms and curves."));
      return;
    }
    const parameters = parametersOf(runs, selection);
    const names = [...new Set([selection.layer, ...parameters.map(({ name }) => name)])];
    replace(this.heading, describe(subject, parameters));
    const histogram = this.chooseHistogram(runs, names, metric, selection);
    if (isNewLayer) {
      // The old charts fade, and a held arrow key asks for no layer that it merely passes.
      this.charts.classList.add("stale");
      await new Promise((resolve) => setTimeout(resolve, 60));
      if (turn !== this.turn) return;
    }
    try {
      const has = (run) =>
        run.histograms.find(({ name }) => name === histogram?.kind.name)?.names.includes(histogram.name);
      const [curves, histograms] = await Promise.all([
        Promise.all(runs.map((run) => fetchCurves(run, names))),
        Promise.all(runs.map((run) => has(run) && fetchHistograms(run, histogram.tag))),
      ]);
      if (turn !== this.turn) return;
      replace(this.charts, this.drawHistograms(histograms, histogram), this.drawCurves(curves, names));
      this.charts.classList.remove("stale");
    } catch (error) {
      if (turn === this.turn) this.onError(error);
    }
  }

  chooseHistogram(runs, names, metric, selection) {
    const all = runs
      .flatMap((run) => run.histograms)
      .flatMap((kind) =>
        names
          .filter((name) => kind.names.includes(name))
          .map((name) => ({ tag: `${kind.name}/${name}`, name, kind })),
      );
    const options = uniqueBy(all, "tag");
    const own = options.filter(({ name, kind }) => name === selection.name && kind.label === metric.label);
    const chosen =
      options.find(({ tag }) => tag === this.chosenTag) ??
      own.find(({ kind }) => kind.record === metric.record && metric.record === "routing") ??
      own[0] ??
      options[0];
    const labels = options.map(({ tag, name, kind }) => [
      tag,
      titleOf(kind, name, selection.layer),
      kind.meaning,
    ]);
    setOptions(this.picker, labels, chosen?.tag ?? "");
    this.pickerRow.hidden = !chosen;
    return chosen;
  }

  drawHistograms(byRun, chosen) {
    const { runs, selection, colors, zoom } = this.subject;
    const found = byRun.flatMap((series, index) => {
      if (!series?.steps?.length) return [];
      const [steps, buckets] = within(zoom, series.steps, series.buckets);
      return { steps, buckets, index, style: `run-${index}` };
    });
    if (found.length === 0) return byRun.map((series) => series?.absence && hint(series.absence));
    const byExpert = chosen.kind.base === "router_load";
    const current = found.map(({ steps, buckets, style }) => {
      const at = nearest(steps, selection.step);
      return { step: steps[at], buckets: buckets[at], style };
    });
    const stepNote = ({ step, style }) =>
      html(
        "span",
        { class: `run-name ${style}` },
        `${step === selection.step ? "step" : "nearest: step"} ${step}`,
      );
    const axis = historyAxis(
      found.flatMap(({ buckets }) => buckets),
      byExpert,
    );
    const history = (series) => {
      const onPick = (step) => this.onStep(series.steps[nearest(series.steps, step)]);
      const name =
        runs.length > 1 && html("span", { class: `run-name ${series.style}` }, runs[series.index].label);
      const chart = historyChart(series, { axis, stops: colors.sequential, marker: selection.step, onPick });
      return figure("Over time", name, chart);
    };
    const isMerged = ({ buckets }) => byExpert && buckets.length === 1 && buckets[0][1] > 1;
    const chart = current.some(isMerged) ? hint(ONE_EXPERT) : histogramChart(current, byExpert);
    return [figure("Histogram", current.map(stepNote), chart), found.map(history)];
  }

  drawCurves(byRun, names) {
    const { runs, metric: shown, selection, zoom } = this.subject;
    const metrics = uniqueBy([shown, ...runs.flatMap((run) => run.metrics)], "name");
    const draw = (metric, name) => {
      const series = byRun.flatMap((curves, index) => {
        const curve = curves.get(`${metric.name}/${name}`);
        if (!curve) return [];
        const [xs, ys] = within(zoom, curve.steps, curve.values);
        return { xs, ys, style: `run-${index}` };
      });
      if (series.length === 0) return [];
      const readings = series.map(({ xs, ys, style }) => {
        const at = nearest(xs, selection.step);
        const value = formatValue(ys[at], metric);
        if (xs[at] === selection.step) return html("span", { class: `reading ${style}` }, value);
        return note(`${value} at ${xs[at]}`, "The nearest step with a value");
      });
      const title = titleOf(metric, name, selection.layer);
      const chart = lineChart({
        ...stepAxis(
          series.flatMap(({ xs }) => xs),
          HALF_WIDTH,
        ),
        label: title,
        series,
        height: 76,
        log: metric.kind === "magnitude",
        yRange: metric.kind === "share" ? [0, 1] : null,
        yFormat: (value) => formatValue(value, metric),
        marker: selection.step,
        onPick: (step) => this.onStep(series[0].xs[nearest(series[0].xs, step)]),
      });
      return figure(title, readings, chart, metric.meaning);
    };
    const figures = metrics.flatMap((metric) => names.flatMap((name) => draw(metric, name)));
    if (figures.length === 0) return hint("No curve was recorded under this name.");
    return html("div", { class: "curves" }, figures);
  }
}

function parametersOf(runs, { name, layer }) {
  const isHeld = (entry) => entry.layer === layer || entry.tied.includes(layer);
  const owned = runs.flatMap((run) => [...run.parameters.values()].filter(isHeld));
  return uniqueBy(owned, "name").filter((entry, index) => index < MOST_PARAMETERS || entry.name === name);
}

const ownName = (name, layer) => (name.startsWith(`${layer}.`) ? name.slice(layer.length + 1) : name);

function titleOf(metric, name, layer) {
  if (!metric.of_parameters) return metric.title;
  return `${ownName(name, layer)}: ${metric.title.toLowerCase().replace("parameter ", "")}`;
}

function figure(title, notes, chart, meaning) {
  return html(
    "figure",
    {},
    html(
      "figcaption",
      {},
      html("span", { class: "title", title: meaning ? `${title}. ${meaning}` : title }, title),
      notes,
    ),
    chart,
  );
}

function describe({ runs, selection, finding: open }, parameters) {
  const layer = partOf([runs[selection.panel] ?? runs[0], ...runs], "layers", selection.layer);
  const facts = [
    ["class", layer?.class_name],
    ["output", formatShape(layer?.shape)],
    ["only ranks", layer?.ranks?.join(", ")],
    ...parameters.map(({ name, shape }) => [ownName(name, selection.layer), formatShape(shape)]),
  ].filter(([, value]) => value);
  const findings = findingsOf(runs)
    .filter(({ layer, key }) => layer === selection.layer && key !== open)
    .map(({ message, panel }) =>
      html("p", { class: "verdict" }, runs.length > 1 && `${runs[panel].label}: `, message),
    );
  return [
    heading(html("code", {}, selection.layer), `step ${selection.step}`),
    html(
      "dl",
      {},
      facts.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value))),
    ),
    findings,
  ];
}
