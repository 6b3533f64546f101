"""Routes about exchanges."""

from starlette.responses import Response

from broker.amqp.fields import decode_table
from broker.catalog.records import ExchangeRecord
from broker.http.bodies import ExchangeBody, exchange_json
from broker.http.calls import Call, Json, Role, Routes, no_content, stored
from broker.http.listing import listing, single


def exchange_name(call: Call, parameter: str = "exchange") -> str:
    name = call.name(parameter)
    return "" if name == "amq.default" else name


async def find_exchange(call: Call, parameter: str = "exchange") -> ExchangeRecord:
    vhost, name = call.name("vhost"), exchange_name(call, parameter)
    return await call.catalog.find(lambda now: now.vhost(vhost).exchange(name).record)


def _describe(call: Call, record: ExchangeRecord) -> Json:
    policy = call.catalog.policies_of(record).policy
    return exchange_json(record) | ({"policy": policy} if policy else {})


async def list_exchanges(call: Call) -> Response:
    records = [v.exchanges[name].record for v in call.vhosts() for name in sorted(v.exchanges)]
    return await listing(call, (_describe(call, record) for record in records))


async def get_exchange(call: Call) -> Response:
    record = await find_exchange(call)
    description: Json = _describe(call, record) | {"incoming": [], "outgoing": []}
    if record.group and (statuses := await call.broker.status.gather([record.group])):
        description["messages_delayed"] = statuses[record.group].figures["messages"]
    return single(call, description)


async def put_exchange(call: Call) -> Response:
    record = (await call.body(ExchangeBody)).record(call.name("vhost"), exchange_name(call))
    call.access.require_declare("exchange", record.name, decode_table(record.arguments))
    return stored(await call.broker.topology.declare_exchange(record))


async def delete_exchange(call: Call) -> Response:
    record = await find_exchange(call)
    call.access.require("configure", "exchange", record.name)
    await call.broker.topology.delete_exchange(record.vhost, record.name, call.flag("if-unused"))
    return no_content()


ROUTES: Routes = [
    ("GET", "exchanges", list_exchanges, Role.MANAGEMENT),
    ("GET", "exchanges/{vhost}", list_exchanges, Role.MANAGEMENT),
    ("GET", "exchanges/{vhost}/{exchange}", get_exchange, Role.MANAGEMENT),
    ("PUT", "exchanges/{vhost}/{exchange}", put_exchange, Role.MANAGEMENT),
    ("DELETE", "exchanges/{vhost}/{exchange}", delete_exchange, Role.MANAGEMENT),
]
