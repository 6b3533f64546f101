"""The network seam. What is asked of real loopback sockets is asked of simulated ones too."""

import errno
import socket
from random import Random

import pytest
import trio
import trio.testing

from chaos.sim.network import SimulatedNetwork
from cluster.links import MAX_PAYLOAD_BYTES
from cluster.network import Address, LocalNetwork, SocketWriter
from tests.cluster.links.world import SECRET, Node, address_of, credentials_for, until

ANY_PORT = Address("127.0.0.1", 0)


@pytest.fixture(params=["real", "simulated"])
async def network(request, nursery):
    if request.param == "real":
        return LocalNetwork("127.0.0.1")
    simulated = SimulatedNetwork(Random(0))
    nursery.start_soon(simulated.run)
    return simulated.host("127.0.0.1")


@pytest.fixture
async def pair(network):
    listener = await network.listen(ANY_PORT)
    sockets = await network.connect(listener.local_address), await listener.accept()
    listener.close()
    yield sockets
    for end in sockets:
        end.close()


async def read_all(end):
    data = bytearray()
    while chunk := await end.receive(1 << 20):
        data += chunk
    return data


@pytest.mark.parametrize("text", ["node-1.example:5672", "10.0.0.1:0", "[::1]:65535"])
def test_an_address_prints_as_it_was_written(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["", "host", "host:", ":1", "h:-1", "h:65536", "::1:80", "[]:1"])
def test_a_bad_address_is_quoted_in_its_error(text):
    with pytest.raises(ValueError) as caught:
        Address.parse(text)
    assert repr(text) in str(caught.value)


async def test_a_writer_keeps_what_the_socket_does_not_take(pair, nursery):
    near, far = pair
    assert near.local_address == far.remote_address
    writer, random = SocketWriter(near), Random(6)
    writer.on_drained = near.close
    nursery.start_soon(writer.run)
    pieces = [random.randbytes(size) for size in [12_000_000, *range(300), 100_000, 5]]
    for piece in pieces:
        writer.send(piece)
    assert writer.backlog_bytes > 0
    assert await read_all(far) == b"".join(pieces)
    assert writer.backlog_bytes == 0


@pytest.mark.parametrize("sizes", [[50, 20_000, 0, 7], [50, 12_000_000, 50, 900], [3] * 2000])
async def test_a_writer_sends_parts_end_to_end(pair, nursery, sizes):
    near, far = pair
    writer, parts = SocketWriter(near), list(map(Random(6).randbytes, sizes))
    nursery.start_soon(writer.run)
    writer.send_parts(parts)
    writer.send_parts(parts)
    writer.send_each([b"end"])
    writer.on_drained = near.close
    assert await read_all(far) == 2 * b"".join(parts) + b"end"
    assert writer.backlog_bytes == 0


async def test_a_writer_ends_quietly_when_its_socket_breaks(pair):
    near, far = pair
    writer = SocketWriter(near)
    writer.send(bytes(30_000_000))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(writer.run)
        nursery.start_soon(writer.drain)
        far.close()
    writer.send(b"into the void")
    assert (writer.is_broken, writer.backlog_bytes) == (True, 0)
    assert await near.receive(1) == b""


async def test_closing_wakes_a_blocked_receive(pair):
    near, _ = pair

    async def close_later():
        await trio.testing.wait_all_tasks_blocked()
        near.close()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(close_later)
        assert await near.receive(1) == b""
    with pytest.raises(OSError):
        near.try_send(b"x")


async def test_a_port_is_taken_while_it_listens_and_refuses_afterwards(network):
    listener = await network.listen(ANY_PORT)
    with pytest.raises(OSError) as caught:
        await network.listen(listener.local_address)
    assert caught.value.errno == errno.EADDRINUSE
    listener.close()
    with pytest.raises(ConnectionRefusedError):
        await network.connect(listener.local_address)
    with pytest.raises(trio.ClosedResourceError):
        await listener.accept()


async def test_accept_outlasts_a_shortage_of_descriptors(monkeypatch):
    network, accept = LocalNetwork("127.0.0.1"), socket.socket.accept

    def fail_once(raw):
        monkeypatch.setattr(socket.socket, "accept", accept)
        raise OSError(errno.EMFILE, "Too many open files")

    listener = await network.listen(ANY_PORT)
    near = await network.connect(Address("localhost", listener.local_address.port))
    monkeypatch.setattr(socket.socket, "accept", fail_once)
    far = await listener.accept()
    assert far.remote_address == near.local_address
    for end in (near, far, listener):
        end.close()


async def test_real_links_carry_the_largest_message_and_notice_a_stop(nursery):
    network, nodes, addresses = LocalNetwork("127.0.0.1"), [], {}
    for name in ("ann", "bob"):
        listener = await network.listen(ANY_PORT)
        addresses[name] = listener.local_address
        nodes.append(Node(name, network, credentials_for(SECRET, name)))
        nursery.start_soon(nodes[-1].run, listener)
    ann, bob = nodes
    payload = Random(7).randbytes(MAX_PAYLOAD_BYTES // 140) * 140
    ann.links.set_addresses(addresses)
    await until(lambda: bob.peers)
    ann.links.send("bob", payload)
    async with bob.links.open_bulk("ann") as stream:
        await stream.send(b"echo")
        assert await stream.receive() == b"echo"
    await until(lambda: bob.messages, timeout_s=60)
    is_intact = bytes(bob.messages[0]) == payload
    assert is_intact
    bob.scope.cancel()
    await until(lambda: not ann.peers)


@pytest.fixture
async def ends(world):
    listener = await world.network.host("bob").listen(address_of("bob"))
    return await world.socket("ann", "bob"), await listener.accept()


async def test_a_cut_holds_one_direction_until_it_heals(world, clock, ends):
    ann, bob = ends
    world.network.set_delay("ann", "bob", 0.01, jitter_s=0.5)
    world.network.cut("ann", "bob")
    for number in range(100):
        ann.try_send(bytes([number]))
    bob.try_send(b"!")
    assert await ann.receive(9) == b"!"
    ann.close()
    with pytest.raises(trio.TooSlowError), trio.fail_after(60):
        await bob.receive(9)
    world.network.heal()
    assert await read_all(bob) == bytes(range(100))


async def test_a_power_cut_is_silent_until_the_host_is_back(world, clock, ends):
    ann, _ = ends
    world.network.crash("bob", reset=False)
    ann.try_send(b"anyone there?")
    with pytest.raises(trio.TooSlowError), trio.fail_after(60):
        await ann.receive(9)
    world.network.host("bob")
    with trio.fail_after(0.01):
        assert await ann.receive(9) == b""


async def test_a_killed_process_resets_its_peers_and_cannot_dial(world, clock, ends):
    ann, _ = ends
    dead = world.network.host("bob")
    world.network.crash("bob", reset=True)
    with trio.fail_after(0.01):
        assert await ann.receive(9) == b""
    with pytest.raises(ConnectionRefusedError):
        await world.socket("ann", "bob")
    with pytest.raises(OSError, match="down"):
        await dead.connect(address_of("ann"))


async def test_a_reset_breaks_both_ends_and_loses_what_is_in_flight(world, clock, ends):
    ends[0].try_send(b"lost")
    world.network.reset_connections("bob", "ann")
    await trio.sleep(1)
    for end in ends:
        assert await end.receive(9) == b""
        with pytest.raises(BrokenPipeError):
            end.try_send(b"x")
