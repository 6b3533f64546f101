"""A queue's statistics, named as in the HTTP API."""

from msgspec.structs import asdict

from broker.queues.fifo.forwarding_backlogs import ForwardingBacklogs
from broker.queues.fifo.holders import Holders
from broker.queues.fifo.state import QueueState


def _transient(state: QueueState, holders: Holders) -> tuple[int, int]:
    """The number of messages that a restart would drop, and the bytes of their bodies."""
    if not state.rules.is_classic:
        return 0, 0
    ready, retries = state.ready, state.retries
    count = ready.transient_count + retries.transient_count + holders.transient_count
    return count, ready.transient_bytes + retries.transient_bytes + holders.transient_bytes


def figures_of(
    state: QueueState, holders: Holders, forwarding: ForwardingBacklogs
) -> dict[str, int]:
    ready, dead, totals = state.ready, state.dead, state.totals
    retries, delayed = state.retries, state.retries.count + state.delay_index.count
    unacked_count, unacked_bytes = holders.unacked_count, holders.unacked_bytes
    count = ready.count + unacked_count + delayed
    body_bytes = ready.body_bytes + unacked_bytes + retries.body_bytes
    transient_count, transient_bytes = _transient(state, holders)
    dead_bytes = dead.body_bytes + state.forwarding_bytes + forwarding.size_bytes
    return {
        "messages": count,
        "messages_persistent": count - transient_count,
        "messages_ready": ready.count,
        "messages_unacknowledged": unacked_count,
        "messages_delayed": delayed,
        "messages_dlx": dead.count + state.forwarding_count + forwarding.count,
        "message_bytes": body_bytes,
        "message_bytes_persistent": body_bytes - transient_bytes,
        "message_bytes_dlx": dead_bytes,
        "message_bytes_ready": ready.body_bytes,
        "message_bytes_unacknowledged": unacked_bytes,
        "consumers": len(holders.subscribers),
        **{f"total_{name}": total for name, total in asdict(totals).items()},
    }
