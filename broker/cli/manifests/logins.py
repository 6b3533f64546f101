"""Finds the name and the password of a User, in the Secret that it refers to."""

from base64 import b64decode

from broker.cli.api import Json
from broker.cli.manifests.objects import Manifest, ManifestError, ManifestIndex, MissingUserError


def login_of(user: Manifest, index: ManifestIndex) -> Json:
    """The fields of its entry that come from the Secret. Errors never quote a value."""
    named = user.field("spec", "importCredentialsSecret", "name")
    name = named or f"{user.name}-user-credentials"  # Where the operator keeps one that it made up.
    secret = index.find(user, "", "Secret", str(name))
    if secret is None or "sops" in secret.content:
        problem = "is encrypted" if secret else "is not in these files"
        advice = f"also apply the output of `kubectl get secret {name} -o yaml`"
        raise MissingUserError(f"its login is in the Secret {name!r}, which {problem}; {advice}")
    if not (username := _value(secret, "username")):
        raise ManifestError(f"{secret.origin} has no username")
    if (password_hash := _value(secret, "passwordHash")) is not None:
        return {"name": username, "password_hash": password_hash}  # Empty for no password.
    password = _value(secret, "password")
    return {"name": username, "password": password} if password else {"name": username}


def _value(secret: Manifest, key: str) -> str | None:
    """As in Kubernetes, `stringData` overrides `data`."""
    plain, encoded = secret.field("stringData", key), secret.field("data", key)
    if not isinstance(encoded if plain is None else plain, str | None):
        raise ManifestError(f"{key} in {secret.origin} must be text; put it in quotes")
    if plain is not None or encoded is None:
        return None if plain is None else str(plain)
    try:
        text = b64decode("".join(encoded.split()), validate=True).decode()
    except ValueError:
        raise ManifestError(
            f"data.{key} in {secret.origin} is not text in base64; plain text goes in stringData"
        ) from None
    if key == "username" and text.endswith("\n"):
        raise ManifestError(f"data.{key} in {secret.origin} ends in a line break; use `echo -n`")
    return text
