// What can be done to a queue's messages, and to the queue.

import { alter, get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, listed, moment, plural } from "../core/format.js";
import { go } from "../core/route.js";
import { changeList, dropWarning } from "../widgets/effects.js";
import { entries } from "../widgets/entries.js";
import { checkbox, choice, typedName } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { askToMove, askToReplay } from "../widgets/moves.js";
import { button, dangerButton, facts } from "../widgets/parts.js";
import { askToPublish } from "../widgets/publish.js";
import { numberColumn, table, textColumn } from "../widgets/table.js";
import { dependents } from "../widgets/usage.js";

const TYPE_ARGUMENT = "x-queue-type";
const CONTENTS = {
  messages_ready: "ready",
  messages_unacknowledged: "unacknowledged",
  messages_delayed: "delayed",
  messages_dlx: "waiting to be dead-lettered",
};

const routeOf = ({ vhost, name }) => path`queues/${vhost}/${name}`;

/** `rights` leaves out what the queue's state or its owner does not allow. */
export function queueActions(app, queue, rights, options) {
  const isQueue = queue.type !== "stream";
  const offer = (isPossible, label, open, kind = button) =>
    isPossible && kind(label, () => open(app, queue, options));
  const mayMove = isQueue && rights.read && rights.publish;
  const hasOnlySurvivors = !queue.leader && queue.online.length > 0;
  return [
    offer(rights.publish, "Publish", () =>
      askToPublish(app, { vhost: queue.vhost, queue: queue.name }),
    ),
    offer(mayMove, "Move messages", () => askToMove(app, queue)),
    offer(mayMove, "Replay dead letters", askToReplay),
    offer(rights.configure && !queue.exclusive, "Change", askToChange),
    offer(app.may("administrator") && hasOnlySurvivors, "Force online", askToForce),
    offer(isQueue && rights.read, "Purge", askToPurge, dangerButton),
    offer(rights.configure, "Delete", askToDelete, dangerButton),
  ];
}

/** Warns of the messages in these states, which are the names of the queue's figures. */
function lossWarning(queue, states) {
  if (queue.state === "lost") return null;
  if (queue.state !== "running")
    return "It does not answer, so it may hold any number of messages.";
  const held = states.filter((state) => queue[state] > 0);
  const total = held.reduce((sum, state) => sum + queue[state], 0);
  const parts = listed(held.map((state) => `${count(queue[state])} ${CONTENTS[state]}`));
  return total > 0 && `${plural(total, "message")} will be gone for good: ${parts}.`;
}

function askToPurge(app, queue) {
  const purged = Object.keys(CONTENTS).filter((state) => state !== "messages_unacknowledged");
  askToDestroy(app, {
    title: `Purge ${queue.name}?`,
    note: "Only the messages that consumers hold will stay.",
    verb: "Purge",
    preview: async () => lossWarning(await get(routeOf(queue)), purged),
    async submit() {
      await remove(`${routeOf(queue)}/contents`);
      return `Purged ${queue.name}.`;
    },
  });
}

function askToDelete(app, queue) {
  const { vhost, name } = queue;
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "Its messages and its bindings go with it.",
    fields: [
      queue.state === "running"
        ? checkbox("ifEmpty", "Only if it is empty", true)
        : typedName(name),
    ],
    async preview() {
      const [now, users] = await Promise.all([
        get(routeOf(queue)),
        dependents("queue", vhost, name),
      ]);
      return [
        lossWarning(now, Object.keys(CONTENTS)),
        now.consumers > 0 && `${plural(now.consumers, "consumer")} will be cancelled.`,
        users,
      ];
    },
    async submit({ ifEmpty = false }) {
      await remove(`${routeOf(queue)}?if-empty=${ifEmpty}&strict=${ifEmpty}`);
      go(["queues"]);
      return `Deleted ${name}.`;
    },
  });
}

function askToChange(app, queue, options) {
  const { [TYPE_ARGUMENT]: _, ...old } = queue.arguments;
  const types = options.types.filter((type) => (type === "stream") === (queue.type === "stream"));
  const typeField = choice("type", "Type", types, { value: queue.type });
  const tableField = entries("table", "Arguments", { value: old });
  options.suggestArguments(typeField, tableField);
  const bodyOf = ({ type, table: wanted }) => ({ type, arguments: changesFrom(old, wanted) });
  ask(app, {
    title: `Change ${queue.name}`,
    note: "It keeps its messages, bindings and consumers, and accepts its former declaration.",
    fields: [typeField, tableField],
    verb: "Change",
    reviewVerb: "Preview",
    async review(values) {
      const effect = await alter(`${routeOf(queue)}?dry_run=true`, bodyOf(values));
      const { old_policy: policy, messages_dropped: dropped } = effect;
      const isLosingCopies = queue.type === "quorum" && values.type === "classic";
      return [
        dropWarning(dropped),
        dropped === null &&
          "It does not answer, so the new limits may drop any number of messages.",
        policy && policy !== effect.new_policy && `It would lose the policy ${policy}.`,
        isLosingCopies && "A classic queue has one copy, unless an ha-mode policy asks for more.",
        effect.ignored_keys.map(({ key, reason }) => `'${key}' changes nothing: ${reason}.`),
        effect.warnings,
        facts(["Changes", changeList(effect.changes)]),
      ];
    },
    async submit(values) {
      await alter(routeOf(queue), bodyOf(values));
      return `Changed ${queue.name}.`;
    },
  });
}

/** The arguments that differ, with null for each that is gone. */
function changesFrom(old, wanted) {
  const keys = [...new Set([...Object.keys(old), ...Object.keys(wanted)])];
  const differs = (key) => JSON.stringify(old[key]) !== JSON.stringify(wanted[key]);
  return Object.fromEntries(keys.filter(differs).map((key) => [key, wanted[key] ?? null]));
}

function askToForce(app, queue) {
  const route = `${routeOf(queue)}/force-online`;
  const columns = [
    textColumn("Survivor", "node"),
    numberColumn("Messages", "messages"),
    numberColumn("Last write", "last_write_ms", moment),
  ];
  let node;
  askToDestroy(app, {
    title: `Force ${queue.name} online?`,
    note: "Do this only if its other nodes are gone for good. Waiting for them loses nothing.",
    fields: [typedName(queue.name)],
    verb: "Force online",
    async preview() {
      const plan = await post(`${route}?dry_run=true`, {});
      node = plan.node;
      const survivors = table(columns, plan.survivors, { key: (each) => each.node });
      return [plan.warning, h("p", {}, `It would continue from ${node}.`), survivors];
    },
    submit: () => post(route, { node }).then(() => `${queue.name} is being copied from ${node}.`),
  });
}
