// What an action would do, shown in its form before it is done.

import { h } from "../core/dom.js";

export class Review {
  element = h("div", { class: "review", "aria-live": "polite" });
  hasWarnings = false;
  #shownFor = null;

  get isShown() {
    return this.#shownFor !== null;
  }

  /**
   * Whether the action may go ahead: `check(values)` finds nothing, or what it found was shown.
   * It returns warnings as strings, and anything else to show as elements.
   */
  async passes(check, values) {
    const key = JSON.stringify(values);
    if (key === this.#shownFor) return true;
    this.clear();
    const found = [await check(values)].flat(Infinity).filter(Boolean);
    const warnings = found.filter((each) => typeof each === "string");
    this.hasWarnings = warnings.length > 0;
    this.#shownFor = key;
    const items = warnings.map((each) => h("li", { class: "name" }, each));
    this.element.replaceChildren(
      ...(this.hasWarnings ? [h("ul", { class: "warnings warn" }, items)] : []),
      ...found.filter((each) => each instanceof Node),
    );
    return found.length === 0;
  }

  clear() {
    this.#shownFor = null;
    this.hasWarnings = false;
    this.element.replaceChildren();
  }
}
