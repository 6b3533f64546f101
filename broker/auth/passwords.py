"""Salted password hashes, in RabbitMQ's layout so that its users can be imported."""

import hashlib
import hmac
from random import Random

from broker.catalog.records import UserRecord

SALT_BYTES = 4
HASHING = "sha256"


def new_user(name: str, password: str, tags: tuple[str, ...], random: Random) -> UserRecord:
    salt = random.randbytes(SALT_BYTES)
    return UserRecord(name, _salted(HASHING, salt, password.encode()), HASHING, tags)


def is_password_of(user: UserRecord, password: bytes) -> bool:
    salt = user.password_hash[:SALT_BYTES]
    return hmac.compare_digest(_salted(user.hashing, salt, password), user.password_hash)


def _salted(hashing: str, salt: bytes, password: bytes) -> bytes:
    return salt + hashlib.new(hashing, salt + password).digest()
