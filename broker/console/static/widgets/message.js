// One message in the browser: a line that opens to its properties, its deaths and its body.

import { h } from "../core/dom.js";
import { bytes, count, exchangeName, moment } from "../core/format.js";
import { actions, facts, muted, pairs, queueLink, tag } from "./parts.js";
import { numberColumn, table } from "./table.js";

export const BODY_BYTES = 50_000;
const PREVIEW_CHARACTERS = 200;
const HEX_ROW_BYTES = 16;
const CONTROL_CHARACTER = /[\0-\x08\x0e-\x1f]/; // Protobuf and the like may be valid UTF-8.
const DEATH_SUMMARY = /^x-(first|last)-death-(queue|reason|exchange)$/;
const LATEST_SECOND = 253_402_300_799; // Of the year 9999. Some clients send milliseconds.

export function message(vhost, found, buttons) {
  const { headers = {}, timestamp, ...properties } = found.properties;
  const isText = found.payload_encoding === "string" && !CONTROL_CHARACTER.test(found.payload);
  const deaths = deathsIn(headers);
  const isOther = ([key]) => !(deaths && (key === "x-death" || DEATH_SUMMARY.test(key)));
  const summary = h(
    "summary",
    {},
    muted(count(found.offset)),
    h("span", {}, deaths && [tag(deaths[0].reason), " "], found.routing_key),
    isText ? h("code", {}, found.payload.slice(0, PREVIEW_CHARACTERS)) : muted("binary"),
    h("span", { class: "muted number" }, bytes(found.payload_bytes)),
  );
  const body = [
    h("pre", { tabindex: 0 }, isText ? found.payload : hexDump(bodyOf(found))),
    found.payload_bytes > BODY_BYTES &&
      muted(`Only the first ${count(BODY_BYTES)} bytes are shown.`),
  ];
  const details = facts(
    ["Exchange", h("span", { class: "name" }, exchangeName(found.exchange))],
    ["Routing key", h("span", { class: "name" }, found.routing_key)],
    found.redelivered && ["Redelivered", "yes"],
    timestamp !== undefined && ["Timestamp", [timestamp.rawJSON ?? timestamp, dateOf(timestamp)]],
    ["Properties", pairs(properties)],
    ["Headers", pairs(Object.fromEntries(Object.entries(headers).filter(isOther)))],
    deaths && ["Deaths", deathTable(vhost, deaths)],
    ["Body", body],
  );
  const key = JSON.stringify(found.id ?? found.offset); // What is open stays so when others leave.
  return h("details", { class: "message", "data-key": key }, summary, details, actions(buttons));
}

const dateOf = (seconds) => seconds <= LATEST_SECOND && muted(` (${moment(seconds * 1000)})`);

/** A client may have put anything in that header, and that is shown as any other. */
function deathsIn({ "x-death": deaths }) {
  const isDeath = (each) =>
    ["queue", "reason", "exchange"].every((field) => typeof each?.[field] === "string") &&
    Number.isInteger(each.count) &&
    Number.isInteger(each.time) &&
    Array.isArray(each["routing-keys"]);
  return Array.isArray(deaths) && deaths.length > 0 && deaths.every(isDeath) && deaths;
}

function deathTable(vhost, deaths) {
  const origin = ({ exchange, "routing-keys": keys, "original-expiration": expiration }) =>
    pairs({ exchange: exchangeName(exchange), keys, ...(expiration && { expiration }) });
  const columns = [
    { label: "In queue", cell: ({ queue }) => queueLink(vhost, queue) },
    { label: "Reason", cell: ({ reason }) => tag(reason) },
    numberColumn("Times", "count"),
    { label: "First at", cell: ({ time }) => moment(time * 1000) },
    { label: "Published with", kind: "wide", cell: origin },
  ];
  return table(columns, deaths, { key: ({ queue, reason }) => [queue, reason] });
}

/** One character a byte. */
function bodyOf({ payload, payload_encoding: encoding }) {
  if (encoding === "base64") return atob(payload);
  return Array.from(new TextEncoder().encode(payload), (byte) => String.fromCharCode(byte)).join(
    "",
  );
}

function hexDump(body) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const rows = body.match(new RegExp(`.{1,${HEX_ROW_BYTES}}`, "gs")) ?? [];
  const line = (row, index) => {
    const codes = [...row].map((byte) => hex(byte.charCodeAt(0), 2)).join(" ");
    const text = row.replace(/[^ -~]/g, ".");
    return `${hex(index * HEX_ROW_BYTES, 4)}  ${codes.padEnd(HEX_ROW_BYTES * 3)} ${text}`;
  };
  return rows.map(line).join("\n");
}
