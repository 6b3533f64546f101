"""Routes that say beforehand what a declaration, a deletion or a move would put at risk."""

from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.catalog.records import ExchangeRecord, QueueRecord, alternate_of
from broker.core.statistics import GroupStatistics
from broker.diagnosis import mistakes
from broker.diagnosis.capacity import Capacity, capacity_for
from broker.diagnosis.dead_letters import DeadLetterCheck
from broker.diagnosis.node_impact import impact_of
from broker.formats.tables import decode_table
from broker.http.bodies import ExchangeBody, QueueBody
from broker.http.calls import ApiRequest, Json, Role, Routes, json_response, not_found
from broker.http.exchanges import exchange_name, find_exchange
from broker.http.queues import find_queue
from broker.http.warnings import first_warnings
from broker.model.option_values import MAX_INTEGER
from broker.pacing import paced
from broker.queues.fifo.precedence import rules_now
from broker.queues.fifo.rules import QueueRules
from cluster.interface import MetadataView

MOST_NAMED = 20


def _named(names: list[str]) -> Json:
    return {"names": names[:MOST_NAMED], "count": len(names)}


def _alternate_of(call: ApiRequest, exchange: ExchangeRecord) -> object:
    own = alternate_of(decode_table(exchange.arguments))
    return call.catalog.definition_for(exchange).get("alternate-exchange") if own is None else own


async def _dead_lettering(call: ApiRequest) -> list[tuple[QueueRecord, QueueRules]]:
    """The vhost's queues that have a dead-letter exchange."""
    queues = paced(list(call.vhost.queues.values()))
    ruled = [(q, rules_now(call.catalog, q)) async for q in queues if q.type != "stream"]
    return [(queue, rules) for queue, rules in ruled if rules.dead_letter_exchange is not None]


class PreviewRoutes:
    """Answers what the console and `leveret ctl` ask before they act. It changes nothing."""

    def __init__(
        self,
        metadata: MetadataView[Catalog],
        statistics: GroupStatistics,
        dead_letters: DeadLetterCheck,
    ) -> None:
        self._metadata, self._statistics, self._dead_letters = metadata, statistics, dead_letters

    def routes(self) -> Routes:
        queue, exchange = "queues/{vhost}/{queue}/", "exchanges/{vhost}/{exchange}/"
        return [
            ("POST", queue + "preview", self.preview_queue, Role.MANAGEMENT),
            ("GET", queue + "capacity", self.get_capacity, Role.MANAGEMENT),
            ("GET", queue + "usage", self.get_queue_usage, Role.MANAGEMENT),
            ("POST", exchange + "preview", self.preview_exchange, Role.MANAGEMENT),
            ("GET", exchange + "usage", self.get_exchange_usage, Role.MANAGEMENT),
            ("GET", "nodes/{node}/impact", self.get_node_impact, Role.MONITORING),
        ]

    async def preview_queue(self, call: ApiRequest) -> Response:
        vhost, name = call.name("vhost"), call.name("queue")
        declaration = (await call.body(QueueBody)).declaration(vhost, name)
        record = await call.session.plan_queue(declaration)
        warnings = mistakes.in_queue(record, call.vhost, self._metadata.registry)
        return json_response({"warnings": first_warnings(warnings)})

    async def preview_exchange(self, call: ApiRequest) -> Response:
        await call.session.access.check("configure", "exchange", exchange_name(call))
        record = (await call.body(ExchangeBody)).record(call.name("vhost"), exchange_name(call))
        warnings = mistakes.in_exchange(record, call.vhost)
        return json_response({"warnings": first_warnings(warnings)})

    async def get_capacity(self, call: ApiRequest) -> Response:
        messages = call.number("messages", 1, 0, MAX_INTEGER)
        body_bytes, queue = call.number("bytes", 0, 0, MAX_INTEGER), await find_queue(call)
        if status := (await self._statistics.survey().gather([queue.group])).get(queue.group):
            found = capacity_for(call.catalog, queue, status.figures, messages, body_bytes)
        else:
            found = Capacity(0, [f"No leader of {queue} answers, so it may take no messages."])
        return json_response(found)

    async def get_queue_usage(self, call: ApiRequest) -> Response:
        target = await find_queue(call)
        sources = [
            queue.name
            async for queue, rules in paced(await _dead_lettering(call))
            if queue != target and target in self._dead_letters.likely_targets(queue, rules)
        ]
        return json_response({"dead_letter_sources": _named(sources)})

    async def get_exchange_usage(self, call: ApiRequest) -> Response:
        name = (await find_exchange(call)).name
        queues = await _dead_lettering(call)
        sources = [queue.name for queue, rules in queues if rules.dead_letter_exchange == name]
        exchanges = paced([each.record for each in call.vhost.exchanges.values()])
        primaries = [each.name async for each in exchanges if _alternate_of(call, each) == name]
        return json_response(
            {"dead_letter_sources": _named(sources), "alternate_of": _named(primaries)}
        )

    async def get_node_impact(self, call: ApiRequest) -> Response:
        if (node := call.name("node")) not in self._metadata.registry.nodes:
            raise not_found(f"no node '{node}' in this cluster")
        return json_response(await impact_of(node, self._metadata, self._statistics))
