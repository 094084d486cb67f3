// Reaching a chart's points by keyboard. A chart is one tab stop, however many points it has.
import { clamp } from "./dom.js";
import { createKeyListener } from "./focus.js";

/**
 * @typedef {object} Chart The result of `create_chart` in panels.py.
 * @property {string} title
 * @property {string[]} x
 * @property {string} x_name
 * @property {number | null} chosen The index of the highlighted point.
 * @property {{key: string, name: string, text: string[]}[]} series
 */

/**
 * @typedef {object} ChartCursor The keyboard's position, which outlives a rebuilt chart.
 * @property {string | null} title The title of the chart that last had the focus.
 * @property {number} pointIndex
 * @property {number} seriesIndex
 */

/**
 * Make `element` focusable: ← → Home End move between points, ↑ ↓ between series, Enter chooses.
 * @param {HTMLElement} element
 * @param {Chart} chart
 * @param {ChartCursor} cursor
 * @param {(pointIndex: number, seriesIndex: number) => void} showTip
 * @param {(key: string, pointIndex: number) => void} choose
 * @returns {() => void} A function that marks the cursor's point again after a redraw.
 */
export function addChartKeys(element, chart, cursor, showTip, choose) {
  /**
   * @param {number} pointIndex
   * @param {number} seriesIndex
   */
  function moveCursor(pointIndex, seriesIndex = cursor.seriesIndex) {
    cursor.pointIndex = clamp(pointIndex, 0, chart.x.length - 1);
    cursor.seriesIndex = clamp(seriesIndex, 0, chart.series.length - 1);
    for (const [index, column] of element.querySelectorAll("[data-point]").entries())
      column.toggleAttribute("data-cursor", index === cursor.pointIndex);
    const { name, text } = chart.series[cursor.seriesIndex];
    const position = `${chart.x[cursor.pointIndex]} ${chart.x_name}`.trim();
    element.ariaValueNow = String(cursor.pointIndex);
    element.ariaValueText = `${position}: ${name} ${text[cursor.pointIndex]}`;
    showTip(cursor.pointIndex, cursor.seriesIndex);
  }

  function choosePoint() {
    const { key } = chart.series[cursor.seriesIndex];
    if (key) choose(key, cursor.pointIndex);
  }

  Object.assign(element, { tabIndex: 0, role: "slider", ariaLabel: chart.title });
  element.ariaValueMax = String(chart.x.length - 1);
  element.dataset.focusKey = chart.title;
  element.onfocus = () => {
    if (cursor.title === chart.title) moveCursor(cursor.pointIndex);
    else moveCursor(chart.chosen ?? 0, 0);
    cursor.title = chart.title;
  };
  element.onkeydown = createKeyListener({
    ArrowLeft: () => moveCursor(cursor.pointIndex - 1),
    ArrowRight: () => moveCursor(cursor.pointIndex + 1),
    ArrowUp: () => moveCursor(cursor.pointIndex, cursor.seriesIndex - 1),
    ArrowDown: () => moveCursor(cursor.pointIndex, cursor.seriesIndex + 1),
    Home: () => moveCursor(0),
    End: () => moveCursor(chart.x.length - 1),
    Enter: choosePoint,
    " ": choosePoint,
  });
  return () => {
    if (element.matches(":focus")) moveCursor(cursor.pointIndex);
  };
}
