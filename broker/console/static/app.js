// Shows the page that the address names, and keeps it fresh.
//
// A page is a function of the app and the names in its address. It returns `title`, `load()`,
// which fetches, and `view(data)`, which only builds elements.

import { get } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { Poller } from "./core/poller.js";
import { currentRoute, href } from "./core/route.js";
import { pageAt } from "./pages/index.js";
import { banners } from "./widgets/banners.js";
import { header, onShortcut } from "./widgets/header.js";
import { History } from "./widgets/history.js";

const NOTICE_MS = 6000;

export class App {
  nodes = []; // Stays empty for a user who may not list them.
  history = new History(); // The cluster's, which outlives a visit to the overview.
  poller = new Poller((isCurrent) => this.#load(isCurrent));
  #root;
  #leave;
  #listeners = new AbortController();
  #visits = 0;
  #page;
  #data;
  #error;
  #notice;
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

  /** Changes a filter, order or page without leaving the page. */
  setQuery(changes) {
    Object.assign(this.route.query, changes);
    history.replaceState(null, "", href(this.route.segments, this.route.query));
    this.poller.now();
  }

  /** Reports a change that the user made, and shows its effect. */
  done(notice) {
    const show = (text) => {
      this.#notice = text;
      this.draw();
    };
    clearTimeout(this.#noticeTimer);
    this.#noticeTimer = setTimeout(show, NOTICE_MS);
    show(notice);
    this.poller.now();
  }

  draw() {
    if (this.#listeners.signal.aborted) return;
    const hasData = this.#data !== undefined;
    const main = { "data-key": this.#visits, tabindex: -1, class: this.#error && "stale" };
    patch(
      this.#root,
      header(this),
      h("div", { class: "banners", role: "alert" }, banners(this.nodes, this.#error, hasData)),
      h("main", main, hasData ? this.#page.view(this.#data) : this.#placeholder()),
      h("div", { class: "notice", role: "status", "data-key": "notice" }, this.#notice),
    );
  }

  #placeholder() {
    return !this.#error && h("p", { class: "empty loading" }, "Loading…");
  }

  #open() {
    closeDialogs();
    this.route = currentRoute();
    this.#visits += 1;
    this.#page = pageAt(this, this.route.segments);
    this.#data = this.#error = undefined;
    document.title = `${this.#page.title} · Leveret`;
    this.draw();
    this.#root.querySelector("main").focus({ preventScroll: true });
    this.poller.now();
  }

  async #load(isCurrent) {
    const [page, nodes] = await Promise.allSettled([
      this.#page.load(),
      this.may("monitoring") ? get("nodes") : [],
    ]);
    if (!isCurrent()) return;
    this.#error = page.reason ?? nodes.reason;
    if (this.#error?.isLoginFailure) return this.signOut("Your login is no longer valid.");
    this.nodes = nodes.value ?? this.nodes;
    this.#data = page.reason?.status === 404 ? undefined : (page.value ?? this.#data);
    this.draw();
  }
}

function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
