"""Requests that create, change and delete, with ordinary and odd bodies."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from chaos.compare.http.client import Request, Story
from chaos.compare.http.world import DURABLE, EVERYTHING, POLICY, get, message, queue_of

Bodies = Mapping[str, Any]  # By what is odd about them.

MALFORMED: Bodies = {"no body": b"", "empty object": {}, "not JSON": b"{", "a list": [1]}
HASH = "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR"
USER = {"password": "p", "tags": ""}
TOPIC_RIGHTS = {"exchange": "amq.topic", "write": "^a", "read": "^b"}

# For each thing that PUT creates: an ordinary body first, and then odd ones.
PUTS: Mapping[str, Bodies] = {
    "vhosts/NEW": {
        "": {"description": "d", "tags": ["a", "b"], "default_queue_type": "quorum"},
        "old key for the queue type": {"defaultqueuetype": "quorum"},
        "as rabbit-hole": {"description": "", "tags": "", "tracing": False},
        "unknown queue type": {"default_queue_type": "fast"},
    },
    "users/NEW": {
        "": {"password": "p", "tags": "management,monitoring"},
        "tags in a list": {"password": "p", "tags": ["management", "custom"]},
        "no tags": {"password": "p"},
        "no password": {"tags": "management"},
        "empty hash": {"password_hash": "", "tags": ""},
        "a hash": {"password_hash": HASH, "tags": ""},
        "hash not in base64": {"password_hash": "!", "tags": ""},
        "password and hash": {**USER, "password_hash": HASH},
        "as the operator": {"tags": [], "hashing_algorithm": "rabbit_password_hashing_sha512"},
    },
    "permissions/V/U": {"bad pattern": {**EVERYTHING, "read": "("}, "no read": {"write": ""}},
    "topic-permissions/V/U": {"no exchange": {"write": "", "read": ""}},
    "policies/V/NEW": {
        "": {**POLICY, "priority": 3},
        "no apply-to": {"pattern": "^none$", "definition": {"max-length": 1}},
        "for quorum queues": {**POLICY, "apply-to": "quorum_queues"},
        "unknown apply-to": {**POLICY, "apply-to": "users"},
        "unknown key": {**POLICY, "definition": {"speed": 1}},
        "bad value": {**POLICY, "definition": {"max-length": "many"}},
        "empty definition": {**POLICY, "definition": {}},
        "bad pattern": {**POLICY, "pattern": "("},
        "negative priority": {**POLICY, "priority": -1},
    },
    "operator-policies/V/NEW": {
        "": POLICY,
        "no apply-to": {"pattern": "^none$", "definition": {"max-length": 1}},
        "a key of users": {**POLICY, "definition": {"dead-letter-exchange": "x"}},
    },
    "parameters/operator_policy/V/NEW": {"": {"value": {**POLICY, "priority": 0}}},
    "parameters/nothing/V/NEW": {"unknown component": {"value": {}}},
    "global-parameters/NEW": {
        "": {"value": {"a": [1, "b"]}},
        "text": {"name": "NEW", "value": "text"},
        "a list as value": {"value": [1, 2]},
    },
    "exchanges/V/NEW": {
        "": {"type": "topic", "durable": True, "auto_delete": False, "arguments": {}},
        "internal": {"type": "fanout", "durable": False, "internal": True, "auto_delete": True},
        "flags as text": {"type": "direct", "durable": "true", "auto_delete": "false"},
        "flag that is no boolean": {"type": "direct", "durable": "maybe"},
        "no durable": {"type": "direct"},
        "unknown type": {"type": "x-nothing"},
        "unknown plain type": {"type": "nothing"},
        "alternate": {"type": "direct", **DURABLE, "arguments": {"alternate-exchange": "X"}},
        "arguments as a list": {"type": "direct", **DURABLE, "arguments": []},
        "unknown field": {"type": "direct", **DURABLE, "colour": "red"},
    },
    "queues/V/NEW": {
        "": {"durable": True, "auto_delete": False, "arguments": {"x-message-ttl": 1000}},
        "quorum": queue_of("quorum", delivery_limit=3),
        "stream": queue_of("stream", max_age="1D"),
        "as rabbit-hole": {"type": "quorum", **queue_of("quorum")},
        "on a node": {**DURABLE, "node": "NODE"},
        "flags as text": {"durable": "true", "auto_delete": "false"},
        "transient quorum": {**queue_of("quorum"), "durable": False},
        "unknown type": queue_of("fast"),
        "bad argument": queue_of("classic", message_ttl=-1),
        "nested argument": {**DURABLE, "arguments": {"a": {"b": [1, 1.5, "c", True]}}},
        "null arguments": {**DURABLE, "arguments": None},
    },
}
PUBLISHES: Bodies = {
    "": message(),
    "base64": message(payload="/wA=", payload_encoding="base64"),
    "bad base64": message(payload="!", payload_encoding="base64"),
    "unknown encoding": message(payload_encoding="hex"),
    "number as payload": message(payload=1),
    "unroutable": message(routing_key="NONE"),
    "no properties": {"routing_key": "NEW", "payload": "m", "payload_encoding": "string"},
    "properties as a list": message(properties=[]),
    "unknown property": message(properties={"colour": "red", "type": "t"}),
    "bad expiration": message(properties={"expiration": "soon"}),
    "another's user_id": message(properties={"user_id": "NONE"}),
    "all properties": message(
        properties={
            **dict.fromkeys(["content_type", "correlation_id", "reply_to", "app_id"], "text"),
            "delivery_mode": 2,
            "priority": 1,
            "timestamp": 17,
            "expiration": "60000",
            "headers": {"a": 1, "b": [True, "c"], "d": {"e": 1.5}},
        }
    ),
}
GETS: Bodies = {
    **{mode: get(ackmode=mode, count=1) for mode in ("ack_requeue_true", "reject_requeue_false")},
    "base64": get(encoding="base64"),
    "truncated": get(truncate=2),
    "numbers as text": get(count="1", truncate="50000"),
    "count of 0": get(count=0),
    "unknown ackmode": get(ackmode="keep"),
    "unknown encoding": get(encoding="hex"),
    "no ackmode": {"count": 1, "encoding": "auto", "requeue": True},
}
ROUTING_KEYS = ["", "a.b", "a.#", "a b", "a/b", "a~b", "a+b", "50%", "é"]
SINGLES = [
    *(Request(f"PUT {things}/NONE/NEW", POLICY | DURABLE) for things in ("queues", "policies")),
    Request("PUT exchanges/NONE/NEW", {"type": "direct"}),
    *(Request(f"PUT permissions/{ends}", EVERYTHING) for ends in ("NONE/U", "V/NONE")),
    *(Request(f"PUT topic-permissions/{ends}", TOPIC_RIGHTS) for ends in ("NONE/U", "V/NONE")),
    *(Request(f"DELETE {things}/V/NONE") for things in ("permissions", "topic-permissions")),
    *(Request(f"DELETE {things}/NONE/Q") for things in ("queues", "exchanges", "policies")),
    *(Request(f"PUT vhost-limits/{p}", {"value": 1}) for p in ("NONE/max-queues", "V/nothing")),
    *(Request(f"PUT user-limits/{p}", {"value": 1}) for p in ("NONE/max-channels", "U/nothing")),
    Request("PUT vhost-limits/V/max-connections", {"value": "many"}, "bad value"),
    Request("DELETE vhost-limits/V/max-connections"),
    Request("DELETE user-limits/NONE/max-channels"),
    Request("PUT queues/V/amq.mine", DURABLE),
    Request("PUT queues/V/Q", queue_of("quorum"), "another type"),
    Request("PUT queues/V/Q", queue_of("classic", max_length=11), "another argument"),
    Request("PUT exchanges/V/X", {"type": "direct", **DURABLE}, "another type"),
    Request("PUT exchanges/V/amq.mine", {"type": "direct", **DURABLE}),
    Request("PUT exchanges/V/amq.topic", {"type": "topic", **DURABLE}),
    Request("PUT exchanges/V/amq.default", {"type": "direct", **DURABLE}),
    *(Request(f"DELETE exchanges/V/{x}") for x in ("amq.topic", "amq.default", "X?if-unused=true")),
    *(Request(f"DELETE queues/V/{queue}/contents") for queue in ("QUORUM", "STREAM", "NONE")),
    *(Request(f"POST queues/V/{queue}/get", get()) for queue in ("QUORUM", "STREAM", "NONE")),
    *(Request(f"POST exchanges/{x}/publish", message()) for x in ("V/NONE", "NONE/X")),
    Request("POST queues/V/Q/actions", {"action": "sync"}),
    *(
        Request(f"POST bindings/{ends}", {})
        for ends in ("V/e/NONE/q/Q", "V/e/X/q/NONE", "V/e/X/e/NONE", "V/e/amq.default/q/Q")
    ),
    *(Request(f"DELETE bindings/V/e/{ends}") for ends in ("X/q/Q/other", "NONE/q/Q/key")),
    Request("POST users/bulk-delete", {"users": ["NONE"]}),
    Request("PUT feature-flags/stream_queue/enable", {}),
    Request("PUT feature-flags/nothing/enable", {}),
    Request("POST rebalance/queues"),
    Request("POST vhosts/V/start/NODE"),
    Request("POST vhosts/NONE/deletion/protection"),
    Request("DELETE connections/username/NONE"),
    Request("DELETE reset"),
    Request("PUT queues/V/NEW", DURABLE, "no content type", headers={"content-type": None}),
    Request(
        "PUT queues/V/NEW",
        DURABLE,
        "curl's content type",
        headers={"content-type": "application/x-www-form-urlencoded"},
    ),
]


def _life_cycles() -> Iterator[Story]:
    for path, bodies in PUTS.items():
        for note, body in {**bodies, **MALFORMED}.items():
            put, read = Request(f"PUT {path}", body, note), Request(f"GET {path}", note=note)
            delete = Request(f"DELETE {path}")
            yield [put, read] if note else [put, put, read, delete, read, delete]


def _rights_and_limits() -> Iterator[Story]:
    user = Request("PUT users/NEW", USER)
    for path, body, shown in (
        ("permissions/V/NEW", EVERYTHING, "users/NEW/permissions"),
        ("topic-permissions/V/NEW", TOPIC_RIGHTS, "users/NEW/topic-permissions"),
        ("user-limits/NEW/max-connections", {"value": 3}, "user-limits/NEW"),
        ("vhost-limits/V/max-connections", {"value": 0}, "vhost-limits/V"),
    ):
        put, read = Request(f"PUT {path}", body), Request(f"GET {shown}")
        yield [user, put, put, read, Request(f"DELETE {path}"), read]
    yield [user, Request("POST users/bulk-delete", {"users": ["NEW"]}), Request("GET users/NEW")]
    vhost, read = Request("PUT vhosts/NEW", {"description": "d"}), Request("GET vhosts/NEW")
    yield [vhost, Request("GET definitions/NEW")]
    yield [  # RabbitMQ would go on tracing a later vhost of that name.
        Request("PUT vhosts/NEW", {"tracing": True}, "tracing"),
        read._replace(note="tracing"),
        Request("PUT vhosts/NEW", {"tracing": False}),
    ]
    delete, limits = Request("DELETE vhosts/NEW"), "parameters/vhost-limits/NEW/limits"
    yield [
        *(vhost, Request("POST vhosts/NEW/deletion/protection"), vhost, read, delete),
        *(Request("DELETE vhosts/NEW/deletion/protection"), read, delete),
    ]
    yield [
        *(vhost, Request(f"PUT {limits}", {"value": {"max-queues": 0}})),
        *(Request("GET vhost-limits/NEW"), Request("PUT queues/NEW/Q", DURABLE, "over the limit")),
        *(Request(f"DELETE {limits}"), Request("GET vhost-limits/NEW")),
    ]


def _messages() -> Iterator[Story]:
    declare, publish = Request("PUT queues/V/NEW", DURABLE), "POST exchanges/V/amq.default/publish"
    take, ordinary = "POST queues/V/NEW/get", message(payload="text", properties={"type": "t"})
    for note, body in {**PUBLISHES, **MALFORMED}.items():
        yield [declare, Request(publish, body, note), Request(take, get())]
    for note, body in {**GETS, **MALFORMED}.items():
        yield [declare, Request(publish, ordinary), Request(take, body, note), Request(take, get())]
    unless_full = Request("DELETE queues/V/NEW?if-empty=true")
    purge = Request("DELETE queues/V/NEW/contents")
    yield [declare, Request(publish, ordinary), unless_full, purge, unless_full]
    full = Request("PUT queues/V/NEW", queue_of("classic", max_length=0, overflow="reject-publish"))
    yield [full, Request(publish, ordinary, "refused by the queue")]


def _bindings() -> Iterator[Story]:
    declare, path = Request("PUT queues/V/NEW", DURABLE), "bindings/V/e/amq.headers/q/NEW"
    bodies: dict[str, Any] = {f"key '{key}'": {"routing_key": key} for key in ROUTING_KEYS}
    bodies |= {"with arguments": {"arguments": {"x-match": "any", "a": 1}}, **MALFORMED}
    for note, body in bodies.items():
        yield [declare, Request(f"POST {path}", body, note), Request(f"GET {path}", note=note)]


def _form(**parts: str) -> tuple[bytes, dict[str, str | None]]:
    heads = (f'--b\r\nContent-Disposition: form-data; name="{name}"' for name in parts)
    body = "".join(f"{h}\r\n\r\n{text}\r\n" for h, text in zip(heads, parts.values(), strict=True))
    return f"{body}--b--\r\n".encode(), {"content-type": "multipart/form-data; boundary=b"}


def _imports() -> Iterator[Story]:
    queue = {"name": "NEW", "vhost": "V", "durable": True, "auto_delete": False, "arguments": {}}
    read = Request("GET queues/V/NEW")
    for line in "POST definitions", "POST definitions/V", "POST all-configuration":
        yield [Request(line, {"queues": [queue]}), read]
    yield [Request("POST definitions/NONE", {"queues": [queue]})]
    for note, body in MALFORMED.items():
        yield [Request("POST definitions", body, note)]
    uploaded = json.dumps({"queues": [queue | {"name": "uploaded"}]})
    for note, parts in {
        "a form": {"file": uploaded},
        "a form with a redirect": {"redirect": "../#/import-succeeded", "file": uploaded},
        "a form without a file": {"other": uploaded},
    }.items():
        body, headers = _form(**parts)
        yield [
            Request("POST definitions/V", body, note, headers=headers),
            Request("GET queues/V/uploaded"),
        ]


def _super_streams() -> Iterator[Story]:
    line = "PUT stream/super-streams/V/NEW"
    for body in {"partitions": 2}, {"binding-keys": "a,b"}:
        put = Request(line, body)
        yield [put, Request("GET exchanges/V/NEW/bindings/source"), put._replace(note="again")]
    yield [Request(line, {}, "empty object")]


def stories() -> Iterator[Story]:
    yield from ([request] for request in SINGLES)
    for group in _life_cycles, _rights_and_limits, _messages, _bindings, _imports, _super_streams:
        yield from group()
