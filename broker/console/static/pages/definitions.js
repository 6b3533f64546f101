// The export and import of all definitions.

import { get, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, listed } from "../core/format.js";
import { parse } from "../core/json.js";
import { file } from "../widgets/fields.js";
import { ask } from "../widgets/form.js";
import { facts, muted } from "../widgets/parts.js";

export function askToExport(app) {
  ask(app, {
    title: "Export definitions",
    note: "The file has users' password hashes and bridges' passwords, and no messages.",
    verb: "Download",
    async submit() {
      const href = URL.createObjectURL(new Blob([await request("GET", "definitions")]));
      h("a", { href, download: "definitions.json" }).click();
      URL.revokeObjectURL(href);
      return "Exported the definitions.";
    },
  });
}

function bySection(totals) {
  const parts = Object.entries(totals).map(([name, n]) => `${count(n)} in ${name}`);
  return parts.length > 0 ? listed(parts) : muted("nothing");
}

export function askToImport(app) {
  ask(app, {
    title: "Import definitions",
    note: "An export from Leveret or RabbitMQ. Users and policies of the same name are replaced.",
    fields: [file("chosen", "File")],
    verb: "Import",
    reviewVerb: "Preview",
    async review({ chosen }) {
      const trial = "definitions?dry_run=true&strict=false&risks=true";
      const risks = parse(await request("POST", trial, chosen));
      if (!risks.keeps_an_administrator && app.user.is_internal_user) {
        throw new Error("This file would leave the cluster without an administrator.");
      }
      const skipped = risks.skipped > 0 && ["Skips", count(risks.skipped)];
      const summary = [
        ["Adds", bySection(risks.new)],
        ["Replaces", bySection(risks.replaced)],
      ];
      return [risks.warnings, facts(...summary, skipped)];
    },
    async submit({ chosen }) {
      const outcome = `Imported ${chosen.name}.`;
      app.poller.stop(); // A refresh with a replaced password would sign out without the outcome.
      await request("POST", "definitions", chosen);
      try {
        app.user = await get("whoami");
      } catch (error) {
        const change = error.isLoginFailure ? "your password" : "your tags";
        if (error.status === 401) app.signOut(`${outcome} It changed ${change}, so sign in again.`);
      }
      return outcome;
    },
  });
}
