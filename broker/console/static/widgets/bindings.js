// The bindings to a queue or from an exchange, and the forms that change them.

import { path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { choice, entries, text } from "./fields.js";
import { ask, askToDestroy } from "./form.js";
import { button, dangerButton, exchangeLink, pairs, panel, queueLink, tag } from "./parts.js";
import { actionColumn, table } from "./table.js";

const routeOf = ({ vhost, source, destination_type: type, destination }) =>
  path`bindings/${vhost}/e/${source}/${type[0]}/${destination}`;

/** `known` has the vhost and one end: `source`, or else `destination` and `destination_type`. */
export function bindingsPanel(app, bindings, known) {
  const from = { label: "From", cell: ({ vhost, source }) => exchangeLink(vhost, source) };
  const columns = [
    known.source ? { label: "To", cell: destinationLink } : from,
    { label: "Routing key", cell: (binding) => h("code", { class: "name" }, binding.routing_key) },
    { label: "Arguments", cell: (binding) => pairs(binding.arguments) },
    actionColumn((binding) => dangerButton("Unbind", () => askToUnbind(app, binding))),
  ];
  const key = (each) => [each.source, each.destination_type, each.destination, each.properties_key];
  const explicit = bindings.filter((binding) => binding.source);
  const content = table(columns, explicit, { none: "There are no bindings.", key });
  return panel(
    "Bindings",
    content,
    button("Bind", () => askToBind(app, known)),
  );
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
      entries("table", "Arguments", { keys: ["x-match"] }),
    ],
    verb: "Bind",
    async submit({ key, table, ...end }) {
      await post(routeOf({ ...known, ...end }), { routing_key: key, arguments: table });
      return "Bound.";
    },
  });
}

function askToUnbind(app, binding) {
  askToDestroy(app, {
    title: `Unbind ${binding.destination} from ${binding.source}?`,
    note: `Its routing key is "${binding.routing_key}".`,
    verb: "Unbind",
    async submit() {
      await remove(`${routeOf(binding)}/${path`${binding.properties_key}`}`);
      return "Unbound.";
    },
  });
}
