"""Users that a certificate's alternative name gives, and certificates that are revoked."""

import socket
import ssl
import sys
from datetime import UTC, datetime, timedelta

import pika
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from broker.model.errors import FatalError
from broker.transport import revocation
from broker.transport.certificates import alternative_name
from chaos.clusters.base import wait_for
from chaos.clusters.processes import loopback_hosts
from tests.broker.auth.support import example, serving
from tests.broker.http.support import EVERYTHING
from tests.broker.transport.conftest import Authority

TLS_PORTS = 5671, 5551, 8883, 61614  # Both AMQPs, the stream protocol, MQTT and STOMP.


def parsed(pem):
    return x509.load_pem_x509_certificate(pem.bytes())


def key_of(ca):
    return load_pem_private_key(ca.private_key_pem.bytes(), None)


def revocation_list(ca, *issued, hours=24, encoding=Encoding.PEM):
    now = datetime.now(UTC)
    began, ends = now - timedelta(days=1), now + timedelta(hours=hours)
    builder = x509.CertificateRevocationListBuilder(parsed(ca.cert_pem).subject, began, ends)
    for each in issued:
        serial = parsed(each.cert_chain_pems[0]).serial_number
        builder = builder.add_revoked_certificate(
            x509.RevokedCertificateBuilder(serial, began).build()
        )
    return builder.sign(key_of(ca), SHA256()).public_bytes(encoding)


def test_each_kind_of_alternative_name(tmp_path):
    ca = Authority(tmp_path).ca
    principal_name = x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2.3")
    names = [
        *map(x509.DNSName, ("a.example", "b.example")),
        x509.UniformResourceIdentifier("spiffe://shop/till"),
        x509.OtherName(principal_name, b"\x0c\x08ann@corp"),
        x509.OtherName(principal_name, b"\x0c\x81\x80" + b"n" * 128),
        x509.OtherName(principal_name, b"\x02\x01\x41"),
    ]
    root, extension = parsed(ca.cert_pem), x509.SubjectAlternativeName(names)
    dates = root.not_valid_before_utc.replace(tzinfo=None), datetime(2100, 1, 1)
    builder = x509.CertificateBuilder(root.subject, root.subject, root.public_key(), 1, *dates)
    certificate = builder.add_extension(extension, False).sign(key_of(ca), SHA256())
    expected = {
        ("dns", 1): "b.example",
        ("dns", 2): None,
        ("email", 0): None,
        ("uri", 0): "spiffe://shop/till",
        ("other_name", 0): "ann@corp",
        ("other_name", 1): "n" * 128,
        ("other_name", 2): None,
    }
    assert {place: alternative_name(certificate, *place) for place in expected} == expected


def test_a_certificate_among_the_lists_does_not_become_a_ca(tmp_path):
    ca, context = Authority(tmp_path).ca, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "list").write_bytes(revocation_list(ca) + ca.cert_pem.bytes())
    with pytest.raises(FatalError, match="must hold only revocation lists"):
        revocation.enforce([context], [tmp_path / "list"], True)
    assert context.get_ca_certs() == []


@pytest.mark.parametrize(
    "save",
    [
        lambda one, other: one + b"  " + other.replace(b"\n", b"\n  "),
        lambda one, other: one.rstrip() + other,
        lambda one, other: (one + other).replace(b"\n", b"\r\n"),
    ],
    ids=["indented", "no line break", "CRLF"],
)
def test_each_list_in_a_file_is_enforced(tmp_path, save):
    ca, context = Authority(tmp_path).ca, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "lists").write_bytes(save(revocation_list(ca), revocation_list(ca, hours=48)))
    revocation.enforce([context], [tmp_path / "lists"], True)
    assert context.cert_store_stats()["crl"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only containers need it")
def test_a_der_list_needs_no_temporary_directory(tmp_path, monkeypatch):
    """The Kubernetes manifests make the root file system read-only."""
    ca, context = Authority(tmp_path).ca, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "list").write_bytes(revocation_list(ca, encoding=Encoding.DER))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    revocation.enforce([context], [tmp_path / "list"], True)
    assert context.cert_store_stats()["crl"] == 1


def test_a_file_that_ends_within_a_list_is_refused(tmp_path):
    whole = revocation_list(Authority(tmp_path).ca)
    (tmp_path / "lists").write_bytes(whole + whole[:100])
    with pytest.raises(FatalError, match="must hold only revocation lists"):
        revocation.enforce([ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)], [tmp_path / "lists"], True)


def test_a_list_that_cannot_be_looked_at_is_refused_and_does_not_end_the_node(tmp_path):
    (tmp_path / "list").symlink_to("n" * 300)  # Unlike a lack of rights, this fails for root too.
    assert revocation.list_files([tmp_path]) == [tmp_path / "list"]
    with pytest.raises(FatalError, match="cannot use the revocation list"):
        revocation.enforce([], [tmp_path], True)


def test_the_manuals_example_refuses_a_certificate_once_it_is_revoked(tmp_path):
    authority, [host] = Authority(tmp_path), loopback_hosts(1)
    authority.issue_server(host)
    ann, bob = (authority.ca.issue_cert(f"{name}@shop.example") for name in ("ann", "bob"))
    (tmp_path / "revoked").mkdir()
    (tmp_path / "revoked/old.pem").write_bytes(revocation_list(authority.ca))

    def context_of(issued):
        issued.configure_cert(context := authority.client())
        return context

    def open_ports(issued):
        """With TLS 1.2, a client learns of a refusal within the handshake."""
        context, ports = context_of(issued), []
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        for port in TLS_PORTS:
            try:
                plain = socket.create_connection((host, port), 10)
                context.wrap_socket(plain, server_hostname=host).close()
                ports.append(port)
            except (ssl.SSLError, ConnectionResetError):
                pass
        return tuple(ports)

    def findings():
        return {each["kind"]: each["severity"] for each in node.api("GET", "diagnosis")["findings"]}

    config = example("certificates.toml", tmp_path, {})
    with serving(config, host, LEVERET_PROTOCOLS="mqtt,stomp") as node:
        node.api("PUT", "users/ann@shop.example", {"password_hash": "", "tags": ""})
        node.api("PUT", "permissions/%2F/ann@shop.example", EVERYTHING)
        login = {
            "credentials": pika.credentials.ExternalCredentials(),
            "ssl_options": pika.SSLOptions(context_of(ann), host),
        }
        with pika.BlockingConnection(pika.ConnectionParameters(host, 5671, **login)):
            assert [each["user"] for each in node.api("GET", "connections")] == ["ann@shop.example"]
        assert open_ports(ann) == TLS_PORTS

        current = tmp_path / "revoked/new.der"
        current.write_bytes(revocation_list(authority.ca, ann, encoding=Encoding.DER))
        (tmp_path / "revoked/old.pem").unlink()
        wait_for(lambda: open_ports(ann) == (), "the new list to be loaded")
        wait_for(lambda: "certificate revoked" in node.log(), "the cause in the log")

        current.write_bytes(b"half written")
        wait_for(lambda: "certificate_not_reloaded" in findings(), "the finding")
        assert (open_ports(ann), open_ports(bob)) == ((), TLS_PORTS)

        current.write_bytes(revocation_list(authority.ca, hours=-1))
        wait_for(lambda: findings().get("revocation_list_expiring") == "problem", "the finding")
        assert open_ports(bob) == ()
