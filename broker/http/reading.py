"""Reads a request's body, once there is memory for it and for what parsing makes of it."""

import codecs
import json

import trio
from starlette.requests import ClientDisconnect, Request

from broker.http.memory import BodyTooLargeError, RequestMemory
from broker.model.errors import BrokerError
from broker.pacing import paced
from broker.textfiles import decode_text

TIMEOUT_S = 60
# Text exists as it arrived, as a string, and encoded again. One character beyond ASCII can make
# each character of a string take four bytes.
ASCII_COPIES, UNICODE_COPIES = 3, 6
VALUE_BYTES = 100  # For each key and value: its object, and the record or table made of it.
SCANNED_AT_ONCE = 256 << 10


class BodyTimeoutError(BrokerError):
    """The client did not send all of a request's body."""


async def as_utf8(data: bytearray, memory: RequestMemory) -> bytearray:
    """The JSON's text is charged, but not its values. Raises FatalError if it is not text."""
    is_ascii = data.isascii()
    if not is_ascii or b"\0" in data or b"\\u" in data:
        await memory.reserve_body(UNICODE_COPIES * len(data))
    if json.detect_encoding(data[:4]).startswith("utf-8") and (is_ascii or await _is_utf8(data)):
        if data.startswith(codecs.BOM_UTF8):
            del data[: len(codecs.BOM_UTF8)]
    else:
        data = bytearray(decode_text(bytes(data), "the request's body"), "utf-8")
    return bytearray(b"{}") if not data or data.isspace() else data


async def reserve_values(memory: RequestMemory, data: bytes | bytearray) -> None:
    """Add what parsing will take. Punctuation inside strings only makes the estimate higher."""
    values = 0
    async for start in paced(range(0, len(data), SCANNED_AT_ONCE)):
        values += sum(data.count(mark, start, start + SCANNED_AT_ONCE) for mark in b",:[{")
    await memory.reserve_body(memory.body_bytes + VALUE_BYTES * values)


async def receive_body(request: Request, memory: RequestMemory, max_bytes: int) -> bytearray:
    deadline = trio.current_time() + TIMEOUT_S

    async def make_room(size_bytes: int) -> None:
        nonlocal deadline
        if size_bytes > max_bytes:
            raise BodyTooLargeError(f"the request's body is larger than {max_bytes} bytes")
        left_s = deadline - trio.current_time()
        await memory.reserve_body(ASCII_COPIES * size_bytes)
        deadline = trio.current_time() + left_s  # That wait was not the client's fault.

    if (announced := request.headers.get("content-length", "")).isdecimal():
        await make_room(int(announced[:20]))
    data, has_more = bytearray(), True
    try:
        while has_more:
            with memory.awaiting_client(deadline):
                message = await request.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            memory.note_moved(len(chunk))
            await make_room(len(data) + len(chunk))
            data += chunk
    except (trio.TooSlowError, ClientDisconnect):
        raise BodyTimeoutError(
            f"the request's body did not arrive in {TIMEOUT_S} s, "
            "or stalled while others waited for its memory"
        ) from None
    return data


async def _is_utf8(data: bytearray) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        async for start in paced(range(0, len(data), SCANNED_AT_ONCE)):
            decoder.decode(data[start : start + SCANNED_AT_ONCE])
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True
