// What the side panel says of each run as a whole: its precision, what it was given, and which code made it.

import { hint, html, replace } from "./dom.js";

const listOf = (rows) =>
  html(
    "dl",
    {},
    rows.map(([name, facts]) => html("div", {}, html("dt", {}, name), html("dd", {}, facts))),
  );

export function drawAbout(element, runs) {
  const given = ({ title, rows }) => [html("h3", {}, title), listOf(rows)];
  const worst = ({ title, lists }) => [
    html("h3", {}, title),
    lists.map(([heading, rows]) => [html("h4", {}, heading), listOf(rows)]),
  ];
  const about = ({ label, source, batches, precision }, panel) => {
    const facts = Object.entries(source).map(([name, value]) =>
      name === "script" ? value : `${name} ${value}`,
    );
    const name = runs.length > 1 && html("h2", {}, html("span", { class: `run-name run-${panel}` }, label));
    return [name, precision.map(worst), batches.map(given), hint(facts.join(", "))];
  };
  replace(element, runs.map(about));
}
