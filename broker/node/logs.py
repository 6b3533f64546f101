"""Log output: readable lines on a terminal, one JSON object per line anywhere else."""

import contextlib
import json
import logging
import os
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TextIO

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from broker.node.log_files import LogOutputs
from broker.textfiles import printable

_LEVELS = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}
_LEVELS["none"] = logging.CRITICAL + 1
_ONLY_THE_CONSOLE = LogOutputs()
_UNFILTERED = structlog.make_filtering_bound_logger(logging.DEBUG)
_sinks: list["_Sink"] = []  # Those of this process.


def configure(
    level: str, stream: TextIO | None = None, outputs: LogOutputs = _ONLY_THE_CONSOLE
) -> FilteringBoundLogger:
    """Send this process's logs, those of libraries too, to `stream` (default: standard error).

    Raises FatalError if the log file cannot be written.
    """
    sinks = _sinks
    sinks.clear()
    if outputs.has_console:
        stream = stream or (sys.stdout if outputs.uses_stdout else sys.stderr)
        is_json = not stream.isatty() if outputs.is_json is None else outputs.is_json
        processors = _json_processors() if is_json else _text_processors(stream.isatty())
        sinks.append(_Sink(_LEVELS[level], processors, partial(_write_to, stream)))
    if file := outputs.file:
        file.check()
        processors = _json_processors() if file.is_json else _text_processors(False)
        sinks.append(_Sink(_LEVELS[file.level or level], processors, file.write))
    lowest = min((sink.level for sink in sinks), default=logging.CRITICAL)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            _as_argument,
        ],
        wrapper_class=_UNFILTERED,  # The sinks filter, since their levels can change.
        logger_factory=lambda *_: _LineWriter(sinks),
    )
    log: FilteringBoundLogger = structlog.get_logger().bind()
    logging.basicConfig(level=lowest, handlers=[_StructlogHandler(log)], force=True)
    logging.captureWarnings(True)
    return log


def set_level(level: str) -> None:
    """Give the console and the log file of this process a new level."""
    _sinks[:] = [sink._replace(level=_LEVELS[level]) for sink in _sinks]
    logging.root.setLevel(_LEVELS[level])


def naming_groups(
    log: FilteringBoundLogger, names_of: Callable[[int], dict[str, str]]
) -> FilteringBoundLogger:
    """Add names to each line that has a `group`, since Raft and storage know only that id."""

    def add_names(_logger: object, _method: str, event: EventDict) -> EventDict:
        return {**names_of(event["group"]), **event} if "group" in event else event

    naming: FilteringBoundLogger = structlog.wrap_logger(log, [add_names], _UNFILTERED).bind()
    return naming


def _as_argument(
    _logger: object, _method: str, event: EventDict
) -> tuple[tuple[EventDict], dict[str, Any]]:
    return (event,), {}


def _write_to(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()


def _json_processors() -> list[Processor]:
    return [
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.JSONRenderer(json.dumps, default=str, skipkeys=True),
    ]


def _text_processors(is_terminal: bool) -> list[Processor]:
    return [
        structlog.processors.TimeStamper(
            fmt="%H:%M:%S" if is_terminal else "iso", utc=not is_terminal
        ),
        _escape,
        structlog.dev.ConsoleRenderer(
            colors=is_terminal and not os.environ.get("NO_COLOR"),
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


class _Sink(NamedTuple):
    """One place that logs go to."""

    level: int
    processors: list[Processor]  # The last one returns the line.
    write: Callable[[str], object]


class _LineWriter:
    """Writes log lines and ignores errors, so a full disk or closed pipe cannot stop the node."""

    def __init__(self, sinks: list[_Sink]) -> None:
        self._sinks = sinks

    def write(self, event: EventDict) -> None:
        for sink in self._sinks:
            if _LEVELS[event["level"]] >= sink.level:
                line: Any = dict(event)
                for processor in sink.processors:
                    line = processor(self, event["level"], line)
                with contextlib.suppress(OSError, ValueError):
                    sink.write(line + "\n")

    debug = info = warning = error = critical = write


class _StructlogHandler(logging.Handler):
    """Passes records from the standard `logging` module to structlog."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        self._log.log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
