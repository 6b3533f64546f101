// What can be done to a queue's messages, and to the queue.

import { path, post, remove } from "../core/api.js";
import { count, plural } from "../core/format.js";
import { go } from "../core/route.js";
import { checkbox, number, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { button, dangerButton } from "../widgets/parts.js";
import { askToPublish } from "../widgets/publish.js";

const MAX_MOVED = 10_000; // The API's limit for one call.

export function queueActions(app, queue) {
  return [
    button("Publish", () => askToPublish(app, { vhost: queue.vhost, queue: queue.name })),
    queue.type !== "stream" && [
      button("Move messages", () => askToMove(app, queue)),
      dangerButton("Purge", () => askToPurge(app, queue)),
    ],
    dangerButton("Delete", () => askToDelete(app, queue)),
  ];
}

function askToMove(app, { vhost, name }) {
  ask(app, {
    title: `Move messages from ${name}`,
    note: "Oldest first. Each leaves only once the other queue has confirmed it.",
    fields: [
      text("destination", "To queue", { required: true }),
      number("count", "At most", { min: 1, max: MAX_MOVED, placeholder: count(MAX_MOVED) }),
    ],
    verb: "Move",
    async submit(body) {
      const { moved, remaining, refusal } = await post(path`queues/${vhost}/${name}/move`, body);
      const outcome = `Moved ${plural(moved, "message")}, leaving ${count(remaining)}`;
      if (refusal) throw new Error(`${outcome}: ${refusal}`);
      return `${outcome}.`;
    },
  });
}

function askToPurge(app, { vhost, name, messages_ready: ready }) {
  askToDestroy(app, {
    title: `Purge ${name}?`,
    note: `Its ready messages (now ${count(ready)}) will be gone for good.`,
    verb: "Purge",
    async submit() {
      await remove(path`queues/${vhost}/${name}/contents`);
      return `Purged ${name}.`;
    },
  });
}

function askToDelete(app, { vhost, name, messages }) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: `Its messages (now ${count(messages)}) and its bindings will be gone for good.`,
    fields: [checkbox("ifEmpty", "Only if it is empty", messages === 0)],
    async submit({ ifEmpty }) {
      await remove(path`queues/${vhost}/${name}?if-empty=${ifEmpty}`);
      go(["queues"]);
      return `Deleted ${name}.`;
    },
  });
}
