// Sorting the table of a saved page, which has no Python to do it.

/**
 * @typedef {object} ExportedTable The result of `TableModel.get_export_state`.
 * @property {string[][]} rows
 * @property {number | null} chosen The index of the selected row.
 * @property {Record<string, [number[], number[]]>} orders By column name, the indices of `rows` in
 *   ascending and in descending order.
 */

/**
 * Return a sorted copy of `table`, whose `indices` holds each row's index in `table`.
 * @param {ExportedTable} table
 * @param {{sort: string, descending: boolean}} order `sort` is a column name.
 */
export function sortExportedTable(table, { sort, descending }) {
  const indices = table.orders[sort][Number(descending)];
  return {
    ...table,
    sort,
    descending,
    indices,
    order: `${sort} ${descending}`,
    rows: indices.map((index) => table.rows[index]),
    chosen: table.chosen === null ? null : indices.indexOf(table.chosen),
  };
}
