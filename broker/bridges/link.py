"""What the links of federated exchanges and queues have in common."""

from abc import abstractmethod

import trio

from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.amqp091.ends import QueueSource
from broker.bridges.bridge import Bridge, BridgeContext
from broker.bridges.ends import Destination
from broker.bridges.plans import LinkPlan
from broker.bridges.transfer import Rewrite, Transfer
from broker.bridges.uri import local_uri
from broker.formats.properties import replace_properties


class Link(Bridge):
    """Connects to an upstream and to its own vhost, and pulls messages from one into the other."""

    def __init__(self, plan: LinkPlan, context: BridgeContext) -> None:
        name = f"Federation link (upstream: {plan.key.upstream})"
        super().__init__(plan.key, name, plan.upstream.reconnect_delay, context)
        self._upstream = plan.upstream

    @abstractmethod
    async def _federate(self, upstream: ClientConnection, local: ClientConnection) -> None:
        """Return once the link is stopped, or raise BrokerError."""

    async def _run_once(self) -> None:
        async with (
            self._first_of(self._upstream.uris(self.key.vhost), self._client.connect) as upstream,
            self._client.connect(local_uri(self.key.vhost)) as local,
        ):
            await self._federate(upstream, local)

    async def _pull(
        self, source: QueueSource, destination: Destination, rewrite: Rewrite, until: trio.Event
    ) -> None:
        await source.start(self._upstream.prefetch_count)
        transfer = Transfer(source, self._on_acknowledged)
        try:
            await self._move(transfer, destination, rewrite, until)
        finally:
            transfer.release()

    def _as_trusted(self, properties: bytes) -> bytes:
        """A `user_id` was checked by the upstream, whose users may be other people."""
        if self._upstream.trust_user_id:
            return properties
        return replace_properties(properties, user_id=None)
