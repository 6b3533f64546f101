"""Who is let in, and what the others are told."""

import ssl
from random import Random

import msgspec
import pytest
import trio
from cryptography.hazmat.primitives import serialization as pem

from cluster.links import Credentials, CredentialsError, Hello, credentials
from cluster.links.connector import MAX_PENDING_HANDSHAKES
from cluster.links.handshake import Greeting, greet
from tests.cluster.links.world import address_of, until


def greeting_from_ann(oldest_version=1, newest_version=1, boot_id=1):
    return Greeting(Hello("ann", 1, boot_id, 0), 7000, oldest_version, newest_version, "bob")


async def assert_refused_once(*nodes, because):
    await trio.sleep(4)
    for node in nodes:
        assert node.events == []
        (line,) = node.warnings
        assert because in line["cause"]
        assert "exc_info" not in line


async def read_to_the_end(socket):
    while await socket.receive(4096):
        pass


async def test_a_wrong_secret_is_refused(world, clock):
    bob = await world.start("bob", "ann", secret="open barley")
    ann = await world.start("ann", "bob")
    await assert_refused_once(ann, bob, because="same cluster secret")


async def test_a_dialler_that_trusts_us_must_still_show_a_good_certificate(world, clock):
    bob = await world.start("bob")
    foreign = Credentials.from_secret("open barley", "ann")
    foreign.dialling.verify_mode = ssl.CERT_NONE
    ann = await world.start("ann", "bob", credentials=foreign)
    await assert_refused_once(ann, bob, because="same cluster secret")


async def test_another_cluster_is_refused(world, clock):
    bob = await world.start("bob", cluster_id=0xB)
    ann = await world.start("ann", "bob", cluster_id=0xA)
    await assert_refused_once(ann, bob, because="cluster a and 'bob' to cluster b")


async def test_a_node_without_a_cluster_may_link_to_one(world, clock):
    bob = await world.start("bob", cluster_id=0xB)
    ann = await world.start("ann", "bob")
    await trio.sleep(0.1)
    assert (ann.peers["bob"].cluster_id, bob.peers["ann"].cluster_id) == (0xB, 0)


@pytest.mark.parametrize(("name", "cause"), [("ann", "both ends are named"), ("cat", "'cat'")])
async def test_the_wrong_node_at_an_address_is_refused(world, clock, name, cause):
    other = await world.start(name, host="bob")
    ann = await world.start("ann", "bob")
    await assert_refused_once(ann, other, because=cause)


async def test_versions_must_overlap(world, clock):
    bob = await world.start("bob")
    for _ in range(3):
        connection = await world.secure_connection("ann", "bob")
        with pytest.raises(ConnectionError, match="versions 2 to 3"):
            await greet(connection, lambda: greeting_from_ann(2, 3), 1)
    await assert_refused_once(bob, because="versions 2 to 3")

    await greet(await world.secure_connection("ann", "bob"), lambda: greeting_from_ann(1, 3), 1)
    await trio.sleep(0.1)
    assert bob.events == ["up ann"]


@pytest.mark.parametrize("greeting", [b"", b"{}", b'{"hello":{"name":"\xff"}}', b" " * 5000])
async def test_a_malformed_greeting_is_refused(world, clock, greeting):
    bob = await world.start("bob")
    (await world.secure_connection("ann", "bob")).send(greeting)
    await assert_refused_once(bob, because="its greeting is")


async def test_a_new_link_replaces_the_old_one(world, clock):
    bob = await world.start("bob")
    old = await world.secure_connection("ann", "bob")
    await greet(old, greeting_from_ann, 1)
    new = await world.secure_connection("ann", "bob")
    await greet(new, greeting_from_ann, 1)
    await trio.sleep(0.1)
    old.send(b"old")
    new.send(b"new")
    await trio.sleep(0.1)
    assert bob.events == ["up ann", "down ann", "up ann"]
    assert bob.messages == [b"new"]


async def test_another_boot_gets_the_link_only_once_the_running_one_is_silent(world, clock):
    bob = await world.start("bob")
    old = await world.secure_connection("ann", "bob")
    await greet(old, greeting_from_ann, 1)
    await world.start("ann", "bob", boot_id=2)
    for _ in range(10):
        old.send(b"alive")
        await trio.sleep(0.3)
    assert (bob.events, bob.peers["ann"].boot_id) == (["up ann"], 1)

    await trio.sleep(1.5)
    assert (bob.events, bob.peers["ann"].boot_id) == (["up ann", "down ann", "up ann"], 2)


async def test_a_stale_connection_does_not_displace_a_live_one(world, clock):
    bob = await world.start("bob")
    stale = await world.secure_connection("ann", "bob")
    stale.send(msgspec.json.encode(greeting_from_ann()))
    await world.start("ann", "bob", boot_id=2)
    await until(lambda: bob.peers)
    stale.send(b"")  # Its confirmation, much delayed.
    stale.send(b"stale")
    await trio.sleep(0.5)
    assert (bob.events, bob.messages, bob.peers["ann"].boot_id) == (["up ann"], [], 2)


async def test_a_frozen_node_is_redialled_every_second(world, clock):
    listener = await world.network.host("bob").listen(address_of("bob"))
    await world.start("ann", "bob")
    sockets = []
    with trio.move_on_after(5.5):
        while True:
            sockets.append(await listener.accept())
    assert len(sockets) == 6


async def test_a_slow_name_lookup_still_gives_a_link(world, clock, monkeypatch):
    host = world.network.host("ann")
    connect = host.connect

    async def connect_slowly(address):
        await trio.sleep(5.5)
        return await connect(address)

    monkeypatch.setattr(host, "connect", connect_slowly)
    bob = await world.start("bob")
    await world.start("ann", "bob")
    await trio.sleep(20)
    assert (bob.events, bob.warnings) == (["up ann"], [])


@pytest.mark.parametrize("noise", [b"AMQP\0\0\x09\x01", b"GET / HTTP/1.1\r\n\r\n"])
async def test_a_client_at_the_wrong_port_harms_only_itself(world, clock, noise):
    _, bob = await world.linked("ann", "bob")
    for _ in range(3):
        socket = await world.socket("client", "bob")
        socket.try_send(noise)
        with trio.fail_after(1.1):
            await read_to_the_end(socket)
    assert bob.events == ["up ann"]
    assert [line["peer"] for line in bob.warnings] == ["client"]


async def test_damaged_ciphertext_resets_the_link(world, clock):
    bob = await world.start("bob")
    connection = await world.secure_connection("ann", "bob")
    await greet(connection, greeting_from_ann, 1)
    await until(lambda: bob.peers)
    connection._socket.try_send(b"\x17\x03\x03\x00\x40" + Random(3).randbytes(64))
    await trio.sleep(0.1)
    assert (bob.events, bob.messages, len(bob.warnings)) == (["up ann", "down ann"], [], 1)


async def test_a_handshake_that_trickles_is_cut_off(world, clock):
    await world.start("bob")
    socket = await world.socket("client", "bob")
    socket.try_send(b"\x16\x03\x01\x10\x00")
    with pytest.raises(OSError):
        for _ in range(14):
            await trio.sleep(0.5)
            socket.try_send(b"\x01")


async def test_idle_connections_cannot_lock_a_peer_out(world, clock):
    bob = await world.start("bob")
    idlers = [await world.socket("client", "bob") for _ in range(MAX_PENDING_HANDSHAKES + 1)]
    with trio.fail_after(0.1):
        await read_to_the_end(idlers[0])
    await world.start("ann", "bob")
    await trio.sleep(0.1)
    assert bob.events == ["up ann"]


@pytest.fixture
def files(tmp_path):
    ca_key, key = (credentials._derive_key("an operator's", what) for what in ("ca", "node"))
    contents = {
        "ca": credentials._authority_certificate(ca_key).public_bytes(pem.Encoding.PEM),
        "certificate": credentials._node_certificate(key, ca_key).public_bytes(pem.Encoding.PEM),
    }
    for name, private, encryption in [
        ("key", key, pem.NoEncryption()),
        ("other", ca_key, pem.NoEncryption()),
        ("locked", key, pem.BestAvailableEncryption(b"passphrase")),
    ]:
        contents[name] = private.private_bytes(
            pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption
        )
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


async def test_an_operators_certificates_work(world, clock, files):
    own = Credentials.from_files(files / "ca", files / "certificate", files / "key")
    bob = await world.start("bob", credentials=own)
    await world.start("ann", "bob", credentials=own)
    await trio.sleep(0.1)
    assert bob.events == ["up ann"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("absent certificate key", "absent: No such file"),
        ("key certificate key", "CA certificate .* no certificate"),
        ("ca certificate other", "key values mismatch"),
        ("ca certificate locked", "is encrypted"),
    ],
)
def test_unusable_files_are_named(files, names, cause):
    with pytest.raises(CredentialsError, match=cause):
        Credentials.from_files(*(files / name for name in names.split()))


def test_an_empty_secret_is_refused():
    with pytest.raises(CredentialsError, match="empty"):
        Credentials.from_secret("", "ann")
