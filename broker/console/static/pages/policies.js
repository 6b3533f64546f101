// Policies and operator policies, and their forms.

import { create, path, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { QueueOptions } from "../core/queue-options.js";
import { choice, entries, number, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  heading,
  link,
  muted,
  pairs,
  primaryButton,
  tag,
} from "../widgets/parts.js";
import { actionColumn, numberColumn, textColumn } from "../widgets/table.js";

const QUEUES = ["queues", "classic_queues", "quorum_queues", "streams"];

const POLICIES = {
  list: "policies",
  title: "Policies",
  noun: "policy",
  editor: "policymaker",
  about: "Of those that match, the one with the highest priority applies.",
  targets: [...QUEUES, "exchanges", "all"],
};
const OPERATOR_POLICIES = {
  list: "operator-policies",
  title: "Operator policies",
  noun: "operator policy",
  editor: "administrator",
  about: "They cap what arguments and policies ask for.",
  targets: QUEUES,
};

export function policiesPage(app) {
  const isOperator = Boolean(app.route.query.operator);
  const kind = isOperator ? OPERATOR_POLICIES : POLICIES;
  const other = isOperator
    ? link(["policies"], POLICIES.title)
    : link(["policies"], OPERATOR_POLICIES.title, { operator: true });
  const listing = new Listing(app, kind.list, kind.title.toLowerCase(), { byVhost: true });
  const options = new QueueOptions();
  const edit = (policy) => askToSave(app, kind, listing, options.policyKeys(isOperator), policy);
  const mayEdit = app.may(kind.editor);
  const columns = [
    textColumn("Name", "name"),
    textColumn("Virtual host", "vhost"),
    { label: "Pattern", cell: (policy) => h("code", { class: "name" }, policy.pattern) },
    { label: "Applies to", sort: "apply-to", cell: (policy) => tag(policy["apply-to"]) },
    { label: "Definition", cell: (policy) => pairs(policy.definition) },
    numberColumn("Priority", "priority"),
    mayEdit &&
      actionColumn((policy) => [
        button("Edit", () => edit(policy)),
        dangerButton("Delete", () => askToDelete(app, kind, policy)),
      ]),
  ];
  return {
    title: kind.title,
    load: async () => (await Promise.all([listing.load(), options.load()]))[0],
    view: (page) => [
      heading(
        kind.title,
        [muted(kind.about), other],
        mayEdit && primaryButton("Add policy", () => edit()),
      ),
      listing.view(page, columns),
    ],
  };
}

function askToSave(app, kind, listing, keys, old) {
  const targets = [...new Set([...kind.targets, old?.["apply-to"] ?? "queues"])];
  ask(app, {
    title: old ? `Edit ${old.name}` : `Add ${kind.noun}`,
    fields: [
      !old && text("name", "Name", { required: true }),
      !old && choice("vhost", "Virtual host", listing.vhosts, { value: listing.vhost }),
      text("pattern", "Pattern", {
        value: old?.pattern,
        hint: "A regular expression, found anywhere in a name.",
      }),
      choice("apply-to", "Applies to", targets, { value: old?.["apply-to"] }),
      number("priority", "Priority", { value: old?.priority, placeholder: "0" }),
      entries("definition", "Definition", { keys, value: old?.definition }),
    ],
    verb: "Save",
    async submit({ name = old.name, vhost = old.vhost, ...body }) {
      await (old ? put : create)(path`${kind.list}/${vhost}/${name}`, body);
      return `Saved ${name}.`;
    },
  });
}

function askToDelete(app, kind, { vhost, name }) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: `What it applies to will follow the next ${kind.noun} that matches, or none.`,
    async submit() {
      await remove(path`${kind.list}/${vhost}/${name}`);
      return `Deleted ${name}.`;
    },
  });
}
