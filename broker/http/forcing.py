"""Routes that force a queue or stream online after it has lost its majority."""

from msgspec import Struct
from starlette.responses import Response

from broker.core.forcing import ForcePlan, QueueForcing
from broker.http.calls import ApiRequest, Json, Routes, json_response
from broker.http.queues import find_queue_or_mqtt_store


class ForceBody(Struct, forbid_unknown_fields=True):
    """The node whose replica is to be used, if not the most complete one."""

    node: str | None = None


def _plan_json(plan: ForcePlan) -> Json:
    survivors = [
        {
            "node": each.node,
            "term": each.last_term,
            "last_index": each.last_index,
            "last_write_ms": each.last_write_ms,
            "messages": each.figures["messages"],
        }
        for each in plan.survivors
    ]
    return {
        "node": plan.chosen.node,
        "survivors": survivors,
        "missing": plan.missing,
        "warning": plan.warning,
    }


class ForcingRoutes:
    """Forces a queue online, says beforehand what that may lose, and shows its progress."""

    def __init__(self, forcing: QueueForcing) -> None:
        self._forcing = forcing

    def routes(self) -> Routes:
        path = "queues/{vhost}/{queue}/force-online"
        return [("POST", path, self.force), ("GET", path, self.progress)]

    async def force(self, call: ApiRequest) -> Response:
        body = await call.body(ForceBody)
        plan = await self._forcing.plan(call.name("vhost"), call.name("queue"), body.node)
        if not call.flag("dry_run"):
            await call.catalog.change(plan.change)
        return json_response(_plan_json(plan))

    async def progress(self, call: ApiRequest) -> Response:
        queue = await find_queue_or_mqtt_store(call)
        if cause := self._forcing.group_of(queue).lost:
            return json_response({"state": "lost", "reason": cause})
        if self._forcing.has_leader(queue):
            return json_response({"state": "running"})
        if (percent := await self._forcing.copied_percent(queue)) is not None:
            return json_response({"state": "copying", "percent": percent})
        return json_response({"state": "offline"})
