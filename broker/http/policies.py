"""Routes about policies and operator policies."""

from functools import partial

from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.patterns import Pattern
from broker.catalog.policy_keys import EXCHANGE
from broker.catalog.records import ExchangeRecord, PolicyRecord, QueueRecord, describe
from broker.http.bodies import PolicyBody, policy_json
from broker.http.calls import ApiRequest, Json, Role, Routes, bad_request, not_found
from broker.http.listing import ListAnswer, listing, single
from broker.pacing import paced


def _describe(call: ApiRequest, policy: PolicyRecord) -> Json:
    name = call.catalog.name_too_slow_for(policy)
    return policy_json(policy) | ({} if name is None else {"too_slow_for": name})


async def list_policies(is_operator: bool, call: ApiRequest) -> Response:
    policies = (policy for vhost in call.vhosts() for _, policy in sorted(vhost.policies.items()))
    return await listing(
        call, (_describe(call, p) for p in policies if p.is_operator == is_operator)
    )


def find_policy(is_operator: bool, call: ApiRequest) -> PolicyRecord:
    if (policy := call.vhost.policies.get((is_operator, name := call.name("policy")))) is None:
        raise not_found(f"no {describe('policy', name, call.vhost.name)}")
    return policy


async def get_policy(is_operator: bool, call: ApiRequest) -> Response:
    return single(call, _describe(call, find_policy(is_operator, call)))


async def list_followers(is_operator: bool, call: ApiRequest) -> Response:
    """The queues and exchanges that follow the policy."""
    name, vhost, answer = find_policy(is_operator, call).name, call.vhost, ListAnswer(call)
    exchanges = [exchange.record for exchange in vhost.exchanges.values()]
    records: list[QueueRecord | ExchangeRecord] = [*vhost.queues.values(), *exchanges]
    async for record in paced(records):
        applied = call.catalog.policies_of(record)
        if name == (applied.operator_policy if is_operator else applied.policy):
            kind = record.type if isinstance(record, QueueRecord) else EXCHANGE
            await answer.add([{"vhost": vhost.name, "name": record.name, "kind": kind}])
    return await answer.finish()


async def put_policy(is_operator: bool, call: ApiRequest) -> Response:
    body = await call.body(PolicyBody)
    return await store_policy(
        call, body.record(call.name("vhost"), call.name("policy"), is_operator)
    )


async def store_policy(call: ApiRequest, policy: PolicyRecord) -> Response:
    _refuse_dry_run(call)
    await require_quick_pattern(call, policy)
    return await call.put(changes.PutPolicy(policy))


def _refuse_dry_run(call: ApiRequest) -> None:
    """Other routes take this parameter, so a caller may expect nothing to change."""
    if call.flag("dry_run"):
        raise bad_request("this route has no dry run; POST the policy to its path plus /preview")


async def require_quick_pattern(call: ApiRequest, policy: PolicyRecord) -> None:
    pattern = Pattern(policy.pattern)
    async for name in paced([*call.vhost.queues, *call.vhost.exchanges]):
        if pattern.search(name) is None:
            raise pattern.too_slow(name)


async def delete_policy(is_operator: bool, call: ApiRequest) -> Response:
    _refuse_dry_run(call)
    name = call.name("policy")
    return await call.delete(changes.DeletePolicy(call.name("vhost"), name, is_operator))


def _routes(path: str, is_operator: bool, editor: Role) -> Routes:
    one = path + "/{vhost}/{policy}"
    return [
        ("GET", path, partial(list_policies, is_operator), Role.MANAGEMENT),
        ("GET", path + "/{vhost}", partial(list_policies, is_operator), Role.MANAGEMENT),
        ("GET", one, partial(get_policy, is_operator), Role.MANAGEMENT),
        ("GET", one + "/followers", partial(list_followers, is_operator), Role.MANAGEMENT),
        ("PUT", one, partial(put_policy, is_operator), editor),
        ("DELETE", one, partial(delete_policy, is_operator), editor),
    ]


ROUTES = [
    *_routes("policies", False, Role.POLICYMAKER),
    *_routes("operator-policies", True, Role.ADMINISTRATOR),
]
