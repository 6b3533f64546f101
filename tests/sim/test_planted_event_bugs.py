"""The checks of events bite: each bug is planted alone, and an early seed must show it."""

from broker.core.event_exchange import EventExchange
from chaos.sim.watched_changes import WatchedChanges
from tests.sim.test_planted_bugs import assert_caught


def test_every_node_publishing_every_change(monkeypatch):
    on_changed = EventExchange._on_changed

    def as_author(exchange, events, actor, _):
        on_changed(exchange, events, actor, exchange._worker)

    monkeypatch.setattr(EventExchange, "_on_changed", as_author)
    assert_caught(r"came \d times", "blackout", workload=WatchedChanges)


def test_a_node_that_does_not_follow_its_catalog(monkeypatch):
    follow = EventExchange.follow_catalog
    monkeypatch.setattr(EventExchange, "follow_catalog", lambda e: e.node == "n2" or follow(e))
    assert_caught("never came", "blackout", workload=WatchedChanges)
