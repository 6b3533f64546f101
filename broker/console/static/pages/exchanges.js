// The list of exchanges, and one exchange.

import { create, get, path, remove } from "../core/api.js";
import { exchangeName } from "../core/format.js";
import { go } from "../core/route.js";
import { bindingsPanel } from "../widgets/bindings.js";
import { checkbox, choice, entries, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  empty,
  exchangeLink,
  facts,
  heading,
  muted,
  pairs,
  panel,
  primaryButton,
  tag,
} from "../widgets/parts.js";
import { askToPublish } from "../widgets/publish.js";
import { textColumn } from "../widgets/table.js";

const traits = (exchange) => [
  tag(exchange.type),
  !exchange.durable && tag("transient"),
  exchange.auto_delete && tag("auto-delete"),
  exchange.internal && tag("internal"),
];

export function exchangesPage(app) {
  const listing = new Listing(app, "exchanges", "exchanges", { byVhost: true });
  let types;
  return {
    title: "Exchanges",
    async load() {
      types ??= (await get("overview")).exchange_types;
      return listing.load();
    },
    view: (page) => [
      heading(
        "Exchanges",
        null,
        primaryButton("Add exchange", () => askToAdd(app, listing, types)),
      ),
      listing.view(page, [
        { label: "Name", sort: "name", cell: ({ vhost, name }) => exchangeLink(vhost, name) },
        textColumn("Virtual host", "vhost"),
        { label: "Type", sort: "type", cell: traits },
        { label: "Arguments", cell: (exchange) => pairs(exchange.arguments) },
      ]),
    ],
  };
}

export function exchangePage(app, vhost, name) {
  const publish = () => askToPublish(app, { vhost, exchange: name });
  const isBuiltIn = name.startsWith("amq.");
  return {
    title: name,
    load: () =>
      Promise.all([
        get(path`exchanges/${vhost}/${name}`),
        name !== "amq.default" && get(path`exchanges/${vhost}/${name}/bindings/source`),
      ]),
    view: ([exchange, bindings]) => [
      heading(
        exchangeName(exchange.name),
        [traits(exchange), muted(`in ${vhost}`)],
        !exchange.internal && button("Publish", publish),
        !isBuiltIn && dangerButton("Delete", () => askToDelete(app, exchange)),
      ),
      panel("Settings", facts(["Arguments", pairs(exchange.arguments)])),
      bindings
        ? bindingsPanel(app, bindings, { vhost, source: name })
        : panel("Bindings", empty("Every queue is bound to it, by its own name.")),
    ],
  };
}

function askToAdd(app, { vhosts, vhost: value }, types) {
  ask(app, {
    title: "Add an exchange",
    fields: [
      text("name", "Name", { required: true }),
      choice("vhost", "Virtual host", vhosts, { value }),
      choice(
        "type",
        "Type",
        types.map((type) => type.name),
      ),
      entries("arguments", "Arguments", { keys: ["alternate-exchange"] }),
      checkbox("internal", "Internal: only other exchanges may publish to it"),
    ],
    verb: "Add",
    async submit({ name, vhost, ...body }) {
      await create(path`exchanges/${vhost}/${name}`, { ...body, durable: true });
      go(["exchanges", vhost, name]);
      return `Added ${name}.`;
    },
  });
}

function askToDelete(app, { vhost, name }) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "Its bindings go with it, and publishing to it will be an error.",
    async submit() {
      await remove(path`exchanges/${vhost}/${name}`);
      go(["exchanges"]);
      return `Deleted ${name}.`;
    },
  });
}
