// Where a queue's replicas are and how they do, and the forms that change them.

import { path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, UNKNOWN } from "../core/format.js";
import { choice } from "./fields.js";
import { ask, askToDestroy } from "./form.js";
import { button, dangerButton, muted, panel, state } from "./parts.js";
import { actionColumn, numberColumn, table, textColumn } from "./table.js";

const MEMBERSHIPS = [
  ["promotable", "Voter, unless the node is a non-voter"],
  ["voter", "Voter"],
  ["non_voter", "Non-voter"],
];

function partOf(queue, node) {
  if (node === queue.leader) return "leader";
  if (queue.voters.includes(node)) return "voter";
  return queue.non_voters.includes(node) ? "non-voter" : "replica"; // Only a leader can tell.
}

const replicasOf = (queue) =>
  queue.members.toSorted().map((name) => ({
    name,
    part: partOf(queue, name),
    isOnline: queue.online.includes(name),
    lag: name === queue.leader ? 0 : queue.replica_lag?.[name],
  }));

export function queueState(queue) {
  if (queue.state !== "running") return state("bad", queue.state);
  const voting = queue.voters.filter((node) => queue.online.includes(node)).length;
  if (voting === queue.voters.length) return state("good", "running");
  const survivesAnother = voting - 1 > queue.voters.length / 2;
  return state("warn", survivesAnother ? "degraded" : "at risk");
}

export function replicaChips(queue) {
  return replicasOf(queue).map(({ name, part, isOnline, lag }) => {
    const title = `${name}: ${part}, ${isOnline ? `lag ${count(lag)}` : "offline"}`;
    const attributes = { class: `replica ${part}${isOnline ? "" : " offline"}`, title };
    return h("span", { ...attributes, role: "img", "aria-label": title }, name);
  });
}

export function replicasPanel(app, queue) {
  const isEditable = app.may("administrator") && queue.type !== "classic";
  const zoneOf = (name) => app.nodes.find((node) => node.name === name)?.zone ?? muted(UNKNOWN);
  const columns = [
    textColumn("Node", "name"),
    { label: "Zone", cell: ({ name }) => zoneOf(name) },
    { label: "Part", cell: ({ part }) => h("span", { class: `replica ${part}` }, part) },
    {
      label: "State",
      cell: (row) => (row.isOnline ? state("good", "online") : state("bad", "offline")),
    },
    numberColumn("Lag (entries)", "lag"),
    isEditable && actionColumn((replica) => rowActions(app, queue, replica)),
  ];
  const free = app.nodes.map((node) => node.name).filter((name) => !queue.members.includes(name));
  const add =
    isEditable && free.length > 0 && button("Add replica", () => askToAdd(app, queue, free));
  return panel("Replicas", table(columns, replicasOf(queue), { none: "There are none." }), add);
}

const routeOf = ({ type, vhost, name }, verb) =>
  path`queues/${type}/${vhost}/${name}/replicas/${verb}`;

function rowActions(app, queue, { name: node, part }) {
  const change = (verb, membership, result) =>
    button(verb, () =>
      ask(app, {
        title: `${verb} the replica on ${node}?`,
        note: `It will be a ${result} of ${queue.name}.`,
        verb,
        async submit() {
          await post(routeOf(queue, "add"), { node, membership });
          return `The replica on ${node} is becoming a ${result}.`;
        },
      }),
    );
  return [
    part === "non-voter" && change("Promote", "voter", "voter"),
    part === "voter" && change("Demote", "non_voter", "non-voter"),
    dangerButton("Remove", () => askToRemove(app, queue, node)),
  ];
}

function askToAdd(app, queue, nodes) {
  ask(app, {
    title: `Add a replica of ${queue.name}`,
    note: "It copies the queue first, and votes only once it has caught up.",
    fields: [choice("node", "Node", nodes), choice("membership", "Part", MEMBERSHIPS)],
    verb: "Add",
    async submit(body) {
      await post(routeOf(queue, "add"), body);
      return `Adding a replica on ${body.node}.`;
    },
  });
}

function askToRemove(app, queue, node) {
  askToDestroy(app, {
    title: `Remove the replica on ${node}?`,
    note: `${queue.name} will have one copy fewer.`,
    verb: "Remove",
    async submit() {
      await remove(routeOf(queue, "delete"), { node });
      return `Removing the replica on ${node}.`;
    },
  });
}
