// A list that the node filters, sorts and pages, so that its length does not matter.

import { get, within } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { choice } from "./fields.js";
import { button, muted } from "./parts.js";
import { table } from "./table.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 200;

export const vhostNames = async () =>
  (await get("vhosts", { columns: "name" })).map((vhost) => vhost.name);

export class Listing {
  #app;
  #query;
  #typingTimer;

  /**
   * `list` is the API's route. With `byVhost`, the user can narrow it to one virtual host,
   * and if it is "one", the API has no list of them all.
   * The filter looks in the fields `searched`, which `searchLabel` names for the user.
   */
  constructor(app, list, noun, { byVhost = false, searched = "name", searchLabel = "name" } = {}) {
    Object.assign(this, { list, noun, byVhost, searched, searchLabel });
    this.#app = app;
    this.#query = app.route.query;
  }

  /** The field of a form for a new entry. It starts with the virtual host that is being shown. */
  vhostField(allowed) {
    return choice("vhost", "Virtual host", allowed, { value: this.#query.vhost || "/" });
  }

  async load(further = {}) {
    if (this.byVhost) this.vhosts ??= await vhostNames();
    if (this.byVhost === "one")
      this.#query.vhost ||= this.vhosts.includes("/") ? "/" : this.vhosts[0];
    const { vhost, name = "", sort = "", reverse, page } = this.#query;
    const order = { sort, sort_reverse: Boolean(reverse) };
    const query = { name, search_in: this.searched, ...order, page_size: PAGE_SIZE, ...further };
    const route = within(this.list, this.byVhost && vhost);
    const fetchPage = (number) => get(route, { ...query, page: number });
    try {
      return await fetchPage(page || 1);
    } catch (error) {
      if (!error.message.startsWith("page_out_of_range")) throw error;
      return fetchPage(1); // The list has shrunk.
    }
  }

  view(page, columns, { key, filter } = {}) {
    const none = page.total_count ? `No ${this.noun} match.` : `There are no ${this.noun}.`;
    const filters = [this.#search(), this.vhosts?.length > 1 && this.#vhostChoice(), filter];
    return h(
      "section",
      { class: "panel", "aria-label": this.noun },
      h("header", {}, h("div", { class: "actions" }, filters), this.#pager(page)),
      table(columns, page.items, { none, key, head: (column) => this.#head(column) }),
    );
  }

  #change(changes) {
    const isStillHere = this.#app.route.query === this.#query;
    if (isStillHere) this.#app.setQuery({ page: "", ...changes });
  }

  #search() {
    const oninput = ({ target }) => {
      clearTimeout(this.#typingTimer);
      this.#typingTimer = setTimeout(() => this.#change({ name: target.value }), TYPING_PAUSE_MS);
    };
    const label = `Filter by ${this.searchLabel}`;
    const labels = { "aria-label": label, placeholder: label, title: "Press /" };
    const value = this.#query.name;
    return h("input", { type: "search", value, oninput, "aria-keyshortcuts": "/", ...labels });
  }

  #vhostChoice() {
    const option = (name) =>
      h("option", { value: name, selected: name === this.#query.vhost }, name);
    const onchange = ({ target }) => this.#change({ vhost: target.value });
    const all = this.byVhost !== "one" && h("option", { value: "" }, "All virtual hosts");
    return h("select", { "aria-label": "Virtual host", onchange }, all, this.vhosts.map(option));
  }

  #pager({ page, page_count: pageCount, item_count: shown, filtered_count: total }) {
    const before = (page - 1) * PAGE_SIZE;
    const turn = (label, to, key) =>
      button(label, () => this.#change({ page: to }), {
        disabled: to < 1 || to > pageCount,
        "aria-keyshortcuts": key,
      });
    return h(
      "div",
      { class: "actions" },
      muted(shown > 0 && `${count(before + 1)}–${count(before + shown)} of ${count(total)}`),
      pageCount > 1 && [turn("Previous", page - 1, "["), turn("Next", page + 1, "]")],
    );
  }

  #head({ label, kind, sort }) {
    const isSorted = sort !== undefined && sort === this.#query.sort;
    const order = isSorted && (this.#query.reverse ? "descending" : "ascending");
    const largestFirst = kind?.includes("number");
    const reverse = isSorted ? !this.#query.reverse : largestFirst;
    const content = sort ? button(label, () => this.#change({ sort, reverse })) : label;
    return h("th", { class: kind, scope: "col", "aria-sort": order }, content);
  }
}
