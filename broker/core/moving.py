"""An operator's requests to move, replay and remove a queue's messages."""

import trio
from msgspec.structs import asdict

from broker.auth.access import AccessControl
from broker.catalog.events import event_about
from broker.catalog.view import CatalogView
from broker.core import fetching
from broker.core.flow_control import PublishWindow
from broker.core.topology import Topology
from broker.formats.address import address
from broker.formats.tables import to_json
from broker.model.errors import InvalidRequestError, NotFoundError, NotSupportedError
from broker.model.option_values import MAX_INTEGER
from broker.queues.base import CALL_TIMEOUT_S, QueueHandle
from broker.queues.fifo import operations as op
from broker.queues.fifo.handle import FifoQueueHandle

FIRST_POLL_S, SLOWEST_POLL_S = 0.005, 0.2


class QueueMoves:
    """Starts, watches and cancels the moves out of one queue, which the user may read."""

    def __init__(
        self,
        source: QueueHandle,
        access: AccessControl,
        catalog: CatalogView,
        topology: Topology,
        window: PublishWindow,
    ) -> None:
        if not isinstance(source, FifoQueueHandle):
            raise NotSupportedError(f"only retention removes messages from stream {source.record}")
        self._source, self._access, self._catalog = source, access, catalog
        self._topology, self._window = topology, window
        self.runs_in_cluster = source.cluster_version >= op.MOVES_VERSION

    async def _call(self, operation: op.MoveOperation) -> op.MoveReports:
        if not self.runs_in_cluster:
            raise InvalidRequestError(
                "this must wait until every node is upgraded, and the upgrade is not held"
            )
        result: op.MoveReports | op.Denied = await self._source.call(operation)
        if isinstance(result, op.Denied):
            raise InvalidRequestError(f"{self._source.record} {result.reason}")
        return result

    async def _record(self, key: str, **details: object) -> None:
        given = to_json({name: value for name, value in details.items() if value not in (None, {})})
        await self._catalog.record_event(event_about(self._source.record, key, **given))

    async def _destination(self, name: str) -> QueueHandle:
        await self._access.check_publish(address("", name))
        destination = await self._topology.find_queue(self._access.vhost, name)
        fetching.require_movable(self._source, destination)
        return destination

    async def start_move(
        self, destination: str, count: int | None, position: op.MessagePosition | None
    ) -> op.MoveReport:
        await self._destination(destination)
        request = op.StartMove(destination, count or MAX_INTEGER, position)
        report = (await self._call(request)).reports[-1]
        offset = position.offset if position else None
        await self._record("queue.move.started", to=destination, count=count, offset=offset)
        return report

    async def start_replay(self, wanted: op.DeadLetterFilter, count: int | None) -> op.MoveReport:
        # The right to the default exchange is the right to publish to any queue.
        await self._access.check("write", "exchange", "")
        request = op.StartMove(None, count or MAX_INTEGER, None, wanted)
        report = (await self._call(request)).reports[-1]
        filters = asdict(wanted) | {"headers": sorted(wanted.headers) or None}  # No values.
        await self._record("queue.replay.started", count=count, **filters)
        return report

    async def remove(self, position: op.MessagePosition) -> None:
        await self._call(op.RemoveMessage(position))
        await self._record("queue.message.deleted", offset=position.offset)

    async def reports(self) -> op.MoveReports:
        return await self._call(op.DescribeMoves())

    async def cancel(self, move: int) -> op.MoveReport:
        """A batch that is under way is finished first."""
        report = self.report_in(await self._call(op.CancelMove(move)), move)
        if report.is_cancelled:
            await self._record("queue.move.cancelled", move=move)
        return report

    def report_in(self, reports: op.MoveReports, move: int) -> op.MoveReport:
        for report in reports.reports:
            if report.id == move:
                return report
        raise NotFoundError(f"{self._source.record} has no move {move}")

    async def move_and_wait(
        self, destination: str, count: int, position: op.MessagePosition | None
    ) -> fetching.MoveResult:
        """Move messages, and cancel the move if it makes no progress for some time."""
        if not (self.runs_in_cluster or position):
            queue = await self._destination(destination)
            return await fetching.move(self._source, queue, count, self._window)
        report = await self.start_move(destination, count, position)
        pause_s, progress, progress_at = FIRST_POLL_S, 0, trio.current_time()
        while True:
            reports = await self.reports()
            report = self.report_in(reports, report.id)
            if report.is_done:
                refusal = "it was cancelled" if report.is_cancelled else None
                refusal = report.refusals.get(destination, refusal)
                return fetching.MoveResult(report.moved, reports.ready, refusal)
            # An earlier move to that queue comes first, so its progress counts too.
            moved = sum(each.moved for each in reports.reports if each.destination == destination)
            if moved != progress:
                progress, progress_at = moved, trio.current_time()
            elif trio.current_time() > progress_at + CALL_TIMEOUT_S:
                report = await self.cancel(report.id)
                refusal = (
                    f"queue '{destination}' does not answer; {report.under_way} more messages "
                    "leave if it has stored them, and otherwise return"
                )
                return fetching.MoveResult(report.moved, reports.ready, refusal)
            await trio.sleep(pause_s)
            pause_s = min(2 * pause_s, SLOWEST_POLL_S)
