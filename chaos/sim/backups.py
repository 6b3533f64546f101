"""Runs the code of `leveret backup` and `leveret restore` against a simulated cluster."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlencode

import trio
from starlette.types import Message

from broker.cli.api import ManagementClient, UnreachableError
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.restoring import Restore, RestoreResult
from broker.cli.backups.saving import BackupWriter, SaveResult
from broker.cli.output import Output
from chaos.sim.cluster import LOGIN, SimulatedCluster
from chaos.sim.node import SimulatedNode

ANSWER_TIMEOUT_S = 20


class SimulatedBackups:
    """Backs up and restores through a random node for each request, as a load balancer would."""

    def __init__(self, cluster: SimulatedCluster, directory: Path, patience_s: float = 600) -> None:
        self.directory, self.login = directory, LOGIN
        self.loss_chance = 0.0  # That the answer to a request is lost after it took effect.
        # Called with each request's route, before it is sent.
        self.on_request: Callable[[str], object] = lambda _: None
        self._cluster, self._out = cluster, Output("table", is_quiet=True, has_headers=False)
        api = ManagementClient("http://simulated", {}, None, None)
        self.client = ClusterClient(api, self._out.remark, patience_s, self._exchange)

    async def backup(self, skipped: Sequence[tuple[str, str]] = ()) -> list[SaveResult]:
        writer = BackupWriter(self.client, self.directory, self._out, self._cluster.random)
        return await writer.run(skipped)

    async def restore(self, queue: str = "", may_merge: bool = False) -> list[RestoreResult]:
        restore = Restore(self.client, self.directory, self._out, may_merge)
        return await restore.run(("/", queue) if queue else None)

    async def _exchange(
        self,
        method: str,
        route: str,
        content: bytes | None,
        query: Mapping[str, str],
        _headers: Mapping[str, str],
    ) -> tuple[int, bytes]:
        self.on_request(route)
        if ready := [node for node in self._cluster.nodes if node.is_ready and not node.is_paused]:
            request = {
                "type": "http",
                "method": method,
                "raw_path": f"/api/{route}".encode(),
                "query_string": urlencode(query).encode(),
                "headers": [
                    (b"authorization", b"Basic " + b64encode(":".join(self.login).encode()))
                ],
            }
            node = self._cluster.random.choice(ready)
            answer = await _ask(node, request, content or b"")
            if answer and self._cluster.random.random() >= self.loss_chance:
                return answer[0]["status"], b"".join(each["body"] for each in answer[1:])
        raise UnreachableError("no node answered")


async def _ask(node: SimulatedNode, request: Message, body: bytes) -> list[Message] | None:
    """The request runs in the node, so that it freezes and dies with it."""
    app, events, ended, connection = node.process.http_app, [], trio.Event(), trio.CancelScope()
    answer: list[Message] | None = None

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(event: Message) -> None:
        events.append(event)

    async def serve() -> None:
        nonlocal answer
        try:
            with connection:
                await app(request, receive, send)
                answer = events
        finally:
            ended.set()

    node.parts.nursery.start_soon(serve)
    try:
        with trio.move_on_after(ANSWER_TIMEOUT_S):
            await ended.wait()
    finally:
        connection.cancel()
    return answer
