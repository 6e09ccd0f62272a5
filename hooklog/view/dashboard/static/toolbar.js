// The controls. They are built once, so that a refresh never takes the focus or half-typed text.

import { IS_FILE } from "./api.js";
import { html, metricOptions, setOptions } from "./dom.js";
import { shortNames } from "./lists.js";
import { innermostOpen } from "./rows.js";

const isFolded = (block) => block.folded;

export class Toolbar {
  /** `onChoose` gets the choices that changed; `onFold` gets blocks, and whether to fold them. */
  constructor({ onChoose, onFold, onLive }) {
    const select = (key) => html("select", { id: key, onchange: () => onChoose({ [key]: this[key].value }) });
    const field = (label, control) =>
      html("div", { class: "field" }, html("label", { for: control.id }, label), control);
    this.boxes = {};
    const toggle = (key, label, title, onchange = ({ target }) => onChoose({ [key]: target.checked })) => {
      this.boxes[key] = html("input", { type: "checkbox", checked: key === "live", onchange });
      return html("label", { class: "toggle", title }, this.boxes[key], label);
    };
    [this.run, this.other, this.metric, this.scale] = ["run", "other", "metric", "scale"].map(select);
    this.scale.append(new Option("log"), new Option("linear"));
    this.filter = html("input", {
      id: "filter",
      type: "search",
      placeholder: "name or pattern",
      title: "Words in a name or class, or a pattern as for include: blocks.*.attn, type:Linear, re:fc\\d",
      spellcheck: "false",
      oninput: () => onChoose({ filter: this.filter.value }, "typing"),
    });
    this.blocks = [];
    const fold = () => onFold(innermostOpen(this.blocks), true);
    const unfold = () => onFold(this.blocks.filter(isFolded), false);
    this.fold = html(
      "button",
      { title: "Fold the innermost blocks. Only repeated blocks of one structure fold", onclick: fold },
      "Fold",
    );
    this.unfold = html("button", { title: "Unfold one level", onclick: unfold }, "Unfold");
    this.element = html(
      "header",
      { class: "toolbar" },
      field("Run", this.run),
      field("Compare with", this.other),
      toggle(
        "difference",
        "Difference",
        "Show the second run against the first, at the steps that both sampled",
      ),
      field("Metric", this.metric),
      field("Scale", this.scale),
      field("Filter", this.filter),
      html("div", { class: "pair" }, this.fold, this.unfold),
      toggle("relative", "Relative to start", "Show each row against its own first value"),
      toggle("tall", "Tall rows", "Give every row a label, and scroll"),
      toggle("live", "Live", "Follow training as it goes on", ({ target }) => onLive(target.checked)),
    );
    for (const control of IS_FILE ? [this.run, this.other, this.boxes.live] : [])
      control.parentElement.hidden = true;
  }

  showRuns(names, { run, other }) {
    const gone = [...new Set([run, other])].filter((name) => name && !names.includes(name));
    const labels = shortNames(names);
    const options = [
      ...names.map((name, at) => [name, labels[at], name]),
      ...gone.map((name) => [name, `${name} (not here)`]),
    ];
    setOptions(this.run, options, run);
    setOptions(
      this.other,
      [["", "none"], ...options.filter(([name]) => name !== run)],
      other === run ? "" : other,
    );
    [this.run.title, this.other.title] = [run, other];
    this.boxes.difference.parentElement.hidden = !other || other === run;
  }

  showView(metrics, view, choices) {
    const { filter } = choices;
    for (const key of ["relative", "difference", "tall"]) this.boxes[key].checked = choices[key];
    this.boxes.relative.disabled = view.isDifference;
    this.metric.title = view.metric.meaning;
    setOptions(this.metric, metricOptions(metrics), view.metric.name);
    this.scale.value = view.isLog ? "log" : "linear";
    if (this.filter.value !== filter) this.filter.value = filter;
    this.blocks = view.blocks;
    // Not `disabled`, which would drop the focus of someone who has just pressed the button.
    this.fold.setAttribute("aria-disabled", view.blocks.every(isFolded));
    this.unfold.setAttribute("aria-disabled", !view.blocks.some(isFolded));
  }
}
