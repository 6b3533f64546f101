"""Remembers a backend's answers for a short time, within a fixed amount of memory."""

import hmac
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import NamedTuple

import trio

from broker.auth.backend import Backend
from broker.auth.credentials import (
    BackendError,
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.options import CacheOptions
from broker.auth.rights import Question, Rights

CACHE_BYTES = 4 << 20
ENTRY_BYTES = 600  # What an entry takes, beside the text in it.

Answer = Principal | str | bool  # A login, why one was refused, or whether a right is granted.


class _Entry(NamedTuple):
    """One answer in the cache."""

    answer: Answer
    expires_s: float
    size_bytes: int


class AnswerCache:
    """Keeps answers until they expire. When it is full, the oldest go first."""

    def __init__(self, options: CacheOptions, salt: bytes) -> None:
        self._options, self._salt = options, salt
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.size_bytes = 0

    def digest(self, text: str) -> bytes:
        """A key from which a password in the text cannot be read."""
        return hmac.digest(self._salt, text.encode(), "sha256")

    def get(self, key: Hashable) -> Answer | None:
        entry = self._entries.get(key)
        return entry.answer if entry and trio.current_time() < entry.expires_s else None

    def put(self, key: Hashable, answer: Answer, text_bytes: int) -> None:
        is_refusal = answer is False or isinstance(answer, str)
        if is_refusal and not self._options.keeps_refusals:
            return
        if former := self._entries.pop(key, None):
            self.size_bytes -= former.size_bytes
        now_s = trio.current_time()
        entry = _Entry(answer, now_s + self._options.ttl_s, ENTRY_BYTES + text_bytes)
        self._entries[key] = entry
        self.size_bytes += entry.size_bytes
        while self._entries and (
            self.size_bytes > CACHE_BYTES or next(iter(self._entries.values())).expires_s <= now_s
        ):
            self.size_bytes -= self._entries.popitem(last=False)[1].size_bytes


class CachedBackend(Backend):
    """Asks a backend only what the cache does not hold. A failure of its server is not cached."""

    def __init__(self, name: str, backend: Backend, cache: AnswerCache) -> None:
        self._name, self._backend, self._cache = name, backend, cache
        self.monitors = backend.monitors

    def claimed_user(self, credentials: PasswordCredentials) -> str | None:
        return self._backend.claimed_user(credentials)

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        ask = partial(self._backend.log_in, credentials, origin)
        return await self._answer(ask, credentials, origin)

    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        ask = partial(self._backend.authorize, user, credentials)
        return await self._answer(ask, credentials, user._replace(rights=None))

    async def _answer(self, ask: Callable[[], Awaitable[Principal]], *facts: object) -> Principal:
        """`facts` are all that the answer may depend on."""
        key = self._cache.digest(text := repr((self._name, facts)))
        answer = self._cache.get(key)
        if answer is None:
            try:
                user = await ask()
            except BackendError:
                raise
            except LoginError as error:
                answer = str(error)
            else:
                assert user.rights is not None
                owner = self._cache.digest(repr((key, user.tags)))
                answer = user._replace(rights=_CachedRights(user.rights, owner, self._cache))
            self._cache.put(key, answer, len(text))
        if isinstance(answer, Principal):
            return answer
        raise LoginError(answer)


class _CachedRights(Rights):
    """Shares the answers about one login's rights among all of its connections and requests."""

    def __init__(self, rights: Rights, owner: bytes, cache: AnswerCache) -> None:
        self._rights, self._owner, self._cache = rights, owner, cache

    def decide(self, question: Question) -> bool | None:
        cached = self._cache.get((self._owner, question))
        return self._rights.decide(question) if cached is None else bool(cached)

    async def ask(self, question: Question) -> bool:
        is_granted = await self._rights.ask(question)
        self._cache.put((self._owner, question), is_granted, len(repr(question)))
        return is_granted

    def describe(self) -> list[str]:
        return self._rights.describe()
