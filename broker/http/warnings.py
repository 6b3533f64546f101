"""Warnings about a request that succeeds. RabbitMQ accepts it too, so it cannot be refused."""

import json
from collections.abc import Iterable
from itertools import islice

from starlette.responses import Response

from broker.model.product import WARNINGS_HEADER

MOST_WARNINGS = 10
MAX_HEADER_BYTES = 3000  # Proxies refuse an answer whose headers take over 4 KiB.


def first_warnings(warnings: Iterable[str]) -> list[str]:
    """They may quote bytes from a client that are not UTF-8."""
    return [each.encode(errors="replace").decode() for each in islice(warnings, MOST_WARNINGS)]


def with_warnings(response: Response, warnings: Iterable[str]) -> Response:
    """The header is a JSON array in ASCII, so no name in it can begin another header."""
    kept = first_warnings(warnings)
    while len(header := json.dumps(kept)) > MAX_HEADER_BYTES:
        kept.pop()
    if kept:
        response.headers[WARNINGS_HEADER] = header.replace("\x7f", "\\u007f")
    return response
