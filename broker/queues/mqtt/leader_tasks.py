"""What an MQTT store's leader does besides replicating: timers, routes, wills and relocation."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice

import trio

from broker.catalog.mqtt_routes import MqttStoreRecord
from broker.catalog.view import CatalogView
from broker.formats.mqtt import Publication
from broker.queues.leader_ticks import LeaderTicks
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.machine import MqttMachine
from broker.queues.mqtt.reader import MessageReader
from broker.queues.mqtt.route_updater import RouteUpdater
from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.machine import MachineType
from raft.replica import Replica

TICK_GAP_S = 0.002
WILLS_AT_ONCE = 100
RELOCATE_AFTER_S = 5  # Most messages are acknowledged long before.
RELOCATIONS_AT_ONCE = 32
POLL_S = 0.02

# Gives a will to the queues that are bound to the MQTT exchange.
ForwardWill = Callable[[MqttStoreRecord, Publication], Awaitable[None]]


class _LeaderTerm:
    """Runs the tasks of one term, each only while it has work."""

    def __init__(self, tasks: "MqttLeaderTasks", replica: Replica, machine: MqttMachine) -> None:
        self._tasks, self._replica, self._machine = tasks, replica, machine
        self._leadership = replica.leadership
        self._routes = RouteUpdater(replica, machine, tasks.catalog)
        self._running: set[str] = set()

    @property
    def _is_current(self) -> bool:
        return self._replica.leadership is self._leadership

    def review(self) -> None:
        machine = self._machine
        if self._routes.outdated:
            self._start("routes", self._routes.run)
        if machine.state.wills_to_forward:
            self._start("wills", self._forward_wills)
        if machine.messages.sparse:
            self._start("relocation", self._relocate)
        self._tasks.ticks.plan(self._replica)

    def _start(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            await work()
            self._running.remove(name)

        if name not in self._running:
            self._running.add(name)
            self._tasks.nursery.start_soon(run)

    async def _propose(self, operation: op.Operation, is_applied: Callable[[], bool]) -> None:
        if self._is_current:
            self._replica.propose_as_leader([operation])
            self._tasks.groups.wake(self._replica)
        while self._is_current and not is_applied():
            await trio.sleep(POLL_S)

    async def _forward_wills(self) -> None:
        tasks, wills, group = self._tasks, self._machine.state.wills_to_forward, self._replica.id
        while wills and self._is_current and (routes := tasks.catalog.now.mqtt_stores.get(group)):
            forwarded = []
            async with trio.open_nursery() as nursery:
                for message_id in list(islice(wills, WILLS_AT_ONCE)):
                    if will := tasks.reader.get(group, message_id):
                        publication = will[0].with_payloads([will[1]])
                        nursery.start_soon(tasks.forward_will, routes.record, publication)
                        forwarded.append(message_id)
            if forwarded:
                await self._propose(op.ForgetWills(forwarded), partial(_lacks, wills, forwarded[0]))
            else:
                await trio.sleep(POLL_S)

    async def _relocate(self) -> None:
        """Copy the remaining messages out of each block that has long been mostly unused."""
        replica, machine, groups = self._replica, self._machine, self._tasks.groups
        while machine.messages.sparse and self._is_current:
            due = list(machine.messages.sparse)
            await trio.sleep(RELOCATE_AFTER_S)
            for number, block in enumerate(due, 1):
                if not self._is_current:
                    return
                is_sparse = block in machine.messages.sparse
                if is_sparse and (runs := self._tasks.reader.read_block(replica.id, block)):
                    replica.propose_as_leader([op.Relocate(block, runs)])
                    groups.wake(replica)
                if groups.scheduler.turn.is_over() or not number % RELOCATIONS_AT_ONCE:
                    await self._wait_for_log()
            await self._wait_for_log()

    async def _wait_for_log(self) -> None:
        await trio.sleep(POLL_S)
        index = self._replica.log.last_index
        while self._is_current and self._replica.state.index < index:
            await trio.sleep(POLL_S)


def _lacks(wills: dict[int, None], message_id: int) -> bool:
    return message_id not in wills


class MqttLeaderTasks:
    """Starts the tasks of each MQTT store that this worker comes to lead."""

    machine_type = MachineType(
        MqttMachine,
        op.CODEC,
        message_operations=(op.Publish, op.Restore),
        refusal=op.RefusePublish(),
        prepare_forced=MqttMachine.forget_unreleased,
    )

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        reader: MessageReader,
        forward_will: ForwardWill,
        timers: Timers,
        nursery: trio.Nursery,
    ) -> None:
        self.groups, self.catalog, self.reader = groups, catalog, reader
        self.forward_will, self.nursery = forward_will, nursery
        self.ticks = LeaderTicks(groups, timers, op.Tick(), TICK_GAP_S)
        self._terms: dict[int, _LeaderTerm] = {}
        groups.on_deleted.append(self._forget)

    def _forget(self, group: int) -> None:
        if self._terms.pop(group, None):
            self.ticks.forget(group)

    def on_elected(self, replica: Replica) -> None:
        """After a recovery from one survivor, the catalog may be ahead of the store."""
        self._forget(replica.id)
        routes = self.catalog.now.mqtt_stores.get(replica.id)
        replica.propose_as_leader([op.RaiseRoutesVersion(routes.record.version if routes else 0)])

    def on_advanced(self, replica: Replica) -> None:
        machine = replica.machine
        assert isinstance(machine, MqttMachine)
        if not replica.is_established:
            machine.sessions.changed_filters.clear()
            self._forget(replica.id)
            return
        if replica.id not in self._terms:
            self._terms[replica.id] = _LeaderTerm(self, replica, machine)
        self._terms[replica.id].review()
