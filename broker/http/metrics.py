"""The routes that Prometheus scrapes."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.auth.addresses import is_loopback
from broker.catalog.patterns import Pattern
from broker.http.authentication import Endpoint, RequestAuthenticator, answering_errors
from broker.http.calls import Role, bad_request, not_authorized, not_found, unavailable
from broker.http.exposition import CONTENT_TYPE, Write
from broker.http.prometheus import MetricsCollector
from broker.http.rabbitmq_metrics import RabbitMQMetrics, Selection
from broker.http.writing import AnswerWriter


def endpoint(collector: MetricsCollector, logins: RequestAuthenticator) -> Endpoint:
    """Needs no login, as in RabbitMQ. A stranger gets totals, with no queue's name in them."""

    async def respond(request: Request) -> Response:
        if "authorization" in request.headers and logins.can_check_logins:
            with_names = Role.MONITORING.is_held_by(await logins.log_in(request))
        else:
            is_local = request.client is not None and is_loopback(request.client.host)
            with_names = is_local and logins.is_addressed_locally(request)
        write_all = partial(collector.write_exposition, with_names=with_names)
        return await _answer(request, collector.needed_bytes(), write_all)

    return answering_errors(respond)


def rabbitmq_routes(
    metrics: RabbitMQMetrics,
    logins: RequestAuthenticator,
    path: str,
    is_per_object: bool,
    needs_login: bool,
) -> list[Route]:
    """For a port of their own. Unless it `needs_login`, anyone who reaches it sees all names."""

    async def respond(request: Request) -> Response:
        if not logins.can_check_logins:
            raise unavailable("this node is waiting for its cluster")
        if needs_login and not Role.MONITORING.is_held_by(await logins.log_in(request)):
            raise not_authorized("this needs a user with the tag monitoring or administrator")
        match request.path_params.get("registry", "default"):
            case "default" if not is_per_object:
                return await _answer(request, metrics.needed_bytes(False), metrics.write_totals)
            case "default" | "per-object":
                return await _answer(request, metrics.needed_bytes(True), metrics.write_per_object)
            case "detailed":
                write_all = partial(metrics.write_detailed, wanted=_selection(request))
                return await _answer(request, metrics.needed_bytes(True), write_all)
            case "memory-breakdown":
                return await _answer(request, 0, metrics.write_memory_breakdown)
        raise not_found(f"below {path} there are per-object, detailed and memory-breakdown")

    return [Route(each, answering_errors(respond)) for each in (path, path + "/{registry}")]


def _selection(request: Request) -> Selection:
    query = request.query_params
    if len(query.getlist("queue")) > 1:
        raise bad_request("give the parameter queue only once")
    pattern = Pattern(text) if (text := query.get("queue")) else None
    return Selection(dict.fromkeys(query.getlist("family")), set(query.getlist("vhost")), pattern)


async def _answer(
    request: Request, needed_bytes: int, write_all: Callable[[Write], Awaitable[None]]
) -> Response:
    writer: AnswerWriter = request.state.writer
    writer.media_type = CONTENT_TYPE
    await request.state.memory.reserve_answer(needed_bytes)
    await write_all(writer.write)
    return writer.finish()
