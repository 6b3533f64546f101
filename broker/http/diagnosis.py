"""Routes that say what is wrong or at risk."""

from starlette.responses import Response

from broker.diagnosis.diagnoser import Diagnoser
from broker.http.calls import ApiRequest, Role, Routes, json_response
from broker.http.queues import find_queue
from broker.model.findings import Scope
from cluster.interface import RaftGroups


class DiagnosisRoutes:
    """Diagnoses the cluster, one vhost or one queue, as far as the caller may see it."""

    def __init__(self, diagnoser: Diagnoser, groups: RaftGroups) -> None:
        self._diagnoser, self._groups = diagnoser, groups

    def routes(self) -> Routes:
        paths = "diagnosis", "diagnosis/{vhost}", "diagnosis/{vhost}/{queue}"
        return [("GET", path, self.diagnose, Role.MANAGEMENT) for path in paths]

    async def diagnose(self, call: ApiRequest) -> Response:
        return json_response(await self._diagnoser.diagnose(await self._scope(call)))

    async def _scope(self, call: ApiRequest) -> Scope:
        sees_nodes = call.holds(Role.MONITORING)
        if sees_nodes and not call.has("vhost"):
            return Scope()
        if not call.has("queue"):
            return Scope({vhost.name for vhost in call.vhosts()}, nodes=set())
        queue = await find_queue(call)
        group = self._groups.record_of(queue.group)
        return Scope({queue.vhost}, queue.name, set(group.holders if group and sees_nodes else ()))
