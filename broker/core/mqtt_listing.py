"""Lists a vhost's MQTT sessions and retained messages for operators, and deletes sessions."""

from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

import trio
from msgspec import Struct

from broker.catalog.mqtt_routes import MqttStoreRecord
from broker.model.errors import UnavailableError
from broker.pacing import pace
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.copies import FLAG_BITS, QOS_MASK
from broker.queues.mqtt.directory import MqttDirectory
from broker.queues.mqtt.machine import MqttMachine
from broker.queues.mqtt.state import MqttSessionState
from cluster.interface import Peers, Procedure, RaftGroups

TIMEOUT_S = 5
ROWS_PER_PAGE = 500  # A session counts once more for each of its subscriptions.

Row = dict[str, Any]
Subject = Literal["sessions", "retained"]


class _PageRequest(Struct, array_like=True):
    """Asks a store's leader for the rows after the first `skip`."""

    group: int
    subject: Subject
    skip: int


# The outer list is empty if the worker does not lead the store.
PAGE = Procedure("mqtt-page", _PageRequest, list[list[Row]])


class MqttListing:
    """Asks a store's leader for its contents page by page, and answers for the stores led here."""

    def __init__(self, peers: Peers, groups: RaftGroups, stores: MqttDirectory) -> None:
        self._peers, self._groups, self._stores = peers, groups, stores
        peers.serve(PAGE, self._page)

    async def pages(self, store: MqttStoreRecord, subject: Subject) -> AsyncIterator[list[Row]]:
        """A row may be missed or repeated if others come or go meanwhile."""
        skip = 0
        while rows := await self._ask(store, _PageRequest(store.group, subject, skip)):
            skip += len(rows)
            yield rows

    async def delete_session(self, store: MqttStoreRecord, client_id: str) -> bool:
        """Returns whether it existed."""
        return await self._stores.open(store).call(op.DeleteSession(client_id)) is None

    async def _ask(self, store: MqttStoreRecord, request: _PageRequest) -> list[Row]:
        if leader := self._groups.leading_worker(store.group):
            with trio.move_on_after(TIMEOUT_S), suppress(ConnectionError):
                if answers := await self._peers.call(leader, PAGE, request):
                    return answers[0]
        raise UnavailableError(f"{store} has no leader that can read it now")

    async def _page(self, request: _PageRequest) -> list[list[Row]]:
        await pace()
        replica, skip = self._groups.local_replicas.get(request.group), request.skip
        if not (replica and replica.is_established and isinstance(replica.machine, MqttMachine)):
            return []
        machine = replica.machine
        if request.subject == "retained":
            topics = machine.retained.topics[skip : skip + ROWS_PER_PAGE]
            return [[_retained_row(machine, topic) for topic in topics]]
        rows, room = [], ROWS_PER_PAGE
        for session in islice(machine.state.sessions.values(), skip, None):
            rows.append(_session_row(session))
            if (room := room - 1 - len(session.subscriptions)) <= 0:
                break
        return [rows]


def _session_row(session: MqttSessionState) -> Row:
    return {
        "client_id": session.client_id,
        "connected": session.connection is not None,
        "expiry_interval_s": session.expiry_ms and session.expiry_ms // 1000,
        "expires_at": session.ends_ms,
        "subscriptions": {name: each.qos for name, each in session.subscriptions.items()},
        "messages": len(session.queue) + len(session.in_flight),
    }


def _retained_row(machine: MqttMachine, topic: str) -> Row:
    copy = machine.state.retained[topic]
    return {
        "topic": topic,
        "qos": copy & QOS_MASK,
        "size_bytes": machine.messages.size_of(copy),
        "expires_at": machine.state.expires_ms.get(copy >> FLAG_BITS),
    }
