"""The keys that switch on MQTT and STOMP, and that set up their WebSockets."""

from broker.http.site import ANY_ORIGIN
from broker.node.ports import OPTIONAL_PORTS
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_host, parse_port, parse_url_path
from broker.transport.terms import OPTIONAL_TERMS, ClientTerms
from cluster.network import Address

USUAL_PORTS = {
    "web_mqtt": {"tcp": 15675, "ssl": 15676},
    "web_stomp": {"tcp": 15674, "ssl": 15673},
}
_WEB = "web_{mqtt,stomp}"

KEYS: Keys = {
    f"{_WEB}.{{tcp,ssl}}.port web_stomp.port": parse_port,
    f"{_WEB}.{{tcp,ssl}}.ip": parse_host,
    f"{_WEB}.{{tcp,ssl}}.listener": lambda text: () if text == "none" else (values.listener(text),),
    f"{_WEB}.ws_path": parse_url_path,
    f"{_WEB}.allow_origins": values.choice("none"),
    f"{_WEB}.allow_origins.*": values.origin_or_any,
    "web_stomp.ws_frame": values.choice("text", "binary"),
    "{,web_}{mqtt,stomp}.proxy_protocol": values.switch,
    "{mqtt,stomp}.login_timeout": values.integer(1),
}


def translate(conf: Conf) -> Values:
    """Any key of a protocol asks for it. A list of plugins, if there is one, has the last word."""
    sections = {name: name.replace("-", "_") for name in OPTIONAL_PORTS}
    addresses = {}
    for name, ports in OPTIONAL_PORTS.items():
        for kind, usual_port in USUAL_PORTS.get(sections[name], {}).items():
            found = _web_addresses(conf, sections[name], kind, usual_port)
            if found is not None:
                addresses[ports.plain if kind == "tcp" else ports.secure] = found
    written = {key.partition(".")[0] for key in conf.lines}
    asked = {name: section for name, section in sections.items() if section in written}
    return {
        **{setting: found[0].port if found else 0 for setting, found in addresses.items()},
        "listen_on": {setting: found for setting, found in addresses.items() if found},
        "protocols": tuple(asked),
        "optional_terms": {
            name: terms
            for name, section in sections.items()
            if (terms := _terms(conf, name, section)) != OPTIONAL_TERMS[name]
        },
    }


def _web_addresses(
    conf: Conf, section: str, kind: str, usual_port: int
) -> tuple[Address, ...] | None:
    """None if the file says nothing of this port."""
    prefix, old_port = f"{section}.{kind}", conf.get(f"{section}.port") if kind == "tcp" else None
    if not (conf.under(prefix) or old_port):
        return None
    address = Address(
        conf.get(f"{prefix}.ip", ""), conf.get(f"{prefix}.port", old_port or usual_port)
    )
    return tuple(conf.get(f"{prefix}.listener", [address]))


def _terms(conf: Conf, name: str, section: str) -> ClientTerms:
    usual = OPTIONAL_TERMS[name]
    timeout_ms = conf.get(f"{section.removeprefix('web_')}.login_timeout")
    if websocket := usual.websocket:
        origins = tuple(conf.each(f"{section}.allow_origins").values())
        websocket = websocket._replace(
            prefers_text=websocket.prefers_text and conf.get(f"{section}.ws_frame") != "binary",
            path=conf.get(f"{section}.ws_path", websocket.path),
            origins=() if ANY_ORIGIN in origins else origins,
        )
    return usual._replace(
        handshake_timeout_s=timeout_ms / 1000 if timeout_ms else usual.handshake_timeout_s,
        expects_proxy_header=conf.get(f"{section}.proxy_protocol", False),
        websocket=websocket,
    )
