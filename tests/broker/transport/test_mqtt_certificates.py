"""MQTT clients that a certificate logs in, on a real node that is set up as RabbitMQ would be."""

import socket

from chaos import mqtt_packets
from chaos.clusters.processes import leveret_nodes, loopback_hosts
from tests.broker.http.support import EVERYTHING

ACCEPTED, BAD_CLIENT_ID, BAD_LOGIN = 0, 2, 4


def test_a_certificate_names_the_user_the_vhost_and_the_client_id(authority):
    (node,) = leveret_nodes(authority.directory, loopback_hosts(1))
    authority.issue_server(node.host)
    (conf := authority.directory / "rabbitmq.conf").write_text(
        f"ssl_options.cacertfile = {authority.ca_file}\n"
        f"ssl_options.certfile = {authority.cert_file}\n"
        f"ssl_options.keyfile = {authority.key_file}\n"
        "ssl_options.verify = verify_peer\n"
        "ssl_options.fail_if_no_peer_cert = false\n"
        "ssl_cert_login_from = common_name\n"
        f"mqtt.listeners.ssl.1 = {node.host}:8883\n"
        "mqtt.listeners.tcp = none\n"
        "mqtt.allow_anonymous = false\n"
        "mqtt.ssl_cert_login = true\n"
        "mqtt.ssl_cert_client_id_from = subject_alternative_name\n"
    )
    node.command += [f"--config={conf}"]

    def return_code(name, client_id):
        plain = socket.create_connection((node.host, 8883), 10)
        with authority.client(name).wrap_socket(plain, server_hostname=node.host) as device:
            device.sendall(mqtt_packets.connect(4, client_id, None))
            return device.recv(4)[3]

    node.start()
    try:
        node.wait_ready()
        node.api("PUT", "vhosts/farm")
        node.api("PUT", "users/ann", {"password_hash": "", "tags": ""})
        node.api("PUT", "permissions/farm/ann", EVERYTHING)
        node.api("PUT", "global-parameters/mqtt_default_vhosts", {"value": {"ann": "farm"}})
        assert return_code("ann", "client.example") == ACCEPTED
        assert return_code("ann", "another") == BAD_CLIENT_ID
        assert return_code("bob", "client.example") == BAD_LOGIN
        assert return_code(None, "client.example") == BAD_LOGIN
    finally:
        node.kill()
