"""Routes about global parameters, and those of vhosts: bridges, limits and operator policies."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from broker.auth.options import INTERNAL
from broker.bridges.parameters import checked_parameter
from broker.bridges.uri import BrokerUri
from broker.catalog import bridges, changes
from broker.catalog.catalog import Catalog
from broker.catalog.records import describe
from broker.catalog.vhost import VHost
from broker.core.identity import CLUSTER_NAME, cluster_name
from broker.http.authentication import with_known_vhosts
from broker.http.bodies import Integer, PolicyBody, policy_terms_json, set_limit
from broker.http.calls import (
    ApiRequest,
    Json,
    Role,
    Routes,
    bad_request,
    json_response,
    no_content,
    not_found,
    stored,
)
from broker.http.listing import listing, single
from broker.http.policies import store_policy
from cluster.interface import MetadataView

OPERATOR_POLICY, VHOST_LIMITS = "operator_policy", "vhost-limits"


class ParameterBody(msgspec.Struct):
    """The value of a global parameter."""

    value: Any

    def change(self, name: str) -> changes.SetParameter:
        if name == CLUSTER_NAME and not (self.value and isinstance(self.value, str)):
            raise bad_request("the cluster's name must be text")
        return changes.SetParameter(name, msgspec.json.encode(self.value))


class BridgeBody(msgspec.Struct):
    """A shovel, an upstream or a set of upstreams."""

    value: Any
    stopped: bool | None = None
    component: str = ""


class _OperatorPolicyBody(msgspec.Struct):
    """An operator policy, in the form of a parameter."""

    value: PolicyBody
    component: str = ""  # Tools repeat it from the path.


class _LimitsBody(msgspec.Struct):
    """All limits of a vhost, in the form of a parameter."""

    value: dict[str, Integer]
    component: str = ""


class ClusterNameBody(msgspec.Struct):
    """A new name for the cluster."""

    name: str


def global_parameters_json(catalog: Catalog) -> Iterator[Json]:
    """Describe, one at a time, the global parameters that exist now."""
    parameters = dict(catalog.parameters)
    return ({"name": name, "value": msgspec.Raw(json)} for name, json in parameters.items())


def vhost_parameters_json(catalog: Catalog, vhost: VHost) -> Iterator[Json]:
    def row(component: str, name: str, value: object) -> Json:
        return {"vhost": vhost.name, "component": component, "name": name, "value": value}

    for policy in [policy for policy in vhost.policies.values() if policy.is_operator]:
        yield row(OPERATOR_POLICY, policy.name, policy_terms_json(policy))
    if vhost.record.limits:
        yield row(VHOST_LIMITS, "limits", vhost.record.limits)
    for each in catalog.bridges.of_vhost(vhost.name):
        state = {"stopped": True} if each.is_stopped else {}
        yield row(each.component, each.name, msgspec.json.decode(each.json)) | state


def unsupported(component: str) -> str:
    return f"parameters of the component '{component}' are not supported"


def _visible_in(call: ApiRequest, vhost: VHost) -> Iterator[Json]:
    """A monitoring user sees every vhost, but must not read the passwords of its bridges."""
    is_own = call.holds(Role.ADMINISTRATOR) or call.is_member_of(vhost.name)
    parameters = vhost_parameters_json(call.catalog.now, vhost)
    return (each for each in parameters if is_own or each["component"] not in bridges.COMPONENTS)


def _find(call: ApiRequest) -> Json:
    wanted = call.name("component"), call.name("name")
    for parameter in _visible_in(call, call.vhost):
        if (parameter["component"], parameter["name"]) == wanted:
            return parameter
    raise not_found(f"no {describe(*wanted, call.vhost.name)}")


def _require_administrator(call: ApiRequest) -> None:
    """Both components exist to restrict policymakers, as their own routes do."""
    if not call.holds(Role.ADMINISTRATOR):
        raise Role.ADMINISTRATOR.refusal(call.user)


async def _replace_limits(call: ApiRequest, limits: Mapping[str, int]) -> Response:
    current = call.vhost.record
    wanted = {**dict.fromkeys(current.limits), **limits}.items()
    await call.catalog.change(changes.Batch([set_limit("vhost", current.name, *w) for w in wanted]))
    return stored(not current.limits)


async def _put_bridge(call: ApiRequest) -> Response:
    body = await call.body(BridgeBody)
    place = call.name("vhost"), call.name("component"), call.name("name")
    change, uris = checked_parameter(*place, body.value, body.stopped)
    call.user = await with_known_vhosts(call.user, [uri.vhost for uri in uris if not uri.host])
    for uri in uris:
        _require_own(call, uri)
    return await call.put(change)


def _require_own(call: ApiRequest, uri: BrokerUri) -> None:
    """A local URI without a password is never logged in, so its author must have its rights."""
    user = call.user
    if uri.host or user.is_operator or (uri.user and uri.password is not None):
        return
    if not call.is_member_of(uri.vhost):
        raise bad_request(f'user "{user.name}" may not connect to vhost "{uri.vhost}"')
    is_self = (uri.user, INTERNAL) == (user.name, user.login_backend)
    if uri.user and not (is_self or call.holds(Role.ADMINISTRATOR)):
        raise bad_request("a local URI that names another user needs that user's password")


async def _set_stopped(is_stopped: bool, call: ApiRequest) -> Response:
    if (component := call.name("component")) not in (bridges.SHOVEL, bridges.UPSTREAM):
        raise bad_request("only a shovel or a federation-upstream can be started and stopped")
    vhost, name = call.name("vhost"), call.name("name")
    await call.catalog.change(bridges.SetBridgeStopped(vhost, component, name, is_stopped))
    return no_content()


class ParameterRoutes:
    """Lists and sets parameters, and the cluster's name."""

    def __init__(self, metadata: MetadataView[Catalog]) -> None:
        self._metadata = metadata

    def routes(self) -> Routes:
        one = "parameters/{component}/{vhost}/{name}"
        return [
            ("GET", "parameters", self.list_parameters, Role.POLICYMAKER),
            ("GET", "parameters/{component}", self.list_parameters, Role.POLICYMAKER),
            ("GET", "parameters/{component}/{vhost}", self.list_parameters, Role.POLICYMAKER),
            ("GET", one, self.get_parameter, Role.POLICYMAKER),
            ("PUT", one, self.put_parameter, Role.POLICYMAKER),
            ("DELETE", one, self.delete_parameter, Role.POLICYMAKER),
            ("POST", one + "/start", partial(_set_stopped, False), Role.POLICYMAKER),
            ("POST", one + "/stop", partial(_set_stopped, True), Role.POLICYMAKER),
            ("GET", "global-parameters", self.list_global_parameters, Role.POLICYMAKER),
            ("GET", "global-parameters/{name}", self.get_global_parameter, Role.POLICYMAKER),
            ("PUT", "global-parameters/{name}", self.put_global_parameter, Role.POLICYMAKER),
            ("DELETE", "global-parameters/{name}", self.delete_global_parameter, Role.POLICYMAKER),
            ("GET", "cluster-name", self.get_cluster_name, Role.MANAGEMENT),
            ("PUT", "cluster-name", self.put_cluster_name),
        ]

    async def list_parameters(self, call: ApiRequest) -> Response:
        component = call.name("component") if call.has("component") else None
        parameters = (each for vhost in call.vhosts() for each in _visible_in(call, vhost))
        return await listing(call, (p for p in parameters if component in (None, p["component"])))

    async def get_parameter(self, call: ApiRequest) -> Response:
        return single(call, _find(call))

    async def put_parameter(self, call: ApiRequest) -> Response:
        component, vhost = call.name("component"), call.name("vhost")
        if component in bridges.COMPONENTS:
            return await _put_bridge(call)
        if component not in (OPERATOR_POLICY, VHOST_LIMITS):
            raise bad_request(unsupported(component))
        _require_administrator(call)
        if component == OPERATOR_POLICY:
            policy = (await call.body(_OperatorPolicyBody)).value
            return await store_policy(call, policy.record(vhost, call.name("name"), True))
        return await _replace_limits(call, (await call.body(_LimitsBody)).value)

    async def delete_parameter(self, call: ApiRequest) -> Response:
        found = _find(call)
        if found["component"] in bridges.COMPONENTS:
            place = found["vhost"], found["component"], found["name"]
            return await call.delete(bridges.DeleteBridgeParameter(*place))
        _require_administrator(call)
        if found["component"] == VHOST_LIMITS:
            return await _replace_limits(call, {})
        return await call.delete(changes.DeletePolicy(found["vhost"], found["name"], True))

    async def list_global_parameters(self, call: ApiRequest) -> Response:
        return await listing(call, global_parameters_json(call.catalog.now))

    async def get_global_parameter(self, call: ApiRequest) -> Response:
        name = call.name("name")
        if (json := call.catalog.now.parameters.get(name)) is None:
            raise not_found(f"no global parameter '{name}'")
        return json_response({"name": name, "value": msgspec.Raw(json)})

    async def put_global_parameter(self, call: ApiRequest) -> Response:
        return await call.put((await call.body(ParameterBody)).change(call.name("name")))

    async def delete_global_parameter(self, call: ApiRequest) -> Response:
        return await call.delete(changes.SetParameter(call.name("name"), None))

    async def get_cluster_name(self, call: ApiRequest) -> Response:
        return json_response({"name": cluster_name(self._metadata)})

    async def put_cluster_name(self, call: ApiRequest) -> Response:
        body = await call.body(ClusterNameBody)
        await call.catalog.change(ParameterBody(body.name).change(CLUSTER_NAME))
        return no_content()
