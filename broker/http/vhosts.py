"""Routes about virtual hosts."""

from collections.abc import Iterator

from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.records import Permission
from broker.catalog.vhost import VHost
from broker.core.statistics import GroupStatistics, MessageStatistics
from broker.http.bodies import LimitBody, VHostBody, set_limit, vhost_json
from broker.http.calls import (
    ApiError,
    ApiRequest,
    Json,
    Role,
    Routes,
    bad_request,
    no_content,
    stored,
)
from broker.http.listing import ListAnswer, listing, single
from broker.http.samples import SampleReader
from broker.http.statistics import depths_json, message_stats_json
from broker.model.errors import InvalidRequestError
from cluster.interface import MetadataView, Peers


class VHostRoutes:
    """Lists, creates and deletes virtual hosts, and sets their limits."""

    def __init__(
        self,
        statistics: GroupStatistics,
        metadata: MetadataView[Catalog],
        peers: Peers,
        samples: SampleReader,
    ) -> None:
        self._statistics, self._metadata = statistics, metadata
        self._peers, self._samples = peers, samples

    def routes(self) -> Routes:
        return [
            ("GET", "vhosts", self.list_vhosts, Role.MANAGEMENT),
            ("GET", "vhosts/{vhost}", self.get_vhost, Role.MANAGEMENT),
            ("PUT", "vhosts/{name}", self.put_vhost),
            ("DELETE", "vhosts/{vhost}", self.delete_vhost),
            ("POST", "vhosts/{vhost}/deletion/protection", self.set_protection),
            ("DELETE", "vhosts/{vhost}/deletion/protection", self.set_protection),
            ("POST", "vhosts/{vhost}/start/{node}", self.start_vhost),
            ("GET", "vhost-limits", self.list_limits, Role.MANAGEMENT),
            ("GET", "vhost-limits/{vhost}", self.list_limits, Role.MANAGEMENT),
            ("PUT", "vhost-limits/{vhost}/{limit}", self.set_vhost_limit),
            ("DELETE", "vhost-limits/{vhost}/{limit}", self.set_vhost_limit),
        ]

    async def _describe(self, vhosts: list[VHost]) -> Iterator[Json]:
        traffic = await self._statistics.traffic_by_vhost()
        states = {
            node: "running" if node in self._peers.reachable() else "nodedown"
            for node in self._metadata.registry.nodes
        }
        return (
            {
                **vhost_json(vhost.record),
                "protected_from_deletion": vhost.record.is_protected,
                "tracing": vhost.record.is_traced,
                "cluster_state": states,
                **depths_json(traffic.get(vhost.name, MessageStatistics())),
                "message_stats": message_stats_json(traffic.get(vhost.name, MessageStatistics())),
            }
            for vhost in vhosts
        )

    async def list_vhosts(self, call: ApiRequest) -> Response:
        samples, answer = self._samples.wanted_by(call), ListAnswer(call)
        for description in await self._describe(call.vhosts()):
            await samples.add_to_vhost(description)
            await answer.add([description])
        return await answer.finish()

    async def get_vhost(self, call: ApiRequest) -> Response:
        [description] = await self._describe([call.vhost])
        await self._samples.wanted_by(call).add_to_vhost(description)
        return single(call, description)

    async def put_vhost(self, call: ApiRequest) -> Response:
        """An internal user who creates it gets full permissions in it."""
        body, name = await call.body(VHostBody), call.name("name")
        current, defaults = call.catalog.now.vhosts.get(name), call.catalog.vhost_defaults
        put = changes.PutVHost(body.record(current.record if current else defaults.record(name)))
        if current:
            return await call.put(put)
        steps = [put, *defaults.changes_for(name, call.catalog.now.users)]
        if call.user.rights is None and not call.user.is_operator:
            steps.append(changes.PutPermission(Permission(name, call.user.name, ".*", ".*", ".*")))
        return stored(await call.catalog.change(changes.Batch(steps)))

    async def delete_vhost(self, call: ApiRequest) -> Response:
        try:
            return await call.delete(changes.DeleteVHost(call.name("vhost")))
        except InvalidRequestError as error:  # It is protected.
            raise ApiError(412, "precondition_failed", error.detail) from None

    async def set_protection(self, call: ApiRequest) -> Response:
        body = VHostBody(protected_from_deletion=call.request.method == "POST")
        await call.catalog.change(changes.PutVHost(body.record(call.vhost.record)))
        return no_content()

    async def start_vhost(self, call: ApiRequest) -> Response:
        """A vhost runs wherever a node does, so there is nothing to start."""
        if (node := call.name("node")) not in self._peers.reachable():
            raise bad_request(f"no running node is named '{node}'")
        return no_content()

    async def list_limits(self, call: ApiRequest) -> Response:
        records = [vhost.record for vhost in call.vhosts()]
        return await listing(
            call, ({"vhost": r.name, "value": r.limits} for r in records if r.limits)
        )

    async def set_vhost_limit(self, call: ApiRequest) -> Response:
        value = (await call.body(LimitBody)).value if call.request.method == "PUT" else None
        await call.catalog.change(set_limit("vhost", call.name("vhost"), call.name("limit"), value))
        return no_content()
