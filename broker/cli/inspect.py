"""`leveret inspect`: verify and describe a stopped node's files."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from broker.model.errors import FatalError
from broker.textfiles import printable

if TYPE_CHECKING:
    from cluster.identity import NodeIdentity
    from storage.inspection import InspectionReport

_HEADINGS = ("group", "term", "snapshot at", "last index", "entries kept", "segments", "bytes")


@click.command()
@click.argument("data_dir", type=click.Path(path_type=Path))
def inspect(data_dir: Path) -> None:
    """Verify and describe a stopped node's files, changing nothing.

    Exits with 1 if any is damaged.
    """
    from storage import inspection
    from storage.directory import worker_path
    from storage.disk import LocalDisk
    from storage.errors import DamageError, StorageError

    try:
        report = inspection.inspect(LocalDisk(), data_dir)
    except StorageError as error:
        raise FatalError(str(error)) from error
    identity = _identity_in(report)
    for number in range(1, 1 + len(identity.worker_stores)) if identity else ():
        if number not in report.workers:
            report.note(DamageError(worker_path(data_dir, number), 0, "the directory is missing"))
    for line in (*_heading(identity, report), *_replicas(report), *_findings(report)):
        click.echo(printable(line))
    sys.exit(0 if report.is_healthy else 1)


def _identity_in(report: "InspectionReport") -> "NodeIdentity | None":
    from msgspec import msgpack

    from cluster.identity import RECORD_NAME, NodeIdentity

    record = report.records.get(RECORD_NAME)
    return msgpack.decode(record, type=NodeIdentity) if record else None


def _heading(node: "NodeIdentity | None", report: "InspectionReport") -> Iterator[str]:
    if node:
        cluster = f"cluster {node.founding.cluster_id}" if node.founding else "no cluster yet"
        yield f"Node {node.name} (id {node.node_id}), in {cluster}."
    if report.workers:
        yield f"Its replicas are spread over {1 + len(report.workers)} workers."
    yield f"Format version {report.format_version}."


def _replicas(report: "InspectionReport") -> Iterator[str]:
    if not report.replicas:
        return
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for each in report.replicas:
        size_bytes = each.snapshot_bytes + each.segment_bytes + each.wal_bytes
        positions = (each.term, each.snapshot_index, each.last_index)
        numbers = (*positions, each.needed_entries, each.segment_count, size_bytes)
        rows.append((str(each.group), *(f"{number:,}" for number in numbers)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
    yield ""
    yield f"The node {'stopped' if report.stopped_cleanly else 'did not stop'} cleanly."


def _findings(report: "InspectionReport") -> Iterator[str]:
    if report.torn_bytes:
        yield f"The next start drops a torn write of {report.torn_bytes:,} bytes from the WAL."
    for path in report.orphans:
        yield f"The next start removes {path}, which nothing refers to."
    for path in report.set_aside:
        yield f"{path} holds files that were found damaged earlier."
    for problem in report.problems:
        yield problem.message + ("" if problem.group is None else f" (group {problem.group})")
    yield "No damage found." if report.is_healthy else f"Damaged files: {len(report.problems)}."
