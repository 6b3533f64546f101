"""The keys that sign tokens, each with the algorithms that it may be used with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from broker.model.errors import FatalError
from broker.textfiles import read_text

MOST_KEYS = 100  # Of one provider.
_BY_CURVE = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_UNUSABLE = jwt.PyJWTError, UnsupportedAlgorithm, ValueError, TypeError, KeyError, RecursionError


class SigningKey(NamedTuple):
    """A public key or a shared secret. A token cannot choose an algorithm that is not listed."""

    key: Any
    algorithms: tuple[str, ...]


def read_key_file(path: Path) -> SigningKey:
    """From a public key or a certificate as PEM, or from a JSON Web Key. Raises FatalError."""
    text = read_text(path).strip()
    try:
        if text.startswith("{"):
            return _from_jwk(json.loads(text))
        if "BEGIN CERTIFICATE" in text:
            return _typed(x509.load_pem_x509_certificate(text.encode()).public_key())
        return _typed(load_pem_public_key(text.encode()))
    except _UNUSABLE:  # The library's error would quote the key, which may be a secret.
        raise FatalError(
            f"{path} is no key for signatures: expected a public key or a certificate as PEM, "
            "or a JSON Web Key"
        ) from None


def keys_in_set(listed: list[Any]) -> dict[str, SigningKey]:
    """The usable keys of a JWKS by their ids. A secret that was published is of no use."""
    keys = {}
    for jwk in listed[:MOST_KEYS]:
        if isinstance(jwk, dict) and jwk.get("kty") != "oct" and jwk.get("use", "sig") == "sig":
            try:
                keys[str(jwk.get("kid", ""))] = _from_jwk(jwk)
            except _UNUSABLE:
                continue
    return keys


def _from_jwk(jwk: Mapping[str, Any]) -> SigningKey:
    if "d" in jwk:
        raise ValueError("it is a private key")
    key, algorithms = _typed(jwt.PyJWK({name: jwk[name] for name in jwk if name != "alg"}).key)
    if "alg" in jwk and jwk["alg"] not in algorithms:
        raise ValueError("the key is not meant for a signature of its type")
    return SigningKey(key, (jwk["alg"],) if "alg" in jwk else algorithms)


def _typed(key: object) -> SigningKey:
    match key:
        case rsa.RSAPublicKey():
            return SigningKey(key, ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"))
        case ec.EllipticCurvePublicKey():
            return SigningKey(key, (_BY_CURVE[key.curve.name],))
        case ed25519.Ed25519PublicKey() | ed448.Ed448PublicKey():
            return SigningKey(key, ("EdDSA",))
        case bytes() if key:
            return SigningKey(key, ("HS256", "HS384", "HS512"))
    raise ValueError("it is no public key")
