"""What the nodes logged and what was done to them, in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import structlog
import trio
from structlog.typing import EventDict, FilteringBoundLogger

FAULT = "fault"  # The level of lines that the simulator writes itself.
ERROR_LEVELS = ("error", "critical")


class TimelineEntry(NamedTuple):
    """One line that a node logged, or one action of the simulator."""

    at_s: float
    node: str
    level: str
    event: str
    details: dict[str, Any]

    def __str__(self) -> str:
        details = " ".join(f"{key}={value}" for key, value in self.details.items())
        return f"{self.at_s:9.4f} {self.node:<4} {self.level:<7} {self.event} {details}".rstrip()


class Timeline:
    """Collects the nodes' log lines and the simulator's actions in one ordered list."""

    def __init__(self) -> None:
        self.lines: list[TimelineEntry] = []

    def note(self, node: str, event: str, level: str = FAULT, **details: Any) -> None:
        self.lines.append(TimelineEntry(trio.current_time(), node, level, event, details))

    def find(self, text: str, node: str | None = None) -> list[TimelineEntry]:
        return [line for line in self.lines if text in str(line) and node in (None, line.node)]

    def tail(self, count: int) -> str:
        return "\n".join(map(str, self.lines[-count:]))

    def logger(self, node: str, is_alive: Callable[[], bool]) -> FilteringBoundLogger:
        """Make a node's logger. It drops whatever a dead process logs while it is unwound."""

        def record(_logger: object, level: str, event: EventDict) -> EventDict:
            if is_alive():
                level = "error" if level == "exception" else level
                message = event.pop("event")
                self.lines.append(
                    TimelineEntry(trio.current_time(), node, level, message, dict(event))
                )
            raise structlog.DropEvent

        log: FilteringBoundLogger = structlog.wrap_logger(
            None,
            processors=[structlog.processors.format_exc_info, record],
            wrapper_class=structlog.make_filtering_bound_logger("info"),
        ).bind()
        return log
