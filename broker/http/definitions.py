"""Routes that export and import definitions, in RabbitMQ's format."""

from collections.abc import Iterable
from random import Random
from typing import Any

import msgspec
from msgspec.structs import asdict
from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.vhost import STANDARD_EXCHANGES, VHost
from broker.core.topology import Topology
from broker.http import bodies
from broker.http.calls import (
    MAX_LARGE_BODY_BYTES,
    ApiError,
    ApiRequest,
    Json,
    Routes,
    api_error_of,
    json_response,
    no_content,
)
from broker.http.importing import VHOST_SECTIONS, ImportPlan, ImportStep
from broker.http.parameters import global_parameters_json, vhost_parameters_json
from broker.http.queues import declared_json
from broker.model.errors import BrokerError
from broker.model.product import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.pacing import paced
from cluster.interface import MetadataView

CHANGES_PER_ENTRY = 100  # Each node starts this many replicas without a pause.


def _contents(vhost: VHost) -> dict[str, Iterable[Json]]:
    """Lazy descriptions of what it holds now. Exclusive queues belong to their connections."""
    queues = {name: queue for name, queue in vhost.queues.items() if queue.owner is None}
    exchanges = [e.record for name, e in vhost.exchanges.items() if name not in STANDARD_EXCHANGES]
    bindings = [
        binding
        for binding in vhost.bindings()
        if not binding.destination.is_queue or binding.destination.name in queues
    ]
    return {
        "permissions": [asdict(each) for each in vhost.permissions.values()],
        "topic_permissions": [asdict(each) for each in vhost.topic_permissions.values()],
        "policies": [bodies.policy_json(p) for p in vhost.policies.values() if not p.is_operator],
        "parameters": list(vhost_parameters_json(vhost)),
        "exchanges": map(bodies.exchange_json, exchanges),
        "queues": map(declared_json, queues.values()),
        "bindings": map(bodies.binding_json, bindings),
    }


def _one_each(steps: list[ImportStep]) -> list[ImportStep]:
    first: dict[str, ImportStep] = {}
    for step in steps:
        first.setdefault(step.entry, step)
    return list(first.values())


class DefinitionRoutes:
    """Exports and imports definitions."""

    def __init__(
        self, node: str, metadata: MetadataView[Catalog], topology: Topology, random: Random
    ) -> None:
        self._node, self._metadata = node, metadata
        self._topology, self._random = topology, random

    def routes(self) -> Routes:
        return [
            ("GET", "definitions", self.export),
            ("GET", "definitions/{vhost}", self.export),
            ("POST", "definitions", self.import_),
            ("POST", "definitions/{vhost}", self.import_),
        ]

    async def export(self, call: ApiRequest) -> Response:
        catalog, vhosts, is_single = call.catalog.now, call.vhosts(), call.has("vhost")
        document: Json = {
            "rabbit_version": RABBITMQ_VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "product_name": PRODUCT,
            "product_version": VERSION,
            "rabbitmq_definition_format": "single_virtual_host" if is_single else "cluster",
            **{section: [] for section in VHOST_SECTIONS},
        }
        if not is_single:
            document |= {
                "users": [bodies.user_json(user) for user in catalog.users.values()],
                "vhosts": [bodies.vhost_json(vhost.record) for vhost in vhosts],
                "global_parameters": global_parameters_json(catalog),
                "permissions": [],
                "topic_permissions": [],
            }
        for contents in [_contents(vhost) for vhost in vhosts]:
            for section in filter(document.__contains__, contents):
                async for entry in paced(contents[section]):
                    if is_single:
                        del entry["vhost"]
                    document[section].append(msgspec.Raw(msgspec.json.encode(entry)))
        return json_response(document)

    async def import_(self, call: ApiRequest) -> Response:
        document = await call.body(dict[str, Any], MAX_LARGE_BODY_BYTES)
        await call.catalog.require_current()
        vhost = call.name("vhost") if call.has("vhost") else None
        plan = ImportPlan(self._node, self._metadata, self._topology, self._random, vhost)
        steps = await plan.run(document)
        if call.flag("dry_run"):
            return json_response(
                [
                    {"section": s.section, "entry": s.entry, "new": s.is_new}
                    for s in _one_each(steps)
                ]
            )
        for start in range(0, len(steps), CHANGES_PER_ENTRY):
            batch = steps[start : start + CHANGES_PER_ENTRY]
            try:
                await call.catalog.change(changes.Batch([step.change for step in batch]))
            except BrokerError as error:
                cause = api_error_of(error)
                where = f"at or after {batch[0].entry}, and can be repeated"
                reason = f"the import stopped {where}: {cause.reason}"
                raise ApiError(cause.status, cause.error, reason) from None
        return no_content()
