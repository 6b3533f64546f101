"""RabbitMQ's RABBITMQ_* variables and its files of Erlang terms, as lines of a rabbitmq.conf."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from broker.auth.ldap.terms import Atom, Term, parse_term, write_term
from broker.model.errors import FatalError
from broker.node.rabbitmq import files
from broker.node.rabbitmq.ldap import QUERY_KEYS
from broker.node.rabbitmq.syntax import Line
from broker.textfiles import read_text

PREFIX = "RABBITMQ_"
KEY_OF = {
    "RABBITMQ_DIST_PORT": "distribution.listener.port_range.min",
    "RABBITMQ_PRODUCT_NAME": "product.name",
}
ERLANG_FLAGS = ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "RABBITMQ_SERVER_START_ARGS")
# Erlang's application and name for what a key sets, where the value is written in the same way.
KEY_OF_TERM = {
    "rabbit disk_free_limit": "disk_free_limit.absolute",
    "rabbit vm_memory_high_watermark": "vm_memory_high_watermark.relative",
    **{
        f"{application} {name}": prefix + name
        for application, prefix, names in (
            ("rabbit", "", "channel_max consumer_timeout frame_max heartbeat"),
            ("rabbit", "", "load_definitions max_message_size proxy_protocol"),
            ("rabbitmq_management", "management.", "load_definitions path_prefix"),
            ("rabbitmq_stream", "stream.", "advertised_host advertised_port frame_max heartbeat"),
            ("rabbitmq_stream", "stream.", "advertised_tls_host advertised_tls_port"),
        )
        for name in names.split()
    },
}
NO_TIMEOUT_MS = 10 * 365 * 86_400_000

_RETIRED = re.compile(
    r"RABBITMQ_(DEFAULT_(USER|PASS)_FILE|VM_MEMORY_HIGH_WATERMARK"
    r"|(MANAGEMENT_)?SSL_(CACERTFILE|CERTFILE|DEPTH|FAIL_IF_NO_PEER_CERT|KEYFILE|VERIFY))"
)
_RABBITMQ_FLAG = re.compile(r"(?:^|\s)-(rabbit\w*)\s+(.*?)(?=\s+[-+][a-zA-Z]|\s*\Z)", re.DOTALL)
_GUARDS_ACCESS = re.compile(r"ssl|auth|listener|tcp_config|loopback|default_(user|pass)")


def with_env_file(config: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables, over those that rabbitmq-env.conf assigns. It is read, and never run."""
    path = files.companion(config, "rabbitmq-env.conf", environment.get("RABBITMQ_CONF_ENV_FILE"))
    assigned = {}
    for number, text in enumerate(read_text(path).split("\n") if path and path.exists() else (), 1):
        try:
            words = [word for word in shlex.split(text, comments=True) if word != "export"]
        except ValueError:
            words = ["`"]
        for word in words:
            if not (found := re.fullmatch(r"(\w+)=([^$`]*)", word)):
                raise FatalError(f"{path}, line {number}: only NAME=value is read, without $ or `")
            assigned[PREFIX + found[1].removeprefix(PREFIX)] = found[2]
    merged = assigned | dict(environment)
    for flags in ERLANG_FLAGS:
        if found := re.search(r"-setcookie\s+(\S+)", merged.get(flags, "")):
            merged.setdefault("RABBITMQ_ERLANG_COOKIE", found[1].strip("\"'"))
    return merged


def overriding_lines(config: Path, environment: Mapping[str, str]) -> Iterator[Line]:
    """What overrides the .conf files. Raises FatalError for what must not be ignored."""
    yield from _from_erlang_files(config, environment)
    for name, value in environment.items():
        if value and _RETIRED.fullmatch(name):
            raise FatalError(f"{name} is not read, as in RabbitMQ 4; use a key of rabbitmq.conf")
        if value and name in KEY_OF:
            yield Line(KEY_OF[name], value, name)
    host, port = (environment.get(f"RABBITMQ_NODE_{part}") for part in ("IP_ADDRESS", "PORT"))
    if host or port:
        address = f"{host}:{port or 5672}" if host else str(port)
        yield Line(
            "listeners.tcp.default", address, f"RABBITMQ_NODE_{'PORT' if port else 'IP_ADDRESS'}"
        )
    if (logs := environment.get("RABBITMQ_LOGS")) and logs != "-":
        yield Line("log.file", logs, "RABBITMQ_LOGS")
    for origin, name, value in _erlang_flags(environment):
        if name in KEY_OF_TERM:
            yield Line(KEY_OF_TERM[name], value, origin)
        elif (name, value) == ("rabbit loopback_users", "[]"):
            yield Line("loopback_users", "none", origin)
        elif _GUARDS_ACCESS.search(name):
            raise FatalError(f"{origin} sets {name}, which is read only from rabbitmq.conf")


def ignored_erlang_flags(environment: Mapping[str, str]) -> Iterator[str]:
    for origin, name, _ in _erlang_flags(environment):
        if name not in (*KEY_OF_TERM, "rabbit loopback_users"):
            yield f"{name.split()[1]} ({origin})"


def _erlang_flags(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """One flag may set several things, as in `-rabbit heartbeat 30 channel_max 100`."""
    for origin in ERLANG_FLAGS:
        for application, text in _RABBITMQ_FLAG.findall(environment.get(origin, "")):
            terms = _terms(text)
            if len(terms) % 2 or not all(name.isidentifier() for name in terms[::2]):
                raise FatalError(f"{origin}: -{application} needs pairs of a name and a value")
            for name, value in zip(terms[::2], terms[1::2], strict=True):
                yield origin, f"{application} {name}", value.strip("\\\"'<>")


def _terms(text: str) -> list[str]:
    """Split at white space, except within brackets or double quotes."""
    terms: list[str] = []
    for word in text.split():
        last = terms[-1] if terms else ""
        if sum(map(last.count, "[{")) > sum(map(last.count, "]}")) or last.count('"') % 2:
            terms[-1] += f" {word}"
        else:
            terms.append(word)
    return terms


def _from_erlang_files(config: Path, environment: Mapping[str, str]) -> Iterator[Line]:
    """Such a file can set anything, so only its common uses are let through."""
    for path in (
        files.companion(config, "rabbitmq.config", None),
        files.companion(
            config, "advanced.config", environment.get(f"{PREFIX}ADVANCED_CONFIG_FILE")
        ),
    ):
        for application, name, value in _settings_in(path) if path and path.exists() else ():
            if (application, name, value) == ("rabbit", "consumer_timeout", "undefined"):
                yield Line("consumer_timeout", str(NO_TIMEOUT_MS), str(path))
            elif application == "rabbitmq_auth_backend_ldap" and name in QUERY_KEYS:
                yield Line(QUERY_KEYS[name], write_term(value), str(path))
            else:
                raise _unread(path, f"{application} sets {name}")


def _settings_in(path: Path) -> Iterator[tuple[str, str, Term]]:
    """From [{APPLICATION, [{NAME, VALUE}, ...]}, ...]."""
    text = read_text(path)
    try:
        applications = parse_term(text) if re.sub(r"%.*|\s", "", text) else []
        for application, settings in _pairs(applications):
            yield from ((application, name, value) for name, value in _pairs(settings))
    except ValueError as error:
        raise _unread(path, str(error)) from None


def _pairs(listed: Term) -> Iterator[tuple[str, Term]]:
    for each in listed if isinstance(listed, list) else [""]:
        match each:
            case tuple([Atom() as name, value]):
                yield name, value
            case _:
                raise ValueError("expected a list of {NAME, VALUE}")


def _unread(path: Path | None, what: str) -> FatalError:
    return FatalError(
        f"{path} holds Erlang terms, which Leveret does not read and which may restrict "
        f"access ({what}); move its settings to rabbitmq.conf, and remove it"
    )
