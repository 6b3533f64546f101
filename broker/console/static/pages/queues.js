// The list of queues and streams, and the form that adds one.

import { create, path, post } from "../core/api.js";
import { bytes } from "../core/format.js";
import { nameWarnings } from "../core/mistakes.js";
import { QueueOptions } from "../core/queue-options.js";
import { go } from "../core/route.js";
import { entries } from "../widgets/entries.js";
import { choice, number, text } from "../widgets/fields.js";
import { ask } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { heading, policyLink, primaryButton, queueLink, tag } from "../widgets/parts.js";
import { queueState, replicaChips } from "../widgets/replicas.js";
import { minor, numberColumn, rateColumn, textColumn } from "../widgets/table.js";

const deliveries = rateColumn("Deliver", "deliver_get"); // A stream's are not counted.

export const queueColumns = (withVhost) => [
  { label: "Name", sort: "name", cell: (queue) => queueLink(queue.vhost, queue.name) },
  withVhost && textColumn("Virtual host", "vhost"),
  { label: "Type", sort: "type", cell: (queue) => tag(queue.type) },
  { label: "State", sort: "state", cell: queueState },
  minor({ label: "Replicas", sort: "leader", cell: replicaChips }),
  minor({ label: "Policy", sort: "policy", cell: policies }),
  numberColumn("Ready", "messages_ready"),
  numberColumn("Unacked", "messages_unacknowledged"),
  minor(numberColumn("Size", "message_bytes", bytes)),
  numberColumn("Consumers", "consumers"),
  minor(rateColumn("Publish", "publish")),
  minor({ ...deliveries, cell: (queue) => deliveries.cell(queue.type === "stream" ? {} : queue) }),
];

const policies = ({ vhost, policy, operator_policy: operatorPolicy }) => [
  policyLink(vhost, policy),
  policy && operatorPolicy && ", ",
  policyLink(vhost, operatorPolicy, true),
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
        app.vhostsWith("configure").length > 0 &&
          primaryButton("Add queue", () => askToAdd(app, listing, options)),
      ),
      listing.view(page, queueColumns(listing.vhosts.length > 1)),
    ],
  };
}

function askToAdd(app, listing, options) {
  const typeField = choice("type", "Type", options.types, { value: "quorum" });
  const tableField = entries("table", "Arguments");
  options.suggestArguments(typeField, tableField);
  ask(app, {
    title: "Add a queue",
    fields: [
      text("name", "Name", { required: true }),
      listing.vhostField(app.vhostsWith("configure")),
      typeField,
      number("voters", "Voters", { min: 1, placeholder: "3, or every node if fewer" }),
      number("nonVoters", "Non-voters", { min: 0, placeholder: "0" }),
      tableField,
    ],
    verb: "Add",
    async review({ name, vhost, ...values }) {
      const route = path`queues/${vhost}/${name}/preview`;
      return [nameWarnings(name), (await post(route, declaration(values, options))).warnings];
    },
    async submit({ name, vhost, ...values }) {
      await create(path`queues/${vhost}/${name}`, declaration(values, options));
      go(["queues", vhost, name]);
      return `Added ${name}.`;
    },
  });
}

function declaration({ type, voters, nonVoters, table }, options) {
  const votersArgument = options.replicaArgument(type, "voters");
  if (voters && !votersArgument) throw new Error(`A ${type} queue has one voter.`);
  const own = {
    "x-queue-type": type,
    ...(voters && { [votersArgument]: voters }),
    ...(nonVoters && { [options.replicaArgument(type, "non-voters")]: nonVoters }),
  };
  const repeated = Object.keys(own).find((key) => key in table);
  if (repeated) throw new Error(`A field above sets ${repeated} too. Remove its row.`);
  return { durable: true, arguments: { ...table, ...own } };
}
