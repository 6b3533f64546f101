// What a diagnosis has found.

import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { empty, exchangeLink, link, muted, panel, queueLink, state } from "./parts.js";

export const DOWN = ["queue_unavailable", "queue_lost"];
export const AT_RISK = ["quorum_at_risk"];

const FIRST_SHOWN = 4;

/** The findings of these kinds about queues, and their number with those that were left out. */
export function aboutQueues(diagnosis, kinds) {
  const found = diagnosis?.findings.filter((each) => kinds.includes(each.kind) && each.queue) ?? [];
  const omitted = kinds.reduce((sum, kind) => sum + (diagnosis?.omitted[kind] ?? 0), 0);
  return { found, total: found.length + omitted };
}

/** A delayed exchange keeps its messages in a queue of the same name, which has no page. */
export const subjectLink = ({ vhost, queue, what }) =>
  (what.startsWith("Delayed exchange") ? exchangeLink : queueLink)(vhost, queue);

/** On a queue's own page, `isOwn` leaves out links to it, and a diagnosis that found nothing. */
export function findingsPanel(diagnosis, { isOwn = false } = {}) {
  if (!diagnosis || (isOwn && diagnosis.findings.length === 0)) return null;
  const rows = diagnosis.findings.map((each) => finding(each, isOwn));
  const omitted = Object.values(diagnosis.omitted).reduce((sum, number) => sum + number, 0);
  const rest = h(
    "details",
    { class: "more" },
    h("summary", {}, `Show ${plural(rows.length - FIRST_SHOWN, "more finding")}`),
    rows.slice(FIRST_SHOWN),
    omitted > 0 && empty(`${plural(omitted, "similar finding")} not shown.`),
  );
  const tone = { ok: "good", risk: "warn", problem: "bad" }[diagnosis.status];
  return panel(
    "Diagnosis",
    [rows.slice(0, FIRST_SHOWN), rows.length > FIRST_SHOWN && rest],
    h("span", { class: `state wrapping ${tone}` }, diagnosis.summary),
  );
}

function finding(found, isOwn) {
  const { severity, what, why, advice, queue, connection } = found;
  const places = [
    queue && !isOwn && subjectLink(found),
    connection && link(["connections", connection], "Its connection"),
  ];
  return h(
    "article",
    { class: "finding" },
    state(severity === "problem" ? "bad" : "warn", severity),
    h("p", { class: "name" }, h("strong", {}, what), why, " ", muted(withCode(advice))),
    h("div", { class: "actions" }, places),
  );
}

const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
