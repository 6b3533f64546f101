"""The route that reads the audit log."""

from datetime import UTC, datetime

from starlette.responses import Response

from broker.catalog.audit_log import AuditEntry, Section
from broker.http.calls import ApiRequest, Json, Routes, bad_request
from broker.http.listing import ListAnswer
from broker.model.option_values import MAX_INTEGER
from broker.pacing import paced


def _time_text(time_ms: int) -> str:
    moment = datetime.fromtimestamp(time_ms / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _entry_json(entry: AuditEntry) -> Json:
    event, details = entry.event, dict(entry.event.details)
    vhost, name = details.pop("vhost", None), details.pop("name", None)
    # A permission is named by its user, a binding by its destination, a summary by its latest.
    others = details.get("user"), details.get("destination_name"), *details.get("latest", [])[-1:]
    return {
        "id": entry.id,
        "time": _time_text(entry.time_ms),
        "timestamp": entry.time_ms,
        "first_timestamp": entry.first_time_ms,
        "user": entry.actor.user,
        "peer_host": entry.actor.host,
        "protocol": entry.actor.protocol,
        "node": entry.node,
        "section": event.section.value,
        "action": event.key,
        "vhost": name if event.key.startswith("vhost.") and vhost is None else vhost,
        "name": name or next(filter(None, others), ""),
        "count": event.count,
        "details": details,
    }


async def list_entries(call: ApiRequest) -> Response:
    """Newest first. A node without a majority answers with what it has."""
    if not call.catalog.has_audit_log:
        raise bad_request("the audit log begins once every node is upgraded, and it is not held")
    query = call.request.query_params
    if query.get("section", Section.TOPOLOGY) not in list(Section):
        raise bad_request(f"section must be one of {', '.join(Section)}")
    wanted = {key: query[key] for key in ("user", "vhost", "section") if key in query}
    action, name = query.get("action", ""), query.get("object")
    after, since_ms = (call.number(key, 0, 0, MAX_INTEGER) for key in ("after", "since"))
    limit = call.number("limit", MAX_INTEGER, 1, MAX_INTEGER)
    await call.catalog.catch_up_unless_cut_off()
    answer = ListAnswer(call)
    async for entry in paced(call.catalog.now.audit.newest_first()):
        if not limit or entry.id <= after or entry.time_ms < since_ms:
            break
        row = _entry_json(entry)
        is_named = name in (None, row["name"], *row["details"].get("latest", ()))
        if is_named and row["action"].startswith(action) and wanted.items() <= row.items():
            await answer.add([row])
            limit -= 1
    return await answer.finish()


ROUTES: Routes = [("GET", "audit", list_entries)]
