// Nodes: their resources, what each makes of a partition, and maintenance.

import { get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, duration, listed, moment, UNKNOWN } from "../core/format.js";
import { checkbox, typedName } from "../widgets/fields.js";
import { aboutQueues, AT_RISK, DOWN, subjectLink } from "../widgets/findings.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { button, dangerButton, heading, muted, panel, state, tag } from "../widgets/parts.js";
import { actionColumn, minor, numberColumn, table, textColumn } from "../widgets/table.js";
import { nodeState } from "../widgets/zones.js";

const STATES = {
  queue_lost: ["bad", "lost"],
  queue_unavailable: ["bad", "down"],
  quorum_at_risk: ["warn", "at risk"],
};

const withLimit = (label, field, word, limit) => ({
  label,
  kind: "number",
  cell: (node) => [bytes(node[field]), limit in node && muted(` ${word} ${bytes(node[limit])}`)],
});

const PARTITION_COLUMNS = [
  textColumn("Node", "name"),
  { label: "Cannot reach", cell: (node) => node.partitions.join(", ") || muted(UNKNOWN) },
  { label: "Mode", cell: (node) => tag(node.partition_handling.mode) },
  {
    label: "Why",
    kind: "wide",
    cell: (node) => h("span", { class: "name" }, node.partition_handling.reason),
  },
  {
    label: "Decision",
    kind: "wide",
    cell: (node) => h("span", { class: "name" }, node.partition_handling.decision),
  },
  { label: "Since", kind: "number", cell: (node) => moment(node.partition_handling.decided_at) },
];

export function nodesPage(app) {
  const mayChange = app.may("administrator");
  const columns = [
    textColumn("Node", "name"),
    textColumn("Zone", "zone"),
    { label: "Role", cell: (node) => tag(node.role) },
    { label: "State", cell: nodeState },
    numberColumn("Leaders", "leaders"),
    numberColumn("Replicas", "replicas"),
    numberColumn("Connections", "sockets_used"),
    withLimit("Memory", "mem_used", "of", "mem_limit"),
    withLimit("Disk free", "disk_free", "min", "disk_free_limit"),
    minor(numberColumn("Uptime", "uptime", duration)),
    mayChange && actionColumn((node) => nodeActions(app, node)),
  ];
  const none = "No node answers.";
  return {
    title: "Nodes",
    load: async () => ({}), // The app fetches them for every page.
    view: () => [
      heading("Nodes", null, mayChange && button("Rebalance leaders", () => askToRebalance(app))),
      panel("Members", table(columns, app.nodes, { none })),
      troubledPanel(app.diagnosis),
      panel(
        "Partition handling",
        table(
          PARTITION_COLUMNS,
          app.nodes.filter((node) => node.partition_handling),
          { none },
        ),
      ),
    ],
  };
}

function nodeActions(app, node) {
  const { name, running, being_drained: isDrained } = node;
  return [
    running && !isDrained && button("Drain", () => askToDrain(app, name)),
    running && isDrained && button("Revive", () => askToRevive(app, name)),
    (isDrained || !running) && dangerButton("Forget", () => askToForget(app, name)),
  ];
}

async function isRunning(name) {
  return (await get(path`nodes/${name}`, { columns: "running" })).running;
}

/** The API would only change a mark, which the node clears when it starts. */
async function requireRunning(name) {
  if (!(await isRunning(name))) throw new Error(`${name} cannot be reached, so nothing was done.`);
}

/** `consequences` has, for each fate that is to be told of, the words before the names. */
async function impactWarnings(name, consequences) {
  const { affected, totals } = await get(path`nodes/${name}/impact`);
  return Object.entries(consequences).map(([fate, words]) => {
    const names = affected.filter((each) => each.fate === fate).map((each) => each.description);
    return totals[fate] && `${words}: ${listed(names, { total: totals[fate] })}.`;
  });
}

function askToDrain(app, name) {
  ask(app, {
    title: `Drain ${name}?`,
    note: "It hands over its leaders, closes its clients' connections and takes no new ones.",
    verb: "Drain",
    preview: () =>
      impactWarnings(name, {
        only_copy: `Only ${name} holds these, so they stop when it does`,
        down: `These have no majority without ${name}`,
        at_risk: `While ${name} is stopped, one more failure would stop these`,
      }),
    async submit() {
      await requireRunning(name);
      await post(path`nodes/${name}/drain`);
      return `${name} is draining.`;
    },
  });
}

function askToRevive(app, name) {
  ask(app, {
    title: `Revive ${name}?`,
    note: "It takes clients and leaders again.",
    verb: "Revive",
    async submit() {
      await requireRunning(name);
      await post(path`nodes/${name}/revive`);
      return `Revived ${name}.`;
    },
  });
}

function askToForget(app, name) {
  let wasRunning;
  askToDestroy(app, {
    title: `Forget ${name}?`,
    note: "It leaves the cluster for good, and can return only with an empty data directory.",
    fields: [checkbox("force", "Even if queues are left without a majority"), typedName(name)],
    verb: "Forget",
    async preview() {
      wasRunning = await isRunning(name);
      if (wasRunning) return h("p", {}, "It is running, so it first hands over all its replicas.");
      return impactWarnings(name, {
        only_copy: "These will be lost, with all their messages",
        down: "These are down, and stay so until their other nodes return or you force them online",
        at_risk: "These are at risk until they have a replica on another node",
      });
    },
    async submit({ force }) {
      if (wasRunning) await requireRunning(name); // Or its only copies would be lost unannounced.
      await remove(path`nodes/${name}?force=${force}`);
      return wasRunning ? `${name} is leaving.` : `Forgot ${name}.`;
    },
  });
}

function troubledPanel(diagnosis) {
  const { found, total } = aboutQueues(diagnosis, [...DOWN, ...AT_RISK]);
  const columns = [
    { label: "Queue", cell: subjectLink },
    textColumn("Virtual host", "vhost"),
    { label: "State", cell: ({ kind }) => state(...STATES[kind]) },
    { label: "Why", kind: "wide", cell: ({ why }) => h("span", { class: "name prose" }, why) },
  ];
  const content = table(columns, found, { key: (each) => [each.vhost, each.what] });
  const part = total > found.length && muted(`${count(found.length)} of ${count(total)}`);
  return total > 0 && panel("Queues that are down or at risk", content, part);
}

function askToRebalance(app) {
  ask(app, {
    title: "Rebalance leaders?",
    note: "Queues' leaders are spread evenly over the nodes that hold their replicas.",
    verb: "Rebalance",
    submit: () => post("rebalance/queues").then(() => "The leaders are being spread."),
  });
}
