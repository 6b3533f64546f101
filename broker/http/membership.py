"""Routes about replicas and nodes."""

from broker.http.calls import Handler

ROUTES: list[tuple[str, str, Handler]] = []
