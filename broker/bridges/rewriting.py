"""Changes the addresses and the properties of messages on their way over a bridge."""

from collections.abc import Callable
from functools import cache

from broker.bridges.ends import Deliveries
from broker.formats.properties import (
    edit_headers,
    encoded_headers,
    read_headers,
    replace_properties,
)
from broker.formats.tables import Table
from broker.model.errors import MalformedDataError

UNREADABLE_HEADERS = "x-unreadable-headers"
INVALID_HEADERS = "x-invalid-headers"

# Gives a message's new properties, or None to leave the message out. It also gets the message's
# former address, and whether it is redelivered.
PropertyEdit = Callable[[bytes, bytes, bool], bytes | None]


def rewritten(
    runs: list[Deliveries], readdress: Callable[[bytes], bytes], edit: PropertyEdit | None
) -> list[Deliveries]:
    """Each function is called once for all messages of the batch that are alike."""
    readdress, edit, results = cache(readdress), edit and cache(edit), []
    for run in runs:
        if edit is None:
            messages = [(readdress(to), properties, body) for to, properties, body in run.messages]
        else:
            messages = [
                (readdress(to), edited, body)
                for to, properties, body in run.messages
                if (edited := edit(properties, to, run.redelivered)) is not None
            ]
        results.append(
            Deliveries(run.first_tag, run.redelivered, messages, run.size_bytes, run.first_id)
        )
    return results


def readable(properties: bytes) -> tuple[bytes, Table]:
    """The properties and their headers. Malformed headers become the value of a new header."""
    try:
        return properties, read_headers(properties)
    except MalformedDataError:
        headers = {UNREADABLE_HEADERS: encoded_headers(properties)}
        return replace_properties(properties, headers=headers), headers


def with_hop(properties: bytes, headers: Table, name: str, hop: Table) -> bytes:
    """Put a table at the front of the header's list. As in RabbitMQ, another value is set aside."""
    hops, added = headers.get(name, []), {}
    if not isinstance(hops, list):
        hops, added = [], {INVALID_HEADERS: {name: [hops]}}
    return edit_headers(properties, {**added, name: [hop, *hops]})
