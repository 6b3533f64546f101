"""Names a node's worker processes, and says which of them holds a group's replica.

A group's members are nodes, but links and client sessions belong to workers. The primary worker,
number 0, has the name of its node, so the two are the same on a node with one worker.
"""

from typing import NamedTuple

_SEPARATOR = "#"  # No node's name has it.


def worker_name(node: str, number: int) -> str:
    return f"{node}{_SEPARATOR}{number}" if number else node


def node_of(worker: str) -> str:
    return worker.partition(_SEPARATOR)[0]


def number_of(worker: str) -> int:
    return int(worker.partition(_SEPARATOR)[2] or 0)


def holder_number(group: int, worker_count: int) -> int:
    """Groups go to the workers in turn. The first group, the metadata, is on the primary."""
    return (group - 1) % worker_count


class WorkerId(NamedTuple):
    """Identifies one worker process of a node."""

    node: str
    number: int = 0
    total: int = 1  # How many workers that node runs.

    @property
    def name(self) -> str:
        return worker_name(self.node, self.number)

    def holds(self, group: int) -> bool:
        """Whether its node's replica of the group, if there is one, is in this process."""
        return holder_number(group, self.total) == self.number

    def siblings(self) -> list["WorkerId"]:
        return [self._replace(number=n) for n in range(self.total) if n != self.number]
