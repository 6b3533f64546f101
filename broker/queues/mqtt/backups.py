"""Backs up and restores the MQTT store of each vhost."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from broker.auth.rights import ResourceKind
from broker.catalog.mqtt_routes import MQTT_STORE, MqttStoreRecord
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.backups import BeginRestore, Piece, Progress, QueuedRun, State
from broker.formats.mqtt import Publication, decode_properties
from broker.formats.mqtt_mapping import MAX_EXPIRY_MS
from broker.model.errors import InvalidRequestError, MalformedDataError, UnavailableError
from broker.model.restore_mark import RestoreMark
from broker.pacing import paced
from broker.queues.backups import Part, unpack
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.capture import COPIES_PER_ITEM, STATE_NAME, MqttCapture
from broker.queues.mqtt.checkout import MAX_IN_FLIGHT, MAX_PACKET_ID
from broker.queues.mqtt.copies import QOS_MASK
from broker.queues.mqtt.directory import MqttDirectory
from broker.queues.mqtt.handle import SIZE_WEIGHT, MqttStoreHandle
from broker.queues.mqtt.machine import MqttMachine
from broker.queues.mqtt.restoring import copies_in
from broker.routing.mqtt_filters import filter_fault, topic_fault
from raft.replica import Replica

_SavedState = op.SavedRetained | op.SavedSession | op.SavedQueue | op.SavedEnd


class MqttBackups:
    """The `BackupKind` of MQTT stores. A store goes by the name of its exchange."""

    name = MQTT_STORE
    resource: ResourceKind = "exchange"

    def __init__(self, catalog: CatalogView, stores: MqttDirectory) -> None:
        self._catalog, self._stores = catalog, stores

    def records(self) -> Iterable[QueueRecord]:
        return [_as_queue(each.record) for each in self._catalog.now.mqtt_stores.values()]

    def find(self, vhost: str, name: str) -> QueueRecord | None:
        routes = self._catalog.now.vhost(vhost).mqtt
        return _as_queue(routes.record) if routes and routes.record.exchange == name else None

    def capture(self, replica: Replica) -> MqttCapture:
        assert isinstance(replica.machine, MqttMachine)
        return MqttCapture(replica.machine.state, replica.log)

    async def open(self, vhost: str, name: str, creates: bool) -> "MqttRestore":
        if routes := self._catalog.now.vhost(vhost).mqtt:
            return MqttRestore(self._stores.open(routes.record))
        return MqttRestore(await self._stores.declare(vhost) if creates else None)


def _as_queue(store: MqttStoreRecord) -> QueueRecord:
    return replace(store.as_queue(), name=store.exchange)


class MqttRestore:
    """Checks the parts of a backup, and sends them to a store. A trial may have no store yet."""

    def __init__(self, store: MqttStoreHandle | None) -> None:
        self._store = store

    async def begin(self, request: BeginRestore) -> Progress:
        if self._store is None:
            return Progress(0)
        begin = op.BeginRestore(request.source, request.may_merge, request.is_trial)
        return Progress(self._accepted(await self._store.call(begin)).position)

    async def load(self, source: int, position: int, parts: Sequence[Part]) -> None:
        if (store := self._store) is None:
            raise InvalidRequestError("the restore of this vhost's MQTT store has not begun")
        checked = [_checked(part) async for part in paced(parts)]
        if self._accepted(await store.call(op.CheckRestore(source))).position < position:
            raise InvalidRequestError(f"{store} lacks the parts that come before these")
        results: list[Any] = []
        for number, (part, size_bytes) in enumerate(checked, position):
            restore = op.Restore(RestoreMark(source, number), part)
            store.submit(restore, results.append, SIZE_WEIGHT * size_bytes)
        restored = self._accepted(await store.call(op.CheckRestore(source)))
        for result in results:
            self._accepted(result)
        if restored.position < position + len(parts):
            raise UnavailableError(f"{store} did not take all parts")
        await store.wait_until_routed(restored.routes_version)

    def _accepted(self, result: Any) -> Any:
        if isinstance(result, op.Refused):
            raise InvalidRequestError(f"cannot restore {self._store}: {result.reason}")
        return result


def _checked(part: Part) -> tuple[op.SavedPart, int]:
    """Decode a part, and return it with its size. Raises MalformedDataError."""
    saved: op.SavedPart
    match part:
        case QueuedRun(first, count, due_ms=expires_ms), Piece() as piece if first >= piece.first:
            whole, start = unpack(piece.content, Publication), first - piece.first
            publication = whole.with_payloads(whole.payloads[start : start + count])
            decode_properties(publication.properties)
            saved = op.SavedMessages(first, publication, expires_ms)
            is_valid = 0 < count == len(publication.payloads) <= COPIES_PER_ITEM
            is_valid = is_valid and not topic_fault(publication.topic)
            size_bytes = publication.size_bytes
        case State(name, data), None if name == STATE_NAME:
            saved = unpack(data, _SavedState)  # type: ignore[arg-type]
            is_valid, size_bytes = _is_valid(saved), len(data)
        case _:
            is_valid = False
    if not is_valid:
        raise MalformedDataError("a part of the backup of an MQTT store is not valid")
    return saved, size_bytes


def _is_valid(saved: op.SavedPart) -> bool:
    copies = copies_in(saved)
    if len(copies) > COPIES_PER_ITEM or any(copy & QOS_MASK > 2 for copy in copies):
        return False
    if isinstance(saved, op.SavedRetained):
        return not any(map(topic_fault, saved.copies))
    return not isinstance(saved, op.SavedSession) or (
        (saved.expiry_ms is None or 0 < saved.expiry_ms <= MAX_EXPIRY_MS)
        and not any(map(filter_fault, saved.subscriptions))
        and all(0 <= each.qos <= 2 for each in saved.subscriptions.values())
        and len(saved.in_flight) <= MAX_IN_FLIGHT
        and all(0 < packet_id <= MAX_PACKET_ID for packet_id in saved.in_flight)
    )
