"""Recognises AMQP 1.0 messages that differ from earlier ones only in their values' content."""

import re

from broker.formats.amqp10 import FLAT_SIZES

MOST_LAYOUTS = 16  # Of each section.
LARGEST_SECTION_BYTES = 1024

# A data section's start, with its size in the group that matched.
_DATA_START = rb"\x00\x53\x75(?:\xb0(....)|\xa0(.))"


class KnownLayouts:
    """Keeps one regular expression for the properties and application properties of a publisher.

    A section's layout is its types and sizes. One that was valid is valid with any content.
    """

    def __init__(self) -> None:
        self._sources: tuple[dict[bytes, None], ...] = {}, {}
        self.match = re.compile(_DATA_START, re.DOTALL).match

    def learn(self, properties: bytes, application: bytes) -> None:
        """Takes whole sections that `skip_flat` has accepted. Either may be empty."""
        known = sum(map(len, self._sources))
        for sources, section in zip(self._sources, (properties, application), strict=True):
            if 0 < len(section) <= LARGEST_SECTION_BYTES and len(sources) < MOST_LAYOUTS:
                sources[_source_of(section)] = None
        if sum(map(len, self._sources)) == known:
            return
        choices = [b"(?:%b)?" % b"|".join(sources) for sources in self._sources]
        self.match = re.compile(b"".join(choices) + _DATA_START, re.DOTALL).match


def _source_of(section: bytes) -> bytes:
    at = 6 if section[3] < 0xD0 else 12
    parts = [re.escape(section[:at])]
    while at < len(section):
        fixed_bytes = FLAT_SIZES[section[at]]
        kept, content = (1, fixed_bytes - 1) if fixed_bytes else (2, section[at + 1])
        parts.append(re.escape(section[at : at + kept]) + (b".{%d}" % content if content else b""))
        at += kept + content
    return b"".join(parts)
