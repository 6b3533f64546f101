"""Requests that change nothing: every route that reads, for things that exist or do not."""

from collections.abc import Iterator
from itertools import chain

from chaos.compare.http.client import Request, Story

# What these describe differs by nature, so only their fields and types are compared.
ABOUT_THE_BROKER = """
    overview cluster-name cluster-name/ version nodes nodes/NODE nodes/NODE/memory
    nodes/NODE/memory/relative nodes/NODE/memory/ets nodes/NODE?memory=true feature-flags
    deprecated-features deprecated-features/used extensions auth/attempts/NODE
    auth/attempts/NODE/source auth/hash_password/secret config/effective
    queues/quorum/V/QUORUM/status stream/V/STREAM/tracking
"""
WHOLE_LISTS = """
    vhosts users users/ users/without-permissions permissions permissions/ topic-permissions
    vhost-limits user-limits policies operator-policies parameters parameters/operator_policy
    global-parameters exchanges queues queues/detailed bindings bindings/ definitions
    all-configuration connections channels consumers stream/connections stream/publishers
    stream/consumers
"""
# Each is also asked with every name in turn replaced by one that does not exist.
ABOUT_THINGS = """
    vhosts/V vhosts/V/permissions vhosts/V/topic-permissions vhosts/V/connections
    vhosts/V/channels vhost-limits/V users/U users/U/permissions users/U/topic-permissions
    user-limits/U permissions/V/U topic-permissions/V/U topic-permissions/V/U/X policies/V
    policies/V/P operator-policies/V operator-policies/V/P parameters/operator_policy/V
    parameters/operator_policy/V/P parameters/vhost-limits/V/limits global-parameters/V
    exchanges/V exchanges/V/X exchanges/V/X/bindings/source exchanges/V/X/bindings/destination
    queues/V queues/V/Q queues/V/Q/bindings bindings/V bindings/V/e/X/q/Q bindings/V/e/X/q/Q/key
    bindings/V/e/amq.fanout/e/X bindings/V/e/amq.fanout/e/X/~ consumers/V definitions/V
    aliveness-test/V connections/username/U stream/connections/V stream/publishers/V
    stream/publishers/V/STREAM stream/consumers/V
"""
OTHERS = """
    whoami queues/V/QUORUM queues/V/STREAM queues/V/ exchanges/V/amq.default exchanges/V/amq.topic
    exchanges/V/amq.default/bindings/source bindings/V/e/amq.default/q/Q bindings/V/e/X/q/Q/other
    nodes/NONE nodes/NONE/memory connections/NONE connections/NONE/channels channels/NONE
    stream/connections/V/NONE stream/connections/V/NONE/publishers stream/V/NONE/tracking
    queues/quorum/V/NONE/status parameters/shovel parameters/shovel/V parameters/shovel/V/NONE
    federation-links shovels nothing queues/V/Q/nothing healthchecks/node healthchecks/node/NODE
"""
HEALTH_CHECKS = """
    alarms local-alarms virtual-hosts is-in-service ready-to-serve-clients node-is-quorum-critical
    metadata-store/initialized metadata-store/initialized/with-data below-node-connection-limit
    reached-target-cluster-size port-listener/5672 port-listener/1 port-listener/text
    protocol-listener/amqp protocol-listener/AMQP091 protocol-listener/amqp,stream
    protocol-listener/http protocol-listener/mqtt certificate-expiration/1/months
    certificate-expiration/1/ages certificate-expiration/soon/days
    quorum-queues-without-elected-leaders/all-vhosts quorum-queues-without-elected-leaders/vhost/V
    quorum-queues-without-elected-leaders/all-vhosts/pattern/pay
    quorum-queues-without-elected-leaders/vhost/V/pattern/pay nothing
"""
QUERIES = """
    columns=name columns=name,arguments.x-queue-type columns=nothing sort=name&sort_reverse=true
    page=1 page=1&page_size=2 page=2&page_size=2 page=9 page=0 page=first page=1&page_size=0
    page=1&page_size=501 page_size=1 page=1&name=PAY page=1&name=%5Ep.*s%24&use_regex=true
    page=1&name=nothing page=1&name=%28&use_regex=true page=1&name=&use_regex=false&pagination=true
    page=1&page_size=1&sort=name&sort_reverse=true name=pay disable_stats=true
    disable_stats=true&enable_queue_totals=true
"""
OTHER_METHODS = [
    "HEAD overview",
    "HEAD queues/V/Q",
    "HEAD queues/V/NONE",
    "OPTIONS overview",
    "POST overview",
    "DELETE queues/V",
    "PATCH exchanges/V/X",
    "GET queues/V/Q/get",
    "PUT nothing",
]


def _with_missing_names(path: str) -> Iterator[str]:
    yield path
    parts = path.split("/")
    for index, part in enumerate(parts):
        if part.isupper():
            yield "/".join([*parts[:index], "NONE", *parts[index + 1 :]])


def stories() -> Iterator[Story]:
    yield from ([Request(f"GET {path}", compared=())] for path in ABOUT_THE_BROKER.split())
    yield from ([Request(f"GET {path}", is_shared=True)] for path in WHOLE_LISTS.split())
    for path in [
        *chain.from_iterable(map(_with_missing_names, ABOUT_THINGS.split())),
        *OTHERS.split(),
        *(f"health/checks/{check}" for check in HEALTH_CHECKS.split()),
        *(f"queues/V?{query}" for query in QUERIES.split()),
    ]:
        yield [Request(f"GET {path}")]
    yield from ([Request(line)] for line in OTHER_METHODS)
