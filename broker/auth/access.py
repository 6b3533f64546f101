"""What one user may do in one virtual host. A change of permissions takes effect at once."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from broker.auth.credentials import BackendError, Principal
from broker.auth.options import INTERNAL
from broker.auth.rights import (
    AllRights,
    CatalogRights,
    Question,
    ResourceKind,
    ResourceQuestion,
    Right,
    Rights,
    TopicQuestion,
    TopicRight,
    VHostQuestion,
)
from broker.catalog.records import alternate_of, describe
from broker.catalog.view import CatalogView
from broker.formats.address import split_address
from broker.model.errors import (
    AccessRefusedError,
    BrokerError,
    ForcedCloseError,
    ImpersonationError,
    NotAllowedError,
)

CACHED_GRANTS = 1000
MOST_QUESTIONS = 100  # That one request may put to a backend, as a message's CC keys do.

T = TypeVar("T")


class UnansweredError(AccessRefusedError):
    """A backend must be asked first. It is a refusal, so a caller that cannot wait stays safe."""

    def __init__(self, question: Question, detail: str) -> None:
        super().__init__(detail)
        self.question = question


class BackendUnavailableError(AccessRefusedError):
    """A right is refused only because the backend does not answer."""


def rights_of(principal: Principal, catalog: CatalogView) -> Rights:
    if principal.is_operator:
        return AllRights()
    return principal.rights or CatalogRights(catalog, principal.name, principal.origin.details)


class AccessControl:
    """Checks one user's rights in one vhost. Refusals have the same text as RabbitMQ's.

    The `check` methods wait for a backend if they must. The `require` methods are for the path of
    a publish, which cannot wait: they raise UnansweredError instead.
    """

    def __init__(self, catalog: CatalogView, principal: Principal, vhost: str) -> None:
        self.principal, self.user, self.vhost = principal, principal.name, vhost
        self._catalog, self._rights = catalog, rights_of(principal, catalog)
        self._version = catalog.now.access_version
        self._granted: set[Question] = set()
        self._addresses: set[bytes] = set()
        self._granted_before: set[Question] = set()  # These hold while a backend does not answer.
        # The catalog's permissions imply access to the vhost, but a backend's answers do not.
        self._must_enter = principal.rights is not None

    # The login

    def replace_principal(self, principal: Principal) -> None:
        """The caller has checked that it may use the vhost."""
        self.principal = principal
        self._replace_rights(rights_of(principal, self._catalog))

    def withdraw_rights(self) -> None:
        self._replace_rights(Rights())

    def _replace_rights(self, rights: Rights) -> None:
        self._rights = rights
        self.forget_answers()
        self._granted_before.clear()

    def forget_answers(self) -> None:
        if self.principal.rights is not None:
            fits = len(self._granted_before) + len(self._granted) <= CACHED_GRANTS
            self._granted_before = self._granted | (self._granted_before if fits else set())
        self._granted.clear()
        self._addresses.clear()

    def revocation(self) -> BrokerError | None:
        """Why a connection with this access must now be closed, if it must."""
        now, principal = self._catalog.now, self.principal
        if self.vhost not in now.vhosts:
            return ForcedCloseError(f"vhost '{self.vhost}' is deleted")
        if principal.is_operator:
            return None
        is_listed = INTERNAL in (principal.login_backend, principal.rights_backend)
        if is_listed and self.user not in now.users:
            return ForcedCloseError(f"user '{self.user}' is deleted")
        if principal.rights is None and self.user not in now.vhosts[self.vhost].permissions:
            detail = f"user '{self.user}' has lost access to vhost '{self.vhost}'"
            return ForcedCloseError(detail)
        return None

    # Checks that may wait

    async def check_vhost(self) -> None:
        """Raises NotAllowedError."""
        try:
            if self.vhost in self._catalog.now.vhosts:
                await self._check(VHostQuestion(self.vhost))
                self._must_enter = False
        except AccessRefusedError as error:
            raise NotAllowedError(error.detail) from None
        if self.vhost not in self._catalog.now.vhosts:
            raise NotAllowedError(f"vhost {self.vhost} not found")

    async def may_still_enter(self) -> bool:
        """Raises BackendUnavailableError."""
        return await self._answer(VHostQuestion(self.vhost))

    async def check(self, right: Right, kind: ResourceKind, name: str) -> None:
        await self._check(self._about(right, kind, name))

    async def allows(self, right: Right, kind: ResourceKind, name: str) -> bool:
        """Raises BackendUnavailableError."""
        return await self._answer(self._about(right, kind, name))

    async def check_any(self, kind: ResourceKind, name: str) -> None:
        """Any right lets a user learn whether the resource exists."""
        if not (await self.allows("read", kind, name) or await self.allows("write", kind, name)):
            await self.check("configure", kind, name)

    async def check_topic(self, right: TopicRight, exchange: str, key: str) -> None:
        if self.principal.rights is not None and self._type_of(exchange) is None:
            await self._catalog.refresh()
        await self.with_answers(partial(self.require_topic, right, exchange, key))

    async def check_publish(self, address: bytes) -> None:
        await self.with_answers(partial(self.require_publish, address))

    async def check_binding(
        self, source: str, kind: ResourceKind, destination: str, key: str
    ) -> None:
        """Check the rights that are needed to bind or to unbind."""
        await self.check("write", kind, destination)
        await self.check("read", "exchange", source)
        await self.check_topic("read", source, key)

    async def check_onward(
        self, kind: ResourceKind, name: str, arguments: dict[str, object]
    ) -> None:
        """Dead-lettering and alternate exchanges move messages, so creating one needs rights."""
        onward = (
            arguments.get("x-dead-letter-exchange") if kind == "queue" else alternate_of(arguments)
        )
        if isinstance(onward, str):
            await self.check("read", kind, name)
            await self.check("write", "exchange", onward)

    async def with_answers(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which uses the `require` methods, until no answer is missing."""
        for _ in range(MOST_QUESTIONS):
            try:
                return attempt()
            except UnansweredError as error:
                question = error.question
            await self._check(question)
        raise AccessRefusedError(
            f"one request may need at most {MOST_QUESTIONS} answers from a login backend"
        )

    async def _check(self, question: Question) -> None:
        if not await self._answer(question):
            raise AccessRefusedError(self._refusal(question))

    async def _answer(self, question: Question) -> bool:
        if self._must_enter and not isinstance(question, VHostQuestion):
            if not await self._answer(VHostQuestion(self.vhost)):
                return False
            self._must_enter = False
        if (is_granted := self._decide(question)) is not None:
            return is_granted
        rights = self._rights
        try:
            is_granted = await rights.ask(question)
        except BackendError:  # The log has the cause.
            if not (is_granted := question in self._granted_before):
                cause = "its login backend does not answer"
                raise BackendUnavailableError(f"{self._refusal(question)}: {cause}") from None
        if rights is not self._rights:  # The login expired or was replaced meanwhile.
            return await self._answer(question)
        if is_granted:
            self._remember(question)
        else:
            self._granted_before.discard(question)
        return is_granted

    # Checks that never wait

    def denies(self, right: Right, kind: ResourceKind, name: str) -> bool:
        """False also if a backend would have to be asked."""
        return self._decide(self._about(right, kind, name)) is False

    def require(self, right: Right, kind: ResourceKind, name: str) -> None:
        self._require(self._about(right, kind, name))

    def require_topic(self, right: TopicRight, exchange: str, key: str) -> None:
        """A token may lack routing keys, and must then still learn that an exchange is missing."""
        kind = self._type_of(exchange)
        if kind == "topic" or (kind is None and self.principal.rights is None):
            self._require(TopicQuestion(self.vhost, right, exchange, key))

    def _type_of(self, exchange: str) -> str | None:
        vhost = self._catalog.now.vhosts.get(self.vhost)
        found = vhost.exchanges.get(exchange) if vhost else None
        return found.record.type if found else None if exchange else "direct"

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
        if self._type_of(exchange):  # A missing one may turn out to be a topic exchange.
            self._addresses.add(address)

    def require_user_id(self, user_id: bytes) -> None:
        """Only an impersonator may publish a message that names another user as its sender."""
        if user_id == self.user.encode() or self.principal.is_operator:
            return
        is_listed = self.principal.rights is None  # Then a change of tags applies at once.
        user = self._catalog.now.user(self.user) if is_listed else self.principal
        if "impersonator" not in user.tags:
            claimed = user_id.decode(errors="replace")
            raise ImpersonationError(
                f"user_id property set to '{claimed}' but authenticated user was '{self.user}'",
            )

    def _require(self, question: Question) -> None:
        if (is_granted := self._decide(question)) is None:
            raise UnansweredError(question, self._refusal(question))
        if not is_granted:
            raise AccessRefusedError(self._refusal(question))

    def _decide(self, question: Question) -> bool | None:
        self._refresh()
        if question in self._granted:
            return True
        if self._must_enter and not isinstance(question, VHostQuestion):
            return None
        is_granted = self._rights.decide(question)
        # Routing keys may all differ, and `require_publish` remembers its addresses anyway.
        if is_granted and not isinstance(question, TopicQuestion):
            self._remember(question)
        return is_granted

    def _remember(self, question: Question) -> None:
        if len(self._granted) >= CACHED_GRANTS:
            self._granted.clear()
        self._granted.add(question)

    def _refresh(self) -> None:
        if (version := self._catalog.now.access_version) != self._version:
            self._version = version
            self.forget_answers()

    def _about(self, right: Right, kind: ResourceKind, name: str) -> ResourceQuestion:
        return ResourceQuestion(self.vhost, right, kind, name or "amq.default")

    def _refusal(self, question: Question) -> str:
        match question:
            case VHostQuestion():
                what = f"access to vhost '{self.vhost}'"
            case ResourceQuestion(_, right, kind, name):
                what = f"{right} access to {describe(kind, name, self.vhost)}"
            case TopicQuestion(_, right, name, key):
                where = describe("exchange", name, self.vhost)
                what = f"{right} access to topic '{key}' in {where}"
        return f"{what} refused for user '{self.user}'"
