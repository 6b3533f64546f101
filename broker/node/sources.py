"""Combines flags, variables and a file into a node's settings, and checks them as a whole."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from broker.model.errors import FatalError
from broker.node.installation import read_toml
from broker.node.setting_values import ip_address
from broker.node.settings import (
    OPTIONS,
    REQUIRED,
    VARIABLE_PREFIX,
    WILDCARDS,
    Settings,
    flag_of,
    variable_of,
)
from broker.textfiles import read_text


def load(
    flags: Mapping[str, str], environment: Mapping[str, str], config: Path | None = None
) -> Settings:
    """Combine the sources: a flag beats a variable, which beats the file. Raises FatalError."""
    values: dict[str, Any] = {}
    for source in (_from_file(config), _from_variables(environment), _from_flags(flags)):
        given = dict(source)
        if "cluster_secret" in given and "secret_file" in given:
            raise FatalError("give either the cluster secret or a secret file, not both")
        if "cluster_secret" in given:
            values.pop("secret_file", None)
        values |= given
    if "secret_file" in values:
        values["cluster_secret"] = _read_secret(values["secret_file"])
    settings = Settings(**values)
    _check_addresses(settings)
    _check_trust(settings)
    _check_tls(settings)
    return settings


def _from_flags(flags: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for key, value in flags.items():
        yield key, _parse(key, value, flag_of(key))


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for variable, value in environment.items():
        if not variable.startswith(VARIABLE_PREFIX) or not value:
            continue
        key = variable.removeprefix(VARIABLE_PREFIX).lower()
        if key in OPTIONS:
            yield key, _parse(key, value, variable)
        # Only near misses are errors: Kubernetes sets LEVERET_PORT and more for a Service.
        elif close := difflib.get_close_matches(key, OPTIONS, n=1, cutoff=0.85):
            raise FatalError(f"{variable} is no setting; did you mean {variable_of(close[0])}?")


def _from_file(path: Path | None) -> Iterator[tuple[str, Any]]:
    if path is None:
        return
    seen: set[str] = set()
    for written, value in read_toml(path).items():
        key = written.replace("-", "_")
        if key not in OPTIONS:
            raise FatalError(f"{path}: {written!r} is no setting; {_advice(key, value)}")
        if key in seen:
            raise FatalError(f"{path}: {key} is set twice")
        seen.add(key)
        parsed = _parse(key, value, f"{path}: {written}")
        yield key, path.parent / parsed if isinstance(parsed, Path) else parsed


def _advice(key: str, value: object) -> str:
    if close := difflib.get_close_matches(key.lower(), OPTIONS, n=1):
        return f"did you mean {close[0]}?"
    if isinstance(value, dict):
        return "settings go at the top of the file, outside any [section]"
    return "`leveret serve --help` lists them"


def _parse(key: str, value: object, origin: str) -> Any:
    option = OPTIONS[key]
    try:
        return option.parse(value)
    except ValueError as error:
        shown = "" if option.secret else f" {value!r}"
        raise FatalError(f"{origin}{shown} is not valid: {error}") from error


def _read_secret(path: Path) -> str:
    if not (secret := read_text(path).strip()):
        raise FatalError(f"the secret file {path} is empty")
    return secret


def _check_addresses(settings: Settings) -> None:
    has_own_address = settings.advertise and settings.address not in settings.peers.values()
    if settings.name not in settings.peers and not has_own_address:
        raise FatalError(
            f"this node's name, {settings.name}, is not in --peers "
            f"({', '.join(settings.peers)}); set --name to one of them, "
            "or give --advertise an address of its own to join them as a further node"
        )
    if settings.join and len(settings.peers) > 1:
        raise FatalError("--peers founds a cluster and --join enters one; give only one of them")
    if settings.advertise in WILDCARDS:
        raise FatalError(f"other nodes cannot dial {settings.advertise}; change --advertise")
    listeners: dict[int, str] = {}
    for key, (_, port) in settings.listeners.items():
        if (other := listeners.setdefault(port, key)) != key:
            raise FatalError(f"{flag_of(other)} and {flag_of(key)} are both {port}")
    bound, own = ip_address(settings.bind), ip_address(settings.address.host)
    if not (bound and own):
        return
    is_other_family = bound.version != own.version and settings.bind != "::"
    if is_other_family or (bound.is_loopback and not own.is_loopback):
        raise FatalError(
            f"{'--advertise' if settings.advertise else '--peers'} puts this node at {own}, "
            f"but it listens only on {bound}; "
            "set --bind to an address that the others can reach, or to :: for all"
        )


def _check_tls(settings: Settings) -> None:
    missing = [flag_of(key) for key in ("tls_cert", "tls_key") if not getattr(settings, key)]
    wanted = settings.tls_cert, settings.tls_key, settings.tls_ca, settings.prometheus_tls_port
    if missing and any(wanted):
        raise FatalError(f"TLS for clients also needs {' and '.join(missing)}")
    if settings.tls_client_certs == REQUIRED and not settings.tls_ca:
        raise FatalError("to require client certificates, name their CA with --tls-ca")


def _check_trust(settings: Settings) -> None:
    files = {key: getattr(settings, key) for key in ("cluster_ca", "cluster_cert", "cluster_key")}
    missing = [flag_of(key) for key, path in files.items() if path is None]
    has_certificates = len(missing) < len(files)
    if has_certificates and missing:
        raise FatalError(f"certificates for the cluster also need {' and '.join(missing)}")
    if has_certificates and settings.cluster_secret:
        raise FatalError("give either a cluster secret or --cluster-ca, not both")
    has_peers = settings.join or list(settings.peers) != [settings.name]
    if has_peers and not has_certificates and not settings.cluster_secret:
        raise FatalError(
            "several nodes need a shared secret: set LEVERET_CLUSTER_SECRET or --secret-file "
            "to the same long random text on each"
        )
