"""What the operator asks of the login backends. It imports little, since the settings hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

INTERNAL, OAUTH2, LDAP, HTTP_BACKEND = BACKENDS = "internal", "oauth2", "ldap", "http"
DEFAULT_TIMEOUT_S = 5.0
DISCOVERY_PATH = ".well-known/openid-configuration"
ALGORITHMS = (
    *(family + bits for family in ("RS", "PS", "ES", "HS") for bits in ("256", "384", "512")),
    "EdDSA",
)
ALLOW_ALL = "{constant, true}"

Pairs = tuple[tuple[str, str], ...]


class ChainStep(NamedTuple):
    """The backend that checks a login, and the one that then gives the rights."""

    login: str
    rights: str

    def __str__(self) -> str:
        return self.login if self.login == self.rights else f"{self.login}+{self.rights}"


@dataclass(frozen=True)
class ClientTls:
    """How a node checks a backend's certificate, and which one it shows itself."""

    ca: Path | None = None  # Without it, the system's CAs are trusted.
    cert: Path | None = None
    key: Path | None = None
    key_password: str | None = field(default=None, repr=False)
    verifies: bool = True
    checks_name: bool = True
    server_name: str | None = None  # To expect in the certificate, in place of the host's.


@dataclass(frozen=True)
class ProviderOptions:
    """Where an identity provider is, and which of its signatures count."""

    issuer: str = ""
    jwks_url: str = ""
    signing_keys: tuple[tuple[str, Path], ...] = ()  # By key id.
    default_key: str = ""  # For a token that names no key.
    algorithms: tuple[str, ...] = ()  # Empty for all that suit the key.
    discovery_url: str = ""  # Empty for the usual place below the issuer.
    endpoints: Pairs = ()  # These override the fields of the discovery document.
    tls: ClientTls = ClientTls()


@dataclass(frozen=True)
class ConsoleClient:
    """The console's registration with an identity provider."""

    client_id: str
    secret: str = field(default="", repr=False)
    scopes: str = "openid profile"
    label: str = ""
    discovery_url: str = ""  # If browsers are to use another one than the nodes do.
    authorization_parameters: Pairs = ()
    token_parameters: Pairs = ()


@dataclass(frozen=True)
class ResourceServer:
    """Says how the tokens for one audience are checked and read."""

    audience: str
    provider: ProviderOptions
    scope_prefix: str | None = None  # None stands for the audience and a dot.
    scope_claims: tuple[str, ...] = ()  # Further ones, as paths such as realm_access.roles.
    scope_aliases: Mapping[str, str] = field(default_factory=dict)
    user_claims: tuple[str, ...] = ()
    verifies_audience: bool = True
    verifies_issuer: bool = False
    requires_expiry: bool = False
    console: ConsoleClient | None = None


@dataclass(frozen=True)
class LdapAccount:
    """The name and the password of a bind. Both are empty for an anonymous one."""

    name: str = ""
    password: bytes = field(default=b"", repr=False)


class LdapAddress(NamedTuple):
    """One LDAP server."""

    host: str
    port: int
    uses_tls: bool

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'ldaps' if self.uses_tls else 'ldap'}://{host}:{self.port}"


@dataclass(frozen=True)
class LdapOptions:
    """Says how users are found in a directory, and which queries give their rights."""

    servers: tuple[LdapAddress, ...]
    uses_starttls: bool = False
    tls: ClientTls = ClientTls()
    timeout_s: float = DEFAULT_TIMEOUT_S
    user_dn: str = "${username}"
    user_bind: str = ""  # The name to bind with, if it is not `user_dn`.
    lookup_base: str = ""
    lookup_attribute: str = ""
    group_base: str = ""
    lookup_account: LdapAccount | None = None  # For these two, None stands for the user's own.
    query_account: LdapAccount | None = None
    vhost_query: str = ALLOW_ALL
    resource_query: str = ALLOW_ALL
    topic_query: str = ALLOW_ALL
    tag_queries: str = "[]"


@dataclass(frozen=True)
class HttpOptions:
    """Says where the HTTP backend takes its four requests."""

    urls: Mapping[str, str] = field(repr=False)  # By user, vhost, resource and topic.
    method: str = "post"
    tls: ClientTls = ClientTls()
    timeout_s: float = DEFAULT_TIMEOUT_S


class CacheOptions(NamedTuple):
    """Says whose answers are cached, and for how long."""

    backends: tuple[str, ...] = ()
    ttl_s: float = 15.0
    keeps_refusals: bool = False


class LoginOptions(NamedTuple):
    """The chains of backends, and the options of each backend that they name."""

    chain: tuple[ChainStep, ...]
    api_chain: tuple[ChainStep, ...]
    timeout_s: float  # For identity providers.
    resource_servers: tuple[ResourceServer, ...]
    ldap: LdapOptions
    http: HttpOptions
    cache: CacheOptions

    @property
    def backends(self) -> list[str]:
        named = [name for step in self.chain + self.api_chain for name in step]
        return [name for name in BACKENDS if name in named]
