"""Fills ${variables} into names, DNs and patterns, such that a user's text stays text."""

import re
from collections.abc import Callable, Mapping

USER_VARIABLES = "username", "ad_domain", "ad_user"
QUERY_VARIABLES = (
    *USER_VARIABLES,
    *("user_dn", "vhost", "resource", "name", "permission", "routing_key", "client_id"),
    *(f"variable_map.{name}" for name in ("username", "vhost", "client_id")),
)

Variables = Mapping[str, str]

_VARIABLE = re.compile(r"\$\{([^{}]*)\}")
_SPECIAL_IN_DN = re.compile(r'[\\,+"<>;=#\x00]|^ | \Z')


def checked_template(template: str, known: tuple[str, ...]) -> str:
    """Raises ValueError."""
    for name in _VARIABLE.findall(template):
        if name not in known:
            raise ValueError(f"${{{name}}} is none of the variables {', '.join(known)}")
    return template


def user_variables(name: str) -> dict[str, str]:
    r"""An Active Directory name such as CORP\ann also gives its two parts."""
    parts = name.split("\\")
    is_down_level = len(parts) == 2 and all(parts)
    return {"username": name} | (
        {"ad_domain": parts[0], "ad_user": parts[1]} if is_down_level else {}
    )


def fill(template: str, variables: Variables, escape: Callable[[str], str] = str) -> str | None:
    """None if a variable has no value here."""
    try:
        return _VARIABLE.sub(lambda found: escape(variables[found[1]]), template)
    except KeyError:
        return None


def fill_dn(template: str, variables: Variables) -> str | None:
    """Escapes as RFC 4514 says. A template without = stands for a whole name, so it needs none."""
    if "=" not in template:
        return fill(template, variables)
    escaped = {name: _escape_in_dn(value) for name, value in variables.items() if name != "user_dn"}
    return fill(template, {**variables, **escaped})


def _escape_in_dn(value: str) -> str:
    return _SPECIAL_IN_DN.sub(lambda found: f"\\{ord(found[0]):02x}", value)
