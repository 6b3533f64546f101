// Shovels, federation links and their upstreams.

import { get, path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { ask, askToDestroy } from "../widgets/form.js";
import { vhostNames } from "../widgets/listing.js";
import {
  button,
  dangerButton,
  exchangeLink,
  heading,
  muted,
  pairs,
  panel,
  queueLink,
  state,
  tag,
} from "../widgets/parts.js";
import { actionColumn, numberColumn, table, textColumn } from "../widgets/table.js";
import { isLocal } from "../widgets/usage.js";
import { askToDefine, parameterRoute, SHOVEL, UPSTREAM, withoutLogin } from "./bridge-forms.js";

const TONES = { running: "good", stopped: "idle", terminated: "bad", error: "bad" };

const status = (word, cause, ...tags) => [
  state(TONES[word] ?? "warn", word),
  " ",
  tags,
  cause && h("div", { class: "name prose muted" }, cause),
];
const place = (uri) => h("div", { class: "name muted" }, isLocal(uri) ? "this cluster" : uri);

export function bridgesPage(app) {
  let vhosts;
  return {
    title: "Bridges",
    async load() {
      vhosts ??= await vhostNames();
      const upstreams = app.may("policymaker") && get(`parameters/${UPSTREAM.component}`);
      return Promise.all([get("shovels"), get("federation-links"), upstreams]);
    },
    view([shovels, links, upstreams]) {
      const governed = app.governed(vhosts);
      const add = (kind) =>
        governed.length > 0 && button(`Add ${kind.noun}`, () => askToDefine(app, kind, governed));
      const actions = (cell) =>
        governed.length > 0 && actionColumn((row) => governed.includes(row.vhost) && cell(row));
      return [
        heading("Bridges", muted("Shovels and federation links carry messages between brokers.")),
        panel("Shovels", shovelTable(app, shovels, actions), add(SHOVEL)),
        panel("Federation links", linkTable(app, links, actions)),
        upstreams &&
          panel("Federation upstreams", upstreamTable(app, upstreams, actions), add(UPSTREAM)),
      ];
    },
  };
}

function shovelTable(app, shovels, actions) {
  const end = (label, side) => ({
    label,
    kind: "wide",
    cell: ({ [`${side}_queue`]: queue, [`${side}_exchange`]: exchange, [`${side}_uri`]: uri }) => [
      h("span", { class: "name" }, queue ?? exchange ?? "as published"),
      exchange && [" ", tag("exchange")],
      place(uri),
    ],
  });
  const columns = [
    textColumn("Name", "name"),
    textColumn("Virtual host", "vhost"),
    end("From", "src"),
    end("To", "dest"),
    {
      label: "State",
      kind: "wide",
      cell: (each) => status(each.state, each.reason, each.exactly_once && tag("exactly once")),
    },
    textColumn("Node", "node"),
    numberColumn("Forwarded", "forwarded"),
    numberColumn("Pending", "pending"),
    actions(({ vhost, name, state: word }) => [
      word !== "stopped" && restart(app, name, path`shovels/vhost/${vhost}/${name}`),
      controls(app, SHOVEL, { vhost, name }, word === "stopped"),
    ]),
  ];
  return table(columns, shovels, { none: "There are no shovels." });
}

function linkTable(app, links, actions) {
  const subject = ({ type, vhost, queue, exchange }) => [
    type === "queue" ? queueLink(vhost, queue) : exchangeLink(vhost, exchange),
    " ",
    tag(type),
  ];
  const columns = [
    { label: "Into", cell: subject },
    textColumn("Virtual host", "vhost"),
    {
      label: "Upstream",
      kind: "wide",
      cell: (l) => [h("span", { class: "name" }, l.upstream), place(l.uri)],
    },
    { label: "State", kind: "wide", cell: (each) => status(each.status, each.error) },
    textColumn("Node", "node"),
    numberColumn("Forwarded", "forwarded"),
    numberColumn("Pending", "pending"),
    actions(({ vhost, id, upstream, status: word }) => {
      const route = path`federation-links/vhost/${vhost}/${id}/any`;
      return word !== "stopped" && restart(app, `the link to ${upstream}`, route);
    }),
  ];
  const none = "There are no links. A policy with the key federation-upstream makes them.";
  return table(columns, links, { none, key: (each) => each.id });
}

function upstreamTable(app, upstreams, actions) {
  const columns = [
    textColumn("Name", "name"),
    textColumn("Virtual host", "vhost"),
    {
      label: "Broker",
      kind: "wide",
      cell: ({ value }) => [value.uri].flat().map(withoutLogin).map(place),
    },
    { label: "Settings", kind: "wide", cell: ({ value: { uri: _, ...rest } }) => pairs(rest) },
    { label: "State", cell: (each) => (each.stopped ? status("stopped") : muted("started")) },
    actions((upstream) => controls(app, UPSTREAM, upstream, upstream.stopped)),
  ];
  return table(columns, upstreams, { none: "There are no upstreams." });
}

const FINISHING = "It first finishes the messages that it has taken.";

function restart(app, name, route) {
  const submit = () => remove(`${route}/restart`).then(() => `Restarting ${name}.`);
  const options = { title: `Restart ${name}?`, note: FINISHING, verb: "Restart", submit };
  return button("Restart", () => ask(app, options));
}

function controls(app, kind, { vhost, name }, isStopped) {
  const route = () => parameterRoute(kind, vhost, name);
  const [verb, outcome] = isStopped ? ["Start", "Started"] : ["Stop", "Stopped"];
  const toggle = {
    title: `${verb} ${name}?`,
    note: isStopped ? kind.onStart : `${FINISHING} ${kind.onStop}`,
    verb,
    submit: () => post(`${route()}/${verb.toLowerCase()}`).then(() => `${outcome} ${name}.`),
  };
  const deletion = {
    title: `Delete ${name}?`,
    preview: () => kind.onDelete,
    submit: () => remove(route()).then(() => `Deleted ${name}.`),
  };
  const edit = () =>
    get(route()).then(
      (old) => askToDefine(app, kind, [vhost], old),
      (error) => app.done(error.message),
    );
  return [
    button(verb, () => ask(app, toggle)),
    button("Edit", edit),
    dangerButton("Delete", () => askToDestroy(app, deletion)),
  ];
}
