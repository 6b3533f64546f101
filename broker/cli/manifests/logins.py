"""Finds the name and the password of a User, in the Secret that it refers to."""

from broker.cli.api import Json
from broker.cli.manifests.objects import Manifest, ManifestError, ManifestIndex, MissingUserError
from broker.cli.manifests.secrets import find_secret, secret_value


def login_of(user: Manifest, index: ManifestIndex) -> Json:
    """The fields of its entry that come from the Secret. Errors never quote a value."""
    named = user.field("spec", "importCredentialsSecret", "name")
    name = named or f"{user.name}-user-credentials"  # Where the operator keeps one that it made up.
    secret = find_secret(user, index, str(name), "login", MissingUserError)
    if not (username := secret_value(secret, "username")):
        raise ManifestError(f"{secret.origin} has no username")
    if (password_hash := secret_value(secret, "passwordHash")) is not None:
        return {"name": username, "password_hash": password_hash}  # Empty for no password.
    password = secret_value(secret, "password")
    return {"name": username, "password": password} if password else {"name": username}
