// The landing page: a card for each run.
import { statistic } from "./charts.js";
import { html } from "./dom.js";

function runCard({ name, path, question, facts, links, problem }) {
  return html(
    "section.vi-run",
    {},
    html(
      "div.vi-run-text",
      {},
      html("h2.vi-name", { title: path ?? name }, name),
      html("p", { "data-problem": Boolean(problem) }, problem ?? question),
      html("div.vi-stats", {}, facts.map(statistic)),
    ),
    html(
      "div.vi-run-links",
      {},
      links.map(({ text, href, help }) =>
        html("a", { href }, html("b", {}, text), html("span.vi-muted", {}, help)),
      ),
    ),
  );
}

export function createHome({ runs }) {
  return html("main.vi-home", {}, html("div", {}, runs.map(runCard)));
}
