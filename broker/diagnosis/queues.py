"""Examines every queue within a diagnosis's scope, a batch at a time."""

import trio

from broker.catalog.catalog import Catalog
from broker.catalog.mqtt_routes import MQTT_STORE
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.core.statistics import GROUPS_PER_CALL, GroupStatistics, GroupStatus, StatusSurvey
from broker.diagnosis import messages, replicas
from broker.diagnosis.dead_letters import DeadLetterCheck, DeadLetterSources
from broker.diagnosis.messages import ExaminedQueue
from broker.diagnosis.queue_facts import QueueFactFinder, QueueFacts
from broker.model.findings import Report, Scope
from broker.pacing import paced
from broker.queues.delays import delay_queue_record
from broker.queues.fifo.precedence import rules_now
from cluster.interface import METADATA_GROUP, MetadataView, Peers, RaftGroups

SECOND_TRY_S = 1  # A queue may be in an election, or its leader busy, without having stopped.


async def queues_in(scope: Scope, catalog: Catalog) -> list[QueueRecord]:
    """These include the queues in which delayed exchanges keep messages, and the MQTT stores."""
    queues = [*catalog.queues.values()]
    if scope.queue is None:
        queues += map(delay_queue_record, catalog.delayed_exchanges.values())
        queues += [routes.record.as_queue() for routes in catalog.mqtt_stores.values()]
    return [queue async for queue in paced(queues) if scope.covers_queue(queue.vhost, queue.name)]


class QueueCheck:
    """Gathers the state of queues from their leaders, and passes it to the checks that judge it."""

    def __init__(
        self,
        peers: Peers,
        groups: RaftGroups,
        metadata: MetadataView[Catalog],
        catalog: CatalogView,
        statistics: GroupStatistics,
        facts: QueueFactFinder,
        dead_letters: DeadLetterCheck,
    ) -> None:
        self._peers, self._groups, self._metadata, self._catalog = peers, groups, metadata, catalog
        self._statistics, self._facts, self._dead_letters = statistics, facts, dead_letters

    async def diagnose(self, queues: list[QueueRecord], report: Report) -> None:
        survey = self._statistics.survey()
        for status in (await survey.gather([METADATA_GROUP])).values():
            for finding in replicas.risks(None, status, self._metadata.registry):
                report.add(finding)
        sources = DeadLetterSources(self._catalog, self._dead_letters, survey)
        if silent := await self._examine(queues, survey, sources, report):
            await trio.sleep(SECOND_TRY_S)
            silent = await self._examine(silent, self._statistics.survey(), sources, report)
        async for queue in paced(silent):
            if group := self._groups.record_of(queue.group):  # Or else it was deleted meanwhile.
                outage = self._groups.outage(group.id, "it")
                report.add(replicas.unavailable(queue, group, self._peers.reachable(), outage))

    async def _examine(
        self,
        queues: list[QueueRecord],
        survey: StatusSurvey,
        sources: DeadLetterSources,
        report: Report,
    ) -> list[QueueRecord]:
        """Returns those of which no leader has answered."""
        silent: list[QueueRecord] = []
        for start in range(0, len(queues), GROUPS_PER_CALL):
            batch = queues[start : start + GROUPS_PER_CALL]
            statuses = await survey.gather([queue.group for queue in batch])
            silent += [queue for queue in batch if queue.group not in statuses]
            running = [(queue, statuses[queue.group]) for queue in batch if queue.group in statuses]
            async for queue, status in paced(running):
                for finding in replicas.risks(queue, status, self._metadata.registry):
                    report.add(finding)
            fifos = [each for each in running if each[0].type not in ("stream", MQTT_STORE)]
            await self._examine_messages(fifos, survey, sources, report)
        return silent

    async def _examine_messages(
        self,
        running: list[tuple[QueueRecord, GroupStatus]],
        survey: StatusSurvey,
        sources: DeadLetterSources,
        report: Report,
    ) -> None:
        facts = await self._facts.gather([status for _, status in running])
        routes: list[tuple[ExaminedQueue, QueueRecord]] = []
        unread: list[ExaminedQueue] = []
        async for record, status in paced(running):
            if record.group not in self._metadata.registry.groups:
                continue
            rules = rules_now(self._catalog, record)
            queue = ExaminedQueue(record, rules, status, facts.get(record.group, QueueFacts()))
            if messages.lacks_consumer(queue, is_asked_about=report.scope.queue is not None):
                unread.append(queue)
            for finding in (*messages.findings(queue), *self._dead_letters.missing_target(queue)):
                report.add(finding)
            routes += [(queue, target) for target in self._dead_letters.targets_of(queue)]
        async for queue in paced(unread):
            report.add(messages.without_consumer(queue, await sources.of(queue.record)))
        for start in range(0, len(routes), GROUPS_PER_CALL):
            batch = routes[start : start + GROUPS_PER_CALL]
            statuses = await survey.gather(sorted({target.group for _, target in batch}))
            async for queue, target in paced(batch):
                its_status = statuses.get(target.group)
                for finding in self._dead_letters.blocked_target(queue, target, its_status):
                    report.add(finding)
