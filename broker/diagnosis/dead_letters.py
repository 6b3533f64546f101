"""Finds the queues whose dead letters have no target, or one that cannot take them."""

from collections.abc import Iterator

from broker.catalog.records import Destination, QueueRecord
from broker.catalog.view import CatalogView
from broker.core.statistics import GROUPS_PER_CALL, GroupStatus, StatusSurvey
from broker.diagnosis.messages import ExaminedQueue, reached_limit
from broker.diagnosis.wording import count, subject
from broker.formats.properties import NO_PROPERTIES
from broker.model.findings import Finding, Severity
from broker.pacing import paced
from broker.queues.fifo.forwarding_backlogs import NO_ROUTE
from broker.queues.fifo.precedence import rules_now
from broker.queues.fifo.rules import QueueRules
from broker.queues.router import Router
from broker.routing import DELAYED_TYPE

MOST_KEYS = MOST_TARGETS = 20  # That are examined for one queue.
MOST_SOURCES = 3  # That are named for one queue.


class DeadLetterCheck:
    """Follows a queue's dead letters to their targets, by the bindings and without sending any."""

    def __init__(self, catalog: CatalogView, router: Router) -> None:
        self._catalog, self._router = catalog, router

    def targets_of(self, queue: ExaminedQueue) -> list[QueueRecord]:
        """The queues for which its dead letters wait, and those that are likely to get the next."""
        catalog, record, rules = self._catalog.now, queue.record, queue.rules
        awaited = [
            catalog.queues[g] for g in queue.facts.waiting_dead_letters if g in catalog.queues
        ]
        likely = self.likely_targets(record, rules)
        targets = {each.group: each for each in (*awaited, *likely) if each.group != record.group}
        return list(targets.values())[:MOST_TARGETS]

    def likely_targets(self, record: QueueRecord, rules: QueueRules) -> list[QueueRecord]:
        vhost = self._catalog.now.vhosts.get(record.vhost)
        if not vhost or rules.dead_letter_exchange is None or record.type == DELAYED_TYPE:
            return []
        if rules.dead_letter_routing_key is not None:
            keys = [rules.dead_letter_routing_key]
        else:  # A dead letter keeps the key with which it came.
            bindings = vhost.bindings_to(Destination(True, record.name))[:MOST_KEYS]
            keys = [record.name, *(binding.key for binding in bindings)]
        names, *_ = self._router.reach(vhost, rules.dead_letter_exchange, keys, NO_PROPERTIES)
        return [vhost.queues[name] for name in names if name in vhost.queues]

    def missing_target(self, queue: ExaminedQueue) -> Iterator[Finding]:
        waiting = queue.facts.waiting_dead_letters.get(NO_ROUTE, 0)
        cause = self._why_unroutable(queue)
        if waiting and not cause:
            cause = f"No binding of exchange '{queue.rules.dead_letter_exchange}' matches them."
        if cause:
            has_happened = waiting or queue.status.figures["total_dead_lettered"]
            yield queue.finding(
                "dead_letter_target_missing",
                Severity.PROBLEM if has_happened else Severity.RISK,
                f"The dead letters of {subject(queue.record)} have no target. "
                + _fate(queue, waiting),
                cause,
                "Declare what is missing and bind a queue, or correct the queue's "
                "dead-letter-exchange and dead-letter-routing-key.",
            )

    def _why_unroutable(self, queue: ExaminedQueue) -> str | None:
        """Only what is certain. A dead letter's own key and headers may give it a route."""
        vhost = self._catalog.now.vhosts.get(queue.record.vhost)
        name, key = queue.rules.dead_letter_exchange, queue.rules.dead_letter_routing_key
        if vhost is None or name is None or queue.record.type == DELAYED_TYPE:
            return None
        if (exchange := vhost.exchanges.get(name)) is None:
            return f"Its dead-letter exchange '{name}' does not exist."
        queues, _, reads_properties, visited = self._router.reach(
            vhost, name, [key or ""], NO_PROPERTIES
        )
        if queues:
            return None
        if name and not exchange.bindings and len(visited) == 1:  # It has no alternate.
            return f"Nothing is bound to its dead-letter exchange '{name}'."
        if key is None or reads_properties:
            return None
        if not name:
            return f"They go to the queue '{key}', which does not exist."
        return f"Its dead-letter exchange '{name}' routes the key '{key}' to no queue."

    def blocked_target(
        self, queue: ExaminedQueue, target: QueueRecord, status: GroupStatus | None
    ) -> Iterator[Finding]:
        """`status` is the target's, or None if it has no leader."""
        waiting = queue.facts.waiting_dead_letters.get(target.group, 0)
        going = f"The dead letters of {subject(queue.record)} go to '{target.name}', which"
        if status is None:
            if waiting:
                yield queue.finding(
                    "dead_letter_target_down",
                    Severity.PROBLEM,
                    f"{going} has stopped. {_fate(queue, waiting)}",
                    "That queue has no leader.",
                    "Bring its nodes back, or send the dead letters elsewhere.",
                )
            return
        if target.type == "stream":
            return
        rules = rules_now(self._catalog, target)
        if limit := reached_limit(rules, status.figures):
            drops_head = rules.overflow == "drop-head"
            yield queue.finding(
                "dead_letter_target_full",
                Severity.RISK if drops_head else Severity.PROBLEM,
                f"{going} is full. "
                + ("Each new one pushes out the oldest." if drops_head else _fate(queue, waiting)),
                f"Queue '{target.name}' has reached its {limit}.",
                "Consume or replay the messages in that queue, or raise its limit.",
            )


class DeadLetterSources:
    """Finds, once for a diagnosis, the queues whose failed messages each queue gets.

    A queue that nobody reads and that has no length limit only delays messages. Its target is
    an ordinary queue, so it does not count as a source.
    """

    def __init__(self, catalog: CatalogView, check: DeadLetterCheck, survey: StatusSurvey) -> None:
        self._catalog, self._check, self._survey = catalog, check, survey
        self._by_vhost: dict[str, dict[int, list[str]]] = {}  # And then by the target's group.

    async def of(self, target: QueueRecord) -> list[str]:
        if target.vhost not in self._by_vhost:
            self._by_vhost[target.vhost] = await self._find_in(target.vhost)
        return self._by_vhost[target.vhost].get(target.group, [])[:MOST_SOURCES]

    async def _find_in(self, name: str) -> dict[int, list[str]]:
        vhost = self._catalog.now.vhosts.get(name)
        candidates = [
            (queue, rules)
            async for queue in paced([*vhost.queues.values()] if vhost else [])
            if queue.type != "stream" and queue.group in self._catalog.now.queues
            if (rules := rules_now(self._catalog, queue)).dead_letter_exchange is not None
        ]
        sources: dict[int, list[str]] = {}
        for start in range(0, len(candidates), GROUPS_PER_CALL):
            batch = candidates[start : start + GROUPS_PER_CALL]
            statuses = await self._survey.gather([queue.group for queue, _ in batch])
            async for queue, rules in paced(batch):
                if not _only_delays(rules, statuses.get(queue.group)):
                    for target in self._check.likely_targets(queue, rules):
                        if target.group != queue.group:
                            sources.setdefault(target.group, []).append(queue.name)
        return sources


def _only_delays(rules: QueueRules, status: GroupStatus | None) -> bool:
    is_read = status and (status.figures["consumers"] or status.figures["total_delivered"])
    return not is_read and rules.max_length is None and rules.max_length_bytes is None


def _fate(queue: ExaminedQueue, waiting: int) -> str:
    if not queue.rules.dead_letter_at_least_once:
        return "They are dropped."
    return f"They stay in their queue, which keeps {count(waiting, 'message')} that way now."
