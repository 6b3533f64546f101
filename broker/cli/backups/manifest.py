"""The file that makes a directory a complete backup, by naming every other file."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from broker.bridges.saved_positions import SavedPosition
from broker.catalog.records import describe
from broker.formats.backups import Subject
from broker.model.errors import FatalError

FORMAT = 1
MANIFEST = "manifest.json"

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
FOLDER_PATTERN = r"[0-9a-f]{16}-[0-9]{1,20}"  # The cluster's id, and the group's.
_KIND_NAMES = {"delayed": "delayed exchange", "mqtt": "MQTT store of exchange"}


class Named(Struct, kw_only=True):
    """Names a queue, a stream, a delayed exchange or an MQTT store."""

    vhost: str
    kind: str
    name: str

    @property
    def subject(self) -> Subject:
        return Subject(self.kind, self.name)

    def __str__(self) -> str:
        return describe(_KIND_NAMES.get(self.kind, self.kind), self.name, self.vhost)


class SavedQueue(Named):
    """Says at which point one queue was saved, and in which files."""

    folder: Annotated[str, Meta(pattern=rf"^{FOLDER_PATTERN}\Z")]
    index: int
    time_ms: int
    messages: int
    arguments: dict[str, str]
    items: Digest | None  # None if it has none.
    pieces: list[Digest]

    @property
    def group(self) -> int:
        return int(self.folder.partition("-")[2])

    def row(self) -> dict[str, object]:
        return {
            "vhost": self.vhost,
            "name": self.name,
            "kind": self.kind,
            "messages": self.messages,
        }


class Manifest(Struct):
    """Lists the contents of a backup. Queues come before those that they forward messages to."""

    id: Annotated[int, Meta(ge=0, lt=1 << 53)]
    cluster_id: str
    started_at: str
    definitions: Digest
    queues: list[SavedQueue]
    skipped: list[Named]  # Their messages were left out on request.
    shovels: list[SavedPosition] = []


class _Version(Struct):
    """The one field that every format has."""

    format: int


class _Checksummed(_Version):
    """The manifest's file. The checksum is of the bytes of `content` as they stand in it."""

    sha256: str
    content: msgspec.Raw


class DamagedBackupError(FatalError):
    """A backup's file is missing, cut short or changed."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the backup is damaged: {path} {problem}")


def encode_manifest(manifest: Manifest) -> bytes:
    content = msgspec.json.format(msgspec.json.encode(manifest))
    whole = _Checksummed(FORMAT, sha256(content).hexdigest(), msgspec.Raw(content))
    return msgspec.json.encode(whole) + b"\n"


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    if not path.exists():
        raise FatalError(
            f"{directory} is not a complete backup: it has no {MANIFEST}, which `leveret backup` "
            "writes last"
        )
    data = path.read_bytes()
    try:
        if (found := msgspec.json.decode(data, type=_Version).format) != FORMAT:
            raise FatalError(f"{path} has format {found}, and this release reads format {FORMAT}")
        whole = msgspec.json.decode(data, type=_Checksummed)
        if sha256(whole.content).hexdigest() != whole.sha256:
            raise DamagedBackupError(path, "fails its checksum; was it edited, or copied as text?")
        return msgspec.json.decode(whole.content, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedBackupError(
            path, f"cannot be read ({error}); was it edited, or copied as text?"
        ) from None
