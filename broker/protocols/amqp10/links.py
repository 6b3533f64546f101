"""What every link does: it attaches, carries out its frames in order, and detaches."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from broker.core.broker import Broker
from broker.core.channel import SessionChannel
from broker.core.clients import Json
from broker.core.guard import Parameters
from broker.core.session import Session
from broker.formats.amqp10 import decode
from broker.model.errors import BrokerError
from broker.pacing import pace
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.errors import Condition, ConditionError, error_of
from broker.protocols.amqp10.session_output import SessionOutput
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from raft.scheduler import Job

CLOSE_TIMEOUT_S = 5  # How long a link or a session that ends waits for its queues to answer.
STEP_COST_BYTES = 300
MAX_NAME_CHARACTERS = 2048  # Of a link's name and of its address.

Work = Coroutine[Any, Any, None]
Step = Callable[[], Work | None]  # It does what it can at once, and returns the rest.


class HeldInput:
    """Counts the input that one connection's links hold."""

    def __init__(self, on_freed: Job) -> None:
        self.arriving_bytes = 0  # In messages whose last frame is yet to come.
        self.waiting_bytes = 0  # In frames that wait for their links.
        self.on_freed = on_freed

    @property
    def size_bytes(self) -> int:
        return self.arriving_bytes + self.waiting_bytes


class ConnectionParts(Protocol):
    """What sessions and links need of their connection."""

    broker: Broker
    client: ClientInfo
    output: SocketOutput
    nursery: trio.Nursery
    held: HeldInput

    def guard(self, function: Callable[Parameters, None], /) -> Callable[Parameters, None]: ...
    def close_with(self, error: BrokerError) -> None: ...
    def forget_session(self, channel: int) -> None: ...
    def note_blocked_link(self, reason: str | None) -> None: ...


class LinkOwner(Protocol):
    """What a link needs of its session."""

    connection: ConnectionParts
    session: Session
    core: SessionChannel
    output: SessionOutput
    log: FilteringBoundLogger
    links: dict[int, "Link"]  # By our handle, until we have sent their detach.

    def fail(self, error: BrokerError) -> None: ...


def free_number(preferred: int, used: Container[int], largest: int, things: str) -> int:
    """Choose our handle or channel. The client may reuse its own before ours is free again."""
    for numbers in ((preferred,), range(largest + 1)):
        for number in numbers:
            if number <= largest and number not in used:
                return number
    detail = f"at most {largest + 1} {things} may be open or closing"
    raise ConditionError(Condition.RESOURCE_LIMIT_EXCEEDED, detail)


class Link(ABC):
    """One link. A step that must wait holds up its later steps, but no other link."""

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int) -> None:
        self.name, self.handle, self.role = attach.name, handle, not attach.role
        self.address: str | None = None
        self.delivery_count = 0  # This does not wrap around.
        self.is_open = True  # Until it begins to close, after which its frames are ignored.
        self._owner, self._session, self._output = owner, owner.session, owner.output
        self._held = owner.connection.held
        self._temporary_queue: str | None = None
        self._is_attached = self._is_busy = False
        self._steps: deque[tuple[Step, int]] = deque()
        self._idle, self._working = trio.lowlevel.ParkingLot(), trio.CancelScope()

    # What each kind of link adds

    @abstractmethod
    async def _open(self, attach: p.Attach) -> None:
        """Find what the link names, and call `_answer`. Raises BrokerError to refuse the link."""

    @abstractmethod
    def on_flow(self, flow: p.Flow) -> None: ...

    @abstractmethod
    async def _settle_up(self) -> None:
        """Finish with its queue before it detaches. The caller sets a deadline."""

    @abstractmethod
    def _release(self) -> None:
        """Give back what it holds, at once. It may be called twice."""

    @abstractmethod
    def describe(self) -> Json: ...

    # Running its steps

    def submit(self, step: Step, size_bytes: int = 0) -> None:
        """`size_bytes` is the input that the step holds until it is done."""
        if self.is_open:
            self._submit(step, size_bytes)

    def _submit(self, step: Step, size_bytes: int) -> None:
        if self._is_busy:
            self._steps.append((step, size_bytes + STEP_COST_BYTES))
            self._held.waiting_bytes += size_bytes + STEP_COST_BYTES
            return
        self._is_busy = True
        try:
            work = step()
        except BrokerError as error:
            work = None
            self.fail(error)
        if work or self._steps:
            self._held.waiting_bytes += size_bytes
            self._owner.connection.nursery.start_soon(self._work, work, size_bytes)
        else:
            self._become_idle()

    def _become_idle(self) -> None:
        self._is_busy = False

    async def _work(self, work: Work | None, size_bytes: int) -> None:
        with self._working:
            await self._finish_step(lambda: work, size_bytes)
            while self._steps:
                await self._finish_step(*self._steps.popleft())
        if not self._working.cancel_called:
            self._working = trio.CancelScope()
            self._become_idle()
        self._idle.unpark_all()

    async def _finish_step(self, step: Step, size_bytes: int) -> None:
        try:
            if rest := step():
                await rest
        except BrokerError as error:
            self.fail(error)
        finally:
            self._held.waiting_bytes -= size_bytes
            self._held.on_freed()
        if self._steps:
            await pace()

    async def wait_idle(self) -> None:
        if self._is_busy and not self._working.cancel_called:
            await self._idle.park()

    def _drop_steps(self) -> None:
        self._held.waiting_bytes -= sum([size_bytes for _, size_bytes in self._steps])
        self._steps.clear()
        self._held.on_freed()

    # Attaching

    def attach(self, attach: p.Attach) -> None:
        self.submit(partial(self._attach, attach))

    async def _attach(self, attach: p.Attach) -> None:
        _require_supported(attach)
        await self._open(attach)

    def _answer(self, attach: p.Attach, **changes: Any) -> None:
        """Send the client's attach back as ours, with these changes."""
        self._is_attached = True
        neutral = {"unsettled": None, "desired_capabilities": (), "offered_capabilities": ()}
        own = {"handle": self.handle, "role": self.role, "properties": {}}
        count = {"initial_delivery_count": 0 if self.role == p.SENDER else None}
        self._output.send(replace(attach, **neutral | own | count | changes))

    # Detaching

    def on_detach(self, detach: p.Detach) -> None:
        """The client's earlier frames take effect first."""
        self.submit(partial(self._detach, p.Detach(self.handle, detach.closed)))

    def fail(self, error: BrokerError) -> None:
        """Detach with an error. The client's frames that still wait are dropped."""
        if self.is_open:
            self.is_open, cause = False, error_of(error)
            self._owner.log.info("link detached", cause=f"{cause.condition}: {cause.description}")
            self._drop_steps()
            self._submit(partial(self._detach, p.Detach(self.handle, True, cause)), 0)

    async def _detach(self, detach: p.Detach) -> None:
        self.is_open = False
        await self.wind_up()
        if not self._is_attached:  # A link is refused by an attach that has no terminus.
            count = 0 if self.role == p.SENDER else None
            self._output.send(
                p.Attach(self.name, self.handle, self.role, initial_delivery_count=count)
            )
        self._output.send(detach)
        self._owner.links.pop(self.handle, None)

    async def wind_up(self) -> None:
        with trio.move_on_after(CLOSE_TIMEOUT_S):
            await self._settle_up()
        self._release()
        if queue := self._temporary_queue:
            self._temporary_queue = None
            with suppress(BrokerError):  # It is exclusive, so it ends with the connection anyway.
                await self._session.delete_queue(queue, if_unused=False, if_empty=False)

    def abort(self) -> None:
        """Stop at once, because its session has ended."""
        self.is_open = False
        self._working.cancel()
        self._drop_steps()
        self._release()


def _require_supported(attach: p.Attach) -> None:
    own = attach.target if attach.role == p.SENDER else attach.source
    if isinstance(own, p.Coordinator):
        raise ConditionError(Condition.NOT_IMPLEMENTED, "transactions are not supported")
    if attach.incomplete_unsettled or (attach.unsettled and decode(attach.unsettled)):
        raise ConditionError(Condition.NOT_IMPLEMENTED, "a link cannot be resumed")
    if own is None:
        end = "target" if attach.role == p.SENDER else "source"
        raise ConditionError(Condition.INVALID_FIELD, f"the link has no {end}")
    if max(len(attach.name), len(own.address or "")) > MAX_NAME_CHARACTERS:
        detail = f"a link's name and its address may have {MAX_NAME_CHARACTERS} characters each"
        raise ConditionError(Condition.INVALID_FIELD, detail)
