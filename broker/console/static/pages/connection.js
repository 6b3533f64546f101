// One connection, with what its protocol has: channels, links, publishers or subscriptions.

import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, moment } from "../core/format.js";
import { go } from "../core/route.js";
import { consumersPanel } from "../widgets/consumers.js";
import { askToDestroy } from "../widgets/form.js";
import {
  columns,
  dangerButton,
  facts,
  heading,
  muted,
  pairs,
  panel,
  queueLink,
  tag,
} from "../widgets/parts.js";
import { numberColumn, table, textColumn } from "../widgets/table.js";
import { clientName, connectionState } from "./connections.js";

const CHANNEL_COLUMNS = [
  { label: "Number", cell: (channel) => channel.number },
  {
    label: "Mode",
    cell: (each) => [each.confirm && tag("confirm"), each.transactional && tag("transactional")],
  },
  numberColumn("Consumers", "consumer_count"),
  numberColumn("Prefetch", "prefetch_count"),
  numberColumn("Unacked", "messages_unacknowledged"),
  numberColumn("Unconfirmed", "messages_unconfirmed"),
  numberColumn("Uncommitted", "messages_uncommitted"),
];

const LINK_COLUMNS = [
  textColumn("Link", "link_name"),
  { label: "Session", cell: (link) => link.session },
  { label: "The client", cell: (link) => tag(link.role) },
  textColumn("Address", "address"),
  numberColumn("Credit", "credit"),
  numberColumn("Deliveries", "delivery_count"),
  numberColumn("Unconfirmed", "unconfirmed_messages"),
];

const PUBLISHER_COLUMNS = [
  { label: "Stream", cell: ({ queue }) => queueLink(queue.vhost, queue.name) },
  textColumn("Reference", "reference"),
  numberColumn("Published", "published"),
  numberColumn("Confirmed", "confirmed"),
];

async function channels({ name }) {
  const rows = await get(path`connections/${name}/channels`);
  return () => panel("Channels", table(CHANNEL_COLUMNS, rows, { none: "There are no channels." }));
}

async function links({ name }) {
  const sessions = await get(path`connections/${name}/sessions`);
  const rows = sessions.flatMap(({ channel_number: session, ...its }) => [
    ...its.incoming_links.map((l) => ({ ...l, session, role: "sends", address: l.target_address })),
    ...its.outgoing_links.map((l) => ({
      ...l,
      session,
      role: "receives",
      address: l.source_address,
    })),
  ]);
  const options = { none: "There are no links.", key: (link) => [link.session, link.handle] };
  return () => panel("Links", table(LINK_COLUMNS, rows, options));
}

async function publishers({ vhost, name }) {
  const rows = await get(path`stream/connections/${vhost}/${name}/publishers`);
  const options = { none: "There are no publishers.", key: (each) => each.publisher_id };
  return () => panel("Publishers", table(PUBLISHER_COLUMNS, rows, options));
}

async function subscriptions(connection) {
  const shown = [{ label: "Topic filter", cell: (filter) => h("code", { class: "name" }, filter) }];
  const options = { none: "There are no subscriptions.", key: (filter) => filter };
  const unacked = `${count(connection.messages_unacknowledged)} unacked`;
  return () =>
    panel("Subscriptions", table(shown, connection.subscriptions, options), muted(unacked));
}

/** Fetches what is particular to the connection's protocol, and returns what draws it. */
function particularsOf(connection) {
  if (connection.subscriptions) return subscriptions(connection);
  if (/stream/i.test(connection.protocol)) return publishers(connection);
  return (/AMQP 1/.test(connection.protocol) ? links : channels)(connection);
}

export function connectionPage(app, name) {
  return {
    title: name,
    gone: "This connection is closed.",
    async load() {
      const connection = await get(path`connections/${name}`);
      const consumers = get(path`connections/${name}/consumers`);
      return Promise.all([connection, consumers, particularsOf(connection)]);
    },
    view: ([connection, consumers, particulars]) => [
      heading(
        clientName(connection) || name,
        [tag(connection.protocol), connectionState(connection)],
        (app.may("administrator") || connection.user === app.user.name) &&
          dangerButton("Close", () => askToClose(app, connection)),
      ),
      columns(
        panel("Connection", details(connection)),
        panel("Client", facts(["Properties", pairs(connection.client_properties)])),
      ),
      !connection.subscriptions && consumersPanel(consumers, "Queue"),
      particulars(),
    ],
  };
}

const details = (connection) =>
  facts(
    ["Addresses", h("span", { class: "name" }, connection.name)],
    ["User", h("span", { class: "name" }, `${connection.user} (${connection.auth_mechanism})`)],
    ["Virtual host", h("span", { class: "name" }, connection.vhost)],
    ["Node", connection.node],
    ["Protocol", `${connection.protocol}${connection.ssl ? " over TLS" : ""}`],
    ["Since", moment(connection.connected_at)],
    ["Heartbeat", connection.timeout ? `${count(connection.timeout)} s` : "off"],
    ["Received", bytes(connection.recv_oct)],
    ["Sent", `${bytes(connection.send_oct)}, with ${bytes(connection.send_pend)} waiting`],
  );

function askToClose(app, connection) {
  askToDestroy(app, {
    title: `Close ${clientName(connection) || connection.name}?`,
    note: connection.subscriptions
      ? "Its will is published. Unless its session is kept, its waiting messages are dropped."
      : "Its unacknowledged messages are requeued. Its exclusive queues are deleted with their " +
        "messages, and so is an auto-delete queue whose last consumer it has.",
    verb: "Close",
    async submit() {
      await remove(path`connections/${connection.name}`);
      go(["connections"]);
      return "Closed the connection.";
    },
  });
}
