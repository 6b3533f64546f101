"""The cache of routes: it is never out of date, is bounded, and survives unrelated changes."""

import gc
import weakref
from random import Random
from types import SimpleNamespace

import pytest

from broker.catalog import changes
from broker.catalog.policies import PolicyMatcher
from broker.catalog.records import PolicyRecord, VHostRecord
from broker.formats.address import address
from broker.formats.properties import NO_PROPERTIES
from broker.formats.tables import canonical
from broker.model.errors import NotFoundError
from broker.queues import router
from chaos.sim.story import story
from tests.broker.catalog.test_large_catalogs import Metadata, bind, exchange, queue
from tests.work import counting_lines


class Routing(Metadata):
    """A router on a catalog. It routes to the queues' records."""

    def __init__(self, *wanted):
        self.on_change, self._policies = [], PolicyMatcher()
        super().__init__(*wanted)
        self.now = self.catalog
        queues = SimpleNamespace(open=lambda record: record, on_closed=[])
        self.router = router.Router(self, queues, None, lambda *_: None, None)

    def definition_for(self, record):
        return self._policies.applied_to(self.now, record).definition

    def apply(self, *wanted):
        super().apply(*wanted)
        for listener in self.on_change:
            listener()

    def publish(self, name, key):
        return self.router.route_publish("/", address(name, key), NO_PROPERTIES).queues


def fan_out(count):
    names = [f"q{n}" for n in range(count)]
    return Routing(*map(queue, names), *(bind("amq.fanout", name) for name in names))


@pytest.mark.parametrize("seed", range(5))
def test_a_cached_route_is_the_one_that_would_be_found_now(seed):
    random, routing, names = Random(seed), Routing(), "abc"
    for _ in range(400):
        one, other, key = random.choices(names, k=3)
        binding = bind(one, other, key, is_queue=random.random() < 0.6)
        alternate = canonical({"alternate-exchange": random.choice([other, ""])})
        options = [
            (4, queue(one)),
            (4, exchange(one, auto_delete=one == "a", arguments=random.choice([alternate, b""]))),
            (8, binding),
            (6, changes.Unbind(binding.binding)),
            (1, changes.DeleteExchange("/", one, False)),
            (2, changes.DeleteQueue(random.choice([0, *routing.now.queues]))),
            (1, changes.PutPolicy(PolicyRecord("/", "p", one, alternate))),
            (0.5, changes.DeletePolicy("/", "p", False)),
            (0.2, changes.DeleteVHost("/")),
        ]
        weights, choices = zip(*options, strict=True)
        routing.apply(*random.choices(choices, weights), changes.PutVHost(VHostRecord("/")))
        for name in ("", *names):
            key = random.choice(names)
            if name in routing.now.vhost("/").exchanges:
                found = routing.router.route("/", name, [key], NO_PROPERTIES).queues
                assert routing.publish(name, key) == found
            else:
                with pytest.raises(NotFoundError):
                    routing.publish(name, key)


def test_an_unrelated_change_does_not_make_a_route_cost_its_queues_again():
    def lines(count):
        routing = fan_out(count)
        routing.publish("amq.fanout", "")
        routing.apply(queue("other"), bind("amq.topic", "other"))
        with counting_lines() as work:
            assert len(routing.publish("amq.fanout", "")) == count
        return work.lines

    assert lines(200) == lines(20)


def test_the_cache_is_bounded_by_the_size_of_its_routes(monkeypatch):
    monkeypatch.setattr(router, "CACHED_REFERENCES", 1000)
    routing, most = fan_out(100), 0
    for key in range(50):
        routing.publish("amq.fanout", str(key))
        most = max(most, sum(len(each.route.queues) for each in routing.router._cache.values()))
    assert 500 < most <= 1000


@story()
async def test_routes_that_are_not_used_again_keep_few_deleted_queues(cluster, monkeypatch):
    monkeypatch.setattr(router, "DELETED_QUEUES_KEPT", 3)
    (node,) = await cluster.start(1)
    handles = weakref.WeakSet()
    for name in map(str, range(20)):
        await node.declare(name)
        await node.publish(name, b"x")
        handles.update(node.parts.queues._open.values())
        await node.delete(name)
    gc.collect()
    assert len(handles) <= 4
