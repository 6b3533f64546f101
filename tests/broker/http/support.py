"""Calls the API of simulated nodes, as an HTTP server would."""

import json
from base64 import b64encode
from typing import NamedTuple
from urllib.parse import urlencode

from broker.http.calls import Route
from chaos.sim.cluster import LOGIN

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def reason(self):
        """The one that names the cause."""
        return self.json.get("detail") or self.json["reason"]


class Api:
    def __init__(self, node):
        self._app = node.process.http_app
        self.routes = [Route(*route) for route in node.parts.api_routes]

    async def __call__(
        self,
        method,
        path,
        body=None,
        *,
        auth=LOGIN,
        headers=None,
        client="10.0.1.1",
        port=15672,
        receive=None,
        on_piece=None,
        **query,
    ):
        """`receive` replaces the body. `on_piece` is awaited with each piece of the answer."""
        sent = {"host": "localhost:15672", **(headers or {})}
        if auth:
            sent["authorization"] = "Basic " + b64encode(":".join(auth).encode()).decode()
        scope = {
            "type": "http",
            "method": method,
            "raw_path": (path if path.startswith("/") else f"/api/{path}").encode(),
            "query_string": urlencode(query, doseq=True).encode(),
            "headers": [(name.encode(), value.encode()) for name, value in sent.items()],
            "client": (client, 40000),
            "server": ("127.0.0.1", port),
        }
        data = (
            body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        )
        events = []

        async def receive_body():
            return {"type": "http.request", "body": data}

        async def send(event):
            events.append(event)
            if on_piece and "body" in event:
                await on_piece(event["body"])

        await self._app(scope, receive or receive_body, send)
        content = b"".join(event["body"] for event in events[1:])
        return Answer(events[0]["status"], content, dict(events[0]["headers"]))

    async def ok(self, method, path, body=None, **options):
        """The JSON, if any, of an answer that must be a success."""
        answer = await self(method, path, body, **options)
        assert answer.status < 300, answer
        return answer.json if answer.body else None

    async def get(self, path, **options):
        return await self.ok("GET", path, **options)

    async def add_user(self, name, tags, vhost="%2F", **rights):
        await self.ok("PUT", f"users/{name}", {"password": "secret", "tags": tags})
        await self.ok("PUT", f"permissions/{vhost}/{name}", EVERYTHING | rights)
        return name, "secret"

    async def set_policy(self, name, pattern, definition, **more):
        body = {"pattern": pattern, "definition": definition, **more}
        await self.ok("PUT", f"policies/%2F/{name}", body)


def definitions(numbers, queue_type="classic"):
    """For each number a queue, an exchange, a binding, a user with permissions, and a vhost."""
    root, arguments = {"vhost": "/"}, {"x-queue-type": queue_type}
    ends = {"source": "amq.direct", "destination_type": "queue"}
    return {
        "users": [{"name": f"u{n}", "password": "secret"} for n in numbers],
        "vhosts": [{"name": f"v{n}"} for n in numbers],
        "permissions": [{"user": f"u{n}", **root, **EVERYTHING} for n in numbers],
        "exchanges": [{"name": f"x{n}", **root} for n in numbers],
        "queues": [{"name": f"q{n}", "arguments": arguments, **root} for n in numbers],
        "bindings": [{"destination": f"q{n}", **ends, **root} for n in numbers],
    }


async def start(cluster, count=1, **settings):
    """The API of each node of a new cluster."""
    return [Api(node) for node in await cluster.start(count, **settings)]
