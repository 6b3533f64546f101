"""Log output: readable lines on a terminal, one JSON object per line anywhere else."""

import contextlib
import json
import logging
import os
import sys
import textwrap
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from broker.textfiles import printable


def configure(level: str, stream: TextIO | None = None) -> FilteringBoundLogger:
    """Send this process's logs, those of libraries too, to `stream` (default: standard error)."""
    stream = stream or sys.stderr
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            *(_terminal_processors() if stream.isatty() else _json_processors()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _LineWriter(stream),
    )
    log: FilteringBoundLogger = structlog.get_logger().bind()
    logging.basicConfig(level=level.upper(), handlers=[_StructlogHandler(log)], force=True)
    logging.captureWarnings(True)
    return log


def _json_processors() -> list[Processor]:
    return [
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.JSONRenderer(json.dumps, default=str, skipkeys=True),
    ]


def _terminal_processors() -> list[Processor]:
    return [
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
        _escape,
        structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"),
            sort_keys=False,
            # The richer formatters print local variables, and so would print secrets.
            exception_formatter=structlog.dev.plain_traceback,
        ),
    ]


def _escape(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Keep users' text from moving the cursor or forging a line of its own."""
    traceback = event.pop("exception", None)
    escaped = {key: _escape_value(value) for key, value in event.items()}
    if traceback is not None:
        lines = "\n".join(map(printable, str(traceback).split("\n")))
        escaped["exception"] = textwrap.indent(lines, "    ")
    return escaped


def _escape_value(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else printable(str(value))


class _LineWriter:
    """Writes log lines and ignores errors, so a full disk or closed pipe cannot stop the node."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(line + "\n")
            self._stream.flush()

    debug = info = warning = error = critical = write


class _StructlogHandler(logging.Handler):
    """Passes records from the standard `logging` module to structlog."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        self._log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
