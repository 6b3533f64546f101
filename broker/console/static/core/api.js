// The management API. The login travels in a header that only this page can add, never in a
// cookie, so another site's requests carry no authority.

import { parse } from "./json.js";
import { login } from "./login.js";

const TIMEOUT_MS = 30_000;

export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }

  /** A missing permission is a 401 too. */
  get isLoginFailure() {
    return this.status === 401 && this.message.startsWith("Login failed");
  }
}

/** A template tag that escapes each name: path`queues/${vhost}/${name}`. */
export function path(fixed, ...names) {
  // A browser resolves these even when escaped, and the request would reach another object.
  const dots = names.find((name) => name === "." || name === "..");
  if (dots) throw new Error(`A browser cannot address the name "${dots}". Use leveret ctl.`);
  return String.raw(fixed, ...names.map(encodeURIComponent));
}

async function send(method, target, body, authorization) {
  try {
    const response = await fetch(`api/${target}`, {
      method,
      body,
      headers: {
        ...(authorization && { Authorization: authorization }),
        "Content-Type": "application/json",
      },
      cache: "no-store",
      // Over plain HTTP the node cannot tell a script's request from the user's, and "omit" keeps
      // its 401 from opening the browser's prompt. Over TLS a client certificate may be needed.
      credentials: isSecureContext ? "same-origin" : "omit",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    return [response, await response.text()];
  } catch {
    const doubt = method === "GET" ? "" : " The request may still have taken effect.";
    throw new ApiError(0, `This node does not answer.${doubt}`);
  }
}

/** Sends `body` as it is, and returns the answer's text. */
export async function request(method, target, body) {
  await renewIfDue();
  return exchange(method, target, body, login.current()?.authorization);
}

/** For the routes that need no login. */
export async function callOpenly(method, target, body) {
  return parse(await exchange(method, target, body && JSON.stringify(body)));
}

let renewal = null; // A refresh token may work only once, so requests share one renewal.

async function renewIfDue() {
  const { provider, refreshToken, renewAt } = login.current() ?? {};
  if (!refreshToken || Date.now() < renewAt) return;
  renewal ??= callOpenly("POST", "auth/oauth2/token", { ...provider, refresh_token: refreshToken })
    .then(login.renew, login.postponeRenewal) // The old token may still be valid.
    .finally(() => (renewal = null));
  await renewal;
}

async function exchange(method, target, body, authorization) {
  const [response, answer] = await send(method, target, body, authorization);
  if (response.ok) return answer;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const { detail, reason } = isJson ? parse(answer) : {};
  throw new ApiError(response.status, detail || reason || `The node answered ${response.status}.`);
}

async function call(method, target, body) {
  const answer = await request(method, target, body && JSON.stringify(body));
  return answer ? parse(answer) : null;
}

export const get = (target, query) =>
  call("GET", query ? `${target}?${new URLSearchParams(query)}` : target);
export const put = (target, body) => call("PUT", target, body);
export const post = (target, body) => call("POST", target, body);
export const alter = (target, body) => call("PATCH", target, body);
export const remove = (target, body) => call("DELETE", target, body);

/** Null if there is no such thing. */
export const find = (target, query) =>
  get(target, query).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** A bare PUT would replace what already has the name. */
export async function create(target, body) {
  if (await find(target, { columns: "name" })) throw new Error("That name is taken.");
  return put(target, body);
}

/** A bare PUT would bring back what somebody has deleted meanwhile. */
export async function update(target, body) {
  if (!(await find(target, { columns: "name" }))) throw new Error("It has been deleted meanwhile.");
  return put(target, body);
}

/** A list of one virtual host, or of all if `vhost` is empty. */
export const within = (list, vhost) => (vhost ? `${list}/${path`${vhost}`}` : list);
