"""Copies a store's filters to the catalog, from which all nodes route."""

from contextlib import suppress

from broker.catalog.changes import UpdateMqttRoutes
from broker.catalog.mqtt_routes import UNUSED, MqttRoutes
from broker.catalog.view import CatalogView
from broker.model.errors import UnavailableError
from broker.pacing import paced
from broker.queues.mqtt.machine import MqttMachine
from raft.replica import Replica

FILTERS_PER_CHANGE = 500


class RouteUpdater:
    """Sends the catalog what has changed, for one term of a store's leader.

    Each update names the catalog's revision that it builds on, and is ignored for any other. So a
    former leader's late update cannot remove a filter that has found a subscriber since.
    """

    def __init__(self, replica: Replica, machine: MqttMachine, catalog: CatalogView) -> None:
        self._replica, self._machine, self._catalog = replica, machine, catalog
        self._leadership = replica.leadership
        # The catalog's revision that lacks only the machine's `changed_filters`, if one is known.
        self._revision: int | None = None

    @property
    def outdated(self) -> MqttRoutes | None:
        """The catalog's routes, if they are behind the store and this term has not ended."""
        routes = self._catalog.now.mqtt_stores.get(self._replica.id)
        is_behind = routes and routes.record.version < self._machine.state.routes_version
        return routes if is_behind and self._replica.leadership is self._leadership else None

    async def run(self) -> None:
        while routes := self.outdated:
            with suppress(UnavailableError):
                await self._update(routes)

    async def _update(self, routes: MqttRoutes) -> None:
        sessions, version = self._machine.sessions, self._machine.state.routes_version
        revision, known = routes.record.revision, routes.filters.values
        filters, sessions.changed_filters = sessions.changed_filters, {}
        if revision != self._revision:
            filters = dict.fromkeys([*known, *sessions.subscriptions.filters])
        self._revision = None
        uses = [
            (each, use)
            async for each in paced(filters)
            if (use := sessions.subscriptions.use_of(each)) != known.get(each, UNUSED)
        ]
        for start in range(0, len(uses) or 1, FILTERS_PER_CHANGE):
            stop = start + FILTERS_PER_CHANGE
            reached = version if stop >= len(uses) else None
            update = UpdateMqttRoutes(self._replica.id, revision, dict(uses[start:stop]), reached)
            if not await self._catalog.change(update):
                return
            revision += 1
        self._revision = revision
