"""Gets stored MQTT messages from the local replica, or from another node's."""

from collections import OrderedDict
from contextlib import suppress
from functools import partial

import trio
from msgspec import Struct

from broker.formats.mqtt import Publication
from broker.queues.mqtt.copies import POSITION_BITS
from broker.queues.mqtt.machine import MqttMachine
from broker.queues.mqtt.operations import StoredRun
from cluster.interface import Peers, Procedure, RaftGroups
from raft.machine import MachineError
from raft.scheduler import Job
from storage.errors import ShortageError, StorageError

CACHE_BYTES = 8 << 20  # The newest block is kept even if it is larger.
CACHED_MESSAGE_BYTES = 150
FETCH_BYTES = 1 << 20  # An answer holds this much, or one larger block.
FETCHED_BLOCKS = 256
FETCH_TIMEOUT_S = 30
RETRY_S = 0.05

StoredMessage = tuple[Publication, bytes]  # The publication's own payloads do not count.


class BlockRequest(Struct, array_like=True, gc=False):
    """Asks a replica for the remaining messages of some blocks."""

    group: int
    blocks: list[int]


# The answer covers the first blocks. It has no messages for one that the replica lacks.
READ_BLOCKS = Procedure("read-mqtt-blocks", BlockRequest, list[list[StoredRun]])


class MessageReader:
    """Reads messages by whole blocks, and caches those, so that a fan-out reads each once.

    A message never changes, so any replica that has it may supply it.
    """

    def __init__(self, groups: RaftGroups, peers: Peers, nursery: trio.Nursery) -> None:
        self._groups, self._peers, self._nursery = groups, peers, nursery
        # By group and block, the messages by id and their size.
        self._cache: OrderedDict[tuple[int, int], tuple[dict[int, StoredMessage], int]]
        self._cache, self._cached_bytes = OrderedDict(), 0
        # By group, the blocks to fetch, each with the jobs that wait for it.
        self._wanted: dict[int, dict[int, dict[Job, None]]] = {}
        peers.serve(READ_BLOCKS, self._serve)

    def get(self, group: int, message_id: int) -> StoredMessage | None:
        """None if the message must be fetched."""
        key = group, message_id >> POSITION_BITS
        if key not in self._cache:
            self._keep(key, self.read_block(*key))
        return self._cache[key][0].get(message_id) if key in self._cache else None

    def fetch(self, group: int, message_ids: list[int], on_tried: Job) -> None:
        """Ask other nodes for these messages, and call back once the first may be there."""
        if group not in self._wanted:
            self._nursery.start_soon(self._fetch_wanted, group)
        wanted = self._wanted.setdefault(group, {})
        wanted.setdefault(message_ids[0] >> POSITION_BITS, {})[on_tried] = None
        for message_id in message_ids:
            if (group, block := message_id >> POSITION_BITS) not in self._cache:
                wanted.setdefault(block, {})

    async def _fetch_wanted(self, group: int) -> None:
        wanted = self._wanted[group]
        while wanted:
            blocks = list(wanted)[:FETCHED_BLOCKS]
            answer = await self._ask(BlockRequest(group, blocks))
            if not any(answer):
                await trio.sleep(RETRY_S)
            for block, runs in zip(blocks, answer or [[]] * len(blocks), strict=False):
                self._keep((group, block), runs)
                for on_tried in wanted.pop(block):
                    self._groups.scheduler.soon(on_tried)
            # Reading ahead must not push out of the cache what a client has yet to take.
            for block in blocks[len(answer) :]:
                if not wanted.get(block, True):
                    del wanted[block]
            await trio.lowlevel.checkpoint()
        del self._wanted[group]

    async def _ask(self, request: BlockRequest) -> list[list[StoredRun]]:
        leader = self._groups.leading_worker(request.group)
        sources = sorted(self._groups.replica_workers(request.group), key=lambda w: w != leader)
        for source in sources:
            with suppress(ConnectionError), trio.move_on_after(FETCH_TIMEOUT_S):
                if any(answer := await self._peers.call(source, READ_BLOCKS, request)):
                    return answer
        return []

    async def _serve(self, request: BlockRequest) -> list[list[StoredRun]]:
        answer, size_bytes, turn = [], 0, self._groups.scheduler.turn
        if turn.is_over():
            await turn.wait()
        for block in request.blocks:
            answer.append(runs := self.read_block(request.group, block))
            size_bytes += sum([run.publication.size_bytes for run in runs])
            if size_bytes >= FETCH_BYTES or (size_bytes and turn.is_over()):
                break
        return answer

    def read_block(self, group: int, block: int) -> list[StoredRun]:
        """The block's remaining messages, or none if the local replica cannot supply them."""
        replica = self._groups.local_replicas.get(group)
        if replica is None or replica.is_falling_behind:
            return []
        assert isinstance(replica.machine, MqttMachine)
        try:
            return replica.machine.messages.read(block, replica.operations_at)
        except ShortageError:
            return []
        except Exception as error:
            if not isinstance(error, StorageError):
                error = MachineError(f"cannot read MQTT messages: {error!r}")
            # Not at once, because the caller may be in the middle of this replica's turn.
            self._groups.scheduler.soon(partial(self._groups.fail, replica, error))
            return []

    def _keep(self, key: tuple[int, int], runs: list[StoredRun]) -> None:
        if not runs or key in self._cache:
            return
        messages = {
            message_id: (run.publication, payload)
            for run in runs
            for message_id, payload in enumerate(run.publication.payloads, run.first_id)
        }
        size_bytes = sum([run.publication.size_bytes for run in runs])
        size_bytes += CACHED_MESSAGE_BYTES * len(messages)
        while self._cache and self._cached_bytes + size_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        self._cache[key] = messages, size_bytes
        self._cached_bytes += size_bytes
