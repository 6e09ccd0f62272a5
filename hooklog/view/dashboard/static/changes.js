// The layers that changed most at the selected step. changes.py ranks them, as it does for the report.

import { fetchChanges } from "./api.js";
import { heading, hint, html, layerName, note, replace } from "./dom.js";

export class Changes {
  /** `onOpen` gets {metric, name, step}. */
  constructor({ onOpen, onError }) {
    Object.assign(this, { onOpen, onError, key: null });
    this.element = html("section", { class: "changes", "aria-label": "Largest changes", hidden: true });
  }

  async show(run, step) {
    this.element.hidden = !run;
    const [key, subject] = [run && JSON.stringify([run.name, run.stamp, step]), `${run?.name} ${step}`];
    if (key === this.key) return;
    this.key = key;
    if (!run) return;
    const top = heading("What changed most", `step ${step}`);
    if (subject !== this.subject) replace(this.element, top, hint("Loading…"));
    this.subject = subject;
    try {
      const found = await fetchChanges(run, step);
      if (key !== this.key) return;
      const item = ({ name, metric, amount, usual, value }, lead = false) => {
        const {
          title,
          meaning,
          heading: short,
        } = run.metrics.find((known) => known.name === metric) ?? { title: metric };
        return html(
          "button",
          {
            class: lead ? "change origin" : "change",
            "data-key": `${lead} ${name}`,
            title: `${name}\n${title}: ${value}, against ${usual} before. ${meaning}`,
            onclick: () => this.onOpen({ metric, name, step: found.step }),
          },
          lead && html("span", {}, lead),
          layerName(name, "code"),
          note(short || title.split(" (")[0].toLowerCase()),
          html("b", {}, amount),
        );
      };
      replace(
        this.element,
        top,
        hint(found.summary),
        found.ranked.map((change) => item(change)),
        found.origin && item(found.origin, found.origin.lead),
      );
    } catch (error) {
      if (key === this.key) this.onError(error);
      this.key = null;
    }
  }
}
