"""Finds the consumers that sit on their prefetch while messages wait."""

from typing import NamedTuple

import trio

from broker.core.clients import Client, ClientRegistry
from broker.core.consumer import Consumer
from broker.core.statistics import GROUPS_PER_CALL, GroupStatistics, GroupStatus
from broker.diagnosis.wording import command, count, duration, subject
from broker.model.findings import Finding, Report, Scope, Severity
from broker.pacing import paced
from broker.queues.stream.subscription import StreamSubscription

# Many healthy consumers take some seconds for a message. Whoever asks about one queue already
# suspects it, and wants to know about those too.
STALLED_S, STALLED_IN_ONE_QUEUE_S = 30, 3


class _Suspect(NamedTuple):
    """A consumer that has had no room for a message for some time."""

    consumer: Consumer
    connection: str
    user: str
    stalled_s: float


class ConsumerCheck:
    """Looks for stalled consumers among this worker's clients, whatever their protocol.

    Settling a message makes room for the next. So a consumer whose own prefetch is full has settled
    nothing since its last delivery, and nobody need record when it last settled.
    """

    def __init__(self, node: str, clients: ClientRegistry, statistics: GroupStatistics) -> None:
        self._node, self._clients, self._statistics = node, clients, statistics

    async def diagnose(self, report: Report) -> None:
        by_group: dict[int, list[_Suspect]] = {}
        async for client in paced(list(self._clients)):
            for suspect in await _suspects_of(client, report.scope):
                by_group.setdefault(suspect.consumer.queue.record.group, []).append(suspect)
        groups, survey = list(by_group), self._statistics.survey()
        for start in range(0, len(groups), GROUPS_PER_CALL):
            statuses = await survey.gather(groups[start : start + GROUPS_PER_CALL])
            for group, status in statuses.items():
                async for suspect in paced(by_group[group]):
                    if waiting := _waiting_for(suspect.consumer, status):
                        report.add(self._finding(suspect, waiting))

    def _finding(self, suspect: _Suspect, waiting: int) -> Finding:
        consumer, stalled = suspect.consumer, duration(suspect.stalled_s)
        queue, tag = consumer.queue.record, consumer.options.tag
        if _is_own_prefetch_full(consumer):
            held = count(consumer.options.prefetch, "message")
            state = f"holds its whole prefetch of {held} and has settled nothing for {stalled}"
        else:
            limit = consumer.channel.shared_prefetch.limit
            state = f"has got nothing for {stalled}: its channel's prefetch of {limit:,} is full"
        close = command("close_connection", suspect.connection, "stalled")
        return Finding(
            "consumer_stalled",
            Severity.PROBLEM,
            f"Consumer '{tag}' of {subject(queue)}, on the connection {suspect.connection} "
            f"of user '{suspect.user}', {state}.",
            f"It gets no more until it acknowledges or rejects a message, and {waiting:,} more "
            f"{'is' if waiting == 1 else 'are'} waiting. "
            "The application is stuck or slow, or does not acknowledge.",
            "If it is only slow, add consumers. If it is stuck, restart it, or take its messages "
            f"back with {close}.",
            queue.vhost,
            queue.name,
            self._node,
            suspect.connection,
            tag,
        )


async def _suspects_of(client: Client, scope: Scope) -> list[_Suspect]:
    if (session := client.session) is None:
        return []
    least_s = STALLED_S if scope.queue is None else STALLED_IN_ONE_QUEUE_S
    return [
        _Suspect(consumer, client.name, session.user, stalled_s)
        async for consumer in paced(session.consumers())
        if scope.covers_queue(session.vhost, consumer.queue.record.name)
        if (stalled_s := trio.current_time() - consumer.last_delivery_s) >= least_s
        if _is_own_prefetch_full(consumer) or _is_shared_prefetch_full(consumer)
    ]


def _is_own_prefetch_full(consumer: Consumer) -> bool:
    options, subscription = consumer.options, consumer.subscription
    if options.no_ack or subscription is None:
        return False
    return 0 < options.prefetch <= subscription.unsettled


def _is_shared_prefetch_full(consumer: Consumer) -> bool:
    shared = consumer.channel.shared_prefetch
    return not consumer.options.no_ack and 0 < shared.limit <= shared.used


def _waiting_for(consumer: Consumer, status: GroupStatus) -> int:
    if not isinstance(subscription := consumer.subscription, StreamSubscription):
        return status.figures["messages_ready"]
    position = subscription.next_offset
    return 0 if position is None else max(0, status.figures["total_published"] - position)
