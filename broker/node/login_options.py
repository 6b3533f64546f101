"""Turns the settings about logins into the backends' options, and checks them as a whole."""

from dataclasses import replace
from typing import Any, TypeVar

from broker.auth.options import (
    DEFAULT_TIMEOUT_S,
    HTTP_BACKEND,
    LDAP,
    OAUTH2,
    CacheOptions,
    ChainStep,
    ConsoleClient,
    HttpOptions,
    LdapAccount,
    LdapOptions,
    LoginOptions,
    ResourceServer,
)
from broker.model.errors import FatalError
from broker.node.login_settings import LoginSettings
from broker.node.rabbitmq.files import files_at
from broker.node.settings import OPTIONS, flag_of

PREFIXES = {OAUTH2: "oauth2_", LDAP: "ldap_", HTTP_BACKEND: "auth_http_"}
HTTP_REQUESTS = "user", "vhost", "resource", "topic"

T = TypeVar("T")


def login_options(settings: LoginSettings) -> LoginOptions:
    """Raises FatalError."""
    first, *others = settings.resource_servers
    servers = _resource_server(first, settings), *others
    options = LoginOptions(
        _chain(settings.auth_backends),
        _chain(settings.api_auth_backends or settings.auth_backends),
        settings.auth_timeout_s or DEFAULT_TIMEOUT_S,
        tuple(_with_token_checks(each, settings) for each in servers if each.audience),
        _ldap(settings),
        _http(settings),
        CacheOptions(settings.auth_cache, settings.auth_cache_ttl_s, settings.auth_cache_refusals),
    )
    checks = {OAUTH2: _check_oauth2, LDAP: _check_ldap, HTTP_BACKEND: _check_http}
    for backend, prefix in PREFIXES.items():
        given = [k for k in OPTIONS if k.startswith(prefix) and getattr(settings, k) is not None]
        if backend in options.backends:
            checks[backend](options)
        elif given:
            raise FatalError(
                f"{flag_of(given[0])} has no effect, as --auth-backends lacks {backend}"
            )
    _check_ldap_settings_apply(settings, options.ldap)
    if settings.api_tokens_only and OAUTH2 not in [step.login for step in options.api_chain]:
        raise FatalError(
            "--api-tokens-only (management.disable_basic_auth) would let nobody use the HTTP API, "
            "as oauth2 is none of its backends"
        )
    return options


def _chain(entries: tuple[str, ...]) -> tuple[ChainStep, ...]:
    steps = (entry.split("+") for entry in entries)
    return tuple(dict.fromkeys(ChainStep(names[0], names[-1]) for names in steps))


def _with(options: T, **values: Any) -> T:
    """Replace the fields for which a setting was given."""
    given = {name: value for name, value in values.items() if value is not None}
    return replace(options, **given)  # type: ignore[type-var]


def _resource_server(server: ResourceServer, settings: LoginSettings) -> ResourceServer:
    keys, console = settings.oauth2_signing_keys, server.console
    if console or settings.oauth2_client_id:
        console = _with(
            console or ConsoleClient(""),
            client_id=settings.oauth2_client_id,
            secret=settings.oauth2_client_secret,
            scopes=settings.oauth2_client_scopes,
        )
    provider = _with(
        server.provider,
        issuer=settings.oauth2_issuer,
        jwks_url=settings.oauth2_jwks_url,
        signing_keys=keys and tuple((path.stem, path) for path in files_at(keys)),
        tls=_with(server.provider.tls, ca=settings.oauth2_ca),
    )
    return _with(
        server,
        audience=settings.oauth2_audience,
        provider=provider,
        scope_prefix=settings.oauth2_scope_prefix,
        scope_claims=settings.oauth2_scope_claims,
        scope_aliases=settings.oauth2_scope_aliases and dict(settings.oauth2_scope_aliases),
        user_claims=settings.oauth2_user_claims,
        console=console,
    )


def _with_token_checks(server: ResourceServer, settings: LoginSettings) -> ResourceServer:
    """These settings refuse tokens, so they hold for every audience of a rabbitmq.conf."""
    return _with(
        server,
        provider=_with(server.provider, algorithms=settings.oauth2_algorithms),
        verifies_issuer=settings.oauth2_verify_issuer,
        requires_expiry=settings.oauth2_require_expiry,
    )


def _ldap(settings: LoginSettings) -> LdapOptions:
    name, password = settings.ldap_bind_dn, settings.ldap_bind_password
    if bool(name) != bool(password):
        raise FatalError("--ldap-bind-dn and LEVERET_LDAP_BIND_PASSWORD need each other")
    account = LdapAccount(name, password.encode()) if name and password else None
    return _with(
        settings.ldap_options,
        servers=settings.ldap_servers,
        uses_starttls=settings.ldap_starttls,
        tls=_with(settings.ldap_options.tls, ca=settings.ldap_ca),
        timeout_s=settings.auth_timeout_s,
        user_dn=settings.ldap_user_dn,
        lookup_base=settings.ldap_lookup_base,
        lookup_attribute=settings.ldap_lookup_attribute,
        group_base=settings.ldap_group_base,
        lookup_account=account,
        query_account=account,
        vhost_query=settings.ldap_vhost_query,
        resource_query=settings.ldap_resource_query,
        topic_query=settings.ldap_topic_query,
        tag_queries=settings.ldap_tag_queries,
    )


def _http(settings: LoginSettings) -> HttpOptions:
    options = settings.auth_http_options
    urls = {kind: getattr(settings, f"auth_http_{kind}_url") for kind in HTTP_REQUESTS}
    return _with(
        options,
        urls={**options.urls, **{kind: url for kind, url in urls.items() if url}},
        method=settings.auth_http_method,
        tls=_with(options.tls, ca=settings.auth_http_ca),
        timeout_s=settings.auth_timeout_s,
    )


def _needs(who: str, what: str, keys: str) -> FatalError:
    return FatalError(f"{who} needs {what} (in a rabbitmq.conf, {keys})")


def _check_oauth2(options: LoginOptions) -> None:
    if not options.resource_servers:
        raise _needs("the backend oauth2", "--oauth2-audience", "auth_oauth2.resource_server_id")
    for server in options.resource_servers:
        provider, who = server.provider, f"the audience {server.audience}"
        if not (provider.issuer or provider.jwks_url or provider.signing_keys):
            what = "--oauth2-issuer, --oauth2-jwks-url or --oauth2-signing-keys"
            raise _needs(who, what, "auth_oauth2.issuer, jwks_uri or signing_keys.ID")
        has_endpoints = {"authorization_endpoint", "token_endpoint"} <= dict(
            provider.endpoints
        ).keys()
        if server.console and not (
            provider.issuer or server.console.discovery_url or has_endpoints
        ):
            raise _needs("the console's login", "--oauth2-issuer", "auth_oauth2.issuer")
        if server.verifies_issuer and not provider.issuer:
            raise _needs("--oauth2-verify-issuer", "--oauth2-issuer", "auth_oauth2.issuer")


def _check_ldap(options: LoginOptions) -> None:
    ldap = options.ldap
    if not ldap.servers:
        raise _needs("the backend ldap", "--ldap-servers", "auth_ldap.servers.1")
    if ldap.lookup_attribute and not ldap.lookup_base:
        raise _needs("a search for users", "--ldap-lookup-base", "auth_ldap.dn_lookup_base")
    if _has_nested_groups(ldap) and not (ldap.group_base or ldap.lookup_base):
        raise _needs(
            "the query in_group_nested", "--ldap-group-base", "auth_ldap.group_lookup_base"
        )


def _has_nested_groups(ldap: LdapOptions) -> bool:
    queries = ldap.vhost_query + ldap.resource_query + ldap.topic_query + ldap.tag_queries
    return "in_group_nested" in queries


def _check_ldap_settings_apply(settings: LoginSettings, ldap: LdapOptions) -> None:
    """Their operator would believe that passwords are encrypted, or logins restricted."""
    uses_tls = ldap.uses_starttls or any(server.uses_tls for server in ldap.servers)
    if settings.ldap_ca and not uses_tls:
        raise FatalError("--ldap-ca has no effect without ldaps:// servers or --ldap-starttls")
    if settings.ldap_lookup_base and not (ldap.lookup_attribute or _has_nested_groups(ldap)):
        raise FatalError("--ldap-lookup-base has no effect without --ldap-lookup-attribute")


def _check_http(options: LoginOptions) -> None:
    """Many services have no URL for topics, as RabbitMQ added that request later."""
    gives_rights = HTTP_BACKEND in [step.rights for step in options.chain + options.api_chain]
    for kind in HTTP_REQUESTS[: 3 if gives_rights else 1]:
        if kind not in options.http.urls:
            raise _needs("the backend http", f"--auth-http-{kind}-url", f"auth_http.{kind}_path")
