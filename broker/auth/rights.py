"""The questions that are asked about a user's rights, and what answers them."""

from collections.abc import Mapping
from typing import Literal

import regex
from msgspec import Struct

from broker.catalog.view import CatalogView

Right = Literal["configure", "write", "read"]
RIGHTS: tuple[Right, ...] = "configure", "write", "read"
TopicRight = Literal["write", "read"]
ResourceKind = Literal["queue", "exchange"]


class VHostQuestion(Struct, frozen=True):
    """May the user open this vhost?"""

    vhost: str


class ResourceQuestion(Struct, frozen=True):
    """Has the user this right to a queue or an exchange?"""

    vhost: str
    right: Right
    kind: ResourceKind
    name: str


class TopicQuestion(Struct, frozen=True):
    """May the user publish to a topic exchange, or bind to it, with this routing key?"""

    vhost: str
    right: TopicRight
    name: str  # Of the exchange.
    routing_key: str


Question = VHostQuestion | ResourceQuestion | TopicQuestion


class Rights:
    """Answers the questions about one user's rights. This base class grants nothing."""

    def decide(self, question: Question) -> bool | None:
        """None means that only `ask` can tell."""
        return False

    async def ask(self, question: Question) -> bool:
        """Raises BackendError if another server has the answer and does not give it in time."""
        return bool(self.decide(question))

    def describe(self) -> list[str]:
        """The rules for an administrator to read, where they can be listed."""
        return []


class AllRights(Rights):
    """Grants everything."""

    def decide(self, question: Question) -> bool:
        return True


class KnownRights(Rights):
    """Adds answers that were asked for ahead, for the length of one HTTP request."""

    def __init__(self, rights: Rights, answers: Mapping[Question, bool]) -> None:
        self._rights, self._answers = rights, answers

    def decide(self, question: Question) -> bool | None:
        known = self._answers.get(question)
        return self._rights.decide(question) if known is None else known

    async def ask(self, question: Question) -> bool:
        return await self._rights.ask(question)

    def describe(self) -> list[str]:
        return self._rights.describe()


class CatalogRights(Rights):
    """Grants what the user's permissions in the catalog say at the time of each question."""

    def __init__(self, catalog: CatalogView, user: str, details: Mapping[str, str]) -> None:
        self._catalog, self._user, self._details = catalog, user, details

    def decide(self, question: Question) -> bool:
        if (vhost := self._catalog.now.vhosts.get(question.vhost)) is None:
            return isinstance(question, TopicQuestion)
        if isinstance(question, TopicQuestion):
            # Only topic exchanges for which the user has a topic permission are restricted.
            topic = vhost.topic_permissions.get((self._user, question.name))
            return topic is None or self._matches(
                self._expand(getattr(topic, question.right), vhost.name), question.routing_key
            )
        if (permission := vhost.permissions.get(self._user)) is None:
            return False
        return isinstance(question, VHostQuestion) or self._matches(
            getattr(permission, question.right), question.name
        )

    def describe(self) -> list[str]:
        vhosts = self._catalog.now.vhosts
        return [
            f"vhost '{name}': configure '{each.configure}', write '{each.write}', "
            f"read '{each.read}'"
            for name in sorted(vhosts)
            if (each := vhosts[name].permissions.get(self._user))
        ]

    def _expand(self, pattern: str, vhost: str) -> str:
        for name, value in {**self._details, "username": self._user, "vhost": vhost}.items():
            pattern = pattern.replace(f"{{{name}}}", regex.escape(value))
        return pattern

    def _matches(self, pattern: str, name: str) -> bool:
        """An empty pattern grants nothing, and neither does one that times out."""
        return bool(pattern and self._catalog.pattern(pattern).search(name))


def variables_of(question: Question, user: str, details: Mapping[str, str]) -> dict[str, str]:
    """A question under the names that RabbitMQ gives to its HTTP and LDAP backends."""
    common = {**details, "username": user, "vhost": question.vhost}
    match question:
        case VHostQuestion():
            return common
        case ResourceQuestion(_, right, kind, name):
            return common | {"resource": kind, "name": name, "permission": right}
        case TopicQuestion(vhost, right, name, key):
            return {
                "username": user,
                "vhost": vhost,
                "resource": "topic",
                "name": name,
                "permission": right,
                "routing_key": key,
                **{f"variable_map.{variable}": value for variable, value in common.items()},
            }
