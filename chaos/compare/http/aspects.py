"""Reduces an HTTP answer to the aspects that both brokers should agree on."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import requests

# The fields whose values are compared. Of the others, which vary or lag, only the type is.
SETTINGS = frozenset(
    {
        *("name", "vhost", "user", "tags", "description", "default_queue_type", "limits"),
        *("type", "durable", "auto_delete", "internal", "exclusive", "arguments"),
        *("source", "destination", "destination_type", "routing_key", "properties_key"),
        *("pattern", "definition", "apply-to", "priority", "component", "value"),
        *("configure", "write", "read", "exchange", "hashing_algorithm"),
        *("tracing", "protected_from_deletion", "status", "routed", "missing"),
        *("payload", "payload_bytes", "payload_encoding", "properties", "redelivered"),
        *("page", "page_size", "page_count", "item_count", "filtered_count", "total_count"),
    }
)
# RabbitMQ writes these as integers while they are 0.
FRACTIONS = ("rate", "consumer_utilisation", "consumer_capacity")
BY_NODE = ("cluster_state", "open_files", "readers")  # Their keys are the names of nodes.
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}

Aspects = Iterator[tuple[str, object]]


def head_aspects(response: requests.Response) -> Aspects:
    yield "status", response.status_code
    yield "phrase", response.reason
    if response.content:
        yield "content type", response.headers.get("content-type", "").partition(";")[0]
    if location := response.headers.get("location"):
        yield "location", location.rpartition("/")[2]  # RabbitMQ's is relative in several ways.
    if "www-authenticate" in response.headers:
        yield "challenge", response.headers["www-authenticate"].partition(" ")[0]


def body_aspects(status: int, body: Any, compared: Collection[str]) -> Aspects:
    if isinstance(body, dict) and "error" in body:
        yield f"error {status}", body["error"]
        yield f"reason {status}", body.get("reason")
    else:
        yield "body", TYPE_NAMES[type(body)]
        yield from _within([body], "", compared)


def _within(values: list[Any], prefix: str, compared: Collection[str]) -> Aspects:
    """The fields of all objects among the values, or in lists among them.

    RabbitMQ's `idle_since` is left out, because it comes and goes.
    """
    items = [item for each in values for item in (each if isinstance(each, list) else [each])]
    objects = [item for item in items if isinstance(item, dict)]
    for key in {key: None for each in objects for key in each if key != "idle_since"}:
        found = [each[key] for each in objects if key in each]
        if key in compared:
            yield f"value {prefix}{key}", sorted(json.dumps(v, sort_keys=True) for v in found)
            continue
        kinds = {"number" if key in FRACTIONS else TYPE_NAMES[type(each)] for each in found}
        # Some items of a list may have null where RabbitMQ leaves the field out.
        yield f"field {prefix}{key}", " or ".join(sorted(kinds - {"null"})) or "null"
        if key not in BY_NODE:
            yield from _within(found, f"{prefix}{key}.", compared)
