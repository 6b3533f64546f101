"""Bodies and answers stay within the memory budget, and small requests never wait for it."""

import json
from base64 import b64decode, b64encode

import trio

from broker.core.memory import STALL_S, Reservation
from broker.http import messages
from broker.http.memory import WAIT_S
from broker.http.writing import PIECE_BYTES, PIECE_TIMEOUT_S
from chaos.sim.story import story
from tests.broker.http.support import Api, definitions

MIB = 1 << 20
PUBLISH = "exchanges/%2F/amq.default/publish"
GET = {"ackmode": "ack_requeue_false"}


async def small_node(cluster):
    [node] = await cluster.start(1)
    node.memory_limit_bytes = 153 * MIB
    node.restart()
    await cluster.ready(node)
    await node.declare("q")
    return Api(node), node.parts.memory


def message(payload, **more):
    return {"routing_key": "q", "payload": payload, **more}


def announcing(size_bytes):
    return {"content-length": str(size_bytes)}


async def read_nothing(_piece):
    await trio.sleep_forever()


@story()
async def test_a_body_that_can_never_fit_is_refused_at_once(cluster):
    api, memory = await small_node(cluster)
    with trio.fail_after(0.1):
        unread = await api(
            "POST", PUBLISH, headers=announcing(30 * MIB), receive=trio.sleep_forever
        )
        many_values = await api("POST", "definitions", b'{"queues": [' + b"{}," * MIB + b"{}]}")
    for answer in (unread, many_values):
        assert answer.status == 413 and "--memory-limit-bytes" in answer.reason
    assert await api.ok("POST", PUBLISH, message("{,}" * MIB)) == {"routed": True}
    assert not any(share.used_bytes for share in memory.shares)


@story()
async def test_a_body_without_a_length_is_charged_as_it_arrives(cluster):
    api, memory = await small_node(cluster)
    charged = []

    async def endless():
        charged.append(memory.small_input.used_bytes + memory.large_input.used_bytes)
        return {"type": "http.request", "body": b" " * (MIB // 4), "more_body": True}

    assert (await api("POST", PUBLISH, receive=endless)).status == 413
    assert charged == [3 * count * MIB // 4 for count in range(len(charged))]
    assert charged[-1] <= 153 * MIB / 2


@story()
async def test_while_the_shares_are_full_only_large_requests_wait(cluster):
    api, memory = await small_node(cluster)
    for share in memory.shares:
        Reservation(share).force(share.limit_bytes)
    cluster.nodes[0].memory_used_bytes = 1 << 40
    await cluster.until(lambda: memory.is_low)
    with trio.fail_after(1):
        for path in ("health/checks/is-in-service", "overview", "queues", "connections"):
            await api.get(path)
        await api.ok("PUT", "policies/%2F/p", {"pattern": "q", "definition": {"max-length": 1}})
        await api.ok("DELETE", "queues/%2F/q")
    cluster.nodes[0].memory_used_bytes = 0
    await cluster.until(lambda: not memory.is_low)
    started_at = trio.current_time()
    answer = await api("POST", PUBLISH, message("x" * MIB))
    assert answer.status == 503 and "'large_input' share" in answer.reason
    assert WAIT_S <= trio.current_time() - started_at <= WAIT_S + 1


@story()
async def test_a_stalled_sender_gives_way_to_one_who_waits(cluster):
    api, memory = await small_node(cluster)

    async def stall():
        answer = await api("POST", PUBLISH, headers=announcing(9 * MIB), receive=trio.sleep_forever)
        assert answer.status == 408

    with trio.fail_after(2 * STALL_S):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stall)
            await cluster.until(lambda: memory.large_input.used_bytes)
            assert await api.ok("POST", PUBLISH, message("x" * MIB)) == {"routed": True}


@story()
async def test_clients_that_read_nothing_hold_a_bounded_part_and_are_ended(cluster):
    api, memory = await small_node(cluster)
    await api.ok("POST", "definitions", definitions(range(100)))
    await api.ok("PUT", "global-parameters/large", {"value": "x" * 500_000})
    sizes = []

    async def read_one_piece(piece):
        sizes.append(len(piece))
        await trio.sleep_forever()

    async def ask(path):
        await api("GET", path, on_piece=read_one_piece)

    with trio.fail_after(WAIT_S + PIECE_TIMEOUT_S + 1):
        async with trio.open_nursery() as nursery:
            for path in ("queues", "/metrics", "definitions", "global-parameters/large") * 15:
                nursery.start_soon(ask, path)
            await trio.sleep(1)
            assert memory.output.limit_bytes / 4 < memory.output.used_bytes
            assert memory.output.used_bytes <= memory.output.limit_bytes / 2
            assert len(sizes) < 60 and max(sizes) <= 2 * PIECE_BYTES
            with trio.fail_after(0.1):
                await api.get("health/checks/is-in-service")
                await api.ok("POST", "definitions", definitions(range(300)), dry_run="true")
            assert len(await api.get("queues")) == 101  # Once stalled readers have made room.
    assert memory.output.used_bytes == 0


@story()
async def test_large_requests_leave_connections_for_small_ones(cluster):
    api, _ = await small_node(cluster)
    answers = []

    async def stall():
        sent = {"headers": announcing(MIB), "receive": trio.sleep_forever}
        answers.append(await api("POST", PUBLISH, **sent))

    async with trio.open_nursery() as nursery:
        for _ in range(153):
            nursery.start_soon(stall)
        await trio.sleep(1)
        nursery.cancel_scope.cancel()
    assert len(answers) == 39
    assert all(each.status == 503 and "--memory-limit-bytes" in each.reason for each in answers)


@story()
async def test_messages_are_read_only_when_there_is_memory_for_them(cluster):
    api, memory = await small_node(cluster)
    await cluster.nodes[0].publish("q", *[bytes(MIB)] * 3)

    async def get():
        await api("POST", "queues/%2F/q/get", GET, on_piece=read_nothing)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(get)
        await trio.sleep(1)
        assert MIB < memory.output.used_bytes < 2 * MIB
        assert (await api.get("queues/%2F/q"))["messages"] == 2
        nursery.cancel_scope.cancel()


@story()
async def test_payloads_survive_being_cut_into_pieces(cluster):
    api, _ = await small_node(cluster)
    text, binary = '\N{SNOWMAN}"\0\N{RABBIT}x' * 20_000, bytes(range(256)) * 400
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        body = json.dumps(message(text), ensure_ascii=False).encode(encoding)
        await api.ok("POST", PUBLISH, body)
    await api.ok("POST", PUBLISH, message(b64encode(binary).decode(), payload_encoding="base64"))
    *texts, last = await api.ok("POST", "queues/%2F/q/get", GET | {"count": 4})
    assert [each["payload"] for each in texts] == [text] * 3
    assert b64decode(last["payload"]) == binary


@story()
async def test_base64_is_checked_across_pieces(cluster, monkeypatch):
    monkeypatch.setattr(messages, "PAYLOAD_PIECE_BYTES", 3)
    api, _ = await small_node(cluster)
    for payload, body in (("", b""), ("YQ==", b"a"), (" YWJj\r\nZG U= ", b"abcde")):
        await api.ok("POST", PUBLISH, message(payload, payload_encoding="base64"))
        assert await cluster.nodes[0].drain("q") == [body]
    for payload in ("YQ", "YQ==YQ==", "YQ==YWJj", "YW!j", "=", "YWJj\N{SNOWMAN}"):
        answer = await api("POST", PUBLISH, message(payload, payload_encoding="base64"))
        assert answer.status == 400, payload


@story()
async def test_a_node_that_is_nearly_full_takes_no_large_body(cluster):
    api, memory = await small_node(cluster)
    cluster.nodes[0].memory_used_bytes = 1 << 61
    await cluster.until(lambda: memory.is_nearly_full)
    with trio.fail_after(0.1):
        answer = await api("POST", PUBLISH, headers=announcing(MIB), receive=trio.sleep_forever)
    assert answer.status == 503 and "nearly all" in answer.reason
