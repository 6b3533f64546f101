"""Routes that change a queue in place, and that preview such a change or a policy."""

from collections import Counter
from functools import partial
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict
from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.alterations import QueueAlteration
from broker.core.policy_preview import PolicyPreview
from broker.diagnosis import mistakes
from broker.http.bodies import PolicyBody, settings_from_json
from broker.http.calls import ApiRequest, Role, Routes, bad_request, json_response, no_content
from broker.http.policies import find_policy, require_quick_pattern
from broker.http.queues import find_queue
from broker.http.warnings import first_warnings
from broker.model.queue_options import OPTIONS, TYPE_ARGUMENT
from cluster.interface import MetadataView


class AlterBody(Struct, forbid_unknown_fields=True):
    """A queue's new type, and the arguments to set or, with null, to remove."""

    type: str | None = None
    arguments: Any = None
    forget_former: bool = False

    def alteration(self) -> QueueAlteration:
        arguments = settings_from_json(self.arguments)
        kind = arguments.pop(TYPE_ARGUMENT, self.type)
        if self.type not in (None, kind):
            raise bad_request(f"'type' and '{TYPE_ARGUMENT}' name different types")
        for key, value in arguments.items():
            if key in OPTIONS and OPTIONS[key].argument and value is not None:
                raise bad_request(f"'{key}' is the key in a policy; the argument is 'x-{key}'")
        if not (kind or arguments or self.forget_former):
            raise bad_request("name a 'type' or some 'arguments' to change")
        return QueueAlteration(kind, arguments, self.forget_former)


class AlterationRoutes:
    """Changes queues in place, and shows beforehand what that or a policy would do."""

    def __init__(self, preview: PolicyPreview, metadata: MetadataView[Catalog]) -> None:
        self._preview, self._metadata = preview, metadata

    def routes(self) -> Routes:
        path, preview = "policies/{vhost}/{policy}/preview", self.preview_policy
        return [
            ("PATCH", "queues/{vhost}/{queue}", self.alter_queue, Role.MANAGEMENT),
            ("POST", path, partial(preview, False), Role.POLICYMAKER),
            ("POST", f"operator-{path}", partial(preview, True)),
        ]

    async def alter_queue(self, call: ApiRequest) -> Response:
        name = (await find_queue(call)).name
        await call.session.access.check("configure", "queue", name)  # Before the body is read.
        alteration = (await call.body(AlterBody)).alteration()
        if call.flag("dry_run"):
            change = await call.session.plan_alteration(name, alteration)
            before, after, requested = change.before, change.after, alteration.arguments
            effect = await self._preview.of_alteration(before, after, requested)
            warnings = mistakes.in_queue_values(after, call.vhost, self._metadata.registry)
            return json_response(asdict(effect) | {"warnings": first_warnings(warnings)})
        await call.session.alter_queue(name, alteration)
        return no_content()

    async def preview_policy(self, is_operator: bool, call: ApiRequest) -> Response:
        """The totals come last, so that the rows can be sent as they are made."""
        is_deleted, writer, warnings = call.flag("delete"), call.writer, list[str]()
        await call.catalog.require_current()
        if is_deleted:
            policy = find_policy(is_operator, call)
        else:
            body = await call.body(PolicyBody)
            policy = body.record(call.name("vhost"), call.name("policy"), is_operator)
            await require_quick_pattern(call, policy)
            warnings += mistakes.in_policy(policy, call.vhost, self._metadata.registry)
        totals = dict.fromkeys(("changed", "messages_dropped", "uncounted_queues"), 0)
        displaced: Counter[str] = Counter()
        await writer.write(b'{"effects":')
        await writer.begin_array()
        async for effect in self._preview.of_policy(policy, is_deleted):
            await writer.write_element(json.encode(effect))
            totals["changed"] += bool(effect.changes)
            totals["messages_dropped"] += effect.messages_dropped or 0
            totals["uncounted_queues"] += effect.messages_dropped is None
            if effect.old_policy not in (None, effect.new_policy):
                displaced[effect.old_policy or ""] += 1
        await writer.end_array()
        rest = {**totals, "displaced": displaced, "warnings": first_warnings(warnings)}
        await writer.write(b"," + json.encode(rest)[1:])
        return writer.finish()
