"""Logging in, and bad input, which ends only the link, session or connection that it came on."""

from contextlib import suppress
from random import Random

import pytest
import trio

from broker.formats.amqp10 import Encoded, described, write
from broker.formats.amqp10_message import APPLICATION, DATA, HEADER, PROPERTIES
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.frames import AMQP_HEADER, SASL_HEADER, frame
from chaos.amqp10_client import Amqp10Client, durable
from chaos.client import ConnectionLost
from chaos.fuzz import amqp10 as fuzz_target
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from tests.broker.protocols.amqp10.support import JOBS, condition_of, connect, fill, start
from tests.broker.protocols.stomp.support import send_all

BODY = described(DATA, b"body")
WINDOWS = {"next_outgoing_id": 0, "incoming_window": 9, "outgoing_window": 9}
MANY_NULLS = Encoded(b"\xf0\0\0\0\5\x7f\xff\xff\xff\x40")


def nested(depth):
    return [nested(depth - 1)] if depth else []


def opening_with(*frames):
    """A client's `_open` that sends these after the SASL header, and waits for an open."""

    async def shake_hands(client):
        for each in (SASL_HEADER, *frames):
            client.send(each)
        await client.until(lambda: any(isinstance(b, p.Open) for b in client.others), "open")

    return shake_hands


@story()
async def test_a_client_without_sasl_is_told_the_header_to_use(cluster):
    node = await start(cluster)
    socket = await cluster.network.host(CLIENTS_IP).connect(node.amqp_address)
    await send_all(socket, AMQP_HEADER)
    assert [await socket.receive(99), await socket.receive(99)] == [SASL_HEADER, b""]


@story()
async def test_plain_may_give_its_credentials_after_a_challenge(cluster):
    await start(cluster)
    response = p.SaslResponse("\0{}\0{}".format(*LOGIN).encode())
    opening = opening_with(p.SaslInit("PLAIN"), response, AMQP_HEADER, p.Open("id"))
    async with connect(cluster, _open=opening) as client:
        names = [each.NAME for each in client.others]
    assert names == ["sasl-mechanisms", "sasl-challenge", "sasl-outcome", "open"]
    assert client.others[-1].properties["product"] == write("RabbitMQ")


@pytest.mark.parametrize("mechanism", ["ANONYMOUS", "EXTERNAL", "GSSAPI"])
@story()
async def test_a_remote_client_without_a_password_or_a_certificate_is_refused(cluster, mechanism):
    await start(cluster)
    opening = opening_with(p.SaslInit(mechanism, b""), AMQP_HEADER, p.Open("id"))
    with pytest.raises(ConnectionLost, match="login was refused"):
        async with connect(cluster, _open=opening):
            pass


@pytest.mark.parametrize(
    ("terms", "condition"),
    [
        (p.Open("id", max_frame_size=511), "amqp:frame-size-too-small"),
        (p.Open("id", idle_time_out=10), "amqp:not-allowed"),
        (p.Open("id", "vhost:missing"), "amqp:not-allowed"),
        (p.Begin(**WINDOWS), "amqp:illegal-state"),
    ],
)
@story()
async def test_bad_terms_get_an_open_and_then_a_close(cluster, terms, condition):
    await start(cluster)
    login = p.SaslInit("PLAIN", "\0{}\0{}".format(*LOGIN).encode())
    with pytest.raises(ConnectionLost, match=condition):
        async with connect(cluster, _open=opening_with(login, AMQP_HEADER, terms)) as client:
            await client.pause(1)


@story()
async def test_a_silent_client_is_closed_after_two_heartbeats(cluster):
    await start(cluster)
    async with connect(cluster, _send_heartbeats=lambda _: trio.sleep(0)) as client:
        await client.pause(110)
        with pytest.raises(ConnectionLost, match="nothing was received for 120 s"):
            await client.pause(50)


@pytest.mark.parametrize(
    ("message", "condition"),
    [
        (b"not a message", "amqp:decode-error"),
        (described(HEADER, [True]), "amqp:decode-error"),
        (BODY + described(PROPERTIES, []), "amqp:decode-error"),
        (BODY[:-1], "amqp:decode-error"),
        (described(APPLICATION, {"a": nested(40)}) + BODY, "amqp:decode-error"),
        (described(APPLICATION, {"a": MANY_NULLS}) + BODY, "amqp:decode-error"),
        (described(APPLICATION, {"a": bytes(140_000)}) + BODY, "amqp:decode-error"),
        (durable(bytes(200_000)), "amqp:link:message-size-exceeded"),
        (described(PROPERTIES, ["id", b"another"]) + BODY, "amqp:unauthorized-access"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
@story()
async def test_a_bad_message_ends_its_link_after_those_before_it(cluster, message, condition):
    node = await start(cluster, settings={"max_message_bytes": 150_000})
    async with connect(cluster) as client:
        link = await client.sender(JOBS)
        for each in (durable(b"before"), message, durable(b"after")):
            client.publish(link, each)
        assert await condition_of(client, link) == condition
        assert client.outcomes == {0: p.Accepted()}
        await fill(client, b"on another link")
    assert await node.drain("jobs") == [b"before", b"on another link"]


@story()
async def test_a_bad_attach_is_refused_and_spares_the_session(cluster):
    await start(cluster)
    cases = [
        (p.SENDER, {"target": p.Coordinator()}, "amqp:not-implemented"),
        (p.SENDER, {}, "amqp:invalid-field"),
        (p.SENDER, {"target": p.Target("/exchanges/a/b/c")}, "amqp:invalid-field"),
        (p.SENDER, {"target": p.Target("/management")}, "amqp:invalid-field"),
        (p.SENDER, {"target": p.Target("/queues/" + "q" * 300)}, "amqp:invalid-field"),
        (p.RECEIVER, {"source": p.Source("/exchanges/amq.topic/k")}, "amqp:invalid-field"),
        (p.RECEIVER, {"source": p.Source("/queues/" + "q" * 3000)}, "amqp:invalid-field"),
        (
            p.RECEIVER,
            {"source": p.Source(JOBS), "properties": {"rabbitmq:priority": "high"}},
            "amqp:precondition-failed",
        ),
    ]
    async with connect(cluster) as client:
        got = [await condition_of(client, await client.attach(r, **f)) for r, f, _ in cases]
        await fill(client, b"still works")
    assert got == [condition for _, _, condition in cases]


@pytest.mark.parametrize(
    ("data", "ends", "condition"),
    [
        (p.Flow(**WINDOWS, handle=7), p.End, "amqp:session:unattached-handle"),
        (p.Attach("again", 0, p.SENDER), p.End, "amqp:session:handle-in-use"),
        (p.Transfer(0, 0, b"t"), p.End, "amqp:illegal-state"),
        (
            p.Disposition(p.RECEIVER, 0, 0, True, p.Modified(False, False, {"plain": 1})),
            p.End,
            "amqp:invalid-field",
        ),
        (p.Attach("high", 256, p.SENDER), p.Close, "amqp:connection:framing-error"),
        (frame(64, p.Begin(**WINDOWS)), p.Close, "amqp:connection:framing-error"),
        (frame(5, p.End()), p.Close, "amqp:illegal-state"),
        (b"\x7f\0\0\0\2\0\0\0", p.Close, "amqp:connection:framing-error"),
        (b"\0\0\0\x0c\2\0\0\0\0\x53\x12\x45", p.Close, "amqp:decode-error"),
        (p.Attach("deep", 1, p.SENDER, properties={"a": nested(40)}), p.Close, "amqp:decode-error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@story()
async def test_a_bad_frame_ends_its_session_or_connection_and_requeues(
    cluster, data, ends, condition
):
    node = await start(cluster)
    await node.publish("jobs", b"held")
    async with connect(cluster) as client:
        await client.take(await client.receiver(JOBS, 1))
        client.send(data)
        with pytest.raises(ConnectionLost, match=condition):
            await client.pause(1)
        assert type(client.others[-1]) is ends
        assert await node.drain("jobs") == [b"held"]


@story()
async def test_a_message_beyond_the_credit_ends_the_link(cluster):
    node = await start(cluster)
    async with connect(cluster) as client:
        link = await client.sender(JOBS)
        node.memory_used_bytes = 1 << 50  # So that no more credit follows.
        await trio.sleep(1)
        for _ in range(link.credit + 1):
            client.publish(link, BODY)
        await client.pause(1)
        node.memory_used_bytes = 0
        assert await condition_of(client, link) == "amqp:link:transfer-limit-exceeded"


@story()
async def test_a_bad_management_request_gets_a_status(cluster):
    await start(cluster)
    requests = [
        (400, "PATCH", "/queues/jobs"),
        (400, "PUT", "/queues/q", {"durabel": True}),
        (400, "PUT", "/queues/q", [1]),
        (400, "PUT", "/queues/" + "q" * 256),
        (400, "PUT", "/exchanges/x", {"type": "odd"}),
        (400, "POST", "/bindings", {"source": "amq.topic"}),
        (400, "DELETE", "/bindings/odd"),
        (403, "DELETE", "/exchanges/amq.topic"),
        (409, "PUT", "/queues/q", {"arguments": {"x-max-length": "long"}}),
    ]
    async with connect(cluster) as client:
        statuses = [(await client.manage(*request))[0] for _, *request in requests]
    assert statuses == [status for status, *_ in requests]


@story()
async def test_damaged_frames_never_fail_the_broker_or_leave_anything_behind(cluster):
    """Any exception in the front end is a logged error, which fails the story."""
    node, random = await start(cluster), Random(1)
    await node.declare("q", "stream")
    await node.publish("jobs", b"kept")
    frames = [each[9:] for each in fuzz_target.examples() if each[1:9] == AMQP_HEADER]
    for _ in range(150):
        with suppress(ConnectionLost):
            async with connect(cluster, _on_event=lenient) as client:
                await client.receiver(JOBS, 0)
                client.send(
                    p.Attach("sender", 1 + random.randrange(2), p.SENDER, target=p.Target())
                )
                for data in map(bytearray, random.choices(frames[1:], k=4)):
                    data[random.randrange(8, len(data))] = random.choice(b"\0\1\x40\x41\x43\xff")
                    client.send(bytes(data))
                    await client.pause(0.02)
    await cluster.until(lambda: not node.parts.clients)
    assert await node.drain("jobs") == [b"kept"]


def lenient(client, event):
    with suppress(IndexError):  # The event is for a link that damaged frames have attached.
        Amqp10Client._on_event(client, event)


@story()
async def test_an_echo_that_waits_behind_too_many_messages_ends_only_their_link(cluster):
    await start(cluster)
    async with connect(cluster) as client:
        link = await client.sender("/exchanges/amq.direct/nowhere")
        client.publish(link, BODY)  # It has no route, so the link waits for the catalog.
        client.grant(link, 0, echo=True)
        for _ in range(200):
            client.publish(link, BODY)
        assert await condition_of(client, link) == "amqp:link:transfer-limit-exceeded"
        await fill(client, b"still connected")


@pytest.mark.parametrize("form", ["/queue/{}", "{}", "/topic/{}"])
@story()
async def test_a_source_cannot_declare_a_name_that_other_protocols_cannot_carry(cluster, form):
    await start(cluster)
    async with connect(cluster) as client:
        link = await client.attach(p.RECEIVER, source=p.Source(form.format("é" * 128)))
        assert link.detach.error.condition == "amqp:invalid-field"


@story()
async def test_new_request_links_cannot_pile_up_answers_that_are_never_read(cluster):
    await start(cluster)
    terms = {"name": "pair", "properties": {"paired": True}}
    request = described(PROPERTIES, ["id", None, JOBS, "GET"]) + BODY
    async with connect(cluster) as client:
        await client.receiver("/management", 0, **terms)
        first, second = [await client.sender("/management", **terms) for _ in range(2)]
        for _ in range(first.credit):
            assert await client.outcome_of(first, request) == p.Accepted()
        assert await client.outcome_of(second, request) is None
        assert await condition_of(client, second) == "amqp:resource-limit-exceeded"


@story()
async def test_an_outcome_with_too_many_annotations_ends_its_session(cluster):
    node = await start(cluster)
    await node.publish("jobs", b"job")
    with pytest.raises(ConnectionLost, match="at most 32"):
        async with connect(cluster) as client:
            await client.take(await client.receiver(JOBS, 1))
            client.settle(0, 0, p.Modified(True, False, {f"x-{n}": None for n in range(33)}))
            await client.pause(1)
    assert await node.drain("jobs") == [b"job"]
