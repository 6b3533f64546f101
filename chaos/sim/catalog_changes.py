"""A workload that stores what the first release's catalog could not hold, and looks for it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from typing import NamedTuple

import trio

from broker.auth.passwords import HASHING
from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.records import (
    BCRYPT,
    TRACE_EXCHANGE,
    Binding,
    Destination,
    PolicyRecord,
    UserRecord,
    VHostRecord,
)
from broker.catalog.view import CatalogView
from broker.formats.tables import canonical
from broker.model.errors import BrokerError
from broker.model.option_values import MAX_INTEGER
from chaos.checkers import Checker, Violation
from chaos.history import Event, History, select
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.node import SimulatedNode
from chaos.workloads.base import WorkloadContext

_ANSWER_TIMEOUT_S = 3
_BCRYPT_HASH = b"$2a$04$" + b"." * 53
_LARGEST = canonical(dict.fromkeys(("message-ttl", "expires", "max-length"), MAX_INTEGER))


class Addition(NamedTuple):
    """One new record, how to find it, and whether the first release could hold it."""

    label: str
    change: changes.Change
    is_in: Callable[[Catalog], bool]
    needs_upgrade: bool


class Accepted(Event, frozen=True):
    """A node has answered that a record is stored."""

    label: str
    needs_upgrade: bool
    machine_version: int


class LookedUp(Event, frozen=True):
    """After the faults, a node that had caught up was asked for an accepted record."""

    label: str
    node: str
    was_found: bool


def new_values_wait_for_the_upgrade(history: History) -> Iterator[Violation]:
    for each in select(history, Accepted):
        if each.needs_upgrade and each.machine_version == 1:
            yield Violation(each.at_s, f"{each.label} was stored at machine version 1")


def accepted_records_last(history: History) -> Iterator[Violation]:
    """That includes a protected vhost, which the workload tries to delete."""
    for each in select(history, LookedUp):
        if not each.was_found:
            yield Violation(each.at_s, f"{each.node} lacks {each.label}, or has it altered")


def _protected_vhost(name: str) -> Addition:
    record = VHostRecord(name, is_protected=True)

    def is_in(now: Catalog) -> bool:
        return name in now.vhosts and now.vhosts[name].record == record

    return Addition(f"the protected vhost {name}", changes.PutVHost(record), is_in, True)


def _user(hashing: str, password_hash: bytes, name: str) -> Addition:
    user = UserRecord(name, password_hash, hashing, (), {"max-channels": MAX_INTEGER})
    put, is_new = changes.PutUser(user), hashing == BCRYPT
    return Addition(f"the user {name}", put, lambda now: now.users.get(name) == user, is_new)


def _policy(pattern: str, needs_upgrade: bool, name: str) -> Addition:
    """It reaches the other workloads' queues, which must lose nothing by its numbers."""
    policy = PolicyRecord("/", name, pattern, _LARGEST, "queues", priority=MAX_INTEGER)

    def is_in(now: Catalog) -> bool:
        return policy in now.vhost("/").policies.values()

    return Addition(f"the policy {name}", changes.PutPolicy(policy), is_in, needs_upgrade)


def _trace_binding(name: str) -> Addition:
    binding = Binding("/", TRACE_EXCHANGE, Destination(False, "amq.topic"), name)

    def is_in(now: Catalog) -> bool:
        return binding in now.vhost("/").exchange(TRACE_EXCHANGE).bindings

    return Addition(f"the trace binding {name}", changes.Bind(binding), is_in, True)


_KINDS: Sequence[Callable[[str], Addition]] = (
    _protected_vhost,
    partial(_user, BCRYPT, _BCRYPT_HASH),
    partial(_user, HASHING, b""),
    partial(_policy, ".", False),
    partial(_policy, r"(?x) \Qquorum\E", True),
    _trace_binding,
)


@dataclass(frozen=True)
class CatalogChanges:
    """Adds records through random nodes. Each has its own name, so a late one undoes nothing."""

    cluster: SimulatedCluster
    name: str = "catalog"
    checkers: Sequence[Checker] = (new_values_wait_for_the_upgrade, accepted_records_last)

    async def run(self, context: WorkloadContext) -> None:
        context.ready.set()
        accepted: list[Addition] = []

        async def add(addition: Addition, catalog: CatalogView) -> None:
            await catalog.change(addition.change)
            accepted.append(addition)
            label, version = addition.label, catalog.machine_version
            context.record(Accepted(label, addition.needs_upgrade, version))
            if isinstance(addition.change, changes.PutVHost):
                await catalog.change(changes.DeleteVHost(addition.change.vhost.name))

        async def look_up(node: str, catalog: CatalogView) -> None:
            expected = list(accepted)
            await catalog.require_current()
            for each in expected:
                context.record(LookedUp(each.label, node, each.is_in(catalog.now)))

        numbers, kinds, random = count(1), cycle(_KINDS), context.random
        while await context.sleep_during_faults(random.uniform(0.1, 1)):
            addition = next(kinds)(f"added{next(numbers)}")
            await ask_node(random.choice(self.cluster.nodes), partial(add, addition))
        for node in list(self.cluster.nodes):
            while not await ask_node(node, partial(look_up, node.name)):
                await trio.sleep(0.2)


async def ask_node(node: SimulatedNode, job: Callable[[CatalogView], Awaitable[None]]) -> bool:
    """Run the job in the node's process, which may die. Returns whether it succeeded in time."""
    if not node.is_ready or node.is_paused:
        return False
    ended, has_succeeded = trio.Event(), False

    async def run(catalog: CatalogView) -> None:
        nonlocal has_succeeded
        with suppress(BrokerError):
            await job(catalog)
            has_succeeded = True
        ended.set()

    node.parts.nursery.start_soon(run, node.parts.catalog)
    with trio.move_on_after(_ANSWER_TIMEOUT_S):
        await ended.wait()
    return has_succeeded
