"""Routes that read and change a running node's log level and limits."""

from msgspec import to_builtins
from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.runtime_settings import RuntimeSettings, SettingsChange
from broker.http.calls import ApiRequest, Role, Routes, json_response, not_found
from cluster.interface import MetadataView


class RuntimeSettingRoutes:
    """Reads and changes the settings of any node."""

    def __init__(self, settings: RuntimeSettings, metadata: MetadataView[Catalog]) -> None:
        self._settings, self._metadata = settings, metadata

    def routes(self) -> Routes:
        return [
            ("GET", "nodes/{node}/settings", self.get_settings, Role.MONITORING),
            ("PUT", "nodes/{node}/settings", self.put_settings),
        ]

    async def _change(self, call: ApiRequest, change: SettingsChange) -> Response:
        if (node := call.name("node")) not in self._metadata.registry.nodes:
            raise not_found(f"'{node}' is not a node of this cluster")
        return json_response(await self._settings.change(node, change))

    async def get_settings(self, call: ApiRequest) -> Response:
        return await self._change(call, SettingsChange())

    async def put_settings(self, call: ApiRequest) -> Response:
        answer = await self._change(call, change := await call.body(SettingsChange))
        if given := to_builtins(change):
            await call.catalog.record("node.settings.set", name=call.name("node"), **given)
        return answer
