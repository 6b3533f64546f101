// The consumers of a queue or of a connection.

import { address } from "../core/format.js";
import { link, panel, queueLink, state, tag } from "./parts.js";
import { numberColumn, table, textColumn } from "./table.js";

const OTHER_ENDS = {
  Queue: ({ queue }) => queueLink(queue.vhost, queue.name),
  Connection: ({ channel_details: { connection_name: name, peer_host: host, peer_port: port } }) =>
    link(["connections", name], address(host, port)),
};

const consumerState = (consumer) => [
  consumer.active ? state("good", "active") : state("idle", "waiting"),
  " ",
  consumer.exclusive && tag("exclusive"),
];

/** `otherEnd` is "Queue" or "Connection": the one that the page is not about. */
export function consumersPanel(consumers, otherEnd) {
  const columns = [
    textColumn("Tag", "consumer_tag"),
    { label: otherEnd, cell: OTHER_ENDS[otherEnd] },
    { label: "State", cell: consumerState },
    numberColumn("Prefetch", "prefetch_count"),
  ];
  const key = (consumer) => [consumer.channel_details.name, consumer.consumer_tag];
  return panel("Consumers", table(columns, consumers, { none: "There are no consumers.", key }));
}
