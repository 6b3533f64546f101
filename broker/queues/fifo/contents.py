"""Says in words what a queue still holds, for a deletion that must lose nothing."""

from collections.abc import Mapping

_PARTS = {
    "messages_ready": "ready",
    "messages_unacknowledged": "unacknowledged",
    "messages_delayed": "delayed",
    "messages_dlx": "waiting to be dead-lettered",
}


def why_not_empty(figures: Mapping[str, int]) -> str | None:
    """None if the queue holds no message in any state."""
    held = [f"{figures[name]:,} {words}" for name, words in _PARTS.items() if figures.get(name)]
    return f"not empty: {', '.join(held)}" if held else None
