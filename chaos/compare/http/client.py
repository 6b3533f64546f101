"""Requests as templates, and the client that fills them in and sends them."""

import json
import time
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

import requests

from chaos.client import GUEST
from chaos.clusters.base import wait_for
from chaos.compare.cases import Answer, Target
from chaos.compare.http.aspects import SETTINGS, body_aspects, head_aspects

PREFIX = "compare"  # Of every vhost, user and parameter that the requests make.
PASSWORD = "secret"
TIMEOUT_S = 30
SETTLE_S = 1.5  # For the figures that RabbitMQ collects just after those that are waited for.


class Request(NamedTuple):
    """A request in which words in capitals, such as V for the vhost, stand for names."""

    line: str  # The method, and the path below /api/.
    body: Any = None  # Bytes are sent as they are, and anything else as JSON.
    note: str = ""  # What is odd about it.
    user: str = ""  # Who sends it, if not guest.
    headers: Mapping[str, str | None] = {}
    compared: Collection[str] = SETTINGS
    is_shared: bool = False  # It lists the whole broker, where others may have left things.

    @property
    def kind(self) -> str:
        return ", ".join(filter(None, [self.line, self.note, self.user and f"as {self.user}"]))


Story = list[Request]


@cache
def _session(target: Target) -> requests.Session:
    session = requests.Session()
    session.trust_env = False
    return session


@cache
def _node_name(target: Target) -> str:
    return str(Client(target, {}).read("overview")["node"])


class Client:
    """Sends requests to one broker, with one set of names."""

    def __init__(self, target: Target, names: Mapping[str, str]) -> None:
        self.names = dict(names)
        self._target = target

    def ask(self, request: Request) -> Answer:
        response = self.send(request)
        aspects = dict(head_aspects(response))
        if response.content and aspects["content type"] == "application/json":
            body = _own(response.json()) if request.is_shared and response.ok else response.json()
            aspects |= body_aspects(response.status_code, body, request.compared)
        sent = response.request
        return Answer(request.kind, f"{sent.method} {sent.path_url} {sent.body or ''!s}", aspects)

    def read(self, path: str) -> Any:
        return self.send(Request(f"GET {path}")).json()

    def wait_for_figures(self, expected: Mapping[str, Mapping[str, object]]) -> None:
        """Wait until each path shows those values, if it is a list then in one of its rows.

        RabbitMQ collects each kind of figure at its own interval, and has none before that.
        """

        def shows(path: str) -> bool:
            rows = found if isinstance(found := self.read(path), list) else [found]
            return any(row.items() >= expected[path].items() for row in rows)

        wait_for(lambda: all(map(shows, expected)), "the API's figures to catch up", 60)
        time.sleep(SETTLE_S)

    def send(self, request: Request) -> requests.Response:
        method, _, location = request.line.partition(" ")
        path, mark, query = location.partition("?")
        path = "/".join(map(self._filled_segment, path.split("/")))
        body = request.body
        if not isinstance(body, bytes | None):
            body = json.dumps(self._filled(body)).encode()
        prepared = requests.Request(
            method,
            self._target.http_url,
            data=body,
            auth=(f"{PREFIX}-{request.user}", PASSWORD) if request.user else GUEST,
        ).prepare()
        prepared.url = f"{self._target.http_url}/api/{path}{mark}{query}"
        for name, value in {"content-type": "application/json", **request.headers}.items():
            prepared.headers.pop(name, None)
            if value is not None:
                prepared.headers[name] = value
        return _session(self._target).send(prepared, timeout=TIMEOUT_S, allow_redirects=False)

    def _filled_segment(self, segment: str) -> str:
        if segment == "NODE":
            return quote(_node_name(self._target), safe="")
        return quote(self.names[segment], safe="") if segment in self.names else segment

    def _filled(self, value: Any) -> Any:
        match value:
            case "NODE":
                return _node_name(self._target)
            case str():
                return self.names.get(value, value)
            case list():
                return [*map(self._filled, value)]
            case dict():
                return {key: self._filled(each) for key, each in value.items()}
        return value


def _own(body: Any) -> Any:
    """Drop from a list, or from the lists of an export, what these requests did not make."""
    if isinstance(body, dict):
        return {key: _own(value) for key, value in body.items()}
    if isinstance(body, list):
        return [item for item in body if PREFIX in json.dumps(item)]
    return body
