// The message browser. It follows the queue, but holds still while a message is open.

import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { askToDestroy } from "./form.js";
import { BODY_BYTES, message } from "./message.js";
import { askToMove } from "./moves.js";
import { button, dangerButton, empty, panel } from "./parts.js";

const PAGE_SIZE = 20;

/** It differs whenever the queue's ready messages do. */
const versionOf = (queue) =>
  [
    queue.messages_ready,
    queue.first_offset,
    queue.message_stats?.publish,
    queue.message_stats?.deliver_get,
  ].join();

const extentOf = (queue) =>
  queue.type === "stream" ? [queue.first_offset, queue.next_offset] : [0, queue.messages_ready];

export class MessageBrowser {
  #app;
  #queue;
  #reads = 0;
  #messages = null; // Until the user asks: bodies are not for every passer-by's eyes.
  #offset = 0;
  #version; // Of the queue, when they were read.
  #changesSeen;
  #remark;
  #problem;

  constructor(app) {
    this.#app = app;
  }

  /** Takes the queue's newest description, and reads again if the list no longer fits it. */
  async follow(queue) {
    this.#queue = queue;
    if (!this.#messages || queue.state !== "running") return;
    const isOwnChange = this.#changesSeen !== this.#app.changes;
    const isBeingRead = document.querySelector(".message[open]") !== null;
    const isOutdated = this.#problem || this.#version !== versionOf(queue);
    if (isOwnChange || (isOutdated && !isBeingRead)) await this.#read(this.#offset);
  }

  view(rights) {
    const [queue, messages] = [this.#queue, this.#messages];
    const isOutdated = messages && this.#version !== versionOf(queue);
    const remark = isOutdated ? "The queue has changed since this list was read." : this.#remark;
    const row = (found) => message(queue.vhost, found, this.#actions(found, rights));
    const content = [
      this.#problem && h("p", { class: "empty error", role: "alert" }, this.#problem),
      remark && empty(remark),
      messages?.length > 0
        ? h("div", { "data-key": "messages" }, messages.map(row))
        : !isOutdated && empty(this.#whyEmpty()),
    ];
    const browse = button(messages ? "Reload" : "Browse", () => this.#go(this.#offset));
    return panel("Messages", content, messages && this.#controls(), browse);
  }

  #whyEmpty() {
    if (!this.#messages) return "Browsing takes and changes nothing.";
    return this.#queue.messages > 0
      ? "No message is ready. Those that are delivered or delayed cannot be browsed."
      : "There are no messages.";
  }

  #actions({ offset, id }, rights) {
    const queue = this.#queue;
    return (
      queue.type !== "stream" && [
        rights.publish && button("Move", () => askToMove(this.#app, queue, { offset, id })),
        dangerButton("Remove", () => askToRemove(this.#app, queue, offset, id)),
      ]
    );
  }

  #controls() {
    const isStream = this.#queue.type === "stream";
    const [start, end] = extentOf(this.#queue);
    const first = this.#messages[0]?.offset ?? this.#offset;
    const next = this.#messages.at(-1)?.offset + 1;
    const jump = (label, offset, isPossible = true) =>
      button(label, () => this.#go(offset), { disabled: !isPossible });
    const onchange = ({ target }) => target.value && this.#go(target.valueAsNumber);
    const label = isStream ? "Go to offset" : "Go to position";
    const labels = { "aria-label": label, placeholder: label };
    return [
      h("input", { type: "number", class: "short", onchange, ...labels }),
      jump("Previous", Math.max(start, first - PAGE_SIZE), first > start),
      jump("Next", next, next < end),
      isStream && jump("Newest", -PAGE_SIZE),
    ];
  }

  async #go(offset) {
    await this.#read(offset, true);
    this.#app.draw();
  }

  async #read(wanted, isAsked = false) {
    const [read, queue, changes] = [++this.#reads, this.#queue, this.#app.changes];
    const [start, end] = extentOf(queue);
    const fetchFrom = (offset) =>
      get(path`queues/${queue.vhost}/${queue.name}/messages`, {
        offset,
        count: PAGE_SIZE,
        truncate: BODY_BYTES,
      });
    try {
      let [offset, messages] = [wanted, await fetchFrom(wanted)];
      const isPastEnd = messages.length === 0 && wanted > start;
      if (isPastEnd) messages = await fetchFrom((offset = Math.max(start, end - PAGE_SIZE)));
      if (read !== this.#reads) return;
      const isExplained = isAsked && isPastEnd && messages.length > 0;
      this.#remark = isExplained && `${count(wanted)} is past the end, so these are the last.`;
      [this.#messages, this.#offset, this.#problem] = [messages, offset, null];
      [this.#version, this.#changesSeen] = [versionOf(queue), changes];
    } catch (error) {
      if (read === this.#reads) this.#problem = error.message;
    }
  }
}

function askToRemove(app, { vhost, name }, offset, id) {
  askToDestroy(app, {
    title: `Remove message ${count(offset)} from ${name}?`,
    note: "It will be gone for good, and does not become a dead letter.",
    verb: "Remove",
    async submit() {
      await remove(path`queues/${vhost}/${name}/messages/${offset}?id=${id}`);
      return "Removed the message.";
    },
  });
}
