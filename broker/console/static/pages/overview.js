// The cluster at a glance.

import { get } from "../core/api.js";
import { count, rate, rateOf } from "../core/format.js";
import { trafficCharts } from "../widgets/chart.js";
import { findingsPanel } from "../widgets/findings.js";
import { heading, link, muted, panel, tiles } from "../widgets/parts.js";
import { table } from "../widgets/table.js";
import { zones } from "../widgets/zones.js";
import { queueColumns } from "./queues.js";

const DEEPEST = { page: 1, page_size: 8, sort: "messages", sort_reverse: true };
const MAX_RANKED = 1000; // Ranking asks about every queue, which an open tab should not keep doing.

export function overviewPage(app) {
  return {
    title: "Overview",
    async load() {
      const overview = await app.history.load(
        app.range,
        (query) => get("overview", query),
        (answer) => answer.queue_totals,
      );
      const isRanked = overview.object_totals.queues <= MAX_RANKED;
      const deepest = isRanked && (await get("queues", DEEPEST)).items;
      return { overview, deepest };
    },
    view: ({ overview, deepest }) => [
      heading(
        overview.cluster_name,
        muted(`Leveret ${overview.product_version}, seen from ${overview.node}`),
      ),
      totals(overview),
      findingsPanel(app.diagnosis),
      trafficCharts(app, app.history),
      zones(app.nodes),
      deepest && deepestPanel(deepest),
    ],
  };
}

function totals(overview) {
  const { queue_totals: depths, object_totals: objects } = overview;
  return tiles(
    ["Ready", count(depths.messages_ready)],
    ["Unacked", count(depths.messages_unacknowledged)],
    ["Publish", rate(rateOf(overview, "publish"))],
    ["Deliver", rate(rateOf(overview, "deliver_get"))],
    ["Queues", link(["queues"], count(objects.queues))],
    ["Connections", link(["connections"], count(objects.connections))],
    ["Channels", count(objects.channels)],
    ["Consumers", count(objects.consumers)],
  );
}

function deepestPanel(queues) {
  const hasVhosts = queues.some((queue) => queue.vhost !== "/");
  const content = table(queueColumns(hasVhosts), queues, { none: "There are no queues yet." });
  return panel("Deepest queues", content, link(["queues"], "All queues"));
}
