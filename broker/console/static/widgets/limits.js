// The limits of a user or a virtual host, and their form.

import { path, put, remove } from "../core/api.js";
import { count } from "../core/format.js";
import { number } from "./fields.js";
import { ask } from "./form.js";
import { facts, muted } from "./parts.js";

const LIMITS = {
  user: { "max-connections": "Connections", "max-channels": "Channels on each node" },
  vhost: { "max-connections": "Connections", "max-queues": "Queues" },
};

export function limitFacts(holder, limits) {
  const fact = ([key, label]) => [label, key in limits ? count(limits[key]) : muted("no limit")];
  return facts(...Object.entries(LIMITS[holder]).map(fact));
}

export function askToLimit(app, holder, name, old) {
  const known = Object.entries(LIMITS[holder]);
  ask(app, {
    title: `Limits of ${name}`,
    note: "A limit refuses new ones, and ends none that exist.",
    fields: known.map(([key, label]) =>
      number(key, label, { value: old[key], min: 0, placeholder: "no limit" }),
    ),
    verb: "Save",
    async submit(values) {
      for (const [key] of known.filter(([each]) => values[each] !== old[each])) {
        const route = path`${holder}-limits/${name}/${key}`;
        await (values[key] === undefined ? remove(route) : put(route, { value: values[key] }));
      }
      return `Saved the limits of ${name}.`;
    },
  });
}
