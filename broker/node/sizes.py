"""Parses and writes sizes such as 500MB. It imports little, so that commands start quickly."""

import re

MIB = 1024 * 1024
_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _UNIT_BYTES:
        raise ValueError("expected a size such as 1048576, 500MB or 2GiB")
    if "." in match[1] and _UNIT_BYTES[match[2]] == 1:
        raise ValueError("a fraction needs a unit, as in 0.5GiB")
    return round(float(match[1]) * _UNIT_BYTES[match[2]])


def format_size(size_bytes: int, width: int = 1) -> str:
    """`width` is that of the number, for a column."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(0, size_bytes.bit_length() - 1) // 10, len(units) - 1)
    decimals = 1 if power else 0
    return f"{size_bytes / 1024**power:>{width},.{decimals}f} {units[power]}"
