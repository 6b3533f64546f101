// The list of exchanges, and the form that adds one.

import { create, get, path, post } from "../core/api.js";
import { nameWarnings } from "../core/mistakes.js";
import { go } from "../core/route.js";
import { entries } from "../widgets/entries.js";
import { checkbox, choice, text } from "../widgets/fields.js";
import { ask } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { exchangeLink, heading, pairs, policyLink, primaryButton, tag } from "../widgets/parts.js";
import { minor, textColumn } from "../widgets/table.js";

const ARGUMENTS = [
  { key: "alternate-exchange", hint: "Where messages go that no binding matches." },
  {
    key: "x-delayed-type",
    hint: "How a delayed exchange routes: direct, topic, fanout or headers.",
  },
  {
    key: "hash-header",
    hint: "The header that a consistent-hash exchange uses in place of the key.",
  },
];

export const traits = (exchange) => [
  tag(exchange.type),
  !exchange.durable && tag("transient"),
  exchange.auto_delete && tag("auto-delete"),
  exchange.internal && tag("internal"),
];

const COLUMNS = [
  { label: "Name", sort: "name", cell: ({ vhost, name }) => exchangeLink(vhost, name) },
  textColumn("Virtual host", "vhost"),
  { label: "Type", sort: "type", cell: traits },
  { label: "Policy", sort: "policy", cell: ({ vhost, policy }) => policyLink(vhost, policy) },
  minor({ label: "Arguments", cell: (exchange) => pairs(exchange.arguments) }),
];

export function exchangesPage(app) {
  const listing = new Listing(app, "exchanges", "exchanges", { byVhost: true });
  let types;
  return {
    title: "Exchanges",
    async load() {
      types ??= (await get("overview")).exchange_types.map((type) => type.name);
      return listing.load();
    },
    view: (page) => [
      heading(
        "Exchanges",
        null,
        app.vhostsWith("configure").length > 0 &&
          primaryButton("Add exchange", () => askToAdd(app, listing, types)),
      ),
      listing.view(page, COLUMNS),
    ],
  };
}

function askToAdd(app, listing, types) {
  ask(app, {
    title: "Add an exchange",
    fields: [
      text("name", "Name", { required: true }),
      listing.vhostField(app.vhostsWith("configure")),
      choice("type", "Type", types),
      entries("arguments", "Arguments", { keys: ARGUMENTS }),
      checkbox("internal", "Internal: only other exchanges may publish to it"),
    ],
    verb: "Add",
    async review({ name, vhost, ...body }) {
      const { warnings } = await post(path`exchanges/${vhost}/${name}/preview`, body);
      return [nameWarnings(name), warnings];
    },
    async submit({ name, vhost, ...body }) {
      await create(path`exchanges/${vhost}/${name}`, { ...body, durable: true });
      go(["exchanges", vhost, name]);
      return `Added ${name}.`;
    },
  });
}
