"""Who asked for the change that the current task is making."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from msgspec import Struct


class Actor(Struct, frozen=True, array_like=True):
    """Names a user, the address that the user came from, and the protocol."""

    user: str
    host: str = ""
    protocol: str = ""
    node: str = ""  # Set only where another node makes the change for this one.


# For what the cluster does by itself, such as deleting an expired queue. The name is RabbitMQ's.
CLUSTER = Actor("rmq-internal", protocol="internal")

current_actor = ContextVar("current_actor", default=CLUSTER)


@contextmanager
def acting_as(actor: Actor) -> Iterator[None]:
    """Attribute to `actor` the changes made in the block, and in the tasks that it starts."""
    token = current_actor.set(actor)
    try:
        yield
    finally:
        current_actor.reset(token)


class _HasActor(Protocol):
    """Carries out the requests of one actor."""

    actor: Actor


Owner = TypeVar("Owner", bound=_HasActor)
Parameters = ParamSpec("Parameters")
T = TypeVar("T")


def acts_for_user(
    method: Callable[Concatenate[Owner, Parameters], Awaitable[T]],
) -> Callable[Concatenate[Owner, Parameters], Coroutine[Any, Any, T]]:
    """Attribute what the method changes to its object's `actor`."""

    @wraps(method)
    async def attributed(owner: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> T:
        with acting_as(owner.actor):
            return await method(owner, *args, **kwargs)

    return attributed
