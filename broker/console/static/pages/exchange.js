// One exchange: what leads into it, and where it routes.

import { get, path, remove } from "../core/api.js";
import { Background } from "../core/background.js";
import { count, exchangeName, listed, listedParts, plural } from "../core/format.js";
import { go } from "../core/route.js";
import { bindingsPanel } from "../widgets/bindings.js";
import { askToDestroy } from "../widgets/form.js";
import {
  button,
  columns,
  dangerButton,
  empty,
  exchangeLink,
  facts,
  heading,
  muted,
  pairs,
  panel,
  policyLink,
  queueLink,
} from "../widgets/parts.js";
import { askToPublish } from "../widgets/publish.js";
import { dependents } from "../widgets/usage.js";
import { traits } from "./exchanges.js";

const USAGE_REST_MS = 10_000;

export function exchangePage(app, vhost, name) {
  const route = () => path`exchanges/${vhost}/${name}`;
  const isDefault = name === "amq.default";
  const usage = new Background(
    () => get(`${route()}/usage`),
    () => app.draw(),
    USAGE_REST_MS,
  );
  const asDestination = { vhost, destination: name, destination_type: "exchange" };
  let rights;
  return {
    title: name,
    async load() {
      usage.refresh();
      rights ??= await get(path`rights/${vhost}/exchange/${name}`);
      const bindings = (end) => !isDefault && get(`${route()}/bindings/${end}`);
      return Promise.all([get(route()), bindings("source"), bindings("destination")]);
    },
    view: ([exchange, outgoing, incoming]) => [
      heading(
        exchangeName(exchange.name),
        [traits(exchange), muted(`in ${vhost}`)],
        rights.write &&
          !exchange.internal &&
          button("Publish", () => askToPublish(app, { vhost, exchange: name })),
        rights.configure &&
          !name.startsWith("amq.") &&
          dangerButton("Delete", () => askToDelete(app, exchange)),
      ),
      settingsPanel(exchange, usage.value),
      isDefault
        ? panel("Bindings", empty("Every queue is bound to it, by its own name."))
        : columns(
            bindingsPanel(app, "Bindings", outgoing, { vhost, source: name }, rights),
            bindingsPanel(app, "Bindings into it", incoming, asDestination, rights),
          ),
    ],
  };
}

function settingsPanel({ vhost, policy, ...exchange }, usage) {
  const users = (label, found, linkTo) => {
    const links = found?.names.map((name) => linkTo(vhost, name));
    return found?.count > 0 && [label, listedParts(links, { total: found.count })];
  };
  const content = facts(
    ["Arguments", pairs(exchange.arguments)],
    policy && ["Policy", policyLink(vhost, policy)],
    "messages_delayed" in exchange && ["Delayed messages", count(exchange.messages_delayed)],
    users("Dead letters of", usage?.dead_letter_sources, queueLink),
    users("Alternate of", usage?.alternate_of, exchangeLink),
  );
  return panel("Settings", content);
}

function askToDelete(app, { vhost, name }) {
  const route = path`exchanges/${vhost}/${name}`;
  askToDestroy(app, {
    title: `Delete ${name}?`,
    note: "Its bindings go with it, and publishing to it will be an error.",
    async preview() {
      const [exchange, outgoing, incoming, users] = await Promise.all([
        get(route),
        get(`${route}/bindings/source`),
        get(`${route}/bindings/destination`),
        dependents("exchange", vhost, name),
      ]);
      const ends = (bindings, end) => listed([...new Set(bindings.map((each) => each[end]))]);
      return [
        delayedWarning(exchange),
        users,
        incoming.length > 0 && `It gets messages from ${ends(incoming, "source")}.`,
        outgoing.length > 0 && `It routes messages to ${ends(outgoing, "destination")}.`,
      ];
    },
    async submit() {
      await remove(route);
      go(["exchanges"]);
      return `Deleted ${name}.`;
    },
  });
}

function delayedWarning({ type, messages_delayed: delayed }) {
  if (type !== "x-delayed-message" || delayed === 0) return null;
  const amount = delayed ? plural(delayed, "delayed message") : "An unknown number of messages";
  return `${amount} will be gone for good.`;
}
