"""Exchanges, bindings and which queues a message reaches."""

import pika
import pytest

from tests.contract.support import eventually
from tests.contract.wire import confirming, declare, drain, exists, fetch, publish, reach, refused


@pytest.fixture
def bound(channel, name):
    """bound(label, exchange, key, arguments) declares a queue, binds it and returns its name."""

    def declare_and_bind(label, exchange, key="", arguments=None):
        queue = declare(channel, f"{name}.{label}")
        channel.queue_bind(queue, exchange, key, arguments)
        return queue

    return declare_and_bind


def send_keys(channel, exchange, keys):
    """Publish one message per key, with the key as its body."""
    for key in keys:
        publish(channel, key, key.encode(), exchange=exchange)


def routed(channel, exchange, key):
    try:
        channel.basic_publish(exchange, key, b"probe", mandatory=True)
    except pika.exceptions.UnroutableError:
        return False
    return True


def test_standard_exchanges_exist_and_cannot_be_deleted(channel):
    for kind in ("direct", "fanout", "topic", "headers"):
        channel.exchange_declare(f"amq.{kind}", kind, durable=True)
    channel.exchange_declare("amq.match", "headers", durable=True)
    with refused(403):
        channel.exchange_delete("amq.direct")


def test_default_exchange_routes_by_exact_queue_name(channel, name):
    declare(channel, name)
    assert routed(channel, "", name)
    assert not routed(channel, "", name.upper())


def test_direct_matches_the_whole_key_literally(channel, name, bound):
    channel.exchange_declare(name, "direct")
    queues = [bound(i, name, key) for i, key in enumerate(["a.b", "a.b", "a.*", ""])]
    send_keys(channel, name, ["a.b", "a.c", "A.B", "a.*", ""])
    assert [drain(channel, q) for q in queues] == [[b"a.b"], [b"a.b"], [b"a.*"], [b""]]


def test_fanout_ignores_keys_and_reaches_every_queue_type(channel, name, bound):
    channel.exchange_declare(name, "fanout")
    channel.queue_bind(declare(channel, name, "quorum"), name, "one")
    classic = bound("classic", name, "two")
    send_keys(channel, name, ["three"])
    assert drain(channel, name) == drain(channel, classic) == [b"three"]


KEYS = ["", "a", "b", "a.b", "a.c", "ab.c", "a.b.c", "a..c", "a.b.b.c"]
TOPICS = {
    "#": KEYS,
    "*": ["a", "b"],
    "a.*": ["a.b", "a.c"],
    "a.#": ["a", "a.b", "a.c", "a.b.c", "a..c", "a.b.b.c"],
    "a.*.c": ["a.b.c", "a..c"],
    "a.#.c": ["a.c", "a.b.c", "a..c", "a.b.b.c"],
    "#.b.#": ["b", "a.b", "a.b.c", "a.b.b.c"],
    "a*.c": [],
    "": [""],
}


def test_topic_star_is_one_word_and_hash_is_any_number(channel, name, bound):
    channel.exchange_declare(name, "topic")
    queues = {pattern: bound(i, name, pattern) for i, pattern in enumerate(TOPICS)}
    send_keys(channel, name, KEYS)
    assert {p: [body.decode() for body in drain(channel, q)] for p, q in queues.items()} == TOPICS


HEADERS = {
    b"none": None,
    b"a": {"a": 1},
    b"ab": {"a": 1, "b": "two", "extra": True},
    b"abx": {"a": 1, "b": "two", "x-c": 3},
    b"x": {"x-c": 3},
    b"text": {"a": "1"},
}


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        (None, [b"ab", b"abx"]),
        ("any", [b"a", b"ab", b"abx"]),
        ("all-with-x", [b"abx"]),
        ("any-with-x", [b"a", b"ab", b"abx", b"x"]),
    ],
)
def test_headers_matching_defaults_to_all_and_skips_x_keys(channel, name, bound, match, expected):
    channel.exchange_declare(name, "headers")
    queue = bound("q", name, "ignored", HEADERS[b"abx"] | ({"x-match": match} if match else {}))
    for body, headers in HEADERS.items():
        publish(channel, "", body, exchange=name, headers=headers)
    assert drain(channel, queue) == expected


def test_several_matching_paths_deliver_one_copy(channel, name, bound):
    channel.exchange_declare(name, "topic")
    channel.exchange_declare(f"{name}.side", "fanout")
    channel.exchange_bind(f"{name}.side", name, "#")
    for exchange, key in [(name, "a.*"), (name, "#"), (f"{name}.side", "")]:
        queue = bound("q", exchange, key)
    send_keys(channel, name, ["a.b"])
    assert drain(channel, queue) == [b"a.b"]


def test_bind_and_unbind_are_idempotent(channel, name, bound):
    channel.exchange_declare(name)
    queue = bound("q", name, "k")
    channel.queue_bind(queue, name, "k")
    assert routed(channel, name, "k")
    for _ in range(2):
        channel.queue_unbind(queue, name, "k")
        assert not routed(channel, name, "k")


def test_exchange_binding_forwards_under_the_original_exchange_name(channel, name, bound):
    channel.exchange_declare(name, "topic")
    channel.exchange_declare(f"{name}.inner", "direct", internal=True)
    channel.exchange_bind(f"{name}.inner", name, "eu.*")
    queue = bound("q", f"{name}.inner", "eu.paris")
    send_keys(channel, name, ["eu.rome", "eu.paris"])
    got, _, _ = fetch(channel, queue)
    assert (got.exchange, got.routing_key, got.message_count) == (name, "eu.paris", 0)
    channel.exchange_unbind(f"{name}.inner", name, "eu.*")
    assert not routed(channel, name, "eu.paris")


def test_exchange_cycle_delivers_once(channel, name, bound):
    ring = [f"{name}.{i}" for i in range(3)]
    for exchange in ring:
        channel.exchange_declare(exchange, "fanout")
    for i, exchange in enumerate(ring):
        channel.exchange_bind(ring[i - 1], exchange)
    queues = [bound(i, exchange) for i, exchange in enumerate(ring)]
    send_keys(channel, ring[0], ["k"])
    assert [drain(channel, q) for q in queues] == [[b"k"]] * 3


def test_alternate_exchange_takes_only_the_unroutable_and_prevents_a_return(channel, name, bound):
    channel.exchange_declare(name, arguments={"alternate-exchange": f"{name}.ae"})
    main = bound("main", name, "known")
    assert not routed(channel, name, "early")
    channel.exchange_declare(f"{name}.ae", "fanout")
    spare = bound("spare", f"{name}.ae")
    assert routed(channel, name, "known") and routed(channel, name, "other")
    got, _, _ = fetch(channel, spare)
    assert (got.exchange, got.routing_key, got.message_count) == (name, "other", 0)
    assert drain(channel, main) == [b"probe"]


def test_cc_and_bcc_add_routing_keys_and_bcc_is_removed(channel, name, bound):
    channel.exchange_declare(name)
    queues = [bound(key, name, key) for key in ("to", "cc", "bcc")]
    publish(channel, "to", b"x", exchange=name, headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
    for queue in queues:
        got, properties, _ = fetch(channel, queue)
        assert (got.routing_key, got.message_count) == ("to", 0)
        assert properties.headers == {"CC": ["cc", "to"]}


@pytest.mark.parametrize(
    "change",
    [
        {"exchange_type": "topic"},
        {"durable": True},
        {"arguments": {"alternate-exchange": "other"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_exchange_redeclare_must_be_equivalent_unless_passive(channel, name, change):
    channel.exchange_declare(name)
    channel.exchange_declare(name)
    channel.exchange_declare(name, passive=True, **change)
    with refused(406):
        channel.exchange_declare(name, **change)


def test_internal_exchange_refuses_publishers(channel, name):
    channel.exchange_declare(name, internal=True)
    with refused(403):
        send_keys(channel, name, ["k"])


def test_auto_delete_exchange_goes_with_its_last_binding(channel, name, bound):
    channel.exchange_declare(name, auto_delete=True)
    first, second = bound(1, name, "k"), bound(2, name, "k")
    channel.queue_unbind(first, name, "k")
    assert exists(channel.connection, exchange=name)
    channel.queue_delete(second)
    eventually(lambda: not exists(channel.connection, exchange=name))


def test_exchange_delete_is_idempotent_and_if_unused_guards_bindings(channel, name, bound):
    channel.exchange_delete(name)
    channel.exchange_declare(name)
    bound("q", name, "k")
    with refused(406):
        channel.exchange_delete(name, if_unused=True)


def test_bindings_do_not_outlive_either_end(channel, name, bound):
    channel.exchange_declare(name, "fanout")
    queue = bound("q", name)
    channel.queue_delete(queue)
    declare(channel, queue)
    assert not routed(channel, name, "")
    channel.queue_bind(queue, name)
    channel.exchange_delete(name)
    channel.exchange_declare(name, "fanout")
    assert not routed(channel, name, "")


def test_topology_changes_on_one_node_apply_on_the_others(connect, channel, name):
    channel.exchange_declare(name, "topic", durable=True)
    declare(channel, name, "quorum")
    binder, sender = reach(connect(1), name), confirming(connect(2))
    binder.queue_bind(name, name, "a.#")
    eventually(lambda: exists(sender.connection, exchange=name))
    eventually(lambda: routed(sender, name, "a.b"))
    assert drain(channel, name) == [b"probe"]
    binder.queue_unbind(name, name, "a.#")
    eventually(lambda: not routed(sender, name, "a.b"))
    binder.exchange_delete(name)
    eventually(lambda: not exists(channel.connection, exchange=name))
