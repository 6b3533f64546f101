"""The routes behind `leveret backup`, `restore` and `migrate`. Their bodies are MessagePack."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import msgpack, to_builtins
from starlette.responses import Response

from broker.bridges.saved_positions import SavedPosition, change_to_restore, positions_to_save
from broker.catalog.audit_log import Event, Section
from broker.catalog.records import QueueRecord
from broker.core.backups import BackupService
from broker.formats.backups import (
    MEDIA_TYPE,
    TRANSFER_BYTES,
    BeginRestore,
    CaptureRequest,
    Load,
    Subject,
)
from broker.http.calls import MAX_BODY_BYTES, ApiRequest, Json, Routes, json_response, no_content
from broker.http.reading import receive_body
from broker.model.queue_options import Dialect
from broker.pacing import paced
from broker.queues.backups import RESTORE_VERSION, unpack
from broker.queues.fifo.precedence import rules_now

# Besides its largest message: the pieces before it, the rest of its piece, and the items.
SPARE_BYTES = 4 * TRANSFER_BYTES

T = TypeVar("T")


async def _body(call: ApiRequest, shape: type[T], max_bytes: int = MAX_BODY_BYTES) -> T:
    return unpack(await receive_body(call.request, call.memory, max_bytes), shape)


def _packed(answer: object) -> Response:
    return Response(msgpack.encode(answer), media_type=MEDIA_TYPE)


def _subject_json(call: ApiRequest, kind: str, record: QueueRecord) -> Json:
    row: Json = {"vhost": record.vhost, "kind": kind, "name": record.name}
    if kind == "queue":
        rules = rules_now(call.catalog, record)
        row["dead_letter_exchange"] = rules.dead_letter_exchange
        row["dead_letter_routing_key"] = rules.dead_letter_routing_key
    return row


class BackupRoutes:
    """Lists what holds messages, reads captures of it, and loads messages into it."""

    def __init__(
        self, service: BackupService, cluster_id: Callable[[], int], dialect: Dialect
    ) -> None:
        self._service, self._cluster_id, self._dialect = service, cluster_id, dialect

    def routes(self) -> Routes:
        return [
            ("GET", "backup", self.describe),
            ("POST", "backup", self.start),
            ("GET", "backup/shovels", self.list_positions),
            ("POST", "backup/{vhost}/capture", self.capture),
            ("POST", "backup/{vhost}/list", self.list_items),
            ("POST", "backup/{vhost}/read", self.read),
            ("POST", "backup/{vhost}/release", self.release),
            ("POST", "restore/{vhost}/begin", self.begin_restore),
            ("POST", "restore/{vhost}/load", self.load),
            ("POST", "restore/shovel", self.restore_position),
        ]

    async def describe(self, call: ApiRequest) -> Response:
        await call.catalog.require_current()
        return json_response(
            {
                "cluster_id": f"{self._cluster_id():016x}",
                "stream_dialect": self._dialect,
                "can_restore": call.catalog.machine_version >= RESTORE_VERSION,
            }
        )

    async def start(self, call: ApiRequest) -> Response:
        """List what there is to back up, as of a moment after the request arrived."""
        await call.catalog.require_current()
        await call.catalog.record_event(Event("backup.started", {}, Section.TOPOLOGY))
        kinds = self._service.kinds.values()
        found = [(kind.name, each) for kind in kinds async for each in paced(kind.records())]
        await call.writer.write_array(_subject_json(call, *each) for each in found)
        return call.writer.finish()

    async def list_positions(self, call: ApiRequest) -> Response:
        await call.catalog.require_current()
        await call.writer.write_array(map(to_builtins, positions_to_save(call.catalog.now.bridges)))
        return call.writer.finish()

    async def capture(self, call: ApiRequest) -> Response:
        return _packed(await self._service.capture(call.session, await _body(call, Subject)))

    async def list_items(self, call: ApiRequest) -> Response:
        request = await _body(call, CaptureRequest)
        await call.memory.reserve_messages(SPARE_BYTES)
        return self._kept(call, await self._service.list_items(call.session, request))

    async def read(self, call: ApiRequest) -> Response:
        request = await _body(call, CaptureRequest)
        await call.memory.reserve_messages(SPARE_BYTES + call.session.max_message_bytes)
        return self._kept(call, await self._service.read(call.session, request))

    def _kept(self, call: ApiRequest, answer: object) -> Response:
        response = _packed(answer)
        call.memory.keep_messages(len(response.body))
        return response

    async def release(self, call: ApiRequest) -> Response:
        await self._service.release(call.session, await _body(call, CaptureRequest))
        return no_content()

    async def begin_restore(self, call: ApiRequest) -> Response:
        request = await _body(call, BeginRestore)
        progress = await self._service.begin_restore(call.session, request)
        if not (request.is_trial or progress.position):
            subject = request.subject
            details = {"vhost": call.session.vhost, "name": subject.name, "kind": subject.kind}
            await call.catalog.record_event(Event("queue.restored", details, Section.TOPOLOGY))
        return _packed(progress)

    async def load(self, call: ApiRequest) -> Response:
        load = await _body(call, Load, SPARE_BYTES + call.session.max_message_bytes)
        await self._service.load(call.session, load)
        return no_content()

    async def restore_position(self, call: ApiRequest) -> Response:
        saved = await call.body(SavedPosition)
        await call.catalog.require_current()
        if change := change_to_restore(call.catalog.now.bridges, saved):
            await call.catalog.change(change)
        return no_content()
