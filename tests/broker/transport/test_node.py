"""A real node that serves TLS to other machines, and plain text only at another address."""

import asyncio
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import h2.config
import h2.connection
import h2.events
import pika
import pytest
import requests
import rstream
import websocket

from broker.cli.api import ManagementClient
from chaos import mqtt_packets
from chaos.clusters.base import wait_for
from chaos.clusters.processes import leveret_nodes, loopback_hosts
from tests.broker.transport.conftest import Authority


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def node(authority):
    (node,) = leveret_nodes(authority.directory, loopback_hosts(1))
    (node.public,) = loopback_hosts(1)
    authority.issue_server(node.public)
    node.command += [f"--tls-cert={authority.cert_file}", f"--tls-key={authority.key_file}"]
    node.command += [f"--tls-ca={authority.ca_file}", "--tls-login-from=common-name"]
    node.command += [f"--bind={node.public}", f"--plain-bind={node.host}"]
    node.command += [f"--stream-advertised-host={node.public}"]
    node.command += ["--protocols=mqtt,stomp,web-stomp"]
    node.start()
    try:
        node.wait_ready()
        yield node
        assert node.terminate() == 0 and "Traceback" not in node.log()
    finally:
        node.kill()


@pytest.fixture
def api(node, authority):
    return ManagementClient(f"https://{node.public}:15671", {}, str(authority.ca_file), None)


def connect(node, context, **options):
    tls = pika.SSLOptions(context, node.public)
    parameters = pika.ConnectionParameters(node.public, 5671, ssl_options=tls, **options)
    return pika.BlockingConnection(parameters)


def status_over_h2(stream, path):
    client = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False))
    client.initiate_connection()
    headers = {":method": "GET", ":scheme": "https", ":authority": "localhost", ":path": path}
    client.send_headers(1, list(headers.items()), end_stream=True)
    stream.sendall(client.data_to_send())
    while data := stream.recv(65536):
        for event in client.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                return dict(event.headers)[b":status"]
    return None


def test_a_shovel_moves_messages_with_tls_and_a_client_certificate(node, authority):
    identity = authority.directory / "shovel.pem"
    issued = authority.ca.issue_cert("shovel.example", common_name="guest")
    issued.private_key_and_cert_chain_pem.write_to_path(identity)
    files = f"cacertfile={authority.ca_file}&certfile={identity}"
    uri = f"amqps://nobody:wrong@{node.public}?auth_mechanism=external&{files}"
    shovel = {"src-uri": uri, "src-queue": "from", "dest-uri": uri, "dest-queue": "to"}
    bodies = [b"%d" % number for number in range(200)] + [bytes(range(256)) * 12_000]
    with connect(node, authority.client()) as connection:
        (channel := connection.channel()).confirm_delivery()
        channel.queue_declare("from", durable=True)
        for body in bodies:
            channel.basic_publish("", "from", body)
        node.api("PUT", "parameters/shovel/%2F/tls", {"value": shovel})
        wait_for(lambda: node.api("GET", "shovels")[0]["forwarded"] == len(bodies), "the shovel")
        ends = [each for each in node.api("GET", "connections") if each["user_provided_name"]]
        assert [(each["ssl"], each["auth_mechanism"]) for each in ends] == [(True, "EXTERNAL")] * 2
        node.api("DELETE", "parameters/shovel/%2F/tls")
        assert [channel.basic_get("to", auto_ack=True)[2] for _ in bodies] == bodies
        assert channel.queue_delete("from").method.message_count == 0


def test_a_large_message_makes_the_round_trip(node, authority):
    body = bytes(range(256)) * 40_000
    with connect(node, authority.client()) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("large", durable=True)
        channel.basic_publish("", "large", body)
        assert channel.basic_get("large")[2] == body


def test_a_certificate_logs_its_user_in_and_nobody_else(node, authority, api):
    api.call("PUT", "users/ann", {"password_hash": "", "tags": ""})
    api.call("PUT", "permissions/%2F/ann", dict.fromkeys(("configure", "write", "read"), ".*"))
    external = {"credentials": pika.credentials.ExternalCredentials()}
    with connect(node, authority.client("ann"), **external):
        (shown,) = (each for each in api.get("connections") if each["user"] == "ann")
        assert (shown["ssl"], shown["auth_mechanism"]) == (True, "EXTERNAL")
        assert shown["peer_cert_subject"].startswith("CN=ann")

    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        connect(node, authority.client("bob"), **external)
    with pytest.raises(pika.exceptions.AuthenticationError):
        connect(node, authority.client(), **external)
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        connect(node, authority.client(), credentials=pika.PlainCredentials("ann", ""))


def test_a_stream_client_logs_in_by_certificate_and_is_sent_to_the_tls_port(node, authority, api):
    api.call("PUT", "users/cat", {"password_hash": "", "tags": ""})
    api.call("PUT", "permissions/%2F/cat", dict.fromkeys(("configure", "write", "read"), ".*"))

    async def publish():
        login = {"username": "", "password": "", "ssl_context": authority.client("cat")}
        login["sasl_configuration_mechanism"] = rstream.SlasMechanism.MechanismExternal
        async with rstream.Producer(node.public, 5551, **login) as producer:
            await producer.create_stream("secrets")
            await producer.send_wait("secrets", rstream.AMQPMessage(body=b"psst"))
            return api.get("stream/connections")

    shown = {(c["user"], c["ssl"], c["auth_mechanism"], c["port"]) for c in asyncio.run(publish())}
    assert shown == {("cat", True, "EXTERNAL", 5551)}
    assert api.get("queues/%2F/secrets")["messages"] == 1


def test_an_mqtt_client_logs_in_over_tls(node, authority, api):
    plain = socket.create_connection((node.public, 8883), 10)
    with authority.client().wrap_socket(plain, server_hostname=node.public) as device:
        device.sendall(mqtt_packets.connect(4, "pump", ("guest", "guest")))
        assert device.recv(4) == b"\x20\x02\x00\x00"
        [shown] = [each for each in api.get("connections") if each.get("client_id") == "pump"]
        assert (shown["ssl"], shown["port"]) == (True, 8883)


def test_only_tls_is_public(node, api):
    listeners = {e["protocol"]: e["ip_address"] for e in api.get("overview")["listeners"]}
    assert listeners["amqp/ssl"] == listeners["https"] == node.public != listeners["amqp"]
    for port in (5672, 15672):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((node.public, port))


def test_https_speaks_h2_and_outlives_bad_requests(node, authority):
    context = authority.client()
    context.set_alpn_protocols(["h2"])

    def get(path):
        plain = socket.create_connection((node.public, 15671), timeout=10)
        with context.wrap_socket(plain, server_hostname=node.public) as stream:
            assert stream.selected_alpn_protocol() == "h2"
            return status_over_h2(stream, path)

    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{node.public}:15671/", timeout=10)
    with suppress(ConnectionError):
        assert get("/api/queues/\N{SNOWMAN}") != b"200"
    assert get("/api/health/checks/ready-to-serve-clients") == b"200"


def test_a_renewed_certificate_is_served_and_open_connections_stay(node, authority, api):
    def served(port):
        return ssl.get_server_certificate((node.public, port), timeout=10)

    assert api.get("health/checks/certificate-expiration/1/months") == {"status": "ok"}
    with connect(node, authority.client()) as connection:
        authority.issue_server(node.public, not_after=datetime.now(UTC) + timedelta(days=10))
        renewed = authority.cert_file.read_text()
        wait_for(lambda: served(5671) == served(15671) == renewed, "the new certificate")
        connection.channel().queue_declare("still-here", durable=True)
    assert api.get("health/checks/certificate-expiration/1/weeks") == {"status": "ok"}
    with pytest.raises(Exception, match="the TLS certificate is valid until"):
        api.get("health/checks/certificate-expiration/1/months")


STOMP_LOGIN = "CONNECT\naccept-version:1.2\nlogin:far\npasscode:away\n\n\0"


@pytest.fixture
def remote_user(node):
    node.api("PUT", "users/far", {"password": "away", "tags": ""})
    node.api("PUT", "permissions/%2F/far", dict.fromkeys(("configure", "write", "read"), ""))


def test_stomp_is_served_with_tls(node, authority, remote_user):
    plain = socket.create_connection((node.public, 61614), timeout=30)
    with authority.client().wrap_socket(plain, server_hostname=node.public) as stream:
        stream.sendall(STOMP_LOGIN.encode())
        assert stream.recv(1000).startswith(b"CONNECTED")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((node.public, 61613))


def test_a_websocket_is_served_with_tls(node, authority, remote_user):
    plain = socket.create_connection((node.public, 15673), timeout=30)
    with authority.client().wrap_socket(plain, server_hostname=node.public) as stream:
        client = websocket.create_connection(f"wss://{node.public}:15673/ws", socket=stream)
        client.send(STOMP_LOGIN)
        assert client.recv().startswith("CONNECTED")


def test_amqp10_logs_in_by_certificate_and_anonymously(node, authority, api):
    api.call("PUT", "users/dan", {"password_hash": "", "tags": ""})
    api.call("PUT", "permissions/%2F/dan", dict.fromkeys(("configure", "write", "read"), ".*"))
    identity = authority.directory / "dan.pem"
    issued = authority.ca.issue_cert("shovel.example", common_name="dan")
    issued.private_key_and_cert_chain_pem.write_to_path(identity)
    files = f"cacertfile={authority.ca_file}&certfile={identity}"
    uris = {"src": f"amqps://{node.public}?sasl=external&{files}", "dest": f"amqp://{node.host}"}
    shovel = {}
    for end, uri in uris.items():
        shovel |= {f"{end}-protocol": "amqp10", f"{end}-uri": uri, f"{end}-address": f"{end}10"}
    node.api("PUT", "parameters/shovel/%2F/sasl", {"value": shovel})
    wait_for(lambda: any(s["state"] == "running" for s in node.api("GET", "shovels")), "the shovel")
    ends = [each for each in api.get("connections") if each["protocol"] == "AMQP 1-0"]
    node.api("DELETE", "parameters/shovel/%2F/sasl")
    logins = {(each["auth_mechanism"], each["user"], each["ssl"]) for each in ends}
    assert logins == {("EXTERNAL", "dan", True), ("ANONYMOUS", "guest", False)}
