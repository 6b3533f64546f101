"""What an operator can set about MQTT, apart from its ports."""

from typing import Literal

from msgspec import Struct

MAX_CLIENT_ID_BYTES = 1024
STORE_NAME = "amq.mqtt"  # Names a vhost's MQTT store to the commands that take a queue.

MqttOverflow = Literal["reject-publish", "drop-head"]


class StoreLimits(Struct, frozen=True):
    """The limits of one vhost's MQTT store. They reach its state machine through the log."""

    sessions: int = 1_000_000
    subscriptions: int = 1000  # Of one session.
    queue_length: int = 200_000  # Of one session or shared subscription.
    overflow: MqttOverflow = "reject-publish"
    stored_messages: int = 5_000_000  # Counting a message once for each queue that it is in.
    retained_messages: int = 100_000
    retained_bytes: int = 1 << 30


class MqttOptions(Struct, frozen=True):
    """How a node treats MQTT clients. The defaults are RabbitMQ's, except for `prefetch`."""

    vhost: str = "/"
    exchange: str = "amq.topic"
    allow_anonymous: bool = True
    certificate_login: bool = False
    # The part of a client's certificate that must equal its client id: "distinguished_name", or a
    # kind of alternative name with its position.
    client_id_from: tuple[str, int] | None = None
    disconnect_on_unauthorized: bool = True
    max_session_expiry_s: int | None = 86_400
    prefetch: int = 128
    topic_alias_maximum: int = 16
    max_connect_bytes: int = 64 << 10
    max_packet_bytes: int = 16 << 20
    sparkplug: bool = False
    limits: StoreLimits = StoreLimits()
