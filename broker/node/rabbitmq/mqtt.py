"""The keys for MQTT, apart from its listeners."""

from typing import get_args

from broker.model.mqtt_options import MqttOptions, MqttOverflow, StoreLimits
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_vhost
from broker.transport.certificates import ALTERNATIVE_NAMES

NO_LIMIT = (1 << 63) - 1
LARGEST_PACKET_BYTES = (1 << 28) - 1
SUBJECT = "distinguished_name"

KEYS: Keys = {
    "mqtt.vhost": parse_vhost,
    "mqtt.exchange": parse_filled,
    "mqtt.{allow_anonymous,ssl_cert_login,disconnect_on_unauthorized,sparkplug}": values.switch,
    "mqtt.ssl_cert_client_id_from": values.choice(SUBJECT, "subject_alternative_name"),
    "mqtt.ssl_cert_login_san_type": values.choice(*ALTERNATIVE_NAMES),
    "mqtt.ssl_cert_login_san_index": values.integer(),
    "mqtt.max_session_expiry_interval_seconds": values.limit,
    "mqtt.prefetch": values.integer(1, 0xFFFF),
    "mqtt.topic_alias_maximum": values.integer(0, 0xFFFF),
    "mqtt.max_packet_size_{un,}authenticated": values.integer(16, LARGEST_PACKET_BYTES),
    "mqtt.retained_message_store.{max_messages,max_size_bytes}": values.limit,
    # RabbitMQ has none of these.
    "mqtt.max_{sessions,subscriptions_per_session,queue_length,stored_messages}": values.limit,
    "mqtt.overflow": values.choice(*get_args(MqttOverflow)),
}


def translate(conf: Conf) -> Values:
    limits = conf.renamed(
        sessions="mqtt.max_sessions",
        subscriptions="mqtt.max_subscriptions_per_session",
        queue_length="mqtt.max_queue_length",
        stored_messages="mqtt.max_stored_messages",
        overflow="mqtt.overflow",
        retained_messages="mqtt.retained_message_store.max_messages",
        retained_bytes="mqtt.retained_message_store.max_size_bytes",
    )
    limits |= {field: NO_LIMIT for field, value in limits.items() if value is None}
    options = conf.renamed(
        vhost="mqtt.vhost",
        exchange="mqtt.exchange",
        allow_anonymous="mqtt.allow_anonymous",
        certificate_login="mqtt.ssl_cert_login",
        disconnect_on_unauthorized="mqtt.disconnect_on_unauthorized",
        max_session_expiry_s="mqtt.max_session_expiry_interval_seconds",
        prefetch="mqtt.prefetch",
        topic_alias_maximum="mqtt.topic_alias_maximum",
        max_connect_bytes="mqtt.max_packet_size_unauthenticated",
        max_packet_bytes="mqtt.max_packet_size_authenticated",
        sparkplug="mqtt.sparkplug",
    )
    if source := conf.get("mqtt.ssl_cert_client_id_from"):
        kind = SUBJECT if source == SUBJECT else conf.get("mqtt.ssl_cert_login_san_type", "dns")
        options["client_id_from"] = kind, conf.get("mqtt.ssl_cert_login_san_index", 0)
    return {"mqtt": MqttOptions(**options, limits=StoreLimits(**limits))}
