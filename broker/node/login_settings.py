"""The settings of the login backends. `Settings` inherits them."""

from pathlib import Path
from typing import Annotated

import msgspec

from broker.auth.options import (
    INTERNAL,
    CacheOptions,
    HttpOptions,
    LdapAddress,
    LdapOptions,
    Pairs,
    ProviderOptions,
    ResourceServer,
)
from broker.node.login_values import (
    parse_algorithms,
    parse_aliases,
    parse_backends,
    parse_chain,
    parse_ldap_attribute,
    parse_ldap_query,
    parse_ldap_servers,
    parse_ldap_tag_queries,
    parse_list,
    parse_trimmed,
    parse_trusted_url,
    parse_user_template,
    parse_web_url,
)
from broker.node.setting_values import (
    Option,
    one_of,
    parse_filled,
    parse_path,
    parse_seconds,
    parse_switch,
    parse_text,
)

Text = str | None
Names = tuple[str, ...] | None


class LoginSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the settings about logins. Those that are not None override the last three fields."""

    auth_backends: Annotated[
        tuple[str, ...],
        Option(parse_chain, "NAME,...", "Who checks logins: internal, oauth2, ldap or http."),
    ] = (INTERNAL,)
    api_auth_backends: Annotated[
        Names, Option(parse_chain, "NAME,...", "The same for the HTTP API, if it differs.")
    ] = None
    api_tokens_only: Annotated[
        bool, Option(parse_switch, "", "Refuse Basic authentication on the HTTP API.")
    ] = False
    auth_timeout_s: Annotated[
        float | None, Option(parse_seconds, "SECONDS", "For a backend's server. Default: 5.")
    ] = None
    auth_cache: Annotated[
        tuple[str, ...], Option(parse_backends, "NAME,...", "Cache the answers of these backends.")
    ] = ()
    auth_cache_ttl_s: Annotated[
        float, Option(parse_seconds, "SECONDS", "How long a cached answer holds.")
    ] = CacheOptions().ttl_s
    auth_cache_refusals: Annotated[bool, Option(parse_switch, "", "Cache refusals too.")] = False

    oauth2_audience: Annotated[
        Text, Option(parse_trimmed, "NAME", "What a token's aud claim must include.")
    ] = None
    oauth2_issuer: Annotated[
        Text, Option(parse_trusted_url, "URL", "The identity provider, found by discovery.")
    ] = None
    oauth2_jwks_url: Annotated[
        Text, Option(parse_trusted_url, "URL", "Its key set, in place of discovery.")
    ] = None
    oauth2_signing_keys: Annotated[
        Path | None, Option(parse_path, "PATH", "A key, or a directory of keys named by their ids.")
    ] = None
    oauth2_ca: Annotated[
        Path | None, Option(parse_path, "FILE", "The provider's CA. Default: the system's.")
    ] = None
    oauth2_algorithms: Annotated[
        Names, Option(parse_algorithms, "NAME,...", "Accept only these, such as RS256.")
    ] = None
    oauth2_verify_issuer: Annotated[
        bool | None, Option(parse_switch, "", "A token's iss claim must be that issuer.")
    ] = None
    oauth2_require_expiry: Annotated[
        bool | None, Option(parse_switch, "", "Refuse a token that never expires.")
    ] = None
    oauth2_scope_prefix: Annotated[
        Text, Option(parse_text, "TEXT", "Of our scopes. Default: the audience and a dot.")
    ] = None
    oauth2_scope_claims: Annotated[
        Names, Option(parse_list, "CLAIM,...", "Further claims that hold scopes.")
    ] = None
    oauth2_scope_aliases: Annotated[
        Pairs | None,
        Option(parse_aliases, "ALIAS=SCOPES,...", "The scopes that a role stands for."),
    ] = None
    oauth2_user_claims: Annotated[
        Names, Option(parse_list, "CLAIM,...", "Which claims name the user, before sub.")
    ] = None
    oauth2_client_id: Annotated[
        Text,
        Option(parse_trimmed, "ID", "Let the console sign in at the provider, as this client."),
    ] = None
    oauth2_client_secret: Annotated[
        Text, Option(parse_filled, "SECRET", "That client's secret, if it has one.", secret=True)
    ] = None
    oauth2_client_scopes: Annotated[
        Text, Option(parse_trimmed, "TEXT", "The scopes that it asks for, with spaces between.")
    ] = None

    ldap_servers: Annotated[
        tuple[LdapAddress, ...] | None,
        Option(parse_ldap_servers, "URL,...", "As ldaps://HOST or ldap://HOST, tried in turn."),
    ] = None
    ldap_starttls: Annotated[
        bool | None, Option(parse_switch, "", "Require StartTLS on ldap:// servers.")
    ] = None
    ldap_ca: Annotated[
        Path | None, Option(parse_path, "FILE", "Their CA. Default: the system's.")
    ] = None
    ldap_user_dn: Annotated[
        Text, Option(parse_user_template, "TEMPLATE", "A user's DN, with ${username} in it.")
    ] = None
    ldap_lookup_base: Annotated[
        Text, Option(parse_trimmed, "DN", "Instead, search for users below this entry.")
    ] = None
    ldap_lookup_attribute: Annotated[
        Text, Option(parse_ldap_attribute, "NAME", "The attribute with a user's name, such as uid.")
    ] = None
    ldap_bind_dn: Annotated[
        Text, Option(parse_trimmed, "DN", "The account that searches. Default: each user's own.")
    ] = None
    ldap_bind_password: Annotated[
        Text, Option(parse_filled, "PASSWORD", "That account's password.", secret=True)
    ] = None
    ldap_group_base: Annotated[
        Text, Option(parse_trimmed, "DN", "Where nested groups are. Default: the lookup base.")
    ] = None
    ldap_vhost_query: Annotated[
        Text, Option(parse_ldap_query, "QUERY", "Who may open a vhost. Default: all.")
    ] = None
    ldap_resource_query: Annotated[
        Text, Option(parse_ldap_query, "QUERY", "Who may use a queue or exchange. Default: all.")
    ] = None
    ldap_topic_query: Annotated[
        Text, Option(parse_ldap_query, "QUERY", "Who may use a routing key. Default: all.")
    ] = None
    ldap_tag_queries: Annotated[
        Text, Option(parse_ldap_tag_queries, "QUERIES", "Who has which tag. Default: nobody.")
    ] = None

    auth_http_user_url: Annotated[
        Text, Option(parse_web_url, "URL", "Where the HTTP backend checks a login.")
    ] = None
    auth_http_vhost_url: Annotated[
        Text, Option(parse_web_url, "URL", "Where it is asked about a vhost.")
    ] = None
    auth_http_resource_url: Annotated[
        Text, Option(parse_web_url, "URL", "Where it is asked about a queue or an exchange.")
    ] = None
    auth_http_topic_url: Annotated[
        Text, Option(parse_web_url, "URL", "Where it is asked about a routing key.")
    ] = None
    auth_http_method: Annotated[
        Text, Option(one_of(("post", "get")), "post|get", "How it is asked. Default: post.")
    ] = None
    auth_http_ca: Annotated[
        Path | None, Option(parse_path, "FILE", "Its CA. Default: the system's.")
    ] = None

    # These have no flag. They come from RabbitMQ's configuration, which can say more.
    hides_password_form: bool = False  # In the console, if it can sign in at a provider.
    resource_servers: tuple[ResourceServer, ...] = (ResourceServer("", ProviderOptions()),)
    ldap_options: LdapOptions = LdapOptions(())
    auth_http_options: HttpOptions = HttpOptions({})
