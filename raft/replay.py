"""Rebuilds a state machine from a stored log, without a replica."""

from raft.machine import MachineType, as_machine_error
from raft.sessions import ReplicatedState
from raft.turns import paced
from storage.log import ReplicaLog


async def replay(log: ReplicaLog, machine_type: MachineType) -> ReplicatedState:
    """Apply the whole log, because without a leader its commit index is unknown.

    Raises StorageError or MachineError.
    """
    state = ReplicatedState(machine_type.create(), machine_type.codec)
    with as_machine_error("replay its log"):
        if snapshot := log.read_snapshot():
            state.restore(snapshot)
        async for index in paced(range(state.index + 1, log.last_index + 1)):
            state.apply(log.entry(index))
    return state
