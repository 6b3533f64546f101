"""Policies and operator policies: what they match, which one wins, and what they do."""

import pika
import pytest

from tests.contract.support import bodies, eventually, receive

QUEUE_TYPES = ["classic", "quorum"]


@pytest.fixture
def created(api):
    """Paths to delete after the test."""
    paths = []
    yield paths
    for path in reversed(paths):
        api("DELETE", path)


@pytest.fixture
def policy(api, name, created):
    """Set a policy whose pattern is this test's name followed by `match`; return its name."""

    def put(definition, *, to="queues", match="$", priority=0, label="p", kind="policies"):
        body = {"pattern": f"^{name}{match}", "definition": definition, "priority": priority}
        created.append(f"{kind}/%2F/{name}.{label}")
        response = api("PUT", created[-1], json={**body, "apply-to": to})
        assert response.status_code in (201, 204), response.text
        return f"{name}.{label}"

    return put


@pytest.fixture
def declare(channel, name, created):
    """Declare the durable queue `name` + `suffix`; return its name."""

    def queue(kind="classic", suffix="", arguments=()):
        created.append(f"queues/%2F/{name}{suffix}")
        arguments = {"x-queue-type": kind, **dict(arguments)}
        return channel.queue_declare(name + suffix, durable=True, arguments=arguments).method.queue

    return queue


@pytest.fixture
def sink(channel, name, declare, created):
    """The name of a fanout exchange, and of the queue behind it."""
    queue = declare(suffix=".sink")
    channel.exchange_declare(queue, "fanout")
    created.append(f"exchanges/%2F/{queue}")
    channel.queue_bind(queue, queue)
    return queue


def shows(api, queue, node=0, **expected):
    """Wait until the API reports these fields of the queue; None stands for absent or empty."""

    def reported():
        found = api("GET", f"queues/%2F/{queue}?disable_stats=true", node).json()
        return {key: found.get(key) or None for key in expected}

    eventually(lambda: reported() == expected, timeout=20)


def publish(channel, queue, count, size=0):
    for number in range(count):
        channel.basic_publish("", queue, str(number).ljust(size))


def drain(channel, queue):
    got = []
    while (body := channel.basic_get(queue, auto_ack=True)[2]) is not None:
        got.append(int(body))
    return got


# Managing policies


@pytest.mark.parametrize("kind", ["policies", "operator-policies"])
def test_create_read_replace_delete(api, name, created, kind):
    created.append(path := f"{kind}/%2F/{name}")
    body = {"pattern": f"^{name}$", "apply-to": "queues", "priority": 3}
    for limit, status in [(5, 201), (6, 204)]:
        body["definition"] = {"max-length": limit}
        assert api("PUT", path, json=body).status_code == status
    stored = {"vhost": "/", "name": name, **body}
    assert api("GET", path).json() == stored
    eventually(lambda: stored in api("GET", f"{kind}/%2F", node=1).json())
    assert [api(verb, path).status_code for verb in ("DELETE", "GET", "DELETE")] == [204, 404, 404]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("policies", {"definition": {"no-such-key": 1}}),
        ("policies", {"definition": {"message-ttl": "soon"}}),
        ("policies", {"definition": {"max-length": -1}}),
        ("policies", {"definition": {"queue-type": "bottomless"}}),
        ("policies", {"apply-to": "bindings"}),
        ("policies", {"pattern": "(unclosed"}),
        ("operator-policies", {"definition": {"dead-letter-exchange": "dlx"}}),
    ],
    ids=["key", "type", "range", "queue-type", "apply-to", "pattern", "operator-key"],
)
def test_invalid_policy_is_refused(api, name, created, kind, change):
    created.append(path := f"{kind}/%2F/{name}")
    body = {"pattern": f"^{name}$", "apply-to": "queues", "definition": {"max-length": 1}}
    response = api("PUT", path, json={**body, **change})
    assert (response.status_code, response.json()["error"]) == (400, "bad_request")
    assert api("GET", path).status_code == 404


# Matching


def test_pattern_is_a_regular_expression(api, policy, declare):
    applied = policy({"max-length": 5}, match=r"\.(eu|us)\.")
    inside, outside = declare(suffix=".eu.orders"), declare(suffix=".asia.orders")
    shows(api, inside, policy=applied, effective_policy_definition={"max-length": 5})
    shows(api, outside, policy=None, effective_policy_definition=None)


def test_apply_to_selects_the_kind_of_object(api, channel, name, policy, declare):
    kinds = ["classic", "quorum", "stream"]
    queues = {kind: declare(kind, f".{kind}") for kind in kinds}
    channel.exchange_declare(name, auto_delete=True)
    exchange = f"exchanges/%2F/{name}?disable_stats=true"
    for to, matched in [
        ("classic_queues", ["classic"]),
        ("quorum_queues", ["quorum"]),
        ("streams", ["stream"]),
        ("queues", kinds),
        ("exchanges", ["exchange"]),
        ("all", [*kinds, "exchange"]),
    ]:
        applied = policy({"max-length-bytes": 10**9}, to=to, match="")
        for kind, queue in queues.items():
            shows(api, queue, policy=applied if kind in matched else None)
        expected = applied if "exchange" in matched else None
        eventually(lambda e=expected: (api("GET", exchange).json().get("policy") or None) == e)
    channel.exchange_delete(name)


def test_only_the_highest_priority_applies_until_it_is_removed(api, policy, declare):
    queue = declare()
    specific = policy({"max-length": 1}, priority=5, label="specific")
    general = policy({"max-length": 9, "message-ttl": 60_000}, match="", label="general")
    shows(api, queue, policy=specific, effective_policy_definition={"max-length": 1})
    api("DELETE", f"policies/%2F/{specific}")
    definition = {"max-length": 9, "message-ttl": 60_000}
    shows(api, queue, node=1, policy=general, effective_policy_definition=definition)


# Effects


@pytest.mark.parametrize("kind", QUEUE_TYPES)
def test_max_length_takes_effect_on_an_existing_queue_and_ends_with_the_policy(
    api, channel, policy, declare, kind
):
    queue = declare(kind)
    applied = policy({"max-length": 2})
    eventually(lambda: publish(channel, queue, 5) or drain(channel, queue) == [3, 4])
    assert api("DELETE", f"policies/%2F/{applied}").status_code == 204
    eventually(lambda: publish(channel, queue, 5) or drain(channel, queue) == [0, 1, 2, 3, 4])


@pytest.mark.parametrize("kind", QUEUE_TYPES)
def test_ttl_and_dead_lettering(channel, policy, declare, sink, kind):
    policy({"message-ttl": 50, "dead-letter-exchange": sink, "dead-letter-routing-key": "late"})
    publish(channel, queue := declare(kind), 1)
    [(method, properties, body)] = receive(channel, sink, 1)
    death = properties.headers["x-death"][0]
    assert (body, method.routing_key) == (b"0", "late")
    assert (death["queue"], death["reason"]) == (queue, "expired")


def test_dead_letter_exchange_reaches_an_existing_queue(channel, policy, declare, sink):
    queue = declare("quorum")
    policy({"dead-letter-exchange": sink})

    def reject_one():
        publish(channel, queue, 1)
        channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)

    eventually(lambda: reject_one() or drain(channel, sink))


def test_overflow_can_refuse_publishers(channel, policy, declare):
    policy({"max-length": 2, "overflow": "reject-publish"})
    queue = declare()
    with pytest.raises(pika.exceptions.NackError):
        publish(channel, queue, 3)
    assert drain(channel, queue) == [0, 1]


def test_lazy_mode_is_accepted_and_changes_nothing_for_clients(api, channel, policy, declare):
    publish(channel, queue := declare(), 3)
    policy({"queue-mode": "lazy"})
    shows(api, queue, effective_policy_definition={"queue-mode": "lazy"})
    assert drain(channel, queue) == [0, 1, 2]


def test_alternate_exchange(channel, name, policy, sink, created):
    channel.exchange_declare(name)
    created.append(f"exchanges/%2F/{name}")
    policy({"alternate-exchange": sink}, to="exchanges")
    eventually(lambda: channel.basic_publish(name, "nowhere", b"7") or 7 in drain(channel, sink))


@pytest.mark.parametrize(
    "limit",
    [
        {"max-length-bytes": 30_000},
        {"max-age": "1s"},
        pytest.param({"max-length": 20}, marks=pytest.mark.beyond),
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_stream_retention(channel, policy, declare, limit):
    policy({**limit, "stream-max-segment-size-bytes": 10_000})
    publish(channel, queue := declare("stream"), 60, size=1000)

    def oldest_offset_after_another_publish():
        publish(channel, queue, 1, size=1000)
        with channel.connection.channel() as reader:
            first = {"x-stream-offset": "first"}
            got = receive(reader, queue, 1, ack=False, prefetch=1, arguments=first)
        return got[0][1].headers["x-stream-offset"]

    eventually(lambda: oldest_offset_after_another_publish() >= 20)


def test_a_policy_that_a_stream_cannot_follow_is_passed_over(api, policy, declare):
    retention = {"max-age": "7D", "stream-max-segment-size-bytes": 524_288_000}
    for_streams = policy(retention, match="", label="retention")
    catch_all = policy({"dead-letter-exchange": "dlx"}, match="", priority=9, label="dlx")
    stream, queue = declare("stream", ".log"), declare("quorum", ".jobs")
    shows(api, stream, policy=for_streams, effective_policy_definition=retention)
    shows(api, queue, policy=catch_all)


# Precedence


@pytest.mark.parametrize("kind", QUEUE_TYPES)
def test_the_lower_of_argument_and_policy_limit_wins(channel, policy, declare, kind):
    policy({"max-length": 3}, match="")
    for limit, kept in [(2, [3, 4]), (4, [2, 3, 4])]:
        publish(channel, queue := declare(kind, f".{limit}", {"x-max-length": limit}), 5)
        assert drain(channel, queue) == kept


def test_dead_letter_argument_beats_the_policy(channel, policy, declare, sink):
    policy({"dead-letter-exchange": "amq.direct", "message-ttl": 0})
    publish(channel, declare(arguments={"x-dead-letter-exchange": sink}), 1)
    assert bodies(receive(channel, sink, 1)) == [b"0"]


def test_operator_policy_caps_and_merges_with_the_user_policy(api, channel, policy, declare):
    user = policy({"max-length": 100, "message-ttl": 60_000})
    caps = {"max-length": 2, "message-ttl": 90_000, "expires": 600_000}
    operator = policy(caps, kind="operator-policies", label="cap")
    publish(channel, queue := declare(arguments={"x-max-length": 50}), 5)
    assert drain(channel, queue) == [3, 4]
    merged = {"max-length": 2, "message-ttl": 60_000, "expires": 600_000}
    shows(api, queue, policy=user, operator_policy=operator, effective_policy_definition=merged)
