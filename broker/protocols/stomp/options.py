"""What an operator may change about STOMP. It imports nothing, since the settings hold it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StompOptions:
    """The `stomp.*` keys of rabbitmq.conf."""

    default_vhost: str = "/"
    # For a client that names no user. Without one, it gets the node's anonymous login.
    default_user: str | None = None
    default_password: str = field(default="guest", repr=False)
    logs_in_by_certificate: bool = True
    uses_http_login: bool = False  # A WebSocket's Authorization header replaces CONNECT's login.
    connects_implicitly: bool = False  # Any first frame logs in as the default user.
    hides_server: bool = False
    topic_exchange: str = "amq.topic"
    nack_requeues: bool = True
    most_body_bytes: int | None = None
