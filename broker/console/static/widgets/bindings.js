// The bindings to a queue, or from or to an exchange, and the forms that change them.

import { get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { keyWarnings, nameWarnings } from "../core/mistakes.js";
import { entries } from "./entries.js";
import { choice, text } from "./fields.js";
import { ask, askToDestroy } from "./form.js";
import { button, dangerButton, exchangeLink, pairs, panel, queueLink, tag } from "./parts.js";
import { actionColumn, table } from "./table.js";
import { dependents } from "./usage.js";

const MATCH = {
  key: "x-match",
  hint: "For a headers exchange: all, any, all-with-x or any-with-x.",
};

const routeOf = ({ vhost, source, destination_type: type, destination }) =>
  path`bindings/${vhost}/e/${source}/${type[0]}/${destination}`;

/**
 * `known` has the vhost and one end: `source`, or else `destination` and `destination_type`.
 * `rights` are the user's on that end. Binding reads from the source and writes to the destination.
 */
export function bindingsPanel(app, title, bindings, known, rights) {
  const [here, there] = known.source ? ["read", "write"] : ["write", "read"];
  const mayBind = rights[here] && app.vhostsWith(there).includes(known.vhost);
  const from = { label: "From", cell: ({ vhost, source }) => exchangeLink(vhost, source) };
  const columns = [
    known.source ? { label: "To", cell: destinationLink } : from,
    { label: "Routing key", cell: (binding) => h("code", { class: "name" }, binding.routing_key) },
    { label: "Arguments", cell: (binding) => pairs(binding.arguments) },
    mayBind && actionColumn((binding) => dangerButton("Unbind", () => askToUnbind(app, binding))),
  ];
  const key = (each) => [each.source, each.destination_type, each.destination, each.properties_key];
  const explicit = bindings.filter((binding) => binding.source);
  const content = table(columns, explicit, { none: "There are no bindings.", key });
  return panel(title, content, mayBind && button("Bind", () => askToBind(app, known)));
}

function destinationLink({ vhost, destination, destination_type: type }) {
  return [(type === "queue" ? queueLink : exchangeLink)(vhost, destination), " ", tag(type)];
}

function askToBind(app, known) {
  const otherEnd = known.source
    ? [
        choice("destination_type", "To", ["queue", "exchange"]),
        text("destination", "Name", { required: true }),
      ]
    : [text("source", "From exchange", { required: true })];
  ask(app, {
    title: `Bind ${known.source ?? known.destination}`,
    fields: [
      ...otherEnd,
      text("key", "Routing key"),
      entries("table", "Arguments", { keys: [MATCH] }),
    ],
    verb: "Bind",
    async review({ key, table, source = known.source }) {
      const exchange = await get(path`exchanges/${known.vhost}/${source}`);
      const type = exchange.arguments["x-delayed-type"] ?? exchange.type;
      const isLiteral = type === "direct" && key.split(".").some((word) => /^[*#]$/.test(word));
      return [
        isLiteral && `${source} is a direct exchange, so * and # match only themselves.`,
        nameWarnings(key, "routing key"),
        keyWarnings(table),
      ];
    },
    async submit({ key, table, ...end }) {
      await post(routeOf({ ...known, ...end }), { routing_key: key, arguments: table });
      return "Bound.";
    },
  });
}

function askToUnbind(app, binding) {
  const { vhost, source, destination, properties_key: key } = binding;
  askToDestroy(app, {
    title: `Unbind ${destination} from ${source}?`,
    note: `Its routing key is "${binding.routing_key}". What no other binding matches is dropped.`,
    verb: "Unbind",
    async preview() {
      const [exchange, users] = await Promise.all([
        get(path`exchanges/${vhost}/${source}`),
        dependents("exchange", vhost, source),
      ]);
      const { messages_delayed: delayed, auto_delete: isTemporary } = exchange;
      return [
        delayed > 0 && `${source} has yet to route ${plural(delayed, "delayed message")}.`,
        isTemporary && `${source} is deleted with its last binding.`,
        users,
      ];
    },
    async submit() {
      const withoutDots = /^\.+$/.test(key) ? key.replaceAll(".", "%2E") : key;
      await remove(`${routeOf(binding)}/${path`${withoutDots}`}`);
      return "Unbound.";
    },
  });
}
