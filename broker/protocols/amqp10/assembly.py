"""Joins the frames of a message that is too large for one."""

from collections.abc import Callable

from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.performatives import Transfer
from broker.protocols.amqp10.scanner import Frame, Transfers


class MessageAssembly:
    """Collects one link's transfers until a message is complete or aborted."""

    def __init__(self, require_size: Callable[[int], None]) -> None:
        """`require_size` gets the size of a message so far, and may refuse it by raising."""
        self._require_size = require_size
        self._delivery_id: int | None = None  # Set while a message is arriving.
        self._is_settled = False
        self._data = bytearray()

    @property
    def is_open(self) -> bool:
        return self._delivery_id is not None

    @property
    def held_bytes(self) -> int:
        return len(self._data)

    def add(self, frame: Frame) -> Transfers | None:
        """Returns the message once it is complete. Raises BrokerError."""
        transfer = frame.body
        assert isinstance(transfer, Transfer)
        if transfer.resume or transfer.message_format:
            detail = "resumed deliveries and message formats other than 0 are not supported"
            raise ConditionError(Condition.NOT_IMPLEMENTED, detail)
        if self._delivery_id is None:
            self._delivery_id = transfer.delivery_id
        if self._delivery_id is None or transfer.delivery_id not in (None, self._delivery_id):
            detail = (
                "a transfer's delivery-id is missing, or is not that of the message it continues"
            )
            raise ConditionError(Condition.INVALID_FIELD, detail)
        if transfer.aborted:
            self.discard()
            return None
        self._require_size(len(self._data) + len(frame.payload))
        self._data += frame.payload
        self._is_settled |= bool(transfer.settled)
        if transfer.more:
            return None
        start = frame.channel, transfer.handle, self._delivery_id, self._is_settled
        whole = Transfers(*start, bytes(self._data), [(0, len(self._data))])
        self.discard()
        return whole

    def finish(self, transfers: Transfers) -> list[Transfers]:
        """Return these as whole messages. The first of them may end the one that is arriving."""
        if not self.is_open:
            return [transfers]
        channel, handle, first_id, is_settled, data, ((start, end), *others) = transfers
        last = Frame(channel, Transfer(handle, first_id, settled=is_settled), data[start:end])
        whole = self.add(last)
        assert whole is not None
        rest = transfers._replace(first_id=first_id + 1, spans=others)
        return [whole, rest] if others else [whole]

    def discard(self) -> None:
        self._delivery_id, self._is_settled, self._data = None, False, bytearray()
