// One user: permissions, topic permissions and limits.

import { find, get, path, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { patternWarning } from "../core/mistakes.js";
import { choice, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { askToLimit, limitFacts } from "../widgets/limits.js";
import { vhostNames } from "../widgets/listing.js";
import { button, dangerButton, heading, link, muted, panel, tag } from "../widgets/parts.js";
import { actionColumn, table, textColumn } from "../widgets/table.js";
import { askToDelete, askToSave, closingWarning } from "./users.js";

const ANYWHERE =
  "It may match anywhere, so app.* also matches happy.secret. Write ^app\\. for what begins " +
  "with “app.”. An empty one grants nothing.";

const PERMISSIONS = {
  title: "Permissions",
  list: "permissions",
  rights: { configure: "Configure", write: "Write", read: "Read" },
  note: `Each is a regular expression for the names of queues and exchanges. ${ANYWHERE}`,
  none: "This user may not enter any virtual host.",
  verb: "Grant",
};
const TOPIC_PERMISSIONS = {
  title: "Topic permissions",
  list: "topic-permissions",
  isTopic: true,
  rights: { write: "Write", read: "Read" },
  note: `Each is a regular expression for routing keys. ${ANYWHERE}`,
  none: "This user may use every routing key of a topic exchange.",
  verb: "Restrict",
};

export function userPage(app, name) {
  let vhosts;
  return {
    title: name,
    async load() {
      vhosts ??= await vhostNames();
      const route = path`users/${name}`;
      return Promise.all(["", "/permissions", "/topic-permissions"].map((end) => get(route + end)));
    },
    view: ([user, permissions, topics]) => [
      heading(
        name,
        [user.tags.map(tag), link(["connections"], "Connections", { name })],
        button("Edit", () => askToSave(app, user)),
        dangerButton("Delete", () => askToDelete(app, name)),
      ),
      permissionsPanel(app, PERMISSIONS, name, permissions, vhosts),
      permissionsPanel(app, TOPIC_PERMISSIONS, name, topics, vhosts),
      panel(
        "Limits",
        limitFacts("user", user.limits),
        button("Set limits", () => askToLimit(app, "user", name, user.limits)),
      ),
    ],
  };
}

function permissionsPanel(app, kind, user, rows, vhosts) {
  const pattern = ([right, label]) => ({
    label,
    cell: (row) => (row[right] ? h("code", { class: "name" }, row[right]) : muted("nothing")),
  });
  const columns = [
    textColumn("Virtual host", "vhost"),
    kind.isTopic && textColumn("Exchange", "exchange"),
    ...Object.entries(kind.rights).map(pattern),
    actionColumn((old) => [
      button("Edit", () => askToGrant(app, kind, user, [old.vhost], old)),
      dangerButton(kind.isTopic ? "Lift" : "Revoke", () =>
        (kind.isTopic ? askToLift : askToRevoke)(app, old),
      ),
    ]),
  ];
  const free = vhosts.filter((vhost) => kind.isTopic || !rows.some((row) => row.vhost === vhost));
  return panel(
    kind.title,
    table(columns, rows, { none: kind.none, key: (row) => [row.vhost, row.exchange] }),
    free.length > 0 && button(kind.verb, () => askToGrant(app, kind, user, free)),
  );
}

function askToGrant(app, kind, user, vhosts, old) {
  const rights = Object.entries(kind.rights);
  ask(app, {
    title: `${kind.title} of ${user}`,
    note: kind.note,
    fields: [
      choice("vhost", "Virtual host", vhosts),
      kind.isTopic &&
        text("exchange", "Exchange", {
          value: old?.exchange ?? "amq.topic",
          required: true,
          readonly: Boolean(old),
        }),
      ...rights.map(([right, label]) => text(right, label, { value: old?.[right] ?? ".*" })),
    ],
    verb: "Save",
    review: (values) => rights.map(([right, label]) => patternWarning(label, values[right])),
    async submit({ vhost, ...body }) {
      const route = path`${kind.list}/${vhost}/${user}`;
      if (old) await requireUnrevoked(route, old);
      await put(route, body);
      return `Saved the ${kind.title.toLowerCase()} of ${user}.`;
    },
  });
}

async function requireUnrevoked(route, old) {
  const rows = (await find(route)) ?? [];
  if (![rows].flat().some((row) => row.exchange === old.exchange)) {
    throw new Error("They have been removed meanwhile.");
  }
}

function askToRevoke(app, { vhost, user }) {
  askToDestroy(app, {
    title: `Revoke the permissions of ${user} in ${vhost}?`,
    verb: "Revoke",
    preview: () => closingWarning(user, vhost),
    async submit() {
      await remove(path`permissions/${vhost}/${user}`);
      return `Revoked the permissions of ${user}.`;
    },
  });
}

function askToLift(app, { vhost, user, exchange }) {
  askToDestroy(app, {
    title: `Lift the restriction of ${user} on ${exchange}?`,
    note: "The user may then use every routing key of that exchange.",
    verb: "Lift",
    async submit() {
      await remove(path`topic-permissions/${vhost}/${user}/${exchange}`);
      return `Lifted the restriction of ${user}.`;
    },
  });
}
