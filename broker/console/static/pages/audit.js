// The audit log: who changed what, and from where.

import { h } from "../core/dom.js";
import { count, moment } from "../core/format.js";
import { Listing } from "../widgets/listing.js";
import { heading, muted, pairs, tag } from "../widgets/parts.js";
import { textColumn } from "../widgets/table.js";

const SECTIONS = ["administration", "topology", "temporary", "logins"];

const COLUMNS = [
  { label: "Time", sort: "id", cell: (entry) => moment(entry.timestamp) },
  {
    label: "Action",
    sort: "action",
    cell: (entry) => [tag(entry.action), entry.count > 1 && muted(` × ${count(entry.count)}`)],
  },
  textColumn("Name", "name"),
  textColumn("Virtual host", "vhost"),
  textColumn("User", "user"),
  {
    label: "From",
    sort: "peer_host",
    cell: ({ peer_host: host, protocol, node }) => [host, muted(` ${protocol} on ${node}`)],
  },
  { label: "Details", kind: "wide", cell: ({ details }) => detailsOf(details) },
];

function detailsOf(details) {
  const keys = Object.keys(details);
  if (keys.length <= 1) return pairs(details);
  return h("details", {}, h("summary", {}, muted(`${keys.length} fields`)), pairs(details));
}

export function auditPage(app) {
  const searched = "user,action,name,vhost,peer_host";
  const listing = new Listing(app, "audit", "entries", {
    searched,
    searchLabel: "user, action or name",
  });
  const { query } = app.route;
  const filter = () =>
    h(
      "select",
      {
        "aria-label": "Section",
        onchange: ({ target }) => app.setQuery({ section: target.value, page: "" }),
      },
      h("option", { value: "" }, "All sections"),
      SECTIONS.map((name) => h("option", { selected: name === query.section }, name)),
    );
  return {
    title: "Audit log",
    load: () => listing.load(query.section ? { section: query.section } : {}),
    view: (page) => [
      heading("Audit log", muted("Who changed what, the newest first.")),
      listing.view(page, COLUMNS, { key: (entry) => entry.id, filter: filter() }),
    ],
  };
}
