// What a policy, or a change in place, would do to queues and exchanges.

import { h } from "../core/dom.js";
import { count, listed, plural } from "../core/format.js";
import { shown } from "../core/json.js";
import { muted } from "./parts.js";
import { numberColumn, table, textColumn } from "./table.js";

const MOST_IGNORED = 5;
const MOST_NAMED = 3;

const valueOf = (value) => (value === null ? "unset" : shown(value));

export function changeList(changes) {
  const item = ({ key, old, new: value }) =>
    h("li", {}, muted(key, ": "), `${valueOf(old)} → ${valueOf(value)}`);
  return changes.length > 0 ? h("ul", { class: "pairs" }, changes.map(item)) : muted("none");
}

export const dropWarning = (dropped) =>
  dropped > 0 && `${plural(dropped, "message")} would be dropped now, or become dead letters.`;

/** For the review of a form. `preview` is the API's answer about a policy. */
export function policyEffects(preview, name) {
  const { effects, messages_dropped: dropped, uncounted_queues: uncounted } = preview;
  const leaving = effects.filter(
    (each) => ![null, name, each.new_policy].includes(each.old_policy),
  );
  const displaced = [...Map.groupBy(leaving, (each) => each.old_policy)];
  const worstFirst = effects.toSorted(
    (a, b) => b.messages_dropped - a.messages_dropped || b.changes.length - a.changes.length,
  );
  return [
    dropWarning(dropped),
    uncounted > 0 && `${plural(uncounted, "queue")} did not answer, and may drop messages too.`,
    preview.warnings,
    displaced.map(([other, losers]) => `${namesOf(losers)} would lose the policy ${other}.`),
    ignoredKeys(effects),
    h(
      "p",
      {},
      `It concerns ${matchesIn(effects)}, of which ${count(preview.changed)} would change.`,
    ),
    effects.length > 0 && table(COLUMNS, worstFirst, { key: (each) => [each.kind, each.name] }),
  ];
}

function matchesIn(effects) {
  const exchanges = effects.filter((each) => each.kind === "exchange").length;
  const queues = plural(effects.length - exchanges, "queue");
  return exchanges > 0 ? `${queues} and ${plural(exchanges, "exchange")}` : queues;
}

function ignoredKeys(effects) {
  const all = effects.flatMap(({ name, ignored_keys: keys }) => keys.map((k) => ({ ...k, name })));
  const groups = [...Map.groupBy(all, ({ key, reason }) => `${key}\n${reason}`).values()];
  return groups
    .slice(0, MOST_IGNORED)
    .map((group) => `${group[0].key} cannot apply to ${namesOf(group)}: ${group[0].reason}.`);
}

function namesOf(things) {
  const names = things.map((each) => each.name);
  return listed(names, { most: MOST_NAMED });
}

const COLUMNS = [
  textColumn("Name", "name"),
  {
    label: "Policy",
    cell: ({ old_policy: old, new_policy: next }) =>
      h("span", { class: "name" }, old === next ? old : `${old ?? "none"} → ${next ?? "none"}`),
  },
  { label: "Changes", kind: "wide", cell: (effect) => changeList(effect.changes) },
  numberColumn("Dropped", "messages_dropped"),
];
