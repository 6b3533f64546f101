// Nodes: their resources, what each makes of a partition, and maintenance.

import { path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, duration, moment, UNKNOWN } from "../core/format.js";
import { ask } from "../widgets/form.js";
import { button, dangerButton, heading, muted, panel, tag } from "../widgets/parts.js";
import { actionColumn, numberColumn, table, textColumn } from "../widgets/table.js";
import { nodeState } from "../widgets/zones.js";

const OPERATIONS = {
  Drain: {
    note: "It hands over its leaders, closes its clients' connections and takes no new ones.",
    run: (name) => post(path`nodes/${name}/drain`),
    outcome: "Drained",
  },
  Revive: {
    note: "It takes clients and leaders again.",
    run: (name) => post(path`nodes/${name}/revive`),
    outcome: "Revived",
  },
  Forget: {
    note: "It leaves the cluster for good, and queues that only it holds are lost.",
    run: (name) => remove(path`nodes/${name}`),
    outcome: "Forgot",
    isDangerous: true,
  },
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
  { label: "Why", cell: (node) => h("span", { class: "name" }, node.partition_handling.reason) },
  {
    label: "Decision",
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
    numberColumn("Uptime", "uptime", duration),
    mayChange && actionColumn((node) => nodeActions(app, node)),
  ];
  const none = "No node answers.";
  return {
    title: "Nodes",
    async load() {
      if (!app.may("monitoring"))
        throw new Error("Nodes are shown to users with the tag monitoring.");
      return {}; // The app fetches them for every page.
    },
    view: () => [
      heading("Nodes", null, mayChange && button("Rebalance leaders", () => askToRebalance(app))),
      panel("Members", table(columns, app.nodes, { none })),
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

function nodeActions(app, { name, running, being_drained: isDrained }) {
  const offer = (verb) => {
    const { run, outcome, ...options } = OPERATIONS[verb];
    const submit = () => run(name).then(() => `${outcome} ${name}.`);
    const open = () => ask(app, { title: `${verb} ${name}?`, verb, submit, ...options });
    return (options.isDangerous ? dangerButton : button)(verb, open);
  };
  return [offer(isDrained ? "Revive" : "Drain"), (isDrained || !running) && offer("Forget")];
}

function askToRebalance(app) {
  ask(app, {
    title: "Rebalance leaders?",
    note: "Queues' leaders are spread evenly over the nodes that hold their replicas.",
    verb: "Rebalance",
    submit: () => post("rebalance/queues").then(() => "Rebalanced the leaders."),
  });
}
