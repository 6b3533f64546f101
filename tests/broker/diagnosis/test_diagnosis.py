"""The diagnosis as a whole: silence when all is well, its scope, and its documentation."""

import re
import shlex

import trio

from broker.diagnosis.wording import command
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings, kinds
from tests.broker.http.support import start
from tests.paths import DOCS, ROOT


async def publish_forever(node, queue):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        while True:
            publisher.send(queue, *[b"x" * 1000] * 8)
            await publisher.confirmed()
            await client.pause(1)


async def consume_forever(node, queue, task_status):
    """It is slower than the publisher, so its prefetch is full while messages wait."""
    async with node.client() as client:
        consumer = await Consumer.on(client, queue, 5)
        task_status.started()
        while True:
            await consumer.received(5)
            await client.pause(1)
            first, *_, last = consumer.deliveries
            consumer.deliveries.clear()
            client.channel.basic_nack(first.tag, requeue=not first.redelivered)
            client.channel.basic_ack(last.tag, multiple=True)


@story()
async def test_a_healthy_busy_cluster_gets_one_line(cluster):
    apis = await start(cluster, 3, each=[{"zone": zone} for zone in "abc"])
    n1, n2, n3 = cluster.nodes
    await n1.declare("rejected", "stream")
    await n1.declare("quorum", dead_letter_exchange="", dead_letter_routing_key="rejected")
    await n2.declare("classic", "classic", max_length=20)
    await n3.declare("stream", "stream")
    for queue, source, sink in (("quorum", n1, n2), ("classic", n3, n1), ("stream", n2, n3)):
        await cluster.nursery.start(consume_forever, sink, queue)
        cluster.nursery.start_soon(publish_forever, source, queue)
    for api in apis * 5:
        await trio.sleep(2.7)
        assert await api.get("diagnosis") == {
            "status": "ok",
            "summary": "Examined 3 nodes and 4 queues, and all is well.",
            "findings": [],
            "omitted": {},
        }
        for queue in ("quorum", "classic", "stream"):
            assert await findings(api, f"diagnosis/%2F/{queue}") == []
    assert (await apis[0].get("queues/%2F/quorum"))["messages_ready"] > 100


@story()
async def test_callers_learn_only_what_they_may_see(cluster):
    (api, *_), (n1, n2, _) = await start(cluster, 3), cluster.nodes
    await n1.declare("secret")
    await n1.publish("secret", b"unread")
    await api.ok("PUT", "vhosts/shop")
    await api.ok("PUT", "queues/shop/orders", {"arguments": {"x-dead-letter-exchange": "typo"}})
    await api.ok("POST", "nodes/n2/drain")
    ann = await api.add_user("ann", "management", vhost="shop")
    assert await kinds(api) == ["no_consumer", "node_drained", "dead_letter_target_missing"]
    assert await kinds(api, "diagnosis/%2F") == ["no_consumer"]
    assert await kinds(api, "diagnosis/%2F/secret") == ["no_consumer", "node_drained"]
    assert await kinds(api, auth=ann) == ["dead_letter_target_missing"]
    assert (await api.get("diagnosis", auth=ann))["summary"].startswith("Examined 1 queue,")
    assert (await api("GET", "diagnosis/%2F/secret", auth=ann)).status == 401
    assert (await api("GET", "diagnosis/shop/typo", auth=ann)).status == 404

    n2.memory_used_bytes = 2 * n2.memory_limit_bytes
    await trio.sleep(2)
    assert "memory_alarm" in await kinds(api, "diagnosis/shop/orders", auth=ann)


def test_a_suggested_command_keeps_names_as_text():
    words = shlex.split(command("peek", "-$(reboot) '; x", vhost="a b").strip("`"))
    assert words == ["leveret", "ctl", "peek", "--vhost=a b", "--", "-$(reboot) '; x"]


def test_every_kind_of_finding_is_documented_and_tested():
    def text_of(folder):
        return "".join(path.read_text() for path in (ROOT / folder).rglob("*.py"))

    made = set(re.findall(r'"(\w+)",\s+Severity\.', text_of("broker")))
    documented = re.findall(
        r"^\| `(\w+)` \| (?:problem|risk)", (DOCS / "diagnosis.md").read_text(), re.M
    )
    assert made == set(documented)
    assert made - set(re.findall(r'"(\w+)"', text_of("tests"))) == set()
