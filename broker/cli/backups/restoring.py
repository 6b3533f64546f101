"""Restores a backup. Everything is checked before the first change."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from broker.cli.api import Json, RefusalError
from broker.cli.backups import files
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.definitions import DefinitionsImport, definitions_of_queue
from broker.cli.backups.loading import QueueLoader
from broker.cli.backups.manifest import Manifest, SavedQueue
from broker.cli.backups.pieces import PieceIndex, StoredPiece
from broker.cli.backups.verifying import StoredPart, parts_of, verify
from broker.cli.output import Output
from broker.formats.backups import MAX_ITEMS, TRANSFER_BYTES, Item, Run
from broker.model.errors import FatalError

DIALECT = "x-stream-dialect"
RESERVED_PREFIX = "amq."


@dataclass
class RestoreResult:
    """What became of one queue's messages."""

    queue: SavedQueue
    result: str
    is_complete: bool = True


class Restore:
    """Loads a backup, or one queue of it, into a cluster. A second run continues the first."""

    def __init__(
        self, client: ClusterClient, directory: Path, out: Output, may_merge: bool
    ) -> None:
        self._client, self._directory, self._out, self._may_merge = (
            client,
            directory,
            out,
            may_merge,
        )

    async def run(self, only: tuple[str, str] | None = None) -> list[RestoreResult]:
        """`only` is the vhost and the name of a queue."""
        with files.opened(self._directory, for_writing=False):
            manifest = verify(self._directory, self._out)
            cluster = await require_restorable(self._client)
            queues, definitions = self._select(manifest, only)
            _keep_dialects(queues, definitions, cluster["stream_dialect"])
            imported = DefinitionsImport(self._client, self._out, definitions)
            if only:
                imported.postpone("bindings")  # Or new messages would come between the old ones.
                imported.keep_existing_vhosts()
            await imported.check()

            refused = [each for each in queues if _is_server_named(each)]
            # Targets come first, so that what is forwarded to them follows their own messages.
            queues = [each for each in reversed(queues) if not _is_server_named(each)]
            loaders = [
                QueueLoader(self._client, each, manifest.id, self._may_merge) for each in queues
            ]
            for queue, loader in zip(queues, loaders, strict=True):
                if queue.items and queue.vhost not in imported.new_vhosts:
                    await _try_first(queue, loader)

            await imported.declare_first()
            for position in [] if only else manifest.shovels:
                await self._client.json("POST", "restore/shovel", position)
            for queue, loader in zip(queues, loaders, strict=True):
                if queue.items:
                    await loader.begin()
            results = [await self._load(*each) for each in zip(queues, loaders, strict=True)]
            await imported.declare_last()
        imported.say_how_to_start_bridges()
        cause = "not restored: only the broker may give a queue this name"
        return results + [RestoreResult(each, cause, not each.messages) for each in refused]

    def _select(
        self, manifest: Manifest, only: tuple[str, str] | None
    ) -> tuple[list[SavedQueue], Json]:
        path = self._directory / (manifest.definitions + files.DEFINITIONS)
        definitions: Json = msgspec.json.decode(path.read_bytes())
        for each in manifest.skipped:
            if only in (None, (each.vhost, each.name)):
                self._out.warning(f"The backup was told to skip the messages of {each}.")
        if only is None:
            return manifest.queues, definitions
        queues = [
            q
            for q in manifest.queues
            if (q.vhost, q.name) == only and q.kind in ("queue", "stream")
        ]
        return queues, definitions_of_queue(definitions, *only)

    async def _load(self, queue: SavedQueue, loader: QueueLoader) -> RestoreResult:
        loaded_before = loader.position
        with closing(PieceIndex(self._directory / queue.folder, queue.pieces)) as index:
            parts = parts_of(self._directory, queue, index)
            done = _count(item for item, _ in islice(parts, loaded_before))
            with self._out.progress(f"Restoring {queue}", queue.messages) as show:
                for numbered, pieces in _requests(parts):
                    await loader.load(numbered, list(index.read(pieces)))
                    done += _count(item for item, _ in numbered)
                    show(min(done, queue.messages))
        if not loaded_before:
            return RestoreResult(queue, "restored")
        return RestoreResult(
            queue, "restored earlier" if loader.position == loaded_before else "continued"
        )


async def require_restorable(client: ClusterClient) -> Json:
    cluster: Json = await client.describe()
    if not cluster["can_restore"]:
        raise FatalError(
            "messages can be loaded only once every node has been upgraded, and any held upgrade "
            "has been finalized with `leveret ctl finalize_upgrade`"
        )
    return cluster


async def _try_first(queue: SavedQueue, loader: QueueLoader) -> None:
    try:
        await loader.begin(is_trial=True)
    except RefusalError as error:
        advice = ""
        if "already holds" in str(error):
            advice = (
                "; delete it first"
                if queue.kind == "stream"
                else "; empty it first, or add to it with --merge"
            )
        raise FatalError(f"{error}{advice} (nothing was changed)") from None


def _is_server_named(queue: SavedQueue) -> bool:
    return queue.kind == "queue" and queue.name.startswith(RESERVED_PREFIX)


def _count(items: Iterable[Item]) -> int:
    return sum(item.count for item in items if isinstance(item, Run))


def _requests(
    parts: Iterable[StoredPart],
) -> Iterator[tuple[list[tuple[Item, int | None]], list[StoredPiece]]]:
    """Group parts into requests, each with its pieces once."""
    numbered: list[tuple[Item, int | None]] = []
    numbers: dict[StoredPiece, int] = {}
    size_bytes = 0
    for item, piece in parts:
        if piece and piece not in numbers:
            numbers[piece] = len(numbers)
            size_bytes += piece.size_bytes
        size_bytes += 0 if isinstance(item, Run) else len(item.data)
        numbered.append((item, numbers[piece] if piece else None))
        if len(numbered) == MAX_ITEMS or size_bytes >= TRANSFER_BYTES:
            yield numbered, list(numbers)
            numbered, numbers, size_bytes = [], {}, 0
    if numbered:
        yield numbered, list(numbers)


def _keep_dialects(queues: list[SavedQueue], definitions: Json, default: str) -> None:
    """A stream that had its dialect from another default than this cluster's must now name it."""
    dialects = {
        (each.vhost, each.name): each.arguments.get(DIALECT, default)
        for each in queues
        if each.kind == "stream"
    }
    for entry in definitions["queues"]:
        if (dialect := dialects.get((entry["vhost"], entry["name"]), default)) != default:
            entry["arguments"][DIALECT] = dialect
