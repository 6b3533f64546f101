"""Reports failed logins to the audit log, at a rate that no client can raise."""

from collections import Counter

import trio

from broker.catalog.audit_log import Event, Section
from broker.catalog.changes import RecordEvents
from broker.catalog.view import CatalogView
from broker.model.actor import Actor

LOGIN_FAILURE = "user.authentication.failure"
GATHER_S = 0.5
REPORT_INTERVAL_S = 5
ACTORS_PER_REPORT = 20
NAME_CHARACTERS = 100
OTHERS = Actor("(others)")


def shown_name(name: str) -> str:
    """A client that has not logged in may give any name."""
    return name[:NAME_CHARACTERS].encode(errors="replace").decode()


class FailedLoginReporter:
    """Counts this worker's failed logins, and has one report of them under way at a time."""

    def __init__(self, catalog: CatalogView, nursery: trio.Nursery) -> None:
        self._catalog, self._nursery = catalog, nursery
        self._counts: Counter[Actor] = Counter()
        self._is_running = False

    def note(self, name: str, host: str, protocol: str) -> None:
        actor = Actor(shown_name(name), host, protocol)
        has_room = actor in self._counts or len(self._counts) < ACTORS_PER_REPORT
        self._counts[actor if has_room else OTHERS] += 1
        if not self._is_running:
            self._is_running = True
            self._nursery.start_soon(self._report)

    async def _report(self) -> None:
        await trio.sleep(GATHER_S)
        while self._counts:
            counts, self._counts = self._counts, Counter()
            events = [(a, Event(LOGIN_FAILURE, {}, Section.LOGINS, n)) for a, n in counts.items()]
            await self._catalog.commit_events(RecordEvents(events))
            await trio.sleep(REPORT_INTERVAL_S)
        self._is_running = False
