// Moves and replays: their forms, and their progress.

import { get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, moment, plural } from "../core/format.js";
import { choice, number, text } from "./fields.js";
import { ask } from "./form.js";
import { button, panel, queueLink, state } from "./parts.js";
import { actionColumn, numberColumn, table } from "./table.js";
import { capacityFor } from "./usage.js";

const POLL_MS = 150;
const AWAITED_POLLS = 20; // After these, the form closes and the panel shows the progress.
const BEFORE_THE_UPGRADE = 409;
const REASONS = [["", "Any"], "rejected", "expired", "maxlen", "delivery_limit"];

const routeOf = ({ vhost, name }) => path`queues/${vhost}/${name}`;
const limitField = () => number("count", "At most", { min: 1, placeholder: "all that are ready" });

/** With `position`, which has an offset and an id, only that message moves. */
export function askToMove(app, queue, position) {
  ask(app, {
    title: `Move ${position ? `message ${count(position.offset)}` : "messages"} from ${queue.name}`,
    note: "They keep their order, and each leaves only once the other queue has stored it.",
    fields: [text("destination", "To queue", { required: true }), !position && limitField()],
    verb: "Move",
    async review({ destination, count: most }) {
      const source = await get(routeOf(queue));
      return (await capacityFor(source, destination, position ? 1 : most)).warnings;
    },
    async submit(values) {
      const body = { ...values, ...position };
      try {
        return await awaited(queue, await post(`${routeOf(queue)}/moves`, body), "Moved");
      } catch (error) {
        if (error.status !== BEFORE_THE_UPGRADE) throw error;
        const { moved, refusal } = await post(`${routeOf(queue)}/move`, body);
        return outcome(queue, "Moved", moved, refusal ? [refusal] : []);
      }
    },
  });
}

export function askToReplay(app, queue) {
  ask(app, {
    title: `Replay dead letters from ${queue.name}`,
    note: "Each goes back to the queue that it last died in. Other messages stay where they are.",
    fields: [
      choice("reason", "Reason of death", REASONS),
      text("origin", "Only those that died in", { placeholder: "any queue" }),
      limitField(),
    ],
    verb: "Replay",
    async review({ origin, count: most }) {
      const [source, usage] = await Promise.all(
        [routeOf(queue), `${routeOf(queue)}/usage`].map((route) => get(route)),
      );
      const names = origin ? [origin] : usage.dead_letter_sources.names;
      const found = await Promise.all(names.map((name) => capacityFor(source, name, most)));
      const full = found.filter(({ excess }) => excess > 0);
      return full.map(({ warnings }) => `${warnings[0]} That is if all of them died there.`);
    },
    async submit({ reason, origin, count: most }) {
      const body = { reason: reason || null, queue: origin || null, count: most };
      return awaited(queue, await post(`${routeOf(queue)}/replay`, body), "Replayed");
    },
  });
}

async function awaited(queue, started, verb) {
  let move = started;
  for (let polls = 0; move.state === "running"; polls += 1) {
    if (polls === AWAITED_POLLS) return `${verb} ${count(move.moved)} so far. It carries on.`;
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    move = await get(`${routeOf(queue)}/moves/${move.id}`);
  }
  return outcome(queue, verb, move.moved, Object.values(move.refusals));
}

async function outcome(queue, verb, moved, refusals) {
  const { messages_ready: left } = await get(routeOf(queue), { columns: "messages_ready" });
  const sentence = `${verb} ${plural(moved, "message")}, leaving ${count(left)}`;
  if (refusals.length > 0) throw new Error(`${sentence}: ${refusals.join("; ")}`);
  return `${sentence}.`;
}

export function movesPanel(app, queue, moves) {
  const columns = [
    {
      label: "To",
      cell: ({ destination: name }) => (name ? queueLink(queue.vhost, name) : "where they died"),
    },
    { label: "State", kind: "wide", cell: moveState },
    numberColumn("Moved", "moved"),
    numberColumn("Ready at the start", "ready_at_start"),
    numberColumn("Started", "started_at", moment),
    actionColumn(
      (move) => move.state === "running" && button("Stop", () => askToStop(app, queue, move)),
    ),
  ];
  const newestFirst = moves.toSorted((one, other) => other.started_at - one.started_at);
  return moves.length > 0 && panel("Moves", table(columns, newestFirst, { key: (m) => m.id }));
}

function moveState({ state: word, refusals }) {
  const causes = Object.values(refusals).join("; ");
  if (causes) return [state("bad", "refused"), " ", h("span", { class: "name" }, causes)];
  return state(word === "running" ? "good" : "idle", word);
}

function askToStop(app, queue, { id }) {
  ask(app, {
    title: "Stop this move?",
    note: `What has moved stays moved, and the rest stays in ${queue.name}.`,
    verb: "Stop",
    submit: () => remove(`${routeOf(queue)}/moves/${id}`).then(() => "The move is stopping."),
  });
}
