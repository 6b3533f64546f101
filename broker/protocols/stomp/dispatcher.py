"""Carries out the frames of a client that has logged in, in order."""

from collections.abc import Awaitable, Callable

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.counters import STOMP
from broker.core.session import Session
from broker.model.errors import BrokerError, UnavailableError
from broker.pacing import pace, paced
from broker.protocols.stomp.deliveries import MessageSender
from broker.protocols.stomp.errors import IgnoredFrameError, StompError
from broker.protocols.stomp.frames import Frame, invalid_header
from broker.protocols.stomp.options import StompOptions
from broker.protocols.stomp.queues import QueueDeclarer
from broker.protocols.stomp.replies import Replies
from broker.protocols.stomp.sending import MessageBatcher, Receipts
from broker.protocols.stomp.subscriptions import Subscriptions
from broker.protocols.stomp.transactions import Transactions

DISCONNECT_TIMEOUT_S = 20
MOST_RECEIPT_CHARACTERS = 255  # Each is kept until its message is confirmed.
_TRANSACTIONAL = ("SEND", "ACK", "NACK")


class Dispatcher:
    """Passes each frame to the part that serves its command, and sends its receipt or error."""

    def __init__(
        self,
        session: Session,
        session_id: str,
        replies: Replies,
        options: StompOptions,
        fail: Callable[[BrokerError, str | None], None],
        wait_for_room: Callable[[int], Awaitable[None]],
        log: FilteringBoundLogger,
    ) -> None:
        """`fail` closes the connection, and names the receipt that the client will not get."""
        self._replies, exchange = replies, options.topic_exchange
        sender = MessageSender(replies, session_id, exchange, lambda error: fail(error, None))
        self.channel = session.open_channel(sender, lambda _: None, log, protocol=STOMP)
        self.receipts, queues = Receipts(replies, fail), QueueDeclarer(session)
        self._subscriptions = Subscriptions(
            session, self.channel.deliveries, sender, queues, options
        )
        self.batcher = MessageBatcher(
            self.channel.publisher,
            self.receipts,
            queues,
            self._subscriptions,
            exchange,
            wait_for_room,
        )
        self._transactions = Transactions(session.window)

    async def handle(self, frame: Frame) -> None:
        """Raises BrokerError if the connection must end. A SEND may stay in the `batcher`."""
        receipt_id = frame.headers.get("receipt")
        is_deferred = frame.command in _TRANSACTIONAL and "transaction" in frame.headers
        try:
            if len(receipt_id or "") > MOST_RECEIPT_CHARACTERS:
                raise invalid_header("receipt", f"at most {MOST_RECEIPT_CHARACTERS} characters")
            if is_deferred:
                self._transactions.add(frame)
                if frame.command == "SEND":
                    return  # Its receipt is a confirm, so it waits for the commit.
            elif frame.command == "SEND":
                await self.batcher.add(frame, receipt_id)
                return
            else:
                await self.batcher.flush()
                await self._serve(frame)
        except IgnoredFrameError as error:
            if is_deferred:
                raise  # Its transaction must not be committed without it.
            self._replies.refusal(error, receipt_id)
        else:
            self._replies.receipt(receipt_id)

    async def _serve(self, frame: Frame) -> None:
        match frame.command:
            case "ACK" | "NACK":
                self._subscriptions.settle(frame, self._replies.version)
            case "SUBSCRIBE":
                await self._subscriptions.subscribe(frame)
            case "UNSUBSCRIBE":
                await self._subscriptions.unsubscribe(frame)
            case "BEGIN":
                self._transactions.begin(frame)
            case "COMMIT":
                self._transactions.require_open(frame)
                await self._commit(frame)
            case "ABORT":
                for _ in self._transactions.end(frame):
                    await pace()
            case "DISCONNECT":
                await self._finish()
            case "CONNECT" | "STOMP":
                raise StompError("Bad command", "this connection has logged in already")
            case _:
                raise StompError("Bad command", f"there is no command {frame.command!r:.40}")

    async def _commit(self, commit: Frame) -> None:
        """Run the frames in a transaction of the core, so that one bad frame stops them all."""
        await self.channel.publisher.wait_settled()  # Or an earlier refusal would fail it.
        self.channel.begin_transactions()
        receipt_ids = []
        try:
            for frame in self._transactions.end(commit):
                if frame.command == "SEND":
                    await self.batcher.add(frame, None)
                    await self.batcher.flush()
                    if "receipt" in frame.headers:
                        receipt_ids.append(frame.headers["receipt"])
                else:
                    self._subscriptions.settle(frame, self._replies.version)
                await pace()
        except IgnoredFrameError as error:
            raise StompError(error.summary, f"nothing was committed: {error.detail}") from None
        await self.channel.commit()
        self.channel.end_transactions()
        async for receipt_id in paced(receipt_ids):
            self._replies.receipt(receipt_id)

    async def _finish(self) -> None:
        """Wait until the queues have all that was sent, and have their deliveries back."""
        with trio.move_on_after(DISCONNECT_TIMEOUT_S):
            await self.channel.deliveries.wait_submitted()
            releases = self.channel.close()
            await self.channel.publisher.wait_settled()
            for released in releases:
                await released.wait()
            return
        raise UnavailableError("a queue has not answered, so the last messages may not be stored")

    def close(self) -> None:
        self._transactions.close()
        self.batcher.close()
        self.channel.close()
