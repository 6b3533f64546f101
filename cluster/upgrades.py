"""Holding back a new machine version, so that the operator can still return to the old release.

The cluster uses the lowest version that its nodes have registered, and never lowers it. A node
holds the upgrade by registering the first version in place of its newest one.
"""

from collections.abc import Awaitable, Callable

from cluster.messenger import PeerMessenger, Procedure
from cluster.registry import RefusedError, Registry
from raft.machine import FIRST_VERSION, MACHINE_VERSION

ASK_TIMEOUT_S = 2.0
REGISTER_TIMEOUT_S = 10.0

SUPPORTED_VERSION = Procedure("supported-version", bool, int)
RELEASE_HOLD = Procedure("release-upgrade-hold", bool, bool)


class UpgradeHold:
    """Decides which machine version this node registers, and ends the hold on all nodes."""

    def __init__(
        self,
        messenger: PeerMessenger,
        registry: Callable[[], Registry],
        register_again: Callable[[], Awaitable[None]],
        is_holding: bool,
    ) -> None:
        self.supported_version = MACHINE_VERSION
        self._messenger, self._registry = messenger, registry
        self._register_again, self._is_holding = register_again, is_holding
        messenger.serve(SUPPORTED_VERSION, self._tell_supported_version)
        messenger.serve(RELEASE_HOLD, self._release)

    @property
    def offered_version(self) -> int:
        return FIRST_VERSION if self._is_holding else self.supported_version

    async def finalize(self) -> None:
        """Switch to this release's version. Raises RefusedError unless every node can follow."""
        if self._registry().state.version >= self.supported_version:
            return
        versions = await self._messenger.call_all(SUPPORTED_VERSION, True, ASK_TIMEOUT_S)
        nodes = list(self._registry().nodes)
        if lagging := [name for name in nodes if versions.get(name, 0) < self.supported_version]:
            raise RefusedError(
                f"these nodes are down, or still run an older release: {', '.join(lagging)}"
            )
        released = await self._messenger.call_all(RELEASE_HOLD, True, REGISTER_TIMEOUT_S)
        if silent := [name for name in nodes if not released.get(name)]:
            raise RefusedError(f"these nodes did not answer, so try again: {', '.join(silent)}")

    async def _tell_supported_version(self, _: bool) -> int:
        return self.supported_version

    async def _release(self, _: bool) -> bool:
        self._is_holding = False
        try:
            await self._register_again()
        except RefusedError:
            return False
        return True
