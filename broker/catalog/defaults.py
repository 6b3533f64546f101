"""What a node's configuration adds to each new vhost, and how large it lets the catalog grow.

The node that submits a change applies these, so the state machine knows nothing of them.
"""

from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.patterns import Pattern
from broker.catalog.records import (
    DEFAULT_VHOST,
    Permission,
    PolicyRecord,
    UserRecord,
    VHostRecord,
    event_exchange,
)
from broker.model.errors import InvalidRequestError


class VHostDefaults(NamedTuple):
    """Each limit, policy and user comes with the pattern of the vhosts that get it."""

    queue_type: str = "classic"
    limits: tuple[tuple[str, dict[str, int]], ...] = ()  # Only the first that matches applies.
    policies: tuple[tuple[str, PolicyRecord], ...] = ()
    users: tuple[tuple[str, UserRecord, Permission], ...] = ()
    event_vhost: str = DEFAULT_VHOST

    def record(self, vhost: str) -> VHostRecord:
        return VHostRecord(vhost, default_queue_type=self.queue_type)

    def changes_for(self, vhost: str, users: Container[str]) -> Iterator[changes.SingleChange]:
        """What follows the creation of a vhost. Existing `users` keep their passwords."""
        if vhost == self.event_vhost != DEFAULT_VHOST:
            yield changes.DeclareExchange(event_exchange(vhost), None)
        limits = next((each for pattern, each in self.limits if _matches(pattern, vhost)), {})
        for limit, value in limits.items():
            yield changes.SetLimit("vhost", vhost, limit, value)
        for pattern, policy in self.policies:
            if _matches(pattern, vhost):
                yield changes.PutPolicy(replace(policy, vhost=vhost))
        for pattern, user, permission in self.users:
            if _matches(pattern, vhost):
                if user.name not in users:
                    yield changes.PutUser(user)
                yield changes.PutPermission(replace(permission, vhost=vhost))


def _matches(text: str, vhost: str) -> bool:
    """A name that makes the pattern time out must not escape its limits."""
    pattern = Pattern(text)
    if (matches := pattern.search(vhost)) is None:
        raise pattern.too_slow(vhost)
    return matches


class CatalogLimits(NamedTuple):
    """The most that the cluster may have of each. None is no limit."""

    vhosts: int | None = None
    queues: int | None = None
    exchanges: int | None = None

    def require_room(self, catalog: Catalog, change: changes.Change) -> None:
        """Changes that are under way at the same moment may together exceed a limit."""
        if self == (None, None, None):
            return
        vhosts, added = catalog.vhosts, Counter[str]()
        for step in change.changes if isinstance(change, changes.Batch) else [change]:
            match step:
                case changes.PutVHost(record):
                    added["vhost"] += record.name not in vhosts
                case changes.CreateQueue(queue):
                    vhost = vhosts.get(queue.vhost)
                    added["queue"] += not (vhost and queue.name in vhost.queues)
                case changes.DeclareExchange(exchange):
                    vhost = vhosts.get(exchange.vhost)
                    added["exchange"] += not (vhost and exchange.name in vhost.exchanges)
        exchanges = sum(len(each.exchanges) for each in vhosts.values() if added["exchange"])
        for kind, count, limit in (
            ("vhost", len(vhosts), self.vhosts),
            ("queue", len(catalog.queues), self.queues),
            ("exchange", exchanges, self.exchanges),
        ):
            if limit is not None and added[kind] and count + added[kind] > limit:
                raise InvalidRequestError(f"{kind} limit in cluster ({limit}) is reached")
