"""One AMQP 1.0 session: its links, and the outcomes that its client gives to deliveries."""

import re

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.clients import Json
from broker.core.counters import AMQP10
from broker.core.session import Session
from broker.model.errors import BrokerError
from broker.model.message import Message, Outcome
from broker.pacing import paced
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.errors import Condition, ConditionError, error_of
from broker.protocols.amqp10.incoming import IncomingLink, PublishingLink
from broker.protocols.amqp10.links import CLOSE_TIMEOUT_S, ConnectionParts, Link, free_number
from broker.protocols.amqp10.management_links import MANAGEMENT_NODE, RequestLink, ResponseLink
from broker.protocols.amqp10.outgoing import VOLATILE_QUEUE, ConsumingLink, ReplyLink
from broker.protocols.amqp10.scanner import Acceptances, Event, Frame, Transfers
from broker.protocols.amqp10.session_output import WINDOW_FRAMES, SessionOutput

FINISH_TIMEOUT_S = 15  # For what a client sent just before it ended the session.

_ANNOTATION_NAME = re.compile("x-[ -~]{0,253}")


class AmqpSession:
    """Passes one channel's frames to its links, and the core's deliveries to theirs."""

    def __init__(
        self,
        connection: ConnectionParts,
        session: Session,
        channel: int,
        frame_max: int,
        begin: p.Begin,
        log: FilteringBoundLogger,
    ) -> None:
        """Raises BrokerError if the user may open no more channels."""
        self.connection, self.session, self.log = connection, session, log
        share = session.memory.output
        self.output = SessionOutput(connection.output, share, channel, frame_max, begin)
        self.links: dict[int, Link] = {}
        self._by_remote_handle: dict[int, Link] = {}
        self._consuming: dict[str, ConsumingLink] = {}  # By consumer tag.
        self._handle_max = min(begin.handle_max, connection.client.terms.most_links - 1)
        self._is_ending = False
        self._last_cancelled: ConsumingLink | None = None
        self.core = session.open_channel(self, lambda _: None, log, AMQP10)

    def answer_begin(self, remote_channel: int) -> None:
        begin = p.Begin(
            remote_channel=remote_channel,
            next_outgoing_id=0,
            incoming_window=WINDOW_FRAMES,
            outgoing_window=WINDOW_FRAMES,
            handle_max=self._handle_max,
        )
        self.output.send(begin)

    # The client's frames

    def handle(self, event: Event) -> None:
        """Raises BrokerError if the whole connection must close."""
        if self._is_ending:
            return
        try:
            self._handle(event)
        except BrokerError as error:
            if error_of(error).condition == Condition.FRAMING_ERROR:
                raise
            self.fail(error)

    def _handle(self, event: Event) -> None:
        if isinstance(event, Transfers):
            self._on_transfers(event, event.handle, len(event.spans))
        elif isinstance(event, Acceptances):
            for numbers in self.output.numbers_of(event.first, event.last):
                self.core.deliveries.settle_between(Outcome.DONE, *numbers)
        elif isinstance(body := event.body, p.Transfer):
            self._on_transfers(event, body.handle, 1)
        elif isinstance(body, p.Flow):
            self._on_flow(body)
        elif isinstance(body, p.Disposition):
            self._on_disposition(body)
        elif isinstance(body, p.Attach):
            self._on_attach(body)
        elif isinstance(body, p.Detach):
            self._link(body.handle).on_detach(body)
            del self._by_remote_handle[body.handle]

    def _link(self, remote_handle: int) -> Link:
        if (link := self._by_remote_handle.get(remote_handle)) is None:
            detail = f"no link has the handle {remote_handle}"
            raise ConditionError(Condition.UNATTACHED_HANDLE, detail)
        return link

    def _on_transfers(self, event: Transfers | Frame, handle: int, frames: int) -> None:
        self.output.next_incoming_id += frames
        if not isinstance(link := self._link(handle), IncomingLink):
            raise ConditionError(Condition.ILLEGAL_STATE, "a receiver has sent a transfer")
        if link.is_open and link.is_listening:
            try:
                link.on_transfers(event)
            except BrokerError as error:
                link.fail_after_earlier_frames(error)

    def _on_flow(self, flow: p.Flow) -> None:
        self.output.on_flow(flow)
        if flow.handle is not None:
            self._link(flow.handle).on_flow(flow)
        elif flow.echo:
            self.output.send_flow()

    def _on_disposition(self, disposition: p.Disposition) -> None:
        """A sender's disposition says nothing new, since every outcome is sent as settled."""
        state, is_settled = disposition.state, disposition.settled
        is_undecided = state is None or isinstance(state, p.Received)
        if disposition.role == p.SENDER or (is_undecided and not is_settled):
            return
        annotations = state.message_annotations if isinstance(state, p.Modified) else {}
        if not all(_ANNOTATION_NAME.fullmatch(name) for name in annotations):
            detail = "the name of an annotation must be 'x-' and up to 253 more ASCII characters"
            raise ConditionError(Condition.INVALID_FIELD, detail)
        first, last = disposition.first, disposition.last
        encoded = {str(name): bytes(value) for name, value in annotations.items()}
        for numbers in self.output.numbers_of(first, first if last is None else last):
            self.core.deliveries.settle_between(_outcome_of(state), *numbers, encoded)
        if not is_settled:
            self.output.send(p.Disposition(p.SENDER, first, last, True, state))

    def _on_attach(self, attach: p.Attach) -> None:
        if attach.handle > (largest := self.connection.client.terms.most_links - 1):
            detail = f"the handle {attach.handle} is above the handle-max of {largest}"
            raise ConditionError(Condition.FRAMING_ERROR, detail)
        if attach.handle in self._by_remote_handle:
            raise ConditionError(Condition.HANDLE_IN_USE, f"the handle {attach.handle} is in use")
        handle = free_number(attach.handle, self.links, self._handle_max, "links")
        self._forget_detached()
        link = self._new_link(attach, handle)
        self.links[handle] = self._by_remote_handle[attach.handle] = link
        link.attach(attach)

    def _new_link(self, attach: p.Attach, handle: int) -> Link:
        source, target = attach.source or p.Source(), attach.target
        if attach.role == p.SENDER:
            is_managing = isinstance(target, p.Target) and target.address == MANAGEMENT_NODE
            return (RequestLink if is_managing else PublishingLink)(self, attach, handle)
        if source.address == MANAGEMENT_NODE:
            return ResponseLink(self, attach, handle)
        is_settled = attach.snd_settle_mode == p.SETTLED
        if source.dynamic and VOLATILE_QUEUE in source.capabilities:
            return ReplyLink(self, attach, handle, is_settled)
        link = ConsumingLink(self, attach, handle, is_settled)
        self._consuming[link.tag] = link
        return link

    def _forget_detached(self) -> None:
        """Drop what is kept for links that have gone, so that it cannot grow with each new one."""
        links = self.links
        self._consuming = {t: c for t, c in self._consuming.items() if links.get(c.handle) is c}
        self.output.forget_settled_ids(self.core.deliveries.unacked.has_any_between)

    # As the core's `DeliverySink`

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        self._consuming[tag].deliver(first_number, redelivered, messages)

    def on_cancelled(self, tag: str) -> None:
        """The detach waits a moment, because `on_timed_out` may follow with the real cause."""
        link = self._last_cancelled = self._consuming[tag]
        error = ConditionError(Condition.RESOURCE_DELETED, f"queue '{link.queue}' was deleted")
        self.output.scheduler.soon(self.connection.guard(lambda: link.fail(error)))

    def on_timed_out(self, timeout_s: float) -> None:
        if link := self._last_cancelled:
            detail = f"a delivery was not settled within {round(timeout_s * 1000)} ms"
            link.fail(ConditionError(Condition.PRECONDITION_FAILED, detail))

    # Ending

    def end(self, error: p.Error | None = None) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.connection.nursery.start_soon(self._end, error)

    def fail(self, error: BrokerError) -> None:
        cause = error_of(error)
        self.log.info("session ended", cause=f"{cause.condition}: {cause.description}")
        self.end(cause)

    async def _end(self, error: p.Error | None) -> None:
        with trio.move_on_after(FINISH_TIMEOUT_S):
            await self.finish()
        self.output.send(p.End(error))
        self.abort()

    async def finish(self) -> None:
        """Carry out what the client has sent, and requeue what it holds. Set a deadline."""
        links = list(self.links.values())
        for consuming in self._consuming.values():
            consuming.stop_answering()
        for link in links:
            if not isinstance(link, IncomingLink):
                await link.wait_idle()
        releases = self.core.close()
        async for link in paced(links):
            await link.wait_idle()
            await link.wind_up()
        with trio.move_on_after(CLOSE_TIMEOUT_S):
            for released in releases:
                await released.wait()

    def abort(self) -> None:
        """Requeue the session's deliveries, and send nothing more."""
        self._is_ending = True
        self.output.close()
        for link in self.links.values():
            link.abort()
        self.links.clear()
        self._by_remote_handle.clear()
        self.session.close_channel(self.core)
        self.connection.forget_session(self.output.channel)

    # For the management API

    @property
    def unconfirmed(self) -> int:
        return sum(each.unsettled for each in self.links.values() if isinstance(each, IncomingLink))

    def describe(self) -> Json:
        output = self.output
        return {
            "channel_number": output.channel,
            "handle_max": self._handle_max,
            "next_incoming_id": output.next_incoming_id & p.MAX_UINT,
            "incoming_window": WINDOW_FRAMES,
            "next_outgoing_id": output.next_outgoing_id & p.MAX_UINT,
            "remote_incoming_window": output.remote_incoming_window,
            "remote_outgoing_window": output.remote_outgoing_window,
            "outgoing_unsettled_deliveries": sum(r.count for r in self.core.deliveries.unacked),
            "incoming_links": self._describe_links(p.RECEIVER),
            "outgoing_links": self._describe_links(p.SENDER),
        }

    def _describe_links(self, role: bool) -> list[Json]:
        return [
            {
                "handle": handle,
                "link_name": link.name,
                "delivery_count": link.delivery_count & p.MAX_UINT,
                **link.describe(),
            }
            for handle, link in sorted(self.links.items())
            if link.role == role
        ]


def _outcome_of(state: p.DeliveryState | None) -> Outcome:
    """A delivery that is settled without an outcome counts as released."""
    if isinstance(state, p.Accepted):
        return Outcome.DONE
    if isinstance(state, p.Rejected):
        return Outcome.REJECT
    if isinstance(state, p.Modified) and state.undeliverable_here:
        return Outcome.REJECT
    has_failed = isinstance(state, p.Modified) and state.delivery_failed
    return Outcome.REQUEUE if has_failed else Outcome.RETURN
