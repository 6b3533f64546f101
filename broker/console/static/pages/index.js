// Which page an address stands for.

import { empty } from "../widgets/parts.js";
import { connectionPage, connectionsPage } from "./connections.js";
import { exchangePage, exchangesPage } from "./exchanges.js";
import { nodesPage } from "./nodes.js";
import { overviewPage } from "./overview.js";
import { policiesPage } from "./policies.js";
import { queuePage } from "./queue.js";
import { queuesPage } from "./queues.js";
import { userPage, usersPage } from "./users.js";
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
  { segment: "policies", label: "Policies", pages: { 0: policiesPage } },
  { segment: "nodes", label: "Nodes", pages: { 0: nodesPage }, tag: "monitoring" },
  { segment: "users", label: "Users", pages: { 0: usersPage, 1: userPage }, tag: "administrator" },
  { segment: "vhosts", label: "Virtual hosts", pages: { 0: vhostsPage }, tag: "administrator" },
];

const missingPage = () => ({
  title: "No such page",
  load: async () => ({}),
  view: () => empty("There is no page at this address."),
});

export function pageAt(app, [segment, ...names]) {
  const section = SECTIONS.find((each) => each.segment === segment);
  return (section?.pages[names.length] ?? missingPage)(app, ...names);
}
