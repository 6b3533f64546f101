"""The route that Prometheus scrapes."""

from starlette.requests import Request
from starlette.responses import Response

from broker.auth.logins import is_loopback
from broker.http.authentication import Endpoint, RequestAuthenticator, answering_errors
from broker.http.calls import Role
from broker.http.prometheus import CONTENT_TYPE, MetricsCollector
from broker.http.writing import AnswerWriter


def endpoint(collector: MetricsCollector, logins: RequestAuthenticator) -> Endpoint:
    """Needs no login, as in RabbitMQ. A stranger gets totals, with no queue's name in them."""

    async def respond(request: Request) -> Response:
        if "authorization" in request.headers and logins.can_check_logins:
            with_names = Role.MONITORING.is_held_by(await logins.log_in(request))
        else:
            is_local = request.client is not None and is_loopback(request.client.host)
            with_names = is_local and logins.is_addressed_locally(request)
        writer: AnswerWriter = request.state.writer
        writer.media_type = CONTENT_TYPE
        await request.state.memory.reserve_answer(collector.needed_bytes())
        await collector.write_exposition(writer.write, with_names)
        return writer.finish()

    return answering_errors(respond)
