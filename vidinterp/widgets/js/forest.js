// A table whose cells are estimates, each drawn with its interval. The schema is in panels.py.
import { html, percent } from "./dom.js";

function intervalCell({ text, ends, help, places: [value, low, high] }) {
  return html(
    "div.vi-interval",
    { title: `${help}: ${ends}` },
    text,
    value !== null && [
      html("i", { style: `left:${percent(low)};width:${percent(high - low)}` }),
      html("i", { style: `left:${percent(value)}` }),
    ],
  );
}

/** One row of a heat map: `heat` holds a fraction for each of `steps`. */
function heatCell({ heat, help }, steps) {
  const createTile = (value, i) =>
    html("i", {
      style: `--fill:${percent(value)}`,
      title: `${steps[i]} seen: ${(100 * value).toFixed(1)}% of ${help}`,
    });
  return html("div.vi-heat", {}, heat.map(createTile));
}

export function createForest({ headings, rows, gap, picks, steps }, pick) {
  const heading = (text) => html("span.vi-muted.vi-name", { title: text }, text);
  return html(
    "div.vi-forest",
    { style: `--columns:${headings.length - 1}`, "data-gap": gap },
    html("div", {}, headings.map(heading)),
    rows.map(([name, cells]) =>
      html(
        "div",
        { "data-picks": picks, onclick: picks && (() => pick(name)) },
        html(`${picks ? "button" : "span"}.vi-name`, { title: name, "data-focus-key": name }, name),
        cells.map((cell) => (cell.heat ? heatCell(cell, steps) : intervalCell(cell))),
      ),
    ),
  );
}
