"""Who may do what: the same requests from users with each tag, and from nobody."""

from base64 import b64encode
from collections.abc import Iterator

from chaos.compare.http.client import Request, Story
from chaos.compare.http.world import DURABLE, EVERYTHING, POLICY, USERS, get, message

READS = """
    whoami overview cluster-name nodes nodes/NODE/memory feature-flags deprecated-features/used
    vhosts vhosts/V vhost-limits vhost-limits/V users users/U user-limits permissions policies
    policies/V policies/V/P operator-policies operator-policies/V parameters global-parameters
    exchanges exchanges/V/X queues queues/V queues/V/Q bindings/V connections channels consumers
    consumers/V vhosts/V/connections definitions/V aliveness-test/V health/checks/alarms
"""
WRITES = [
    Request("PUT queues/V/NEW", DURABLE),
    Request("PUT exchanges/V/NEW", {"type": "direct"}),
    Request("POST bindings/V/e/X/q/Q", {"routing_key": "key"}),
    Request("POST exchanges/V/X/publish", message()),
    Request("POST queues/V/Q/get", get()),
    Request("DELETE queues/V/Q/contents"),
    Request("DELETE queues/V/NONE"),
    Request("PUT policies/V/NEW", POLICY),
    Request("PUT operator-policies/V/P", POLICY),
    Request("PUT vhosts/V", {"description": "A shop", "tags": "a,b"}),
    Request("PUT vhost-limits/V/max-queues", {"value": 1000}),
    Request("PUT permissions/V/U", EVERYTHING),
    Request("PUT global-parameters/NEW", {"value": 1}),
    Request("POST definitions/V", {"queues": []}),
    Request("DELETE connections/NONE"),
]
LOGINS = {
    "no login": None,
    "wrong password": "Basic " + b64encode(b"compare-management:wrong").decode(),
    "unknown user": "Basic " + b64encode(b"compare-nobody:secret").decode(),
    "bearer token": "Bearer token",
}


def stories() -> Iterator[Story]:
    reads = [Request(f"GET {path}", compared=(), is_shared=True) for path in READS.split()]
    for request in [*reads, *WRITES]:
        yield from ([request._replace(user=user)] for user in USERS)
    for note, header in LOGINS.items():
        yield [Request("GET whoami", note=note, headers={"authorization": header})]
    for path in "version", "health/checks/ready-to-serve-clients":
        yield [Request(f"GET {path}", note="no login", headers={"authorization": None})]
