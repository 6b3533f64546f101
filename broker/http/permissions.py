"""Routes about permissions and topic permissions."""

from msgspec.structs import asdict
from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.records import TopicPermission
from broker.http.bodies import PermissionBody, TopicPermissionBody
from broker.http.calls import ApiRequest, EvenWithoutVHost, Routes, if_missing, not_found
from broker.http.listing import listing, single
from broker.http.users import find_user
from broker.pacing import paced


async def _user_in_path(call: ApiRequest) -> str | None:
    return (await find_user(call)).name if call.has("user") else None


async def list_permissions(call: ApiRequest) -> Response:
    user, vhosts = await _user_in_path(call), call.vhosts()
    if user is None:
        found = (each for vhost in vhosts for each in list(vhost.permissions.values()))
    else:
        found = (vhost.permissions[user] for vhost in vhosts if user in vhost.permissions)
    return await listing(call, map(asdict, found))


async def get_permission(call: ApiRequest) -> Response:
    user = await find_user(call)
    if (permission := call.vhost.permissions.get(user.name)) is None:
        raise not_found(f"user '{user.name}' has no permissions in that vhost")
    return single(call, asdict(permission))


async def _topic_permissions(call: ApiRequest) -> list[TopicPermission]:
    """Those of the user in the path, if there is one. As in RabbitMQ, of every exchange."""
    user = await _user_in_path(call)
    return [
        permission
        async for vhost in paced(call.vhosts())
        for permission in vhost.topic_permissions.values()
        if user in (None, permission.user)
    ]


async def _grant(call: ApiRequest, change: changes.Change) -> Response:
    with if_missing(400, "bad_request"):
        return await call.put(change)


async def put_permission(call: ApiRequest) -> Response:
    permission = (await call.body(PermissionBody)).record(call.name("vhost"), call.name("user"))
    return await _grant(call, changes.PutPermission(permission))


async def delete_permission(call: ApiRequest) -> Response:
    return await call.delete(changes.DeletePermission(call.name("vhost"), call.name("user")))


async def list_topic_permissions(call: ApiRequest) -> Response:
    return await listing(call, map(asdict, await _topic_permissions(call)))


async def get_topic_permissions(call: ApiRequest) -> Response:
    if not (found := await _topic_permissions(call)):
        raise not_found(f"user '{call.name('user')}' has no topic permissions in that vhost")
    return await listing(call, map(asdict, found))


async def put_topic_permission(call: ApiRequest) -> Response:
    body = await call.body(TopicPermissionBody)
    permission = body.record(call.name("vhost"), call.name("user"))
    return await _grant(call, changes.PutTopicPermission(permission))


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
    ("PUT", "permissions/{vhost}/{user}", EvenWithoutVHost(put_permission)),
    ("DELETE", "permissions/{vhost}/{user}", delete_permission),
    ("GET", "topic-permissions", list_topic_permissions),
    ("GET", "users/{user}/topic-permissions", list_topic_permissions),
    ("GET", "vhosts/{vhost}/topic-permissions", list_topic_permissions),
    ("GET", "topic-permissions/{vhost}/{user}", get_topic_permissions),
    ("GET", "topic-permissions/{vhost}/{user}/{exchange}", get_topic_permissions),
    ("PUT", "topic-permissions/{vhost}/{user}", EvenWithoutVHost(put_topic_permission)),
    ("DELETE", "topic-permissions/{vhost}/{user}", delete_topic_permissions),
    ("DELETE", "topic-permissions/{vhost}/{user}/{exchange}", delete_topic_permissions),
]
