import pytest
import trio

from cluster.links import MalformedMessage, http2, session
from tests.cluster.links.world import address_of, until


@pytest.mark.parametrize("is_opened_by_dialler", [True, False])
async def test_either_side_opens_a_stream_even_without_an_address(
    world, clock, is_opened_by_dialler
):
    bob = await world.start("bob")
    ann = await world.start("ann", "bob")
    await until(lambda: bob.peers)
    opener, name = (ann, "bob") if is_opened_by_dialler else (bob, "ann")
    async with opener.links.open_bulk(name) as stream:
        for payload in (b"", b"ping", bytes(range(256)) * 4000):
            await stream.send(payload)
            assert await stream.receive() == payload


async def echo(opener, name):
    async with opener.links.open_bulk(name) as stream:
        await stream.send(b"ping")
        return await stream.receive()


@pytest.mark.parametrize("old_host", ["nowhere", "cat"])
async def test_a_stream_reaches_a_peer_whose_given_address_is_outdated(world, clock, old_host):
    _, bob = await world.linked("ann", "bob")
    await world.start("cat")
    world.network.host("nowhere")
    bob.links.set_addresses({"ann": address_of(old_host)})

    async def fail():
        with pytest.raises(ConnectionError):
            await echo(bob, "ann")

    async with trio.open_nursery() as nursery:  # Two failures at once must not undo each other.
        nursery.start_soon(fail)
        nursery.start_soon(fail)
    assert [await echo(bob, "ann") for _ in range(2)] == [b"ping", b"ping"]


async def test_the_given_address_is_tried_again_if_the_other_one_fails(world, clock):
    _, bob = await world.linked("ann", "bob")
    world.network.host("nowhere")
    # Behind a NAT, a peer cannot be dialled at the host that its link comes from.
    bob.links._sessions["ann"].listening_address = address_of("nowhere")
    bob.links.set_addresses({"ann": address_of("nowhere")._replace(port=1)})
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await echo(bob, "ann")

    bob.links.set_addresses({"ann": address_of("ann")})
    assert await echo(bob, "ann") == b"ping"


async def test_a_dialler_keeps_to_the_address_that_gave_it_the_link(world, clock):
    ann, _ = await world.linked("ann", "bob")
    ann.links.set_addresses({"bob": address_of("nowhere")})
    assert ann.links.address_of("bob") == address_of("bob")
    assert await echo(ann, "bob") == b"ping"


async def test_there_is_no_stream_without_a_link(world, clock):
    ann = await world.start("ann", "bob")
    with pytest.raises(ConnectionError, match="no link with 'bob'"):
        async with ann.links.open_bulk("bob"):
            pass


async def test_a_slow_reader_holds_up_its_stream_and_not_the_link(world, clock, monkeypatch):
    monkeypatch.setattr(http2, "WINDOW_BYTES", 1 << 20)  # A pure sender needs credit too.
    ann, bob = await world.linked("ann", "bob")
    sent, received = [], []

    async def read_late(name, stream):
        await trio.sleep(5)
        assert len(sent) < 8
        assert bob.messages == [b"vote"]
        with pytest.raises(ConnectionError, match="ended"):
            while True:
                received.append(await stream.receive())

    bob.serve_bulk = read_late
    async with ann.links.open_bulk("bob") as stream:
        for number in range(40):
            sent.append(bytes([number]) * 100_000)
            await stream.send(sent[-1])
            if number == 1:
                ann.links.send("bob", b"vote")
    await trio.sleep(0.1)
    assert received == sent


async def test_the_last_words_of_the_serving_side_arrive(world, clock):
    ann, bob = await world.linked("ann", "bob")

    async def say_goodbye(name, stream):
        await stream.send(b"no, thanks")

    bob.serve_bulk = say_goodbye
    async with ann.links.open_bulk("bob") as stream:
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                await stream.send(bytes(100_000))
        assert await stream.receive() == b"no, thanks"
        with pytest.raises(ConnectionError):
            await stream.receive()


async def test_streams_end_on_both_sides_when_the_link_goes_down(world, clock):
    ann, bob = await world.linked("ann", "bob")
    errors = []

    async def wait(name, stream):
        with pytest.raises(ConnectionError) as caught:
            await stream.receive()
        errors.append(str(caught.value))

    bob.serve_bulk = wait
    async with ann.links.open_bulk("bob") as stream:
        await trio.sleep(0.1)
        world.network.cut("ann", "bob")
        world.network.cut("bob", "ann")
        with trio.fail_after(1.3), pytest.raises(ConnectionError, match="went down"):
            await stream.send(bytes(1_000_000))
    await trio.sleep(0.3)
    assert errors == ["the link with 'ann' went down: the peer fell silent"]


async def test_malformed_bulk_data_ends_only_its_stream(world, clock):
    ann, bob = await world.linked("ann", "bob")

    async def object_to_it(name, stream):
        raise MalformedMessage("not a snapshot")

    bob.serve_bulk = object_to_it
    with pytest.raises(ConnectionError):
        async with ann.links.open_bulk("bob") as stream:
            await stream.receive()
    assert (bob.events, bob.warnings[0]["cause"]) == (["up ann"], "not a snapshot")


async def test_open_streams_are_bounded(world, clock, monkeypatch):
    monkeypatch.setattr(session, "MAX_BULK_STREAMS", 1)
    ann, _ = await world.linked("ann", "bob")
    for _ in range(2):
        async with ann.links.open_bulk("bob"):
            with pytest.raises(ConnectionError, match="bulk streams with 'bob' are open"):
                async with ann.links.open_bulk("bob"):
                    pass
