"""Sorts a run of publishes into parcels: consecutive messages that are treated alike."""

from itertools import groupby
from typing import NamedTuple

from broker.amqp.bcc import split_bcc, with_bcc
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Publishes
from broker.amqp.message import Message, split_address
from broker.amqp.properties import (
    Traits,
    inspect_properties,
    read_headers,
    replace_properties,
)
from broker.broker import Broker
from broker.catalog.access import Access
from broker.queues.base import Target


class Parcel(NamedTuple):
    messages: list[Message]
    size_bytes: int
    traits: Traits
    queues: list[Target]
    mandatory: bool


class Sorter:
    """Checks and routes what one publisher sends."""

    def __init__(self, broker: Broker, access: Access) -> None:
        self.reply_name: str | None = None  # While its channel consumes direct replies.
        self._router, self._catalog, self._access = broker.router, broker.services.catalog, access

    def sort(self, run: Publishes, is_stale: bool = False) -> list[Parcel]:
        """Raises AmqpError if the first message is bad. The parcels end before a later bad one.

        If the catalog `is_stale`, a message whose route could have changed gets no queues.
        """
        parcels = self._sort(run)
        return [self._unless_doubtful(parcel) for parcel in parcels] if is_stale else parcels

    def _unless_doubtful(self, parcel: Parcel) -> Parcel:
        """Only the default exchange has no bindings to miss, and only if each key is a queue."""
        exchange, key = split_address(parcel.messages[0][0])
        keys = {key}
        if parcel.traits.may_have_cc:
            for address, properties, _ in parcel.messages:
                keys.update(self._copy_keys(address, with_bcc(properties, parcel.traits.bcc)))
        is_sure = not exchange and len(parcel.queues) == len(keys)
        return (
            parcel if is_sure and self._catalog.may_confirm_by_name else parcel._replace(queues=[])
        )

    def _sort(self, run: Publishes) -> list[Parcel]:
        messages = run.messages
        self._access.require_publish(run.address)
        route = self._router.route_publish(self._access.vhost, run.address, messages[0][1])
        try:
            traits = [inspect_properties(properties) for _, properties, _ in messages]
        except AmqpError:
            return self._one_by_one(run)
        first = traits[0]
        is_special = route.reads_properties or first.may_have_cc or first.wants_direct_reply
        if is_special or traits.count(first) < len(traits):
            return self._one_by_one(run)
        self._check(first)
        return [Parcel(messages, run.size_bytes, first, route.queues, run.mandatory)]

    def _one_by_one(self, run: Publishes) -> list[Parcel]:
        routed: list[tuple[Traits, list[Target], Message]] = []
        for properties, twins in groupby(run.messages, key=lambda message: message[1]):
            try:
                traits, queues, edited = self._route(run.address, properties)
            except AmqpError:
                if routed:
                    break
                raise
            routed += [(traits, queues, (run.address, edited, body)) for _, _, body in twins]
        parcels = []
        for (traits, queues), alike in groupby(routed, key=lambda each: each[:2]):
            messages = [message for _, _, message in alike]
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            size_bytes += len(traits.bcc) * len(messages)
            parcels.append(Parcel(messages, size_bytes, traits, queues, run.mandatory))
        return parcels

    def _route(self, address: bytes, properties: bytes) -> tuple[Traits, list[Target], bytes]:
        """Also returns the properties to store."""
        traits = inspect_properties(properties)
        self._check(traits)
        if traits.wants_direct_reply:
            if self.reply_name is None:
                raise AmqpError(Reply.PRECONDITION_FAILED, "fast reply consumer does not exist")
            properties = replace_properties(properties, reply_to=self.reply_name)
        copy_keys = self._copy_keys(address, properties) if traits.may_have_cc else []
        route = self._router.route_publish(self._access.vhost, address, properties, copy_keys)
        if traits.may_have_cc:
            properties, bcc = split_bcc(properties)
            traits = traits._replace(bcc=bcc)
        return traits, route.queues, properties

    def _copy_keys(self, address: bytes, properties: bytes) -> list[str]:
        headers, keys = read_headers(properties), []
        for name in ("CC", "BCC"):
            listed = headers.get(name, [])
            if not isinstance(listed, list):
                detail = f"invalid message: the header {name} must be an array of routing keys"
                raise AmqpError(Reply.PRECONDITION_FAILED, detail)
            keys += [key for key in listed if isinstance(key, str)]
        for key in keys:
            self._access.require_topic("write", split_address(address)[0], key)
        return keys

    def _check(self, traits: Traits) -> None:
        if traits.expiration is not None and not traits.expiration.isdigit():
            shown = traits.expiration.decode(errors="replace")
            detail = f"invalid expiration '{shown}': it must be a whole number of milliseconds"
            raise AmqpError(Reply.PRECONDITION_FAILED, detail)
        if traits.user_id is not None and traits.user_id != self._access.user.encode():
            user = self._catalog.now.user(self._access.user)
            if "impersonator" not in user.tags:
                claimed = traits.user_id.decode(errors="replace")
                raise AmqpError(
                    Reply.PRECONDITION_FAILED,
                    f"user_id property set to '{claimed}' but authenticated user was '{user.name}'",
                )
