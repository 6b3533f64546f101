"""Encodes a value around a large piece of bytes, so that the piece need not be copied."""

from msgspec import msgpack

_BIN32 = b"\xc6"
_with_nothing = msgpack.Encoder(enc_hook=lambda _: b"").encode
_with_one_byte = msgpack.Encoder(enc_hook=lambda _: b"?").encode


def encode_around(value: object, size_bytes: int) -> tuple[bytes, bytes]:
    """The encoding of `value` before and after bytes of that size.

    Where those bytes belong, `value` must hold a placeholder: exactly one object of a type that
    MessagePack cannot encode.
    """
    empty = _with_nothing(value)
    # The two encodings first differ in the length, which follows a one-byte type.
    pairs = zip(empty, _with_one_byte(value), strict=False)
    length_at = next(at for at, (one, other) in enumerate(pairs) if one != other)
    return empty[: length_at - 1] + _BIN32 + size_bytes.to_bytes(4), empty[length_at + 1 :]
