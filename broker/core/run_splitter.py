"""Checks and routes a batch of publishes, and splits it into runs that are treated alike."""

from collections.abc import Callable
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import Struct

from broker.auth.access import AccessControl
from broker.catalog.view import CatalogView
from broker.formats.address import split_address
from broker.formats.bcc import split_bcc, with_bcc
from broker.formats.properties import (
    inspect_properties,
    malformed_properties,
    read_headers,
    replace_properties,
)
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.message import Message, MessageMetadata
from broker.queues.base import RouteTarget
from broker.queues.router import Router
from raft.turns import current_turn

MAX_RUNS = 256  # From one split.


class PublishBatch(Struct):
    """Consecutive messages from a client to one address. Their properties are still unchecked."""

    mandatory: bool
    address: bytes
    messages: list[Message]
    size_bytes: int  # Of the bodies and the properties.

    def remove(self, runs: "list[PublishRun]") -> None:
        """Drop the first messages, from which these runs were made."""
        count = len(runs[0].messages) if len(runs) == 1 else sum([len(r.messages) for r in runs])
        if count == len(self.messages):
            self.messages = []
        else:
            self.size_bytes -= sum([len(p) + len(body) for _, p, body in self.messages[:count]])
            self.messages = self.messages[count:]


class PublishRun(NamedTuple):
    """Consecutive messages that have the same metadata and go to the same queues."""

    messages: list[Message]
    size_bytes: int
    metadata: MessageMetadata
    queues: list[RouteTarget]
    mandatory: bool
    # The run has no route, but the catalog may be stale, so it is nacked and not dropped.
    is_refused: bool = False


class RunSplitter:
    """Checks one publisher's rights and properties, and finds the queues for its messages."""

    def __init__(
        self,
        access: AccessControl,
        catalog: CatalogView,
        router: Router,
        reply_name: Callable[[], str | None] = lambda: None,
        allows_native: bool = False,
    ) -> None:
        """Only a front end that builds native parts itself may pass `allows_native`."""
        self._allows_native = allows_native
        self._access, self._catalog, self._router = access, catalog, router
        self.only_queue: RouteTarget | None = None  # If set, no binding or header adds another.
        self._reply_name = reply_name  # Where direct replies to this publisher go, if anywhere.

    def split(self, batch: PublishBatch, is_stale: bool = False) -> list[PublishRun]:
        """Raises BrokerError if the first message is bad. The runs end before a later bad one.

        They also end early if they are many, or if routing them takes long.
        If the catalog `is_stale`, a message whose route could have changed gets no queues.
        """
        runs = self._split(batch)
        if queue := self.only_queue:
            if split_address(batch.address) != ("", queue.record.name):
                raise InvalidRequestError(f"this channel may only publish to {queue.record}")
            return [run._replace(queues=[queue]) for run in runs]
        return [self._without_stale_route(run) for run in runs] if is_stale else runs

    async def ask_rights(self, batch: PublishBatch) -> None:
        """Get the answers for which `split` raised UnansweredError. It raises for a refusal."""
        await self._access.with_answers(partial(self._require_rights, batch))

    def _require_rights(self, batch: PublishBatch) -> None:
        self._access.require_publish(batch.address)
        if inspect_properties(properties := batch.messages[0][1]).may_have_cc:
            self._copy_keys(batch.address, properties)

    def _without_stale_route(self, run: PublishRun) -> PublishRun:
        """Only the default exchange has no bindings to miss, and only if each key is a queue."""
        exchange, key = split_address(run.messages[0][0])
        keys = {key}
        if run.metadata.may_have_cc:
            for address, properties, _ in run.messages:
                keys.update(self._copy_keys(address, with_bcc(properties, run.metadata.bcc)))
        is_sure = not exchange and len(run.queues) == len(keys)
        return run if is_sure and self._catalog.may_confirm_by_name else run._replace(queues=[])

    def _split(self, batch: PublishBatch) -> list[PublishRun]:
        messages = batch.messages
        self._access.require_publish(batch.address)
        route = self._router.route_publish(self._access.vhost, batch.address, messages[0][1])
        inspected = messages[0][1]
        first = inspect_properties(inspected)
        if route.reads_properties or first.may_have_cc or first.wants_direct_reply:
            return self._one_by_one(batch)
        try:
            for _, properties, _ in messages:
                metadata = first if properties is inspected else inspect_properties(properties)
                if metadata is not first and metadata != first:
                    return self._one_by_one(batch)
        except BrokerError:
            return self._one_by_one(batch)
        self._check(first)
        return [PublishRun(messages, batch.size_bytes, first, route.queues, batch.mandatory)]

    def _one_by_one(self, batch: PublishBatch) -> list[PublishRun]:
        routed: list[tuple[MessageMetadata, list[RouteTarget], Message]] = []
        turn = current_turn()
        by_properties = groupby(batch.messages, key=lambda message: message[1])
        for properties, identical in islice(by_properties, MAX_RUNS):
            try:
                metadata, queues, edited = self._route(batch.address, properties)
            except BrokerError:
                if routed:
                    break
                raise
            routed += [
                (metadata, queues, (batch.address, edited, body)) for _, _, body in identical
            ]
            if turn.is_over():
                break
        runs = []
        for (metadata, queues), alike in groupby(routed, key=lambda each: each[:2]):
            messages = [message for _, _, message in alike]
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            size_bytes += len(metadata.bcc) * len(messages)
            runs.append(PublishRun(messages, size_bytes, metadata, queues, batch.mandatory))
        return runs

    def _route(
        self, address: bytes, properties: bytes
    ) -> tuple[MessageMetadata, list[RouteTarget], bytes]:
        """Also returns the properties to store."""
        metadata = inspect_properties(properties)
        self._check(metadata)
        if metadata.wants_direct_reply:
            if (reply_name := self._reply_name()) is None:
                raise InvalidRequestError("fast reply consumer does not exist")
            properties = replace_properties(properties, reply_to=reply_name)
        copy_keys = self._copy_keys(address, properties) if metadata.may_have_cc else []
        route = self._router.route_publish(self._access.vhost, address, properties, copy_keys)
        if metadata.may_have_cc:
            properties, bcc = split_bcc(properties)
            metadata = metadata._replace(bcc=bcc)
        return metadata, route.queues, properties

    def _copy_keys(self, address: bytes, properties: bytes) -> list[str]:
        headers, keys = read_headers(properties), []
        for name in ("CC", "BCC"):
            listed = headers.get(name, [])
            if not isinstance(listed, list):
                detail = f"invalid message: the header {name} must be an array of routing keys"
                raise InvalidRequestError(detail)
            keys += [key for key in listed if isinstance(key, str)]
        for key in keys:
            self._access.require_topic("write", split_address(address)[0], key)
        return keys

    def _check(self, metadata: MessageMetadata) -> None:
        if metadata.is_native and not self._allows_native:
            raise malformed_properties()
        if metadata.expiration is not None and not metadata.expiration.removeprefix(b"+").isdigit():
            shown = metadata.expiration.decode(errors="replace")
            detail = f"invalid expiration '{shown}': it must be a whole number of milliseconds"
            raise InvalidRequestError(detail)
        if metadata.user_id is not None:
            self._access.require_user_id(metadata.user_id)
