"""What commands say when the node, the address or the command line is wrong."""

import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from chaos.clusters.processes import CHECKOUT
from tests.broker.cli.support import leveret, one_line_error
from tests.paths import SAMPLES


@contextmanager
def other_http_server(body, tls=None):
    """A web server that answers every GET with `body`, and yields its URL and its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, *_):
            requests.append(f"{self.command} {self.path}")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_a_node_that_is_down_or_silent_is_named_without_the_password():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*port.getsockname())
        url = f"http://ann:secret@{address}"
        refused = one_line_error(leveret("ctl", "--url", url, "list_queues"))
        port.listen()
        silent = one_line_error(leveret("ctl", "delete_queue", "q", "-t", "0.05", LEVERET_URL=url))
    assert f"cannot reach http://{address}: Connection refused" in refused
    assert "did not answer within 0.05 s; the change may still take effect" in silent
    assert "secret" not in refused + silent


@pytest.mark.parametrize(
    "url", ["amqp://a:secret@127.0.0.1", "http://a:secret/x@127.0.0.1", "http://[::1", ""]
)
def test_a_bad_url_is_explained_but_not_repeated(url):
    error = one_line_error(leveret("ctl", "--url", url, "ping"))
    assert "the URL should read like" in error and "secret" not in error


def test_the_login_and_the_port_come_from_where_people_put_them(node):
    for url in (node.host, f"{node.http_url}/api/", f"http://guest:gu%65st@{node.host}:15672/"):
        assert leveret("ctl", "ping", LEVERET_URL=url).exit_code == 0
    result = leveret("ctl", "ping", LEVERET_URL=node.host, LEVERET_DEFAULT_USER="founder")
    assert "refused the login of 'founder'" in one_line_error(result)
    assert "management port" in one_line_error(leveret("ctl", "ping", "--url", node.amqp_address))


def test_another_web_server_is_told_from_a_node():
    with other_http_server(b"<html>\x1b[2J") as (url, _):
        assert "without JSON" in one_line_error(leveret("ctl", "--url", url, "list_queues"))


def self_signed(path):
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=node")
    valid = datetime(2020, 1, 1), datetime(2120, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid)
    certificate = builder.add_extension(address, False).sign(key, None).public_bytes(Encoding.PEM)
    path.write_bytes(
        certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_the_login_goes_over_https_only_to_a_trusted_node(tmp_path):
    with other_http_server(b'{"name": "guest"}', self_signed(ca := tmp_path / "ca.pem")) as (
        url,
        requests,
    ):
        assert "--cacert" in one_line_error(leveret("ctl", "--url", url, "ping"))
        assert requests == []
        assert leveret("ctl", "--url", url, "--cacert", ca, "ping").exit_code == 0


def test_a_dry_run_is_not_sent_to_a_broker_that_would_carry_it_out():
    with other_http_server(b'{"product_name": "RabbitMQ"}') as (url, requests):
        result = leveret("apply", "--url", url, "--dry-run", "-f", SAMPLES / "topology.yaml")
    assert "is not Leveret" in one_line_error(result)
    assert requests == ["GET /api/overview"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["list_queue"], "did you mean list_queues?"),
        (["join_cluster", "n1"], "leveret serve --join"),
        (["add_member", "jobs"], "Missing argument 'NODE' (see `leveret ctl add_member --help`)"),
        (["ping", "\x1b[2J"], r"\x1b[2J"),
        (["grow", "n1"], "all, even"),
        (["grow", "n1", "all", "--queue-pattern", "("], "not a regular expression"),
    ],
)
def test_misuse_is_one_line(words, expected):
    result = leveret("ctl", *words)
    assert result.exit_code == 2 and expected in one_line_error(result)


def test_help_needs_no_node():
    assert "Replicas:" in leveret("ctl").stdout
    assert "Columns by default: name, messages." in leveret("ctl", "help", "list-queues").stdout


def test_ctl_imports_none_of_the_server(node):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "broker",
        "ctl",
        "--url",
        node.host,
        "ping",
    ]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"trio", "msgspec", "yaml", "rich", "structlog", "cluster", "storage"}
