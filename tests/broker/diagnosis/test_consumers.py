"""Consumers that sit on their prefetch."""

import shlex
from urllib.parse import quote

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings, kinds, the_finding
from tests.broker.http.support import Api

JOBS = "diagnosis/%2F/jobs"


@story()
async def test_a_stalled_consumer_is_named_from_any_node_and_the_advice_frees_it(cluster):
    n1, n2, n3 = await cluster.start(3, workers=2)
    api = Api(n1)
    Api(n2), Api(n3)
    await n1.declare("jobs")
    await n1.publish("jobs", *[b"job"] * 9)
    async with n2.client() as first, n2.client() as second, n3.client() as working:
        for client, tag in ((first, "stuck-1"), (second, "stuck-2")):
            await (await Consumer.on(client, "jobs", 2, consumer_tag=tag)).received(2)
        worker = await Consumer.on(working, "jobs", 1, consumer_tag="working")
        await trio.sleep(2)
        assert await findings(api, JOBS) == []
        await worker.ack_all()
        await trio.sleep(1.1)

        found = await findings(api, JOBS)
        assert sorted(each["consumer_tag"] for each in found) == ["stuck-1", "stuck-2"]
        connections = {each["name"] for each in await api.get("connections")}
        for each in found:
            assert (each["vhost"], each["queue"], each["node"]) == ("/", "jobs", "n2")
            assert each["connection"] in connections and each["connection"] in each["what"]
            assert "prefetch of 2 messages and has settled nothing for 3 s" in each["what"]
            assert "3 more are waiting" in each["why"]
        assert await findings(api) == []  # The whole cluster is given more patience.
        await trio.sleep(30)
        assert await kinds(api) == ["consumer_stalled"] * 3

        *_, name, _ = shlex.split(found[0]["advice"].split("`")[1])
        await api.ok("DELETE", f"connections/{quote(name, safe='')}")
        await trio.sleep(2)
        assert found[0]["consumer_tag"] not in str(await findings(api, JOBS))


@pytest.mark.parametrize("kind", ["classic", "stream"])
@story()
async def test_a_full_prefetch_counts_only_while_messages_wait(cluster, kind):
    [node] = await cluster.start(1)
    await node.declare("jobs", kind)
    async with node.client() as client:
        consumer = await Consumer.on(client, "jobs", 2)
        await node.publish("jobs", b"1", b"2")
        await consumer.received(2)
        await trio.sleep(4)
        assert await findings(Api(node), JOBS) == []
        await node.publish("jobs", b"3")
        finding = await the_finding(Api(node), "consumer_stalled", JOBS)
        assert "1 more is waiting" in finding["why"]


@story()
async def test_every_consumer_of_a_full_shared_prefetch_is_named(cluster):
    [node] = await cluster.start(1)
    await node.declare("jobs", "classic")
    await node.publish("jobs", *[b"job"] * 10)
    async with node.client() as client:
        await client.call(client.channel.basic_qos, prefetch_count=3, global_qos=True)
        for tag in range(25):
            await Consumer.on(client, "jobs", consumer_tag=str(tag))
        await trio.sleep(31)
        found = await findings(Api(node), JOBS)
        assert {each["consumer_tag"] for each in found} == {*map(str, range(25))}
        assert all("its channel's prefetch of 3 is full" in each["what"] for each in found)
        whole = await Api(node).get("diagnosis")
        assert (len(whole["findings"]), whole["omitted"]) == (20, {"consumer_stalled": 5})
        assert whole["summary"] == "Examined 1 node and 1 queue, and found 25 problems."
