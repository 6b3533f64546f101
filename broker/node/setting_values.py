"""Reads one setting's value, from text or TOML. ValueError says what was expected."""

import ipaddress
import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from broker.node.ports import OPTIONAL_PORTS
from broker.node.sizes import MIB, parse_size
from cluster.network import Address, canonical_host
from cluster.workers.siblings import MAX_WORKERS

_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class Option(NamedTuple):
    """How one setting is read and explained."""

    parse: Callable[[object], Any]
    metavar: str  # Empty for a switch, whose flag takes no value.
    help: str
    secret: bool = False  # Never shown, and never a flag: any user can list a process's flags.


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text in quotes")
    return value


def parse_filled(value: object) -> str:
    if not (text := parse_text(value)).strip():
        raise ValueError("it must not be empty")
    return text


def parse_label(value: object) -> str:
    if len(text := parse_filled(value).strip()) > 255:
        raise ValueError("it may have at most 255 characters")
    return text


def parse_name(value: object) -> str:
    text = unicodedata.normalize("NFC", parse_text(value).strip())
    if not re.fullmatch(r"\w[\w.@-]{0,254}", text):
        raise ValueError("a name has 1 to 255 letters, digits and the characters . _ - @")
    return text


def parse_vhost(value: object) -> str:
    if len((name := parse_filled(value)).encode()) > 255:
        raise ValueError("it may have at most 255 bytes")
    return name


def parse_names(value: object) -> tuple[str, ...]:
    """From "ann,bob" or "none", or in TOML also from a list."""
    if isinstance(value, list):
        return tuple(map(parse_filled, value))
    names = tuple(filter(None, map(str.strip, parse_filled(value).split(","))))
    return () if names == ("none",) else names


def parse_protocols(value: object) -> tuple[str, ...]:
    return tuple(map(one_of(tuple(OPTIONAL_PORTS)), parse_names(value)))


def parse_origin(value: object) -> str:
    """As a browser sends it: in lower case, and without the scheme's usual port."""
    origin = parse_text(value).strip().lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise ValueError("expected a site such as https://shop.example, without a path")
    return re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", origin)


def parse_origins(value: object) -> tuple[str, ...]:
    sites = value if isinstance(value, list) else parse_filled(value).strip(", ").split(",")
    return tuple(map(parse_origin, sites))


def parse_zone(value: object) -> str:
    return parse_name(value) if value != "" else ""


def parse_host(value: object) -> str:
    host = parse_text(value).strip().removeprefix("[").removesuffix("]")
    if ip_address(host) is None and not re.fullmatch(r"[\w.-]+", host):
        raise ValueError("expected an address or a host name, without a port")
    return canonical_host(host)


def parse_path(value: object) -> Path:
    return Path(parse_filled(value)).expanduser()


def parse_port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text := str(value).strip()) or not 0 < int(text) < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return int(text)


def parse_port_or_off(value: object) -> int:
    return 0 if value is False or str(value).strip().lower() == "off" else parse_port(value)


def parse_url_path(value: object) -> str:
    if not re.fullmatch(r"(/[A-Za-z0-9_.~-]+)+/?", path := parse_text(value).strip()):
        raise ValueError("expected a path such as /metrics, of letters, digits and _ . ~ -")
    return path.removesuffix("/")


def parse_workers(value: object) -> int | None:
    if (text := str(value).strip().lower()) == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,3}", text) or not 0 < int(text) <= MAX_WORKERS:
        raise ValueError(f"expected auto, or a number from 1 to {MAX_WORKERS}")
    return int(text)


def parse_message_bytes(value: object) -> int:
    if not 0 < (size_bytes := parse_size(value)) <= 128 * MIB:
        raise ValueError("it must be between 1 byte and 128MiB")
    return size_bytes


def parse_seconds(value: object) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(ms|s|)", str(value).strip().lower())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ValueError("expected a time above zero, such as 1.5 (seconds) or 800ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def parse_seconds_or_off(value: object) -> float:
    if value is False or str(value).strip().lower() == "off":
        return math.inf
    return parse_seconds(value)


def parse_switch(value: object) -> bool:
    return one_of((*_ON, *_OFF))(str(value)) in _ON


def parse_rate(value: object) -> int:
    if (size_bytes := parse_size(value)) < MIB:
        raise ValueError("it must be at least 1MiB")
    return size_bytes


def parse_address(value: object) -> Address:
    return Address.parse(parse_text(value).strip())


def one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := parse_text(value).strip().lower().replace("_", "-")) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choice

    return parse


def parse_peers(value: object) -> dict[str, Address]:
    """From "n1=HOST:PORT,...", or in TOML also from a list of such entries or a table."""
    if isinstance(value, dict):
        value = [f"{name}={address}" for name, address in value.items()]
    entries = value if isinstance(value, list) else parse_text(value).split(",")
    peers: dict[str, Address] = {}
    for entry in filter(None, (parse_text(entry).strip() for entry in entries)):
        name, equals, place = (part.strip() for part in entry.partition("="))
        if not equals:
            raise ValueError(f"{entry!r} should read NAME=HOST:PORT")
        if (name := parse_name(name)) in peers:
            raise ValueError(f"{name} is listed twice")
        if (address := Address.parse(place)) in peers.values():
            raise ValueError(f"two nodes have the address {place}")
        peers[name] = address
    return peers


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
