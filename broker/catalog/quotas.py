"""Limits on the connections of a virtual host or a user, and on a user's channels."""

from collections import Counter
from collections.abc import Sized
from typing import NamedTuple

from broker.amqp.errors import AmqpError, Reply
from broker.catalog.catalog import Catalog
from broker.catalog.records import Owner
from cluster.cluster import Cluster
from cluster.messenger import Procedure

COUNT_TIMEOUT_S = 0.5  # A node that does not answer is counted as having no connections.

COUNT_CONNECTIONS = Procedure("count-connections", list[str], list[int])


class _Admitted(NamedTuple):
    vhost: str
    user: str


class Quotas:
    def __init__(self, cluster: Cluster[Catalog]) -> None:
        self._cluster = cluster
        self._admitted: dict[Owner, _Admitted] = {}
        self._by_vhost: Counter[str] = Counter()
        self._channels_by_user: dict[str, dict[Owner, Sized]] = {}
        cluster.messenger.serve(COUNT_CONNECTIONS, self._count)

    async def admit(self, connection: Owner, vhost: str, user: str, channels: Sized) -> None:
        """Raises AmqpError past a limit. `release` must follow, whatever happens.

        It is counted before others are, so that two at once cannot both take the last place.
        """
        self._admitted[connection] = _Admitted(vhost, user)
        self._by_vhost[vhost] += 1
        self._channels_by_user.setdefault(user, {})[connection] = channels
        catalog = self._cluster.catalog
        holders = catalog.vhost(vhost).record, catalog.user(user)
        limits = [holder.limits.get("max-connections") for holder in holders]
        if limits == [None, None]:
            return
        call_all = self._cluster.messenger.call_all
        answers = (await call_all(COUNT_CONNECTIONS, [vhost, user], COUNT_TIMEOUT_S)).values()
        for index, (limit, kind) in enumerate(zip(limits, ("vhost", "user"), strict=True)):
            if limit is not None and sum(answer[index] for answer in answers) > limit:
                self.release(connection)
                raise AmqpError(
                    Reply.NOT_ALLOWED,
                    f"access to vhost '{vhost}' refused for user '{user}': "
                    f"{kind} connection limit ({limit}) is reached",
                )

    def release(self, connection: Owner) -> None:
        if admitted := self._admitted.pop(connection, None):
            self._by_vhost[admitted.vhost] -= 1
            if not self._by_vhost[admitted.vhost]:
                del self._by_vhost[admitted.vhost]
            del self._channels_by_user[admitted.user][connection]
            if not self._channels_by_user[admitted.user]:
                del self._channels_by_user[admitted.user]

    def require_room_for_channel(self, user: str) -> None:
        """Channels are counted on this node alone, so that opening one stays cheap."""
        record = self._cluster.catalog.users.get(user)
        limit = record.limits.get("max-channels") if record else None
        connections = self._channels_by_user.get(user, {})
        if limit is not None and sum(map(len, connections.values())) >= limit:
            raise AmqpError(
                Reply.NOT_ALLOWED,
                f"number of channels opened for user '{user}' has reached "
                f"the maximum allowed user limit of ({limit})",
            )

    async def _count(self, names: list[str]) -> list[int]:
        vhost, user = names
        return [self._by_vhost[vhost], len(self._channels_by_user.get(user, ()))]
