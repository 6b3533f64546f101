"""The keys that put the login backends in order, and those of the cache and the HTTP backend."""

from broker.auth.options import (
    BACKENDS,
    DEFAULT_TIMEOUT_S,
    HTTP_BACKEND,
    INTERNAL,
    LDAP,
    OAUTH2,
    ClientTls,
    HttpOptions,
)
from broker.node.login_values import parse_web_url
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_path

CACHE = "cache"
CHAINS = {"auth_backends": "auth_backends", "api_auth_backends": "http_dispatch.auth_backends"}
SECTION_OF = {OAUTH2: "auth_oauth2", LDAP: "auth_ldap", HTTP_BACKEND: "auth_http"}
CACHED = "auth_cache.cached_backend"
LONGEST_TIMEOUT_S = 60


def _backend(text: str) -> str:
    name = text.lower().removeprefix("rabbit_auth_backend_")
    name = OAUTH2 if name == "oauth" else name
    if name not in (*BACKENDS, CACHE):
        raise ValueError(f"Leveret has the backends {', '.join(BACKENDS)} and {CACHE}")
    return name


def client_tls_keys(section: str) -> Keys:
    return {
        f"{section}.{{cacertfile,certfile,keyfile}}": parse_path,
        f"{section}.password": values.password,
        f"{section}.{{verify,peer_verification}}": values.choice("verify_peer", "verify_none"),
        f"{section}.sni": parse_filled,
    }


KEYS: Keys = {
    "{,http_dispatch.}auth_backends.*{,.authn,.authz}": _backend,
    f"{CACHED}{{,.authn,.authz}}": _backend,
    "auth_cache.cache_ttl": values.integer(),
    "auth_cache.cache_refusals": values.switch,
    "management.disable_basic_auth": values.switch,
    "auth_http.{user,vhost,resource,topic}_path": parse_web_url,
    "auth_http.http_method": values.choice("get", "post"),
    "auth_http.request_timeout": values.limit,
    **client_tls_keys("auth_http.ssl_options"),
}


def translate(conf: Conf) -> Values:
    found = conf.renamed(
        auth_cache_refusals="auth_cache.cache_refusals",
        api_tokens_only="management.disable_basic_auth",
    )
    cached: list[str] = []
    for setting, prefix in CHAINS.items():
        if chain := _chain(conf, prefix, cached):
            found[setting] = chain
    if (ttl_ms := conf.get("auth_cache.cache_ttl")) is not None:
        found["auth_cache_ttl_s"] = ttl_ms / 1000
    chains = (conf.given.get(setting, found.get(setting, ())) for setting in CHAINS)
    named = [name for chain in chains for step in chain for name in step.split("+")]
    for backend, section in SECTION_OF.items():
        for key in conf.under(section) if backend not in named else ():
            conf.remark(key, "ignored, since auth_backends does not name their backend")
    if conf.under("auth_http"):
        found["auth_http_options"] = _http(conf)
    return found | {"auth_cache": tuple(dict.fromkeys(cached))}


def _chain(conf: Conf, prefix: str, cached: list[str]) -> tuple[str, ...]:
    """`cache` is replaced by the backend that it stands for, which is added to `cached`."""
    keys = {key.removesuffix(".authn").removesuffix(".authz"): key for key in conf.under(prefix)}
    for step, key in keys.items():
        if not step.rpartition(".")[2].isdecimal():
            raise conf.refusal(key, "must have a number, which gives its place in the order")
    chain = []
    for step in sorted(keys, key=lambda step: int(step.rpartition(".")[2])):
        names = list(_pair(conf, step))
        for role, name in enumerate(names):
            if name == CACHE:
                names[role] = _pair(conf, CACHED)[role] if _is_set(conf, CACHED) else INTERNAL
                cached.append(names[role])
        if CACHE in names:
            raise conf.refusal(keys[step], f"names the cache, and so does {CACHED}")
        chain.append("+".join(dict.fromkeys(names)))
    return tuple(chain)


def _is_set(conf: Conf, key: str) -> bool:
    return key in conf.values or bool(conf.under(key))


def _pair(conf: Conf, key: str) -> tuple[str, str]:
    """The backends for the login and for the rights."""
    login = conf.get(f"{key}.authn", conf.get(key))
    if login is None:
        raise conf.refusal(f"{key}.authz", f"needs {key}.authn")
    return login, conf.get(f"{key}.authz", conf.get(key, login))


def _http(conf: Conf) -> HttpOptions:
    paths = {key: conf.get(key) for key in conf.under("auth_http") if key.endswith("_path")}
    return HttpOptions(
        {key.removeprefix("auth_http.").removesuffix("_path"): url for key, url in paths.items()},
        conf.get("auth_http.http_method", "get"),
        client_tls(conf, "auth_http.ssl_options"),
        timeout_s(conf, "auth_http.request_timeout"),
    )


def timeout_s(conf: Conf, key: str) -> float:
    if key not in conf.values:
        return DEFAULT_TIMEOUT_S
    if 0 < (timeout_ms := conf.get(key) or 0) <= LONGEST_TIMEOUT_S * 1000:
        return float(timeout_ms / 1000)
    conf.remark(key, f"a request to a login backend ends after {LONGEST_TIMEOUT_S} s at the latest")
    return LONGEST_TIMEOUT_S


def client_tls(conf: Conf, section: str) -> ClientTls:
    keys = f"{section}.verify", f"{section}.peer_verification"
    unverified = [key for key in keys if conf.get(key) == "verify_none"]
    for key in unverified:
        conf.remark(key, "anybody on the network can pose as that login backend")
    if (name := conf.get(f"{section}.sni")) == "none":
        conf.remark(f"{section}.sni", "that login backend's host name is not checked")
    return ClientTls(
        conf.path(f"{section}.cacertfile"),
        conf.path(f"{section}.certfile"),
        conf.path(f"{section}.keyfile"),
        conf.get(f"{section}.password"),
        verifies=not unverified,
        checks_name=name != "none",
        server_name=None if name == "none" else name,
    )
