// What is wrong with the cluster, above every page.

import { h } from "../core/dom.js";
import { listed } from "../core/format.js";

const banner = (tone, title, text) =>
  h("p", { class: `banner ${tone}` }, h("strong", {}, title), " ", text);
const namesOf = (nodes) => listed(nodes.map((node) => node.name));

export function banners(nodes, error, hasData) {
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
    alarms.map(([alarm, title, explain]) => {
      const raised = nodes.filter((node) => node[alarm]);
      return raised.length > 0 && banner("bad", title, explain(namesOf(raised)));
    }),
  ];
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
