// Headline numbers and small charts about the whole run. A click on a point goes to Python.
import { addChartKeys } from "./chart_keys.js";
import { clamp, fill, html, onResize, svg, tint } from "./dom.js";
import { preserveFocus } from "./focus.js";
import { createForest } from "./forest.js";
import { legendEntry } from "./lanes.js";
import { linePath, runsOf } from "./series.js";

const MARGIN = { left: 30, right: 9, top: 6, bottom: 15 };
const MOST_DOTS = 25;

function drawChart(chart, plot, showTip, choose) {
  const { clientWidth: width, clientHeight: height } = plot.parentElement;
  const last = chart.x.length - 1;
  const pitch = (width - MARGIN.left - MARGIN.right) / Math.max(1, last);
  const x = (i) => MARGIN.left + i * pitch;
  const { top, bottom = 0, bottom_text: bottomText = "0" } = chart;
  const up = (share) => height - MARGIN.bottom - share * (height - MARGIN.bottom - MARGIN.top);
  const y = (value) => up(clamp((value - bottom) / (top - bottom), 0, 1));
  const runs = (values) => runsOf(values.map((v, i) => [x(i), v === null ? null : y(v)]));
  const label = (text, at, anchor) =>
    svg("text", { x: at[0], y: at[1], "text-anchor": anchor }, text);

  const grid = [0, 0.5, 1].map((share) =>
    svg("path", {
      class: "vi-grid",
      d: `M${MARGIN.left} ${Math.round(up(share)) + 0.5}H${x(Math.max(1, last))}`,
    }),
  );
  const labels = [
    label(bottomText, [MARGIN.left - 5, up(0) + 3], "end"),
    label(chart.top_text, [MARGIN.left - 5, up(1) + 4], "end"),
    bottom < 0 && label("0", [MARGIN.left - 5, y(0) + 3], "end"),
    label(chart.x[0], [MARGIN.left - 2, height - 2], "start"),
    label(chart.x_name, [x(last / 2) - 3, height - 2], "middle"),
    last > 0 && label(chart.x[last], [width - 2, height - 2], "end"),
  ];
  const curves = chart.series.map((series) => {
    const line = runs(series.y);
    const dots =
      last < MOST_DOTS &&
      svg("path", { class: "vi-dots", d: linePath(line.flat().map((p) => [p])) });
    return svg(
      "g",
      { style: tint(series.color), "data-series": series.name },
      svg("path", { class: "vi-line", d: linePath(line) }),
      dots,
    );
  });

  const bands = chart.series
    .filter((series) => series.low)
    .map(({ low, high, color }) => {
      const upper = runs(high);
      const outlines = runs(low).map((lower, i) => [...lower, ...upper[i].reverse()]);
      return svg("path", { class: "vi-band", style: tint(color), d: linePath(outlines) });
    });

  /** The series whose point in column `i` is nearest to the pointer. */
  function nearest(event, i) {
    const pointer = event.clientY - plot.getBoundingClientRect().top;
    const gaps = chart.series.map((series) =>
      series.y[i] === null ? Infinity : Math.abs(y(series.y[i]) - pointer),
    );
    return gaps.indexOf(Math.min(...gaps));
  }
  const columns = chart.x.map((_, i) =>
    svg("rect", {
      class: "vi-column",
      x: x(i) - Math.min(pitch, 30) / 2,
      width: Math.min(pitch, 30),
      y: 0,
      height: up(0) + 2,
      "data-point": i,
      "data-chosen": chart.chosen === i,
      "data-inert": !chart.series[0].key,
      onclick: chart.series[0].key && ((event) => choose(chart.series[nearest(event, i)].key, i)),
      onpointerenter: () => showTip(i),
    }),
  );
  fill(plot, grid, labels, bands, curves.reverse(), columns);
}

function createChart(chart, choose, cursor) {
  const plot = svg("svg");
  const plotArea = html("div.vi-chart-plot", {}, plot);
  const tip = html("div.vi-tip");
  const showTip = (i, seriesIndex) =>
    fill(
      tip,
      html("b", {}, `${chart.x[i]} ${chart.x_name}`),
      chart.series.map((series, j) => {
        const entry = legendEntry(series, html("span.vi-value", {}, series.text[i]));
        entry.toggleAttribute("data-current", j === seriesIndex && chart.series.length > 1);
        return entry;
      }),
    );
  const showCursor = addChartKeys(plotArea, chart, cursor, showTip, choose);
  const element = html(
    "figure.vi-chart",
    { "data-chart": chart.title },
    html("figcaption.vi-name", { title: chart.help }, chart.title),
    plotArea,
    tip,
  );
  const draw = () => {
    drawChart(chart, plot, showTip, choose);
    showCursor();
  };
  return { element, draw };
}

export const statistic = ({ name, text, help, ends }) =>
  html(
    "div.vi-stat",
    { title: help, "data-stat": name },
    html("b.vi-name", {}, text),
    ends && html("span.vi-ends", {}, ends),
    html("span.vi-muted", {}, name),
  );

export function createSummary(link) {
  const element = html("div.vi-summary");
  const choose = (key, index) => link.ask("point", { key, index }, "point");
  let charts = [];
  const draw = () => element.clientWidth && charts.forEach((chart) => chart.draw());
  const cursor = { pointIndex: 0, seriesIndex: 0, title: null };

  function drawSummary(summary) {
    charts = (summary.charts ?? []).map((chart) => createChart(chart, choose, cursor));
    fill(
      element,
      summary.verdict && html("p.vi-verdict", {}, summary.verdict),
      summary.stats && html("div.vi-stats", {}, summary.stats.map(statistic)),
      summary.forest && createForest(summary.forest, (label) => link.ask("class", { label })),
      summary.charts &&
        html(
          "div.vi-charts",
          { style: `--columns:${Math.min(3, charts.length)}` },
          charts.map((chart) => chart.element),
        ),
      summary.keys &&
        html(
          "div.vi-chart-keys",
          {},
          html("span.vi-name", {}, summary.hint),
          summary.keys.map((key) => legendEntry(key)),
        ),
      summary.note && html("p.vi-muted", {}, summary.note),
    );
    draw();
  }

  link.watch("summary", (summary) => preserveFocus(element, () => drawSummary(summary)));
  onResize(element, link.signal, draw);
  return element;
}
