// Forms. They are built once and live outside the page, so a refresh never touches them.

import { h } from "../core/dom.js";
import { actions, button } from "./parts.js";
import { Review } from "./review.js";

/**
 * `submit(values)` may throw: the reason is then shown, and all that was typed stays.
 *
 * Two options say what it would do, in the form that `Review` takes, or refuse it by throwing.
 * `preview()` is shown at once. `review(values)` runs first when the form is submitted, and if it
 * finds anything, the user has to submit again. Until then the button says `reviewVerb`.
 */
export function form(options) {
  const { title, note, fields = [], verb, reviewVerb = verb, isDangerous } = options;
  const { preview, review, submit, cancel, problem } = options;
  const present = fields.filter(Boolean);
  const shown = new Review();
  const error = h("p", { class: "error", role: "alert" }, problem);
  // The second half of a double click must not confirm a warning that the first half brought up.
  const onclick = (event) => event.detail < 2;
  const confirm = h("button", { onclick });
  const label = () => {
    const isDespite = Boolean(review) && shown.hasWarnings;
    confirm.textContent = isDespite ? `${verb} anyway` : shown.isShown ? verb : reviewVerb;
    confirm.className = isDangerous || isDespite ? "primary danger" : "primary";
  };
  const attempt = async (job) => {
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true"; // Unlike `disabled`, this keeps the focus.
    error.textContent = "";
    await job().catch((failure) => (error.textContent = failure.message));
    confirm.ariaDisabled = null;
    label();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(async () => {
      const values = Object.fromEntries(present.map((field) => [field.name, field.read()]));
      if (preview && !(await shown.passes(preview, {}))) return;
      if (!review || (await shown.passes(review, values))) return submit(values);
      confirm.scrollIntoView({ block: "nearest" });
    });
  };
  const oninput = () => {
    if (review) shown.clear();
    label();
  };
  label();
  if (preview) attempt(() => shown.passes(preview, {}));
  return h(
    "form",
    { onsubmit, oninput, onkeydown: (event) => !(event.repeat && event.key === "Enter") },
    title && h("h2", { class: "name" }, title),
    note && h("p", { class: "muted name" }, note),
    preview && shown.element,
    present.map((field) => field.element),
    review && shown.element,
    error,
    actions(cancel && button("Cancel", cancel), confirm),
  );
}

/** A form in a dialog. `submit` returns a sentence that says what was done. */
export function ask(app, options) {
  const dialog = h("dialog", { "aria-label": options.title, class: options.isWide && "wide" });
  const submit = async (values) => {
    try {
      const notice = await options.submit(values);
      dialog.close();
      app.done(notice);
    } catch (failure) {
      app.refresh(); // A part of it may have been done.
      if (dialog.open) throw failure;
      app.done(`${options.title}: ${failure.message}`); // The user did not wait for the answer.
    }
  };
  dialog.append(form({ ...options, submit, cancel: () => dialog.close() }));
  dialog.addEventListener("close", () => dialog.remove());
  app.announce(null);
  document.body.append(dialog);
  dialog.showModal();
}

export const askToDestroy = (app, options) =>
  ask(app, { verb: "Delete", isDangerous: true, ...options });
