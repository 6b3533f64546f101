"""Addresses, credit, outcomes and the core's features, as an AMQP 1.0 client meets them."""

import pytest
import trio

from broker.formats.amqp10 import Symbol, described, uint
from broker.formats.amqp10_message import ANNOTATIONS, APPLICATION, DATA, HEADER, PROPERTIES
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.outgoing import ConsumingLink
from broker.protocols.amqp10.session_output import SessionOutput
from broker.queues.fifo import annotations
from broker.queues.fifo.runs import POSITION_BITS
from chaos.amqp10_client import durable
from chaos.client import ConnectionLost
from chaos.sim.story import story
from tests.broker.http.support import Api
from tests.broker.http.test_rabbitmq_metrics import PORT, scrape
from tests.broker.protocols.amqp10.support import JOBS, bodies, condition_of, connect, fill, start

BODY = described(DATA, b"body")


def annotated(**values):
    names = {Symbol(name.replace("_", "-")): value for name, value in values.items()}
    return described(ANNOTATIONS, names)


@story()
async def test_addresses_of_version_1_declare_bind_and_route_by_the_subject(cluster):
    await start(cluster)
    async with connect(cluster) as client:
        topic = await client.receiver("/topic/eu.*", 9)
        by_subject = await client.sender("/exchange/amq.topic")
        for subject, outcome in ("eu.new", p.Accepted()), ("us.new", p.Released()):
            message = described(PROPERTIES, [None, None, None, subject]) + BODY
            assert await client.outcome_of(by_subject, message) == outcome
        await fill(client, b"key", address="/exchange/amq.topic/eu.old")
        assert bodies(await client.take(topic, 2)) == [b"body", b"key"]

        await fill(client, b"1", address="/queue/fresh")
        await fill(client, b"2", address="fresh")
        got = await client.take(await client.receiver("/amq/queue/fresh", 2), 2)
        assert bodies(got) == [b"1", b"2"]


@story()
async def test_a_dynamic_queue_ends_with_its_link(cluster):
    await start(cluster)
    async with connect(cluster) as client:
        link = await client.receiver(p.Source(dynamic=True), 1)
        await fill(client, b"hello", address=(address := link.answer.source.address))
        assert bodies(await client.take(link)) == [b"hello"]
        await client.detach(link)
        assert (await client.manage("GET", address))[0] == 404


@story()
async def test_a_direct_reply_crosses_nodes_until_its_link_is_gone(cluster):
    await start(cluster, 3)
    source = p.Source(dynamic=True, capabilities=("rabbitmq:volatile-queue",))
    async with connect(cluster, 1) as caller, connect(cluster, 2) as responder:
        replies = await caller.receiver(source, 5, snd_settle_mode=p.SETTLED)
        await caller.pause(0.1)
        address = replies.answer.source.address
        reply = described(PROPERTIES, [None, None, address]) + BODY
        assert await responder.outcome_of(await responder.sender(None), reply) == p.Accepted()
        assert bodies(await caller.take(replies)) == [b"body"]
        assert (await responder.manage("GET", address))[0] == 200
        await caller.detach(replies)
        assert (await responder.manage("GET", address))[0] == 404


@story()
async def test_the_anonymous_relay_rejects_a_bad_address_and_goes_on(cluster):
    node = await start(cluster)
    async with connect(cluster) as client:
        link = await client.sender(None)
        targets = [JOBS, None, "/exchanges/missing/k", "/queues/%", "/queues/missing", JOBS]
        for to in targets:
            client.publish(link, described(PROPERTIES, [None, None, to]) + BODY)
        await client.until(lambda: len(client.outcomes) == len(targets), "outcomes")
        names = [client.outcomes[number].NAME for number in range(len(targets))]
    assert names == ["accepted", "rejected", "rejected", "rejected", "released", "accepted"]
    assert await node.drain("jobs") == [b"body"] * 2


@story()
async def test_an_aborted_message_is_not_stored_and_costs_no_credit(cluster):
    node = await start(cluster)
    async with connect(cluster) as client:
        link = await client.sender(JOBS)
        credit = link.credit
        client.send(p.Transfer(link.handle, client.take_id(link), b"t", more=True), BODY[:5])
        client.send(p.Transfer(link.handle, aborted=True))
        await client.until(lambda: link.credit == credit, "credit")
        assert await client.outcome_of(link, durable(b"whole")) == p.Accepted()
    assert await node.drain("jobs") == [b"whole"]


@story()
async def test_a_slow_queue_withholds_credit_from_its_own_link_only(cluster):
    n1, n2, n3 = await cluster.start(3, silence_timeout_s=60)
    await n1.declare("jobs")
    await n1.declare("quick", "classic")
    async with connect(cluster) as client:
        slow, quick = await client.sender(JOBS), await client.sender("/queues/quick")
        n2.hang_disk(), n3.hang_disk()
        sent = 0
        while slow.credit and sent < 400:
            for _ in range(slow.credit):
                sent = 1 + client.publish(slow, durable(bytes(32 << 10)))
            await client.pause(0.2)
        assert (slow.credit, client.outcomes) == (0, {})
        for _ in range(200):  # More than its first credit.
            assert await client.outcome_of(quick, BODY) == p.Accepted()

        n2.release_disk(), n3.release_disk()
        await client.until(lambda: slow.credit and len(client.outcomes) == sent, "the slow queue")
        assert {outcome.NAME for outcome in client.outcomes.values()} == {"accepted"}


@story()
async def test_an_alarm_holds_back_a_sender_while_its_connection_still_receives(cluster):
    node = await start(cluster)
    await node.publish("jobs", b"old")
    async with connect(cluster) as client:
        sender = await client.sender(JOBS)
        node.memory_used_bytes, receiver = 1 << 50, await client.receiver(JOBS, 0)
        await trio.sleep(1)
        client.publish(sender, durable(b"new"))
        client.grant(receiver, 2)
        await client.pause(3)
        assert (bodies(receiver.messages), client.outcomes) == ([b"old"], {})
        node.memory_used_bytes = 0
        assert bodies(await client.take(receiver, 2)) == [b"old", b"new"]


@story()
async def test_a_sessions_window_paces_frames_and_an_echo_tells_what_is_available(cluster):
    node = await start(cluster)
    await node.publish("jobs", large := bytes(10_000), b"small", b"left")
    async with connect(cluster, window=2) as client:
        link = await client.receiver(JOBS, 2)
        await client.pause(1)
        assert not link.messages and link.assembly.is_open
        client.grant(link, 2)
        assert bodies(await client.take(link, 2)) == [large, b"small"]
        client.grant(link, 0, echo=True)
        await client.until(lambda: link.flows, "the echo")
    assert (link.flows[0].delivery_count, link.flows[0].available) == (2, 1)


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_a_drain_ends_where_the_messages_do(cluster, kind):
    node = await start(cluster, 3, kind)
    await node.publish("jobs", b"1", b"2", b"3")
    source = p.Source(JOBS, filter={"rabbitmq:stream-offset-spec": "first"})  # A queue ignores it.
    async with connect(cluster, 2) as client:
        link = await client.receiver(source, 0)
        for credit, expected in (2, [b"1", b"2"]), (5, [b"3"]), (5, []):
            await client.drain(link, credit)
            assert bodies(await client.take(link, len(link.messages))) == expected
        assert (link.delivery_count, link.credit) == (12, 0)


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_a_drain_that_lowers_the_credit_holds_at_once(cluster, kind, monkeypatch):
    answer_flow = ConsumingLink._answer_flow

    async def answer_late(link, flow):  # Its task may start after the next deliveries.
        await trio.sleep(0.5)
        await answer_flow(link, flow)

    monkeypatch.setattr(ConsumingLink, "_answer_flow", answer_late)
    node = await start(cluster, 1, kind)
    await node.publish("jobs", *[b"job"] * 9)
    source = p.Source(JOBS, filter={"rabbitmq:stream-offset-spec": "first"})
    async with connect(cluster) as client:
        link = await client.receiver(source, 5)
        await client.drain(link, 1)
        assert (len(link.messages), link.flows[0].delivery_count) == (1, 1)


@story()
async def test_one_unsettled_delivery_does_not_keep_the_ids_of_later_links(cluster, monkeypatch):
    outputs, transfer = set(), SessionOutput.transfer

    def note_output(output, *arguments):
        outputs.add(output)
        transfer(output, *arguments)

    monkeypatch.setattr(SessionOutput, "transfer", note_output)
    node = await start(cluster)
    await node.declare("other")
    await node.publish("other", *[b"%d" % number for number in range(22)])
    await node.publish("jobs", large := bytes(2000))
    async with connect(cluster) as client:
        other = await client.receiver("/queues/other", 0)
        for number in range(20):  # The refused message takes a number, and no id.
            picky = await client.receiver(JOBS, 1, max_message_size=1000)
            await condition_of(client, picky)
            client.grant(other, 1)
            await client.take(other)
            if number not in (0, 10):
                client.settle(number, number, p.Accepted())
        [output] = outputs
        assert len(output._offsets) <= 6
        client.settle(1, 9, p.Accepted())
        client.settle(10, 10, p.Accepted())
        await client.detach(other)
    assert (await node.drain("jobs"), await node.drain("other")) == ([large], [b"0", b"20", b"21"])


@story()
async def test_a_range_of_outcomes_spares_a_message_that_was_too_large_for_its_link(cluster):
    node = await start(cluster)
    await node.declare("other")
    await node.publish("other", b"1", b"2")
    await node.publish("jobs", large := bytes(2000))
    async with connect(cluster) as client:
        other = await client.receiver("/queues/other", 1)
        await client.take(other)
        picky = await client.receiver(JOBS, 1, max_message_size=1000)
        assert await condition_of(client, picky) == "amqp:link:message-size-exceeded"
        client.grant(other, 1)
        assert (await client.take(other))[0].id == 1
        client.settle(0, 1, p.Accepted())
        await client.detach(other)
    assert (await node.drain("jobs"), await node.drain("other")) == ([large], [])


@story()
async def test_annotations_outlive_the_leader_and_reach_the_dead_letter(cluster):
    node = await start(cluster, 3, dead_letter_exchange="", dead_letter_routing_key="dead")
    await node.declare("dead")
    await node.publish("jobs", b"job")
    async with connect(cluster, 1) as client:
        link = await client.receiver(JOBS, 1)
        await client.take(link)
        client.settle(0, 0, p.Modified(True, False, {"x-opt-first": 1}))
        await client.detach(link)
        (leader := await cluster.leader("jobs")).crash()
    await cluster.leader("jobs", but=leader)
    async with connect(cluster, 1 + (cluster.nodes[1] is leader)) as client:
        [again] = await client.take(await client.receiver(JOBS, 1))
        assert (again.sections[ANNOTATIONS]["x-opt-first"], again.sections[HEADER][4]) == (1, 1)
        client.settle(0, 0, p.Modified(False, True, {"x-opt-why": "bad"}))
        [dead] = await client.take(await client.receiver("/queues/dead", 1))
    assert {"x-opt-first": 1, "x-opt-why": "bad"}.items() <= dead.sections[ANNOTATIONS].items()


def test_replicas_keep_the_same_annotations_whenever_they_forgot_dead_entries(monkeypatch):
    monkeypatch.setattr(annotations, "MAX_QUEUE_BYTES", 3000)
    tidy, lazy = replicas = annotations.AddedAnnotations(), annotations.AddedAnnotations()
    for entry in range(1, 60):
        live = [each for each in range(1, entry + 1) if each % 3 or each == entry]
        for replica in replicas:
            replica.add(entry << POSITION_BITS, 1, {"x-a": b"A"})
            if replica.size_bytes > 3000:
                replica.shrink(iter(live))
        tidy.keep_only(iter(live))
    lazy.keep_only(iter(live))
    assert tidy == lazy and 59 in tidy.by_entry and 0 < tidy.size_bytes <= 3000


@story()
async def test_the_receiver_with_the_higher_priority_is_served_while_it_has_credit(cluster):
    node = await start(cluster)
    async with connect(cluster) as client:
        low = await client.receiver(JOBS, 9)
        high = await client.receiver(JOBS, 2, properties={"rabbitmq:priority": 5})
        await client.pause(0.5)
        await node.publish("jobs", b"1", b"2", b"3")
        await client.pause(0.5)
    assert (bodies(high.messages), bodies(low.messages)) == ([b"1", b"2"], [b"3"])


@story()
async def test_ttl_delays_and_de_duplication_read_an_amqp_10_message(cluster):
    node = await start(cluster, message_deduplication=True)
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    async with connect(cluster) as client:
        assert (await client.manage("PUT", "/exchanges/later", delayed))[0] == 204
        await client.manage("POST", "/bindings", {"source": "later", "destination_queue": "jobs"})
        direct, later = await client.sender(JOBS), await client.sender("/exchanges/later")
        keyed = annotated(x_deduplication_header="k") + described(DATA, b"once")
        for link, message in [
            (direct, described(HEADER, [True, None, uint(500)]) + described(DATA, b"expires")),
            (direct, keyed),
            (direct, keyed),
            (later, described(APPLICATION, {"x-delay": 5000}) + described(DATA, b"property")),
            (later, annotated(x_delay=6000) + described(DATA, b"annotation")),
        ]:
            assert await client.outcome_of(link, message) is not None
    await trio.sleep(1)
    assert await node.drain("jobs") == [b"once"]
    await trio.sleep(6)
    assert await node.drain("jobs") == [b"property", b"annotation"]


@story()
async def test_a_stream_is_filtered_by_the_filter_value(cluster):
    await start(cluster, kind="stream")
    wanted = {"rabbitmq:stream-offset-spec": "first", "rabbitmq:stream-filter": ["red", "tan"]}
    async with connect(cluster) as client:
        link = await client.sender(JOBS)
        for colour in ("red", "blue", "tan"):
            message = annotated(x_stream_filter_value=colour) + described(DATA, colour.encode())
            await client.outcome_of(link, message)
        link = await client.receiver(p.Source(JOBS, filter=wanted), 0)
        await client.drain(link, 9)
    assert bodies(link.messages) == [b"red", b"tan"]


@story()
async def test_a_consumer_timeout_detaches_only_its_link(cluster):
    node = await start(cluster, consumer_timeout=60_000)
    await node.publish("jobs", b"job")
    async with connect(cluster) as client:
        link = await client.receiver(JOBS, 1)
        await client.pause(130)
        assert await condition_of(client, link) == "amqp:precondition-failed"
        assert bodies(await client.take(await client.receiver(JOBS, 1))) == [b"job"]


@story()
async def test_sessions_and_links_are_listed_and_counted(cluster):
    await start(cluster, 3, settings={"prometheus_port": PORT})
    api, _, serving = map(Api, cluster.nodes)
    async with connect(cluster, 2) as client:
        await fill(client, b"job")
        await client.take(await client.receiver(JOBS, 5))
        [connection], [session] = await api.get("connections"), await api.get("sessions")
        [consumer] = await api.get("consumers")
        metrics = await scrape(serving)
    counted = [metrics[f"global_{name}", "amqp10"] for name in ("publishers", "consumers")]
    assert [*counted, metrics["connections",], metrics["channels",]] == [1] * 4
    assert (connection["protocol"], connection["container_id"]) == ("AMQP 1-0", "chaos")
    [incoming], [outgoing] = session["incoming_links"], session["outgoing_links"]
    assert (incoming["target_address"], incoming["delivery_count"]) == (JOBS, 1)
    assert (outgoing["queue_name"], outgoing["credit"]) == (consumer["queue"]["name"], 4)
    assert session["outgoing_unsettled_deliveries"] == 1


@story()
async def test_a_check_of_the_catalog_does_not_hold_for_messages_that_come_after_it(cluster):
    n1, _, _ = await cluster.start(3, silence_timeout_s=60)
    with pytest.raises(ConnectionLost, match="cannot reach a majority"):
        async with connect(cluster) as client:
            link = await client.sender("/exchanges/amq.direct/k")
            client.send(p.Transfer(link.handle, client.take_id(link), b"t", aborted=True))
            assert await client.outcome_of(link, BODY) == p.Released()
            cluster.isolate(n1)
            await trio.sleep(3)  # The majority may have added a binding meanwhile.
            assert await client.outcome_of(link, BODY) != p.Released()


def test_a_message_keeps_its_newest_annotations():
    added = annotations.AddedAnnotations()
    for number in range(40):
        added.add(1, 3, {f"x-{number}": b"A"})
    assert list(added.by_entry[0][2]) == [f"x-{number}" for number in range(8, 40)]
    added.add(2, 1, large := {"x-large": bytes(4089)})
    assert [len(each) for each in added.by_entry[0].values()] == [32, 1, 32]
    assert added.by_entry[0][2] == large
    added.keep_only(iter([]))
    assert added.size_bytes == 0
