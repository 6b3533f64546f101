"""MQTT's keys in rabbitmq.conf."""

import pytest

from broker.model.errors import FatalError
from broker.model.mqtt_options import MqttOptions, StoreLimits
from broker.node.rabbitmq.mqtt import NO_LIMIT


def test_the_keys_set_the_options_and_the_limits(read):
    settings = read(
        "mqtt.vhost = farm\nmqtt.allow_anonymous = false\nmqtt.prefetch = 10\n"
        "mqtt.max_session_expiry_interval_seconds = infinity\n"
        "mqtt.ssl_cert_client_id_from = subject_alternative_name\n"
        "mqtt.ssl_cert_login_san_type = uri\n"
        "mqtt.max_queue_length = 5\nmqtt.max_sessions = infinity\nmqtt.overflow = drop-head\n"
    )
    assert settings.mqtt == MqttOptions(
        vhost="farm",
        allow_anonymous=False,
        prefetch=10,
        max_session_expiry_s=None,
        client_id_from=("uri", 0),
        limits=StoreLimits(sessions=NO_LIMIT, queue_length=5, overflow="drop-head"),
    )


@pytest.mark.parametrize("line", ["mqtt.prefetch = 0", "mqtt.overflow = drop"])
def test_a_wrong_value_names_its_key(read, line):
    with pytest.raises(FatalError, match=line.split()[0]):
        read(line)
