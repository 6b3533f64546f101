"""The catalog's part for shovels and federation: their parameters, and which node runs each."""

from typing import Literal, assert_never

from msgspec import Struct
from msgspec.structs import replace

from broker.catalog.records import not_found

SHOVEL, UPSTREAM, UPSTREAM_SET = "shovel", "federation-upstream", "federation-upstream-set"
COMPONENTS = (SHOVEL, UPSTREAM, UPSTREAM_SET)


class BridgeParameter(Struct, frozen=True):
    """A shovel, an upstream or a set of upstreams, as it was defined."""

    vhost: str
    component: str
    name: str
    json: bytes
    is_stopped: bool
    serial: int  # A change keeps it, and a later parameter of the same name gets another.


class BridgeKey(Struct, frozen=True, order=True, array_like=True):
    """Names a shovel, or the link of a federated exchange or queue to one upstream."""

    vhost: str
    kind: Literal["shovel", "exchange", "queue"]
    name: str
    upstream: str = ""
    upstream_name: str = ""  # Of the exchange or the queue there.

    def __str__(self) -> str:
        if self.kind == "shovel":
            return f"shovel '{self.name}' in vhost '{self.vhost}'"
        what = f"{self.kind} '{self.name}' in vhost '{self.vhost}'"
        return f"the link of {what} to upstream '{self.upstream}'"


class StreamPosition(Struct, frozen=True):
    """Where a shovel resumes in a stream."""

    source: str  # The stream's vhost and name, and where the shovel was told to start.
    offset: int
    # The source's cluster counts as the same while either of these is.
    cluster_name: str = ""
    hosts: str = ""
    # The stream's, if its broker tells it. None stands for whichever stream has the name.
    identity: int | None = None


# Changes


class PutBridgeParameter(Struct, tag="PutBridgeParameter"):
    """Creates or replaces a parameter."""

    vhost: str
    component: str
    name: str
    json: bytes
    is_stopped: bool | None = None  # None keeps the state of one that exists, and starts a new one.


class DeleteBridgeParameter(Struct, tag="DeleteBridgeParameter"):
    """Deletes a parameter."""

    vhost: str
    component: str
    name: str
    only_if: BridgeParameter | None = None  # A finished shovel must not delete its successor.


class SetBridgeStopped(Struct, tag="SetBridgeStopped"):
    """Stops or starts a shovel, or all links to an upstream."""

    vhost: str
    component: str
    name: str
    is_stopped: bool


class ClaimBridge(Struct, tag="ClaimBridge"):
    """Makes the proposing node run a bridge, unless another node does."""

    key: BridgeKey


class ReleaseBridge(Struct, tag="ReleaseBridge"):
    """Says that the proposing node no longer runs a bridge."""

    key: BridgeKey


class StoreShovelPosition(Struct, tag="StoreShovelPosition"):
    """Records how far a shovel has moved a stream."""

    vhost: str
    name: str
    serial: int
    position: StreamPosition


class SetLinkClusterName(Struct, tag="SetLinkClusterName"):
    """Records whether an exchange's link may have a queue at its upstream under a cluster name."""

    key: BridgeKey
    cluster_name: str
    has_queue: bool


BridgeChange = (
    PutBridgeParameter
    | DeleteBridgeParameter
    | SetBridgeStopped
    | ClaimBridge
    | ReleaseBridge
    | StoreShovelPosition
    | SetLinkClusterName
)


class Bridges(Struct):
    """Holds the parameters, the node of each bridge, and what bridges remember between runs."""

    # By vhost, and then by component and name. No vhost's table is empty.
    parameters: dict[str, dict[tuple[str, str], BridgeParameter]] = {}
    nodes: dict[BridgeKey, str] = {}
    positions: dict[int, StreamPosition] = {}  # By the serial of the shovel.
    serials: int = 0
    link_cluster_names: dict[BridgeKey, list[str]] = {}  # Oldest first. No list is empty.

    def find(self, vhost: str, component: str, name: str) -> BridgeParameter | None:
        return self.parameters.get(vhost, {}).get((component, name))

    def of_vhost(self, vhost: str) -> list[BridgeParameter]:
        return list(self.parameters.get(vhost, {}).values())

    def make(self, node: str, change: BridgeChange) -> bool:
        """Make a change that `node` asked for. The caller has checked that its vhost exists."""
        match change:
            case PutBridgeParameter():
                return self._put(change)
            case DeleteBridgeParameter(vhost, component, name, only_if):
                found = self.find(vhost, component, name)
                if found is None or only_if not in (None, found):
                    return False
                self._delete(found)
                return True
            case SetBridgeStopped(vhost, component, name, is_stopped):
                if (found := self.find(vhost, component, name)) is None:
                    raise not_found(component, name, vhost)
                self.parameters[vhost][component, name] = replace(found, is_stopped=is_stopped)
                return found.is_stopped != is_stopped
            case ClaimBridge(key):
                return self.nodes.setdefault(key, node) == node
            case ReleaseBridge(key):
                return self.nodes.get(key) == node and self.nodes.pop(key) is not None
            case StoreShovelPosition(vhost, name, serial, position):
                found = self.find(vhost, SHOVEL, name)
                if is_current := found is not None and found.serial == serial:
                    self.positions[serial] = position
                return is_current
            case SetLinkClusterName():
                return self._set_cluster_name(change)
        assert_never(change)

    def _set_cluster_name(self, change: SetLinkClusterName) -> bool:
        key = change.key
        if self.find(key.vhost, UPSTREAM, key.upstream) is None:
            return False
        names = [n for n in self.link_cluster_names.pop(key, []) if n != change.cluster_name]
        if names := names + [change.cluster_name] * change.has_queue:
            self.link_cluster_names[key] = names
        return True

    def _put(self, change: PutBridgeParameter) -> bool:
        place = change.vhost, change.component, change.name
        former = self.find(*place)
        self.serials += former is None
        was_stopped, serial = (
            (former.is_stopped, former.serial) if former else (False, self.serials)
        )
        is_stopped = was_stopped if change.is_stopped is None else change.is_stopped
        parameter = BridgeParameter(*place, change.json, is_stopped, serial)
        self.parameters.setdefault(change.vhost, {})[change.component, change.name] = parameter
        return former is None

    def _delete(self, parameter: BridgeParameter) -> None:
        self.positions.pop(parameter.serial, None)
        if parameter.component == UPSTREAM:
            self.link_cluster_names = {
                key: names
                for key, names in self.link_cluster_names.items()
                if (key.vhost, key.upstream) != (parameter.vhost, parameter.name)
            }
        del self.parameters[parameter.vhost][parameter.component, parameter.name]
        if not self.parameters[parameter.vhost]:
            del self.parameters[parameter.vhost]

    def delete_vhost(self, vhost: str) -> None:
        for parameter in self.of_vhost(vhost):
            self._delete(parameter)

    def abandon(self, node: str) -> None:
        """Free the bridges of a node that has restarted or been unreachable for too long."""
        self.nodes = {key: its for key, its in self.nodes.items() if its != node}
