"""What the node that runs a bridge says of it."""

from typing import Literal

from msgspec import Struct

from broker.catalog.bridges import BridgeKey

# A `blocked` bridge's destination has an alarm. That of a `refused` one nacks its messages.
BridgeState = Literal["starting", "running", "blocked", "refused", "failed", "stopped"]


class BridgeReport(Struct, frozen=True):
    """A bridge's state and figures. It holds no password."""

    key: BridgeKey
    state: BridgeState
    since_ms: int
    reason: str = ""
    details: dict[str, str | bool] = {}  # Such as the URIs that it last connected to.
    forwarded: int = 0  # Since it was started on this node.
    pending: int = 0
    remaining: int | None = None  # Until it deletes itself.
    node: str | None = None
