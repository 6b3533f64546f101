"""Limits on the connections and channels of a node, a virtual host or a user."""

from collections import Counter
from dataclasses import dataclass

from broker.catalog.records import ConnectionId
from broker.catalog.view import CatalogView
from broker.core.counters import ChurnCounts
from broker.model.errors import NotAllowedError
from broker.model.node_limits import NodeLimits
from cluster.interface import Peers, Procedure, Signal

COUNT_TIMEOUT_S = 0.5  # A node that does not answer is counted as having no connections.

COUNT_CONNECTIONS = Procedure("count-connections", list[str], list[int])
LIMITED_CHANNELS = Signal("limited-channels", dict[str, int])  # By user, within one node.
WORKER_TOTALS = Signal("worker-totals", list[int])  # Its connections and its channels.


@dataclass
class _Admitted:
    """An open connection, and how many channels it has."""

    vhost: str
    user: str
    channels: int = 0


class ConnectionLimits:
    """Counts this worker's connections and channels, and refuses those above a limit."""

    def __init__(
        self, peers: Peers, catalog: CatalogView, churn: ChurnCounts, of_node: NodeLimits
    ) -> None:
        self.of_node = of_node
        self.connections_by_vhost: Counter[str] = Counter()
        self.channels_by_vhost: Counter[str] = Counter()
        self._peers, self._catalog, self._churn = peers, catalog, churn
        self._admitted: dict[ConnectionId, _Admitted] = {}
        self._connections_by_user: Counter[str] = Counter()
        self._channels_by_user: Counter[str] = Counter()
        self._sibling_channels: dict[str, dict[str, int]] = {}
        self._shared_channels: dict[str, int] = {}
        self._channels = 0
        self._sibling_totals: dict[str, list[int]] = {}
        peers.serve(COUNT_CONNECTIONS, self._count)
        if peers.siblings:
            peers.listen(LIMITED_CHANNELS, self._sibling_channels.__setitem__)
            peers.listen(WORKER_TOTALS, self._sibling_totals.__setitem__)
            catalog.on_change.append(self._share_channel_counts)

    async def admit(self, connection: ConnectionId, vhost: str, user: str) -> None:
        """Raises NotAllowedError past a limit. `release` must follow, whatever happens.

        It is counted before others are, so that two at once cannot both take the last place.
        """
        self._admitted[connection] = _Admitted(vhost, user)
        self._churn.connections_opened += 1
        _add(self.connections_by_vhost, vhost, 1)
        _add(self._connections_by_user, user, 1)
        self._share_totals()
        most, others = self.of_node.connections, self._sibling_totals.values()
        if most is not None and sum((count for count, _ in others), len(self._admitted)) > most:
            raise NotAllowedError(f"connection refused: node connection limit ({most}) is reached")
        records = self._catalog.now.vhost(vhost).record, self._catalog.now.users.get(user)
        limits = [record.limits.get("max-connections") if record else None for record in records]
        if limits == [None, None]:
            return
        answers = await self._peers.call_all(COUNT_CONNECTIONS, [vhost, user], COUNT_TIMEOUT_S)
        for index, (limit, kind) in enumerate(zip(limits, ("vhost", "user"), strict=True)):
            if limit is not None and sum(answer[index] for answer in answers.values()) > limit:
                raise NotAllowedError(
                    f"access to vhost '{vhost}' refused for user '{user}': "
                    f"{kind} connection limit ({limit}) is reached"
                )

    def release(self, connection: ConnectionId) -> None:
        if admitted := self._admitted.pop(connection, None):
            self._churn.connections_closed += 1
            self._count_channels(admitted, -admitted.channels)
            _add(self.connections_by_vhost, admitted.vhost, -1)
            _add(self._connections_by_user, admitted.user, -1)

    def open_channel(self, connection: ConnectionId) -> None:
        """Channels are counted on this node alone, so that opening one stays cheap."""
        admitted = self._admitted[connection]
        limit = self._channel_limit(admitted.user)
        if limit is not None and self._channels_on_node(admitted.user) >= limit:
            raise NotAllowedError(
                f"number of channels opened for user '{admitted.user}' has reached "
                f"the maximum allowed user limit of ({limit})"
            )
        most, others = self.of_node.channels, self._sibling_totals.values()
        if most is not None and sum((count for _, count in others), self._channels) >= most:
            raise NotAllowedError(
                f"number of channels opened on node '{self._peers.node}' has reached "
                f"the maximum allowed limit of ({most})"
            )
        self._count_channels(admitted, 1)

    def close_channel(self, connection: ConnectionId) -> None:
        self._count_channels(self._admitted[connection], -1)

    def _count_channels(self, admitted: _Admitted, change: int) -> None:
        admitted.channels += change
        self._channels += change
        self._share_totals()
        self._churn.channels_opened += max(0, change)
        self._churn.channels_closed += max(0, -change)
        _add(self.channels_by_vhost, admitted.vhost, change)
        _add(self._channels_by_user, admitted.user, change)
        if self._peers.siblings and self._channel_limit(admitted.user) is not None:
            self._share_channel_counts()

    def _share_totals(self) -> None:
        if self.of_node.connections is not None or self.of_node.channels is not None:
            for sibling in self._peers.siblings:
                self._peers.tell(sibling, WORKER_TOTALS, [len(self._admitted), self._channels])

    def _channel_limit(self, user: str) -> int | None:
        record = self._catalog.now.users.get(user)
        return record.limits.get("max-channels") if record else None

    def _channels_on_node(self, user: str) -> int:
        elsewhere = (counts.get(user, 0) for counts in self._sibling_channels.values())
        return sum(elsewhere, self._channels_by_user[user])

    def _share_channel_counts(self) -> None:
        """Tell the node's other workers how many channels each user with a limit has here."""
        counts = self._channels_by_user.items()
        limited = {user: count for user, count in counts if self._channel_limit(user) is not None}
        if limited != self._shared_channels:
            self._shared_channels = limited
            for sibling in self._peers.siblings:
                self._peers.tell(sibling, LIMITED_CHANNELS, limited)

    async def _count(self, names: list[str]) -> list[int]:
        vhost, user = names
        return [self.connections_by_vhost[vhost], self._connections_by_user[user]]


def _add(counts: Counter[str], name: str, change: int) -> None:
    counts[name] += change
    if not counts[name]:
        del counts[name]
