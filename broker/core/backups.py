"""The steps of a backup and of a restore, for any kind of queue, under the caller's rights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from broker.catalog.records import QueueRecord, not_found
from broker.catalog.view import CatalogView
from broker.core import captures
from broker.core.captures import OpenCapture, UseCapture
from broker.core.flow_control import WAITING_FOR_CONFIRMS
from broker.core.publisher import ROOM_TIMEOUT_S
from broker.core.session import Session
from broker.formats.backups import (
    BeginRestore,
    Captured,
    CaptureRequest,
    Item,
    Load,
    Piece,
    Progress,
    Subject,
)
from broker.model.errors import (
    InvalidRequestError,
    MalformedDataError,
    NotSupportedError,
    QueueUnavailableError,
    UnavailableError,
)
from broker.queues.backups import RESTORE_VERSION, BackupKind, RestoreTarget
from cluster.interface import Peers, Procedure, RaftGroups

CALL_TIMEOUT_S = 30

In = TypeVar("In")
Out = TypeVar("Out")


class BackupService:
    """Checks a caller's rights, and passes its steps to a group's captures or to its log."""

    def __init__(
        self,
        kinds: Mapping[str, BackupKind],
        catalog: CatalogView,
        groups: RaftGroups,
        peers: Peers,
    ) -> None:
        self.kinds, self._catalog, self._groups, self._peers = kinds, catalog, groups, peers

    def _kind_of(self, subject: Subject) -> BackupKind:
        if subject.kind not in self.kinds:
            raise NotSupportedError(f"this release has nothing of the kind '{subject.kind}'")
        return self.kinds[subject.kind]

    # Backing up

    async def capture(self, session: Session, subject: Subject) -> Captured:
        record = await self._find_for_reading(session, subject)
        leader, request = (
            self._groups.leading_worker(record.group),
            OpenCapture(subject.kind, record.group),
        )
        if leader and (answers := await self._ask(leader, captures.OPEN, request)):
            return answers[0]
        outage = self._groups.outage(record.group, record)
        raise UnavailableError(outage or f"{record} has no leader that can capture it")

    async def list_items(self, session: Session, request: CaptureRequest) -> list[Item]:
        return await self._use(session, request, captures.LIST)

    async def read(self, session: Session, request: CaptureRequest) -> list[Piece]:
        return await self._use(session, request, captures.READ)

    async def release(self, session: Session, request: CaptureRequest) -> None:
        record = await self._find_for_reading(session, request.subject)
        use = UseCapture(record.group, request.id.number, self._peers.name)
        await self._ask(request.id.worker, captures.RELEASE, use)

    async def _use(
        self, session: Session, request: CaptureRequest, procedure: Procedure[UseCapture, list[Out]]
    ) -> Out:
        record = await self._find_for_reading(session, request.subject)
        use = UseCapture(record.group, request.id.number, self._peers.name, request.runs)
        if answers := await self._ask(request.id.worker, procedure, use):
            return answers[0]
        raise UnavailableError(f"the capture of {record} on '{request.id.worker}' has ended")

    async def _ask(self, worker: str, procedure: Procedure[In, Out], request: In) -> Out | None:
        with suppress(ConnectionError), trio.move_on_after(CALL_TIMEOUT_S):
            return await self._peers.call(worker, procedure, request)
        return None

    async def _find_for_reading(self, session: Session, subject: Subject) -> QueueRecord:
        kind = self._kind_of(subject)
        await session.access.check("read", kind.resource, subject.name)
        if not self._catalog.is_current:  # The name might still map to a deleted queue.
            await self._catalog.require_current()
        if record := kind.find(session.vhost, subject.name):
            return record
        raise not_found(kind.resource, subject.name, session.vhost)

    # Restoring

    async def begin_restore(self, session: Session, request: BeginRestore) -> Progress:
        """A trial changes nothing, and accepts a queue that has yet to be declared."""
        subject, vhost = request.subject, session.vhost
        if target := await self._open(session, subject, creates=not request.is_trial):
            with _as_worth_repeating():
                return await target.begin(request)
        resource, found = self._kind_of(subject).resource, self._catalog.now.vhost(vhost)
        if subject.name in (found.queues if resource == "queue" else found.exchanges):
            raise InvalidRequestError(
                f"{resource} '{subject.name}' in vhost '{vhost}' exists, but is exclusive or of a "
                f"type that cannot hold what was saved ({subject.kind})"
            )
        if not request.is_trial:
            raise not_found(resource, subject.name, vhost)
        return Progress(0)

    async def load(self, session: Session, load: Load) -> None:
        subject, pieces, window = load.subject, load.pieces, session.window
        if (target := await self._open(session, subject, creates=False)) is None:
            raise not_found(self._kind_of(subject).resource, subject.name, session.vhost)
        if any(number is not None and number >= len(pieces) for _, number in load.parts):
            raise MalformedDataError("a part names a piece that the request lacks")
        parts = [(item, None if number is None else pieces[number]) for item, number in load.parts]
        size_bytes = sum(len(piece.content) for piece in pieces)
        with trio.move_on_after(ROOM_TIMEOUT_S) as waiting:
            await window.wait_for_room(size_bytes)
        if window.alarm or waiting.cancelled_caught:
            raise UnavailableError(
                f"publishers are blocked: {window.alarm or WAITING_FOR_CONFIRMS}"
            )
        window.charge(size_bytes, size_bytes)
        try:
            with _as_worth_repeating():
                await target.load(load.source, load.position, parts)
        finally:
            window.release(size_bytes, size_bytes)

    async def _open(
        self, session: Session, subject: Subject, creates: bool
    ) -> RestoreTarget | None:
        kind = self._kind_of(subject)
        await session.access.check("configure", kind.resource, subject.name)
        await session.access.check("write", kind.resource, subject.name)
        if not self._catalog.is_current:
            await self._catalog.require_current()
        if self._groups.machine_version < RESTORE_VERSION:
            raise NotSupportedError(
                "messages can be loaded only once the upgrade of every node is finalized"
            )
        return await kind.open(session.vhost, subject.name, creates)


@contextmanager
def _as_worth_repeating() -> Iterator[None]:
    """HTTP calls an unavailable queue missing, as RabbitMQ does. A restore must tell them apart."""
    try:
        yield
    except QueueUnavailableError as error:
        raise UnavailableError(error.detail) from None
