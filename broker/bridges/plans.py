"""Works out from the catalog which shovels and federation links there should be."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import trio

from broker.bridges.shovel_definition import ShovelDefinition, read_shovel
from broker.bridges.upstreams import ALL_UPSTREAMS, Upstream, read_upstream
from broker.catalog.bridges import SHOVEL, UPSTREAM, UPSTREAM_SET, BridgeKey, BridgeParameter
from broker.catalog.policy_keys import Definition
from broker.catalog.records import ExchangeRecord, QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import decode_table
from broker.model.queue_options import FEDERATION_KEYS
from broker.pacing import paced

INTERNAL_PURPOSE = "x-internal-purpose"  # It marks what a link has declared at its upstream.


class ShovelPlan(NamedTuple):
    """A shovel that should exist. A running one starts anew when its plan changes."""

    key: BridgeKey
    is_stopped: bool
    parameter: BridgeParameter
    definition: ShovelDefinition


class LinkPlan(NamedTuple):
    """A federation link that should exist. A running one starts anew when its plan changes."""

    key: BridgeKey
    is_stopped: bool
    upstream: Upstream
    downstream: ExchangeRecord | QueueRecord


Plan = ShovelPlan | LinkPlan
_Member = tuple[BridgeParameter, Upstream]


def upstream_queues_of(plan: Plan) -> set[object]:
    """Identify the queue of an exchange's link at each URI, whatever its upstream is called."""
    if isinstance(plan, ShovelPlan) or (key := plan.key).kind != "exchange":
        return set()
    ends = key.vhost, key.name, key.upstream_name
    return {(uri.address, uri.vhost, *ends) for uri in plan.upstream.uris(key.vhost)}


class Planner:
    """Derives the plans, and keeps them until the metadata changes."""

    def __init__(self, catalog: CatalogView) -> None:
        self._catalog = catalog
        self._plans: dict[BridgeKey, Plan] = {}
        self._planned_index = -1
        self._planning = trio.StrictFIFOLock()

    async def plans(self) -> dict[BridgeKey, Plan]:
        """They follow every change that this node had applied when it was called."""
        async with self._planning:
            if (index := self._catalog.applied_index) != self._planned_index:
                plans: dict[BridgeKey, Plan] = {}
                for vhost in list(self._catalog.now.bridges.parameters):
                    await self._plan_shovels(vhost, plans)
                    await self._plan_links(vhost, plans)
                self._plans, self._planned_index = plans, index
            return self._plans

    async def _plan_shovels(self, vhost: str, plans: dict[BridgeKey, Plan]) -> None:
        async for parameter in paced(self._catalog.now.bridges.of_vhost(vhost)):
            if parameter.component == SHOVEL:
                known = self._plans.get(key := BridgeKey(vhost, "shovel", parameter.name))
                if not (isinstance(known, ShovelPlan) and known.parameter == parameter):
                    definition = read_shovel(msgspec.json.decode(parameter.json))
                    known = ShovelPlan(key, parameter.is_stopped, parameter, definition)
                plans[key] = known

    async def _plan_links(self, name: str, plans: dict[BridgeKey, Plan]) -> None:
        catalog = self._catalog
        vhost, parameters = catalog.now.vhosts.get(name), catalog.now.bridges.of_vhost(name)
        if vhost is None or not any(each.component == UPSTREAM for each in parameters):
            return
        records: list[ExchangeRecord | QueueRecord] = [e.record for e in vhost.exchanges.values()]
        records += vhost.queues.values()
        members: dict[tuple[str, str], list[_Member]] = {}  # By a policy's key and its value.
        async for record in paced(records):
            choice = _choice_in(catalog.definition_for(record))
            if choice and _can_be_federated(record):
                if choice not in members:
                    members[choice] = list(self._members(parameters, *choice))
                for plan in _links_of(record, members[choice]):
                    plans.setdefault(plan.key, plan)

    def _members(
        self, parameters: list[BridgeParameter], policy_key: str, value: str
    ) -> Iterator[_Member]:
        """The upstreams that a policy selects. A name that none has selects nothing."""
        upstreams = {each.name: each for each in parameters if each.component == UPSTREAM}
        members: list[dict[str, Any]] = []
        if policy_key == UPSTREAM:
            members = [{"upstream": value}]
        elif policy_key != UPSTREAM_SET:
            pattern = self._catalog.pattern(value)
            members = [{"upstream": name} for name in upstreams if pattern.search(name)]
        elif value == ALL_UPSTREAMS:
            members = [{"upstream": name} for name in upstreams]
        else:
            for each in parameters:
                if (each.component, each.name) == (UPSTREAM_SET, value):
                    members = msgspec.json.decode(each.json)
        for member in members:
            if parameter := upstreams.get(member["upstream"]):
                yield parameter, read_upstream(msgspec.json.decode(parameter.json), member)


def _choice_in(definition: Definition) -> tuple[str, str] | None:
    return next(((key, definition[key]) for key in FEDERATION_KEYS if key in definition), None)


def _can_be_federated(record: ExchangeRecord | QueueRecord) -> bool:
    if isinstance(record, ExchangeRecord):
        return not record.internal
    return record.type != "stream" and INTERNAL_PURPOSE not in decode_table(record.arguments)


def _links_of(record: ExchangeRecord | QueueRecord, members: list[_Member]) -> Iterator[LinkPlan]:
    for parameter, upstream in members:
        if isinstance(record, ExchangeRecord):
            there = upstream.exchange or record.name
            key = BridgeKey(record.vhost, "exchange", record.name, parameter.name, there)
        else:
            there = upstream.queue or record.name
            key = BridgeKey(record.vhost, "queue", record.name, parameter.name, there)
        yield LinkPlan(key, parameter.is_stopped, upstream, record)
