"""Combines flags, variables and a file into a node's settings, and checks them as a whole."""

import difflib
import json
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from broker.model.errors import FatalError
from broker.model.product import DEFAULT_DATA_DIR
from broker.node.installation import read_toml
from broker.node.login_options import login_options
from broker.node.ports import PORTS
from broker.node.rabbitmq.files import files_at, is_rabbitmq_config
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
from cluster.identity import stored_name
from storage.disk import LocalDisk

RABBITMQ_VARIABLES = {
    "RABBITMQ_DEFAULT_USER": "default_user",
    "RABBITMQ_DEFAULT_PASS": "default_pass",
    "RABBITMQ_DEFAULT_VHOST": "default_vhost",
}
SECRET_FILES = {
    "cluster_secret": "secret_file",
    "secondary_cluster_secret": "secondary_secret_file",
}


def load(
    flags: Mapping[str, str], environment: Mapping[str, str], config: Path | None = None
) -> Settings:
    """Combine the sources: a flag beats a variable, which beats the file. Raises FatalError."""
    given = _combine(
        _from_rabbitmq_variables(environment), _from_variables(environment), _from_flags(flags)
    )
    if config and is_rabbitmq_config(config):
        from broker.node.rabbitmq import reader  # Other nodes need not hold its tables.

        values = _combine(reader.read(config, environment, given).items(), given.items())
    else:
        values = _combine(_from_file(config), given.items())
    settings = Settings(**values | _derived(values))
    _check_addresses(settings)
    _check_trust(settings)
    _check_tls(settings)
    login_options(settings)
    for path in settings.definition_files or ():
        _check_json(path)
    return settings


def _combine(*sources: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A later source overrides an earlier one."""
    values: dict[str, Any] = {}
    for source in map(dict, sources):
        for secret, file in SECRET_FILES.items():
            if secret in source and file in source:
                either, other = secret.replace("_", " "), file.replace("_", " ")
                raise FatalError(f"give either the {either} or a {other}, not both")
            if secret in source or file in source:
                values.pop(secret, None)
                values.pop(file, None)
        values |= source
    return values


def _derived(values: Mapping[str, Any]) -> dict[str, Any]:
    derived: dict[str, Any] = {}
    is_like_image = values.get("rabbitmq_image_defaults")
    if is_like_image and "loopback_users" not in values:
        derived["loopback_users"] = ()
    if "name" not in values:  # The host's name may have changed, as that of a container does.
        stored = stored_name(LocalDisk(), values.get("data_dir", DEFAULT_DATA_DIR))
        host = socket.gethostname()
        derived["name"] = stored or (f"rabbit@{host.partition('.')[0]}" if is_like_image else host)
    for secret, file in SECRET_FILES.items():
        if file in values:
            derived[secret] = _read_secret(values[file])
    if "load_definitions" in values:
        derived["definition_files"] = tuple(files_at(values["load_definitions"]))
    return derived


def _from_rabbitmq_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for variable, key in RABBITMQ_VARIABLES.items():
        if value := environment.get(variable):
            yield key, _parse(key, value, variable)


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
    is_table = isinstance(value, dict)  # A few settings take one, but it is more often a section.
    if close := difflib.get_close_matches(key.lower(), OPTIONS, 1, 0.8 if is_table else 0.6):
        return f"did you mean {close[0]}?"
    if is_table:
        return "settings go at the top of the file, outside any [section]"
    return "`leveret serve --help` lists them"


def _parse(key: str, value: object, origin: str) -> Any:
    option = OPTIONS[key]
    try:
        return option.parse(value)
    except ValueError as error:
        has_login = option.metavar.startswith("URL") and "@" in str(value)
        shown = "" if option.secret or has_login else f" {value!r}"
        raise FatalError(f"{origin}{shown} is not valid: {error}") from error


def _read_secret(path: Path) -> str:
    if not (secret := read_text(path).strip()):
        raise FatalError(f"the secret file {path} is empty")
    return secret


def _check_json(path: Path) -> None:
    """Before the node founds a cluster, which these definitions would leave without any user."""
    try:
        json.loads(read_text(path), object_hook=lambda _: None)  # It keeps nothing.
    except (ValueError, RecursionError) as error:
        raise FatalError(f"the definitions in {path} are not valid JSON: {error}") from error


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
    for key in PORTS:
        for _, port in settings.addresses(key):
            if (other := listeners.setdefault(port, key)) != key:
                raise FatalError(f"{flag_of(other)} and {flag_of(key)} are both {port}")
    bound, own = ip_address(settings.bind), ip_address(settings.address.host)
    if bound and own and bound.is_loopback and not own.is_loopback:
        raise FatalError(
            f"{'--advertise' if settings.advertise else '--peers'} puts this node at {own}, "
            f"but it listens only on {bound}; "
            "set --bind to an address that the others can reach, or to :: for all"
        )


def _check_tls(settings: Settings) -> None:
    missing = [flag_of(key) for key in ("tls_cert", "tls_key") if not getattr(settings, key)]
    shares_files = settings.prometheus_tls_port and "prometheus_tls_port" not in settings.http_tls
    wanted = settings.tls_cert, settings.tls_key, settings.tls_ca, shares_files
    if missing and any(wanted):
        raise FatalError(f"TLS for clients also needs {' and '.join(missing)}")
    if settings.tls_crl and not settings.tls_ca:
        raise FatalError("--tls-crl is for client certificates, so it needs --tls-ca")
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
    if settings.secondary_cluster_secret and not settings.cluster_secret:
        raise FatalError(
            "a secondary secret is accepted beside the cluster secret, so it needs "
            "LEVERET_CLUSTER_SECRET or --secret-file too"
        )
    has_peers = settings.join or settings.peers_hostname or [*settings.peers] != [settings.name]
    if has_peers and not has_certificates and not settings.cluster_secret:
        raise FatalError(
            "several nodes need a shared secret: set LEVERET_CLUSTER_SECRET or --secret-file "
            "to the same long random text on each"
        )
