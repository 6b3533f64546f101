// One queue or stream.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { address, bytes, count, rate, rateOf } from "../core/format.js";
import { bindingsPanel } from "../widgets/bindings.js";
import { trafficCharts } from "../widgets/chart.js";
import { History } from "../widgets/history.js";
import { MessageBrowser } from "../widgets/messages.js";
import {
  columns,
  facts,
  heading,
  link,
  muted,
  pairs,
  panel,
  state,
  tag,
  tiles,
} from "../widgets/parts.js";
import { queueState, replicasPanel } from "../widgets/replicas.js";
import { streamPanels } from "../widgets/segments.js";
import { numberColumn, table, textColumn } from "../widgets/table.js";
import { queueActions } from "./queue-actions.js";

const STREAM_SERIES = { depths: { ready: "Messages" }, rates: { publish: "Publish" } };

export function queuePage(app, vhost, name) {
  const history = new History();
  const browser = new MessageBrowser(app, vhost, name);
  return {
    title: name,
    async load() {
      const queue = await get(path`queues/${vhost}/${name}`, history.query);
      const isStream = queue.type === "stream";
      const [bindings, segments, readers] = await Promise.all([
        get(path`queues/${vhost}/${name}/bindings`),
        isStream && get(path`stream/segments/${vhost}/${name}`),
        isStream && get(path`stream/consumers/${vhost}/${name}`),
      ]);
      history.record(queue, queue);
      return { queue, isStream, bindings, segments, readers };
    },
    view: ({ queue, isStream, bindings, segments, readers }) => [
      heading(name, about(queue), queueActions(app, queue)),
      queue.reason && h("p", { class: "error" }, queue.reason),
      isStream ? streamTotals(queue) : queueTotals(queue),
      trafficCharts(app, history, isStream ? STREAM_SERIES : {}),
      isStream && streamPanels(queue, segments, readers),
      columns(replicasPanel(app, queue), settingsPanel(queue)),
      browser.view(queue),
      columns(
        consumersPanel(queue.consumer_details),
        bindingsPanel(app, bindings, { vhost, destination: name, destination_type: "queue" }),
      ),
    ],
  };
}

const about = (queue) => [
  tag(queue.type),
  !queue.durable && tag("transient"),
  queue.auto_delete && tag("auto-delete"),
  queue.exclusive && tag("exclusive"),
  queueState(queue),
  muted(`in ${queue.vhost}`),
];

const queueTotals = (queue) =>
  tiles(
    ["Ready", count(queue.messages_ready)],
    ["Unacked", count(queue.messages_unacknowledged)],
    queue.messages_delayed > 0 && ["Delayed", count(queue.messages_delayed)],
    queue.messages_dlx > 0 && ["To dead-letter", count(queue.messages_dlx)],
    ["Size", bytes(queue.message_bytes)],
    ["Consumers", count(queue.consumers)],
    ["Publish", rate(rateOf(queue, "publish"))],
    ["Deliver", rate(rateOf(queue, "deliver_get"))],
    ["Redeliver", rate(rateOf(queue, "redeliver"))],
  );

const streamTotals = (stream) =>
  tiles(
    ["Messages", count(stream.messages)],
    ["Size", bytes(stream.message_bytes)],
    ["First offset", count(stream.first_offset)],
    ["Next offset", count(stream.next_offset)],
    ["Consumers", count(stream.consumers)],
    ["Publish", rate(rateOf(stream, "publish"))],
  );

function settingsPanel(queue) {
  const policy = (label, name, operator) =>
    name && [label, link(["policies"], name, { name, operator })];
  const content = facts(
    ["Arguments", pairs(queue.arguments)],
    policy("Policy", queue.policy),
    policy("Operator policy", queue.operator_policy, true),
    ["From policies", pairs(queue.effective_policy_definition)],
    ["Raft term", count(queue.term)],
    ["Commit index", count(queue.commit_index)],
  );
  return panel("Settings", content);
}

function consumersPanel(consumers) {
  const connection = ({ channel_details: { connection_name: name, peer_host, peer_port } }) =>
    link(["connections", name], address(peer_host, peer_port));
  const shown = [
    textColumn("Tag", "consumer_tag"),
    { label: "Connection", cell: connection },
    {
      label: "State",
      cell: ({ active }) => (active ? state("good", "active") : state("idle", "waiting")),
    },
    numberColumn("Prefetch", "prefetch_count"),
  ];
  const key = (consumer) => [consumer.channel_details.name, consumer.consumer_tag];
  return panel("Consumers", table(shown, consumers, { none: "There are no consumers.", key }));
}
