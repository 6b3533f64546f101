"""Routes about global parameters, and the vhost parameters that stand for something else."""

from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.vhost import VHost
from broker.core.identity import CLUSTER_NAME, cluster_name
from broker.http.bodies import policy_terms_json
from broker.http.calls import (
    ApiRequest,
    Json,
    Role,
    Routes,
    bad_request,
    json_response,
    no_content,
    not_found,
)
from broker.http.listing import listing
from cluster.interface import MetadataView

OPERATOR_POLICY, VHOST_LIMITS = "operator_policy", "vhost-limits"


class ParameterBody(msgspec.Struct):
    """The value of a global parameter."""

    value: Any

    def change(self, name: str) -> changes.SetParameter:
        if name == CLUSTER_NAME and not (self.value and isinstance(self.value, str)):
            raise bad_request("the cluster's name must be text")
        return changes.SetParameter(name, msgspec.json.encode(self.value))


class ClusterNameBody(msgspec.Struct):
    """A new name for the cluster."""

    name: str


def global_parameters_json(catalog: Catalog) -> Iterator[Json]:
    """Describe, one at a time, the global parameters that exist now."""
    parameters = dict(catalog.parameters)
    return ({"name": name, "value": msgspec.Raw(json)} for name, json in parameters.items())


def vhost_parameters_json(vhost: VHost) -> Iterator[Json]:
    def row(component: str, name: str, value: object) -> Json:
        return {"vhost": vhost.name, "component": component, "name": name, "value": value}

    for policy in [policy for policy in vhost.policies.values() if policy.is_operator]:
        yield row(OPERATOR_POLICY, policy.name, policy_terms_json(policy))
    if vhost.record.limits:
        yield row(VHOST_LIMITS, "limits", vhost.record.limits)


def unsupported(component: str) -> str:
    return f"parameters of the component '{component}' are not supported"


class ParameterRoutes:
    """Lists and sets parameters, and the cluster's name."""

    def __init__(self, metadata: MetadataView[Catalog]) -> None:
        self._metadata = metadata

    def routes(self) -> Routes:
        return [
            ("GET", "parameters", self.list_parameters, Role.POLICYMAKER),
            ("GET", "parameters/{component}", self.list_parameters, Role.POLICYMAKER),
            ("GET", "parameters/{component}/{vhost}", self.list_parameters, Role.POLICYMAKER),
            ("PUT", "parameters/{component}/{vhost}/{name}", self.put_parameter, Role.POLICYMAKER),
            ("GET", "global-parameters", self.list_global_parameters),
            ("GET", "global-parameters/{name}", self.get_global_parameter),
            ("PUT", "global-parameters/{name}", self.put_global_parameter),
            ("DELETE", "global-parameters/{name}", self.delete_global_parameter),
            ("GET", "cluster-name", self.get_cluster_name, Role.MANAGEMENT),
            ("PUT", "cluster-name", self.put_cluster_name),
        ]

    async def list_parameters(self, call: ApiRequest) -> Response:
        component = call.name("component") if call.has("component") else None
        parameters = (each for vhost in call.vhosts() for each in vhost_parameters_json(vhost))
        return await listing(call, (p for p in parameters if component in (None, p["component"])))

    async def put_parameter(self, call: ApiRequest) -> Response:
        hint = "operator policies and vhost limits have routes of their own"
        raise bad_request(f"{unsupported(call.name('component'))} here; {hint}")

    async def list_global_parameters(self, call: ApiRequest) -> Response:
        return await listing(call, global_parameters_json(call.catalog.now))

    async def get_global_parameter(self, call: ApiRequest) -> Response:
        name = call.name("name")
        if (json := call.catalog.now.parameters.get(name)) is None:
            raise not_found()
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
