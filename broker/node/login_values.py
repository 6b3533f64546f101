"""Reads the values of the settings about logins. ValueError says what was expected."""

import re
from urllib.parse import urlsplit

from broker.auth.addresses import is_trusted_url, is_web_url
from broker.auth.options import ALGORITHMS, BACKENDS, LdapAddress, Pairs
from broker.node.setting_values import one_of, parse_filled, parse_host, parse_text

LDAP_PORTS = {"ldap": 389, "ldaps": 636}


def parse_trimmed(value: object) -> str:
    return parse_filled(value).strip()


def parse_list(value: object) -> tuple[str, ...]:
    """From "a,b", or in TOML also from a list."""
    entries = value if isinstance(value, list) else parse_text(value).split(",")
    if not (found := tuple(filter(None, (parse_text(each).strip() for each in entries)))):
        raise ValueError("it must not be empty")
    return found


def parse_backends(value: object) -> tuple[str, ...]:
    return tuple(map(one_of(BACKENDS), parse_list(value)))


def parse_chain(value: object) -> tuple[str, ...]:
    steps = [each.split("+") for each in parse_list(value)]
    if any(len(step) > 2 for step in steps):
        raise ValueError("an entry names one backend, or two as in ldap+internal")
    return tuple("+".join(map(one_of(BACKENDS), step)) for step in steps)


def parse_algorithm(value: object) -> str:
    for algorithm in ALGORITHMS:
        if algorithm.lower() == parse_text(value).strip().lower():
            return algorithm
    raise ValueError(f"expected one of {', '.join(ALGORITHMS)}")


def parse_algorithms(value: object) -> tuple[str, ...]:
    return tuple(map(parse_algorithm, parse_list(value)))


def parse_aliases(value: object) -> Pairs:
    """From "ALIAS=SCOPE SCOPE,...", or in TOML also from a table of texts or of lists."""
    if isinstance(value, dict):
        lists = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
        return tuple((key, " ".join(map(parse_filled, each))) for key, each in lists.items())
    entries = [each.partition("=") for each in parse_list(value)]
    if not all(alias.strip() and scopes.strip() for alias, _, scopes in entries):
        raise ValueError("expected ALIAS=SCOPE SCOPE..., with commas between the aliases")
    return tuple((alias.strip(), scopes.strip()) for alias, _, scopes in entries)


def parse_web_url(value: object) -> str:
    if not is_web_url(url := parse_text(value).strip()):
        raise ValueError("expected a URL such as https://auth.example/user")
    return url


def parse_trusted_url(value: object) -> str:
    if not is_trusted_url(url := parse_text(value).strip()):
        raise ValueError("expected an https URL; http is allowed only for this machine")
    return url


def parse_ldap_servers(value: object) -> tuple[LdapAddress, ...]:
    servers = []
    for url in parse_list(value):
        parts = urlsplit(url)
        is_bare = not (parts.path.strip("/") or parts.query or parts.username)
        if parts.scheme not in LDAP_PORTS or not parts.hostname or not is_bare:
            raise ValueError("expected ldaps://HOST[:PORT] or ldap://HOST[:PORT]")
        port = parts.port or LDAP_PORTS[parts.scheme]
        servers.append(LdapAddress(parse_host(parts.hostname), port, parts.scheme == "ldaps"))
    return tuple(servers)


def parse_ldap_attribute(value: object) -> str:
    if not re.fullmatch(
        r"[A-Za-z][A-Za-z0-9;-]*|[0-9]+(\.[0-9]+)+", name := parse_text(value).strip()
    ):
        raise ValueError("expected the name of an attribute, such as uid")
    return name


def parse_user_template(value: object) -> str:
    from broker.auth.ldap.templates import USER_VARIABLES, checked_template

    if "${" not in (template := checked_template(parse_trimmed(value), USER_VARIABLES)):
        raise ValueError("it must contain ${username}; in a shell, put it in single quotes")
    return template


def parse_ldap_query(value: object) -> str:
    from broker.auth.ldap.queries import parse_query

    parse_query(text := parse_filled(value))
    return text


def parse_ldap_tag_queries(value: object) -> str:
    from broker.auth.ldap.queries import parse_tag_queries

    parse_tag_queries(text := parse_filled(value))
    return text
