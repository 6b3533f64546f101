// Signs in, and starts the console.

import { App } from "./app.js";
import { get, login } from "./core/api.js";
import { applyTheme } from "./core/theme.js";
import { loginForm } from "./pages/login.js";

const root = document.getElementById("app");

async function enter() {
  new App(root, await get("whoami"), leave).start();
}

function leave(reason) {
  login.forget();
  document.title = "Sign in · Leveret";
  root.replaceChildren(loginForm(signIn, reason));
  root.querySelector("input").focus();
}

async function signIn({ name, password }) {
  login.remember(name, password);
  try {
    await enter();
  } catch (error) {
    login.forget();
    throw error;
  }
}

applyTheme();
if (login.exists()) enter().catch((error) => leave(error.message));
else leave();
