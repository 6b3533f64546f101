"""Routes about bindings."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from urllib.parse import quote, unquote, unquote_plus

from starlette.responses import Response
from xxhash import xxh3_64_hexdigest

from broker.catalog.records import Binding, Destination
from broker.catalog.vhost import VHost
from broker.http.bodies import BindingBody, binding_json
from broker.http.calls import (
    ApiRequest,
    EvenWithoutVHost,
    Handler,
    Json,
    Role,
    Routes,
    if_missing,
    no_content,
    not_found,
)
from broker.http.exchanges import find_exchange
from broker.http.listing import listing, single
from broker.http.queues import find_queue
from broker.model.errors import NotFoundError
from broker.pacing import paced


def properties_key(binding: Binding) -> str:
    """What tells it from other bindings between the same two ends."""
    key = quote(binding.key, safe="", errors="replace").replace("~", "%7E")
    return f"{key}~{xxh3_64_hexdigest(binding.arguments)}" if binding.arguments else key or "~"


def _describe(binding: Binding) -> Json:
    return binding_json(binding) | {"properties_key": properties_key(binding)}


def _implicit(vhost: str, queue: str) -> Binding:
    return Binding(vhost, "", Destination(True, queue), queue)


async def _list(call: ApiRequest, bindings: Iterable[Binding]) -> Response:
    return await listing(call, map(_describe, bindings))


async def _ends(call: ApiRequest) -> tuple[str, Destination]:
    source = (await find_exchange(call, "source")).name
    if call.has("queue"):
        return source, Destination(True, (await find_queue(call)).name)
    return source, Destination(False, (await find_exchange(call)).name)


async def _between(call: ApiRequest) -> list[Binding]:
    source, destination = await _ends(call)
    if not source and destination.is_queue:
        return [_implicit(call.name("vhost"), destination.name)]
    return [binding for binding in call.vhost.bindings_to(destination) if binding.source == source]


async def _find(call: ApiRequest) -> Binding:
    """Some tools give the bare routing key for a binding that has no arguments."""
    wanted, bindings = (
        unquote(call.request.path_params.get("properties_key", "~")),
        await _between(call),
    )
    async for binding in paced(bindings):
        # A browser cannot send "." or ".." as a part of a path, so their dots may be escaped.
        if wanted in (key := properties_key(binding), key.replace(".", "%2E")):
            return binding
    for key in wanted, unquote_plus(wanted):  # RabbitMQ's keys have + for a space.
        for binding in bindings:
            if binding.key == key and not binding.arguments:
                return binding
    raise not_found("there is no such binding")


def _all_implicit(vhost: VHost) -> Iterator[Binding]:
    return (_implicit(vhost.name, queue) for queue in sorted(vhost.queues))


def _all(vhost: VHost) -> Iterator[Binding]:
    """Each collection is copied when its turn comes, since it may change while it is listed."""
    yield from _all_implicit(vhost)
    for exchange in list(vhost.exchanges.values()):
        yield from list(exchange.bindings)


def _or_none(list_them: Handler) -> Handler:
    """What does not exist has no bindings. Terraform and the topology operator fail on a 404."""

    async def handler(call: ApiRequest) -> Response:
        try:
            return await list_them(call)
        except NotFoundError:
            return await _list(call, ())

    return EvenWithoutVHost(handler)


async def list_bindings(call: ApiRequest) -> Response:
    return await _list(call, chain.from_iterable(map(_all, call.vhosts())))


@_or_none
async def list_from_exchange(call: ApiRequest) -> Response:
    name, vhost = (await find_exchange(call)).name, call.vhost
    if not name:
        return await _list(call, _all_implicit(vhost))
    return await _list(call, list(vhost.exchange(name).bindings))


@_or_none
async def list_to_exchange(call: ApiRequest) -> Response:
    name = (await find_exchange(call)).name
    return await _list(call, call.vhost.bindings_to(Destination(False, name)))


@_or_none
async def list_to_queue(call: ApiRequest) -> Response:
    """As in RabbitMQ, the default exchange's binding is listed for any name."""
    name, explicit = call.name("queue"), list[Binding]()
    with suppress(NotFoundError):
        await find_queue(call)
        explicit += call.vhost.bindings_to(Destination(True, name))
    return await _list(call, [_implicit(call.vhost.name, name), *explicit])


@_or_none
async def list_between(call: ApiRequest) -> Response:
    return await _list(call, await _between(call))


async def get_binding(call: ApiRequest) -> Response:
    return single(call, _describe(await _find(call)))


async def post_binding(call: ApiRequest) -> Response:
    body = await call.body(BindingBody)
    with if_missing(404, "not_found"):
        binding = body.record(call.name("vhost"), *await _ends(call))
        await call.session.bind(binding)
    parts = binding.destination.name, properties_key(binding)
    location = "/".join(quote(part, safe="") for part in parts)
    return Response(status_code=201, headers={"Location": location})


async def delete_binding(call: ApiRequest) -> Response:
    await call.session.unbind(await _find(call))
    return no_content()


def _routes_between(path: str) -> Routes:
    return [
        ("GET", path, list_between, Role.MANAGEMENT),
        ("POST", path, post_binding, Role.MANAGEMENT),
        ("DELETE", path, delete_binding, Role.MANAGEMENT),  # AMQPStorm, for an empty routing key.
        ("GET", path + "/{properties_key}", get_binding, Role.MANAGEMENT),
        ("DELETE", path + "/{properties_key}", delete_binding, Role.MANAGEMENT),
    ]


ROUTES: Routes = [
    ("GET", "bindings", list_bindings, Role.MANAGEMENT),
    ("GET", "bindings/{vhost}", list_bindings, Role.MANAGEMENT),
    ("GET", "exchanges/{vhost}/{exchange}/bindings/source", list_from_exchange, Role.MANAGEMENT),
    ("GET", "exchanges/{vhost}/{exchange}/bindings/destination", list_to_exchange, Role.MANAGEMENT),
    ("GET", "queues/{vhost}/{queue}/bindings", list_to_queue, Role.MANAGEMENT),
    *_routes_between("bindings/{vhost}/e/{source}/q/{queue}"),
    *_routes_between("bindings/{vhost}/e/{source}/e/{exchange}"),
]
