"""Routes about permissions and topic permissions."""

from collections.abc import Iterable

from msgspec.structs import asdict
from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.records import Permission, TopicPermission
from broker.http.bodies import PermissionBody, TopicPermissionBody
from broker.http.calls import ApiRequest, Json, Routes, not_found
from broker.http.listing import listing, single
from broker.http.users import find_user


async def _for_user(
    call: ApiRequest, records: Iterable[Permission | TopicPermission]
) -> list[Json]:
    """Those of the user in the path, if there is one."""
    listed = list(records)
    user = (await find_user(call)).name if call.has("user") else None
    return [asdict(record) for record in listed if user in (None, record.user)]


async def _permissions(call: ApiRequest) -> list[Json]:
    return await _for_user(call, (p for v in call.vhosts() for p in v.permissions.values()))


async def _topic_permissions(call: ApiRequest) -> list[Json]:
    return await _for_user(call, (p for v in call.vhosts() for p in v.topic_permissions.values()))


async def list_permissions(call: ApiRequest) -> Response:
    return await listing(call, await _permissions(call))


async def get_permission(call: ApiRequest) -> Response:
    if not (found := await _permissions(call)):
        raise not_found()
    return single(call, found[0])


async def put_permission(call: ApiRequest) -> Response:
    permission = (await call.body(PermissionBody)).record(call.name("vhost"), call.name("user"))
    return await call.put(changes.PutPermission(permission))


async def delete_permission(call: ApiRequest) -> Response:
    return await call.delete(changes.DeletePermission(call.name("vhost"), call.name("user")))


async def list_topic_permissions(call: ApiRequest) -> Response:
    return await listing(call, await _topic_permissions(call))


async def get_topic_permissions(call: ApiRequest) -> Response:
    if not (found := await _topic_permissions(call)):
        raise not_found()
    return await listing(call, found)


async def put_topic_permission(call: ApiRequest) -> Response:
    body = await call.body(TopicPermissionBody)
    permission = body.record(call.name("vhost"), call.name("user"))
    return await call.put(changes.PutTopicPermission(permission))


async def delete_topic_permissions(call: ApiRequest) -> Response:
    exchange = call.name("exchange") if call.has("exchange") else None
    return await call.delete(
        changes.DeleteTopicPermissions(call.name("vhost"), call.name("user"), exchange)
    )


ROUTES: Routes = [
    ("GET", "permissions", list_permissions),
    ("GET", "users/{user}/permissions", list_permissions),
    ("GET", "vhosts/{vhost}/permissions", list_permissions),
    ("GET", "permissions/{vhost}/{user}", get_permission),
    ("PUT", "permissions/{vhost}/{user}", put_permission),
    ("DELETE", "permissions/{vhost}/{user}", delete_permission),
    ("GET", "topic-permissions", list_topic_permissions),
    ("GET", "users/{user}/topic-permissions", list_topic_permissions),
    ("GET", "vhosts/{vhost}/topic-permissions", list_topic_permissions),
    ("GET", "topic-permissions/{vhost}/{user}", get_topic_permissions),
    ("PUT", "topic-permissions/{vhost}/{user}", put_topic_permission),
    ("DELETE", "topic-permissions/{vhost}/{user}", delete_topic_permissions),
    ("DELETE", "topic-permissions/{vhost}/{user}/{exchange}", delete_topic_permissions),
]
