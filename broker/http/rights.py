"""Routes that tell callers their own rights, so that the console offers only what will work."""

from functools import partial

from starlette.responses import Response

from broker.auth.rights import RIGHTS, ResourceKind, Right
from broker.http.calls import ApiRequest, Json, Role, Routes, json_response
from broker.http.listing import listing

_MATCHING_NO_NAME = ("", "^$")


def _for_some_name(call: ApiRequest, vhost: str) -> Json:
    """A login backend can only be asked about a given name, so its users may have any right."""
    is_listed = call.user.rights is None
    permission = call.catalog.now.vhost(vhost).permissions.get(call.user.name)
    return {
        right: not (is_listed and permission and getattr(permission, right) in _MATCHING_NO_NAME)
        for right in RIGHTS
    }


async def list_rights(call: ApiRequest) -> Response:
    names = [vhost.name for vhost in call.vhosts() if call.is_member_of(vhost.name)]
    return await listing(call, [{"vhost": name, **_for_some_name(call, name)} for name in names])


async def get_rights(kind: ResourceKind, call: ApiRequest) -> Response:
    """`publish` is the right to send straight to a queue, through the default exchange."""
    access, is_member = call.session.access, call.is_member_of(call.name("vhost"))
    asked: dict[str, tuple[Right, ResourceKind, str]] = {
        **{right: (right, kind, call.name("name")) for right in RIGHTS},
        "publish": ("write", "exchange", "amq.default"),
    }
    return json_response({key: is_member and await access.allows(*asked[key]) for key in asked})


ROUTES: Routes = [
    ("GET", "rights", list_rights, Role.MANAGEMENT),
    ("GET", "rights/{vhost}/queue/{name}", partial(get_rights, "queue"), Role.MANAGEMENT),
    ("GET", "rights/{vhost}/exchange/{name}", partial(get_rights, "exchange"), Role.MANAGEMENT),
]
