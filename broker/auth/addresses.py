"""Checks the addresses of clients and of login backends."""

from ipaddress import ip_address
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_whole = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    is_plain = url.isascii() and url.isprintable() and " " not in url
    return is_whole and is_plain and parts.scheme in ("http", "https")


def is_trusted_url(url: str) -> bool:
    """Whether nobody on the network can answer in the server's place."""
    if not is_web_url(url):
        return False
    scheme, host = urlsplit(url).scheme, urlsplit(url).hostname or ""
    return scheme == "https" or host == "localhost" or is_loopback(host)
