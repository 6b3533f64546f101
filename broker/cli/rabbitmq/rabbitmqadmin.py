"""`rabbitmqadmin`: its forms, with its own options, variables, configuration file and tables."""

import configparser
import json
import os
import tomllib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from broker.cli.api import DEFAULT_URL, Json, ManagementClient
from broker.cli.ctl import ADVICE_FOR_MISSING_VERBS, admin
from broker.cli.ctl.admin.forms import gather
from broker.cli.ctl.verbs import VerbGroup
from broker.cli.output import Output, padded
from broker.cli.remote import SECONDS, CommandContext, shared_option
from broker.model.errors import FatalError
from broker.model.product import RABBITMQ_VERSION
from broker.textfiles import printable, read_text

FORMATS = ("table", "tsv", "csv", "long", "kvp", "bash", "raw_json", "pretty_json")
DEFAULT_CONFIG, DEFAULT_SECTION = "~/.rabbitmqadmin.conf", "default"
HTTP_PORT, HTTPS_PORT = 15672, 15671

# The name of each setting here, by its variable after RABBITMQADMIN_.
_VARIABLES = {
    "TARGET_HOST": "hostname",
    "TARGET_PORT": "http_port",
    "TARGET_VHOST": "vhost",
    "BASE_URI": "base_uri",
    "API_PATH_PREFIX": "path_prefix",
    "USERNAME": "login",
    "PASSWORD": "login_password",
    "USE_TLS": "tls",
    "QUIET_MODE": "quiet",
    "NON_INTERACTIVE_MODE": "non_interactive",
    "CONFIG_FILE_PATH": "config",
    "NODE_ALIAS": "section",
}
# The same, by its key in the configuration file of either version.
_KEYS = {key: key for key in ("hostname", "vhost", "base_uri", "path_prefix", "tls", "scheme")} | {
    "port": "http_port",
    "username": "login",
    "password": "login_password",
    "virtual_host": "vhost",
    "declare_vhost": "declare_vhost",
    "ssl": "tls",
    "ssl_ca_cert_file": "cacert",
    "ca_certificate_bundle_path": "cacert",
    "format": "formatter",
}
_SWITCHES = ("tls", "quiet", "non_interactive")


def admin_options(hidden: bool = False) -> list[click.Parameter]:
    option = partial(shared_option, hidden=hidden)
    return [
        option("-H", "--host", "--hostname", "hostname", metavar="HOST"),
        option("-P", "--port", "http_port", metavar="PORT"),
        option("-U", "--base-uri", "--url", "base_uri", metavar="URL", help="Instead of those."),
        option("--path-prefix", metavar="PATH"),
        option("-s", "--ssl", "--use-tls", "tls", is_flag=True),
        option("--ssl-ca-cert-file", "--tls-ca-cert-file", "cacert", metavar="FILE"),
        option("-u", "--username", "login", metavar="USER"),
        option("-p", "--password", "login_password", metavar="PASSWORD"),
        option("-V", "--vhost", metavar="VHOST"),
        option("-c", "--config", metavar="FILE", help=f"Default: {DEFAULT_CONFIG}."),
        option("-N", "--node", "section", metavar="SECTION", help="The part of that file to use."),
        option("-t", "--timeout", "--request-timeout", type=SECONDS, metavar="SECONDS"),
        option("-f", "--format", "formatter", type=click.Choice(FORMATS)),
        option("-S", "--sort", metavar="COLUMN"),
        option("-R", "--sort-reverse", is_flag=True),
        option("-q", "--quiet", is_flag=True, help="Print only results."),
        option("--non-interactive", is_flag=True, help="Tables with tabs, and without headers."),
        shared_option("-d", "--depth", hidden=True),
        shared_option("--table-style", hidden=True),
    ]


class AdminOutput(Output):
    """Prints tables in the formats of rabbitmqadmin 1."""

    def __init__(self, formatter: str, is_quiet: bool, has_headers: bool) -> None:
        super().__init__(formatter, is_quiet, has_headers)
        self.is_json = formatter.endswith("json")

    def json(self, value: object) -> None:
        if self._formatter == "raw_json":
            click.echo(json.dumps(value, separators=(",", ":")))
        else:
            super().json(value)

    def table(self, rows: Sequence[Json], columns: Sequence[str]) -> None:
        if not self.is_json:
            rows = [
                {column: _as_in_version_1(row.get(column)) for column in columns} for row in rows
            ]
        if not rows and not self.is_json:
            self.done("No items")
        elif self._formatter == "bash":
            self.line(" ".join(row["name"] for row in rows if "name" in row))
        elif self._formatter == "long":
            for row in rows:
                self.record({column: row.get(column) for column in columns})
                self.line()
        else:
            super().table(rows, columns)

    def _lines(self, rows: list[list[str]], are_numbers: list[bool]) -> Iterator[str]:
        if self._formatter == "kvp":
            names, *values = rows
            return (" ".join(map('{}="{}"'.format, names, row)) for row in values)
        if self._formatter == "table":
            return _boxed(rows)
        return map((": " if self._formatter == "long" else "\t").join, rows)

    def record(self, fields: Json) -> None:
        if self._formatter in ("table", "kvp"):
            self.table([fields], list(fields))
        else:
            super().record(fields)


def _as_in_version_1(value: object) -> object:
    """Scripts compare with its `True`, and split its lists at spaces."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    if isinstance(value, dict):
        return json.dumps(value)
    return str(value) if isinstance(value, bool) else value


def _boxed(rows: list[list[str]]) -> Iterator[str]:
    header, *body = padded(rows, [False] * len(rows[0]))
    rule = f"+-{'-+-'.join('-' * len(cell) for cell in header)}-+"
    header_line, *lines = (f"| {' | '.join(row)} |" for row in (header, *body))
    return iter([rule, header_line, rule, *lines, rule])


class AdminContext(CommandContext):
    """Takes each setting from its option, or else its variable, or else the configuration file."""

    options = staticmethod(admin_options)
    _output_type = AdminOutput

    def __init__(self, given: dict[str, Any]) -> None:
        variables = {name: os.environ.get(f"RABBITMQADMIN_{v}") for v, name in _VARIABLES.items()}
        given = {name: value for name, value in variables.items() if value} | given
        given = _configured(given.get("config"), given.get("section")) | given
        for name in _SWITCHES:
            if str(given.get(name)).lower() != "true":
                given.pop(name, None)
        formatter = given.setdefault("formatter", "tsv" if "non_interactive" in given else "table")
        if formatter == "tsv" and given.keys() & {"quiet", "non_interactive"}:
            given["no_table_headers"] = True
        super().__init__(given)
        self.vhost = given.get("vhost") or given.get("declare_vhost", "/")

    def _client(self, given: dict[str, Any]) -> ManagementClient:
        login = {"LEVERET_USER": "login", "LEVERET_PASSWORD": "login_password"}
        environment = os.environ | {
            key: given[name] for key, name in login.items() if name in given
        }
        if "login" in given:
            environment.pop("LEVERET_TOKEN", None)  # It would win over the user that was named.
        return ManagementClient(_url(given), environment, given.get("cacert"), self.timeout_s)


def _url(given: dict[str, Any]) -> str:
    is_secure = "tls" in given or given.get("scheme") == "https"
    if "base_uri" in given:
        url: str = given["base_uri"]
        url = url.replace("http://", "https://", 1) if is_secure else url
    elif is_secure or given.keys() & {"hostname", "http_port"}:
        host = given.get("hostname", "localhost").strip("[]")
        port = given.get("http_port", HTTPS_PORT if is_secure else HTTP_PORT)
        url = f"{'https' if is_secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    else:
        url = os.environ.get("LEVERET_URL") or DEFAULT_URL
    return f"{url.rstrip('/')}/{given.get('path_prefix', '').strip('/')}"


def _configured(file: str | None, section: str | None) -> dict[str, str]:
    """Read one section. Version 2's TOML has the shape of version 1's INI, with quoted text."""
    path = Path(os.path.expanduser(file or DEFAULT_CONFIG))
    if not (file or section or os.path.exists(path)):
        return {}
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string("\n".join(map(str.strip, read_text(path).split("\n"))))
    except configparser.Error as error:  # Its message would quote the line, perhaps a password.
        raise FatalError(f"{path} should hold sections of `key = value`, each key once") from error
    if not parser.has_section(name := section or DEFAULT_SECTION):
        if file or section:
            raise FatalError(f"{path} has no section [{name}]; -N picks another")
        return {}
    if unknown := [key for key in parser[name] if key not in _KEYS]:
        click.echo(printable(f"{path}: without effect here: {', '.join(unknown)}"), err=True)
    return {_KEYS[key]: _unquoted(path, key, v) for key, v in parser[name].items() if key in _KEYS}


def _unquoted(path: Path, key: str, value: str) -> str:
    if not value.startswith(("'", '"')):
        return value if key == "password" else value.partition(" #")[0].strip()
    try:
        return str(tomllib.loads(f"v = {value}")["v"])
    except tomllib.TOMLDecodeError:
        raise FatalError(f"{path}: the quotes around {key} are not closed") from None


@click.group(
    cls=VerbGroup,
    sections=[gather(admin.FORMS)],
    advice=ADVICE_FOR_MISSING_VERBS,
    params=admin_options(),
    context_settings={"obj": AdminContext},
)
@click.version_option(RABBITMQ_VERSION, message="rabbitmqadmin %(version)s")
def rabbitmqadmin() -> None:
    """Declare, list, publish and get over HTTP, as rabbitmqadmin 1 and 2 do."""
