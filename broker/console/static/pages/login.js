import { h } from "../core/dom.js";
import { text } from "../widgets/fields.js";
import { form } from "../widgets/form.js";

/** One form for each identity provider, and one for a password. The first shows the problem. */
export function loginPage({ providers, offers_password }, signIn, visitProvider, problem) {
  const fields = [
    text("name", "User name", { required: true, autocomplete: "username" }),
    text("password", "Password", { type: "password", autocomplete: "current-password" }),
  ];
  const ways = providers.map(({ id, label }) => ({
    verb: `Sign in with ${label || (providers.length > 1 ? id : "single sign-on")}`,
    submit: () => visitProvider(id),
  }));
  if (offers_password) ways.push({ fields, verb: "Sign in", submit: signIn });
  Object.assign(ways[0], { title: "Sign in to Leveret", problem });
  const icon = h("img", { src: "console/icon.svg", alt: "" });
  return h("main", { class: "login" }, icon, ways.map(form));
}
