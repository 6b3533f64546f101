// Tables. A column has `label` and `cell(row)`, and maybe `kind` (its class) and `sort` (a field).

import { h } from "../core/dom.js";
import { count, plural, rate, rateOf } from "../core/format.js";
import { actions, empty, muted } from "./parts.js";

const MAX_ROWS = 200; // For tables that have no pages.

export const textColumn = (label, field) => ({
  label,
  sort: field,
  cell: (row) => h("span", { class: "name" }, row[field]),
});
/** A narrow screen leaves such a column out, since the row's own page has it. */
export const minor = (column) => ({ ...column, kind: `${column.kind ?? ""} minor` });
export const actionColumn = (cell) => ({
  label: h("span", { class: "unseen" }, "Actions"),
  kind: "row-actions",
  cell: (row) => actions(cell(row)),
});

function figure(label, sort, read, format) {
  const cell = (row) => (read(row) ? format(read(row)) : muted(format(read(row))));
  return { label, sort, cell, kind: "number" };
}

export const numberColumn = (label, field, format = count) =>
  figure(label, field, (row) => row[field], format);
export const rateColumn = (label, counter) =>
  figure(label, `message_stats.${counter}_details.rate`, (row) => rateOf(row, counter), rate);

const plainHead = (column) => h("th", { class: column.kind, scope: "col" }, column.label);
// On a narrow screen a row becomes a card, in which each cell shows its own label.
const cellAttributes = ({ kind, label }) => ({
  class: kind,
  "data-label": typeof label === "string" && label,
});
const byName = (row) => [row.vhost, row.name];

export function table(columns, rows, { none, key = byName, head = plainHead }) {
  if (rows.length === 0) return empty(none);
  const shown = columns.filter(Boolean);
  const line = (row) =>
    h(
      "tr",
      { "data-key": JSON.stringify(key(row)) },
      shown.map((column) => h("td", cellAttributes(column), column.cell(row))),
    );
  const top = h("thead", {}, h("tr", {}, shown.map(head)));
  const body = h("tbody", {}, rows.slice(0, MAX_ROWS).map(line));
  return [
    h("div", { class: "scroll" }, h("table", {}, top, body)),
    rows.length > MAX_ROWS && empty(`${plural(rows.length - MAX_ROWS, "more row")} not shown.`),
  ];
}
