// Users, and one user's permissions.

import { create, get, path, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { login } from "../core/login.js";
import { go } from "../core/route.js";
import { choice, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing, vhostNames } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  heading,
  link,
  muted,
  panel,
  primaryButton,
  tag,
} from "../widgets/parts.js";
import { actionColumn, table, textColumn } from "../widgets/table.js";

const TAGS_HINT = "Any of management, policymaker, monitoring and administrator, with commas.";
const RIGHTS = { configure: "Configure", write: "Write", read: "Read" };

export function usersPage(app) {
  const listing = new Listing(app, "users", "users");
  const columns = [
    { label: "Name", sort: "name", cell: ({ name }) => link(["users", name], name) },
    { label: "Tags", cell: (user) => user.tags.map(tag) },
    { label: "Password", cell: (user) => (user.password_hash ? "set" : muted("none")) },
  ];
  return {
    title: "Users",
    load: () => listing.load(),
    view: (page) => [
      heading(
        "Users",
        null,
        primaryButton("Add user", () => askToSave(app)),
      ),
      listing.view(page, columns),
    ],
  };
}

export function userPage(app, name) {
  let vhosts;
  return {
    title: name,
    async load() {
      vhosts ??= await vhostNames();
      return Promise.all([get(path`users/${name}`), get(path`users/${name}/permissions`)]);
    },
    view: ([user, permissions]) => [
      heading(
        name,
        user.tags.map(tag),
        button("Edit", () => askToSave(app, user)),
        dangerButton("Delete", () => askToDelete(app, name)),
      ),
      permissionsPanel(app, name, permissions, vhosts),
    ],
  };
}

function askToSave(app, old) {
  const hint = old && "Leave it empty to keep the present one.";
  ask(app, {
    title: old ? `Edit ${old.name}` : "Add a user",
    fields: [
      !old && text("name", "Name", { required: true }),
      text("password", "Password", {
        type: "password",
        autocomplete: "new-password",
        required: !old,
        hint,
      }),
      text("tags", "Tags", { value: old?.tags.join(", "), hint: TAGS_HINT }),
    ],
    verb: "Save",
    async submit({ name = old.name, password, tags }) {
      await (old ? put : create)(path`users/${name}`, { password: password || undefined, tags });
      const isOwn = app.user.is_internal_user && name === app.user.name;
      if (password && isOwn) login.rememberPassword(name, password);
      go(["users", name]);
      return `Saved ${name}.`;
    },
  });
}

function askToDelete(app, name) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note:
      name === app.user.name ? "This is you: you will be locked out." : "The permissions go too.",
    async submit() {
      await remove(path`users/${name}`);
      go(["users"]);
      return `Deleted ${name}.`;
    },
  });
}

function permissionsPanel(app, user, permissions, vhosts) {
  const pattern = ([right, label]) => ({
    label,
    cell: (row) => (row[right] ? h("code", { class: "name" }, row[right]) : muted("nothing")),
  });
  const columns = [
    textColumn("Virtual host", "vhost"),
    ...Object.entries(RIGHTS).map(pattern),
    actionColumn((old) => [
      button("Edit", () => askToGrant(app, user, [old.vhost], old)),
      dangerButton("Revoke", () => askToRevoke(app, old)),
    ]),
  ];
  const others = vhosts.filter((vhost) => !permissions.some((each) => each.vhost === vhost));
  return panel(
    "Permissions",
    table(columns, permissions, { none: "This user may not enter any virtual host." }),
    others.length > 0 && button("Grant", () => askToGrant(app, user, others)),
  );
}

function askToGrant(app, user, vhosts, old) {
  const pattern = ([right, label]) => text(right, label, { value: old?.[right] ?? ".*" });
  ask(app, {
    title: `Permissions of ${user}`,
    note: "Each is a regular expression for the names of queues and exchanges.",
    fields: [choice("vhost", "Virtual host", vhosts), ...Object.entries(RIGHTS).map(pattern)],
    verb: "Save",
    async submit({ vhost, ...rights }) {
      await put(path`permissions/${vhost}/${user}`, rights);
      return `Saved the permissions of ${user}.`;
    },
  });
}

function askToRevoke(app, { vhost, user }) {
  askToDestroy(app, {
    title: `Revoke the permissions of ${user} in ${vhost}?`,
    verb: "Revoke",
    async submit() {
      await remove(path`permissions/${vhost}/${user}`);
      return `Revoked the permissions of ${user}.`;
    },
  });
}
