"""Carries a migration out: definitions, then queues, then streams, once or continuously."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager

import trio

from broker.cli.api import Json
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.definitions import DefinitionsImport, definitions_of_queue
from broker.cli.migration.connections import connections_to
from broker.cli.migration.mover import Mover, MoverContext
from broker.cli.migration.old_cluster import (
    STATISTICS_LAG_S,
    OldCluster,
    OldQueue,
    QueueKey,
    number_in,
)
from broker.cli.migration.report import MOST_NAMED, Report, never_taken, row_of
from broker.cli.migration.streams import StreamCopier
from broker.cli.migration.survey import (
    CONCURRENT_QUEUES,
    NOT_DECLARED,
    Survey,
    drop_refused,
    for_each,
    mover_for,
)
from broker.cli.output import count
from broker.model.errors import FatalError

PAUSE_S = 1  # Between two passes over one queue.
STATUS_S = 5
KINDS = ("queue", "stream")
_COLUMNS = ["vhost", "name", "type", "moved", "left", "unacknowledged"]


class Migration:
    """Runs one mover for each queue, and accounts for them at the end."""

    def __init__(
        self, old: OldCluster, target: ClusterClient, survey: Survey, report: Report
    ) -> None:
        self._old, self._target, self._survey, self._report = old, target, survey, report
        self._out = report.out
        self._stopping = trio.Event()
        self._movers: dict[QueueKey, Mover] = {}
        self._limits = {kind: trio.CapacityLimiter(CONCURRENT_QUEUES) for kind in KINDS}
        self._shown: object = None

    async def run(self, follows: bool) -> None:
        """Raises FatalError after its report, if it has not moved all that it could."""
        survey = self._survey
        await survey.imported.declare_first()
        self._out.remark("The definitions are imported.")
        async with connections_to(self._old) as connections:
            context = MoverContext(
                self._old, connections, self._target, survey.identity, self._stopping
            )
            for each in survey.planned:
                mover = self._movers[each.queue.key] = mover_for(each.queue, context)
                mover.left = each.messages
            async with self._stopping_on_a_signal():
                await (self._follow(context) if follows else self._move_once())
            unacknowledged = await self._count_what_is_left()
        self._show_results(unacknowledged)
        survey.imported.say_how_to_start_bridges()
        if self._stopping.is_set() and not follows:
            raise FatalError("the migration was interrupted; run it again to move the rest")
        if failed := sum(each.problem is not None for each in self._movers.values()):
            raise FatalError(f"{count(failed, 'queue')} could not be moved whole; see above")
        await survey.imported.declare_last()
        if survey.refused:
            raise FatalError(f"{count(len(survey.refused), 'definition')} left out; see above")

    @asynccontextmanager
    async def _stopping_on_a_signal(self) -> AsyncIterator[None]:
        """The first signal lets the messages on their way arrive. A second ends the command."""

        async def wait(task_status: trio.TaskStatus[None]) -> None:
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                task_status.started()
                await anext(signals)
            self._out.remark("Finishing the messages that are on their way ...")
            self._stopping.set()

        async with trio.open_nursery() as nursery:
            await nursery.start(wait)
            yield
            nursery.cancel_scope.cancel()

    async def _move_once(self) -> None:
        for kind in KINDS:
            movers = [each for each in self._movers.values() if each.queue.kind == kind]
            total = sum(each.messages for each in self._survey.planned if each.queue.kind == kind)
            with self._out.progress(f"Moving the messages of {kind}s", total) as show:

                async def show_progress(movers: list[Mover] = movers, total: int = total) -> None:
                    show(min(total, sum(each.moved for each in movers)))

                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._repeat, show_progress, 0.2)
                    await for_each(movers, Mover.make_pass)
                    nursery.cancel_scope.cancel()
                await show_progress()

    async def _repeat(self, job: Callable[[], Awaitable[None]], pause_s: float) -> None:
        while not self._stopping.is_set():
            await job()
            with trio.move_on_after(pause_s):
                await self._stopping.wait()

    # Following

    async def _follow(self, context: MoverContext) -> None:
        def start(mover: Mover) -> None:
            async def make_pass() -> None:
                async with self._limits[mover.queue.kind]:
                    await mover.make_pass()

            nursery.start_soon(self._repeat, make_pass, PAUSE_S)

        async def look() -> None:
            try:
                queues = await self._old.queues()
                for queue in await self._declare_new(queues):
                    mover = self._movers[queue.key] = mover_for(queue, context)
                    await mover.count()
                    start(mover)
                await self._show_status(queues)
            except FatalError as error:
                self._out.warning(f"Trying again in {STATUS_S} s: {error}")

        self._out.remark("Following the old cluster. Press Ctrl-C when its clients have moved.")
        async with trio.open_nursery() as nursery:
            for mover in self._movers.values():
                start(mover)
            await self._repeat(look, STATUS_S)

    def _new_among(self, queues: list[OldQueue]) -> list[OldQueue]:
        known = self._movers.keys() | {queue.key for queue, _ in self._survey.staying}
        return [each for each in queues if each.key not in known]

    async def _declare_new(self, queues: list[OldQueue]) -> list[OldQueue]:
        """Import only the new queues and their bindings, so that no change made here is undone."""
        if not (new := [each for each in self._new_among(queues) if not each.reason_to_stay]):
            return []
        everything, declared = await self._old.get("definitions"), []
        exported = {(each["vhost"], each["name"]) for each in everything["queues"]}
        for queue in (each for each in new if each.key in exported):
            definitions = definitions_of_queue(everything, *queue.key)
            refused, replicas = await drop_refused(definitions, self._target)
            self._survey.refused += refused
            if queue.key not in replicas:
                self._survey.staying.append((queue, NOT_DECLARED))
                continue
            imported = DefinitionsImport(self._target, self._out, definitions)
            imported.keep_existing_vhosts()
            await imported.check()
            await imported.declare_first()
            declared.append(queue)
        return declared

    async def _show_status(self, queues: list[OldQueue]) -> None:
        consumers, clients = await self._old.consumers(), await self._old.clients()
        rows = self._rows({e.key: number_in(e.row, "messages_unacknowledged") for e in queues})
        for row in rows:
            row["consumers"] = consumers.get((row["vhost"], row["name"]), [])
        problems = [*self._problems()]
        if self._shown == (status := (rows, clients, problems)):
            return
        self._shown, report = status, self._report
        if not self._out.is_json:  # Standard output then has only the final counts.
            report.say("")
            self._out.table(rows, [*_COLUMNS, "consumers"])
        report.section("Not moving:", problems)
        title = f"Still connected to the old cluster: {count(len(clients), 'client')}"
        report.section(title, clients[:MOST_NAMED])
        if not (clients or problems or any(row["left"] or row["unacknowledged"] for row in rows)):
            report.say("Nothing is left, and no client is connected to the old cluster.")

    # The end

    async def _count_what_is_left(self) -> dict[QueueKey, int]:
        """Returns the unacknowledged messages, once the figures no longer include our own."""
        self._out.remark("Counting what is left in the old cluster ...")
        await trio.sleep(0 if self._old.is_leveret else STATISTICS_LAG_S)
        await for_each(self._movers.values(), Mover.count)
        try:
            queues, staying = await self._old.queues(), self._survey.staying
            unacknowledged = await self._old.unacknowledged()
        except FatalError as error:
            self._out.warning(f"Unacknowledged messages could not be counted: {error}")
            return {}
        staying += [
            (each, each.reason_to_stay or "it was declared after the start; run this again")
            for each in self._new_among(queues)
        ]
        now = {each.key: each for each in queues}
        staying[:] = [(now[queue.key], reason) for queue, reason in staying if queue.key in now]
        return unacknowledged

    def _rows(self, unacknowledged: dict[QueueKey, int]) -> list[Json]:
        return [
            row_of(each.queue)
            | {"moved": each.moved, "left": each.left, "redelivered": each.redelivered}
            | {"unacknowledged": unacknowledged.get(key), "problem": each.problem}
            | {"next_offset": each.copied if isinstance(each, StreamCopier) else None}
            for key, each in self._movers.items()
        ]

    def _problems(self) -> Iterator[str]:
        return (f"{each.queue}: {each.problem}" for each in self._movers.values() if each.problem)

    def _show_results(self, unacknowledged: dict[QueueKey, int]) -> None:
        report, movers = self._report, self._movers.values()
        report.say("")
        columns = [
            *_COLUMNS,
            "redelivered",
            "next_offset",
            *(["problem"] if self._out.is_json else []),
        ]
        self._out.table(self._rows(unacknowledged), columns)
        report.say(f"Moved {count(sum(each.moved for each in movers), 'message')}.")
        if any(each.redelivered for each in movers):
            report.say(
                "The redelivered ones had been out before. If a migration was killed, Leveret may "
                "have some of them twice."
            )
        lines = [*self._problems()]
        for each in movers:
            lines += (f"{each.queue}: {text}" for text in _rest_of(each, unacknowledged))
        report.section("Not taken:", [*lines, *never_taken(self._survey)])


def _rest_of(mover: Mover, unacknowledged: dict[QueueKey, int]) -> Iterator[str]:
    if mover.is_deleted:
        yield "it was deleted in the old cluster meanwhile"
    if mover.left and not mover.problem:
        yield f"{count(mover.left, 'message')} still to move; run this again, or use --follow"
    if isinstance(mover, StreamCopier):
        if not mover.shows_tracking:
            yield "any offsets that consumers stored in the broker: its API does not show them"
    elif held := unacknowledged.get(mover.queue.key):
        yield f"{count(held, 'unacknowledged message')}; stop its consumers, and run this again"
