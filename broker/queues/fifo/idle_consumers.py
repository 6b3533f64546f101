"""Passes a queue's `Available` notice among one node's consumers that use shared prefetch.

The queue tells only a few of a node's consumers, and tells another after each entry that leaves
messages ready. So no message is stranded as long as each `Available` either leads to an operation,
or has been offered to every consumer here that could take a message.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol


class IdleConsumer(Protocol):
    """A consumer that asks for messages only after it has heard that there are some."""

    @property
    def channel(self) -> Hashable: ...

    @property
    def waits_for_channel(self) -> bool:
        """Whether the consumer declined the last offer only because its channel was full."""

    def on_available(self) -> bool:
        """Returns whether it has asked for messages. If not, it will ask once it can."""


class IdleConsumers:
    """Finds a consumer that can take a queue's messages, without trying all of a full channel."""

    def __init__(self) -> None:
        # A channel without idle consumers has no entry.
        self._by_channel: dict[Hashable, OrderedDict[IdleConsumer, None]] = {}
        # The channels to try, in rotation. A full one is left out while one consumer waits for it.
        self._channels: OrderedDict[Hashable, None] = OrderedDict()

    def add(self, consumer: IdleConsumer) -> None:
        """The consumer has just asked for messages, so its channel had room."""
        self._by_channel.setdefault(consumer.channel, OrderedDict())[consumer] = None
        self._channels[consumer.channel] = None
        self._channels.move_to_end(consumer.channel)

    def remove(self, consumer: IdleConsumer) -> None:
        """Forget a consumer. It may have been the one that waited for its channel."""
        channel = consumer.channel
        if idle := self._by_channel.get(channel):
            idle.pop(consumer, None)
            self._channels[channel] = None
            if not idle:
                del self._by_channel[channel], self._channels[channel]

    def offer(self, consumer: IdleConsumer) -> None:
        """Offer messages to the consumer that the queue named, and to others until one asks."""
        while True:
            self.remove(consumer)
            if consumer.on_available():
                return
            if consumer.waits_for_channel:
                self._channels.pop(consumer.channel, None)
            if not self._channels:
                return
            consumer = next(iter(self._by_channel[next(iter(self._channels))]))
