"""One ordered sequence of a client's publishes and deliveries, and its transaction."""

import trio

from broker.core.deliveries import DeliveryTracker
from broker.core.publisher import Publisher


class SessionChannel:
    """Pairs a publisher with a set of consumers, so that one transaction can span both."""

    def __init__(self, publisher: Publisher, deliveries: DeliveryTracker) -> None:
        self.publisher, self.deliveries = publisher, deliveries

    def close(self) -> list[trio.Event]:
        """Discard the transaction and requeue all deliveries.

        The returned events are set once the queues have their messages back.
        """
        self.publisher.close()
        return self.deliveries.release_all()

    def release(self) -> None:
        """Close it for good, and give its memory back."""
        consumers = len(self.deliveries.consumers)
        self.close()
        self.deliveries.release_memory()
        self.deliveries.reporter.channel_closed(consumers)

    def begin_transactions(self) -> None:
        self.publisher.begin_transactions()
        self.deliveries.begin_transactions()

    def end_transactions(self) -> None:
        """Discard the open transaction, and let what follows take effect at once again."""
        self.publisher.discard_transaction()
        self.publisher.transaction = None
        self.deliveries.end_transactions()

    async def commit(self) -> None:
        """Publishes go first, so that a message is never acknowledged if its result is refused."""
        self.deliveries.require_committable()
        await self.publisher.commit()
        await self.deliveries.commit()

    def rollback(self) -> None:
        self.publisher.rollback()
        self.deliveries.rollback()
