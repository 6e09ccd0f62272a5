// Where TensorBoard has dropped samples, loads all those within the zoom from the run's files.

import { fetchGrid, Refusal } from "./api.js";

const LAST_STEP = Number.MAX_SAFE_INTEGER;
const READING = "TensorBoard keeps a random part of a long run's samples. Reading the others from the files…";

const subjectOf = ({ pair, metric }, { from, to }) => JSON.stringify([pair, metric.name, from, to]);

export class Exact {
  /**
   * The `runs`, their `grids` and the `flows` in `flowMetric` to show in place of TensorBoard's, or a `caveat` that says why there
   * are none. During a refresh the last answer stands, so that the picture does not flicker.
   */
  of(data, choices) {
    if (!data.runs.some(({ thinned }) => thinned)) return {};
    return this.subject === subjectOf(data, choices) ? this.answer : { caveat: READING };
  }

  /** True if there is something new to draw. */
  async load(data, choices, flowMetric) {
    const subject = subjectOf(data, choices);
    const key = subject + data.key;
    if (key === this.key || !data.runs.some(({ thinned }) => thinned)) return false;
    this.key = key;
    const window = { first: Math.ceil(choices.from ?? 0), last: Math.floor(choices.to ?? LAST_STEP) };
    const runs = data.runs.map((run) => (run.thinned ? { ...run, window } : run));
    const gridsOf = (metric) => Promise.all(runs.map((run) => fetchGrid(run, metric?.name)));
    let answer;
    try {
      const [grids, flows] = [await gridsOf(data.metric), await gridsOf(flowMetric)];
      // A zoom that holds no sample shows the two around it, which only TensorBoard's grid has.
      answer = grids.some(({ steps }, at) => runs[at].window && steps.length)
        ? { runs, grids, flows, flowMetric }
        : {};
    } catch (error) {
      if (!(error instanceof Refusal)) {
        this.key = null;
        throw error;
      }
      answer = { caveat: error.message };
    }
    if (key !== this.key) return false;
    Object.assign(this, { subject, answer });
    return true;
  }
}
