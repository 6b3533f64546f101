// The list of client connections, and one connection with its channels.

import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { address, bytes, count, moment } from "../core/format.js";
import { go } from "../core/route.js";
import { askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import {
  columns,
  dangerButton,
  facts,
  heading,
  link,
  pairs,
  panel,
  state,
  tag,
} from "../widgets/parts.js";
import { numberColumn, table, textColumn } from "../widgets/table.js";

const connectionState = ({ state: word }) => state(word === "running" ? "good" : "warn", word);
const peerOf = ({ peer_host: host, peer_port: port }) => address(host, port);

const COLUMNS = [
  { label: "From", sort: "name", cell: (each) => link(["connections", each.name], peerOf(each)) },
  textColumn("Client's name", "user_provided_name"),
  textColumn("User", "user"),
  textColumn("Virtual host", "vhost"),
  textColumn("Node", "node"),
  {
    label: "State",
    sort: "state",
    cell: (each) => [connectionState(each), " ", each.ssl && tag("TLS")],
  },
  numberColumn("Channels", "channels"),
  numberColumn("Received", "recv_oct", bytes),
  numberColumn("Sent", "send_oct", bytes),
  numberColumn("Since", "connected_at", moment),
];

const CHANNEL_COLUMNS = [
  { label: "Number", cell: (channel) => channel.number },
  {
    label: "Mode",
    cell: (each) => [each.confirm && tag("confirm"), each.transactional && tag("transactional")],
  },
  numberColumn("Consumers", "consumer_count"),
  numberColumn("Prefetch", "prefetch_count"),
  numberColumn("Unacked", "messages_unacknowledged"),
  numberColumn("Uncommitted", "messages_uncommitted"),
];

export function connectionsPage(app) {
  const listing = new Listing(app, "connections", "connections");
  return {
    title: "Connections",
    load: () => listing.load(),
    view: (page) => [heading("Connections"), listing.view(page, COLUMNS)],
  };
}

export function connectionPage(app, name) {
  return {
    title: name,
    load: () =>
      Promise.all([get(path`connections/${name}`), get(path`connections/${name}/channels`)]),
    view: ([connection, channels]) => [
      heading(
        name,
        connectionState(connection),
        dangerButton("Close", () => askToClose(app, name)),
      ),
      columns(
        panel("Connection", details(connection)),
        panel("Client", facts(["Properties", pairs(connection.client_properties)])),
      ),
      panel("Channels", table(CHANNEL_COLUMNS, channels, { none: "There are no channels." })),
    ],
  };
}

const details = (connection) =>
  facts(
    ["User", h("span", { class: "name" }, `${connection.user} (${connection.auth_mechanism})`)],
    ["Virtual host", h("span", { class: "name" }, connection.vhost)],
    ["Node", connection.node],
    ["Protocol", `${connection.protocol}${connection.ssl ? " over TLS" : ""}`],
    ["Since", moment(connection.connected_at)],
    ["Heartbeat", connection.timeout ? `${count(connection.timeout)} s` : "off"],
    ["Received", bytes(connection.recv_oct)],
    ["Sent", `${bytes(connection.send_oct)}, with ${bytes(connection.send_pend)} waiting`],
  );

function askToClose(app, name) {
  askToDestroy(app, {
    title: `Close ${name}?`,
    note: "Its unacknowledged messages are requeued, and its exclusive queues deleted.",
    verb: "Close",
    async submit() {
      await remove(path`connections/${name}`);
      go(["connections"]);
      return "Closed the connection.";
    },
  });
}
