"""The two types of queue that the queue machine serves."""

from broker.amqp.fields import decode_table
from broker.catalog.changes import Siting
from broker.catalog.records import QueueRecord
from broker.queues import arguments
from broker.queues.base import Queue, Services
from broker.queues.handle import FifoQueue

KIND = "queue"
DEFAULT_VOTERS = 3


class ClassicType:
    """A group of one, on the node where it was declared."""

    name = "classic"
    significant_arguments = tuple(arguments.CHECKS)

    def __init__(self, services: Services) -> None:
        self._services = services

    def site(self, record: QueueRecord) -> Siting:
        arguments.check_declaration(record)
        cluster = self._services.cluster
        return Siting(KIND, 1, cluster.working_nodes(), cluster.name)

    def open(self, record: QueueRecord) -> Queue:
        return FifoQueue(record, self._services)


class QuorumType(ClassicType):
    name = "quorum"

    def site(self, record: QueueRecord) -> Siting:
        arguments.require_lasting(record)
        arguments.check_declaration(record)
        cluster, get = self._services.cluster, decode_table(record.arguments).get
        first = cluster.name if get("x-queue-leader-locator") == "client-local" else None
        voters = get("x-quorum-initial-group-size", DEFAULT_VOTERS)
        return Siting(KIND, voters, cluster.working_nodes(), first)
