// The list of client connections, of every protocol.

import { h } from "../core/dom.js";
import { address, bytes, moment } from "../core/format.js";
import { Listing } from "../widgets/listing.js";
import { heading, link, state, tag } from "../widgets/parts.js";
import { minor, numberColumn, textColumn } from "../widgets/table.js";
import { clientLinks, isMqttList, mqttPage } from "./mqtt.js";

const SEARCHED = "name,user_provided_name,client_id,user,vhost,protocol,node";

export const connectionState = ({ state: word }) =>
  state(word === "running" ? "good" : "warn", word);
export const clientName = (connection) => connection.user_provided_name ?? connection.client_id;
const peerOf = ({ peer_host: host, peer_port: port }) => address(host, port);

const COLUMNS = [
  { label: "From", sort: "name", cell: (each) => link(["connections", each.name], peerOf(each)) },
  {
    label: "Client's name",
    sort: "user_provided_name",
    cell: (each) => h("span", { class: "name" }, clientName(each)),
  },
  {
    label: "Protocol",
    sort: "protocol",
    cell: (each) => [tag(each.protocol), each.ssl && tag("TLS")],
  },
  textColumn("User", "user"),
  textColumn("Virtual host", "vhost"),
  textColumn("Node", "node"),
  { label: "State", sort: "state", cell: connectionState },
  minor(numberColumn("Channels", "channels")),
  minor(numberColumn("Received", "recv_oct", bytes)),
  minor(numberColumn("Sent", "send_oct", bytes)),
  minor(numberColumn("Since", "connected_at", moment)),
];

export function connectionsPage(app) {
  if (isMqttList(app.route.query.mqtt)) return mqttPage(app, app.route.query.mqtt);
  const listing = new Listing(app, "connections", "connections", {
    searched: SEARCHED,
    searchLabel: "name, user, vhost or protocol",
  });
  return {
    title: "Connections",
    load: () => listing.load(),
    view: (page) => [heading("Connections", clientLinks(app)), listing.view(page, COLUMNS)],
  };
}
