// One queue or stream.

import { find, get, path } from "../core/api.js";
import { Background } from "../core/background.js";
import { h } from "../core/dom.js";
import { bytes, count, rate, rateOf } from "../core/format.js";
import { QueueOptions } from "../core/queue-options.js";
import { bindingsPanel } from "../widgets/bindings.js";
import { trafficCharts } from "../widgets/chart.js";
import { consumersPanel } from "../widgets/consumers.js";
import { findingsPanel } from "../widgets/findings.js";
import { History } from "../widgets/history.js";
import { MessageBrowser } from "../widgets/messages.js";
import { movesPanel } from "../widgets/moves.js";
import {
  columns,
  facts,
  heading,
  muted,
  pairs,
  panel,
  policyLink,
  tag,
  tiles,
} from "../widgets/parts.js";
import { queueState, replicasPanel } from "../widgets/replicas.js";
import { streamPanels } from "../widgets/segments.js";
import { queueActions } from "./queue-actions.js";

const STREAM_SERIES = { depths: { ready: "Messages" }, rates: { publish: "Publish" } };

export function queuePage(app, vhost, name) {
  const [history, browser, options] = [new History(), new MessageBrowser(app), new QueueOptions()];
  const diagnosis = new Background(
    () => get(path`diagnosis/${vhost}/${name}`),
    () => app.draw(),
  );
  const asDestination = { vhost, destination: name, destination_type: "queue" };
  let granted;
  return {
    title: name,
    async load() {
      const route = path`queues/${vhost}/${name}`;
      granted ??= await get(path`rights/${vhost}/queue/${name}`);
      const queue = await history.load(app.range, (query) => get(route, query));
      const [isStream, rights] = [queue.type === "stream", usable(granted, queue)];
      diagnosis.refresh();
      const [bindings, moves, segments, readers] = await Promise.all([
        get(`${route}/bindings`),
        !isStream && rights.read && rights.publish && get(`${route}/moves`).catch(() => []),
        isStream && find(path`stream/segments/${vhost}/${name}`),
        isStream && get(path`stream/consumers/${vhost}/${name}`),
        browser.follow(queue),
        options.load(),
      ]);
      return { queue, isStream, rights, bindings, moves, segments, readers };
    },
    view: ({ queue, isStream, rights, bindings, moves, segments, readers }) => [
      heading(name, about(queue), queueActions(app, queue, rights, options)),
      queue.reason && h("p", { class: "error" }, queue.reason),
      isStream ? streamTotals(queue) : queueTotals(queue),
      findingsPanel(diagnosis.value, { isOwn: true }),
      trafficCharts(app, history, isStream ? STREAM_SERIES : {}),
      isStream && streamPanels(queue, segments ?? [], readers),
      rights.read && browser.view(rights),
      moves && movesPanel(app, queue, moves),
      columns(replicasPanel(app, queue), settingsPanel(queue)),
      columns(
        consumersPanel(queue.consumer_details, "Connection"),
        bindingsPanel(app, "Bindings", bindings, asDestination, rights),
      ),
    ],
  };
}

/** The user's rights, less what a queue refuses that has stopped or belongs to a connection. */
function usable(granted, { state, exclusive }) {
  const isRunning = state === "running";
  return {
    configure: granted.configure,
    write: granted.write && !exclusive,
    read: granted.read && isRunning && !exclusive,
    publish: granted.publish && isRunning,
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
  const policy = (label, name, isOperator) =>
    name && [label, policyLink(queue.vhost, name, isOperator)];
  const content = facts(
    ["Arguments", pairs(queue.arguments)],
    policy("Policy", queue.policy),
    policy("Operator policy", queue.operator_policy, true),
    ["From policies", pairs(queue.effective_policy_definition)],
    ...(queue.former_declarations ?? []).map(({ type, arguments: table }) => [
      "Formerly",
      pairs({ ...table, "x-queue-type": type }),
    ]),
    ["Raft term", count(queue.term)],
    ["Commit index", count(queue.commit_index)],
  );
  return panel("Settings", content);
}
