"""Works out what a queue becomes when it is changed in place, and refuses what cannot work."""

from typing import NamedTuple

from msgspec.structs import replace

from broker.catalog.records import FormerDeclaration, QueueRecord
from broker.formats.tables import Table, canonical, decode_table
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.queue_options import OPTIONS, TYPE_ARGUMENT
from broker.queues.directory import QueueDirectory
from broker.queues.stream.rules import COMPACTION_KEY

MAX_FORMER_DECLARATIONS = 8
DIALECT = OPTIONS["stream-dialect"].argument_name


class QueueAlteration(NamedTuple):
    """A change to a queue, as an operator asks for it."""

    type: object  # None keeps the present one.
    arguments: Table  # Those that are not named stay, and a value of None removes one.
    forgets_former: bool = False  # Only the resulting declaration is accepted from then on.

    @classmethod
    def between(cls, record: QueueRecord, wanted: QueueRecord) -> "QueueAlteration":
        """The change that gives a queue the type and exactly the arguments of `wanted`."""
        for flag in ("durable", "auto_delete"):
            if getattr(record, flag) != getattr(wanted, flag):
                raise _refusal(record, f"'{flag}' is fixed when a queue is declared")
        arguments = dict.fromkeys(decode_table(record.arguments)) | decode_table(wanted.arguments)
        arguments.pop(TYPE_ARGUMENT, None)
        return cls(wanted.type, arguments)

    def applied_to(self, record: QueueRecord, queues: QueueDirectory) -> QueueRecord:
        """The queue's new record, which equals `record` if nothing changes. Raises BrokerError."""
        queue_type = queues.type_named(self.type or record.type, record)
        before = decode_table(record.arguments)
        after = {key: value for key, value in before.items() if key not in self.arguments}
        after |= {key: value for key, value in self.arguments.items() if value is not None}
        # A queue that was declared without this argument stays open to clients that name no type.
        if TYPE_ARGUMENT in before:
            after[TYPE_ARGUMENT] = queue_type.name
        altered = replace(record, type=queue_type.name, arguments=canonical(after))
        if altered != record:
            if "stream" in (record.type, altered.type):
                _check_stream(record, altered, before, after)
            queue_type.placement_for(altered)  # It makes the checks of a new declaration.
            altered = replace(altered, former=_former_declarations(record, altered))
        return replace(altered, former=()) if self.forgets_former else altered


def _former_declarations(
    record: QueueRecord, altered: QueueRecord
) -> tuple[FormerDeclaration, ...]:
    current = FormerDeclaration(altered.type, altered.arguments)
    earlier = (FormerDeclaration(record.type, record.arguments), *record.former)
    return tuple(each for each in earlier if each != current)[:MAX_FORMER_DECLARATIONS]


def _check_stream(record: QueueRecord, altered: QueueRecord, before: Table, after: Table) -> None:
    if record.type != altered.type:
        raise _refusal(
            record,
            f"its type cannot change from {record.type} to {altered.type}, because a stream keeps "
            "its messages for all readers, and a queue gives each to one consumer",
        )
    if before.get(DIALECT) != after.get(DIALECT):
        raise _refusal(record, f"'{DIALECT}' decides which offsets its messages already have")
    if after.get(COMPACTION_KEY) not in (None, before.get(COMPACTION_KEY)):
        raise _refusal(
            record,
            f"'{COMPACTION_KEY}' can only be removed, because each message's key is taken when "
            "the message is stored",
        )


def _refusal(record: QueueRecord, reason: str) -> BrokerError:
    return InvalidRequestError(f"cannot alter {record}: {reason}")
