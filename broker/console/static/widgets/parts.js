// Small pieces that every page is made of.

import { h } from "../core/dom.js";
import { exchangeName, UNKNOWN } from "../core/format.js";
import { shown } from "../core/json.js";
import { href } from "../core/route.js";

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);
export const primaryButton = (label, onclick) => button(label, onclick, { class: "primary" });
export const dangerButton = (label, onclick) => button(label, onclick, { class: "danger" });

export const muted = (...text) => h("span", { class: "muted" }, text);
export const empty = (...text) => h("p", { class: "empty" }, text);
export const tag = (text) => h("span", { class: "tag" }, text);
export const actions = (...buttons) => h("div", { class: "actions" }, buttons);
export const columns = (...panels) => h("div", { class: "columns" }, panels);

/** A word with a dot. The tone is good, warn, bad or idle. */
export const state = (tone, text) => h("span", { class: `state ${tone}` }, text);

export const link = (segments, text, query) =>
  h("a", { href: href(segments, query), class: "name" }, text);
export const queueLink = (vhost, name) => link(["queues", vhost, name], name);
export const exchangeLink = (vhost, name) =>
  link(["exchanges", vhost, name || "amq.default"], exchangeName(name));

export const policyLink = (vhost, name, isOperator = false) =>
  name && link(["policies", vhost, name], name, { operator: isOperator });

export function heading(title, details, ...buttons) {
  const about = h("div", { class: "about" }, details);
  return h("div", { class: "heading" }, h("h1", { class: "name" }, title), about, actions(buttons));
}

export function panel(title, content, ...buttons) {
  const top = h("header", {}, h("h2", {}, title), actions(buttons));
  return h("section", { class: "panel", "aria-label": title, "data-key": title }, top, content);
}

function terms(kind, entries) {
  const term = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: kind }, entries.filter(Boolean).map(term));
}

export const tiles = (...entries) => terms("tiles", entries);
export const facts = (...entries) => terms("facts", entries);

/** An AMQP table, such as arguments or headers. */
export function pairs(table) {
  const entries = Object.entries(table ?? {});
  const pair = ([key, value]) => h("li", {}, muted(key, ": "), shown(value));
  return entries.length > 0 ? h("ul", { class: "pairs" }, entries.map(pair)) : muted(UNKNOWN);
}
