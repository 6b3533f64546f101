"""What a STOMP client can rely on, beyond the contract that RabbitMQ keeps too."""

import pytest
import trio

from broker.protocols.stomp.options import StompOptions
from broker.protocols.stomp.sending import Receipts
from chaos.sim.cluster import LOGIN
from chaos.sim.story import story
from chaos.workloads.stomp import StompTraffic
from tests.broker.http.support import Api
from tests.broker.protocols.stomp.support import CONNECT, RawClient, frame, start, summary
from tests.sim.test_planted_bugs import assert_caught

JOBS = "/amq/queue/jobs"


def send(body, destination=JOBS, **headers):
    return frame("SEND", body.encode(), destination=destination, **headers)


@story()
async def test_no_receipt_comes_while_the_queue_has_no_majority(cluster):
    node = await start(cluster, 3, partition_handling="autoheal")
    client = await RawClient.open(cluster)
    cluster.isolate(node)
    assert await client.exchange(send("1", receipt="safe"), quiet_s=2) == []
    cluster.heal()
    assert summary(await client.exchange(quiet_s=10)) == ["safe"]
    assert await node.drain("jobs") == [b"1"]


@story()
async def test_a_refused_message_gets_an_error_that_names_its_receipt(cluster):
    node = await start(cluster)
    await node.declare("full", "classic", max_length=1, overflow="reject-publish")
    client, full = await RawClient.open(cluster), "/amq/queue/full"
    got = await client.exchange(
        *(send(n, full, receipt=n) for n in "12"), frame("DISCONNECT", receipt=3)
    )
    assert summary(got) == ["1", "Message refused"]
    assert (got[1].headers["receipt-id"], client.has_ended) == ("2", True)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (b"SEND\nno colon\n\n\0", "Invalid frame"),
        (b"SEND\ncontent-length:2001\n\n", "precondition_failed"),
        (frame("HELLO"), "Bad command"),
        (send("2", "/exchange/missing", receipt="bad"), "not_found"),
        (send("2", user_id="another", receipt="bad"), "precondition_failed"),
    ],
    ids=["malformed", "large", "command", "exchange", "user"],
)
@story()
async def test_a_bad_frame_closes_only_its_connection_and_after_the_earlier_ones(
    cluster, bad, error
):
    node = await start(cluster, max_message_bytes=2000)
    client, bystander = await RawClient.open(cluster), await RawClient.open(cluster)
    got = await client.exchange(send("1", receipt="ok"), bad, send("3", receipt="late"))
    assert (summary(got), client.has_ended) == (["ok", error], True)
    assert got[1].headers.get("receipt-id") == ("bad" if b"receipt" in bad else None)
    assert summary(await bystander.exchange(send("4", receipt="ok"))) == ["ok"]
    assert await node.drain("jobs") == [b"1", b"4"]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (frame("UNSUBSCRIBE", id="none"), "No subscription found"),
        (frame("ACK", id="made-up"), "Invalid header"),
        (frame("ABORT", transaction="none"), "Bad transaction"),
        (send("x", "/queue/a/b"), "Invalid destination"),
        (send("x", priority="high"), "Invalid header"),
        (send("x", "/queue/caf\udce9"), "Invalid destination"),
        (send("x", "/exchange/caf\udce9"), "Invalid destination"),
        (frame("SUBSCRIBE", destination="/topic/caf\udce9", id=1), "Invalid destination"),
        (frame("SUBSCRIBE", destination="/topic/a", id=1, x_queue_name="\udce9"), "Invalid header"),
        (frame("SUBSCRIBE", destination="/topic/a", durable="true"), "Missing header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@story()
async def test_a_frame_without_effect_is_refused_and_the_connection_stays(cluster, bad, error):
    node = await start(cluster)
    client = await RawClient.open(cluster)
    assert summary(await client.exchange(bad, send("1", receipt="ok"))) == [error, "ok"]
    assert await node.drain("jobs") == [b"1"]


@story()
async def test_one_bad_frame_keeps_its_whole_transaction_from_taking_effect(cluster):
    node = await start(cluster)
    client, within = await RawClient.open(cluster), {"transaction": "t"}
    got = await client.exchange(
        frame("BEGIN", **within),
        send("1", **within),
        send("2", "/nowhere/x", **within),
        frame("COMMIT", receipt="done", **within),
    )
    assert (summary(got), await node.drain("jobs")) == (["Unknown destination"], [])
    assert node.parts.memory.transactions.used_bytes == 0


@pytest.mark.parametrize(("end", "receipts"), [("COMMIT", ["1", "end"]), ("ABORT", ["end"])])
@story()
async def test_a_send_in_a_transaction_gets_its_receipt_only_once_it_is_stored(
    cluster, end, receipts
):
    node = await start(cluster)
    client, within = await RawClient.open(cluster), {"transaction": "t"}
    assert await client.exchange(frame("BEGIN", **within), send("1", receipt=1, **within)) == []
    assert summary(await client.exchange(frame(end, receipt="end", **within))) == receipts
    assert await node.drain("jobs") == [b"1"] * (end == "COMMIT")


@story()
async def test_a_send_reaches_the_queue_that_it_declares_without_line_breaks(cluster):
    node = await start(cluster)
    client = await RawClient.open(cluster)
    assert summary(await client.exchange(send("1", "/queue/new\r\n", receipt="ok"))) == ["ok"]
    assert await node.drain("new") == [b"1"]


@pytest.mark.parametrize("header", ["login", "host", "client-id"])
@story()
async def test_a_connect_that_is_not_utf_8_disturbs_nobody(cluster, header):
    api = Api(await start(cluster))
    client = await RawClient.open(cluster, connect=None)
    [answer] = await client.exchange(CONNECT.replace(b"\n", f"\n{header}:".encode() + b"\xe9\n", 1))
    assert answer.headers.get("message") == (None if header == "client-id" else "Bad CONNECT")
    await trio.sleep(70)
    assert len(await api.get("connections")) == (header == "client-id")
    assert await api.get("audit")


@story()
async def test_an_acknowledgement_in_a_transaction_counts_only_once_committed(cluster):
    node = await start(cluster)
    await node.publish("jobs", b"1", b"2")
    client = await RawClient.open(cluster)
    got = await client.exchange(frame("SUBSCRIBE", destination=JOBS, id=1, ack="client-individual"))
    for message, end in zip(got, ("ABORT", "COMMIT"), strict=True):
        ack = frame("ACK", id=message.headers["ack"], transaction="t")
        await client.exchange(frame("BEGIN", transaction="t"), ack, frame(end, transaction="t"))
    assert summary(await client.exchange(frame("DISCONNECT", receipt="bye"))) == ["bye"]
    assert await node.drain("jobs") == [b"1"]


@story()
async def test_a_transaction_is_held_to_the_memory_budget(cluster):
    node = await start(cluster, memory_limit_bytes=128 << 20)
    node.parts.memory.transactions.limit_bytes = 1 << 20
    client, large = await RawClient.open(cluster), send("x" * 400_000, transaction="t")
    [error] = await client.exchange(frame("BEGIN", transaction="t"), large, large)
    assert b"a transaction may take at most" in error.body
    assert node.parts.memory.transactions.used_bytes == 0


@story()
async def test_a_cumulative_ack_leaves_the_messages_of_other_subscriptions(cluster):
    node = await start(cluster)
    await node.declare("other")
    await node.publish("other", b"other")
    await node.publish("jobs", b"1", b"2", b"3")
    client = await RawClient.open(cluster)
    await client.exchange(frame("SUBSCRIBE", destination="/amq/queue/other", id=0, ack="client"))
    got = await client.exchange(frame("SUBSCRIBE", destination=JOBS, id=1, ack="client"))
    await client.exchange(
        frame("UNSUBSCRIBE", id=1), frame("ACK", id=got[1].headers["ack"]), frame("DISCONNECT")
    )
    assert (await node.drain("jobs"), await node.drain("other")) == ([b"3"], [b"other"])


@story()
async def test_a_send_declares_its_queue_again_after_a_deletion(cluster):
    node = await start(cluster)
    client = await RawClient.open(cluster)
    await client.exchange(send("1", "/queue/new"))
    await node.delete("new")
    assert summary(await client.exchange(send("2", "/queue/new", receipt="ok"))) == ["ok"]
    assert await node.drain("new") == [b"2"]


@story()
async def test_a_failed_subscription_leaves_no_queue_and_a_deleted_queue_is_reported(cluster):
    node = await start(cluster)
    client, durable = await RawClient.open(cluster), {"durable": "true", "auto_delete": "false"}
    await client.exchange(frame("SUBSCRIBE", destination=JOBS, id="mine"))
    await node.delete("jobs")
    got = await client.exchange(frame("SUBSCRIBE", destination="/exchange/none", id=1, **durable))
    assert summary(got) == ["Server cancelled subscription", "not_found"]
    assert (got[0].headers["subscription"], await Api(node).get("queues")) == ("mine", [])


@story()
async def test_a_large_message_without_a_length_arrives_whole_and_frees_its_memory(cluster):
    node = await start(cluster)
    client, body = await RawClient.open(cluster), b"x" * (3 << 20)
    sending = b"SEND\ndestination:%s\n\n%s\0" % (JOBS.encode(), body)
    [got] = await client.exchange(sending, frame("SUBSCRIBE", destination=JOBS, id=1))
    assert (got.body, node.parts.memory.large_input.used_bytes) == (body, 0)


@story()
async def test_the_connection_and_its_consumer_appear_in_the_api(cluster):
    api = Api(await start(cluster))
    client = await RawClient.open(cluster, connect=CONNECT.replace(b"\n", b"\nclient-id:till\n", 1))
    await client.exchange(
        frame("SUBSCRIBE", destination=JOBS, id="a", ack="client", prefetch_count=3)
    )
    [connection], [consumer] = await api.get("connections"), await api.get("consumers")
    assert (connection["protocol"], connection["client_id"]) == ("STOMP 1.2", "till")
    assert (consumer["consumer_tag"], consumer["prefetch_count"]) == ("T_a", 3)
    await api.ok("DELETE", f"connections/{connection['name']}")
    assert summary(await client.exchange()) == ["connection_forced"]


@pytest.mark.parametrize(
    ("first", "error"),
    [
        (send("1"), "Illegal command"),
        (b"CONNECT\naccept-version:2.0\n\n\0", "Version mismatch"),
        (b"CONNECT\n\n\0", "Bad CONNECT"),  # The anonymous login is guest, on loopback only.
        (CONNECT.replace(b"\n", b"\nheart-beat:often\n", 1), "Bad CONNECT"),
        (CONNECT.replace(b"\n\n", b"\n\nbody"), "precondition_failed"),
    ],
    ids=["send", "version", "anonymous", "heart-beat", "body"],
)
@story()
async def test_a_bad_first_frame_is_refused(cluster, first, error):
    await start(cluster)
    client = await RawClient.open(cluster, connect=None)
    assert (summary(await client.exchange(first)), client.has_ended) == ([error], True)


@story()
async def test_with_implicit_connect_any_first_frame_logs_in_as_the_default_user(cluster):
    options = StompOptions(
        default_user=LOGIN[0], default_password=LOGIN[1], connects_implicitly=True
    )
    node = await start(cluster, stomp=options)
    client = await RawClient.open(cluster, connect=None)
    assert summary(await client.exchange(send("1", receipt="ok"))) == ["ok"]
    assert await node.drain("jobs") == [b"1"]


@pytest.mark.parametrize(("terms", "is_closed"), [("0,1000", False), ("3000,0", True)])
@story()
async def test_each_direction_has_heart_beats_of_its_own(cluster, terms, is_closed):
    node = await start(cluster)
    client = await RawClient.open(cluster, connect=None)
    client.socket.try_send(CONNECT.replace(b"\n", f"\nheart-beat:{terms}\n".encode(), 1))
    await trio.sleep(10)
    beats = (await client.socket.receive(1000)).partition(b"\0\n")[2]
    assert (not node.parts.clients, len(beats) < 10) == (is_closed, is_closed)


@pytest.mark.timeout(600)
def test_the_simulator_catches_a_receipt_that_is_sent_before_the_confirm(monkeypatch):
    expect = Receipts.expect
    monkeypatch.setattr(Receipts, "expect", lambda self, n: expect(self, n)(n) or (lambda _: None))
    assert_caught(
        "confirmed but",
        "crash",
        "partition",
        workload=lambda cluster: StompTraffic("stomp"),
        nodes=({"protocols": ("stomp",)},) * 3,
    )
