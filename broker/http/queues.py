"""Routes about queues."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.catalog.mqtt_routes import MQTT_STORE
from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord
from broker.core.cluster_clients import CONSUMERS, ClientFilter, ClusterClients
from broker.core.head_timestamps import HeadTimestamps
from broker.core.statistics import GroupStatistics, GroupStatus, StatusSurvey
from broker.core.topology import name_to_declare
from broker.diagnosis import mistakes
from broker.diagnosis.replicas import is_at_risk
from broker.formats.tables import decode_table
from broker.http import neutral
from broker.http.bodies import QueueBody, table_json
from broker.http.calls import (
    ApiRequest,
    Json,
    Role,
    Routes,
    bad_request,
    no_content,
    stored,
    unavailable,
)
from broker.http.clients import EncodedConsumers
from broker.http.listing import costly_listing, is_wanted, single
from broker.http.samples import SampleReader, Samples
from broker.http.statistics import NONE_PERSISTENT, consumer_capacity, queue_figures_json
from broker.http.warnings import with_warnings
from broker.model.queue_options import EffectiveOptions
from broker.pacing import paced, paced_sort
from broker.queues.base import QueueHandle
from broker.queues.fifo.contents import why_not_empty
from broker.queues.fifo.operations import STRICT_CLOSE_VERSION
from cluster.interface import GroupRecord, MetadataView, Peers

_DETAILED = "/api/queues/detailed"
# In no list but the detailed one. Flows between queues, channels and exchanges are not counted.
_DETAILS: Json = {**neutral.PROCESS, "incoming": (), "deliveries": ()}


def declared_json(record: QueueRecord) -> Json:
    return {
        "name": record.name,
        "vhost": record.vhost,
        "durable": record.durable,
        "auto_delete": record.auto_delete,
        "arguments": table_json(record.arguments) | {"x-queue-type": record.type},
    }


def _former_json(record: QueueRecord) -> Json:
    former = [{"type": e.type, "arguments": table_json(e.arguments)} for e in record.former]
    return {"former_declarations": former} if former else {}


def _limit_json(record: QueueRecord, policy: Definition) -> Json:
    """NServiceBus takes a quorum queue without this field for one without a limit."""
    if record.type == "stream":
        return {}
    limit = EffectiveOptions(record.type, decode_table(record.arguments), policy)["delivery-limit"]
    if limit is None:
        return {}
    return {"delivery_limit": "unlimited" if limit < 0 else limit}


def _load_json(record: QueueRecord, figures: dict[str, int]) -> Json:
    capacity = consumer_capacity(record, figures)
    return {
        "consumer_utilisation": capacity,
        "consumer_capacity": capacity,
        **({} if record.survives_restart else NONE_PERSISTENT),
    }


def _replicas_json(status: GroupStatus) -> Json:
    return {
        "state": "running",
        "node": status.leader,
        "leader": status.leader,
        "members": status.voters + status.non_voters,
        "online": status.online,
        "voters": status.voters,
        "non_voters": status.non_voters,
        "term": status.term,
        "commit_index": status.commit_index,
        "replica_lag": status.lag,
    }


def _running_json(record: QueueRecord, status: GroupStatus) -> Json:
    if record.type == MQTT_STORE:
        return _replicas_json(status)
    return {
        **neutral.QUEUE,
        **_replicas_json(status),
        **queue_figures_json(status),
        **_load_json(record, status.figures),
    }


def _leaderless_json(group: GroupRecord, reachable: list[str]) -> Json:
    return {
        "state": "lost" if group.lost else "minority" if len(group.nodes) > 1 else "down",
        "node": group.nodes[0],
        "leader": None,
        "members": group.nodes,
        "online": [node for node in group.nodes if node in reachable],
        "voters": [],
        "non_voters": [],
        **({"reason": group.lost} if group.lost else {}),
    }


async def find_queue(call: ApiRequest, name: str | None = None) -> QueueRecord:
    vhost, wanted = call.name("vhost"), call.name("queue") if name is None else name
    return await call.catalog.find(lambda now: now.vhost(vhost).queue(wanted))


async def find_queue_or_mqtt_store(call: ApiRequest) -> QueueRecord:
    vhost, name = call.name("vhost"), call.name("queue")
    return await call.catalog.find(lambda now: now.vhost(vhost).queue_or_mqtt_store(name))


async def open_for_reading(call: ApiRequest) -> QueueHandle:
    return await call.session.open_for_reading((await find_queue(call)).name)


class PutQueueBody(QueueBody):
    """A queue to declare, and the node that is to lead it first."""

    node: str | None = None


class QueueRoutes:
    """Lists, describes, declares, purges and deletes queues."""

    def __init__(
        self,
        statistics: GroupStatistics,
        timestamps: HeadTimestamps,
        clients: ClusterClients,
        metadata: MetadataView[Catalog],
        peers: Peers,
        samples: SampleReader,
    ) -> None:
        self._statistics, self._timestamps, self._clients = statistics, timestamps, clients
        self._metadata, self._peers, self._samples = metadata, peers, samples

    def routes(self) -> Routes:
        return [
            ("GET", "queues", self.list_queues, Role.MANAGEMENT),
            ("GET", "queues/detailed", self.list_queues, Role.MANAGEMENT),
            ("GET", "queues/{vhost}", self.list_queues, Role.MANAGEMENT),
            ("GET", "queues/{vhost}/{queue}", self.get_queue, Role.MANAGEMENT),
            ("PUT", "queues/{vhost}/{queue}", self.put_queue, Role.MANAGEMENT),
            ("DELETE", "queues/{vhost}/{queue}", self.delete_queue, Role.MANAGEMENT),
            ("DELETE", "queues/{vhost}/{queue}/contents", self.purge_queue, Role.MANAGEMENT),
        ]

    async def _describe(
        self, call: ApiRequest, survey: StatusSurvey, samples: Samples, records: list[QueueRecord]
    ) -> Iterator[Json]:
        """Return the queues' descriptions lazily, without any queue that is deleted meanwhile."""
        statuses = await survey.gather([record.group for record in records])
        has_head = [
            record.group
            for record in (records if is_wanted(call, "head_message_timestamp") else ())
            if record.type == "classic" and record.group in statuses
            if statuses[record.group].figures["messages"]
        ]
        timestamps = await self._timestamps.gather(has_head)
        details = _DETAILS if call.has("queue") or call.request.scope["path"] == _DETAILED else {}
        return (
            samples.add_to_queue(
                {
                    **self._queue_json(call, record, group, statuses.get(record.group)),
                    "head_message_timestamp": timestamps.get(record.group),
                    **details,
                },
                record.group,
            )
            for record in records
            if (group := self._metadata.registry.groups.get(record.group))
        )

    def _queue_json(
        self, call: ApiRequest, record: QueueRecord, group: GroupRecord, status: GroupStatus | None
    ) -> Json:
        placement = {
            **(
                _running_json(record, status)
                if status
                else _leaderless_json(group, self._peers.reachable())
            ),
            "at_risk": bool(status and is_at_risk(record, status, self._metadata.registry)),
            "planned_members": group.nodes,
            "planned_voters": group.voters,
        }
        if record.type == MQTT_STORE:
            return placement | {"name": record.name, "vhost": record.vhost, "type": record.type}
        applied = call.catalog.policies_of(record)
        return {
            **placement,
            **declared_json(record),
            "type": record.type,
            **_former_json(record),
            "exclusive": record.owner is not None,
            "internal": False,
            "internal_owner": False,
            **_limit_json(record, applied.definition),
            "policy": applied.policy,
            "operator_policy": applied.operator_policy,
            "effective_policy_definition": applied.definition,
        }

    async def list_queues(self, call: ApiRequest) -> Response:
        records: list[QueueRecord] = []
        async for vhost in paced(call.vhosts()):
            records += await paced_sort(list(vhost.queues.values()), attrgetter("name"))
            if vhost.mqtt and call.flag("mqtt_stores"):
                records.append(vhost.mqtt.record.as_queue())
        samples = self._samples.wanted_by(call)
        describe = partial(self._describe, call, self._statistics.survey(), samples)
        return await costly_listing(call, records, attrgetter("name"), describe)

    async def get_queue(self, call: ApiRequest) -> Response:
        description, samples = None, self._samples.wanted_by(call)
        while description is None:  # If it is deleted meanwhile, look again.
            record = await find_queue_or_mqtt_store(call)
            described = await self._describe(call, self._statistics.survey(), samples, [record])
            description = next(described, None)
        wanted = ClientFilter([record.vhost], queue=record.name)
        is_consumed = description.get("consumers") and not call.flag("disable_stats")
        tags: Json = {"exclusive_consumer_tag": None, "single_active_consumer_tag": None}
        consumers = EncodedConsumers(call)

        async def keep(rows: list[Json]) -> None:
            for row in rows:
                if row["exclusive"]:
                    tags["exclusive_consumer_tag"] = row["consumer_tag"]
                if row["activity_status"] == "single_active":
                    tags["single_active_consumer_tag"] = row["consumer_tag"]
            await consumers.add(rows)

        if is_consumed:
            await self._clients.list_in_pages(CONSUMERS, wanted, keep)
        return single(call, description | tags | consumers.field())

    async def put_queue(self, call: ApiRequest) -> Response:
        if not (name := name_to_declare(call.name("queue"), call.vhost.queues)):
            raise bad_request("the queue's name has nothing but line breaks")
        body = await call.body(PutQueueBody)
        spellings = (body.node, body.node.partition("@")[2]) if body.node else ()  # rabbit@n1
        node = next((each for each in spellings if each in self._peers.reachable()), None)
        if body.node and not node:
            call.note_ignored(f"no running node is named {body.node!r}")
        declaration = body.declaration(call.name("vhost"), name, node)
        declared = await call.session.declare_queue(declaration)
        warnings = mistakes.in_queue(declared.record, call.vhost, self._metadata.registry)
        return with_warnings(stored(declared.is_new), warnings)

    async def delete_queue(self, call: ApiRequest) -> Response:
        queue, is_strict = await find_queue(call), call.flag("strict")
        conditions = call.flag("if-unused"), call.flag("if-empty") or is_strict
        if is_strict and call.catalog.machine_version < STRICT_CLOSE_VERSION:
            await self._require_empty(queue)
        await call.session.delete_queue(
            queue.name, *conditions, even_if_locked=True, is_strict=is_strict
        )
        return no_content()

    async def _require_empty(self, queue: QueueRecord) -> None:
        """A replica of the first release cannot check this in one step with the deletion."""
        if (
            status := (await self._statistics.survey().gather([queue.group])).get(queue.group)
        ) is None:
            raise unavailable(f"no leader of {queue} says whether it is empty")
        if reason := why_not_empty(status.figures):
            raise bad_request(f"{queue} {reason}")

    async def purge_queue(self, call: ApiRequest) -> Response:
        await call.session.purge_queue((await find_queue(call)).name)
        return no_content()
