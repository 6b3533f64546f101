"""Routes that export and import definitions, in RabbitMQ's format."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter

import msgspec
from msgspec.structs import asdict
from starlette.responses import RedirectResponse, Response

from broker.auth.passwords import PasswordHasher
from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.vhost import SYSTEM_EXCHANGES, VHost
from broker.core.identity import cluster_name
from broker.core.policy_preview import PolicyPreview
from broker.core.topology import Topology
from broker.http import bodies
from broker.http.calls import (
    MAX_LARGE_BODY_BYTES,
    ApiError,
    ApiRequest,
    EvenWithoutVHost,
    Json,
    Routes,
    api_error_of,
    if_missing,
    json_response,
    no_content,
)
from broker.http.differences import differences
from broker.http.import_risks import risks_of_import
from broker.http.importing import VHOST_SECTIONS, ImportPlan, ImportStep, RefusedEntry, SkippedEntry
from broker.http.node_status import LocalNode
from broker.http.parameters import global_parameters_json, vhost_parameters_json
from broker.http.queues import declared_json
from broker.model.errors import BrokerError
from broker.model.product import RABBITMQ_VERSION, VERSION
from broker.pacing import paced
from cluster.interface import MetadataView

CHANGES_PER_ENTRY = 100  # Each node starts this many replicas without a pause.
# For each record of the catalog: what an export holds, and what the trial copy of an import takes.
EXPORTED_BYTES, COPIED_BYTES = 150, 600


def _contents(catalog: Catalog, vhost: VHost) -> dict[str, Iterable[Json]]:
    """Lazy descriptions of what it holds now. Exclusive queues belong to their connections."""
    queues, exchanges = dict(vhost.queues), list(vhost.exchanges.values())
    bindings = [list(exchange.bindings) for exchange in exchanges]
    policies = list(vhost.policies.values())
    return {
        "permissions": map(asdict, list(vhost.permissions.values())),
        "topic_permissions": map(asdict, list(vhost.topic_permissions.values())),
        "policies": (bodies.policy_json(each) for each in policies if not each.is_operator),
        "parameters": vhost_parameters_json(catalog, vhost),
        "exchanges": (
            bodies.exchange_json(each.record)
            for each in exchanges
            if each.record.name not in SYSTEM_EXCHANGES
        ),
        "queues": (declared_json(each) for each in queues.values() if each.owner is None),
        "bindings": (
            bodies.binding_json(each)
            for each in chain.from_iterable(bindings)
            if not each.destination.is_queue or queues[each.destination.name].owner is None
        ),
    }


async def _count_records(vhosts: list[VHost]) -> int:
    count = 0
    async for vhost in paced(vhosts):
        count += len(vhost.queues) + len(vhost.policies) + len(vhost.permissions)
        count += sum(1 + len(exchange.bindings) for exchange in vhost.exchanges.values())
    return count


def _without_vhost(entry: Json) -> Json:
    del entry["vhost"]
    return entry


def _about_vhost(vhost: VHost) -> Json:
    return {
        "rabbitmq_definition_format": "single_virtual_host",
        "original_vhost_name": vhost.name,
        "explanation": f"Definitions of virtual host '{vhost.name}'",
        "metadata": bodies.vhost_json(vhost.record)["metadata"],
        "description": vhost.record.description,
        "limits": vhost.record.limits,
    }


def _about_cluster(metadata: MetadataView[Catalog]) -> Json:
    name = cluster_name(metadata)
    return {
        "rabbitmq_definition_format": "cluster",
        "original_cluster_name": name,
        "explanation": f"Definitions of cluster '{name}'",
    }


def _trial_json(steps: list[ImportStep], skipped: list[SkippedEntry]) -> Iterator[Json]:
    """One row for each entry, whose steps follow each other."""
    for entry, (first, *rest) in groupby(steps, attrgetter("entry")):
        changed = [each for step in (first, *rest) for each in differences(step.before, step.after)]
        yield {"section": first.section, "entry": entry, "new": first.is_new, "changes": changed}
    for section, entry, cause in skipped:
        yield {"section": section, "entry": entry, "new": False, "changes": [], "skipped": cause}


class DefinitionRoutes:
    """Exports and imports definitions."""

    def __init__(
        self,
        node: LocalNode,
        metadata: MetadataView[Catalog],
        topology: Topology,
        hasher: PasswordHasher,
        preview: PolicyPreview,
    ) -> None:
        self._node, self._metadata = node, metadata
        self._topology, self._hasher, self._preview = topology, hasher, preview

    def routes(self) -> Routes:
        return [
            ("GET", "definitions", self.export),
            ("GET", "definitions/{vhost}", EvenWithoutVHost(self.export)),
            ("POST", "definitions", self.import_),
            ("POST", "definitions/{vhost}", self.import_),
            ("GET", "all-configuration", self.export),  # The routes' old name.
            ("POST", "all-configuration", self.import_),
        ]

    async def export(self, call: ApiRequest) -> Response:
        """Each vhost is shown as it was at one moment."""
        is_single, writer = call.has("vhost"), call.writer
        with if_missing(400, "bad_request"):
            await call.memory.reserve_answer(await _count_records(call.vhosts()) * EXPORTED_BYTES)
            catalog, vhosts = call.catalog.now, call.vhosts()
        contents = [_contents(catalog, vhost) async for vhost in paced(vhosts)]

        def entries(section: str) -> Iterator[Json]:
            found = chain.from_iterable(each[section] for each in contents)
            return map(_without_vhost, found) if is_single else found

        sections = {section: entries(section) for section in VHOST_SECTIONS}
        if not is_single:
            sections |= {
                "users": map(bodies.user_json, list(catalog.users.values())),
                "vhosts": (bodies.vhost_json(vhost.record) for vhost in vhosts),
                "global_parameters": global_parameters_json(catalog),
                "permissions": entries("permissions"),
                "topic_permissions": entries("topic_permissions"),
            }
        head = {
            "rabbit_version": RABBITMQ_VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "product_name": self._node.product,
            "product_version": VERSION,
            **(_about_vhost(vhosts[0]) if is_single else _about_cluster(self._metadata)),
        }
        await writer.write(msgspec.json.encode(head).removesuffix(b"}"))
        for name, section in sections.items():
            await writer.write(f',"{name}":'.encode())
            await writer.write_array(section)
        await writer.write(b"}")
        return writer.finish()

    async def _new_plan(self, call: ApiRequest) -> ImportPlan:
        await call.catalog.require_current()
        records = await _count_records(list(call.catalog.now.vhosts.values()))
        await call.memory.reserve_body(call.memory.body_bytes + records * COPIED_BYTES)
        vhost = call.name("vhost") if call.has("vhost") else None
        # The first release's `leveret apply` learns of a conflict only from its refused dry run.
        is_strict = call.flag("strict" if "strict" in call.request.query_params else "dry_run")
        return ImportPlan(
            self._node.name,
            self._metadata,
            self._topology,
            self._hasher,
            vhost,
            is_strict,
            call.flag("alter"),
        )

    async def _survey(self, call: ApiRequest, document: dict[str, msgspec.Raw]) -> Response:
        """Change nothing, name every bad entry, and say how each queue would be replicated."""
        plan, refused, writer = await self._new_plan(call), list[RefusedEntry](), call.writer
        await plan.run(document, refused)
        await writer.write(b'{"refused":')
        await writer.write_array(map(asdict, refused))
        await writer.write(b',"queues":')
        await writer.write_array(plan.replicas_of_queues())
        await writer.write(b"}")
        return writer.finish()

    async def import_(self, call: ApiRequest) -> Response:
        document, redirect = await call.upload(dict[str, msgspec.Raw], MAX_LARGE_BODY_BYTES)
        if call.flag("survey"):
            return await self._survey(call, document)
        plan = await self._new_plan(call)
        steps, skipped = await plan.run(document), plan.skipped
        del document, plan
        if call.flag("dry_run") and call.flag("risks"):
            return json_response(await risks_of_import(steps, skipped, call.catalog, self._preview))
        if call.flag("dry_run"):
            await call.writer.write_array(_trial_json(steps, skipped))
            return call.writer.finish()
        for start in range(0, len(steps), CHANGES_PER_ENTRY):
            batch = steps[start : start + CHANGES_PER_ENTRY]
            try:
                await call.catalog.change(changes.Batch([step.change for step in batch]))
            except BrokerError as error:
                cause = api_error_of(error)
                where = f"at or after {batch[0].entry}, and can be repeated"
                reason = f"the import stopped {where}: {cause.reason}"
                raise ApiError(cause.status, cause.error, reason) from None
        response = RedirectResponse(redirect, 303) if redirect else no_content()
        if skipped:
            response.headers["Leveret-Skipped-Entries"] = str(len(skipped))
        return response
