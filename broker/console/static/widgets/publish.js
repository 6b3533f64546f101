// The form that publishes one message.

import { get, path, post } from "../core/api.js";
import { keyWarnings, nameWarnings } from "../core/mistakes.js";
import { entries } from "./entries.js";
import { checkbox, longText, text } from "./fields.js";
import { ask } from "./form.js";

const [TRANSIENT, PERSISTENT] = [1, 2];
const HEADERS = [
  { key: "x-delay", type: "number", hint: "How long a delayed exchange holds the message, in ms." },
];

/** With `queue`, the message goes straight to it, by the default exchange. */
export function askToPublish(app, { vhost, exchange = "amq.default", queue }) {
  ask(app, {
    title: `Publish to ${queue ?? exchange}`,
    fields: [
      !queue && text("key", "Routing key"),
      longText("payload", "Body"),
      text("type", "Content type", { placeholder: "application/json" }),
      entries("headers", "Headers", { keys: HEADERS }),
      checkbox("isPersistent", "Persistent", true),
    ],
    verb: "Publish",
    async review({ key = "", payload, headers }) {
      const load = { messages: 1, bytes: new Blob([payload]).size };
      const capacity = queue && (await get(path`queues/${vhost}/${queue}/capacity`, load));
      return [
        capacity?.excess > 0 && capacity.warnings[0],
        nameWarnings(key, "routing key"),
        keyWarnings(headers),
      ];
    },
    async submit({ key = queue, payload, type, headers, isPersistent }) {
      const mode = isPersistent ? PERSISTENT : TRANSIENT;
      const properties = { content_type: type || undefined, headers, delivery_mode: mode };
      const body = { routing_key: key, payload, payload_encoding: "string", properties };
      const { routed } = await post(path`exchanges/${vhost}/${exchange}/publish`, body);
      if (!routed) throw new Error("No queue took the message: no binding matches it.");
      return "Published.";
    },
  });
}
