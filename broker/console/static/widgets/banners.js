// What is wrong with the cluster, above every page.

import { h } from "../core/dom.js";
import { count, listed, listedParts } from "../core/format.js";
import { aboutQueues, AT_RISK, DOWN, subjectLink } from "./findings.js";

const MOST_NAMED = 3;
// Every user is told of these, also one who may not list the nodes.
const PUBLIC_KINDS = ["memory_alarm", "disk_alarm", "node_cut_off"];

const banner = (tone, title, text) =>
  h("p", { class: `banner ${tone}` }, h("strong", {}, title), " ", text);
const namesOf = (nodes) => listed(nodes.map((node) => node.name));

export function banners({ nodes, absence, diagnosis }, error, hasData) {
  const blocked = (names) => `Publishers are blocked until it clears on ${names}.`;
  const alarms = [
    ["mem_alarm", "Memory alarm.", blocked],
    ["disk_free_alarm", "Disk alarm.", blocked],
    ["disk_hung_alarm", "Hung disk.", (names) => `Other nodes do the work of ${names}.`],
    ["clock_skew_alarm", "Wrong clock.", (names) => `The time on ${names} is ignored.`],
    ["log_conflict_alarm", "Log conflict.", (names) => `A replica has stopped on ${names}.`],
  ];
  return [
    error && banner("bad", error.message, hasData && "The figures below are the last known."),
    partition(nodes),
    absence && banner("warn", "Partition or node down.", absence),
    alarms.map(([alarm, title, explain]) => {
      const raised = nodes.filter((node) => node[alarm]);
      return raised.length > 0 && banner("bad", title, explain(namesOf(raised)));
    }),
    nodes.length === 0 &&
      diagnosis?.findings
        .filter(({ kind }) => PUBLIC_KINDS.includes(kind))
        .map(({ what, why }) => banner("bad", what, why)),
    queues(diagnosis, DOWN, "bad", "down", "Nothing is confirmed or delivered by"),
    queues(diagnosis, AT_RISK, "warn", "at risk", "One more failure would stop"),
  ];
}

function queues(diagnosis, kinds, tone, condition, consequence) {
  const { found, total } = aboutQueues(diagnosis, kinds);
  const title = `${count(total)} ${total === 1 ? "queue is" : "queues are"} ${condition}.`;
  const names = listedParts(found.map(subjectLink), { most: MOST_NAMED, total });
  return total > 0 && banner(tone, title, [consequence, " ", names, "."]);
}

/** From one side, a node that is down and one that is cut off look the same. */
function partition(nodes) {
  const silent = nodes.filter((node) => !node.running);
  const paused = nodes.filter((node) => node.running && node.paused);
  const isRunning = (name) => nodes.some((node) => node.name === name && node.running);
  const brokenLinks = nodes
    .filter((node) => node.running && node.partitions?.some(isRunning))
    .map((node) => `${node.name} cannot reach ${listed(node.partitions.filter(isRunning))}.`);
  const facts = [
    silent.length > 0 && `${namesOf(silent)} cannot be reached from here.`,
    ...brokenLinks,
    paused.length > 0 && `Clients are refused on ${namesOf(paused)} until a majority is back.`,
  ].filter(Boolean);
  if (facts.length === 0) return null;
  const title = brokenLinks.length > 0 ? "Network partition." : "Partition or node down.";
  const caveat = "Totals leave out queues that have no leader in reach.";
  return banner(paused.length > 0 ? "bad" : "warn", title, [...facts, caveat].join(" "));
}
