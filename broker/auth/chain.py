"""Tries the login backends in the operator's order, until one accepts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import trio

from broker.auth.backend import Backend
from broker.auth.credentials import Credentials, LoginError, Origin, Principal
from broker.auth.monitor import SLOW_S
from broker.auth.options import INTERNAL, ChainStep

ONLY_INTERNAL = ChainStep(INTERNAL, INTERNAL)


class BackendChain:
    """Finds the first step that accepts a login. A step whose server fails counts as refusing."""

    def __init__(self, steps: Sequence[ChainStep], backends: Mapping[str, Backend]) -> None:
        self._steps, self._backends = steps, backends
        position = steps.index(ONLY_INTERNAL) if ONLY_INTERNAL in steps else 0
        self._before_internal = steps[:position]

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        """Raises LoginError, with the cause of each step's refusal."""
        if not self._before_internal:
            return await self._first_of(self._steps, credentials, origin)
        try:
            internal = await self._try(ONLY_INTERNAL, credentials, origin)
        except LoginError as error:
            others = [step for step in self._steps if step != ONLY_INTERNAL]
            return await self._first_of(others, credentials, origin, f"{INTERNAL}: {error}")
        # The earlier steps come first, but a server that is slow must not hold up this user.
        quick = [step for step in self._before_internal if not self._is_hindering(step)]
        with trio.move_on_after(SLOW_S * 1.1), suppress(LoginError):
            return await self._first_of(quick, credentials, origin)
        return internal

    async def _first_of(
        self, steps: Sequence[ChainStep], credentials: Credentials, origin: Origin, *causes: str
    ) -> Principal:
        for step in steps:
            try:
                return await self._try(step, credentials, origin)
            except LoginError as error:
                if self._steps == (ONLY_INTERNAL,):
                    raise
                causes += (f"{step}: {error}",)
        raise LoginError("; ".join(causes))

    async def _try(self, step: ChainStep, credentials: Credentials, origin: Origin) -> Principal:
        user = await self._backends[step.login].log_in(credentials, origin)
        if step.rights == step.login:
            return user
        return await self._backends[step.rights].authorize(user, credentials)

    def _is_hindering(self, step: ChainStep) -> bool:
        """An LDAP backend has a monitor for each server, and needs only one of them."""
        monitors = [self._backends[name].monitors for name in step]
        return any(its and all(each.is_hindering for each in its) for its in monitors)
