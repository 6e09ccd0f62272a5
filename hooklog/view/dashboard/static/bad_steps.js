// The steps whose batch was kept, each with its worst examples and its file.

import { heading, hint, html, note, replace } from "./dom.js";

const MOST_SHOWN = 6;
const MOST_EXAMPLES = 24;
const TEXT = { marginBottom: "6px", fontSize: "11px", overflowWrap: "anywhere" };

/** With many ranks there may be many, and those of the selected `step` are then shown first. */
export function drawBadSteps(element, runs, { step, onStep }) {
  const all = runs.flatMap((run, panel) => run.bad_steps.map((kept) => ({ ...kept, run, panel })));
  element.hidden = all.length === 0;
  if (element.hidden) return replace(element);
  const isSelected = (kept) => kept.step === step;
  const shown = [...all.filter(isSelected), ...all.filter((kept) => !isSelected(kept))].slice(0, MOST_SHOWN);
  const item = (kept) => {
    const { examples, path, panel, rank } = kept;
    const more = examples.length > MOST_EXAMPLES ? ` and ${examples.length - MOST_EXAMPLES} more` : "";
    const order = examples.length ? ` Worst first: ${examples.slice(0, MOST_EXAMPLES).join(", ")}${more}.` : "";
    return [
      html(
        "button",
        { class: "change", "data-key": `${panel} ${path}`, onclick: () => onStep(kept.step) },
        html("b", {}, `step ${kept.step}`),
        runs.length > 1 && html("span", { class: `run-name run-${panel}` }, kept.run.label),
        note(kept.kind.replaceAll("_", " ") + (path.includes(".rank-") ? `, rank ${rank}` : "")),
      ),
      html("p", { style: TEXT }, kept.message, order, " ", html("code", {}, path)),
    ];
  };
  replace(
    element,
    heading("Bad steps", "files in the run's folder"),
    all.filter((kept) => shown.includes(kept)).map(item),
    all.length > shown.length && hint(`And ${all.length - shown.length} more, which hooklog report lists.`),
  );
}
