import { h } from "../core/dom.js";
import { text } from "../widgets/fields.js";
import { form } from "../widgets/form.js";

export function loginForm(submit, problem) {
  const fields = [
    text("name", "User name", { required: true, autocomplete: "username" }),
    text("password", "Password", { type: "password", autocomplete: "current-password" }),
  ];
  return h(
    "main",
    { class: "login" },
    h("img", { src: "console/icon.svg", alt: "" }),
    form({ title: "Sign in to Leveret", fields, verb: "Sign in", submit, problem }),
  );
}
