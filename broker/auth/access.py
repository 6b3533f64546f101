"""What one user may do in one virtual host. A change of permissions takes effect at once."""

from typing import Literal

import regex

from broker.catalog.records import alternate_of, describe
from broker.catalog.view import CatalogView
from broker.formats.address import split_address
from broker.model.errors import AccessRefusedError, BrokerError, ForcedCloseError, NotAllowedError

CACHED_GRANTS = 1000

Right = Literal["configure", "write", "read"]
ResourceKind = Literal["queue", "exchange"]


class AccessControl:
    """Checks one user's rights in one vhost. Refusals have the same text as RabbitMQ's."""

    def __init__(self, catalog: CatalogView, user: str, vhost: str) -> None:
        self.user, self.vhost = user, vhost
        self._catalog = catalog
        self._version = -1
        self._granted: set[tuple[str, str]] = set()
        self._addresses: set[bytes] = set()

    def require_vhost(self) -> None:
        vhost = self._catalog.now.vhosts.get(self.vhost)
        if vhost is None:
            raise NotAllowedError(f"vhost {self.vhost} not found")
        if self.user not in vhost.permissions:
            detail = f"access to vhost '{self.vhost}' refused for user '{self.user}'"
            raise NotAllowedError(detail)

    def revocation(self) -> BrokerError | None:
        """Why a connection with this access must now be closed, if it must."""
        now = self._catalog.now
        if self.vhost not in now.vhosts:
            return ForcedCloseError(f"vhost '{self.vhost}' is deleted")
        if self.user not in now.users:
            return ForcedCloseError(f"user '{self.user}' is deleted")
        if self.user not in now.vhosts[self.vhost].permissions:
            detail = f"user '{self.user}' has lost access to vhost '{self.vhost}'"
            return ForcedCloseError(detail)
        return None

    def require(self, right: Right, kind: ResourceKind, name: str) -> None:
        self._refresh()
        name = name or "amq.default"
        if (right, name) in self._granted:
            return
        vhost = self._catalog.now.vhosts.get(self.vhost)
        permission = vhost.permissions.get(self.user) if vhost else None
        if permission is None or not self._matches(getattr(permission, right), name):
            raise self._refused(f"{right} access to {describe(kind, name, self.vhost)}")
        if len(self._granted) >= CACHED_GRANTS:
            self._granted.clear()
        self._granted.add((right, name))

    def allows(self, right: Right, kind: ResourceKind, name: str) -> bool:
        try:
            self.require(right, kind, name)
        except AccessRefusedError:
            return False
        return True

    def require_any(self, kind: ResourceKind, name: str) -> None:
        """Any right lets a user learn whether the resource exists."""
        if not (self.allows("read", kind, name) or self.allows("write", kind, name)):
            self.require("configure", kind, name)

    def require_topic(self, right: Literal["write", "read"], exchange: str, key: str) -> None:
        """Only topic exchanges for which the user has a topic permission are restricted."""
        vhost = self._catalog.now.vhosts.get(self.vhost)
        permission = vhost.topic_permissions.get((self.user, exchange)) if vhost else None
        if vhost is None or permission is None:
            return
        if exchange in vhost.exchanges and vhost.exchanges[exchange].record.type != "topic":
            return
        text = getattr(permission, right).replace("{username}", regex.escape(self.user))
        if not self._matches(text.replace("{vhost}", regex.escape(self.vhost)), key):
            where = describe("exchange", exchange, self.vhost)
            raise self._refused(f"{right} access to topic '{key}' in {where}")

    def require_publish(self, address: bytes) -> None:
        """Write access to the exchange and the topic of a message's address."""
        self._refresh()
        if address in self._addresses:
            return
        exchange, key = split_address(address)
        self.require("write", "exchange", exchange)
        self.require_topic("write", exchange, key)
        if len(self._addresses) >= CACHED_GRANTS:
            self._addresses.clear()
        self._addresses.add(address)

    def require_binding(self, source: str, kind: ResourceKind, destination: str, key: str) -> None:
        """Check the rights that are needed to bind or to unbind."""
        self.require("write", kind, destination)
        self.require("read", "exchange", source)
        self.require_topic("read", source, key)

    def require_onward(self, kind: ResourceKind, name: str, arguments: dict[str, object]) -> None:
        """Dead-lettering and alternate exchanges move messages, so creating one needs rights."""
        onward = (
            arguments.get("x-dead-letter-exchange") if kind == "queue" else alternate_of(arguments)
        )
        if isinstance(onward, str):
            self.require("read", kind, name)
            self.require("write", "exchange", onward)

    def _refresh(self) -> None:
        if (version := self._catalog.now.access_version) != self._version:
            self._version = version
            self._granted.clear()
            self._addresses.clear()

    def _matches(self, text: str, name: str) -> bool:
        """An empty pattern grants nothing, and neither does one that times out."""
        return bool(text and self._catalog.pattern(text).search(name))

    def _refused(self, what: str) -> BrokerError:
        return AccessRefusedError(f"{what} refused for user '{self.user}'")


class OperatorAccess(AccessControl):
    """Grants every right to the local operator, who could change the node's files anyway."""

    def require_vhost(self) -> None:
        self._catalog.now.vhost(self.vhost)

    def require(self, right: Right, kind: ResourceKind, name: str) -> None:
        """Refuse nothing."""

    def require_topic(self, right: Literal["write", "read"], exchange: str, key: str) -> None:
        """Refuse nothing."""
