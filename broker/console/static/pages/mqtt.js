// What a virtual host keeps for MQTT clients: their sessions, and the retained messages.

import { path, remove } from "../core/api.js";
import { bytes, moment, plural } from "../core/format.js";
import { askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { dangerButton, heading, link, pairs, state } from "../widgets/parts.js";
import { actionColumn, numberColumn, textColumn } from "../widgets/table.js";

const LISTS = {
  sessions: { title: "MQTT sessions", noun: "sessions", field: "client_id", label: "client id" },
  retained: {
    title: "Retained messages",
    noun: "retained messages",
    field: "topic",
    label: "topic",
  },
};

export const isMqttList = (name) => Object.hasOwn(LISTS, name);

/** Links to the lists about clients, except the one that is being shown. */
export const clientLinks = (app, shown) => [
  shown && link(["connections"], "Connections"),
  app.may("monitoring") &&
    Object.entries(LISTS).map(
      ([mqtt, { title }]) => mqtt !== shown && link(["connections"], title, { mqtt }),
    ),
];

const RETAINED_COLUMNS = [
  textColumn("Topic", "topic"),
  numberColumn("QoS", "qos"),
  numberColumn("Stored size", "size_bytes", bytes),
  numberColumn("Expires", "expires_at", moment),
];

const sessionColumns = (app) => [
  textColumn("Client id", "client_id"),
  {
    label: "State",
    sort: "connected",
    cell: (each) => (each.connected ? state("good", "connected") : state("idle", "offline")),
  },
  { label: "Subscriptions and QoS", kind: "wide", cell: (each) => pairs(each.subscriptions) },
  numberColumn("Messages", "messages"),
  numberColumn("Expires", "expires_at", moment),
  app.may("administrator") &&
    actionColumn((session) => dangerButton("Delete", () => askToDelete(app, session))),
];

export function mqttPage(app, list) {
  const { title, noun, field, label } = LISTS[list];
  const options = { byVhost: "one", searched: field, searchLabel: label };
  const listing = new Listing(app, `mqtt/${list}`, noun, options);
  return {
    title,
    load: () => listing.load(),
    view: (page) => [
      heading(title, clientLinks(app, list)),
      listing.view(page, list === "sessions" ? sessionColumns(app) : RETAINED_COLUMNS, {
        key: (row) => row[field],
      }),
    ],
  };
}

function askToDelete(app, { client_id: id, messages, connected }) {
  const { vhost } = app.route.query;
  askToDestroy(app, {
    title: `Delete the session of ${id}?`,
    note: "Its subscriptions go with it.",
    preview: () => [
      messages > 0 && `${plural(messages, "message")} will be gone for good.`,
      connected && "Its connection will be closed.",
    ],
    async submit() {
      await remove(path`mqtt/sessions/${vhost}/${id}`);
      return `Deleted the session of ${id}.`;
    },
  });
}
