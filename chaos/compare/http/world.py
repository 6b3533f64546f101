"""The vhost and the users that the fixed requests share."""

from functools import partial

from chaos.compare.cases import Answers, Case, Target
from chaos.compare.http.client import PASSWORD, PREFIX, Client, Request, Story

NAMES = {
    "V": PREFIX,
    "U": f"{PREFIX}-management",
    "Q": "orders",
    "QUORUM": "payments",
    "STREAM": "events",
    "X": "shop",
    "P": "limits",
    "NONE": f"{PREFIX}-missing",
}
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
NOTHING = {"configure": "^$", "write": "^$", "read": "^$"}
DURABLE = {"durable": True}
POLICY = {"pattern": "^none$", "definition": {"max-length": 5}, "apply-to": "queues"}
# Each user's tags, and their permissions in the vhost.
USERS = {
    "administrator": ("administrator", None),
    "monitoring": ("monitoring", None),
    "policymaker": ("policymaker", EVERYTHING),
    "management": ("management", EVERYTHING),
    "powerless": ("management", NOTHING),
    "outsider": ("management", None),
    "untagged": ("", EVERYTHING),
}


def queue_of(kind: str, **arguments: object) -> dict[str, object]:
    named = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
    return {**DURABLE, "arguments": {"x-queue-type": kind, **named}}


def message(**fields: object) -> dict[str, object]:
    plain = {"routing_key": "NEW", "properties": {}, "payload": "m", "payload_encoding": "string"}
    return plain | fields


def get(**fields: object) -> dict[str, object]:
    return {"count": 5, "ackmode": "ack_requeue_false", "encoding": "auto"} | fields


def build(target: Target) -> Answers:
    client = Client(target, NAMES)
    _clear(client)
    yield client.ask(Request("PUT vhosts/V", {"description": "A shop", "tags": "a,b"}))
    for name, (tags, rights) in USERS.items():
        client.names["NEW"] = f"{PREFIX}-{name}"
        yield client.ask(Request("PUT users/NEW", {"password": PASSWORD, "tags": tags}))
        if rights:
            yield client.ask(Request("PUT permissions/V/NEW", rights))
    for request in (
        Request("PUT queues/V/Q", queue_of("classic", max_length=10)),
        Request("PUT queues/V/QUORUM", queue_of("quorum")),
        Request("PUT queues/V/STREAM", queue_of("stream")),
        Request("PUT exchanges/V/X", {"type": "topic", **DURABLE}),
        Request("POST bindings/V/e/X/q/Q", {"routing_key": "key"}),
        Request("POST bindings/V/e/amq.fanout/e/X", {}),
        Request("PUT policies/V/P", POLICY),
        Request("PUT operator-policies/V/P", POLICY),
        Request("PUT topic-permissions/V/U", {"exchange": "X", "write": ".*", "read": ".*"}),
        Request("PUT vhost-limits/V/max-queues", {"value": 1000}),
        Request("PUT user-limits/U/max-channels", {"value": 100}),
        Request("PUT global-parameters/V", {"value": {"a": 1}}),
    ):
        yield client.ask(request)
    client.wait_for_figures({f"queues/V/{q}": {"messages": 0} for q in ("Q", "QUORUM", "STREAM")})


def remove(target: Target) -> Answers:
    client = Client(target, NAMES)
    try:
        yield client.ask(Request("DELETE vhosts/V"))
    finally:
        _clear(client)


def _clear(client: Client) -> None:
    for things in "vhosts", "users", "global-parameters":
        for each in client.read(things):
            if PREFIX in each["name"]:
                client.names["OLD"] = each["name"]
                if each.get("protected_from_deletion"):
                    client.send(Request("DELETE vhosts/OLD/deletion/protection"))
                client.send(Request(f"DELETE {things}/OLD"))


def case_of(story: Story, number: int) -> Case:
    """NEW is a name of the story's own, so that a difference in one story cannot reach another."""
    return partial(_tell, story, {**NAMES, "NEW": f"{PREFIX}-{number}"})


def _tell(story: Story, names: dict[str, str], target: Target) -> Answers:
    yield from map(Client(target, names).ask, story)
