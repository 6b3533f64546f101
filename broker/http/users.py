"""Routes about users, their limits and their permissions."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict
from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.records import Permission, TopicPermission, UserRecord
from broker.http.bodies import (
    LimitBody,
    PermissionBody,
    TopicPermissionBody,
    UserBody,
    set_limit,
    user_json,
)
from broker.http.calls import Call, Json, Role, Routes, json_response, no_content, not_found
from broker.http.listing import listing, single


class BulkDeleteBody(Struct):
    users: list[str]


async def _user(call: Call) -> UserRecord:
    name = call.name("user")
    return await call.catalog.find(lambda now: now.user(name))


def _users(call: Call) -> list[UserRecord]:
    return [user for _, user in sorted(call.catalog.now.users.items())]


async def whoami(call: Call) -> Response:
    return json_response({"name": call.user.name, "tags": call.user.tags})


async def list_users(call: Call) -> Response:
    return await listing(call, map(user_json, _users(call)))


async def list_users_without_permissions(call: Call) -> Response:
    permitted = {user for vhost in call.vhosts() for user in vhost.permissions}
    return await listing(call, (user_json(u) for u in _users(call) if u.name not in permitted))


async def get_user(call: Call) -> Response:
    return single(call, user_json(await _user(call)))


async def put_user(call: Call) -> Response:
    body, name = await call.body(UserBody), call.name("user")
    user = body.record(name, call.catalog.now.users.get(name), call.broker.services.random)
    return await call.put(changes.PutUser(user))


async def delete_user(call: Call) -> Response:
    return await call.delete(changes.DeleteUser(call.name("user")))


async def delete_users(call: Call) -> Response:
    names = (await call.body(BulkDeleteBody)).users
    await call.catalog.change(changes.Batch([changes.DeleteUser(name) for name in names]))
    return no_content()


# Limits


async def list_limits(call: Call) -> Response:
    users = [await _user(call)] if call.has("user") else _users(call)
    return await listing(call, ({"user": u.name, "value": u.limits} for u in users if u.limits))


async def set_user_limit(call: Call) -> Response:
    value = (await call.body(LimitBody)).value if call.request.method == "PUT" else None
    await call.catalog.change(set_limit("user", call.name("user"), call.name("limit"), value))
    return no_content()


# Permissions


async def _for_user(call: Call, records: Iterable[Permission | TopicPermission]) -> list[Json]:
    """Those of the user in the path, if there is one."""
    listed = list(records)
    user = (await _user(call)).name if call.has("user") else None
    return [asdict(record) for record in listed if user in (None, record.user)]


async def _permissions(call: Call) -> list[Json]:
    return await _for_user(call, (p for v in call.vhosts() for p in v.permissions.values()))


async def _topic_permissions(call: Call) -> list[Json]:
    return await _for_user(call, (p for v in call.vhosts() for p in v.topic_permissions.values()))


async def list_permissions(call: Call) -> Response:
    return await listing(call, await _permissions(call))


async def get_permission(call: Call) -> Response:
    if not (found := await _permissions(call)):
        raise not_found()
    return single(call, found[0])


async def put_permission(call: Call) -> Response:
    permission = (await call.body(PermissionBody)).record(call.name("vhost"), call.name("user"))
    return await call.put(changes.PutPermission(permission))


async def delete_permission(call: Call) -> Response:
    return await call.delete(changes.DeletePermission(call.name("vhost"), call.name("user")))


async def list_topic_permissions(call: Call) -> Response:
    return await listing(call, await _topic_permissions(call))


async def get_topic_permissions(call: Call) -> Response:
    if not (found := await _topic_permissions(call)):
        raise not_found()
    return await listing(call, found)


async def put_topic_permission(call: Call) -> Response:
    body = await call.body(TopicPermissionBody)
    permission = body.record(call.name("vhost"), call.name("user"))
    return await call.put(changes.PutTopicPermission(permission))


async def delete_topic_permissions(call: Call) -> Response:
    exchange = call.name("exchange") if call.has("exchange") else None
    return await call.delete(
        changes.DeleteTopicPermissions(call.name("vhost"), call.name("user"), exchange)
    )


ROUTES: Routes = [
    ("GET", "whoami", whoami, Role.MANAGEMENT),
    ("GET", "users", list_users),
    ("GET", "users/without-permissions", list_users_without_permissions),
    ("POST", "users/bulk-delete", delete_users),
    ("GET", "users/{user}", get_user),
    ("PUT", "users/{user}", put_user),
    ("DELETE", "users/{user}", delete_user),
    ("GET", "user-limits", list_limits),
    ("GET", "user-limits/{user}", list_limits),
    ("PUT", "user-limits/{user}/{limit}", set_user_limit),
    ("DELETE", "user-limits/{user}/{limit}", set_user_limit),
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
