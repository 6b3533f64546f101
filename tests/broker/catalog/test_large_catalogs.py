"""What a change costs in a large catalog, counted in lines."""

from random import Random

import pytest
from msgspec import msgpack

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.policies import PolicyMatcher
from broker.catalog.records import (
    Binding,
    ConnectionId,
    Destination,
    ExchangeRecord,
    PolicyRecord,
    QueueRecord,
    VHostRecord,
)
from broker.formats.tables import canonical
from cluster import node_changes
from cluster.registry import METADATA_GROUP, NodeRecord, Registry
from tests.work import counting_lines

PLACEMENT = changes.PlacementRequest("queue", 1, ["n1"], None)
DELAYED = canonical({"x-delayed-type": "direct"})


class Metadata:
    """A catalog with its registry and the vhost `/`. It is also the context of each entry."""

    node = "n1"

    def __init__(self, *wanted):
        self.catalog, self.registry = Catalog(), Registry()
        node_changes.found(self.registry, [NodeRecord("n1", 1, "host", 1, "a")])
        self.apply(changes.PutVHost(VHostRecord("/")), *wanted)

    def apply(self, *wanted):
        for change in wanted:
            self.catalog.apply(self, self.registry, msgpack.encode(change))

    def lines_to(self, change):
        with counting_lines() as work:
            self.apply(change)
        return work.lines


def queue(name, owner=None, vhost="/"):
    owner = None if owner is None else ConnectionId("n1", owner)
    return changes.CreateQueue(QueueRecord(vhost, name, "classic", owner=owner), PLACEMENT)


def exchange(name, kind="topic", **options):
    return changes.DeclareExchange(ExchangeRecord("/", name, kind, **options))


def delayed(name, **options):
    record = ExchangeRecord("/", name, "x-delayed-message", arguments=DELAYED, **options)
    return changes.DeclareExchange(record, PLACEMENT)


def bind(source, name, key="", is_queue=True):
    return changes.Bind(Binding("/", source, Destination(is_queue, name), key))


def policy(vhost, name, pattern):
    return changes.PutPolicy(PolicyRecord(vhost, name, pattern, canonical({"max-length": 1})))


@pytest.mark.parametrize(
    "change",
    [
        queue("new"),
        bind("amq.topic", "q1", "new"),
        changes.Unbind(bind("amq.topic", "q1", "a.1").binding),
        changes.DeleteOwnedQueues(ConnectionId("n1", 1)),
        changes.DeleteExchange("/", "x1", False),
    ],
    ids=lambda change: type(change).__name__,
)
def test_a_small_change_costs_the_same_in_a_large_catalog(change):
    def lines(count):
        metadata = Metadata()
        for n in range(count):
            metadata.apply(
                queue(f"q{n}", n), delayed(f"x{n}"), bind("amq.topic", f"q{n}", f"a.{n}")
            )
        return metadata.lines_to(change)

    assert lines(200) == lines(20)


@pytest.mark.parametrize(
    ("change", "lines_per_binding"),
    [
        (changes.DeleteVHost("/"), 0),
        (changes.DeleteExchange("/", "x", False), 5),
        (changes.DeleteQueue(METADATA_GROUP + 1), 4),
    ],
    ids=["vhost", "exchange", "queue"],
)
def test_a_deletion_does_not_take_a_matcher_apart(change, lines_per_binding):
    def lines(count):
        bindings = [bind("x", "q", f"a.{n}.*") for n in range(count)]
        return Metadata(queue("q"), exchange("x"), *bindings).lines_to(change)

    assert lines(500) - lines(50) <= 450 * lines_per_binding


@pytest.mark.parametrize("seed", range(5))
def test_indexes_and_groups_agree_with_a_restored_copy_after_any_changes(seed):
    random, metadata, names = Random(seed), Metadata(), "abcd"

    def summary(catalog):
        vhost = catalog.vhost("/")
        return (
            {
                (name, key): each.matcher.match([key], b"\0\0")
                for name, each in vhost.exchanges.items()
                for key in names
            },
            [set(vhost.bindings_to(Destination(kind, n))) for kind in (True, False) for n in names],
            [catalog.groups_owned_by(ConnectionId("n1", owner)) for owner in (1, 2)],
            catalog.delayed_exchanges,
        )

    for _ in range(300):
        one, other, key = random.choices(names, k=3)
        binding = bind(one, other, key, is_queue=random.random() < 0.6)
        options = {
            "queue": (4, queue(one, random.choice([None, 1, 2]))),
            "exchange": (4, random.choice([exchange, delayed])(one, auto_delete=one < "c")),
            "bind": (15, binding),
            "unbind": (5, changes.Unbind(binding.binding)),
            "delete exchange": (1, changes.DeleteExchange("/", one, False)),
            "delete queue": (1, changes.DeleteQueue(max(metadata.catalog.queues, default=0))),
            "close": (1, changes.DeleteOwnedQueues(ConnectionId("n1", 1))),
            "delete vhost": (0.2, changes.DeleteVHost("/")),
        }
        weights, choices = zip(*options.values(), strict=True)
        metadata.apply(*random.choices(choices, weights), changes.PutVHost(VHostRecord("/")))
        catalog, restored = metadata.catalog, Catalog()
        restored.restore(catalog.snapshot())
        assert summary(catalog) == summary(restored)
        assert {*metadata.registry.groups} == {1, *catalog.queues, *catalog.delayed_exchanges}


def test_a_policy_of_one_vhost_does_not_make_another_match_its_names_again():
    def lines(count):
        metadata, matcher = Metadata(queue("q"), policy("/", "last", "q")), PolicyMatcher()
        for n in range(count):
            metadata.apply(policy("/", f"first-{n}", f"^{n}$"))
            metadata.apply(changes.PutVHost(VHostRecord(f"v{n}")), policy(f"v{n}", "any", ""))
        record = metadata.catalog.vhost("/").queue("q")
        matcher.applied_to(metadata.catalog, record)
        metadata.apply(policy("v1", "new", ""))
        with counting_lines() as work:
            assert matcher.applied_to(metadata.catalog, record).policy == "last"
        metadata.apply(policy("/", "earlier", "q"))
        assert matcher.applied_to(metadata.catalog, record).policy == "earlier"
        return work.lines

    assert lines(50) == lines(5)


def test_the_policies_of_queues_that_come_and_go_are_not_kept():
    metadata, matcher = Metadata(policy("/", "all", "")), PolicyMatcher()
    for n in range(2000):
        assert matcher.applied_to(metadata.catalog, queue(f"q{n}").queue).policy == "all"
    assert len(matcher._by_vhost["/"].applied) < 200
