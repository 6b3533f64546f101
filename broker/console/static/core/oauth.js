// Signs in at an identity provider, by the authorization code flow with PKCE.

import { callOpenly } from "./api.js";
import { login } from "./login.js";

const PENDING_KEY = "leveret.pending-login";

/** Leaves the page. The provider sends the browser back with a code. */
export async function visitProvider(id) {
  const provider = { id, redirect_uri: location.origin + location.pathname };
  const { url, state, verifier } = await callOpenly("POST", "auth/oauth2/begin", provider);
  const pending = { provider, state, verifier, page: location.hash };
  sessionStorage.setItem(PENDING_KEY, JSON.stringify(pending));
  location.assign(url);
}

/** If the browser has just come back from the provider, exchanges its code for tokens. */
export async function finishVisit() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("state")) return;
  const pending = JSON.parse(sessionStorage.getItem(PENDING_KEY));
  sessionStorage.removeItem(PENDING_KEY);
  history.replaceState(null, "", location.pathname + (pending?.page ?? ""));
  // Otherwise another site could sign this tab in as a user of its own choice.
  if (answer.get("state") !== pending?.state) throw new Error("This tab did not begin that login.");
  if (!answer.has("code")) {
    const cause = answer.get("error_description") ?? answer.get("error");
    throw new Error(`The identity provider refused the login: ${cause}`);
  }
  const grant = { ...pending.provider, code: answer.get("code"), verifier: pending.verifier };
  login.rememberTokens(pending.provider, await callOpenly("POST", "auth/oauth2/token", grant));
}
