"""Queues whose messages or dead letters do not get through."""

import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings, kinds, the_finding
from tests.broker.http.support import start

AT_LEAST_ONCE = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}


def to_queue(name):
    return {"dead_letter_exchange": "", "dead_letter_routing_key": name}


@story()
async def test_a_queue_without_a_consumer(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs")
    await node.declare("later", message_ttl=3_600_000, **to_queue("jobs"))
    await node.declare("events", "stream")
    for queue in ("later", "events"):
        await node.publish(queue, b"meant to wait")
    assert await findings(api) == []

    await node.publish("jobs", b"1", b"2")
    await trio.sleep(5)
    [finding] = await findings(api)
    assert (finding["kind"], finding["vhost"], finding["queue"]) == ("no_consumer", "/", "jobs")
    assert "for its 2 messages. The next has waited for 5 s" in finding["what"]

    await node.drain("jobs")
    await node.publish("jobs", b"3")
    await trio.sleep(10)
    assert await findings(api) == []  # Its consumer may be restarting.
    assert await kinds(api, "diagnosis/%2F/jobs") == ["no_consumer"]
    await trio.sleep(21)
    assert await kinds(api) == ["no_consumer"]


@story()
async def test_a_dead_letter_queue_needs_no_consumer(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("dead")
    await node.declare("jobs", **to_queue("dead"))
    await node.declare("later", **to_queue("jobs"))
    await node.publish("jobs", b"bad")
    async with node.client() as client:
        consumer = await Consumer.on(client, "jobs", 1)
        await consumer.received(1)
        client.channel.basic_reject(1, requeue=False)
        await client.pause(5)
    for path in ("diagnosis", "diagnosis/%2F/dead"):
        [finding] = await findings(api, path)
        assert (finding["kind"], finding["severity"]) == ("dead_letters_waiting", "risk")
        assert "gets the dead letters of 'jobs', and holds 1 message" in finding["what"]

    # What a queue without readers passes on has only been delayed, and does need a consumer.
    await node.publish("later", b"delayed", expiration="1000")
    await trio.sleep(40)
    found = {each["queue"]: each["kind"] for each in await findings(api)}
    assert found == {"jobs": "no_consumer", "dead": "dead_letters_waiting"}


@story()
async def test_a_redelivery_loop(cluster):
    (api, *_), node = await start(cluster, 3), cluster["n2"]
    await node.declare("jobs", "classic")
    await node.publish("jobs", b"poison")
    async with node.client() as client:
        consumer = await Consumer.on(client, "jobs", 1)
        for returns in range(1, 13):
            await consumer.received(returns)
            if returns == 4:
                assert await findings(api) == []
            client.channel.basic_nack(consumer.deliveries[-1].tag, requeue=True)
        await consumer.received(13)
        assert "come back 12 times" in (await the_finding(api, "redelivery_loop"))["what"]
        await consumer.ack_all()
        await trio.sleep(1)
        assert await findings(api) == []


@story()
async def test_dead_letters_without_a_target(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs", dead_letter_exchange="dlx", dead_letter_routing_key="dead")
    await node.declare("other", **to_queue("morgue"))

    async def cause(queue="jobs"):
        return (await the_finding(api, "dead_letter_target_missing", f"diagnosis/%2F/{queue}"))[
            "why"
        ]

    assert await cause() == "Its dead-letter exchange 'dlx' does not exist."
    assert await cause("other") == "They go to the queue 'morgue', which does not exist."
    await api.ok("PUT", "exchanges/%2F/dlx", {"type": "direct"})
    assert await cause() == "Nothing is bound to its dead-letter exchange 'dlx'."
    await node.declare("morgue")
    await api.ok("POST", "bindings/%2F/e/dlx/q/morgue", {"routing_key": "typo"})
    assert await cause() == "Its dead-letter exchange 'dlx' routes the key 'dead' to no queue."
    await api.ok("POST", "bindings/%2F/e/dlx/q/morgue", {"routing_key": "dead"})
    assert await findings(api) == []

    await node.declare("keeps", dead_letter_exchange="dlx", message_ttl=0, **AT_LEAST_ONCE)
    assert await findings(api) == []  # Their own keys may have a route.
    await node.publish("keeps", b"1", b"2")
    await trio.sleep(2)
    finding = await the_finding(api, "dead_letter_target_missing")
    assert finding["severity"] == "problem" and "keeps 2 messages" in finding["what"]


@story()
async def test_dead_letters_whose_target_is_full_or_down(cluster):
    (api, *_), (n1, _, n3) = await start(cluster, 3), cluster.nodes
    await n3.declare("morgue", "classic", max_length=1, overflow="reject-publish")
    await n1.declare("drops", message_ttl=0, **to_queue("morgue"))
    await n1.declare("keeps", message_ttl=0, **to_queue("morgue"), **AT_LEAST_ONCE)
    assert await findings(api) == []
    await n1.publish("keeps", b"1", b"2", b"3")
    await trio.sleep(2)
    full = {
        each["queue"]: each["what"]
        for each in await findings(api)
        if each["kind"] == "dead_letter_target_full"
    }
    assert full["drops"].endswith("go to 'morgue', which is full. They are dropped.")
    assert "keeps 2 messages" in full["keeps"]
    assert "max-length of 1" in (await the_finding(api, "queue_full"))["what"]

    n3.crash()
    await trio.sleep(5)
    assert (await the_finding(api, "dead_letter_target_down"))["queue"] == "keeps"


@story()
async def test_a_limit_in_bytes_is_reached_when_the_next_message_would_not_fit(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs", max_length_bytes=250, overflow="reject-publish")
    await node.publish("jobs", b"x" * 100)
    assert "queue_full" not in await kinds(api)
    await node.publish("jobs", b"x" * 100)
    assert "max-length-bytes of 250 bytes" in (await the_finding(api, "queue_full"))["what"]
