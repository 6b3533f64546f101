"""How many bytes a consumer's node lets the queue check out ahead of its socket."""

from unittest.mock import AsyncMock, Mock

import pytest

from broker.queues.base import ConsumerOptions
from broker.queues.fifo import operations as op
from broker.queues.fifo.subscription import FifoSubscription, LocalHolders
from storage.limits import KIB, MIB


async def credit_after_each(sizes):
    queue = Mock()
    queue.call = AsyncMock(side_effect=lambda _, on_result: on_result(None))
    output = Mock(is_congested=False, shares_prefetch=False, room_bytes=100 * MIB)
    bodies = Mock(read=lambda _: [(b"address", b"properties", b"body")])
    subscription = FifoSubscription(
        LocalHolders(queue, Mock(), bodies), ConsumerOptions("tag", False, False, 100, {}), output
    )
    await subscription.start()
    credit_bytes = []
    for number, size_bytes in enumerate(sizes):
        subscription.on_delivery(op.Delivery(1, number, 1, size_bytes, 0, 0, 0))
        subscription._holder.settle(op.Outcome.DONE, [(number, 1)])
        sent = [call.args[0] for call in queue.submit.call_args_list]
        granted_bytes = sum(each.size_bytes for each in sent if isinstance(each, op.Credit))
        credit_bytes.append(granted_bytes - sum(sizes[: number + 1]))
    return credit_bytes


@pytest.mark.parametrize(
    ("message_bytes", "window_bytes"),
    [(KIB, 4 * MIB), (512 * KIB, 8 * MIB), (MIB, 16 * MIB), (10 * MIB, 16 * MIB)],
)
async def test_the_window_widens_for_large_messages_up_to_a_limit(message_bytes, window_bytes):
    assert await credit_after_each([message_bytes] * 20) == [window_bytes] * 20


async def test_it_narrows_again_as_small_messages_use_it_up():
    credit_bytes = await credit_after_each([MIB] + [256 * KIB] * 60)
    assert credit_bytes == [max(4 * MIB, 16 * MIB - spent * 256 * KIB) for spent in range(61)]
