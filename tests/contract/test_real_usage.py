"""What users reported, and the files that they keep. Each case asserts what should happen."""

import asyncio
import datetime
import json
import struct
import subprocess
from urllib.parse import quote, urlsplit

import pika
import pytest
import requests
import rstream
from pika import spec

from chaos.clusters.processes import LEVERET
from tests.contract.support import bodies, eventually, receive, url_of
from tests.contract.wire import METHOD, Wire, declare, fetch, field, frame, ready, sized, subscribe
from tests.paths import SAMPLES

QUEUE_TYPES = pytest.mark.parametrize("kind", ["classic", "quorum"])
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


def escaped(text):
    return quote(text, safe="")


def short(text):
    return bytes([len(text)]) + text.encode()


def http_publish(api, queue, properties):
    body = {"routing_key": queue, "payload": "m", "payload_encoding": "string"}
    return api("POST", "exchanges/%2F/amq.default/publish", json={**body, "properties": properties})


def as_user(user, password, method, path, **arguments):
    with requests.Session() as session:
        session.auth, session.trust_env = (user, password), False
        return session.request(method, f"{url_of('HTTP', 0)}/api/{path}", timeout=20, **arguments)


@pytest.fixture
def tidy(api):
    """tidy("vhosts/a") returns that path, and deletes what is there after the test."""
    paths = []
    yield lambda path: paths.append(path) or path
    for path in paths:
        api("DELETE", path)


# Arguments


@pytest.mark.parametrize("letter_and_format", ["bb", "BB", "sh", "uH", "Ii", "iI", "lq", "Lq"])
def test_ttl_may_be_an_integer_of_any_width(channel, name, letter_and_format):
    """https://github.com/rabbitmq/rabbitmq-server/issues/1093"""
    letter, layout = letter_and_format
    table = sized(field("x-message-ttl", letter.encode() + struct.pack(f">{layout}", 100)))
    with Wire() as wire:
        wire.open()
        wire.send(frame(METHOD, 1, struct.pack(">HHH", 50, 10, 0) + short(name) + b"\x02" + table))
        wire.expect(spec.Queue.DeclareOk)
    channel.queue_declare(name, durable=True, arguments={"x-message-ttl": 100})


@pytest.mark.beyond
def test_bindings_that_differ_only_in_integer_width_are_one(api, channel, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/10590"""
    declare(channel, name)
    start = struct.pack(">HHH", 50, 20, 0) + short(name) + short("amq.direct") + short(name) + b"\0"
    with Wire() as wire:
        wire.open()
        for value in (b"I" + struct.pack(">i", 77), b"l" + struct.pack(">q", 77)):
            wire.send(frame(METHOD, 1, start + sized(field("shard", value))))
            wire.expect(spec.Queue.BindOk)
    assert len(api("GET", f"bindings/%2F/e/amq.direct/q/{name}").json()) == 1


@QUEUE_TYPES
def test_ttl_of_four_weeks_does_not_wrap_around(channel, name, kind):
    """https://github.com/Polyconseil/aioamqp/issues/180"""
    declare(channel, name, kind, message_ttl=28 * 86_400_000)
    channel.basic_publish("", name, b"m")
    assert fetch(channel, name)[2] == b"m"


@pytest.mark.parametrize("argument", ["max_length", "max_length_bytes"])
def test_largest_long_may_stand_for_no_limit(channel, name, argument):
    declare(channel, name, **{argument: 2**63 - 1})


@pytest.mark.parametrize("key", ["message-ttl", "expires"])
def test_policy_time_may_be_longer_than_ten_years(api, tidy, name, key):
    body = {"pattern": f"^{name}$", "definition": {key: 999_999_999_999}}
    response = api("PUT", tidy(f"policies/%2F/{name}"), json=body)
    assert response.ok, response.text


def test_ttl_as_text_is_refused_with_its_name(channel, name):
    """https://github.com/streadway/amqp/issues/247"""
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=r"406.*x-message-ttl"):
        declare(channel, name, message_ttl="5000")


@QUEUE_TYPES
@pytest.mark.parametrize("then", [{"consumer_timeout": 7_200_000}, {}], ids=["raised", "left out"])
def test_redeclare_need_not_repeat_the_consumer_timeout(channel, name, kind, then):
    declare(channel, name, kind, consumer_timeout=3_600_000)
    declare(channel, name, kind, **then)


# Names


def test_line_breaks_are_stripped_from_a_declared_name(channel, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/710"""
    with Wire() as wire:
        declared = wire.open().call(1, spec.Queue.Declare(queue=f"{name}\r\n", durable=True))
    assert declared.queue == name
    assert ready(channel, name) == 0


@pytest.mark.parametrize(("things", "kind"), [("queues", "classic"), ("exchanges", "topic")])
def test_line_breaks_are_stripped_from_a_name_over_http(api, tidy, name, things, kind):
    assert api("PUT", tidy(f"{things}/%2F/{name}%0A"), json={"type": kind, "durable": True}).ok
    assert api("GET", tidy(f"{things}/%2F/{name}")).status_code == 200


@pytest.mark.parametrize("middle", [" ", "+", "%20", "/", "@"])
def test_user_and_vhost_names_are_unescaped_exactly_once(api, tidy, name, middle):
    """https://github.com/cloudamqp/lavinmq/issues/1271"""
    odd = f"{name}{middle}b"
    assert api("PUT", tidy(f"users/{escaped(odd)}"), json={"password": "p", "tags": ""}).ok
    assert api("PUT", tidy(f"vhosts/{escaped(odd)}")).ok
    assert api("PUT", f"permissions/{escaped(odd)}/{escaped(odd)}", json=EVERYTHING).ok
    granted = api("GET", f"users/{escaped(odd)}/permissions").json()
    assert [(each["user"], each["vhost"]) for each in granted] == [(odd, odd)]


@pytest.mark.parametrize("key", ["", "a.#", "a~b", "a/b"])
def test_binding_can_be_deleted_by_a_key_that_the_client_works_out(api, channel, name, key):
    """https://github.com/rabbitmq/messaging-topology-operator/pull/65"""
    channel.queue_bind(declare(channel, name), "amq.topic", key)
    path = f"bindings/%2F/e/amq.topic/q/{name}"
    assert api("DELETE", f"{path}/{escaped(key.replace('~', '%7E') or '~')}").status_code == 204
    assert api("GET", path).json() == []


# Messages


@pytest.mark.parametrize("kind", ["classic", "quorum", "stream"])
def test_binary_correlation_id_survives_dead_lettering(channel, name, kind):
    """https://github.com/pika/pika/issues/769"""
    dead = declare(channel, f"{name}.dead", kind)
    declare(channel, name, dead_letter_exchange="", dead_letter_routing_key=dead)
    channel.basic_publish("", name, b"m", pika.BasicProperties(correlation_id=b"\xff\xfe\x01"))
    channel.basic_reject(fetch(channel, name)[0].delivery_tag, requeue=False)
    arguments = {"x-stream-offset": "first"} if kind == "stream" else None
    properties = receive(channel, dead, 1, arguments=arguments)[0][1]
    assert properties.correlation_id == b"\xff\xfe\x01"


@pytest.mark.parametrize("expiration", ["1500.25", "1e4", ""])
def test_expiration_that_is_not_whole_is_406(channel, name, expiration):
    """https://github.com/Particular/NServiceBus.RabbitMQ/issues/887"""
    declare(channel, name)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=r"406.*expiration"):
        channel.basic_publish("", name, b"m", pika.BasicProperties(expiration=expiration))


@QUEUE_TYPES
def test_nack_of_tag_zero_returns_everything_prefetched(channel, name, kind):
    """https://github.com/amqp-rs/lapin/issues/155"""
    declare(channel, name, kind)
    for body in (b"1", b"2", b"3"):
        channel.basic_publish("", name, body)
    receive(channel, name, 3, ack=False)
    channel.basic_nack(0, multiple=True)
    assert bodies(receive(channel, name, 3)) == [b"1", b"2", b"3"]


def test_ack_of_tag_zero_in_a_transaction_with_nothing_outstanding(connect):
    """https://github.com/cloudamqp/lavinmq/pull/2245"""
    channel = connect().channel()
    channel.tx_select()
    channel.basic_ack(0, multiple=True)
    channel.tx_commit()


@pytest.mark.parametrize("passive", [False, True])
def test_reply_to_pseudo_queue_may_be_declared_before_use(channel, name, passive):
    """https://github.com/php-amqp/php-amqp/issues/155"""
    pseudo = channel.queue_declare("amq.rabbitmq.reply-to", passive=passive).method.queue
    replies = subscribe(channel, pseudo, auto_ack=True)
    declare(channel, name)
    channel.basic_publish("", name, b"ping", pika.BasicProperties(reply_to=pseudo))
    channel.basic_publish("", fetch(channel, name)[1].reply_to, b"pong")
    eventually(lambda: channel.connection.process_data_events(0) or replies)
    assert bodies(replies) == [b"pong"]


@pytest.mark.beyond
def test_client_with_the_smallest_frame_max_can_connect():
    """https://github.com/amqp-node/amqplib/issues/791"""
    with Wire() as wire:
        wire.open(frame_max=4096)


# Streams


def test_stream_offset_may_be_a_timestamp(channel, name):
    """https://github.com/amqp-node/amqplib/issues/722"""
    channel.basic_publish("", declare(channel, name, "stream"), b"m")
    start = {"x-stream-offset": datetime.datetime(2020, 1, 1)}
    assert bodies(receive(channel, name, 1, arguments=start)) == [b"m"]


def send_by_stream_protocol(stream, data):
    async def send():
        host = urlsplit(url_of("HTTP", 0)).hostname
        async with rstream.Producer(host, username="guest", password="guest") as producer:
            await producer.send_wait(stream, data, timeout=10)

    asyncio.run(send())


@pytest.mark.beyond
def test_stream_message_without_a_body_can_be_read_over_amqp(channel, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/6837"""
    declare(channel, name, "stream")
    send_by_stream_protocol(name, b"\x00\x53\x73\xc0\x05\x01\xa1\x02id")  # Only a message id.
    [(_, properties, body)] = receive(channel, name, 1, arguments={"x-stream-offset": "first"})
    assert (properties.message_id, body) == ("id", b"")


def test_stream_message_with_a_value_body_can_be_read_over_amqp(channel, name):
    """https://github.com/rabbitmq-community/rstream/issues/15"""
    declare(channel, name, "stream")
    send_by_stream_protocol(name, b"\x00\x53\x77\xa1\x05hello")
    [(_, properties, body)] = receive(channel, name, 1, arguments={"x-stream-offset": "first"})
    assert (properties.type, body) == ("amqp-1.0", b"\x00\x53\x77\xa1\x05hello")


# The HTTP API


def test_http_publish_ignores_unknown_properties(api, channel, name):
    """https://github.com/EasyNetQ/EasyNetQ.Management.Client/issues/56"""
    properties = {"ClientLibraryField": "basic", "headers": {"context": "{}"}}
    assert http_publish(api, declare(channel, name), properties).json() == {"routed": True}
    assert fetch(channel, name)[1].headers == {"context": "{}"}


def test_http_publish_refuses_an_expiration_that_is_no_number(api, channel, name):
    """https://github.com/cloudamqp/lavinmq/issues/962"""
    assert http_publish(api, declare(channel, name), {"expiration": "soon"}).status_code == 400
    assert ready(channel, name) == 0


@pytest.mark.beyond
def test_header_binding_with_a_null_value_is_not_a_server_error(api, channel, name):
    """https://github.com/rabbitmq/rabbitmq-management/issues/867"""
    path = f"bindings/%2F/e/amq.headers/q/{declare(channel, name)}"
    assert api("POST", path, json={"arguments": {"tenant": None}}).status_code < 500


def test_queue_can_be_put_without_a_body(api, tidy, name):
    """https://github.com/cloudamqp/lavinmq/pull/112"""
    assert [api("PUT", tidy(f"queues/%2F/{name}")).status_code for _ in "12"] == [201, 204]


@pytest.mark.parametrize("key", ["default_queue_type", "defaultqueuetype"])
def test_both_spellings_of_the_default_queue_type_are_obeyed(api, tidy, name, key):
    """https://github.com/rabbitmq/rabbitmq-server/issues/7734"""
    assert api("PUT", tidy(f"vhosts/{name}"), json={key: "quorum"}).ok
    assert api("PUT", f"queues/{name}/q", json={"durable": True}).ok
    assert api("GET", f"queues/{name}/q").json()["type"] == "quorum"


def test_user_can_be_put_without_a_password(api, tidy, name):
    response = api("PUT", tidy(f"users/{name}"), json={"tags": "management"})
    assert response.ok, response.text
    assert as_user(name, "", "GET", "whoami").status_code == 401


def test_autoscaler_sums_quorum_queues_by_pattern(api, channel, name):
    """https://github.com/kedacore/keda/issues/5832"""
    for part in "ab":
        channel.basic_publish("", declare(channel, f"{name}.{part}", "quorum"), b"m")
    query = {"page": 1, "use_regex": "true", "pagination": "false", "name": rf"^{name}\..*$"}

    def counts():
        page = api("GET", "queues/%2F", params={**query, "page_size": 100}).json()
        return page["page_count"], [each.get("messages") for each in page["items"]]

    eventually(lambda: counts() == (1, [1, 1]), timeout=20)


def test_consumer_with_arguments_is_listed(api, channel, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/1159"""
    arguments = {"x-cancel-on-ha-failover": False, "x-priority": 0}
    subscribe(channel, declare(channel, name), arguments=arguments)
    details = eventually(lambda: api("GET", f"queues/%2F/{name}").json().get("consumer_details"))
    assert details[0]["arguments"] == arguments


def queue_figures(api, queue, **expected):
    """The queue's JSON, once its figures have caught up with `expected`."""
    path = f"queues/%2F/{queue}"
    return eventually(lambda: (got := api("GET", path).json()).items() >= expected.items() and got)


@pytest.mark.parametrize("figure", ["consumer_utilisation", "consumer_capacity"])
def test_idle_consumer_has_a_utilisation(api, channel, name, figure):
    """https://github.com/rabbitmq/rabbitmq-management/issues/798"""
    subscribe(channel, declare(channel, name))
    assert isinstance(queue_figures(api, name, consumers=1).get(figure), int | float)


@pytest.mark.parametrize(
    ("figure", "value"), [("head_message_timestamp", 1_700_000_000), ("messages_persistent", 1)]
)
def test_queue_describes_what_waits_in_it(api, channel, name, figure, value):
    properties = pika.BasicProperties(timestamp=1_700_000_000, delivery_mode=2)
    channel.basic_publish("", declare(channel, name), b"m", properties)
    queue_figures(api, name, messages=1)
    queue_figures(api, name, **{figure: value})


# Importing definitions


@pytest.mark.parametrize("path", ["definitions", "definitions/%2F"])
def test_definitions_may_be_uploaded_as_a_form(api, channel, name, path):
    """https://github.com/rabbitmq/rabbitmq-management/issues/586"""
    queue = {"name": name, "vhost": "/", "durable": True, "auto_delete": False, "arguments": {}}
    response = api("POST", path, files={"file": ("queues.json", json.dumps({"queues": [queue]}))})
    assert response.ok, response.text
    assert ready(channel, name) == 0


def test_imported_queue_needs_no_arguments(api, channel, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/2668"""
    queue = {"name": name, "vhost": "/", "durable": True, "auto_delete": False}
    assert api("POST", "definitions", json={"queues": [queue]}).ok
    channel.queue_declare(name, durable=True)


def test_imported_default_queue_type_may_be_undefined(api, tidy, name):
    """https://github.com/rabbitmq/rabbitmq-server/issues/10468"""
    tidy(f"vhosts/{name}")
    vhost = {"name": name, "limits": [], "metadata": {"default_queue_type": "undefined"}}
    queue = {"name": "q", "vhost": name, "durable": True, "auto_delete": False, "arguments": {}}
    assert api("POST", "definitions", json={"vhosts": [vhost], "queues": [queue]}).ok
    assert api("GET", f"queues/{name}/q").json()["type"] == "classic"


@pytest.fixture
def load(api, tidy):
    """load("a.json") imports that sample, whose vhost is bakery; the test's end removes it."""

    def load_sample(file):
        document = json.loads((SAMPLES / "definitions" / file).read_text())
        tidy("vhosts/bakery")
        for user in document.get("users", ()):
            tidy(f"users/{escaped(user['name'])}")
        response = api("POST", "definitions", json=document)
        assert response.ok, response.text

    return load_sample


def bakery_queues(api):
    return sorted(queue["name"] for queue in api("GET", "queues/bakery").json())


def test_administrator_of_a_2x_export_stays_one(api, load):
    load("2x.json")
    assert api("GET", "users/baker").json()["tags"] == ["administrator"]


def test_imported_user_needs_no_password(api, load):
    load("certificate-user.json")
    assert api("GET", f"permissions/bakery/{escaped('CN=till-1,O=Bakery')}").ok


def test_queue_that_is_listed_twice_does_not_stop_an_import(api, load):
    load("repeated-queue.json")
    assert bakery_queues(api) == ["loaves", "rolls"]


@pytest.mark.parametrize("sample", ["reserved-queue", "server-named-queue"])
def test_import_skips_queues_with_reserved_names(api, load, sample):
    load(f"{sample}.json")
    assert bakery_queues(api) == ["loaves"]


def test_binding_to_the_trace_exchange_does_not_stop_an_import(api, load):
    load("trace-binding.json")
    assert bakery_queues(api) == ["firehose"]


@pytest.mark.beyond
def test_policymaker_of_a_lavinmq_export_stays_one(load):
    load("lavinmq.json")
    policy = {"pattern": "^loaves$", "definition": {"max-length": 5}}
    response = as_user("baker", "rye", "PUT", "policies/bakery/cap", json=policy)
    assert response.ok, response.text


@pytest.mark.beyond
@pytest.mark.parametrize(
    ("sample", "result"),
    [
        ("with-cluster", "queues/bakery/loaves"),
        ("with-user", "permissions/bakery/baker"),
        ("super-stream", "queues/bakery/sales-1"),
    ],
    ids=["with-cluster", "with-user", "super-stream"],
)
def test_apply_takes_manifests_as_teams_keep_them(api, tidy, sample, result):
    tidy("vhosts/bakery")
    tidy("users/baker")
    options = ["--url", url_of("HTTP", 0), "-f", str(SAMPLES / "manifests" / f"{sample}.yaml")]
    command = [*LEVERET, "apply", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert api("GET", result).ok
