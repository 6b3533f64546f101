// Virtual hosts, and the export and import of all definitions.

import { create, path, put, remove, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { QueueOptions } from "../core/queue-options.js";
import { choice, file, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { button, dangerButton, heading, link, primaryButton, tag } from "../widgets/parts.js";
import { actionColumn, numberColumn, rateColumn, textColumn } from "../widgets/table.js";

export function vhostsPage(app) {
  const listing = new Listing(app, "vhosts", "virtual hosts");
  const options = new QueueOptions();
  const columns = [
    { label: "Name", sort: "name", cell: ({ name }) => link(["queues"], name, { vhost: name }) },
    textColumn("Description", "description"),
    { label: "Default type", cell: (vhost) => tag(vhost.default_queue_type) },
    numberColumn("Ready", "messages_ready"),
    numberColumn("Unacked", "messages_unacknowledged"),
    rateColumn("Publish", "publish"),
    rateColumn("Deliver", "deliver_get"),
    actionColumn((vhost) => [
      button("Edit", () => askToSave(app, options, vhost)),
      dangerButton("Delete", () => askToDelete(app, vhost)),
    ]),
  ];
  return {
    title: "Virtual hosts",
    load: async () => (await Promise.all([listing.load(), options.load()]))[0],
    view: (page) => [
      heading(
        "Virtual hosts",
        null,
        button("Export definitions", () => askToExport(app)),
        button("Import definitions", () => askToImport(app)),
        primaryButton("Add virtual host", () => askToSave(app, options)),
      ),
      listing.view(page, columns),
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
    async submit({ name = old.name, ...body }) {
      await (old ? put : create)(path`vhosts/${name}`, body);
      return `Saved ${name}.`;
    },
  });
}

function askToDelete(app, { name }) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "All its queues, messages, exchanges and policies will be gone for good.",
    fields: [text("typed", "Type its name to confirm", { required: true })],
    async submit({ typed }) {
      if (typed !== name) throw new Error("That is not its name.");
      await remove(path`vhosts/${name}`);
      return `Deleted ${name}.`;
    },
  });
}

function askToExport(app) {
  ask(app, {
    title: "Export definitions",
    note: "The file has users' password hashes, and no messages.",
    verb: "Download",
    async submit() {
      const href = URL.createObjectURL(new Blob([await request("GET", "definitions")]));
      h("a", { href, download: "definitions.json" }).click();
      URL.revokeObjectURL(href);
      return "Exported the definitions.";
    },
  });
}

function askToImport(app) {
  ask(app, {
    title: "Import definitions",
    note: "An export from Leveret or RabbitMQ. Users and policies with the same names are replaced.",
    fields: [file("chosen", "File")],
    verb: "Import",
    async submit({ chosen }) {
      await request("POST", "definitions", chosen);
      return `Imported ${chosen.name}.`;
    },
  });
}
