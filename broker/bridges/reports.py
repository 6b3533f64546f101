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


def event_of(report: BridgeReport) -> tuple[str, dict[str, object]]:
    """The key and the headers of RabbitMQ's event about a bridge that has reached this state."""
    key = report.key
    headers: dict[str, object] = {"vhost": key.vhost}
    if key.kind == "shovel":
        subject, failed, cause = "shovel.worker", "terminated", "reason"
        headers["name"] = key.name
    else:
        subject, failed, cause = "federation.link", "error", "error"
        headers |= {"type": key.kind, key.kind: key.name, "upstream": key.upstream}
        headers[f"upstream_{key.kind}"] = key.upstream_name
    if report.state == "stopped":
        return f"{subject}.removed", headers
    status = failed if report.state == "failed" else report.state
    headers |= {**report.details, "status": status, cause: report.reason or None}
    return f"{subject}.status", headers
