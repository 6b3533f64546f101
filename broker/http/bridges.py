"""Routes about shovels and federation links. Their definitions are in `parameters.py`."""

from datetime import UTC, datetime
from functools import partial

import msgspec
from starlette.responses import Response
from xxhash import xxh32_hexdigest

from broker.bridges.directory import BridgeDirectory
from broker.bridges.plans import LinkPlan, Plan, ShovelPlan
from broker.bridges.reports import BridgeReport
from broker.bridges.uri import BrokerUri
from broker.catalog.bridges import SHOVEL, BridgeKey, DeleteBridgeParameter
from broker.http.calls import ApiRequest, Json, Role, Routes, no_content, not_found
from broker.http.listing import listing, single

_NO_BRIDGE = "there is no such shovel or federation link"
# RabbitMQ's names for the states, where they differ.
_SHOVEL_STATES = {"failed": "terminated", "refused": "flow"}
_LINK_STATES = {"failed": "error", "refused": "running", "blocked": "running"}


def _common_json(report: BridgeReport) -> Json:
    since = datetime.fromtimestamp(report.since_ms / 1000, UTC)
    return {
        "node": report.node,
        "timestamp": f"{since:%Y-%m-%d %H:%M:%S}",
        "vhost": report.key.vhost,
        "forwarded": report.forwarded,
        "pending": report.pending,
    }


def _shovel_json(plan: ShovelPlan, report: BridgeReport) -> Json:
    shovel, state = plan.definition, _SHOVEL_STATES.get(report.state, report.state)
    remaining = "unlimited" if report.remaining is None else report.remaining
    return {
        **_common_json(report),
        "name": plan.key.name,
        "type": "dynamic",
        "state": state,
        "blocked_status": state if state in ("flow", "blocked") else "running",
        "remaining": remaining,
        "remaining_unacked": remaining,
        "src_protocol": shovel.src_protocol,
        "src_uri": str(shovel.source_uris[0]),
        "dest_protocol": shovel.dest_protocol,
        "dest_uri": str(shovel.destination_uris[0]),
        **{key.replace("-", "_"): name for key, name in shovel.describe_ends().items()},
        **report.details,
        **({"reason": report.reason} if report.reason else {}),
    }


def _link_id(key: BridgeKey) -> str:
    return xxh32_hexdigest(msgspec.msgpack.encode(key))


def _link_json(plan: LinkPlan, report: BridgeReport) -> Json:
    key = plan.key
    return {
        **_common_json(report),
        "id": _link_id(key),
        "type": key.kind,
        key.kind: key.name,
        "upstream": key.upstream,
        f"upstream_{key.kind}": key.upstream_name,
        **({"consumer_tag": plan.upstream.tag_for(key.upstream)} if key.kind == "queue" else {}),
        "status": _LINK_STATES.get(report.state, report.state),
        "uri": str(plan.upstream.uris(key.vhost)[0]),
        **report.details,
        **({"error": report.reason} if report.reason else {}),
    }


def _without_logins(given: object, uris: list[BrokerUri]) -> str | list[str]:
    return str(uris[0]) if isinstance(given, str) else list(map(str, uris))


class BridgeRoutes:
    """Shows the state of shovels and federation links, and restarts them."""

    def __init__(self, bridges: BridgeDirectory) -> None:
        self._bridges = bridges

    def routes(self) -> Routes:
        shovel, links = "shovels/vhost/{vhost}/{name}", "federation-links"
        list_down = partial(self.list_links, only_down=True)
        restart_link = links + "/vhost/{vhost}/{id}/{node}/restart"
        return [
            ("GET", "shovels", self.list_shovels, Role.MANAGEMENT),
            ("GET", "shovels/{vhost}", self.list_shovels, Role.MANAGEMENT),
            ("GET", shovel, self.get_shovel, Role.MONITORING),
            ("DELETE", shovel, self.delete_shovel, Role.POLICYMAKER),
            ("DELETE", shovel + "/restart", self.restart_shovel, Role.POLICYMAKER),
            ("GET", links, self.list_links, Role.MANAGEMENT),
            ("GET", links + "/state/down", list_down, Role.MANAGEMENT),
            ("GET", links + "/{vhost}", self.list_links, Role.MANAGEMENT),
            ("GET", links + "/{vhost}/state/down", list_down, Role.MANAGEMENT),
            ("DELETE", restart_link, self.restart_link, Role.POLICYMAKER),
        ]

    async def _visible(self, call: ApiRequest) -> list[tuple[Plan, BridgeReport]]:
        vhosts = {vhost.name for vhost in call.vhosts()}
        return [each for each in await self._bridges.survey() if each[0].key.vhost in vhosts]

    async def list_shovels(self, call: ApiRequest) -> Response:
        found = await self._visible(call)
        return await listing(
            call, (_shovel_json(p, report) for p, report in found if isinstance(p, ShovelPlan))
        )

    async def get_shovel(self, call: ApiRequest) -> Response:
        """Its state, and as in RabbitMQ its definition."""
        for plan, report in await self._visible(call):
            if isinstance(plan, ShovelPlan) and plan.key.name == call.name("name"):
                shovel, value = plan.definition, msgspec.json.decode(plan.parameter.json)
                value["src-uri"] = _without_logins(shovel.src_uri, shovel.source_uris)
                value["dest-uri"] = _without_logins(shovel.dest_uri, shovel.destination_uris)
                definition = {"component": SHOVEL, "value": value}
                return single(call, _shovel_json(plan, report) | definition)
        raise not_found(_NO_BRIDGE)

    async def delete_shovel(self, call: ApiRequest) -> Response:
        vhost, name = call.name("vhost"), call.name("name")
        if not call.catalog.now.bridges.find(vhost, SHOVEL, name):
            raise not_found(_NO_BRIDGE)
        return await call.delete(DeleteBridgeParameter(vhost, SHOVEL, name))

    async def restart_shovel(self, call: ApiRequest) -> Response:
        return await self._restart(call, BridgeKey(call.name("vhost"), "shovel", call.name("name")))

    async def list_links(self, call: ApiRequest, only_down: bool = False) -> Response:
        found = await self._visible(call)
        found = [each for each in found if not only_down or each[1].state in ("failed", "stopped")]
        return await listing(
            call, (_link_json(p, report) for p, report in found if isinstance(p, LinkPlan))
        )

    async def restart_link(self, call: ApiRequest) -> Response:
        """The node in the path does not matter, since only one runs the link."""
        for plan, _ in await self._visible(call):
            if isinstance(plan, LinkPlan) and _link_id(plan.key) == call.name("id"):
                return await self._restart(call, plan.key)
        raise not_found(_NO_BRIDGE)

    async def _restart(self, call: ApiRequest, key: BridgeKey) -> Response:
        if not await self._bridges.restart(key):
            raise not_found(_NO_BRIDGE)
        noun = "shovel" if key.kind == "shovel" else "federation.link"
        await call.catalog.record(f"{noun}.restarted", vhost=key.vhost, name=key.name)
        return no_content()
