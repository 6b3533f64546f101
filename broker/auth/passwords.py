"""Password hashes: salted ones in RabbitMQ's layout, and the bcrypt ones of LavinMQ's users."""

import hashlib
import hmac
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import closing
from random import Random
from typing import NamedTuple

import trio

from broker.catalog.records import BCRYPT, UserRecord
from broker.model.errors import InvalidRequestError
from storage.disk import Worker

SALT_BYTES = 4
HASHING = "sha256"
ALGORITHMS = {  # By the name in a user's record, the name in definitions.
    "sha256": "rabbit_password_hashing_sha256",
    "sha512": "rabbit_password_hashing_sha512",
    "md5": "rabbit_password_hashing_md5",
    BCRYPT: "lavinmq_bcrypt",
}

MAX_BCRYPT_COST = 14  # Each step doubles the time of a check, which is then about a second.
BCRYPT_PASSWORD_BYTES = 72  # The algorithm reads no more.
REMEMBERED_PASSWORDS = 10_000

_BCRYPT_HASH = re.compile(r"\$2[aby]\$(?P<cost>[0-9]{2})\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_OLD_LAVINMQ_PREFIX = re.compile(r"^\$[156]\$")


class PasswordHasher(NamedTuple):
    """Makes the records of users who are given a password."""

    random: Random
    hashing: str = HASHING

    def new_user(self, name: str, password: str, tags: tuple[str, ...]) -> UserRecord:
        salt = self.random.randbytes(SALT_BYTES)
        return UserRecord(name, _salted(self.hashing, salt, password.encode()), self.hashing, tags)


def decode_hash(text: str, algorithm: str | None) -> tuple[bytes, str]:
    """Return a hash from definitions as it is stored, and its hashing.

    Old exports name no algorithm, but the form or the length of a hash tells which it is.
    """
    named = (algorithm or "").rpartition("_")[2].lower()  # LavinMQ also writes "SHA256".
    if named and named not in ALGORITHMS:
        known = ", ".join(ALGORITHMS.values())
        raise InvalidRequestError(f"hashing_algorithm must be one of {known}")
    if named == BCRYPT or (not named and text.startswith("$2")):
        return _checked_bcrypt_hash(text.strip()), BCRYPT
    try:
        salted = b64decode(_OLD_LAVINMQ_PREFIX.sub("", "".join(text.split())), validate=True)
    except ValueError:
        raise InvalidRequestError("password_hash is not base64") from None
    for hashing in [named] if named else ALGORITHMS:
        if hashing != BCRYPT and len(salted) == SALT_BYTES + hashlib.new(hashing).digest_size:
            return salted, hashing
    raise InvalidRequestError(f"password_hash has the wrong length for {named or 'any known hash'}")


def encode_hash(user: UserRecord) -> str:
    stored = user.password_hash
    return (stored if user.hashing == BCRYPT else b64encode(stored)).decode()


def _checked_bcrypt_hash(text: str) -> bytes:
    if (match := _BCRYPT_HASH.fullmatch(text)) is None:
        raise InvalidRequestError("password_hash is not a bcrypt hash, such as $2a$04$...")
    if not 4 <= int(match["cost"]) <= MAX_BCRYPT_COST:
        raise InvalidRequestError(f"the cost of a bcrypt hash must be from 4 to {MAX_BCRYPT_COST}")
    return text.encode()


def is_salted_hash_of(user: UserRecord, password: bytes) -> bool:
    """False for a bcrypt hash, which only `PasswordChecker` can check."""
    stored, hashing = user.password_hash, user.hashing
    return hashing != BCRYPT and hmac.compare_digest(
        _salted(hashing, stored[:SALT_BYTES], password), stored
    )


def _salted(hashing: str, salt: bytes, password: bytes) -> bytes:
    return salt + hashlib.new(hashing, salt + password).digest()


class PasswordChecker:
    """Compares passwords with users' hashes.

    bcrypt is slow by design, so it runs on a thread, one check at a time. An HTTP client logs in
    with every request, so a quick hash of each right password is kept in memory.
    """

    def __init__(self, new_worker: Callable[[], Worker]) -> None:
        self._new_worker, self._one_at_a_time = new_worker, trio.Lock()
        self._right: dict[bytes, bytes] = {}  # The quick hashes, by the bcrypt hash.

    async def is_password_of(self, user: UserRecord, password: bytes) -> bool:
        stored = user.password_hash
        if user.hashing != BCRYPT:
            return is_salted_hash_of(user, password)
        quick = _salted(HASHING, stored, password := password[:BCRYPT_PASSWORD_BYTES])
        if stored not in self._right:
            async with self._one_at_a_time:
                if stored not in self._right and await self._run_bcrypt(password, stored):
                    if len(self._right) >= REMEMBERED_PASSWORDS:
                        self._right.clear()
                    self._right[stored] = quick
        return hmac.compare_digest(self._right.get(stored, b""), quick)

    async def _run_bcrypt(self, password: bytes, stored: bytes) -> bool:
        import bcrypt  # Few clusters need it.

        with closing(self._new_worker()) as worker:
            return await worker.run(lambda: bcrypt.checkpw(password, stored))
