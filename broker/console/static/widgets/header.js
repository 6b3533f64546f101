// The bar at the top, and the keys that stand for it.

import { h } from "../core/dom.js";
import { href } from "../core/route.js";
import { switchTheme } from "../core/theme.js";
import { SECTIONS } from "../pages/index.js";
import { button } from "./parts.js";

export function header(app) {
  const { poller } = app;
  const togglePause = () => {
    poller.isPaused = !poller.isPaused;
    app.draw();
  };
  const sections = SECTIONS.filter(({ tag }) => !tag || app.may(tag));
  return h(
    "header",
    { class: "top" },
    h(
      "a",
      { class: "brand", href: "#/", "aria-label": "Leveret" },
      h("img", { src: "console/icon.svg", alt: "" }),
      h("span", {}, "Leveret"),
    ),
    h(
      "nav",
      { "aria-label": "Sections" },
      sections.map((each, index) => tab(app, each, (index + 1) % 10)),
    ),
    h(
      "div",
      { class: "session" },
      button(poller.isPaused ? "Paused" : "Live", togglePause, {
        class: poller.isPaused ? "quiet state warn" : "quiet state good",
        title: poller.isPaused ? "Resume updates" : "Pause updates",
      }),
      button("Theme", switchTheme, { class: "quiet", title: "Switch between light and dark" }),
      h("span", { class: "muted name" }, app.user.name),
      button("Sign out", () => app.signOut(), { class: "quiet" }),
    ),
  );
}

function tab(app, { segment, label }, key) {
  const current = app.route.segments[0] === segment && "page";
  const attributes = { "aria-current": current, "aria-keyshortcuts": key, title: `Press ${key}` };
  return h("a", { href: href([segment]), ...attributes }, label);
}

export function onShortcut(event) {
  const isTyping = event.target.closest("input, textarea, select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = [...document.querySelectorAll("[aria-keyshortcuts]")].find(
    (element) => element.getAttribute("aria-keyshortcuts") === event.key,
  );
  if (!target) return;
  event.preventDefault();
  target.focus();
  target.click();
}
