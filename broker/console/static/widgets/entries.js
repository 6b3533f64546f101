// The field for an AMQP table, as rows of a key, a value and the value's type.

import { h } from "../core/dom.js";
import { READERS, toTyped } from "../core/json.js";
import { VERBATIM } from "./fields.js";
import { button } from "./parts.js";

/**
 * `keys` are suggestions, which `suggest` replaces. Each has `key`, and maybe `hint` and `type`.
 * A value is text, unless its key's suggestion or the user chooses another type.
 */
export function entries(name, label, { keys = [], value = {} } = {}) {
  const rows = new Set();
  const box = h("div", { class: "entries" });
  const list = h("datalist", { id: name });
  let known = new Map();
  const follow = (row) => row.follow(known.get(row.key.value));
  const suggest = (suggestions) => {
    known = new Map(suggestions.map((each) => [each.key, each]));
    list.replaceChildren(...suggestions.map(({ key }) => h("option", { value: key })));
    rows.forEach(follow);
  };
  const add = (...entry) => {
    const row = new Row(name, () => rows.delete(row), ...entry);
    row.key.oninput = () => follow(row);
    rows.add(row);
    box.append(row.element);
    return row;
  };
  for (const [key, each] of Object.entries(value)) add(key, ...toTyped(each));
  if (rows.size === 0) add();
  suggest(keys);
  const more = button("Add a row", () => add().key.focus());
  const element = h("fieldset", {}, h("legend", {}, label), box, list, more);
  return { name, element, suggest, read: () => readRows(rows) };
}

class Row {
  #isTypeChosen;
  #hint = h("small", {});

  constructor(list, onRemove, key, type, text) {
    const input = (label, more) =>
      h("input", { ...VERBATIM, "aria-label": label, placeholder: label.toLowerCase(), ...more });
    const option = (each) => h("option", { selected: each === type }, each);
    const onchange = () => (this.#isTypeChosen = true);
    const remove = () => {
      this.element.dispatchEvent(new Event("input", { bubbles: true }));
      this.element.remove();
      onRemove();
    };
    this.#isTypeChosen = type !== undefined;
    this.key = input("Key", { value: key, list });
    this.text = input("Value", { value: text });
    this.type = h(
      "select",
      { "aria-label": "Read as", onchange },
      Object.keys(READERS).map(option),
    );
    const removal = button("×", remove, {
      class: "quiet",
      "aria-label": "Remove",
      title: "Remove",
    });
    this.element = h("div", {}, this.key, this.text, this.type, removal, this.#hint);
  }

  follow({ hint = "", type = "text" } = {}) {
    this.#hint.textContent = hint;
    if (!this.#isTypeChosen) this.type.value = type;
  }
}

function readRows(rows) {
  const table = new Map();
  for (const row of rows) {
    const [key, text] = [row.key.value, row.text.value];
    if (table.has(key)) throw new Error(`The key ${key} appears twice.`);
    if (!key && text) throw new Error(`The value ${text} has no key.`);
    try {
      if (key) table.set(key, READERS[row.type.value](text));
    } catch (error) {
      throw new Error(`The value of ${key}, "${text}", ${error.message}.`);
    }
  }
  return Object.fromEntries(table);
}
