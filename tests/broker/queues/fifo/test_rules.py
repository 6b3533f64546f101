"""Arguments and policies, and what follows from them."""

import pytest
import trio

from broker.catalog.records import QueueRecord
from broker.formats.tables import canonical
from broker.model.errors import (
    InvalidRequestError,
)
from broker.queues.arguments import check_declaration
from broker.queues.fifo.precedence import rules_of
from broker.queues.fifo.rules import RetryRule
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from tests.broker.queues.fifo.support import declare_exchange, fetch, set_policy, to


def record(kind, arguments):
    table = {f"x-{key}": value for key, value in arguments.items()}
    return QueueRecord("/", "q", kind, arguments=canonical(table))


@pytest.mark.parametrize(
    ("kind", "key", "argument", "policy", "rule", "expected"),
    [
        ("quorum", "max-length", 5, 3, "max_length", 3),
        ("quorum", "max-length", 0, 3, "max_length", 0),
        ("classic", "message-ttl", 2**40, 2**35, "message_ttl_ms", 2**35),
        ("quorum", "consumer-timeout", 10, 20, "consumer_timeout_ms", 10),
        ("quorum", "dead-letter-exchange", "", "dlx", "dead_letter_exchange", ""),
        ("classic", "overflow", "drop-head", "reject-publish", "overflow", "drop-head"),
        ("quorum", "overflow", "drop-head", "reject-publish", "overflow", "reject-publish"),
        ("quorum", "delivery-limit", -1, 50, "delivery_limit", 50),
        ("quorum", "delivery-limit", -1, -1, "delivery_limit", None),
    ],
)
def test_precedence_is_rabbitmqs(kind, key, argument, policy, rule, expected):
    assert getattr(rules_of(record(kind, {key: argument}), {key: policy}), rule) == expected


@pytest.mark.parametrize(("argument", "policy"), [(0, 500), (500, 0), (-1, 500), ("soon", 500)])
def test_an_odd_consumer_timeout_is_accepted_and_hides_no_real_one(argument, policy):
    check_declaration(queue := record("quorum", {"consumer-timeout": argument}))
    assert rules_of(queue, {"consumer-timeout": policy}).consumer_timeout_ms == 500


def test_delayed_retry_needs_a_minimum_which_is_also_its_default_maximum():
    queue = record("quorum", {"delayed-retry-type": "all"})
    assert rules_of(queue, {}).retry is None
    assert rules_of(queue, {"delayed-retry-min": 7}).retry == RetryRule("all", 7, 7)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("delayed-retry-type", "sometimes"),
        ("delayed-retry-min", "1s"),
        ("cache-ttl", 0),
        ("message-deduplication", "true"),
        ("cache-size", 10**9),
        ("cache-ttl", 1.5),
        ("max-length", True),
    ],
)
def test_a_bad_argument_is_named(key, value):
    with pytest.raises(InvalidRequestError, match=f"invalid arg 'x-{key}' for queue"):
        check_declaration(record("quorum", {key: value}))


@story()
async def test_a_policy_reaches_every_queue_at_once_and_ends_when_deleted(cluster):
    (node,) = await cluster.start(1)
    names = [f"q{number}" for number in range(60)]
    for name in names:
        await node.declare(name, "classic")
    await node.publish("q0", b"old", b"new")
    await set_policy(node, "^q", max_length=1)
    assert await node.drain("q0") == [b"new"]
    replicas = [cluster.replicas(name)[node] for name in names]
    assert all(replica.machine.state.rules.max_length == 1 for replica in replicas)

    last_index = replicas[1].log.last_index
    await node.declare("unrelated")
    await set_policy(node, "^q", max_length=1, queue_type="classic")
    assert replicas[1].log.last_index == last_index

    await set_policy(node, "^q")
    await node.publish("q0", b"a", b"b")
    assert await node.drain("q0") == [b"a", b"b"]


@story()
async def test_a_policy_set_while_a_queue_has_no_leader_is_followed_by_the_next(cluster):
    n1, *_ = await cluster.start(5)
    await n1.declare("jobs", quorum_initial_group_size=2)
    await n1.publish("jobs", b"old", b"new")
    leader = await cluster.leader("jobs")
    leader.crash()
    await set_policy(other := cluster.others(leader)[0], "jobs", max_length=1)
    leader.start()
    await cluster.ready()
    assert await other.drain("jobs") == [b"new"]


@story()
async def test_an_alternate_exchange_from_a_policy_yields_to_the_argument(cluster):
    (node,) = await cluster.start(1)
    async with node.client() as client:
        for name in ("by-policy", "by-argument"):
            await node.declare(name)
            await declare_exchange(client, name, "fanout", [name])
        await declare_exchange(client, "x.plain", "direct")
        await declare_exchange(client, "x.own", "direct", alternate_exchange="by-argument")
    await node.publish("key", b"before", exchange="x.plain")
    await set_policy(node, r"^x\.", alternate_exchange="by-policy")
    await node.publish("key", b"plain", exchange="x.plain")
    await node.publish("key", b"own", exchange="x.own")
    assert [await node.drain("by-policy"), await node.drain("by-argument")] == [
        [b"plain"],
        [b"own"],
    ]


@story()
async def test_a_ttl_beyond_32_bits_is_kept_to(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs", message_ttl=2**32 + 5000)
    await node.publish("jobs", b"first", b"second", expiration=str(2**33))
    node.clock_offset_ms = 2**32
    async with node.client() as client:
        client.channel.basic_ack((await fetch(client, "jobs")).tag)
        await client.pause(6)
        assert await fetch(client, "jobs") is None


@story()
async def test_a_resend_after_a_failover_is_stored_once(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("jobs", message_deduplication=True, cache_ttl=60_000)
    await n1.publish("jobs", b"by id", message_id="1")
    await n1.publish("jobs", b"by header", message_id="1", headers={"x-deduplication-header": 2})
    leader = await cluster.leader("jobs")
    leader.crash()
    node = await cluster.leader("jobs", but=leader)
    await node.publish("jobs", b"repeat", message_id="1")
    await node.publish("jobs", b"repeat", headers={"x-deduplication-header": 2})
    await node.publish("jobs", b"no key", b"no key")
    assert await node.drain("jobs") == [b"by id", b"by header", b"no key", b"no key"]

    await trio.sleep(60)
    await node.publish("jobs", b"forgotten", message_id="1")
    assert await node.drain("jobs") == [b"forgotten"]


@story()
async def test_a_retry_loop_is_not_taken_for_a_duplicate(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs", message_deduplication=True, **to("wait"))
    await node.declare("wait", message_ttl=100, **to("jobs"))
    await node.publish("jobs", b"m", message_id="1")
    async with node.client() as client:
        for _ in range(3):
            client.channel.basic_reject((await fetch(client, "jobs")).tag, requeue=False)
            await client.pause(1)
    assert await node.drain("jobs") == [b"m"]


@story()
async def test_a_fanout_is_nacked_when_one_queue_refuses_and_the_others_keep_their_copy(cluster):
    (node,) = await cluster.start(1)
    await node.declare("small", max_length=2, overflow="reject-publish")
    await node.declare("large", "classic")
    async with node.client() as client:
        await declare_exchange(client, "all", "fanout", ["small", "large"])
        publisher = await Publisher.on(client)
        publisher.send("", b"1", b"2", b"3", b"4", exchange="all")
        await publisher.answered()
    assert (publisher.acked, publisher.nacked) == ([1, 2], [3, 4])
    assert await node.drain("small") == [b"1", b"2"]
    assert await node.drain("large") == [b"1", b"2", b"3", b"4"]


@story()
async def test_a_consistent_hash_exchange_keeps_each_key_on_one_queue_from_any_node(cluster):
    nodes = await cluster.start(3)
    for name in ("a", "b"):
        await nodes[0].declare(name)
    async with nodes[0].client() as client:
        await declare_exchange(client, "shards", "x-consistent-hash", ["a", "b"], key="1")
    keys = [b"%d" % number for number in range(30)]
    for node in nodes:
        async with node.client() as client:
            publisher = await Publisher.on(client)
            for key in keys:
                publisher.send(key.decode(), key, exchange="shards")
            await publisher.confirmed()
    a, b = await nodes[0].drain("a"), await nodes[0].drain("b")
    assert sorted(a + b) == sorted(keys * 3)
    assert a and b and not set(a) & set(b)


@story()
async def test_a_classic_queue_with_more_members_keeps_transient_messages_through_a_restart(
    cluster,
):
    n1, *_ = nodes = await cluster.start(3)
    await n1.declare("jobs", "classic")
    await set_policy(n1, "jobs", ha_mode="all")
    await n1.publish("jobs", b"transient", delivery_mode=1)
    await cluster.until(lambda: len(cluster.replicas("jobs")[n1].core.config.voters) == len(nodes))
    n1.restart()
    await cluster.ready()
    await set_policy(n1, "jobs", ha_mode="nodes", ha_params=["n1"])
    await cluster.until(lambda: list(cluster.replicas("jobs")) == [n1])
    assert await n1.drain("jobs") == [b"transient"]


@story()
async def test_browsing_shows_the_order_of_delivery_and_takes_nothing(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs")
    await node.publish("jobs", b"a", b"b", b"c")
    async with node.client() as client:
        await fetch(client, "jobs")
        await node.publish("jobs", b"urgent", priority=9)
        await node.publish("jobs", b"d")
        await client.close()
    replica = cluster.replicas("jobs")[node]

    def peek(skip, count, max_bytes=1000):
        found = replica.machine.peek(skip, count, max_bytes, replica.operations_at)
        return [(body, redelivered) for (_, _, body), redelivered in found]

    assert peek(0, 2) == peek(0, 9, max_bytes=15) == [(b"a", True), (b"urgent", False)]
    assert peek(3, 9) == [(b"c", False), (b"d", False)]
    assert await node.drain("jobs") == [b"a", b"urgent", b"b", b"c", b"d"]


@story()
async def test_dead_letters_without_a_target_fill_their_queue_and_outlive_its_leader(cluster):
    n1, *_ = await cluster.start(3)
    strategy = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    await n1.declare("jobs", message_ttl=1, max_length=2, **strategy, **to("late"))
    await n1.publish("jobs", b"a", b"b")
    await trio.sleep(1)
    (leader := await cluster.leader("jobs")).crash()
    node = await cluster.leader("jobs", but=leader)
    await trio.sleep(10)
    async with node.client() as client:
        (publisher := await Publisher.on(client)).send("jobs", b"refused")
        await publisher.answered()
    assert publisher.nacked == [1]

    await node.declare("late")
    await trio.sleep(2)
    await node.publish("jobs", b"c", b"d")
    await trio.sleep(1)
    assert await node.drain("late") == [b"a", b"b", b"c", b"d"]
