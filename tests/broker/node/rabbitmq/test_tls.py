"""The finer points of TLS that a rabbitmq.conf sets, on real sockets."""

import ssl

import pytest
import structlog
from cryptography.hazmat.primitives import serialization

from broker.node.process import tls_options
from broker.transport import tls
from broker.transport.certificates import Certificates
from tests.broker.transport.conftest import Authority
from tests.broker.transport.test_sockets import connected, greet

FILES = (
    "ssl_options.certfile = cert.pem\nssl_options.keyfile = key.pem\n"
    "ssl_options.cacertfile = ca.pem\n"
)
VERIFYING = f"{FILES}ssl_options.verify = verify_peer\n"


@pytest.fixture
def authority(home):
    authority = Authority(home)
    authority.issue_server("127.0.0.1")
    return authority


@pytest.fixture
def meet(read, authority):
    """What the server knows of a client once it has greeted, or None if it is refused."""

    async def meet(text, context):
        log = structlog.wrap_logger(structlog.ReturnLogger())
        certificates = Certificates(tls_options(read(text)), log)
        async with connected(certificates, log, context) as (client, server):
            if await greet(client, server):
                return tls.describe_security(server) | {"user": tls.certified_user(server)}
        return None

    return meet


async def test_versions_and_ciphers_are_limited(meet, authority):
    old, cipher = authority.client(), "ECDHE-ECDSA-CHACHA20-POLY1305"
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    assert await meet(f"{FILES}ssl_options.versions.1 = tlsv1.3", old) is None
    text = f"{FILES}ssl_options.versions.1 = tlsv1.2\nssl_options.ciphers.1 = {cipher}"
    assert (await meet(text, authority.client()))["ssl_cipher"] == cipher


@pytest.mark.parametrize(("depth", "is_served"), [(0, False), (1, True)])
async def test_depth_limits_the_cas_between_a_client_and_the_root(
    meet, authority, depth, is_served
):
    context = authority.client("ann", issuer=authority.ca.create_child_ca())
    assert bool(await meet(f"{VERIFYING}ssl_options.depth = {depth}", context)) == is_served


@pytest.mark.parametrize(("index", "user"), [(0, "client.example"), (1, None)])
async def test_an_alternative_name_names_the_user(meet, authority, index, user):
    text = f"ssl_cert_login_from = subject_alternative_name\nssl_cert_login_san_index = {index}"
    assert (await meet(VERIFYING + text, authority.client("ann")))["user"] == user


async def test_a_key_is_opened_with_its_password_and_the_ca_file_completes_the_chain(
    meet, authority
):
    client, intermediate = authority.client(), authority.ca.create_child_ca()
    issued = intermediate.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(authority.cert_file)
    intermediate.cert_pem.write_to_path(authority.ca_file, append=True)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    encryption = serialization.BestAvailableEncryption(b"bunnies")
    authority.key_file.write_bytes(key.private_bytes(*form, encryption))
    assert await meet(f"{FILES}ssl_options.password = bunnies", client)
