"""What a transfer holds in memory."""

import tracemalloc
from types import SimpleNamespace

import trio

from broker.bridges.ends import Confirmation, Deliveries
from broker.bridges.transfer import Transfer

MIB = 1 << 20


async def test_confirmed_messages_are_freed_while_the_source_takes_no_acknowledgement(
    autojump_clock,
):
    tags = iter(range(1, 51))

    async def receive():
        await trio.sleep(1)
        tag = next(tags, None)
        return [Deliveries(tag, False, [(b"", b"", bytes(MIB))], MIB)] if tag else []

    source = SimpleNamespace(
        receive=receive, retain=lambda _: None, acknowledge=lambda _: trio.sleep_forever()
    )
    destination = SimpleNamespace(
        send=lambda _: Confirmation(0), drain=trio.lowlevel.checkpoint, watch=trio.sleep_forever
    )
    transfer = Transfer(source, lambda _: None)
    tracemalloc.start()
    try:
        with trio.move_on_after(100):
            await transfer.run(destination, list, trio.Event())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert next(tags, None) is None and peak_bytes < 10 * MIB
