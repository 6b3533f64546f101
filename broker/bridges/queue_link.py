"""The link of a federated queue. It takes messages from an upstream while consumers here wait."""

from functools import partial

import trio

from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.amqp091.ends import ChannelDestination, QueueSource, ensure_queue
from broker.bridges.bridge import BridgeContext
from broker.bridges.demand import Demand
from broker.bridges.errors import background_tasks
from broker.bridges.link import Link
from broker.bridges.plans import LinkPlan
from broker.bridges.rewriting import readable, rewritten, with_hop
from broker.catalog.records import QueueRecord
from broker.formats.address import address, split_address
from broker.formats.properties import edit_headers
from broker.formats.tables import Table, decode_table
from broker.protocols.amqp091 import methods as m
from broker.routing.federation import RECEIVED_FROM

# The upstream's own consumers come first, and a link there does not count this one as demand.
_CONSUMER_ARGUMENTS = {"x-priority": -1}


class QueueLink(Link):
    """Consumes from the upstream for as long as the local queue has consumers and no backlog."""

    def __init__(self, plan: LinkPlan, context: BridgeContext) -> None:
        super().__init__(plan, context)
        assert isinstance(plan.downstream, QueueRecord)
        self._record = plan.downstream

    async def _federate(self, upstream: ClientConnection, local: ClientConnection) -> None:
        record, keys, name = self._record, self._upstream, self.key.upstream_name
        declaration = m.QueueDeclare(name, durable=record.durable, auto_delete=record.auto_delete)
        declaration.arguments = decode_table(record.arguments)
        await ensure_queue(upstream, declaration)
        destination = await ChannelDestination.open(local, record.name, keys.ack_mode)
        here = address("", record.name)
        rewrite = partial(rewritten, readdress=lambda _: here, edit=partial(self._edit, upstream))
        tag = keys.tag_for(self.key.upstream)
        self._note_running(uri=str(upstream.uri))
        while not self.stopping.is_set():
            source = await QueueSource.open(upstream, name, keys.ack_mode, tag, _CONSUMER_ARGUMENTS)
            async with background_tasks() as tasks:
                tasks.start_soon(source.watch)
                await self._wait_for(Demand.WAITING)
            async with background_tasks() as tasks:
                tasks.start_soon(self._set_without_demand, pause := trio.Event())
                if not self.stopping.is_set():
                    await self._pull(source, destination, rewrite, pause)
            await source.close()

    async def _set_without_demand(self, event: trio.Event) -> None:
        await self._wait_for(Demand.NONE, Demand.BACKLOG)
        event.set()

    async def _wait_for(self, *states: Demand) -> None:
        """It also returns when the link is stopped."""

        async def end_when_stopped() -> None:
            await self.stopping.wait()
            tasks.cancel_scope.cancel()

        async with background_tasks() as tasks:
            tasks.start_soon(end_when_stopped)
            await self._context.demand.wait_for(self._record.group, states)

    def _edit(
        self, upstream: ClientConnection, properties: bytes, former: bytes, redelivered: bool
    ) -> bytes:
        properties, headers = readable(self._as_trusted(properties))
        place: Table = {"uri": str(upstream.uri), "queue": self.key.name}
        changes: Table = {}
        visits: object = 0
        if isinstance(hops := headers.get(RECEIVED_FROM), list):
            # A message may move back and forth, so a place is listed once, with a count.
            own = [hop for hop in hops if isinstance(hop, dict) and place.items() <= hop.items()]
            visits = own[0].get("visit-count") if own else 0
            headers[RECEIVED_FROM] = [hop for hop in hops if hop not in own]
        else:
            exchange, key = split_address(former)
            changes = {"x-original-exchange": exchange, "x-original-routing-key": key}
        if "CC" in headers:  # It would route copies to further queues here.
            changes["x-original-cc"] = headers["CC"]
        visits = min(visits, 1 << 62) if isinstance(visits, int) else 0
        hop = {**place, "redelivered": redelivered, "visit-count": visits + 1}
        return with_hop(edit_headers(properties, changes, ["CC"]), headers, RECEIVED_FROM, hop)
