"""What other projects' tools need of RabbitMQ. Each docstring names the tool."""

import asyncio
import re
from urllib.parse import quote, urlsplit

import pytest
import rstream

from broker.model.product import VERSION
from tests.contract.support import eventually, url_of
from tests.contract.wire import Wire, declare, subscribe

FIVE_YEARS = f"{5 * 365 * 86_400}s"


def lacking(item, **types):
    """The keys that are absent from `item`, or of another type."""
    return [key for key, kind in types.items() if not isinstance(item.get(key), kind)]


def first(api, path, wanted=lambda item: True):
    """The first wanted item of a list, once the broker shows it."""
    return eventually(lambda: next(filter(wanted, api("GET", path).json()), None), timeout=20)


# Starting an application


def test_overview_says_whether_statistics_are_disabled(api):
    """NServiceBus.RabbitMQ 10 and 11 start no endpoint without this field."""
    assert api("GET", "overview").json().get("disable_stats") is False


def test_the_amqp_server_version_passes_for_a_supported_rabbitmq():
    """NServiceBus.RabbitMQ 7 to 9 refuse a broker whose version reads as less than 3.10.0."""
    with Wire() as wire:
        version = wire.login().server_properties["version"]
    numbers = re.fullmatch(r"\d+(\.\d+){1,3}", version)
    assert not numbers or tuple(map(int, version.split("."))) >= (3, 10, 0), version


@pytest.mark.parametrize(("arguments", "limit"), [({}, 20), ({"delivery_limit": 5}, 5)])
def test_a_quorum_queue_shows_its_delivery_limit(api, channel, name, arguments, limit):
    """NServiceBus.RabbitMQ takes a queue without this field for unlimited, and lifts no limit."""
    declare(channel, name, "quorum", **arguments)
    eventually(lambda: api("GET", f"queues/%2F/{name}").json().get("delivery_limit") == limit)


def test_a_stream_is_created_with_five_years_of_retention_in_seconds(api, name):
    """The Java, Go and .NET stream clients always send max-age in seconds."""

    async def create():
        host = urlsplit(url_of("AMQP", 0)).hostname
        async with rstream.Producer(host, username="guest", password="guest") as producer:
            await producer.create_stream(name, {"max-age": FIVE_YEARS})

    asyncio.run(create())
    assert api("GET", f"queues/%2F/{name}").json()["arguments"]["x-max-age"] == FIVE_YEARS


@pytest.mark.beyond
def test_server_properties_give_both_versions():
    with Wire() as wire:
        properties = wire.login().server_properties
    assert (properties["product"], properties["version"]) == ("Leveret", "4.2.0")
    assert properties["leveret_version"] == VERSION


def test_anyone_who_manages_may_list_feature_flags(api, name):
    """NServiceBus.RabbitMQ looks for this flag with the endpoint's own login."""
    api("PUT", f"users/{name}", json={"password": "secret", "tags": "policymaker"})
    flags = api("GET", "feature-flags", auth=(name, "secret")).json()
    assert {each["name"]: each["state"] for each in flags}["stream_queue"] == "enabled"


# Provisioning


def test_a_missing_thing_gets_rabbitmqs_phrase_and_texts(api, name):
    """Programs that use rabbit-hole compare the whole error with one that they expect."""
    answer = api("GET", f"queues/%2F/{name}")
    assert (answer.status_code, answer.reason) == (404, "Not Found")
    assert (answer.json()["error"], answer.json()["reason"]) == ("Object Not Found", "Not Found")


def test_an_unknown_exchange_type_is_named_as_rabbitmq_does(api, name):
    """Ansible's rabbitmq_exchange looks for this text, to say that a plugin is missing."""
    answer = api("PUT", f"exchanges/%2F/{name}", json={"type": "x-nothing"})
    assert answer.json()["reason"].startswith("unknown exchange type")


def test_a_new_user_may_have_no_password(api, name):
    """The topology operator, through rabbit-hole, leaves out an empty password_hash."""
    body = {"name": name, "tags": [], "hashing_algorithm": "rabbit_password_hashing_sha512"}
    assert api("PUT", f"users/{name}", json=body).status_code == 201
    assert api("GET", f"users/{name}").ok


def test_a_user_that_is_put_without_a_password_loses_it(api, name):
    """The topology operator, through rabbit-hole, makes a user passwordless in this way."""
    api("PUT", f"users/{name}", json={"password": "old", "tags": ["management"]})
    body = {"tags": ["management"], "hashing_algorithm": "rabbit_password_hashing_sha512"}
    assert api("PUT", f"users/{name}", json=body).status_code == 204
    assert api("GET", "whoami", auth=(name, "old")).status_code == 401


def test_a_right_password_without_a_tag_gets_rabbitmqs_reason(api, name):
    """Ansible's rabbitmq_user tells a right password from a wrong one by this text."""
    api("PUT", f"users/{name}", json={"password": "secret", "tags": ""})
    answer = api("GET", "whoami", auth=(name, "secret"))
    assert (answer.status_code, answer.json()["reason"]) == (401, "Not management user")


@pytest.mark.parametrize("kind", ["q", "e"])
def test_the_bindings_to_a_missing_destination_are_an_empty_list(api, name, kind):
    """The Terraform provider's refresh and the topology operator's deletion fail on a 404."""
    answer = api("GET", f"bindings/%2F/e/amq.topic/{kind}/{name}")
    assert (answer.status_code, answer.json()) == (200, [])


# Watching


def test_a_monitor_without_rights_passes_the_aliveness_test(api, name):
    """Datadog's check reports a vhost as critical unless this route says ok."""
    api("PUT", f"users/{name}", json={"password": "secret", "tags": "monitoring"})
    api("PUT", f"permissions/%2F/{name}", json=dict.fromkeys(["configure", "write", "read"], "^$"))
    assert api("GET", "aliveness-test/%2F", auth=(name, "secret")).json() == {"status": "ok"}


def test_a_node_has_a_memory_route(api):
    """Telegraf's rabbitmq input drops all of a node's figures if this request fails."""
    node = quote(api("GET", "overview").json()["node"])
    answer = api("GET", f"nodes/{node}/memory")
    assert answer.status_code == 200
    assert isinstance(answer.json()["memory"]["total"]["rss"], int)


def test_a_node_has_the_fields_that_rabbitmqadmin_requires(api):
    """rabbitmqadmin 2, through rabbitmq-http-api-rs, lists no nodes without them."""
    node = first(api, "nodes", lambda node: "uptime" in node)
    numbers = dict.fromkeys(["run_queue", "processors", "fd_total", "proc_total"], int)
    assert not lacking(node, os_pid=(str, int), rates_mode=str, enabled_plugins=list, **numbers)


def test_a_channel_counts_its_unconfirmed_messages(api, channel):
    """rabbitmqadmin 2, through rabbitmq-http-api-rs, lists no channels without this field."""
    channel.basic_qos(prefetch_count=4321)
    shown = first(api, "channels", lambda each: each.get("prefetch_count") == 4321)
    assert not lacking(shown, messages_unconfirmed=int)


def test_a_consumer_shows_its_timeout(api, channel, name):
    """rabbitmqadmin 2, through rabbitmq-http-api-rs, lists no consumers without this field."""
    subscribe(channel, declare(channel, name))
    shown = first(api, "consumers", lambda each: each["queue"]["name"] == name)
    assert not lacking(shown, consumer_timeout=int)
