"""The BCC header holds routing keys that no consumer may see, so it is kept beside a message."""

from broker.formats.properties import edit_headers, read_headers
from broker.formats.tables import Table, decode_table, encode_table

BCC = "BCC"


def keys_in(headers: Table, name: str) -> list[str]:
    """The routing keys that a CC or BCC header lists."""
    listed = headers.get(name)
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def pack_bcc(keys: list[str]) -> bytes:
    """Encode the keys as a field table, or as no bytes if there are none."""
    return encode_table({BCC: keys}) if keys else b""


def split_bcc(properties: bytes) -> tuple[bytes, bytes]:
    """The properties without the header, and its packed keys. Raises BrokerError on bad headers."""
    headers = read_headers(properties)
    if BCC not in headers:
        return properties, b""
    return edit_headers(properties, remove=[BCC]), pack_bcc(keys_in(headers, BCC))


def with_bcc(properties: bytes, packed: bytes) -> bytes:
    """Undo `split_bcc`, for a message that goes to be routed again."""
    return edit_headers(properties, decode_table(packed)) if packed else properties
