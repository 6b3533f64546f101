// The message browser. It reads when asked to, so that messages hold still while they are read.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, exchangeName } from "../core/format.js";
import { button, empty, facts, muted, pairs, panel } from "./parts.js";

const PAGE_SIZE = 20;
const BODY_BYTES = 50_000;
const PREVIEW_CHARACTERS = 200;
const HEX_ROW_BYTES = 16;
const CONTROL_CHARACTER = /[\0-\x08\x0e-\x1f]/; // Protobuf and the like may be valid UTF-8.

export class MessageBrowser {
  #app;
  #reads = 0;
  #shownRead = 0; // As a key, it closes what was open when other messages come.
  #messages = null; // Until the user asks: bodies are not for every passer-by's eyes.
  #offset = 0;
  #problem;

  constructor(app, vhost, name) {
    Object.assign(this, { vhost, name });
    this.#app = app;
  }

  view(queue) {
    const messages = this.#messages;
    const hint = messages ? "There are no messages here." : "Browsing takes and changes nothing.";
    const content = [
      this.#problem && h("p", { class: "empty error", role: "alert" }, this.#problem),
      messages?.length > 0
        ? h("div", { "data-key": this.#shownRead }, messages.map(message))
        : empty(hint),
    ];
    const browse = button(messages ? "Reload" : "Browse", () => this.#read(this.#offset));
    return panel("Messages", content, messages && this.#controls(queue), browse);
  }

  #controls(queue) {
    const isStream = queue.type === "stream";
    const [start, end] = isStream
      ? [queue.first_offset, queue.next_offset]
      : [0, queue.messages_ready];
    const first = this.#messages[0]?.offset ?? this.#offset;
    const next = this.#messages.at(-1)?.offset + 1;
    const jump = (label, offset, isPossible = true) =>
      button(label, () => this.#read(offset), { disabled: !isPossible });
    const onchange = ({ target }) => target.value && this.#read(target.valueAsNumber);
    const label = isStream ? "Go to offset" : "Go to position";
    return [
      h("input", {
        type: "number",
        class: "short",
        "aria-label": label,
        placeholder: label,
        onchange,
      }),
      jump("Previous", Math.max(start, first - PAGE_SIZE), first > start),
      jump("Next", next, next < end),
      isStream && jump("Newest", -PAGE_SIZE),
    ];
  }

  async #read(offset) {
    const read = ++this.#reads;
    try {
      const query = { offset, count: PAGE_SIZE, truncate: BODY_BYTES };
      const messages = await get(path`queues/${this.vhost}/${this.name}/messages`, query);
      if (read !== this.#reads) return;
      this.#shownRead = read;
      this.#messages = messages;
      this.#offset = offset;
      this.#problem = null;
    } catch (error) {
      this.#problem = error.message;
    }
    this.#app.draw();
  }
}

function message(found) {
  const { headers, ...properties } = found.properties;
  const isText = found.payload_encoding === "string" && !CONTROL_CHARACTER.test(found.payload);
  const summary = h(
    "summary",
    {},
    muted(count(found.offset)),
    h("span", {}, found.routing_key),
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
    ["Properties", pairs(properties)],
    ["Headers", pairs(headers)],
    ["Body", body],
  );
  return h("details", { class: "message" }, summary, details);
}

/** One character a byte. */
function bodyOf({ payload, payload_encoding: encoding }) {
  if (encoding === "base64") return atob(payload);
  return Array.from(new TextEncoder().encode(payload), (byte) => String.fromCharCode(byte)).join("");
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
