// Forms. They are built once and live outside the page, so a refresh never touches them.

import { h } from "../core/dom.js";
import { actions, button } from "./parts.js";

/** `submit(values)` may throw: the reason is then shown, and all that was typed stays. */
export function form({ title, note, fields = [], verb, isDangerous, submit, cancel, problem }) {
  const present = fields.filter(Boolean);
  const error = h("p", { class: "error", role: "alert" }, problem);
  const confirm = h("button", { class: isDangerous ? "primary danger" : "primary" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true"; // Unlike `disabled`, this keeps the focus.
    error.textContent = "";
    try {
      await submit(Object.fromEntries(present.map((field) => [field.name, field.read()])));
    } catch (failure) {
      error.textContent = failure.message;
    }
    confirm.ariaDisabled = null;
  };
  return h(
    "form",
    { onsubmit },
    title && h("h2", { class: "name" }, title),
    note && h("p", { class: "muted name" }, note),
    present.map((field) => field.element),
    error,
    actions(cancel && button("Cancel", cancel), confirm),
  );
}

/** A form in a dialog. `submit` returns a sentence that says what was done. */
export function ask(app, options) {
  const dialog = h("dialog", { "aria-label": options.title });
  const submit = async (values) => {
    try {
      const notice = await options.submit(values);
      dialog.close();
      app.done(notice);
    } catch (failure) {
      if (dialog.open) throw failure;
      app.done(`${options.title}: ${failure.message}`); // The user did not wait for the answer.
    }
  };
  dialog.append(form({ ...options, submit, cancel: () => dialog.close() }));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

export const askToDestroy = (app, options) =>
  ask(app, { verb: "Delete", isDangerous: true, ...options });
