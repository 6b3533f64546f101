// The list of users, and the forms that change or delete one.

import { create, get, path, remove, update } from "../core/api.js";
import { plural } from "../core/format.js";
import { login } from "../core/login.js";
import { nameWarnings } from "../core/mistakes.js";
import { go } from "../core/route.js";
import { checkboxes, text } from "../widgets/fields.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { Listing } from "../widgets/listing.js";
import { heading, link, muted, pairs, primaryButton, tag } from "../widgets/parts.js";

const ADMINISTRATOR = "administrator";
const TAGS = new Map([
  ["management", "sees and uses its own virtual hosts here"],
  ["policymaker", "also sets their policies and bridges"],
  ["monitoring", "sees all virtual hosts, connections and nodes"],
  [ADMINISTRATOR, "manages everything"],
  ["impersonator", "may publish in another user's name"],
]);

const COLUMNS = [
  { label: "Name", sort: "name", cell: ({ name }) => link(["users", name], name) },
  { label: "Tags", cell: (user) => user.tags.map(tag) },
  { label: "Password", cell: (user) => (user.password_hash ? "set" : muted("none")) },
  { label: "Limits", cell: (user) => pairs(user.limits) },
];

export function usersPage(app) {
  const listing = new Listing(app, "users", "users", {
    searched: "name,tags",
    searchLabel: "name or tag",
  });
  return {
    title: "Users",
    load: () => listing.load(),
    view: (page) => [
      heading(
        "Users",
        null,
        primaryButton("Add user", () => askToSave(app)),
      ),
      listing.view(page, COLUMNS),
    ],
  };
}

const isSelf = (app, name) => app.user.is_internal_user && name === app.user.name;

/** A user of another login backend stays an administrator whatever becomes of these users. */
async function requireAnotherAdministrator(app, name) {
  if (!isSelf(app, name)) return;
  const users = await get("users", { name: ADMINISTRATOR, search_in: "tags" });
  const canSignIn = (user) => user.password_hash && user.tags.includes(ADMINISTRATOR);
  if (!users.some((user) => user.name !== name && canSignIn(user))) {
    throw new Error(`${name} is the only administrator. Make another one first.`);
  }
}

export function askToSave(app, old) {
  const hint = old && "Leave it empty to keep the present one.";
  const others = old?.tags.filter((each) => !TAGS.has(each)) ?? [];
  const offered = [...TAGS, ...others.map((each) => [each, "grants nothing here"])];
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
      checkboxes("tags", "Tags", offered, old?.tags ?? []),
    ],
    verb: "Save",
    async review({ name = old.name, tags }) {
      if (!old) return nameWarnings(name);
      if (tags.includes(ADMINISTRATOR)) return null;
      await requireAnotherAdministrator(app, name);
      return isSelf(app, name) && "This is you: you will no longer be an administrator.";
    },
    async submit({ name = old.name, password, tags }) {
      app.poller.stop(); // A refresh with a replaced password would sign out.
      await (old ? update : create)(path`users/${name}`, { password: password || undefined, tags });
      if (isSelf(app, name)) {
        if (password) login.rememberPassword(name, password);
        app.user.tags = tags;
      }
      go(app.may(ADMINISTRATOR) ? ["users", name] : [""]);
      return `Saved ${name}.`;
    },
  });
}

/** Warns of the user's connections, in one virtual host or in all. */
export async function closingWarning(name, vhost) {
  const all = await get(path`connections/username/${name}`, { columns: "vhost" });
  const closed = all.filter((each) => vhost === undefined || each.vhost === vhost).length;
  return closed > 0 && `${plural(closed, "connection")} will be closed.`;
}

export function askToDelete(app, name) {
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "The user's permissions and limits go too.",
    async preview() {
      await requireAnotherAdministrator(app, name);
      return [
        isSelf(app, name) && "This is you: you will be signed out.",
        await closingWarning(name),
      ];
    },
    async submit() {
      await remove(path`users/${name}`);
      go(["users"]);
      if (isSelf(app, name)) app.signOut(`Deleted ${name}, who was you.`);
      return `Deleted ${name}.`;
    },
  });
}
