// Policies and operator policies: their lists, one policy, and their forms.

import { create, get, path, post, remove, update } from "../core/api.js";
import { h } from "../core/dom.js";
import { nameWarnings } from "../core/mistakes.js";
import { QueueOptions } from "../core/queue-options.js";
import { go } from "../core/route.js";
import { policyEffects } from "../widgets/effects.js";
import { entries } from "../widgets/entries.js";
import { choice, number, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  exchangeLink,
  facts,
  heading,
  link,
  muted,
  pairs,
  panel,
  policyLink,
  primaryButton,
  queueLink,
  tag,
} from "../widgets/parts.js";
import { actionColumn, numberColumn, textColumn } from "../widgets/table.js";

const QUEUES = ["queues", "classic_queues", "quorum_queues", "streams"];

const POLICIES = {
  isOperator: false,
  list: "policies",
  title: "Policies",
  noun: "policy",
  editor: "policymaker",
  about: "Of those that match, the one with the highest priority applies.",
  targets: [...QUEUES, "exchanges", "all"],
};
const OPERATOR_POLICIES = {
  isOperator: true,
  list: "operator-policies",
  title: "Operator policies",
  noun: "operator policy",
  editor: "administrator",
  about: "They cap what arguments and policies ask for.",
  targets: QUEUES,
};

const FOLLOWER_COLUMNS = [
  {
    label: "Name",
    sort: "name",
    cell: ({ vhost, name, kind }) => (kind === "exchange" ? exchangeLink : queueLink)(vhost, name),
  },
  { label: "Type", sort: "kind", cell: ({ kind }) => tag(kind) },
];

const kindAt = (app) => (app.route.query.operator ? OPERATOR_POLICIES : POLICIES);
const routeOf = (kind, { vhost, name }) => path`${kind.list}/${vhost}/${name}`;
const editable = (app, kind, vhosts) => (app.may(kind.editor) ? app.governed(vhosts) : []);
const patternOf = ({ pattern }) =>
  pattern ? h("code", { class: "name" }, pattern) : muted("every name");

const actionsOn = (app, kind, options, policy) =>
  editable(app, kind, [policy.vhost]).includes(policy.vhost) && [
    button("Edit", () => askToSave(app, kind, options, { old: policy })),
    dangerButton("Delete", () => askToDelete(app, kind, policy)),
  ];

export function policiesPage(app) {
  const kind = kindAt(app);
  const other = kind.isOperator ? POLICIES : OPERATOR_POLICIES;
  const listing = new Listing(app, kind.list, kind.title.toLowerCase(), { byVhost: true });
  const options = new QueueOptions();
  const columns = [
    { label: "Name", sort: "name", cell: (p) => policyLink(p.vhost, p.name, kind.isOperator) },
    textColumn("Virtual host", "vhost"),
    { label: "Pattern", kind: "wide", cell: patternOf },
    { label: "Applies to", sort: "apply-to", cell: (policy) => tag(policy["apply-to"]) },
    { label: "Definition", kind: "wide", cell: (policy) => pairs(policy.definition) },
    numberColumn("Priority", "priority"),
    app.may(kind.editor) && actionColumn((policy) => actionsOn(app, kind, options, policy)),
  ];
  return {
    title: kind.title,
    load: async () => (await Promise.all([listing.load(), options.load()]))[0],
    view(page) {
      const vhosts = editable(app, kind, listing.vhosts);
      const add = () => askToSave(app, kind, options, { where: listing.vhostField(vhosts) });
      return [
        heading(
          kind.title,
          [muted(kind.about), link(["policies"], other.title, { operator: other.isOperator })],
          vhosts.length > 0 && primaryButton("Add policy", add),
        ),
        listing.view(page, columns),
      ];
    },
  };
}

export function policyPage(app, vhost, name) {
  const [kind, options] = [kindAt(app), new QueueOptions()];
  let listing;
  return {
    title: name,
    load() {
      const route = routeOf(kind, { vhost, name });
      listing ??= new Listing(app, `${route}/followers`, "queues or exchanges that follow it");
      return Promise.all([get(route), listing.load(), options.load()]);
    },
    view: ([policy, followers]) => [
      heading(name, [tag(kind.noun), muted(`in ${vhost}`)], actionsOn(app, kind, options, policy)),
      panel(
        "Settings",
        facts(
          ["Pattern", patternOf(policy)],
          ["Applies to", tag(policy["apply-to"])],
          ["Priority", JSON.stringify(policy.priority)],
          ["Definition", pairs(policy.definition)],
        ),
      ),
      h("h2", { class: "section" }, "Queues and exchanges that follow it"),
      listing.view(followers, FOLLOWER_COLUMNS, { key: (each) => [each.kind, each.name] }),
    ],
  };
}

/** Changes the policy `old`, or else adds one in the virtual host that the field `where` gives. */
function askToSave(app, kind, options, { old, where }) {
  const targets = [...new Set([...kind.targets, old?.["apply-to"] ?? "queues"])];
  const keys = options.policyKeys(kind.isOperator);
  ask(app, {
    title: old ? `Edit ${old.name}` : `Add ${kind.noun}`,
    isWide: true,
    fields: [
      !old && text("name", "Name", { required: true }),
      where,
      text("pattern", "Pattern", {
        value: old?.pattern,
        hint: "A regular expression, found anywhere in a name. An empty one matches every name.",
      }),
      choice("apply-to", "Applies to", targets, { value: old?.["apply-to"] }),
      number("priority", "Priority", { value: old?.priority, placeholder: "0" }),
      entries("definition", "Definition", { keys, value: old?.definition }),
    ],
    verb: "Save",
    reviewVerb: "Preview",
    async review({ name = old.name, vhost = old.vhost, ...body }) {
      const preview = await post(`${routeOf(kind, { vhost, name })}/preview`, body);
      return [!old && nameWarnings(name), policyEffects(preview, name)];
    },
    async submit({ name = old.name, vhost = old.vhost, ...body }) {
      await (old ? update : create)(routeOf(kind, { vhost, name }), body);
      return `Saved ${name}.`;
    },
  });
}

function askToDelete(app, kind, policy) {
  const route = routeOf(kind, policy);
  askToDestroy(app, {
    title: `Delete ${policy.name}?`,
    note: `What it applies to will follow the next ${kind.noun} that matches, or none.`,
    isWide: true,
    preview: async () => policyEffects(await post(`${route}/preview?delete=true`), policy.name),
    async submit() {
      await remove(route);
      if (app.route.segments.length > 1) go(["policies"], { operator: kind.isOperator });
      return `Deleted ${policy.name}.`;
    },
  });
}
