// A table of any length. Python sorts it, and sends only the rows near those in view.
import { clamp, fill, html, onResize, thousands, tint } from "./dom.js";
import { preserveFocus } from "./focus.js";
import { sortExportedTable } from "./table_order.js";

const ROW_HEIGHT = 26;
const SLACK_ROWS = 10;

/** "1" is a right answer and "0" a wrong one, for each prefix; "+" and "-" are the optimal one. */
function outcomes(codes) {
  const cell = (code) =>
    html("i", { "data-right": "1+".includes(code), "data-optimal": "+-".includes(code) });
  return html("span.vi-outcomes", {}, [...codes].map(cell));
}

const fileName = (path) => path.split("/").at(-1);

/** Either end of a name may be what tells it from the others, so it is cut in the middle. */
function shortened(name) {
  const letters = [...name];
  return [
    html("span.vi-name", {}, letters.slice(0, -8).join("")),
    html("span", {}, letters.slice(-8).join("")),
  ];
}

/** A function from a column's value to its cell. Folders are shown where names alone would clash. */
function cellMaker({ kind }, values) {
  const clash = kind === "path" && new Set(values.map(fileName)).size < new Set(values).size;
  return (value) => {
    if (kind === "outcomes") return html("div", { role: "cell" }, outcomes(value));
    const content = kind === "path" ? shortened(clash ? value : fileName(value)) : value;
    return html("div", { role: "cell", "data-kind": kind, title: value }, content);
  };
}

export function createTable(link) {
  const head = html("div.vi-table-head", { role: "row" });
  const body = html("div.vi-table-body");
  const empty = html("p.vi-table-empty.vi-muted", { role: "status" });
  const scroller = html("div.vi-scroller", { onscroll: fetchRows, tabindex: -1 }, head, body, empty);
  const count = html("div.vi-table-count.vi-muted");
  const element = html("div.vi-table", { role: "table" }, scroller, count);
  let table, order, chosen, localOrder;

  function choose(index) {
    if (index < 0 || index >= table.total) return;
    highlight(index);
    link.ask("choose", { index: table.indices?.[index] ?? index }, "choose");
  }

  function highlight(index) {
    const moved = index !== chosen;
    chosen = index;
    for (const row of body.children) row.ariaSelected = Number(row.dataset.index) === index;
    if (!moved || index === null) return;
    const top = index * ROW_HEIGHT;
    scroller.scrollTop = clamp(
      scroller.scrollTop,
      top + 2 * ROW_HEIGHT + 2 - scroller.clientHeight,
      top,
    );
  }

  function fetchRows() {
    const first = Math.max(0, Math.floor(scroller.scrollTop / ROW_HEIGHT) - SLACK_ROWS);
    const end = Math.min(
      table.total,
      first + Math.ceil(scroller.clientHeight / ROW_HEIGHT) + 2 * SLACK_ROWS,
    );
    if (first < table.start || end > table.start + table.rows.length)
      link.ask("scroll", { first }, "scroll");
  }

  function sortRows(column) {
    if (!table.orders) return link.ask("sort", { column });
    localOrder = { sort: column, descending: table.sort === column && !table.descending };
    drawTable(link.get("table"));
  }

  function heading({ name, title, kind, help, color }) {
    const sorted = table.sort === name && (table.descending ? "descending" : "ascending");
    const attributes = {
      role: "columnheader",
      "data-kind": kind,
      "data-focus-key": name,
      "aria-sort": sorted,
      title: help,
      onclick: () => sortRows(name),
    };
    const key = color && html("i.vi-key", { style: tint(color) });
    return html("button", attributes, key, color ? html("span.vi-name", {}, title) : title);
  }

  function drawTable(state) {
    const now = localOrder ? sortExportedTable(state, localOrder) : state;
    const resorted = table && (table.sort !== now.sort || table.descending !== now.descending);
    table = now;
    element.style.setProperty("--widths", table.columns.map((column) => column.width).join(" "));
    preserveFocus(head, () => fill(head, table.columns.map(heading)));
    body.style.height = `${table.total * ROW_HEIGHT}px`;
    const makers = table.columns.map((column, j) =>
      cellMaker(
        column,
        table.rows.map((cells) => cells[j]),
      ),
    );
    fill(
      body,
      table.rows.map((cells, i) => {
        const index = table.start + i;
        const attributes = {
          role: "row",
          style: `top:${index * ROW_HEIGHT}px`,
          "data-index": index,
          onclick: () => choose(index),
        };
        return html(
          "div.vi-table-row",
          attributes,
          cells.map((cell, j) => makers[j](cell)),
        );
      }),
    );
    const message = table.unfiltered
      ? `No ${table.noun} matches the search or filters.`
      : `No ${table.noun}s.`;
    fill(empty, !table.total && message);
    const part = table.total === table.unfiltered ? "" : `${thousands(table.total)} of `;
    fill(
      count,
      `${part}${thousands(table.unfiltered)} ${table.noun}${table.unfiltered === 1 ? "" : "s"}`,
      html("span", {}, html("kbd", {}, "↑"), html("kbd", {}, "↓"), ` next ${table.noun}`),
    );
    // A new sort starts at the top. Any other change of rows brings the chosen one into view.
    if (order !== table.order) {
      [order, chosen, scroller.scrollTop] = [table.order, resorted ? table.chosen : undefined, 0];
    }
    highlight(link.waiting.has("choose") ? chosen : table.chosen);
  }

  link.watch("table", drawTable);
  onResize(scroller, link.signal, () => {
    const index = chosen;
    chosen = undefined;
    highlight(index);
  });
  return { element, move: (rows) => choose(chosen === null ? 0 : chosen + rows) };
}
