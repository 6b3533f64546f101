// Fields of forms. Each has `name`, `element` and `read()`.

import { h } from "../core/dom.js";
import { fromTyped, toTyped } from "../core/json.js";
import { button } from "./parts.js";

const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

function field(name, label, control, hint, read = () => control.value) {
  const labelled = h("label", {}, h("span", {}, label), control);
  return {
    name,
    read,
    element: h("div", { class: "field" }, labelled, hint && h("small", {}, hint)),
  };
}

export const text = (name, label, { hint, ...attributes } = {}) =>
  field(name, label, h("input", { ...VERBATIM, ...attributes }), hint);

export const longText = (name, label) =>
  field(name, label, h("textarea", { ...VERBATIM, rows: 6 }));

/** Reads as undefined when left empty. */
export function number(name, label, { hint, ...attributes } = {}) {
  const input = h("input", { type: "number", ...attributes });
  return field(name, label, input, hint, () => (input.value ? input.valueAsNumber : undefined));
}

/** Each option is a value, or a pair of a value and its label. */
export function choice(name, label, options, { value: chosen, hint } = {}) {
  const option = ([value, shown = value]) =>
    h("option", { value, selected: value === chosen }, shown);
  const select = h(
    "select",
    {},
    options.map((each) => option([each].flat())),
  );
  return field(name, label, select, hint);
}

export function checkbox(name, label, checked = false) {
  const input = h("input", { type: "checkbox", checked });
  return { name, element: h("label", { class: "check" }, input, label), read: () => input.checked };
}

export function file(name, label) {
  const input = h("input", { type: "file", required: true });
  return field(name, label, input, null, () => input.files[0]);
}

/**
 * An AMQP table, as rows of a key and a value. `keys` are suggestions, which `suggest` replaces.
 * Each is a key, or a pair of a key and a hint that appears under a row with that key.
 */
export function entries(name, label, { keys = [], value = {} } = {}) {
  const rows = h("div", { class: "entries" });
  const list = h("datalist", { id: name });
  let hints = new Map();
  const showHints = () => {
    for (const row of rows.children) row.lastChild.textContent = hints.get(row.firstChild.value);
  };
  const suggest = (suggestions) => {
    hints = new Map(suggestions.map((each) => [each].flat()));
    list.replaceChildren(...[...hints.keys()].map((key) => h("option", { value: key })));
    showHints();
  };
  const addRow = (key, typed) => {
    const row = h(
      "div",
      { oninput: showHints },
      h("input", { ...VERBATIM, "aria-label": "Key", placeholder: "key", value: key, list: name }),
      h("input", { ...VERBATIM, "aria-label": "Value", placeholder: "value", value: typed }),
      button("Remove", () => row.remove(), { class: "quiet" }),
      h("small", {}),
    );
    return rows.appendChild(row);
  };
  for (const [key, each] of Object.entries(value)) addRow(key, toTyped(each));
  if (!rows.firstChild) addRow();
  suggest(keys);
  const element = h(
    "fieldset",
    {},
    h("legend", {}, label),
    rows,
    list,
    button("Add a row", () => addRow().firstChild.focus()),
    h("small", {}, ' 5 is a number, true is a boolean, "5" and all else is text.'),
  );
  return { name, element, suggest, read: () => readEntries(rows) };
}

function readEntries(rows) {
  const table = new Map();
  for (const row of rows.children) {
    const [key, typed] = [...row.querySelectorAll("input")].map((input) => input.value);
    if (table.has(key)) throw new Error(`The key ${key} appears twice.`);
    if (key) table.set(key, fromTyped(typed));
    else if (typed) throw new Error(`The value ${typed} has no key.`);
  }
  return Object.fromEntries(table);
}
