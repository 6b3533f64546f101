"""Makes this node's replicas, and the groups that it leads, match the registry.

Every step is idempotent and follows from stored state alone, so any crash resumes.
"""

from collections.abc import Iterable
from random import Random

from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.identity import new_id
from cluster.membership import Member, next_configuration
from cluster.registry import METADATA_GROUP, GroupRecord, Registry
from raft.config import Configuration
from raft.group import Group, Label
from raft.host import Host
from raft.leadership import Leadership
from storage.errors import DamageError
from storage.log import ReplicaLog
from storage.store import Store


class Reconciler:
    def __init__(
        self, host: Host, store: Store, spool: Store, random: Random, log: FilteringBoundLogger
    ) -> None:
        self.failures: dict[int, Exception] = {}  # Of the replicas that have been stopped.
        self._host, self._store, self._spool = host, store, spool
        self._random, self._log = random, log
        self._metadata = host.switchboard.client(METADATA_GROUP, metadata.CODEC)
        self._retiring: set[tuple[int, str]] = set()

    def known_groups(self, registry: Registry) -> Iterable[int]:
        clients = self._host.switchboard.clients
        return {**registry.groups, **self._store.logs, **self._spool.logs, **clients}

    def reconcile(self, registry: Registry, group_id: int, node_id: int) -> None:
        """`registry` must be no older than any that this node acted on, in any boot."""
        record = registry.groups.get(group_id)
        if record is None:
            if registry.is_deleted(group_id):
                self._host.switchboard.forget(group_id)
                self._delete(group_id)
        elif record.lost:
            self._host.switchboard.forget(group_id)
        elif not record.is_held_by(self._host.node):
            self._delete(group_id)
        elif isinstance(failure := self.failures.get(group_id), DamageError):
            self._recover(record, failure)
        elif group := self._host.groups.get(group_id):
            self._host.touch(group)
        elif group_id not in self.failures:
            self._host.start(self.create(record, node_id))

    def create(self, record: GroupRecord, node_id: int) -> ReplicaLog:
        """Only a founder's first replica has a vote from the start. Any other must earn it."""
        node = self._host.node
        if record.founders.get(node) != node_id or node in record.retired:
            return self._create_newcomer(record.id, record.kind)
        label = msgpack.encode(Label(record.kind, Configuration(record.founders)))
        return (self._store if record.durable else self._spool).create(record.id, node_id, label)

    def _create_newcomer(self, group_id: int, kind: str) -> ReplicaLog:
        label = msgpack.encode(Label(kind, Configuration()))
        return self._store.create(group_id, new_id(self._random), label)

    def _delete(self, group_id: int) -> None:
        self._host.stop(group_id)
        self.failures.pop(group_id, None)
        for store in (self._store, self._spool):
            if group_id in store.logs:
                store.delete(group_id)

    def _recover(self, record: GroupRecord, damage: DamageError) -> None:
        if len(record.nodes) + len(record.leaving) > 1:
            self.rebuild(record.id, record.kind)
        else:
            self._log.error("the only copy is damaged", group=record.id, cause=str(damage))
            self._metadata.submit(metadata.LoseGroup(record.id, str(damage)))

    def rebuild(self, group_id: int, kind: str) -> None:
        """Keep a damaged replica's files aside, and copy the group anew from its other members."""
        self._log.warning("rebuilding a damaged replica from its peers", group=group_id)
        del self.failures[group_id]
        self._store.set_aside(group_id)
        self._host.start(self._create_newcomer(group_id, kind))

    # As leader

    def steer(self, registry: Registry, group: Group, office: Leadership) -> None:
        record, core = registry.groups.get(group.id), group.core
        if record is None or self._is_settled(record, core.config, office):
            return
        if not core.may_reconfigure:
            return
        members = self._members(registry, group, office)
        config = next_configuration(core.config, record, members, core.node)
        if config is None:
            for node in record.leaving:
                if node not in members:
                    self._retire(group.id, node)
        elif core.node not in config.voters:
            self._host.hand_over(group)
        else:
            core.reconfigure(config)
            self._host.touch(group)
            voters, non_voters = list(config.voters), list(config.non_voters)
            self._log.info("members changed", group=group.id, voters=voters, non_voters=non_voters)

    @staticmethod
    def _is_settled(record: GroupRecord, config: Configuration, office: Leadership) -> bool:
        if record.leaving or len(config.voters) != record.voters:
            return False
        for node, progress in office.followers.items():
            incarnation = progress.incarnation
            if node not in record.nodes or config.voters.get(node, incarnation) != incarnation:
                return False
        return len(office.followers) + 1 == len(record.nodes) and office.node in record.nodes

    @staticmethod
    def _members(registry: Registry, group: Group, office: Leadership) -> dict[str, Member]:
        def zone(node: str) -> str:
            return registry.nodes[node].zone if node in registry.nodes else ""

        members = {office.node: Member(group.log.incarnation, zone(office.node), True, True)}
        for node, progress in office.followers.items():
            is_responsive = office.is_responsive(node)
            is_current = progress.synced_index >= office.first_index
            is_caught_up = is_current and office.is_streaming(node, group.core.commit_index)
            members[node] = Member(
                progress.incarnation, zone(node), is_responsive, is_responsive and is_caught_up
            )
        return members

    def _retire(self, group_id: int, node: str) -> None:
        if (key := (group_id, node)) not in self._retiring:
            self._retiring.add(key)
            retire = metadata.RetireReplica(group_id, node)
            self._metadata.submit(retire, lambda _: self._retiring.discard(key))
