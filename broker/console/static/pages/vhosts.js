// Virtual hosts.

import { create, get, path, remove, update } from "../core/api.js";
import { plural } from "../core/format.js";
import { nameWarnings } from "../core/mistakes.js";
import { QueueOptions } from "../core/queue-options.js";
import { choice, text, typedName } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { askToLimit } from "../widgets/limits.js";
import { Listing } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  heading,
  link,
  pairs,
  primaryButton,
  tag,
} from "../widgets/parts.js";
import { actionColumn, minor, numberColumn, rateColumn, textColumn } from "../widgets/table.js";
import { askToExport, askToImport } from "./definitions.js";

export function vhostsPage(app) {
  const listing = new Listing(app, "vhosts", "virtual hosts");
  const options = new QueueOptions();
  const columns = (limitsOf) => [
    { label: "Name", sort: "name", cell: ({ name }) => link(["queues"], name, { vhost: name }) },
    textColumn("Description", "description"),
    { label: "Default type", cell: (vhost) => tag(vhost.default_queue_type) },
    minor({ label: "Limits", cell: ({ name }) => pairs(limitsOf(name)) }),
    numberColumn("Ready", "messages_ready"),
    numberColumn("Unacked", "messages_unacknowledged"),
    minor(rateColumn("Publish", "publish")),
    minor(rateColumn("Deliver", "deliver_get")),
    actionColumn((vhost) => [
      button("Edit", () => askToSave(app, options, vhost)),
      button("Limits", () => askToLimit(app, "vhost", vhost.name, limitsOf(vhost.name))),
      vhost.protected_from_deletion
        ? tag("protected")
        : dangerButton("Delete", () => askToDelete(app, vhost)),
    ]),
  ];
  return {
    title: "Virtual hosts",
    load: () => Promise.all([listing.load(), get("vhost-limits"), options.load()]),
    view: ([page, limits]) => [
      heading(
        "Virtual hosts",
        null,
        button("Export definitions", () => askToExport(app)),
        button("Import definitions", () => askToImport(app)),
        primaryButton("Add virtual host", () => askToSave(app, options)),
      ),
      listing.view(
        page,
        columns((name) => limits.find((each) => each.vhost === name)?.value ?? {}),
      ),
    ],
  };
}

function askToSave(app, { types }, old) {
  ask(app, {
    title: old ? `Edit ${old.name}` : "Add a virtual host",
    fields: [
      !old && text("name", "Name", { required: true }),
      text("description", "Description", { value: old?.description }),
      choice("default_queue_type", "Default queue type", types, { value: old?.default_queue_type }),
    ],
    verb: "Save",
    review: ({ name }) => !old && nameWarnings(name),
    async submit({ name = old.name, ...body }) {
      await (old ? update : create)(path`vhosts/${name}`, body);
      return `Saved ${name}.`;
    },
  });
}

function askToDelete(app, { name }) {
  const total = async (list) => (await get(list, { page: 1, page_size: 1 })).total_count;
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "All its queues, messages, exchanges, policies and bridges will be gone for good.",
    fields: [typedName(name)],
    async preview() {
      const [{ messages }, queues, connections] = await Promise.all([
        get(path`vhosts/${name}`),
        total(path`queues/${name}`),
        total(path`vhosts/${name}/connections`),
      ]);
      return [
        queues > 0 &&
          `It has ${plural(queues, "queue")}, with at least ${plural(messages, "message")}.`,
        connections > 0 && `${plural(connections, "connection")} will be closed.`,
      ];
    },
    async submit() {
      await remove(path`vhosts/${name}`);
      return `Deleted ${name}.`;
    },
  });
}
