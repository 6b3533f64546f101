"""Takes a backup: the definitions, and then each queue from one capture of it."""

from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from random import Random
from types import NoneType

import msgspec
from msgspec.structs import replace

from broker.bridges.saved_positions import SavedPosition
from broker.cli.api import RefusalError
from broker.cli.backups import files
from broker.cli.backups.client import TRANSIENT_STATUSES, ClusterClient
from broker.cli.backups.files import DEFINITIONS, ITEMS, PIECES, NewFile
from broker.cli.backups.manifest import (
    MANIFEST,
    DamagedBackupError,
    Manifest,
    Named,
    SavedQueue,
    read_manifest,
)
from broker.cli.backups.order import Listed, sources_first
from broker.cli.backups.pieces import PieceIndex, PieceWriter, write_items
from broker.cli.output import Output
from broker.formats.backups import Captured, CaptureRequest, Item, Piece, Run
from broker.model.errors import FatalError


@dataclass
class SaveResult:
    """What a backup holds of one queue, and how many bytes of that this run copied."""

    queue: SavedQueue
    copied_bytes: int


class BackupWriter:
    """Saves a cluster into a directory. The earlier backup there stays whole until this one is."""

    def __init__(self, client: ClusterClient, directory: Path, out: Output, random: Random) -> None:
        self._client, self._directory, self._out, self._random = client, directory, out, random
        self._cluster_id = ""
        self._copied_bytes = 0

    async def run(self, skipped: Collection[tuple[str, str]] = ()) -> list[SaveResult]:
        """`skipped` has the vhost and name of each queue whose messages are to be left out."""
        started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._cluster_id = (await self._client.describe())["cluster_id"]
        with files.opened(self._directory, for_writing=True):
            self._take_directory()
            listed = msgspec.convert(await self._client.json("POST", "backup"), list[Listed])
            definitions = await self._client.json("GET", "definitions")
            # Before the queues, so that all which a shovel had moved is in its saved destination.
            positions = await self._client.json("GET", "backup/shovels")
            if unknown := sorted(set(skipped) - {(each.vhost, each.name) for each in listed}):
                raise FatalError(
                    f"there is no '{unknown[0][1]}' to skip in vhost '{unknown[0][0]}'"
                )
            results, left_out = [], []
            for each in sources_first(listed, definitions):
                if (each.vhost, each.name) in skipped:
                    left_out.append(Named(vhost=each.vhost, kind=each.kind, name=each.name))
                elif result := await self._save_unless_deleted(each):
                    results.append(result)
            file = NewFile(self._directory, DEFINITIONS)
            file.write(msgspec.json.format(msgspec.json.encode(definitions)))
            about = self._random.getrandbits(53), self._cluster_id, started_at, file.finish()
            queues = [each.queue for each in results]
            groups = {each.group for each in queues}
            shovels = [
                each.after_restore(groups)
                for each in msgspec.convert(positions, list[SavedPosition])
            ]
            files.commit(self._directory, Manifest(*about, queues, left_out, shovels))
        return results

    def _take_directory(self) -> None:
        if (self._directory / MANIFEST).exists():
            with suppress(DamagedBackupError):  # This run replaces it.
                if read_manifest(self._directory).cluster_id != self._cluster_id:
                    raise FatalError(
                        f"{self._directory} holds the backup of another cluster, which this one "
                        "would replace; use another directory"
                    )
        files.make_private(self._directory)

    async def _save_unless_deleted(self, queue: Named) -> SaveResult | None:
        self._copied_bytes = 0
        try:
            saved = await self._client.persist(partial(self._save, queue))
        except RefusalError as error:
            if error.status in TRANSIENT_STATUSES:
                raise FatalError(f"{error}; run this again, or leave it out with --skip") from None
            # Only the node's own 404 names what is missing. A proxy's must not hide a queue.
            if error.status != 404 or not str(error).startswith(("no ", "vhost ")):
                raise
            self._out.remark(f"The {queue} was deleted during the backup.")
            return None
        return SaveResult(saved, self._copied_bytes)

    async def _save(self, queue: Named) -> SavedQueue:
        """One attempt. Another makes a new capture, and uses the pieces that this one copied."""
        post = self._client.post
        captured = await post("backup/{}/capture", queue.vhost, queue.subject, Captured)
        request = CaptureRequest(queue.subject, captured.id)
        folder = self._directory / f"{self._cluster_id}-{captured.group}"
        try:
            items, pieces = await self._copy(queue, request, captured.messages, folder)
        finally:
            with suppress(FatalError):  # The node ends an unused capture by itself.
                await post("backup/{}/release", queue.vhost, request, NoneType)
        return SavedQueue(
            vhost=queue.vhost,
            kind=queue.kind,
            name=queue.name,
            folder=folder.name,
            index=captured.index,
            time_ms=captured.time_ms,
            messages=captured.messages,
            arguments=captured.arguments,
            items=items,
            pieces=pieces,
        )

    async def _copy(
        self, queue: Named, request: CaptureRequest, messages: int, folder: Path
    ) -> tuple[str | None, list[str]]:
        """Returns the digests of the file of items, and of the files of pieces that it needs."""
        next_items = partial(self._client.post, "backup/{}/list", queue.vhost, request, list[Item])
        if not (items := await next_items()):
            return None, []
        reused: set[int] = set()
        with (
            closing(PieceIndex(folder, self._intact_pieces(folder))) as index,
            closing(PieceWriter(folder)) as writer,
            closing(NewFile(folder, ITEMS)) as items_file,
            self._out.progress(f"Saving {queue}", messages) as show,
        ):
            done = 0
            while items:
                write_items(items_file, items)
                wanted = []
                for run in (item for item in items if isinstance(item, Run)):
                    found, missing = index.cover(run)
                    reused.update(each.file for each in found)
                    done += run.count - missing
                    if missing:
                        wanted.append(Run(run.first + run.count - missing, missing, run.stamp))
                while wanted:
                    pieces = await self._fetch(queue, replace(request, runs=wanted), writer)
                    done += sum(piece.count for piece in pieces)
                    del wanted[: len(pieces)]
                    show(min(done, messages))  # The offsets of a stream's gaps are counted too.
                items = await next_items()
            show(messages)
            digest = items_file.finish()
        return digest, [index.digests[number] for number in sorted(reused)] + writer.digests

    async def _fetch(
        self, queue: Named, request: CaptureRequest, writer: PieceWriter
    ) -> list[Piece]:
        pieces = await self._client.post("backup/{}/read", queue.vhost, request, list[Piece])
        for piece in pieces:
            writer.write(piece)
            self._copied_bytes += len(piece.content)
        self._client.note_progress()
        return pieces

    def _intact_pieces(self, folder: Path) -> list[str]:
        digests = []
        for path in sorted(folder.glob(f"*{PIECES}")):
            if files.is_intact(path):
                digests.append(path.stem)
            else:
                self._out.warning(f"{path} is damaged. Its messages are copied again.")
        return digests
