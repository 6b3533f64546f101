"""Sorts a run of publishes into parcels: consecutive messages that are treated alike."""

from itertools import groupby
from typing import NamedTuple

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Publishes
from broker.amqp.message import Message
from broker.amqp.properties import Traits, edit_headers, inspect_properties, read_headers
from broker.queues.base import Queue
from broker.router import Router


class Parcel(NamedTuple):
    messages: list[Message]
    size_bytes: int
    traits: Traits
    queues: list[Queue]
    mandatory: bool


def sort_into_parcels(run: Publishes, router: Router, vhost: str, user: str) -> list[Parcel]:
    """Raises AmqpError if the first message is bad. The parcels end before a later bad one."""
    messages = run.messages
    route = router.route_publish(vhost, run.address, messages[0][1])
    try:
        traits = [inspect_properties(properties) for _, properties, _ in messages]
    except AmqpError:
        return _one_by_one(run, router, vhost, user)
    first = traits[0]
    if route.reads_properties or first.may_have_cc or traits.count(first) < len(traits):
        return _one_by_one(run, router, vhost, user)
    _check(first, user)
    return [Parcel(messages, run.size_bytes, first, route.queues, run.mandatory)]


def _one_by_one(run: Publishes, router: Router, vhost: str, user: str) -> list[Parcel]:
    routed: list[tuple[Traits, list[Queue], Message]] = []
    for message in run.messages:
        try:
            routed.append(_route(message, router, vhost, user))
        except AmqpError:
            if routed:
                break
            raise
    parcels = []
    for (traits, queues), alike in groupby(routed, key=lambda each: each[:2]):
        messages = [message for _, _, message in alike]
        size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
        parcels.append(Parcel(messages, size_bytes, traits, queues, run.mandatory))
    return parcels


def _route(
    message: Message, router: Router, vhost: str, user: str
) -> tuple[Traits, list[Queue], Message]:
    address, properties, body = message
    traits = inspect_properties(properties)
    _check(traits, user)
    more_keys: list[str] = []
    if traits.may_have_cc:
        headers = read_headers(properties)
        for name in ("CC", "BCC"):
            keys = headers.get(name, [])
            if not isinstance(keys, list):
                detail = f"invalid message: the header {name} must be an array of routing keys"
                raise AmqpError(Reply.PRECONDITION_FAILED, detail)
            more_keys += [key for key in keys if isinstance(key, str)]
        if "BCC" in headers:
            message = address, edit_headers(properties, remove=["BCC"]), body
    return traits, router.route_publish(vhost, address, properties, more_keys).queues, message


def _check(traits: Traits, user: str) -> None:
    if traits.expiration is not None and not traits.expiration.isdigit():
        shown = traits.expiration.decode(errors="replace")
        detail = f"invalid expiration '{shown}': it must be a whole number of milliseconds"
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)
    if traits.user_id is not None and traits.user_id != user.encode():
        claimed = traits.user_id.decode(errors="replace")
        detail = f"user_id property set to '{claimed}' but authenticated user was '{user}'"
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)
