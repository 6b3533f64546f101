// The form that publishes one message.

import { path, post } from "../core/api.js";
import { checkbox, entries, longText, text } from "./fields.js";
import { ask } from "./form.js";

const [TRANSIENT, PERSISTENT] = [1, 2];

/** With `queue`, the message goes straight to it, by the default exchange. */
export function askToPublish(app, { vhost, exchange = "amq.default", queue }) {
  ask(app, {
    title: `Publish to ${queue ?? exchange}`,
    fields: [
      !queue && text("key", "Routing key"),
      longText("payload", "Body"),
      text("type", "Content type", { placeholder: "application/json" }),
      entries("headers", "Headers"),
      checkbox("isPersistent", "Persistent", true),
    ],
    verb: "Publish",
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
