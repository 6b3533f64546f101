"""The wrapper and its certificates, with no broker behind them."""

import random
import ssl
from contextlib import asynccontextmanager, closing

import pytest
import structlog
import trio
import trustme
from cryptography.hazmat.primitives import serialization
from structlog.testing import LogCapture

from broker.model.errors import FatalError
from broker.node import sources
from broker.node.process import tls_options
from broker.transport import tls
from broker.transport.certificates import Certificates
from cluster.links import CredentialsError
from cluster.network import Address, LocalNetwork, SocketWriter


@pytest.fixture
def logged():
    return LogCapture()


@pytest.fixture
def load(authority, logged):
    def load(**flags):
        files = {"tls_cert": authority.cert_file, "tls_key": authority.key_file}
        files["tls_ca"] = authority.ca_file
        given = {key: str(value) for key, value in (files | flags).items() if value}
        log = structlog.wrap_logger(None, [logged], structlog.BoundLogger)
        return Certificates(tls_options(sources.load(given, {})), log), log

    return load


@asynccontextmanager
async def connected(certificates, log, context=None):
    """The client's stream and the server's socket, before the handshake."""
    plain = await LocalNetwork("").listen(Address("127.0.0.1", 0))
    with closing(tls.TlsListener(plain, certificates, log)) as listener:
        async with await trio.open_tcp_stream(*listener.local_address) as tcp:
            client = trio.SSLStream(tcp, context, server_hostname="127.0.0.1") if context else tcp
            with closing(await listener.accept()) as server:
                yield client, server


async def greet(client, server):
    async def speak():
        try:
            await client.send_all(b"hello")
        except trio.BrokenResourceError:
            await client.aclose()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(speak)
        return await server.receive(100)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_slow_reader_gets_every_byte_and_a_clean_end(authority, load, version):
    context, chance = authority.client(), random.Random(1)
    context.maximum_version = version
    pieces = [chance.randbytes(chance.choice([1, 900, 20_000, 700_000])) for _ in range(100)]
    async with connected(*load(), context) as (client, server), trio.open_nursery() as nursery:
        await greet(client, server)
        writer = SocketWriter(server)
        writer.on_drained = server.close
        for piece in pieces:
            writer.send(piece)
        assert writer.backlog_bytes
        nursery.start_soon(writer.run)
        assert b"".join([data async for data in client]) == b"".join(pieces)
        nursery.cancel_scope.cancel()


async def test_data_that_arrives_with_the_close_is_read(authority, load):
    async with connected(*load(), authority.client()) as (client, server):
        await greet(client, server)
        await client.send_all(b"last words")
        await client.aclose()
        assert [await server.receive(6) for _ in range(3)] == [b"last w", b"ords", b""]


async def test_a_reader_is_called_for_what_is_already_decrypted(authority, load):
    async with connected(*load(), authority.client()) as (client, server):
        await greet(client, server)
        await client.send_all(b"one record")
        pieces = []

        def read_a_little():
            pieces.append(server.try_receive(4) or b"")
            return len(b"".join(pieces)) < 10

        with trio.fail_after(10):
            await server.serve_reads(read_a_little)
        assert b"".join(pieces) == b"one record"


async def test_a_silent_client_is_dropped(load, logged, monkeypatch):
    monkeypatch.setattr(tls, "HANDSHAKE_TIMEOUT_S", 0.05)
    async with connected(*load()) as (client, server):
        assert await server.receive(100) == b"" == await client.receive_some()
    assert "took longer" in logged.entries[0]["cause"]


async def test_refused_clients_are_logged_with_the_cause(authority, load, logged):
    strict = load(tls_client_certs="required")
    for context in (None, authority.client(), authority.client("ann", issuer=trustme.CA())):
        async with connected(*strict, context) as pair:
            assert await greet(*pair) == b""
    plain, bare, untrusted = (entry["cause"] for entry in logged.entries)
    assert "wrong version" in plain and "did not return a cert" in bare
    assert "not trusted" in untrusted


async def test_a_certificate_names_its_user(authority, load):
    async def user(context, **flags):
        async with connected(*load(**flags), context) as (client, server):
            assert await greet(client, server) == b"hello"
            return tls.certified_user(server)

    assert await user(authority.client("ann"), tls_login_from="common_name") == "ann"
    assert (await user(authority.client("ann"))).startswith("CN=ann,OU=")
    assert await user(authority.client()) is None
    assert await user(authority.client("ann"), tls_ca=None) is None


def test_a_half_replaced_pair_keeps_the_former_until_it_is_whole(authority, load, logged):
    certificates, _ = load()
    former, issued = certificates.current, authority.ca.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(authority.cert_file)
    certificates.reload_if_changed()
    certificates.reload_if_changed()
    assert certificates.current is former
    (warning,) = logged.entries
    assert "mismatch" in warning["cause"]

    issued.private_key_pem.write_to_path(authority.key_file)
    certificates.reload_if_changed()
    assert certificates.current is not former


def test_bad_files_are_named(authority, load, tmp_path):
    (junk := tmp_path / "junk").write_text("not a certificate")
    key = serialization.load_pem_private_key(authority.key_file.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = tmp_path / "locked"
    locked.write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"x")))
    for flags, expected in [
        ({"tls_cert": tmp_path / "absent"}, "absent: No such file"),
        ({"tls_key": tmp_path / "absent"}, "absent: No such file"),
        ({"tls_ca": tmp_path / "absent"}, "absent: No such file"),
        ({"tls_cert": junk}, "junk holds no certificate"),
        ({"tls_key": junk}, "junk: not pem"),
        ({"tls_ca": junk}, "junk: no certificate"),
        ({"tls_key": locked}, "locked is encrypted"),
        ({"tls_key": None}, "also needs --tls-key"),
        ({"tls_ca": None, "tls_client_certs": "required"}, "--tls-ca"),
        ({"amqps_port": 5672}, "--amqp-port and --amqps-port are both 5672"),
    ]:
        with pytest.raises((FatalError, CredentialsError), match=expected):
            load(**flags)


def test_an_idle_connection_keeps_no_large_buffers(load, authority):
    async def echo_much():
        async with connected(*load(), authority.client()) as (client, server):
            await greet(client, server)
            engine, sizes, data = server._tls, [], random.Random(1).randbytes(200_000)

            def measuring(function):
                return lambda given: sizes.append(len(given)) or function(given)

            engine.encrypt, engine.decrypt = measuring(engine.encrypt), measuring(engine.decrypt)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.send_all, data)
                received = b""
                while len(received) < len(data):
                    received += await server.receive(len(data))
            sent_bytes, echoed = 0, b""
            while len(echoed) < len(data):
                sent_bytes += server.try_send(received[sent_bytes:])
                echoed += await client.receive_some()
            assert echoed == data
            assert max(sizes) <= tls.PIECE_BYTES and not server._unsent.obj

    trio.run(echo_much)
