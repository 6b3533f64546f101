"""What the HTTP server holds for one connection is bounded, whatever the client does."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import h2.connection
import h2.events
import structlog
import trio
import trio.testing
from starlette.responses import Response

from broker.core.memory import MemoryBudget
from broker.http import server
from broker.http.connection import MAX_HEADERS, REQUESTS_PER_CONNECTION
from broker.transport.descriptors import SocketBudget
from cluster.network import Address

GET = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"
H2_GET = [(":method", "GET"), (":scheme", "http"), (":authority", "localhost"), (":path", "/")]


@asynccontextmanager
async def serving(app, most_connections=10):
    log = structlog.get_logger()
    sockets = SocketBudget(1000, MemoryBudget(1 << 30, 1 << 30, lambda: 0), log)
    with server.listen(Address("127.0.0.1", 0)) as listening, trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.serve, app, {listening: None}, sockets, most_connections, log)
            address = listening.getsockname()
            yield SimpleNamespace(connect=lambda: trio.open_tcp_stream(*address), sockets=sockets)
            nursery.cancel_scope.cancel()


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.05)


def endless_answer(sent):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        with trio.CancelScope() as sent.scope:
            while sent.size_bytes < 32 << 20:
                await send({"type": "http.response.body", "body": bytes(32768), "more_body": True})
                sent.size_bytes += 32768

    return app


async def ask_over_h2(stream, requests):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    for number in range(requests):
        client.send_headers(1 + 2 * number, H2_GET, end_stream=True)
    await stream.send_all(client.data_to_send())
    return client


async def test_an_http2_answer_waits_for_the_clients_window():
    sent = SimpleNamespace(size_bytes=0)
    async with serving(endless_answer(sent)) as node, await node.connect() as stream:
        await ask_over_h2(stream, 1)
        await settle()
        assert 0 < sent.size_bytes <= 65535


async def test_giving_up_on_an_answer_frees_its_connection():
    sent = SimpleNamespace(size_bytes=0)
    async with serving(endless_answer(sent)) as node, await node.connect() as stream:
        await stream.send_all(GET)
        await settle()
        assert node.sockets.used == 1
        sent.scope.cancel()
        await settle()
        assert node.sockets.used == 0


async def test_a_client_that_is_still_sending_gets_to_read_its_refusal():
    async def refuse_late(scope, receive, send):
        await settle()  # Hypercorn's queue for the body is now full.
        await Response(status_code=413)(scope, receive, send)

    async with serving(refuse_late) as node:
        async with await node.connect() as stream:
            head = b"PUT / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 8000000\r\n\r\n"
            await stream.send_all(head + bytes(8_000_000))
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")
        await settle()
        assert node.sockets.used == 0


async def test_connections_beyond_the_limit_wait_for_a_place():
    async with serving(Response(), most_connections=2) as node:
        first, second, third = [await node.connect() for _ in range(3)]
        await third.send_all(GET)
        await settle()
        assert node.sockets.used == 2
        await first.send_all(GET)
        assert b"connection: close" in await first.receive_some()
        assert (await third.receive_some()).startswith(b"HTTP/1.1 200")
        for stream in (first, second, third):
            await stream.aclose()


async def test_http2_requests_beyond_the_limit_are_refused():
    async def wait(scope, receive, send):
        await trio.sleep_forever()

    async with serving(wait, most_connections=2) as node, await node.connect() as stream:
        client = await ask_over_h2(stream, 2 * REQUESTS_PER_CONNECTION + 3)
        await settle()
        events = client.receive_data(await stream.receive_some())
        answers = [each for each in events if isinstance(each, h2.events.ResponseReceived)]
        assert [dict(each.headers)[b":status"] for each in answers] == [b"503"] * 3


async def test_a_request_with_too_many_headers_is_refused():
    async with serving(Response()) as node, await node.connect() as stream:
        await stream.send_all(GET[:-2] + b"a: b\r\n" * MAX_HEADERS + b"\r\n")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 431")


async def test_an_http2_client_that_leaves_frees_its_connection():
    has_left = trio.Event()

    async def answer_late(scope, receive, send):
        await has_left.wait()
        await Response(b"too late")(scope, receive, send)

    async with serving(answer_late) as node:
        async with await node.connect() as stream:
            await ask_over_h2(stream, 1)
            await settle()
            await stream.receive_some()
        await settle()
        has_left.set()
        await settle()
        assert node.sockets.used == 0


async def test_an_http2_request_that_is_reset_stops_waiting_for_its_window():
    has_ended = trio.Event()

    async def answer_at_length(scope, receive, send):
        await Response(bytes(1 << 20))(scope, receive, send)
        has_ended.set()

    async with serving(answer_at_length) as node, await node.connect() as stream:
        client = await ask_over_h2(stream, 1)
        await settle()
        assert not has_ended.is_set()
        client.reset_stream(1)
        await stream.send_all(client.data_to_send())
        await settle()
        assert has_ended.is_set()
        assert node.sockets.used == 1


async def test_a_kept_alive_connection_is_freed_as_soon_as_its_client_closes_it():
    async with serving(Response()) as node:
        async with await node.connect() as stream:
            await stream.send_all(GET)
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")
            await settle()
        await settle()
        assert node.sockets.used == 0
