"""Long maximum ages. The Java, Go and .NET clients give every age in seconds."""

import pytest

from broker.model.option_values import LONGEST_INTERVAL_MS
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, ResponseCode
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.cluster.support import api

FIVE_YEARS_MS = 5 * 365 * 86_400_000


@pytest.mark.parametrize(
    ("age", "age_ms"),
    [
        ("157680000s", FIVE_YEARS_MS),
        ("3153600000s", 20 * FIVE_YEARS_MS),
        (f"{2**63 - 1}s", LONGEST_INTERVAL_MS),
        (f"{2**64 - 1}Y", LONGEST_INTERVAL_MS),
    ],
)
@story()
async def test_a_long_age_takes_effect_however_it_is_given(cluster, age, age_ms):
    (node,) = await cluster.start(1)
    async with node.stream_client() as client:
        await client.request(CommandKey.CREATE, wire.text("created"), wire.table({"max-age": age}))
    await node.declare("declared", "stream", max_age=age, stream_max_segment_size_bytes=1)
    policy = {"pattern": "^governed$", "definition": {"max-age": age}}
    assert (await api(node, "PUT", "policies/%2F/age", **policy)).status == 201
    await node.declare("governed", "stream")
    for body in (b"one", b"two"):  # A closed segment gives the stream a deadline to work out.
        await node.publish("declared", body)

    node.restart()
    await cluster.ready(node)

    async with node.client() as client:
        reader = await Consumer.on(client, "declared", 10, arguments={"x-stream-offset": age})
        await reader.received(2)
    assert reader.bodies == [b"one", b"two"]
    for stream in ("created", "declared", "governed"):
        await cluster.leader(stream)
        (replica,) = cluster.replicas(stream).values()
        assert replica.machine.state.rules.max_age_ms == age_ms


@pytest.mark.parametrize(
    "age",
    ["0s", "-1s", "157680000", "1.5h", "1" * 21 + "s", "1" * 5000 + "s"],
    ids=lambda age: age[:25],
)
@story()
async def test_what_is_no_age_is_refused(cluster, age):
    (node,) = await cluster.start(1)
    async with node.stream_client() as client:
        code = await client.code_of(
            CommandKey.CREATE, wire.text("log"), wire.table({"max-age": age})
        )
    answer = await api(node, "PUT", "policies/%2F/age", pattern="", definition={"max-age": age})

    assert (code, answer.status) == (ResponseCode.PRECONDITION_FAILED, 400)
