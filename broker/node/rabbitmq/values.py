"""Reads the value of one key of a rabbitmq.conf. ValueError says what was expected."""

import re
from collections.abc import Callable

from broker.catalog.patterns import Pattern
from broker.http.site import ANY_ORIGIN
from broker.model.errors import BrokerError
from broker.node.setting_values import parse_filled, parse_host, parse_origin, parse_port
from broker.node.sizes import parse_size
from cluster.network import Address

_DURATION_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_DURATION_MS |= {"w": 7 * _DURATION_MS["d"], "f": 14 * _DURATION_MS["d"]}
_DURATION_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(ms|[smhdwf])\s*")


def choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return text.lower()

    return parse


def switch(text: str) -> bool:
    return choice("true", "false")(text) == "true"


def integer(least: int = 0, most: int = (1 << 63) - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def limit(text: str) -> int | None:
    return None if text.lower() == "infinity" else integer()(text)


def fraction(most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) > most:
            raise ValueError(f"expected a number from 0 to {most:g} with a point, such as 0.6")
        return float(text)

    return parse


def binary_size(text: str) -> int:
    """For these keys RabbitMQ counts a KB as 1,024 bytes. For its watermarks it is 1,000."""
    return parse_size(re.sub(r"(?i)(?<=[kmg])b$", "ib", text))


def duration_ms(text: str) -> int:
    """From a form such as 1h30m, or from a number of milliseconds."""
    if text.isdecimal():
        return integer()(text)
    if not text or _DURATION_PART.sub("", text.lower()):
        raise ValueError("expected a time such as 500ms, 30s or 1h30m")
    parts = _DURATION_PART.findall(text.lower())
    return round(sum(float(number) * _DURATION_MS[unit] for number, unit in parts))


def listener(text: str) -> Address:
    """From PORT or ADDRESS:PORT. An IPv6 address needs no brackets, as in :::5672."""
    host, colon, port = text.rpartition(":")
    return Address(parse_host(host) if colon else "", parse_port(port))


def origin_or_any(text: str) -> str:
    return text if text == ANY_ORIGIN else parse_origin(text)


def pattern(text: str) -> str:
    try:
        return Pattern(text).text
    except BrokerError as error:
        raise ValueError(error.detail) from error


def password(text: str) -> str:
    if text.startswith("encrypted:"):
        raise ValueError("Leveret cannot decrypt it; use $(VARIABLE) or $(<FILE) instead")
    return parse_filled(text)
