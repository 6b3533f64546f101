"""A queue stores each message of a sender once, and refuses a sender's earlier claims."""

from random import Random

import pytest
import trio

from broker.auth.credentials import LOCAL_OPERATOR
from broker.core.publisher import publish_and_wait
from broker.formats.address import address
from broker.formats.properties import NO_PROPERTIES, PERSISTENT
from broker.model.errors import InvalidRequestError, QueueLockedError
from broker.queues.fifo import operations as op
from broker.queues.fifo import transfers
from broker.queues.fifo.rules import QueueRules
from broker.queues.fifo.runs import pack_sizes
from broker.queues.fifo.transfer_writer import TransferWriter
from broker.queues.fifo.transfers import SenderState
from chaos.sim.story import story
from tests.broker.queues.fifo.test_machine import Replicas


def once(claim, *ids, sender="s"):
    """Each message's size is its id at the source."""
    sizes = [first + at for first, count, _ in ids for at in range(count)]
    operation = op.EnqueueOnce(1, memoryview(b""), pack_sizes(sizes), 0, True, None, None)
    operation.sender, operation.claim, operation.ids = sender, claim, list(ids)
    return operation


def stored(replicas):
    runs = replicas.machine.state.ready.in_order(True, 0)
    return [size for run in runs for size in run.each_size()]


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_drops_exactly_the_ids_that_a_plain_set_holds(seed):
    random, replicas, known, expected = Random(seed), Replicas(), set(), []
    [claim] = replicas.apply(op.ClaimTransfer("s"))
    for _ in range(60):
        ranges = [(random.randrange(40), random.randint(1, 6)) for _ in range(random.randint(1, 3))]
        ids = [first + at for first, count in ranges for at in range(count)]
        if random.random() < 0.4:
            assert replicas.apply(op.ForgetTransferred("s", claim.value, ranges)) == []
            known -= set(ids)
        else:
            assert replicas.apply(once(claim.value, *[(*each, True) for each in ranges])) == []
            expected += [each for each in dict.fromkeys(ids) if each not in known]
            known |= set(ids)
        assert stored(replicas) == expected
        replicas.restore_twin()


def test_a_first_delivery_is_stored_whatever_is_remembered_and_its_repeat_is_not():
    replicas = Replicas()
    replicas.apply(op.ClaimTransfer("s"), once(1, (5, 2, False)))
    replicas.apply(once(1, (6, 2, False), (7, 2, True)))
    assert stored(replicas) == [5, 6, 6, 7, 8]


def test_an_earlier_claim_can_neither_store_nor_forget():
    replicas = Replicas()
    replicas.apply(op.ClaimTransfer("s"), once(1, (5, 1, False)), op.ClaimTransfer("s"))
    results = replicas.apply(once(1, (6, 1, False)), op.ForgetTransferred("s", 1, [(5, 1)]))
    assert [type(each) for each in results] == [op.Denied, op.Denied]
    replicas.apply(op.ClaimTransfer("other"), once(3, (5, 1, True), sender="other"))
    replicas.apply(once(2, (5, 2, True)))
    assert stored(replicas) == [5, 5, 6]


def test_a_refused_message_leaves_no_id():
    replicas = Replicas()
    rules = QueueRules(max_length=3, overflow="reject-publish")
    replicas.apply(op.Configure(rules, 1), op.ClaimTransfer("s"), once(1, (1, 1, False)))
    assert replicas.apply(once(1, (1, 2, True), (8, 3, False))) == [op.Overflowed(3)]
    replicas.apply(op.Configure(QueueRules(), 2), once(1, (8, 3, True)))
    assert stored(replicas) == [1, 2, 8, 9, 10]


def test_ids_and_senders_are_bounded(monkeypatch):
    monkeypatch.setattr(transfers, "MAX_RANGES", 2)
    sender, state = SenderState(), transfers.Transfers()
    for first in (10, 20, 30):
        sender.remember(first, 1)
    assert sender.bounds == [20, 21, 30, 31]
    for number in range(transfers.MAX_SENDERS + 1):
        state.claim(str(number))
    assert state.holder_of("0", 1) is None and state.holder_of("1", 2)


@story()
async def test_a_writer_drops_repeats_and_learns_that_it_was_replaced(cluster):
    [node] = await cluster.start(1)
    await node.declare("q")
    queue, endings = await node.parts.topology.find_queue("/", "q"), []
    window = node.parts.broker.open_for_request(LOCAL_OPERATOR, "/").window

    async def send(writer, first, *bodies):
        writer.expect([(first, len(bodies), True)])
        messages = [(address("", "q"), NO_PROPERTIES, body) for body in bodies]
        return await publish_and_wait(window, [writer], messages, PERSISTENT)

    old = await TransferWriter.claim(queue, "s", endings.append)
    assert await send(old, 1, b"a", b"b") == 2
    new = await TransferWriter.claim(queue, "s", endings.append)
    assert (await send(new, 2, b"b", b"c"), await send(old, 4, b"d")) == (2, 0)
    await trio.sleep(1)
    assert [type(each) for each in endings] == [QueueLockedError]
    assert await node.drain("q") == [b"a", b"b", b"c"]
    with pytest.raises(InvalidRequestError, match="63 bits"):
        new.expect([(2**64 - 1, 2, True)])
