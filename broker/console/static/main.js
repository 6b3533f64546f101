// Signs in, and starts the console.

import { App } from "./app.js";
import { callOpenly, get } from "./core/api.js";
import { login } from "./core/login.js";
import { finishVisit, visitProvider } from "./core/oauth.js";
import { applyTheme } from "./core/theme.js";
import { loginPage } from "./pages/login.js";

const ONLY_PASSWORD = { providers: [], offers_password: true };

const root = document.getElementById("app");

async function enter() {
  new App(root, await get("whoami"), leave).start();
}

/** Without a reason, the user has chosen to sign out, and does so at the provider too. */
async function leave(reason) {
  const logoutUrl = login.current()?.logoutUrl;
  login.forget();
  root.replaceChildren();
  if (logoutUrl && !reason) return location.assign(logoutUrl);
  document.title = "Sign in · Leveret";
  const offers = await callOpenly("GET", "auth").catch(() => ONLY_PASSWORD);
  root.replaceChildren(loginPage(offers, signIn, visitProvider, reason));
  root.querySelector("input, button").focus();
}

async function signIn({ name, password }) {
  login.rememberPassword(name, password);
  try {
    await enter();
  } catch (error) {
    login.forget();
    throw error;
  }
}

applyTheme();
finishVisit()
  .then(() => (login.current() ? enter() : leave()))
  .catch((error) => leave(error.message));
