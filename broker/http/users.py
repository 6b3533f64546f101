"""Routes about users and their limits."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from msgspec import Struct
from starlette.responses import Response

from broker.auth.options import INTERNAL
from broker.auth.passwords import PasswordHasher, encode_hash
from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.records import UserRecord
from broker.http.bodies import LimitBody, UserBody, set_limit, user_json
from broker.http.calls import (
    ApiRequest,
    Role,
    Routes,
    if_missing,
    json_response,
    no_content,
    stored,
)
from broker.http.listing import listing, single
from broker.http.warnings import with_warnings
from broker.pacing import paced

DELETED_PER_ENTRY = 100
NO_ADMINISTRATOR = "No user is an administrator now. `leveret reset_admin` makes one."


class BulkDeleteBody(Struct):
    """The names of users to delete."""

    users: list[str]


async def find_user(call: ApiRequest) -> UserRecord:
    name = call.name("user")
    return await call.catalog.find(lambda now: now.user(name))


def _users(call: ApiRequest) -> list[UserRecord]:
    return sorted(call.catalog.now.users.values(), key=attrgetter("name"))


def is_administrator(user: object) -> bool:
    return isinstance(user, UserRecord) and "administrator" in user.tags


def _lockout(call: ApiRequest, *former: UserRecord | None) -> Iterator[str]:
    users = call.catalog.now.users.values()
    if any(map(is_administrator, former)) and not any(map(is_administrator, users)):
        yield NO_ADMINISTRATOR


def _tag_warnings(call: ApiRequest, name: str) -> Iterator[str]:
    user = call.catalog.now.users.get(name)
    for tag in user.tags if user else ():
        if len(tag.split()) > 1:
            yield f"'{tag}' is one tag, which grants nothing. Commas separate tags."


async def _set_limit(call: ApiRequest, value: int | None) -> Response:
    await call.catalog.change(set_limit("user", call.name("user"), call.name("limit"), value))
    return no_content()


class UserRoutes:
    """Lists, creates and deletes users, and sets their limits."""

    def __init__(self, hasher: PasswordHasher) -> None:
        self._hasher = hasher

    def routes(self) -> Routes:
        return [
            ("GET", "whoami", self.whoami, Role.MANAGEMENT),
            ("GET", "users", self.list_users),
            ("GET", "users/without-permissions", self.list_users_without_permissions),
            ("POST", "users/bulk-delete", self.delete_users),
            ("GET", "users/{user}", self.get_user),
            ("PUT", "users/{user}", self.put_user),
            ("DELETE", "users/{user}", self.delete_user),
            ("GET", "user-limits", self.list_limits),
            ("GET", "user-limits/{user}", self.list_limits),
            ("PUT", "user-limits/{user}/{limit}", self.put_limit),
            ("DELETE", "user-limits/{user}/{limit}", self.delete_limit),
            ("GET", "auth/hash_password/{password}", self.hash_password),
        ]

    async def whoami(self, call: ApiRequest) -> Response:
        user, is_internal = call.user, call.user.login_backend == INTERNAL
        return json_response(
            {"name": user.name, "tags": user.tags, "is_internal_user": is_internal}
        )

    async def list_users(self, call: ApiRequest) -> Response:
        return await listing(call, map(user_json, _users(call)))

    async def list_users_without_permissions(self, call: ApiRequest) -> Response:
        permitted = {user async for vhost in paced(call.vhosts()) for user in vhost.permissions}
        return await listing(call, (user_json(u) for u in _users(call) if u.name not in permitted))

    async def get_user(self, call: ApiRequest) -> Response:
        return single(call, user_json(await find_user(call)))

    async def put_user(self, call: ApiRequest) -> Response:
        body, name = await call.body(UserBody), call.name("user")
        for vhost in body.permissions or ():  # A refusal must not leave half of the changes made.
            await call.catalog.find(partial(Catalog.vhost, name=vhost))
        current = call.catalog.now.users.get(name)
        put, *further = body.changes_for(name, current, self._hasher)
        is_new = await call.catalog.change(changes.Batch([put, *further]) if further else put)
        answer = stored(current is None if further else is_new)
        return with_warnings(answer, [*_tag_warnings(call, name), *_lockout(call, current)])

    async def delete_user(self, call: ApiRequest) -> Response:
        former = call.catalog.now.users.get(name := call.name("user"))
        return with_warnings(await call.delete(changes.DeleteUser(name)), _lockout(call, former))

    async def delete_users(self, call: ApiRequest) -> Response:
        names = (await call.body(BulkDeleteBody)).users
        former = [call.catalog.now.users.get(name) for name in names]
        for start in range(0, len(names), DELETED_PER_ENTRY):
            batch = names[start : start + DELETED_PER_ENTRY]
            await call.catalog.change(changes.Batch([changes.DeleteUser(name) for name in batch]))
        return with_warnings(no_content(), _lockout(call, *former))

    async def list_limits(self, call: ApiRequest) -> Response:
        users = [await find_user(call)] if call.has("user") else _users(call)
        return await listing(call, ({"user": u.name, "value": u.limits} for u in users if u.limits))

    async def put_limit(self, call: ApiRequest) -> Response:
        with if_missing(400, "bad_request"):
            return await _set_limit(call, (await call.body(LimitBody)).value)

    async def delete_limit(self, call: ApiRequest) -> Response:
        with if_missing(404, "not_found"):
            return await _set_limit(call, None)

    async def hash_password(self, call: ApiRequest) -> Response:
        user = self._hasher.new_user("", call.name("password"), ())
        return json_response({"ok": encode_hash(user)})
