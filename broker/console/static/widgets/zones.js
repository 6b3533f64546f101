// The cluster's nodes, grouped by zone.

import { h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { facts, muted, panel, state, tag } from "./parts.js";

export function nodeState(node) {
  if (!node.running) return state("bad", "unreachable");
  if (node.paused) return state("bad", "paused");
  if (node.mem_alarm) return state("bad", "memory alarm");
  if (node.disk_free_alarm) return state("bad", "disk alarm");
  if (node.disk_hung_alarm) return state("bad", "hung disk");
  if (node.log_conflict_alarm) return state("bad", "log conflict");
  if (node.clock_skew_alarm) return state("warn", "wrong clock");
  if (node.being_drained) return state("warn", "drained");
  return state("good", "running");
}

export function zones(nodes) {
  const byZone = Map.groupBy(nodes, (node) => node.zone ?? "");
  const zone = (name) => {
    const members = byZone.get(name);
    const running = members.filter((node) => node.running).length;
    const cards = h("div", { class: "zone-nodes" }, members.map(card));
    return panel(
      name ? `Zone ${name}` : "Nodes",
      cards,
      muted(`${running} of ${members.length} up`),
    );
  };
  return nodes.length > 0 && h("div", { class: "zones" }, [...byZone.keys()].sort().map(zone));
}

function card(node) {
  const name = h("h3", { class: "name" }, node.name);
  return h(
    "article",
    { class: "node" },
    h("header", {}, name, node.role === "non-voter" && tag(node.role), nodeState(node)),
    facts(
      ["Leaders", count(node.leaders)],
      ["Replicas", count(node.replicas)],
      ["Memory", bytes(node.mem_used)],
      ["Disk free", bytes(node.disk_free)],
    ),
  );
}
