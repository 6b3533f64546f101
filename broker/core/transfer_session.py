"""What a shovel asks of its source and its destination, beyond consuming and publishing."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from broker.auth.access import AccessControl
from broker.core.topology import Topology
from broker.formats.address import address
from broker.model.errors import BrokerError, InvalidRequestError
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.transfer_writer import TransferWriter
from broker.queues.stream import operations as stream_operations
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.rules import offset_base


class QueueFacts(NamedTuple):
    """Tells a shovel what its source or its destination is."""

    group: int
    identity: int  # It differs from that of an earlier queue of the same name.
    is_stream: bool = False
    next_offset: int = 0


class TransferSession:
    """Inspects and claims queues for one client, and checks its rights first."""

    def __init__(self, access: AccessControl, topology: Topology, random: Random) -> None:
        self._access, self._topology, self._random = access, topology, random

    async def inspect(self, name: str) -> QueueFacts:
        await self._access.check_any("queue", name)
        queue = await self._topology.find_queue(self._access.vhost, name)
        group = queue.record.group
        if isinstance(queue, FifoQueueHandle):
            return QueueFacts(group, await queue.identity(1 << 62 | self._random.getrandbits(62)))
        assert isinstance(queue, StreamHandle)
        stream: stream_operations.Description = await queue.call(stream_operations.Describe())
        return QueueFacts(group, group, True, offset_base(stream.dialect) + stream.next_offset)

    async def claim(
        self, name: str, sender: str, on_ended: Callable[[BrokerError], None]
    ) -> TransferWriter:
        """A claim can only refuse the user's own earlier ones."""
        await self._access.check_publish(address("", name))
        queue = await self._topology.find_queue(self._access.vhost, name)
        if not isinstance(queue, FifoQueueHandle):
            raise InvalidRequestError(f"{queue.record} is a stream, which cannot be claimed")
        # Both names may have a colon, so the user's is escaped to show where it ends.
        user = self._access.user.replace("\\", "\\\\").replace(":", "\\:")
        return await TransferWriter.claim(queue, f"{user}:{sender}", on_ended)
