"""The keys of the OAuth 2 backend, and of the console's login at an identity provider."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from broker.auth.options import (
    DISCOVERY_PATH,
    ConsoleClient,
    Pairs,
    ProviderOptions,
    ResourceServer,
)
from broker.node.login_values import parse_algorithm, parse_trusted_url
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.rabbitmq.logins import client_tls, client_tls_keys
from broker.node.setting_values import parse_filled, parse_path

ROOT = "auth_oauth2"
PROVIDERS, SERVERS = "auth_oauth2{,.oauth_providers.*}", "auth_oauth2{,.resource_servers.*}"
CONSOLES = "management{,.oauth_resource_servers.*}"
ENDPOINTS = "authorization_endpoint", "token_endpoint", "end_session_endpoint"

KEYS: Keys = {
    f"{PROVIDERS}.{{issuer,jwks_uri,jwks_url,{','.join(ENDPOINTS)}}}": parse_trusted_url,
    f"{PROVIDERS}.{{default_key,discovery_endpoint_{{path,params.*}}}}": parse_filled,
    f"{PROVIDERS}.signing_keys.*": parse_path,
    f"{PROVIDERS}.algorithms.*": parse_algorithm,
    **client_tls_keys(f"{PROVIDERS}.https"),
    f"{ROOT}.{{resource_server_id,default_oauth_provider}}": parse_filled,
    f"{ROOT}.resource_servers.*.{{id,oauth_provider_id}}": parse_filled,
    f"{SERVERS}.scope_prefix": str,
    f"{SERVERS}.{{additional_scopes_key,preferred_username_claims.*}}": parse_filled,
    f"{SERVERS}.scope_aliases.*{{,.alias,.scope}}": parse_filled,
    f"{SERVERS}.{{verify_aud,require_exp}}": values.switch,
    "management.oauth_{enabled,disable_basic_auth}": values.switch,
    "management.oauth_resource_servers.*.disabled": values.switch,
    "management.oauth_resource_servers.*.{id,label}": parse_filled,
    f"{CONSOLES}.oauth_{{client_id,scopes}}": parse_filled,
    f"{CONSOLES}.oauth_{{authorization,token}}_endpoint_params.*": parse_filled,
    f"{CONSOLES}.oauth_client_secret": values.password,
    f"{CONSOLES}.oauth_{{provider,metadata}}_url": parse_trusted_url,
}


def translate(conf: Conf) -> Values:
    """The first resource server is the one of the keys without a name, which flags override."""
    sections = {conf.get(f"{ROOT}.resource_server_id", ""): ROOT}
    for name, section in conf.groups(f"{ROOT}.resource_servers").items():
        sections[conf.get(f"{section}.id", name)] = section
    servers = tuple(_server(conf, audience, section) for audience, section in sections.items())
    if not conf.get("management.oauth_enabled"):
        return {"resource_servers": servers}
    servers = tuple(replace(each, console=_console(conf, each.audience)) for each in servers)
    if not (any(each.console for each in servers) or "oauth2_client_id" in conf.given):
        raise conf.refusal("management.oauth_enabled", "needs management.oauth_client_id")
    hides_form = conf.get("management.oauth_disable_basic_auth", True)
    return {"resource_servers": servers, "hides_password_form": hides_form}


def _server(conf: Conf, audience: str, section: str) -> ResourceServer:
    """What a named server does not set, it takes from the keys without a name."""

    def value(name: str, default: Any = None) -> Any:
        return conf.get(f"{section}.{name}", conf.get(f"{ROOT}.{name}", default))

    def listed(name: str) -> str:
        return f"{section if conf.under(f'{section}.{name}') else ROOT}.{name}"

    claims = conf.each(listed("preferred_username_claims"))
    return ResourceServer(
        audience,
        _provider(conf, f"{section}.oauth_provider_id", f"{ROOT}.default_oauth_provider"),
        value("scope_prefix"),
        tuple(value("additional_scopes_key", "").split()),
        _aliases(conf, listed("scope_aliases")),
        tuple(claims[name] for name in sorted(claims, key=lambda name: (len(name), name))),
        verifies_audience=value("verify_aud", True),
        requires_expiry=value("require_exp", False),
    )


def _aliases(conf: Conf, prefix: str) -> dict[str, str]:
    """PREFIX.N.alias and PREFIX.N.scope are for an alias that cannot be part of a key."""
    aliases = conf.each(prefix)
    for pair in conf.groups(prefix).values():
        if len(keys := conf.under(pair)) != 2:
            raise conf.refusal(keys[0], f"needs both {pair}.alias and {pair}.scope")
        aliases[conf.get(f"{pair}.alias")] = conf.get(f"{pair}.scope")
    return aliases


def _provider(conf: Conf, *naming_keys: str) -> ProviderOptions:
    section = ROOT
    if key := next((each for each in naming_keys if each in conf.values), None):
        if (named := conf.groups(f"{ROOT}.oauth_providers").get(conf.get(key))) is None:
            raise conf.refusal(key, f"names none of {ROOT}.oauth_providers")
        section = named
    issuer = conf.get(f"{section}.issuer", "")
    path = conf.get(f"{section}.discovery_endpoint_path", "").lstrip("/")
    query = urlencode(conf.each(f"{section}.discovery_endpoint_params"))
    discovery_url = f"{issuer.rstrip('/')}/{path or DISCOVERY_PATH}?{query}".removesuffix("?")
    paths = map(conf.path, conf.under(f"{section}.signing_keys"))
    return ProviderOptions(
        issuer,
        conf.get(f"{section}.jwks_uri", conf.get(f"{section}.jwks_url", "")),
        tuple(zip(conf.each(f"{section}.signing_keys"), filter(None, paths), strict=True)),
        conf.get(f"{section}.default_key", ""),
        tuple(conf.each(f"{section}.algorithms").values()),
        discovery_url if issuer and (path or query) else "",
        tuple((name, url) for name in ENDPOINTS if (url := conf.get(f"{section}.{name}"))),
        client_tls(conf, f"{section}.https"),
    )


def _console(conf: Conf, audience: str) -> ConsoleClient | None:
    named = conf.groups("management.oauth_resource_servers").items()
    own = [section for name, section in named if conf.get(f"{section}.id", name) == audience]
    section = own[0] if own else "management"

    def value(name: str, default: str = "") -> Any:
        return conf.get(f"{section}.oauth_{name}", conf.get(f"management.oauth_{name}", default))

    def parameters(endpoint: str) -> Pairs:
        shared, its = (f"{at}.oauth_{endpoint}_endpoint_params" for at in ("management", section))
        return tuple((conf.each(shared) | conf.each(its)).items())

    if conf.get(f"{section}.disabled") or not value("client_id"):
        return None
    provider = value("provider_url")
    return ConsoleClient(
        value("client_id"),
        value("client_secret"),
        value("scopes", ConsoleClient.scopes),
        conf.get(f"{section}.label", ""),
        value("metadata_url") or (provider and f"{provider.rstrip('/')}/{DISCOVERY_PATH}"),
        parameters("authorization"),
        parameters("token"),
    )
