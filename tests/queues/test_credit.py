"""How many bytes a consumer's node lets the queue check out ahead of its socket."""

from itertools import count
from unittest.mock import AsyncMock, Mock

import pytest

from broker.queues import operations as op
from broker.queues.base import ConsumerOptions
from broker.queues.subscription import FifoSubscription
from storage.limits import KIB, MIB


@pytest.mark.parametrize(
    ("message_bytes", "window_bytes"),
    [(KIB, 4 * MIB), (512 * KIB, 8 * MIB), (MIB, 16 * MIB), (10 * MIB, 16 * MIB)],
)
async def test_the_window_widens_for_large_messages_up_to_a_limit(message_bytes, window_bytes):
    queue = Mock(holder_numbers=count(1), subscriptions={})
    queue.call = AsyncMock(side_effect=lambda _, on_result: on_result(None))
    outlet = Mock(is_congested=False, shares_prefetch=False)
    subscription = FifoSubscription(queue, ConsumerOptions("tag", False, False, 100, {}), outlet)
    await subscription.start()

    credit_bytes = []
    for number in range(20):
        subscription.on_delivery(op.Delivery(1, number, 1, message_bytes, 0, 0, 0))
        subscription._tenure.settle(op.Outcome.DONE, [(number, 1)])
        sent = [call.args[0] for call in queue.submit.call_args_list]
        granted_bytes = sum(each.size_bytes for each in sent if isinstance(each, op.Credit))
        credit_bytes.append(granted_bytes - (number + 1) * message_bytes)

    assert credit_bytes == [window_bytes] * 20
