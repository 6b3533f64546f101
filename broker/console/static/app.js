// Shows the page that the address names, and keeps it fresh.
//
// A page is a function of the app and the names in its address. It returns `title`, `load()`,
// which fetches, and `view(data)`, which only builds elements. `gone` is its title after a 404.

import { get } from "./core/api.js";
import { Background } from "./core/background.js";
import { h, patch } from "./core/dom.js";
import { Poller } from "./core/poller.js";
import { currentRoute, href } from "./core/route.js";
import { pageAt, sectionAt } from "./pages/index.js";
import { banners } from "./widgets/banners.js";
import { header, onShortcut } from "./widgets/header.js";
import { History, RANGES } from "./widgets/history.js";
import { link } from "./widgets/parts.js";

const NOTICE_MS = 6000;
const DIAGNOSIS_REST_MS = 3000;

export class App {
  nodes = []; // Stays empty for a user who may not list them.
  absence; // Tells such a user how many nodes are missing.
  changes = 0; // How many the user has made.
  range = RANGES[0];
  history = new History(); // The cluster's, which outlives a visit to the overview.
  poller = new Poller((isCurrent) => this.#load(isCurrent));
  #diagnosis = new Background(
    () => get("diagnosis"),
    () => this.draw(),
    DIAGNOSIS_REST_MS,
  );
  #rights = [];
  #rightsVisit;
  #root;
  #leave;
  #listeners = new AbortController();
  #visits = 0;
  #page;
  #data;
  #error;
  #notice;
  #noticeAddress;
  #noticeTimer;

  constructor(root, user, leave) {
    this.user = user;
    this.#root = root;
    this.#leave = leave;
  }

  start() {
    const { signal } = this.#listeners;
    addEventListener("hashchange", () => this.#open(), { signal });
    addEventListener("keydown", onShortcut, { signal });
    this.#root.replaceChildren();
    this.#open();
  }

  signOut(reason) {
    this.#listeners.abort();
    this.poller.stop();
    closeDialogs();
    this.#leave(reason);
  }

  /** Whether the user has this tag's rights. The API enforces them; this only hides buttons. */
  may(tag) {
    return this.user.tags.includes(tag) || this.user.tags.includes("administrator");
  }

  /** The virtual hosts in which the user has this right for some name, or else any permissions. */
  vhostsWith(right) {
    return this.#rights.filter((each) => !right || each[right]).map((each) => each.vhost);
  }

  /** Of all virtual hosts, those whose policies and bridges the user may change. */
  governed(vhosts) {
    if (this.may("administrator")) return vhosts;
    return this.may("policymaker") ? this.vhostsWith() : [];
  }

  get diagnosis() {
    return this.#diagnosis.value;
  }

  setRange(range) {
    this.range = range;
    this.poller.now();
  }

  /** Changes a filter, order or page without leaving the page. */
  setQuery(changes) {
    Object.assign(this.route.query, changes);
    history.replaceState(null, "", href(this.route.segments, this.route.query));
    this.poller.now();
  }

  /** Reports a change that the user made, and shows its effect. */
  done(notice) {
    this.announce(notice);
    this.refresh();
  }

  /** The notice ends after a while, with the next action, or when its page is left. */
  announce(notice) {
    clearTimeout(this.#noticeTimer);
    if (notice) this.#noticeTimer = setTimeout(() => this.announce(null), NOTICE_MS);
    [this.#notice, this.#noticeAddress] = [notice, location.hash];
    this.draw();
  }

  refresh() {
    if (this.#listeners.signal.aborted) return;
    this.changes += 1;
    this.#diagnosis.expire();
    this.poller.now();
  }

  draw() {
    if (this.#listeners.signal.aborted) return;
    const hasData = this.#data !== undefined;
    const problem = this.#isGone ? undefined : this.#error;
    const main = { "data-key": this.#visits, tabindex: -1, class: problem && "stale" };
    patch(
      this.#root,
      header(this),
      h("div", { class: "banners", role: "alert" }, banners(this, problem, hasData)),
      h("main", main, hasData ? this.#page.view(this.#data) : this.#placeholder()),
      h("div", { class: "notice", role: "status", "data-key": "notice" }, this.#notice),
    );
  }

  get #isGone() {
    return this.#error?.status === 404;
  }

  #placeholder() {
    if (this.#isGone) {
      const { segment, label } = sectionAt(this.route.segments);
      const title = h("h1", {}, this.#page.gone ?? "This does not exist, or no longer does.");
      const cause = h("p", { class: "muted name" }, this.#error.message);
      return h("div", { class: "gone" }, title, cause, link([segment], `Go to ${label}`));
    }
    return !this.#error && h("p", { class: "empty loading" }, "Loading…");
  }

  #open() {
    closeDialogs();
    this.route = currentRoute();
    this.#visits += 1;
    if (location.hash !== this.#noticeAddress) this.#notice = null;
    this.#page = pageAt(this, this.route.segments);
    this.#data = this.#error = undefined;
    document.title = `${this.#page.title} · Leveret`;
    this.draw();
    this.#root.querySelector("main").focus({ preventScroll: true });
    this.poller.now();
  }

  async #load(isCurrent) {
    const visit = this.#visits;
    this.#diagnosis.refresh();
    const [page, nodes, rights] = await Promise.allSettled([
      this.#page.load(),
      this.may("monitoring") ? get("nodes") : absentNodes(),
      this.#rightsVisit === visit ? this.#rights : get("rights"),
    ]);
    if (!isCurrent()) return;
    this.#error = page.reason ?? nodes.reason ?? rights.reason;
    if (this.#error?.isLoginFailure) return this.signOut("Your login is no longer valid.");
    if (rights.value) [this.#rights, this.#rightsVisit] = [rights.value, visit];
    if (!this.may("monitoring")) this.absence = nodes.value;
    else if (nodes.value) this.#setNodes(nodes.value);
    this.#data = page.reason?.status === 404 ? undefined : (page.value ?? this.#data);
    this.draw();
  }

  #setNodes(nodes) {
    const states = (all) => all.map((node) => node.running).join();
    if (this.nodes.length > 0 && states(nodes) !== states(this.nodes)) this.#diagnosis.expire();
    this.nodes = nodes;
  }
}

/** Any user may ask this check, which fails while a node is out of reach. */
async function absentNodes() {
  try {
    await get("health/checks/reached-target-cluster-size");
  } catch (error) {
    if (error.status !== 503) throw error;
    return `Only ${error.message.split(": ").at(-1)}.`;
  }
}

function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
