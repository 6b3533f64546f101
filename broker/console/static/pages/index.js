// Which page an address stands for.

import { empty } from "../widgets/parts.js";
import { auditPage } from "./audit.js";
import { bridgesPage } from "./bridges.js";
import { connectionPage } from "./connection.js";
import { connectionsPage } from "./connections.js";
import { exchangePage } from "./exchange.js";
import { exchangesPage } from "./exchanges.js";
import { nodesPage } from "./nodes.js";
import { overviewPage } from "./overview.js";
import { policiesPage, policyPage } from "./policies.js";
import { queuePage } from "./queue.js";
import { queuesPage } from "./queues.js";
import { userPage } from "./user.js";
import { usersPage } from "./users.js";
import { vhostsPage } from "./vhosts.js";

// `pages` is by the number of names that follow the segment. `tag` is what a user needs for it.
export const SECTIONS = [
  { segment: "", label: "Overview", pages: { 0: overviewPage } },
  { segment: "queues", label: "Queues", pages: { 0: queuesPage, 2: queuePage } },
  { segment: "exchanges", label: "Exchanges", pages: { 0: exchangesPage, 2: exchangePage } },
  {
    segment: "connections",
    label: "Connections",
    pages: { 0: connectionsPage, 1: connectionPage },
  },
  { segment: "policies", label: "Policies", pages: { 0: policiesPage, 2: policyPage } },
  { segment: "bridges", label: "Bridges", pages: { 0: bridgesPage } },
  { segment: "nodes", label: "Nodes", pages: { 0: nodesPage }, tag: "monitoring" },
  { segment: "users", label: "Users", pages: { 0: usersPage, 1: userPage }, tag: "administrator" },
  { segment: "vhosts", label: "Virtual hosts", pages: { 0: vhostsPage }, tag: "administrator" },
  { segment: "audit", label: "Audit log", pages: { 0: auditPage }, tag: "administrator" },
];

const textPage = (title, text) => ({ title, load: async () => ({}), view: () => empty(text) });

export const sectionAt = ([segment]) => SECTIONS.find((each) => each.segment === segment);

export function pageAt(app, segments) {
  const [section, names] = [sectionAt(segments), segments.slice(1)];
  const page = section?.pages[names.length];
  if (!page) return textPage("No such page", "There is no page at this address.");
  if (!section.tag || app.may(section.tag)) return page(app, ...names);
  return textPage(section.label, `This page is for users with the tag ${section.tag}.`);
}
