"""The result of a change to the catalog, as it is stored and sent to the node that asked."""

from msgspec import Struct

from broker.model.errors import BrokerError, InvalidRequestError, NotFoundError, QueueLockedError

# The stored code of each refusal, and how many bytes of its text are kept. Replicas of different
# releases must store the same, so these are the first release's AMQP codes and limits.
_REFUSALS: dict[int, tuple[type[BrokerError], int]] = {
    404: (NotFoundError, 243),
    405: (QueueLockedError, 237),
    406: (InvalidRequestError, 233),
}
_OTHER = 406


class CatalogResult(Struct):
    """Whether a change altered anything, or why it was refused."""

    changed: bool = False  # For a change that puts or sets something: whether it is new.
    error: tuple[int, str] | None = None

    @classmethod
    def refusal(cls, error: BrokerError) -> "CatalogResult":
        code = next((c for c, (kind, _) in _REFUSALS.items() if isinstance(error, kind)), _OTHER)
        text = error.detail.encode(errors="replace")[: _REFUSALS[code][1]]
        return cls(error=(code, text.decode(errors="ignore")))

    def raise_if_refused(self) -> None:
        if self.error:
            code, detail = self.error
            raise _REFUSALS.get(code, _REFUSALS[_OTHER])[0](detail)
