"""Routes about streams."""

from broker.http.calls import Handler

ROUTES: list[tuple[str, str, Handler]] = []
