"""Turns RabbitMQ's configuration into settings. No key is dropped without a word."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from broker.model.errors import FatalError
from broker.model.product import DEFAULT_DATA_DIR
from broker.node.rabbitmq import (
    contents,
    files,
    formation,
    ldap,
    limits,
    listeners,
    logins,
    logs,
    mqtt,
    oauth2,
    plugins,
    protocols,
    site,
    stomp,
    syntax,
    tls,
    variables,
)
from broker.node.rabbitmq.conf import Conf, Values, match, spellings
from broker.node.rabbitmq.unobeyed import VERDICTS
from broker.node.settings import OPTIONS

# Each has a table of KEYS, and `translate`. Where two give the same setting, the later one wins.
AREAS = (
    tls,
    listeners,
    protocols,
    mqtt,
    stomp,
    site,
    contents,
    limits,
    logs,
    logins,
    oauth2,
    ldap,
    formation,
)
PARSERS = {
    spelling: parse
    for area in AREAS
    for patterns, parse in area.KEYS.items()
    for spelling in spellings(patterns)
}
UNOBEYED = {
    spelling: verdict for patterns, verdict in VERDICTS.items() for spelling in spellings(patterns)
}
_QUOTING = "as in RabbitMQ, only single quotes enclose a value or protect a #"
_SECRET_KEY = re.compile("pass|secret|token|auth_http.*_path")


def read(config: Path, environment: Mapping[str, str], given: Mapping[str, Any]) -> Values:
    """`given` holds the settings that will override the result. Raises FatalError."""
    try:
        return _read(config, variables.with_env_file(config, environment), given)
    except OSError as error:  # Even asking whether a file exists needs a right.
        raise FatalError(f"cannot read {error.filename}: {error.strerror}") from error


def _read(config: Path, environment: Mapping[str, str], given: Mapping[str, Any]) -> Values:
    lines = syntax.read_lines(files.conf_files(config, environment), environment)
    lines |= {line.key: line for line in variables.overriding_lines(config, environment)}
    conf = Conf(lines, environment, given)
    for line in lines.values():
        _take(conf, line)
    found: Values = {}
    for area in AREAS:
        more = area.translate(conf)
        found |= more | {"listen_on": found.get("listen_on", {}) | more.get("listen_on", {})}
    _follow_plugins(conf, plugins.listed_plugins(config, environment), found)
    for flag in variables.ignored_erlang_flags(environment):
        conf.remark(flag, "ignored, since it is read only from rabbitmq.conf")
    _note_rabbitmqs_data(conf)
    return found | {"remarks": tuple(conf.remarks)}


def _take(conf: Conf, line: syntax.Line) -> None:
    """Parse the line's value if an area reads its key, or else carry out the key's verdict."""
    key = line.key
    if parse := next((PARSERS[each] for each in PARSERS if match(each, key) is not None), None):
        try:
            conf.values[key] = parse(line.value)
        except ValueError as error:
            shown = "" if _SECRET_KEY.search(key) else f" {line.value!r:.80}"
            hint = f"; {_QUOTING}" if line.is_doubtful else ""
            raise line.error(f"{key}{shown} is not valid: {error}{hint}") from error
        if line.is_doubtful:
            conf.remark(key, _QUOTING)
        return
    verdict = next((UNOBEYED[each] for each in UNOBEYED if match(each, key) is not None), None)
    if verdict is None:
        raise line.error(f"{key!r:.80} is no key of rabbitmq.conf{_advice(key)}")
    if line.value.lower() in verdict.harmless:
        return
    if verdict.outcome == "stop":
        raise line.error(f"{key} {verdict.reason}; remove the line to start without it")
    conf.remark(key, verdict.reason, verdict.outcome)


def _advice(key: str) -> str:
    if key.replace("-", "_") in OPTIONS:
        return "; it is a setting of Leveret's TOML file, whose name must not end in .conf"
    close = difflib.get_close_matches(key.lower()[:200], [*PARSERS, *UNOBEYED], n=1)
    return f"; did you mean {re.sub(r'[*]+', 'NAME', close[0])}?" if close else ""


def _follow_plugins(conf: Conf, listed: list[str] | None, found: Values) -> None:
    if listed is None:
        return
    if "rabbitmq_trust_store" in listed:  # It makes RabbitMQ ask each TLS client for a certificate.
        raise FatalError(
            "enabled_plugins lists rabbitmq_trust_store, but Leveret trusts clients only by their "
            "CA; use ssl_options.verify instead, and remove the plugin"
        )
    for name in listed:
        if name not in plugins.BUILT_IN:
            conf.remark(name, "Leveret lacks these enabled plugins")
    enabled = plugins.with_dependencies(listed)
    if plugins.PROMETHEUS in enabled:
        found.setdefault("prometheus_port", listeners.SERVERS["prometheus"]["tcp"][1])
    if plugins.EVENT_EXCHANGE in enabled:
        found["open_events"] = True
    found["protocols"] = tuple(each for name, each in plugins.PROTOCOLS.items() if name in enabled)
    for name, ports in plugins.PORTS_OF.items():
        if name not in enabled and name not in plugins.PROTOCOLS:
            found |= dict.fromkeys(ports, 0)
            conf.remark(name, "the ports of plugins that are not enabled stay closed", "info")


def _note_rabbitmqs_data(conf: Conf) -> None:
    volume = conf.given.get("data_dir", DEFAULT_DATA_DIR).parent
    found = volume if volume.name == "mnesia" and any(volume.glob("*@*")) else volume / "mnesia"
    if found.exists():
        event = "RabbitMQ's own files are left untouched, and their messages are not read"
        conf.remark(str(found), event)
