"""What switches MQTT, STOMP and their WebSockets on, and the keys that set them up."""

import pytest

from broker.model.errors import FatalError
from broker.node.sources import load
from tests.broker.node.rabbitmq.test_reading import TLS, ports


def optional_ports(settings):
    return {key: found for key, found in ports(settings).items() if "mqtt" in key or "stomp" in key}


def test_they_are_off_until_a_flag_a_key_or_a_plugin_asks_for_them(read, home):
    assert optional_ports(load({}, {})) == {}
    assert optional_ports(load({"protocols": "MQTT, web_stomp"}, {})) == {
        "mqtt_port": ["127.0.0.1:1883"],
        "web_stomp_port": ["127.0.0.1:15674"],
    }
    keys = "stomp.listeners.tcp.1 = 10.0.0.1:7\nweb_mqtt.tcp.port = 8"
    assert optional_ports(read(keys)) == {
        "stomp_port": ["10.0.0.1:7"],
        "web_mqtt_port": ["127.0.0.1:8"],
    }
    (home / "enabled_plugins").write_text("[rabbitmq_web_mqtt].")
    assert read(keys).protocols == ("mqtt", "web-mqtt")


def test_a_misspelt_protocol_or_site_is_refused():
    with pytest.raises(FatalError, match="expected one of mqtt, stomp, web-mqtt, web-stomp"):
        load({"protocols": "mqtt,websocket"}, {})
    with pytest.raises(FatalError, match="without a path"):
        load({"websocket_origins": "https://shop.example/app"}, {})


def test_only_the_tls_ports_that_the_file_asks_for_are_opened(read):
    settings = read(
        f"{TLS}stomp.listeners.tcp = none\nstomp.listeners.ssl.1 = 61614\nmqtt.login_timeout = 5\n"
        "web_stomp.tcp.listener = none\nweb_stomp.ssl.port = 9\nweb_stomp.ssl.certfile = web.pem"
    )
    assert list(optional_ports(settings)) == ["mqtt_port", "stomp_tls_port", "web_stomp_tls_port"]
    assert settings.http_tls["web_stomp_tls_port"].cert.name == "web.pem"
    assert not settings.stomp.logs_in_by_certificate


def test_each_websocket_has_its_own_terms_and_the_flag_overrides_their_sites(read):
    text = (
        "web_stomp.ws_path = /stomp\nweb_stomp.ws_frame = binary\nweb_stomp.proxy_protocol = true\n"
        "web_stomp.allow_origins.1 = HTTPS://Shop.example:443/\nstomp.login_timeout = 2500"
    )
    terms = read(text).terms_of("web-stomp")
    assert (terms.handshake_timeout_s, terms.expects_proxy_header) == (2.5, True)
    assert terms.websocket[1:] == (False, "/stomp", ("https://shop.example",))
    assert read(text).terms_of("web-mqtt").websocket[2:] == ("/ws", ())
    flagged = load({"websocket_origins": "http://a:80, http://b:8080"}, {})
    assert flagged.terms_of("web-mqtt").websocket.origins == ("http://a", "http://b:8080")
