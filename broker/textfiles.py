"""Reads text files in any Unicode encoding, and escapes text for display in a terminal."""

import json
from pathlib import Path

from broker.model.errors import FatalError

MAX_FILE_BYTES = 64 * 1024 * 1024


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark and with "\\n" for every line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise FatalError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. A legacy code page would be a guess, so it is refused."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FatalError(
            f"{source}, line {line}: not {encoding.upper()} text; save the file as UTF-8"
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """`text` on one line, with control and other invisible characters written as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
