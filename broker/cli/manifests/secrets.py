"""Reads the Secrets that manifests refer to. Errors never quote a value."""

from base64 import b64decode

from broker.cli.manifests.objects import Manifest, ManifestError, ManifestIndex, NotDeclaredError


def find_secret(
    referrer: Manifest, index: ManifestIndex, name: str, holds: str, error: type[NotDeclaredError]
) -> Manifest:
    """Raises `error` unless the files have it in the clear."""
    secret = index.find(referrer, "", "Secret", name)
    if secret is None or "sops" in secret.content:
        problem = "is encrypted" if secret else "is not in these files"
        advice = f"also apply the output of `kubectl get secret {name} -o yaml`"
        raise error(f"its {holds} is in the Secret {name!r}, which {problem}; {advice}")
    return secret


def secret_value(secret: Manifest, key: str) -> str | None:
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
