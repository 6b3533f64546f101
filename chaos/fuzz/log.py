"""Fuzzes recovery with damaged files, and with arbitrary bytes under valid checksums."""

import struct
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from random import Random

import structlog
import trio

from chaos.sim.disk import SimulatedDisk
from storage import files, formats, wal_format
from storage.directory import STORE, DataDirectory
from storage.entry import Entry, Snapshot
from storage.errors import StorageError
from storage.inspection import inspect
from storage.limits import StorageLimits
from storage.ranges import IndexRanges
from storage.recovery import StoreRecovery

DATA = Path("/data")
LIMITS = StorageLimits(
    wal_padding_bytes=0, segment_entries=3, inline_snapshot_bytes=10, reserve_bytes=0
)
GROUPS = (2, 3)
_EDIT = struct.Struct("<BHBB")  # File, offset, value, and whether to cut the file there instead.
_EDITS, _WAL_BATCH, _MANIFEST = range(3)
_LOG = structlog.wrap_logger(structlog.ReturnLogger(), processors=[])


def _entry(index: int) -> Entry:
    return Entry(index, 1, index, b"entry %d" % index, marked=index == 7)


async def _write_original(disk: SimulatedDisk) -> None:
    store = DataDirectory.open(disk, DATA).open_store(_LOG, LIMITS)
    for group in GROUPS:
        log = store.create(group, 1, b"label")
        log.append([_entry(index) for index in range(1, 9)])
        live = IndexRanges.from_sorted([1, 4])
        log.save_snapshot(Snapshot(5, 1, b"state" * group, live), 5)
    await store.checkpoint()
    for log in store.logs.values():
        log.save_vote(2, 1)
        log.truncate(8)
        log.append([_entry(8), _entry(9)])
    await store.close()


@cache
def _original() -> dict[Path, bytes]:
    disk = SimulatedDisk(Random(0))
    trio.run(_write_original, disk)
    return {path: files.read_at(disk, path, 0) for path in disk.files()}


def _newest_wal() -> Path:
    return max(path for path in _original() if path.name.endswith(files.WAL))


def _disk_with(contents: dict[Path, bytes]) -> SimulatedDisk:
    disk = SimulatedDisk(Random(0))
    files.make_directories(disk, DATA / STORE)
    for path, data in contents.items():
        with closing(disk.create(path)) as file:
            file.write(0, [data])
    return disk


def _first_batch() -> tuple[int, wal_format.BatchHeader]:
    number = files.number_of(_newest_wal().name, files.WAL) or 0
    data, offset = _original()[_newest_wal()], wal_format.FIRST_BATCH_OFFSET
    header = wal_format.decode_batch_header(data[offset:], number, offset)
    assert header is not None
    return number, header


def examples() -> list[bytes]:
    start = wal_format.FIRST_BATCH_OFFSET + wal_format.BATCH_HEADER_BYTES
    body = _original()[_newest_wal()][start : start + _first_batch()[1].body_bytes]
    manifest = _original()[DATA / STORE / files.MANIFEST][formats.ENVELOPE_BYTES :]
    edits = [bytes([_EDITS]) + _EDIT.pack(file, 60, 1, 0) for file in range(len(_original()))]
    return [bytes([_WAL_BATCH]) + body, bytes([_MANIFEST]) + manifest, *edits]


def _altered(mode: int, data: bytes) -> dict[Path, bytes]:
    contents = dict(_original())
    if mode == _MANIFEST:
        contents[DATA / STORE / files.MANIFEST] = formats.wrap(formats.MANIFEST_MAGIC, data)
    elif mode == _WAL_BATCH:
        (number, first), offset = _first_batch(), wal_format.FIRST_BATCH_OFFSET
        header = wal_format.encode_batch_header(number, offset, 0, first.sequence, [data])
        contents[_newest_wal()] = contents[_newest_wal()][:offset] + header + data
    else:
        for file, offset, value, cut in _EDIT.iter_unpack(
            data[: -(len(data) % _EDIT.size) or None]
        ):
            path = sorted(contents)[file % len(contents)]
            old = contents[path]
            offset %= len(old) + 1
            contents[path] = old[:offset] + (b"" if cut % 2 else bytes([value]) + old[offset + 1 :])
    return contents


def check(data: bytes) -> None:
    """Whatever is read from a directory that was merely damaged must be what was written."""
    mode = sum(data[:1]) % 3
    disk = _disk_with(_altered(mode, data[1:]))
    with suppress(StorageError):
        inspect(disk, DATA)
        StoreRecovery(disk, DATA / STORE)
        if mode == _EDITS:
            trio.run(_read_back, disk)


async def _read_back(disk: SimulatedDisk) -> None:
    for log in DataDirectory.open(disk, DATA).open_store(_LOG, LIMITS).logs.values():
        for index in (1, 4, *range(log.base_index + 1, log.last_index + 1)):
            assert log.entry(index) == _entry(index)
