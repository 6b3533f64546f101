"""Reading through a layer, such as TLS, that may hold bytes which the socket no longer has."""

from collections.abc import Callable

from cluster.network import Readable


async def serve_buffered_reads(
    layer: Readable, beneath: Readable, has_own: Callable[[], bool], on_readable: Callable[[], bool]
) -> None:
    """The `serve_reads` of `layer`. While `has_own`, it does not wait for the socket `beneath`."""
    wants_more = True

    def read() -> bool:
        nonlocal wants_more
        wants_more = on_readable()
        return wants_more and not has_own()

    while wants_more:
        if has_own():
            await layer.wait_readable()
            read()
        else:
            await beneath.serve_reads(read)
