// This tab's login: a user's name and password, or the tokens of an identity provider.

const LOGIN_KEY = "leveret.credentials";
const RETRY_MS = 10_000;

const store = (value) => sessionStorage.setItem(LOGIN_KEY, JSON.stringify(value));

function withTokens(former, tokens) {
  return {
    ...former,
    authorization: `Bearer ${tokens.access_token}`,
    refreshToken: tokens.refresh_token ?? former.refreshToken,
    logoutUrl: tokens.logout_url ?? former.logoutUrl,
    renewAt: Date.now() + (Number(tokens.expires_in) || 60) * 750, // At three quarters of its life.
  };
}

export const login = {
  current: () => JSON.parse(sessionStorage.getItem(LOGIN_KEY)),
  forget: () => sessionStorage.removeItem(LOGIN_KEY),
  rememberPassword(name, password) {
    const bytes = new TextEncoder().encode(`${name}:${password}`);
    store({ authorization: `Basic ${btoa(String.fromCharCode(...bytes))}` });
  },
  rememberTokens: (provider, tokens) => store(withTokens({ provider }, tokens)),
  // The user may have signed out while these two were awaited.
  renew(tokens) {
    if (login.current()?.provider) store(withTokens(login.current(), tokens));
  },
  postponeRenewal() {
    if (login.current()?.provider) store({ ...login.current(), renewAt: Date.now() + RETRY_MS });
  },
};
