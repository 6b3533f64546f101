"""What is stored, and what travels between nodes, must not change when Python names do.

`pinned_formats.txt` lists every tag, key, position and call name. A release may only add to it.
After an addition, rewrite it with `python -m tests.test_pinned_formats`.
"""

import importlib
import pkgutil
from pathlib import Path

from msgspec import inspect

from broker.catalog import catalog, changes, results
from broker.catalog.audit_log import AuditEntry
from broker.catalog.records import Binding
from broker.queues.fifo import operations as queue_operations
from broker.queues.fifo.snapshots import StoredQueue
from broker.queues.mqtt import operations as mqtt_operations
from broker.queues.mqtt.state import StoreState
from broker.queues.stream import machine as stream_machine
from broker.queues.stream import operations as stream_operations
from broker.queues.stream.index import Block
from broker.queues.successors import _UnleasedWritesStart
from cluster import (
    identity,
    joining,
    messenger,
    metadata,
    metadata_label,
    sync_marks,
    unleased_writes,
)
from cluster.links import handshake
from cluster.messenger import Procedure, Signal
from raft import sessions, snapshot_protocol
from raft.config import Configuration
from raft.machine import Notice, Request
from storage import records
from storage.entry import Snapshot

PINNED = Path(__file__).with_name("pinned_formats.txt")
PACKAGES = ("broker", "cluster", "raft", "storage")

ROOTS = {
    "wal record": records.Record,
    "manifest": records.Manifest,
    "snapshot": Snapshot,
    "identity": identity.NodeIdentity,
    "sync marks": sync_marks.StoredMarks,
    "metadata label": metadata_label.MetadataLabel,
    "queue label": unleased_writes._MarkedLabel,
    "queue label's origin": _UnleasedWritesStart,
    "configuration": Configuration,
    "request": Request,
    "notice": Notice,
    "sessions": sessions._StoredState,
    "metadata operation": metadata.Operation,
    "metadata notice": metadata.ChangeResult | metadata.NodeAbandoned,
    "metadata state": metadata._State,
    "catalog change": changes.Command,
    "catalog result": results.CatalogResult,
    "audit entry": AuditEntry,
    "catalog state": catalog._Stored[Binding],
    "queue operation": queue_operations.Operation,
    "queue notice": queue_operations.Notice,
    "queue state": StoredQueue,
    "stream operation": stream_operations.Operation,
    "stream notice": stream_operations.Notice,
    "stream state": stream_machine.StreamState,
    "stream block": Block,
    "mqtt operation": mqtt_operations.Operation,
    "mqtt notice": mqtt_operations.Notice,
    "mqtt state": StoreState,
    "greeting": handshake.Greeting,
    "disk report": sync_marks.DiskReport,
    "packet": messenger._Packet,
    "join answer": joining._Answer,
    "snapshot transfer": snapshot_protocol.TransferMessage,
}


def calls_and_signals():
    for package in map(importlib.import_module, PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
            if found.name.endswith("__main__"):
                continue
            for value in vars(importlib.import_module(found.name)).values():
                if isinstance(value, Procedure):
                    yield f"call {value.name}", value.request_type
                    yield f"answer {value.name}", value.answer_type
                elif isinstance(value, Signal):
                    yield f"signal {value.name}", value.type


class Describer:
    """Writes one line for each record type, named by the place where it is first used."""

    def __init__(self):
        self.lines, self._names = [], {}

    def describe(self, kind, place):
        match kind:
            case inspect.StructType() | inspect.NamedTupleType():
                return self._record(kind, place)
            case inspect.UnionType():
                return " | ".join(self.describe(each, place) for each in kind.types)
            case inspect.TupleType():
                return f"({', '.join(self.describe(each, place) for each in kind.item_types)})"
            case inspect.CollectionType():
                return f"[{self.describe(kind.item_type, place)}]"
            case inspect.DictType():
                key, value = (self.describe(t, place) for t in (kind.key_type, kind.value_type))
                return f"{{{key}: {value}}}"
            case inspect.CustomType() if hasattr(kind.cls, "Stored"):
                return self.describe(inspect.type_info(kind.cls.Stored), place)
            case inspect.EnumType():
                return f"enum{[member.value for member in kind.cls]}"
            case inspect.LiteralType():
                return f"enum{sorted(kind.values)}"
        return type(kind).__name__.removesuffix("Type").lower()

    def _record(self, kind, place):
        if kind.cls not in self._names:
            tag = getattr(kind, "tag", None)
            name = self._names[kind.cls] = place if tag is None else f"{place}#{tag}"
            is_array = getattr(kind, "array_like", True)
            keys = [n if is_array else field.encode_name for n, field in enumerate(kind.fields)]
            fields = [
                f"{key}{'' if each.required else '?'}: {self.describe(each.type, f'{name}.{key}')}"
                for key, each in zip(keys, kind.fields, strict=True)
            ]
            self.lines.append(f"<{name}> = {'array' if is_array else 'map'} {'; '.join(fields)}")
        return f"<{self._names[kind.cls]}>"


def formats():
    describer = Describer()
    for name, root in [*ROOTS.items(), *sorted(dict(calls_and_signals()).items())]:
        describer.lines.append(f"{name} = {describer.describe(inspect.type_info(root), name)}")
    return sorted(line.rstrip() for line in describer.lines)


def test_no_tag_key_position_or_call_name_has_changed():
    assert formats() == PINNED.read_text().splitlines()


def test_no_tag_comes_from_a_class_name():
    root = Path(__file__).parent.parent
    sources = [path for package in PACKAGES for path in (root / package).rglob("*.py")]
    assert [path for path in sources if "tag=True" in path.read_text()] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(formats()) + "\n")
