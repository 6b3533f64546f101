"""The route that Prometheus scrapes."""

from starlette.requests import Request
from starlette.responses import Response

from broker.auth import is_loopback
from broker.http.calls import Role
from broker.http.guard import Endpoint, answering_errors, is_addressed_locally, log_in
from broker.monitoring.metrics import CONTENT_TYPE, exposition
from broker.node import Node


def endpoint(node: Node) -> Endpoint:
    """Needs no login, as in RabbitMQ. A stranger gets totals, with no queue's name in them."""

    async def respond(request: Request) -> Response:
        if "authorization" in request.headers and node.broker.services.cluster.has_joined:
            with_names = Role.MONITORING.is_held_by(await log_in(node, request))
        else:
            is_local = request.client is not None and is_loopback(request.client.host)
            with_names = is_local and is_addressed_locally(node, request)
        return Response(await exposition(node.broker, with_names), media_type=CONTENT_TYPE)

    return answering_errors(respond)
