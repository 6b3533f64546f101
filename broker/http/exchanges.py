"""Routes about exchanges."""

from operator import attrgetter

from starlette.responses import Response

from broker.catalog.records import ExchangeRecord
from broker.core.statistics import GroupStatistics
from broker.core.topology import name_to_declare
from broker.diagnosis import mistakes
from broker.http.bodies import ExchangeBody, exchange_json
from broker.http.calls import ApiRequest, Json, Role, Routes, no_content, stored
from broker.http.listing import listing, single
from broker.http.warnings import with_warnings
from broker.pacing import paced, paced_sort


def exchange_name(call: ApiRequest, parameter: str = "exchange") -> str:
    name = call.name(parameter)
    return "" if name == "amq.default" else name


async def find_exchange(call: ApiRequest, parameter: str = "exchange") -> ExchangeRecord:
    vhost, name = call.name("vhost"), exchange_name(call, parameter)
    return await call.catalog.find(lambda now: now.vhost(vhost).exchange(name).record)


def _describe(call: ApiRequest, record: ExchangeRecord) -> Json:
    policy = call.catalog.policies_of(record).policy
    described = exchange_json(record) | {"user_who_performed_action": "unknown"}
    return described | ({"policy": policy} if policy else {})


class ExchangeRoutes:
    """Lists, describes, declares and deletes exchanges."""

    def __init__(self, statistics: GroupStatistics) -> None:
        self._statistics = statistics

    def routes(self) -> Routes:
        return [
            ("GET", "exchanges", self.list_exchanges, Role.MANAGEMENT),
            ("GET", "exchanges/{vhost}", self.list_exchanges, Role.MANAGEMENT),
            ("GET", "exchanges/{vhost}/{exchange}", self.get_exchange, Role.MANAGEMENT),
            ("PUT", "exchanges/{vhost}/{exchange}", self.put_exchange, Role.MANAGEMENT),
            ("DELETE", "exchanges/{vhost}/{exchange}", self.delete_exchange, Role.MANAGEMENT),
        ]

    async def list_exchanges(self, call: ApiRequest) -> Response:
        records: list[ExchangeRecord] = []
        async for vhost in paced(call.vhosts()):
            unsorted = [exchange.record for exchange in vhost.exchanges.values()]
            records += await paced_sort(unsorted, attrgetter("name"))
        return await listing(call, (_describe(call, record) for record in records))

    async def get_exchange(self, call: ApiRequest) -> Response:
        record = await find_exchange(call)
        description: Json = _describe(call, record) | {"incoming": [], "outgoing": []}
        if record.group and (statuses := await self._statistics.survey().gather([record.group])):
            description["messages_delayed"] = statuses[record.group].figures["messages"]
        return single(call, description)

    async def put_exchange(self, call: ApiRequest) -> Response:
        name = name_to_declare(exchange_name(call), call.vhost.exchanges)
        record = (await call.body(ExchangeBody)).record(call.name("vhost"), name)
        is_new = await call.session.declare_exchange(record)
        return with_warnings(stored(is_new), mistakes.in_exchange(record, call.vhost))

    async def delete_exchange(self, call: ApiRequest) -> Response:
        record = await find_exchange(call)
        await call.session.delete_exchange(record.name, call.flag("if-unused"))
        return no_content()
