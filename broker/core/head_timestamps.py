"""Finds the `timestamp` property of each queue's oldest message. Monitors tell its age by it."""

from collections import defaultdict
from contextlib import suppress
from weakref import WeakKeyDictionary

import trio

from broker.formats.convert import as_plain
from broker.formats.properties import decode_properties
from broker.model.errors import BrokerError
from broker.pacing import paced
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica
from storage.errors import StorageError

TIMEOUT_S = 0.4
READING_S = 0.2  # A leader then answers with what it has read. The next request gets further.
LARGEST_READ_BYTES = 1 << 20

HEAD_TIMESTAMPS = Procedure("head-timestamps", list[int], dict[int, int])


class HeadTimestamps:
    """Asks queues' leaders for the timestamps, and answers for the queues that are led here.

    They are not among a queue's figures, because they must be read from its log.
    """

    def __init__(self, peers: Peers, groups: RaftGroups) -> None:
        self._peers, self._groups = peers, groups
        # The id and the timestamp of the message that was last read.
        self._known: WeakKeyDictionary[QueueMachine, tuple[int, int | None]] = WeakKeyDictionary()
        peers.serve(HEAD_TIMESTAMPS, self._answer)

    async def gather(self, groups: list[int]) -> dict[int, int]:
        """A group is left out if its message has none, or its leader does not answer."""
        found: dict[int, int] = {}
        by_leader: dict[str, list[int]] = defaultdict(list)
        for group in groups:
            if leader := self._groups.leading_worker(group):
                by_leader[leader].append(group)

        async def ask(leader: str) -> None:
            with suppress(ConnectionError):  # It may run the first release.
                found.update(await self._peers.call(leader, HEAD_TIMESTAMPS, by_leader[leader]))

        with trio.move_on_after(TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for leader in by_leader:
                    nursery.start_soon(ask, leader)
        return found

    async def _answer(self, groups: list[int]) -> dict[int, int]:
        found: dict[int, int] = {}
        with trio.move_on_after(READING_S):
            async for group in paced(groups):
                replica = self._groups.local_replicas.get(group)
                if replica and (timestamp := self._timestamp_in(replica)) is not None:
                    found[group] = timestamp
        return found

    def _timestamp_in(self, replica: Replica) -> int | None:
        machine = replica.machine
        if not (isinstance(machine, QueueMachine) and (run := machine.oldest_run())):
            return None
        known_id, timestamp = self._known.get(machine, (None, None))
        if known_id != run.first:
            timestamp = None
            # Properties are not checked when they are published, and a delivery reports damage.
            with suppress(BrokerError, StorageError):
                if run.count_within(1, LARGEST_READ_BYTES):
                    [message] = machine.reader.messages(replica.operations_at, run.first, 1)
                    timestamp = decode_properties(as_plain(message[1])).timestamp
            self._known[machine] = run.first, timestamp
        return None if timestamp is None else int(timestamp)
