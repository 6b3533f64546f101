"""A TCP proxy that delays all that passes, as a long link does."""

from contextlib import closing, suppress

import trio

from cluster.network import MAX_RECEIVE_BYTES, Address, LocalNetwork, Socket, SocketWriter

_PIECES_IN_FLIGHT = 4096


async def delay_connections(listen: Address, target: Address, delay_s: float) -> None:
    """Each direction is delayed by `delay_s`. Runs until cancelled."""
    network = LocalNetwork("")

    async def carry(near: Socket) -> None:
        with closing(near), suppress(OSError), closing(await network.connect(target)) as far:
            async with trio.open_nursery() as both_ways:
                both_ways.start_soon(_pump, near, far, delay_s, both_ways.cancel_scope)
                both_ways.start_soon(_pump, far, near, delay_s, both_ways.cancel_scope)

    with closing(await network.listen(listen)) as listener:
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(carry, await listener.accept())


async def _pump(source: Socket, sink: Socket, delay_s: float, link: trio.CancelScope) -> None:
    inlet, output = trio.open_memory_channel[tuple[float, bytes]](_PIECES_IN_FLIGHT)
    writer = SocketWriter(sink)

    async def take_in() -> None:
        with inlet:
            while data := await source.receive(MAX_RECEIVE_BYTES):
                await inlet.send((trio.current_time() + delay_s, data))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(take_in)
        nursery.start_soon(writer.run)
        async for due_at_s, data in output:
            await trio.sleep_until(due_at_s)
            writer.send(data)
            await writer.drain()
        link.cancel()
