"""What the definitions of shovels and upstreams have in common: strict reading, and URIs."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from broker.bridges.uri import BrokerUri, parse_uri
from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.option_values import MAX_MILLISECONDS

MAX_URIS = 32
MAX_PREFETCH = 65_535

AckMode = Literal["on-confirm", "on-publish", "no-ack"]
Uris = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_URIS)]
Prefetch = Annotated[int, Meta(ge=0, le=MAX_PREFETCH)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_MILLISECONDS // 1000)]
# Erlang's tools write an empty table as an empty list.
Arguments = dict[str, Any] | Annotated[list[Any], Meta(max_length=0)]

S = TypeVar("S", bound=Struct)


def read_keys(value: object, shape: type[S]) -> S:
    """Raises InvalidRequestError for an unknown key or a bad value. It never quotes a URI."""
    if not isinstance(value, dict):
        raise InvalidRequestError("the value must be a JSON object")
    known = shape.__struct_encode_fields__
    for key, item in value.items():
        if key not in known:
            hints = "".join(f"; did you mean '{k}'?" for k in get_close_matches(key[:80], known, 1))
            raise InvalidRequestError(f"unknown key {key!r:.80}{hints}")
        is_name = isinstance(item, str) and not key.endswith("uri")
        if is_name and len(item.encode()) > SHORT_STRING_MAX_BYTES:
            raise InvalidRequestError(f"'{key}' is longer than {SHORT_STRING_MAX_BYTES} bytes")
    try:
        return msgspec.convert({k: item for k, item in value.items() if item is not None}, shape)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(str(error).replace("`$.", "`")) from None


def parse_uris(key: str, texts: Uris, default_vhost: str) -> list[BrokerUri]:
    try:
        return [parse_uri(each, default_vhost) for each in _listed(texts)]
    except BrokerError as error:
        raise InvalidRequestError(f"'{key}': {error.detail}") from None


def _listed(texts: Uris) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts
