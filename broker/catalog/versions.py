"""What the catalog can hold only from machine version 2 on.

Until then a node may run the first release, or go back to it. That release would refuse these
changes where this one applies them, or would store them and then fail on them.
"""

from collections.abc import Iterator

from broker.catalog import changes, pcre
from broker.catalog.bridges import BridgeChange
from broker.catalog.patterns import suits_first_release
from broker.catalog.records import BCRYPT, Binding, is_implicit
from broker.formats.tables import decode_table
from broker.model.errors import InvalidRequestError
from broker.model.queue_options import FEDERATION_KEYS, ignored_arguments
from broker.routing.federation import UPSTREAM_TYPE

SECOND_VERSION = 2


def require_supported(change: changes.Change, version: int) -> None:
    """A node checks this before it proposes a change. The version never falls afterwards."""
    if version < SECOND_VERSION and (feature := next(_new_features(change), None)):
        require_second_version(feature, version)


def require_second_version(feature: str, version: int) -> None:
    if version < SECOND_VERSION:
        raise InvalidRequestError(
            f"{feature} must wait until every node is upgraded, and the upgrade is not held"
        )


def implicit_end_of(binding: Binding) -> str | None:
    """An exchange of the binding that the first release lacks."""
    destination = binding.destination
    ends = [binding.source] if destination.is_queue else [binding.source, destination.name]
    return next((name for name in ends if is_implicit(binding.vhost, name)), None)


def _new_features(change: changes.Change) -> Iterator[str]:
    match change:
        case changes.Batch():
            for each in change.changes:
                yield from _new_features(each)
        case changes.Bind(binding) if name := implicit_end_of(binding):
            yield f"a binding of {name}"
        case changes.PutUser(user) if user.hashing == BCRYPT:
            yield "a bcrypt hash"
        case changes.PutVHost(vhost) if vhost.is_protected:
            yield "protection from deletion"
        case changes.PutVHost(vhost) if vhost.is_traced:
            yield "tracing"
        case changes.CreateQueue(queue):
            for key in ignored_arguments(queue.type, decode_table(queue.arguments)):
                yield f"an invalid '{key}', which is otherwise ignored,"
        case changes.AlterQueue():
            yield "changing a queue in place"
        case changes.ForceQueue():
            yield "forcing a queue online"
        case changes.PutPolicy(policy):
            yield from _new_patterns(policy.pattern)
            if not decode_table(policy.definition).keys().isdisjoint(FEDERATION_KEYS):
                yield "federation"
        case changes.DeclareExchange(exchange) if exchange.type == UPSTREAM_TYPE:
            yield "federation"
        case _ if isinstance(change, BridgeChange):
            yield "shovels and federation"
        case changes.PutPermission(rights):
            yield from _new_patterns(rights.configure, rights.write, rights.read)
        case changes.PutTopicPermission(topic):
            yield from _new_patterns(topic.write, topic.read)


def _new_patterns(*texts: str) -> Iterator[str]:
    for text in texts:
        if pcre.translate(text) != text and not suits_first_release(text):
            yield f"the pattern {text[:80]!r}"
