"""The settings that an operator can change while a node runs."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from broker.core.flow_control import FlowControl
from broker.model.errors import UnavailableError
from cluster.interface import Peers, Procedure
from raft.workers import node_of

TIMEOUT_S = 5

Size = Annotated[int, Meta(ge=0, le=1 << 62)]


class SettingsChange(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """New values for a whole node. A relative one is a multiple of the machine's memory."""

    log_level: Literal["debug", "info", "warning", "error", "critical", "none"] | None = None
    memory_limit_bytes: Size | None = None
    memory_limit_relative: Annotated[float, Meta(ge=0, le=1)] | None = None
    disk_free_limit_bytes: Size | None = None
    disk_free_limit_relative: Annotated[float, Meta(ge=0, le=1000)] | None = None

    def __post_init__(self) -> None:
        for limit in ("memory_limit", "disk_free_limit"):
            if None not in (getattr(self, f"{limit}_bytes"), getattr(self, f"{limit}_relative")):
                raise ValueError(f"give {limit}_bytes or {limit}_relative, and not both")


class CurrentSettings(Struct):
    """The values in force on a node."""

    log_level: str
    memory_limit_bytes: int
    disk_free_limit_bytes: int


CHANGE_SETTINGS = Procedure("change-settings", SettingsChange, CurrentSettings)


class RuntimeSettings:
    """Changes a node's log level and alarm limits on all of its workers, until its next start."""

    def __init__(
        self, peers: Peers, flow: FlowControl, log_level: str, set_log_level: Callable[[str], None]
    ) -> None:
        self._peers, self._flow = peers, flow
        self._log_level, self._set_log_level = log_level, set_log_level
        peers.serve(CHANGE_SETTINGS, self._change_own)

    async def change(self, node: str, change: SettingsChange) -> CurrentSettings:
        workers = [worker for worker in self._peers.workers() if node_of(worker) == node]
        answers = await self._peers.call_all(CHANGE_SETTINGS, change, TIMEOUT_S, workers)
        if node not in answers or len(answers) < len(workers):
            raise UnavailableError(f"node '{node}' is down, silent or runs an older release")
        return answers[node]

    async def _change_own(self, change: SettingsChange) -> CurrentSettings:
        flow, memory, workers = self._flow, self._flow.memory, 1 + len(self._peers.siblings)

        def in_bytes(absolute: int | None, relative: float | None) -> int | None:
            return absolute if relative is None else int(relative * memory.machine_bytes * workers)

        if change.log_level:
            self._set_log_level(change.log_level)
            self._log_level = change.log_level
        memory_bytes = in_bytes(change.memory_limit_bytes, change.memory_limit_relative)
        if memory_bytes is not None:
            memory.limit_bytes = memory_bytes // workers
        disk_bytes = in_bytes(change.disk_free_limit_bytes, change.disk_free_limit_relative)
        if disk_bytes is not None:
            flow.disk_free_limit_bytes = disk_bytes
        flow.check()
        return CurrentSettings(
            self._log_level, memory.limit_bytes * workers, flow.disk_free_limit_bytes
        )
