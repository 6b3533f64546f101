"""The keys that change how STOMP clients are served."""

from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_vhost
from broker.protocols.stomp.options import StompOptions

KEYS: Keys = {
    "stomp.{default_vhost,default_topic_exchange}": parse_vhost,
    "stomp.default_user": parse_filled,
    "stomp.default_pass": values.password,
    "stomp.{ssl_cert_login,implicit_connect,hide_server_info,default_nack_requeue}": values.switch,
    "web_stomp.use_http_auth": values.switch,
    "stomp.max_frame_size": values.integer(1),
}


def translate(conf: Conf) -> Values:
    """With RabbitMQ's TLS keys, a certificate replaces a password only if the file says so."""
    usual: Values = {"logs_in_by_certificate": not conf.under("ssl_options")}
    if "stomp.default_pass" in conf.values:
        usual["default_user"] = "guest"
    given = conf.renamed(
        default_vhost="stomp.default_vhost",
        default_user="stomp.default_user",
        default_password="stomp.default_pass",
        logs_in_by_certificate="stomp.ssl_cert_login",
        uses_http_login="web_stomp.use_http_auth",
        connects_implicitly="stomp.implicit_connect",
        hides_server="stomp.hide_server_info",
        topic_exchange="stomp.default_topic_exchange",
        nack_requeues="stomp.default_nack_requeue",
        most_body_bytes="stomp.max_frame_size",
    )
    return {"stomp": StompOptions(**usual | given)}
