// The list of queues and streams, and the form that adds one.

import { create, path } from "../core/api.js";
import { bytes } from "../core/format.js";
import { QueueOptions } from "../core/queue-options.js";
import { go } from "../core/route.js";
import { choice, entries, number, text } from "../widgets/fields.js";
import { ask } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { heading, primaryButton, queueLink, tag } from "../widgets/parts.js";
import { queueState, replicaChips } from "../widgets/replicas.js";
import { numberColumn, rateColumn, textColumn } from "../widgets/table.js";

const deliveries = rateColumn("Deliver", "deliver_get"); // A stream's are not counted.

export const queueColumns = (withVhost) => [
  { label: "Name", sort: "name", cell: (queue) => queueLink(queue.vhost, queue.name) },
  withVhost && textColumn("Virtual host", "vhost"),
  { label: "Type", sort: "type", cell: (queue) => tag(queue.type) },
  { label: "State", sort: "state", cell: queueState },
  { label: "Replicas", sort: "leader", cell: replicaChips },
  numberColumn("Ready", "messages_ready"),
  numberColumn("Unacked", "messages_unacknowledged"),
  numberColumn("Size", "message_bytes", bytes),
  numberColumn("Consumers", "consumers"),
  rateColumn("Publish", "publish"),
  { ...deliveries, cell: (queue) => deliveries.cell(queue.type === "stream" ? {} : queue) },
];

export function queuesPage(app) {
  const listing = new Listing(app, "queues", "queues", { byVhost: true });
  const options = new QueueOptions();
  return {
    title: "Queues",
    load: async () => (await Promise.all([listing.load(), options.load()]))[0],
    view: (page) => [
      heading(
        "Queues and streams",
        null,
        primaryButton("Add queue", () => askToAdd(app, listing, options)),
      ),
      listing.view(page, queueColumns(listing.vhosts.length > 1)),
    ],
  };
}

function askToAdd(app, { vhosts, vhost: value }, options) {
  const typeField = choice("type", "Type", options.types, { value: "quorum" });
  const tableField = entries("table", "Arguments");
  const suggest = () => tableField.suggest(options.argumentKeys(typeField.read()));
  typeField.element.addEventListener("change", suggest);
  suggest();
  ask(app, {
    title: "Add a queue",
    fields: [
      text("name", "Name", { required: true }),
      choice("vhost", "Virtual host", vhosts, { value }),
      typeField,
      number("voters", "Voters", { min: 1, placeholder: "3, or every node if fewer" }),
      number("nonVoters", "Non-voters", { min: 0, placeholder: "0" }),
      tableField,
    ],
    verb: "Add",
    async submit({ name, vhost, type, voters, nonVoters, table }) {
      const votersArgument = options.replicaArgument(type, "voters");
      if (voters && !votersArgument) throw new Error(`A ${type} queue has one voter.`);
      table["x-queue-type"] = type;
      if (voters) table[votersArgument] = voters;
      if (nonVoters) table[options.replicaArgument(type, "non-voters")] = nonVoters;
      await create(path`queues/${vhost}/${name}`, { durable: true, arguments: table });
      go(["queues", vhost, name]);
      return `Added ${name}.`;
    },
  });
}
