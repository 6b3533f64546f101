// Fields of forms. Each has `name`, `element` and `read()`.

import { h } from "../core/dom.js";
import { parse } from "../core/json.js";
import { muted } from "./parts.js";

export const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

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
export function number(name, label, { hint, value, ...attributes } = {}) {
  const input = h("input", { type: "number", value: value?.rawJSON ?? value, ...attributes });
  const exact = () =>
    Number.isSafeInteger(input.valueAsNumber) ? input.valueAsNumber : parse(input.value);
  return field(name, label, input, hint, () => (input.value ? exact() : undefined));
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

/** Reads as the list of the values that are ticked. Each option is a value and what it means. */
export function checkboxes(name, label, options, chosen) {
  const boxes = options.map(([value, meaning]) =>
    checkbox(
      value,
      h("span", { class: "name" }, value, " ", muted(meaning)),
      chosen.includes(value),
    ),
  );
  const element = h(
    "fieldset",
    {},
    h("legend", {}, label),
    boxes.map((box) => box.element),
  );
  return { name, element, read: () => boxes.filter((box) => box.read()).map((box) => box.name) };
}

/** For what cannot be undone. The form goes on only once `expected` has been typed. */
export function typedName(expected) {
  const typed = text("typed", "Type its name to confirm", { required: true });
  const read = () => {
    if (typed.read() !== expected) throw new Error("That is not its name.");
  };
  return { ...typed, read };
}
