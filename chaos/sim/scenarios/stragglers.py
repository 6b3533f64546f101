"""Messages that outlive the rest of their log entry, and so are relocated amid the faults."""

from collections.abc import Sequence

import trio

from broker.queues.fifo.operations import Relocate
from chaos.sim.nemesis import Nemesis
from chaos.sim.scenario import Scenario
from chaos.workloads.stragglers import Stragglers
from raft.replica import Replica

_QUEUE = "stragglers"
_LONGEST_WAIT_S = 12


def _signal_relocations(replica: Replica, proposed: trio.Event) -> None:
    propose = replica.propose_as_leader

    def signal_and_propose(
        operations: Sequence[object] = (), abandoned: dict[str, int] | None = None
    ) -> None:
        if any(isinstance(operation, Relocate) for operation in operations):
            proposed.set()
        propose(operations, abandoned)

    vars(replica)["propose_as_leader"] = signal_and_propose


async def kill_during_a_relocation(nemesis: Nemesis) -> None:
    cluster, proposed = nemesis.cluster, trio.Event()
    for node in cluster.nodes:
        for replica in node.groups.values() if node.is_ready else ():
            _signal_relocations(replica, proposed)
    with trio.move_on_after(_LONGEST_WAIT_S):
        await proposed.wait()
        await nemesis.sleep_part_of_a_commit()
        victim = nemesis.victim()
        cluster.timeline.note(victim.name, "is killed during a relocation")
        nemesis.random.choice((victim.crash, victim.cut_power))()


SCENARIO = Scenario(lambda cluster: [Stragglers(_QUEUE)], faults=[kill_during_a_relocation])
