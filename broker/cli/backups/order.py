"""Orders queues so that a message which the cluster forwards during a backup is still saved.

It leaves its queue only once its target has it. So it is in the backup if the target is saved last.
"""

from collections import defaultdict
from collections.abc import Iterator

from broker.catalog.records import alternate_of
from broker.cli.api import Json
from broker.cli.backups.manifest import Named

Node = tuple[str, bool, str]  # A vhost, whether this is a queue, and a name.


class Listed(Named):
    """Something that holds messages, as the cluster lists it."""

    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None

    @property
    def forwards(self) -> bool:
        return self.kind == "delayed" or self.dead_letter_exchange is not None

    @property
    def node(self) -> Node:
        return self.vhost, self.kind != "delayed", self.name


def sources_first(listed: list[Listed], definitions: Json) -> list[Listed]:
    """Sort topologically. Queues that forward to each other come in any order."""
    targets = _targets(listed, definitions)
    finished: dict[Node, int] = {}
    visited: set[Node] = set()
    path: list[tuple[Node | None, Iterator[Node]]] = [
        (None, (each.node for each in listed if each.forwards))
    ]
    while path:
        node, rest = path[-1]
        if target := next((each for each in rest if each not in visited), None):
            visited.add(target)
            path.append((target, iter(targets[target])))
        else:
            path.pop()
            if node:
                finished[node] = len(finished)
    return sorted(listed, key=lambda each: -finished[each.node] if each.forwards else 1)


def _targets(listed: list[Listed], definitions: Json) -> dict[Node, list[Node]]:
    """Where each queue and exchange can send a message, whatever its routing key."""
    targets: dict[Node, list[Node]] = defaultdict(list)
    for binding in definitions["bindings"]:
        vhost, is_queue = binding["vhost"], binding["destination_type"] == "queue"
        targets[vhost, False, binding["source"]].append((vhost, is_queue, binding["destination"]))
    for exchange in definitions["exchanges"]:
        if isinstance(alternate := alternate_of(exchange["arguments"]), str):
            targets[exchange["vhost"], False, exchange["name"]].append(
                (exchange["vhost"], False, alternate)
            )
    for each in listed:
        if each.dead_letter_exchange == "" and each.dead_letter_routing_key is not None:
            targets[each.node].append((each.vhost, True, each.dead_letter_routing_key))
        elif each.dead_letter_exchange is not None:
            targets[each.node].append((each.vhost, False, each.dead_letter_exchange))
        if each.kind != "delayed":
            targets[each.vhost, False, ""].append(each.node)
    return targets
