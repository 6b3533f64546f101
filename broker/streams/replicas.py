"""This node's stream replicas, as readers here and on other nodes use them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.queues.base import Services
from broker.streams.machine import StreamMachine
from broker.streams.scan import Cursor, Page, read_page
from cluster.messenger import Procedure
from raft.group import Group
from storage.entry import Entry
from storage.errors import DamageError

RECHECK_S = 1.0  # A replica that is removed says nothing, so those who wait look again.
LONG_POLL_S = 3.0
LINK_BACKLOG_BYTES = 2 << 20  # Pages wait behind this much, so that Raft's messages need not.
LINK_BACKLOG_WAIT_S = 0.005


class Pull(Struct, array_like=True):
    group: int
    cursor: Cursor
    node: str


class Pulled(Struct, array_like=True):
    page: Page | None  # None if the node has no replica.
    index: int = 0


PULL = Procedure("stream-pull", Pull, Pulled)


class Replica(NamedTuple):
    group: Group
    machine: StreamMachine

    def has_from(self, offset: int) -> bool:
        return self.machine.state.index.next_offset > offset

    def entry(self, index: int) -> Entry:
        """Unlike `log.entry`, a replay does not push others' entries out of the cache."""
        return self.group.log.entries(index, 0)[0]


class Replicas:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._host = services.cluster.host
        self._waiting: dict[int, dict[Callable[[], None], None]] = {}
        services.cluster.messenger.serve(PULL, self._serve_pull)

    def find(self, group_id: int) -> Replica | None:
        """None if readers must use another node's. Not to be kept across an await."""
        group = self._host.groups.get(group_id)
        if group and isinstance(group.machine, StreamMachine) and not group.is_falling_behind:
            return Replica(group, group.machine)
        return None

    def read(self, replica: Replica, cursor: Cursor) -> Page:
        """A damaged replica is stopped, to be rebuilt, and gives an empty page."""
        try:
            return read_page(replica.machine.state, replica.entry, cursor)
        except DamageError as error:
            self._host.fail(replica.group, error)
            return Page([], cursor)

    # Waiting

    def call_on_change(self, group: int, callback: Callable[[], None]) -> None:
        """Call once, when the replica may have moved on, and at the latest after RECHECK_S."""
        if group not in self._waiting:
            self._waiting[group] = {}
            self.services.timers.ring_within((self, group), RECHECK_S, partial(self.wake, group))
        self._waiting[group][callback] = None

    def wake(self, group: int) -> None:
        for callback in self._waiting.pop(group, ()):
            self._host.turn.soon(callback)

    async def changed(self, group: int) -> None:
        event = trio.Event()
        self.call_on_change(group, event.set)
        await event.wait()

    async def _serve_pull(self, pull: Pull) -> Pulled:
        with trio.move_on_after(LONG_POLL_S):
            while (replica := self.find(pull.group)) and not replica.has_from(pull.cursor.offset):
                await self.changed(pull.group)
        while self.services.cluster.messenger.backlog_bytes(pull.node) > LINK_BACKLOG_BYTES:
            await trio.sleep(LINK_BACKLOG_WAIT_S)
        if replica := self.find(pull.group):
            return Pulled(self.read(replica, pull.cursor), replica.group.state.index)
        return Pulled(None)
