// Where a queue's replicas are and how they do, and the forms that change them.

import { get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, listed, plural, UNKNOWN } from "../core/format.js";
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
  if (queue.at_risk) return state("warn", "at risk");
  const isWhole = queue.voters.every((node) => queue.online.includes(node));
  return isWhole ? state("good", "running") : state("warn", "degraded");
}

export function replicaChips(queue) {
  return replicasOf(queue).map(({ name, part, isOnline, lag }) => {
    const title = `${name}: ${part}, ${isOnline ? `lag ${count(lag)}` : "offline"}`;
    const attributes = { class: `replica ${part}${isOnline ? "" : " offline"}`, title };
    return h("span", { ...attributes, role: "img", "aria-label": title }, name);
  });
}

export function replicasPanel(app, queue) {
  const isEditable = app.may("administrator") && queue.type !== "classic" && queue.leader;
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
  const free = app.nodes
    .filter((node) => node.running && !queue.members.includes(node.name))
    .map((node) => node.name);
  const add =
    isEditable && free.length > 0 && button("Add replica", () => askToAdd(app, queue, free));
  return panel("Replicas", table(columns, replicasOf(queue), { none: "There are none." }), add);
}

const routeOf = ({ type, vhost, name }, verb) =>
  path`queues/${type}/${vhost}/${name}/replicas/${verb}`;

function rowActions(app, queue, { name: node, part, isOnline }) {
  const change = (verb, membership, result, preview) =>
    button(verb, () =>
      ask(app, {
        title: `${verb} the replica on ${node}?`,
        note: `It will be a ${result} of ${queue.name}.`,
        verb,
        preview,
        async submit() {
          await post(routeOf(queue, "add"), { node, membership });
          return `The replica on ${node} is becoming a ${result}.`;
        },
      }),
    );
  return [
    part === "non-voter" && isOnline && change("Promote", "voter", "voter"),
    part === "voter" && change("Demote", "non_voter", "non-voter", () => withoutVote(queue, node)),
    queue.members.length > 1 && dangerButton("Remove", () => askToRemove(app, queue, node)),
  ];
}

/** Warns of what the queue is left with if the node no longer votes. */
async function withoutVote({ vhost, name }, node) {
  const { voters: all, online } = await get(path`queues/${vhost}/${name}`);
  if (!all.includes(node)) return null;
  const voters = all.filter((each) => each !== node);
  const absent = voters.filter((each) => !online.includes(each));
  const spare = voters.length - absent.length - (Math.floor(voters.length / 2) + 1);
  if (spare < 0 && absent.length > 0) {
    const cause = `${listed(absent)} cannot be reached`;
    throw new Error(`${cause}, so ${name} would have no majority without the vote of ${node}.`);
  }
  const left = plural(Math.max(voters.length, 1), "voter");
  const loss = voters.length < 2 ? ", and losing that node's disk loses confirmed messages" : "";
  return spare <= 0 && `${name} will be at risk with ${left}: one failure stops it${loss}.`;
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
    preview: () => withoutVote(queue, node),
    async submit() {
      await remove(routeOf(queue, "delete"), { node });
      return `Removing the replica on ${node}.`;
    },
  });
}
