"""Delivery, back-pressure and failure detection."""

from random import Random

import pytest
import trio
import trio.testing

from cluster.links import MAX_BACKLOG_BYTES, MAX_PAYLOAD_BYTES, http2
from raft.periods import next_period
from tests.cluster.links.world import World, address_of, until


async def test_messages_of_all_sizes_arrive_whole_and_in_order(world, clock):
    ann, bob = await world.linked("ann", "bob")
    random = Random(1)
    sizes = [0, 1, 3, 4, 100, 16_384, 131_059, 131_060, 700_000]
    payloads = [random.randbytes(random.choice(sizes)) for _ in range(60)]
    for payload in payloads:
        ann.links.send("bob", payload)
        bob.links.send("ann", payload)
        await trio.sleep(random.choice([0, 0.001]))
    await trio.sleep(0.5)
    assert ann.messages == bob.messages == payloads
    assert ann.peers == {"bob": bob.hello}


async def test_a_message_without_a_link_is_dropped(world, clock):
    ann = await world.start("ann", "bob")
    ann.links.send("bob", b"too early")
    bob = await world.start("bob")
    await until(lambda: ann.peers)
    ann.links.send("bob", b"in time")
    await trio.sleep(0.1)
    assert bob.messages == [b"in time"]


async def test_credit_is_returned_so_traffic_outlasts_the_window(world, clock, monkeypatch):
    monkeypatch.setattr(http2, "WINDOW_BYTES", 100_000)
    ann, bob = await world.linked("ann", "bob")
    payload = Random(2).randbytes(2_000_000)
    ann.links.send("bob", payload)
    bob.links.send("ann", payload)
    await trio.sleep(0.5)
    assert ann.messages == bob.messages == [payload]


async def test_a_backlog_is_reported_until_it_drains(world, clock):
    ann, bob = await world.linked("ann", "bob")
    ann.links.send("bob", b"small")
    assert ann.links.backlog_bytes("bob") == 0
    world.network.cut("ann", "bob")
    ann.links.send("bob", bytes(1_000_000))
    await trio.sleep(0.3)
    assert ann.links.backlog_bytes("bob") > 700_000
    assert ann.drains == []
    world.network.heal()
    await trio.sleep(0.1)
    assert (ann.links.backlog_bytes("bob"), ann.drains, len(bob.messages)) == (0, ["bob"], 2)


@pytest.mark.parametrize(
    ("size_bytes", "count", "limit_bytes"),
    [(MAX_PAYLOAD_BYTES + 1, 1, MAX_PAYLOAD_BYTES), (1 << 20, 514, MAX_BACKLOG_BYTES)],
)
async def test_passing_a_limit_resets_the_link(world, clock, size_bytes, count, limit_bytes):
    ann, bob = await world.linked("ann", "bob")
    payload = bytes(size_bytes)
    for _ in range(count):
        ann.links.send("bob", payload)
    ann.links.send("bob", b"would follow a gap")
    assert (ann.events, ann.links.backlog_bytes("bob")) == (["up bob"], 0)
    await trio.sleep(0.2)
    assert ann.events == ["up bob", "down bob", "up bob"]
    assert bob.messages == []
    assert str(limit_bytes) in ann.warnings[0]["cause"]


async def test_a_malformed_message_resets_only_its_link(world, clock):
    ann, bob, cat = await world.linked("ann", "bob", "cat")
    for payload in (b"before", b"gibberish", b"after"):
        ann.links.send("bob", payload)
    await trio.sleep(0.2)
    assert bob.messages == [b"before"]
    assert bob.events[2:] == ["down ann", "up ann"]
    assert cat.events[2:] == []
    assert "not a command" in bob.warnings[0]["cause"]


async def test_other_errors_of_the_handler_stop_the_node(clock):
    def fail(name, payload):
        raise ConnectionError("a bug in the handler")

    with pytest.RaisesGroup(pytest.RaisesExc(match="a bug"), flatten_subgroups=True):
        async with trio.open_nursery() as nursery:
            ann, bob = await World(nursery).linked("ann", "bob")
            bob.on_message = fail
            ann.links.send("bob", b"hello")
            await trio.sleep(1)
            nursery.cancel_scope.cancel()


async def test_nothing_is_delivered_after_a_disconnect(world, clock):
    ann, bob = await world.linked("ann", "bob")

    def hang_up(name, payload):
        bob.messages.append(payload)
        bob.links.disconnect(name)

    bob.on_message = hang_up
    for number in range(20):
        ann.links.send("bob", bytes([number]))
    await trio.sleep(0.2)
    assert bob.messages == [b"\0"]
    assert bob.events == ["up ann", "down ann", "up ann"]


async def test_an_idle_link_stays_up(world, clock):
    ann, bob = await world.linked("ann", "bob")
    await trio.sleep(30)
    assert (ann.events, bob.events, bob.messages) == (["up bob"], ["up ann"], [])


async def test_a_message_slower_than_the_silence_limit_keeps_its_link_alive(world, clock):
    ann, bob = await world.linked("ann", "bob")
    world.network.set_delay("ann", "bob", 0.3)
    ann.links.send("bob", bytes(3_000_000))
    await trio.sleep(2)
    assert bob.messages == []
    await until(lambda: bob.messages)
    assert bob.events == ["up ann"]


@pytest.mark.parametrize(("reset", "earliest_s", "latest_s"), [(True, 0, 0.01), (False, 0.8, 1.25)])
async def test_a_kill_is_noticed_at_once_and_a_power_cut_in_a_second(
    world, clock, reset, earliest_s, latest_s
):
    ann, bob = await world.linked("ann", "bob")
    await trio.sleep(3.1)
    crashed_at = trio.current_time()
    world.network.crash("bob", reset)
    bob.scope.cancel()
    await until(lambda: not ann.peers)
    assert earliest_s <= trio.current_time() - crashed_at <= latest_s

    await trio.sleep(25)
    await world.start("bob", boot_id=2)
    await until(lambda: ann.peers, timeout_s=0.3)
    assert ann.peers["bob"].boot_id == 2


@pytest.mark.parametrize("direction", [("ann", "bob"), ("bob", "ann")])
async def test_a_one_way_cut_ends_as_down_on_both_sides(world, clock, direction):
    ann, bob = await world.linked("ann", "bob")
    world.network.cut(*direction)
    await trio.sleep(1.3)
    assert ann.peers == bob.peers == {}
    await trio.sleep(15)
    world.network.heal()
    await trio.sleep(1.1)
    assert ann.events == ["up bob", "down bob", "up bob"]
    assert bob.events == ["up ann", "down ann", "up ann"]


async def test_a_node_does_not_blame_its_own_stalls_on_its_peers(world, clock):
    ann, bob = await world.linked("ann", "bob")
    for _ in range(20):
        clock.jump(5)
        await trio.sleep(0.01)
    assert (ann.events, bob.events) == (["up bob"], ["up ann"])


async def test_what_came_during_a_stall_is_read_before_the_link_counts_as_silent(world, clock):
    ann, bob = await world.linked("ann", "bob")
    await trio.sleep(0.1)
    world.network.cut("ann", "bob")
    await trio.sleep(1)  # Bob's next tick would be the fatal one.
    world.network.heal()
    clock.jump(5)
    await trio.sleep(0.1)
    assert (ann.events, bob.events) == (["up bob"], ["up ann"])


async def test_a_peer_that_moves_is_dialled_at_its_new_address(world, clock):
    ann = await world.start("ann", "bob")
    await world.start("bob", host="elsewhere")
    world.network.host("bob")
    await trio.sleep(1)
    ann.links.set_addresses({"bob": address_of("elsewhere")})
    await until(lambda: ann.peers, timeout_s=0.3)

    ann.links.set_addresses({})
    ann.links.disconnect("bob")
    await trio.sleep(3)
    assert ann.events == ["up bob", "down bob"]


async def _storm(seed):
    """Send numbered messages through cuts and resets, and return what Bob saw when."""
    trace, random = [], Random(seed)
    async with trio.open_nursery() as nursery:
        world = World(nursery, seed)
        ann, bob = await world.linked("ann", "bob")
        bob.on_message = lambda _, payload: trace.append(
            (trio.current_time(), len(bob.events), *map(int, bytes(payload).split()))
        )
        faults = [world.network.cut, world.network.reset_connections]
        sent_in_session = {}
        for _ in range(200):
            session = len(ann.events)
            number = sent_in_session[session] = sent_in_session.get(session, -1) + 1
            ann.links.send("bob", b"%d %d" % (session, number) + b" " * random.randrange(30_000))
            if random.random() < 0.1:
                random.choice(faults)(*random.sample(["ann", "bob"], 2))
            elif random.random() < 0.2:
                world.network.heal()
            await trio.sleep(random.choice([0.0001, 0.4]))
        world.network.heal()
        await trio.sleep(3)
        assert ann.peers and bob.peers
        nursery.cancel_scope.cancel()
    return trace


@pytest.mark.parametrize("seed", range(5))
def test_each_session_delivers_a_prefix_of_what_was_sent_in_it(seed):
    trace = trio.run(_storm, seed, clock=trio.testing.MockClock(autojump_threshold=0))
    sessions = {}
    for _, bobs_session, anns_session, number in trace:
        sessions.setdefault(bobs_session, []).append((anns_session, number))
    assert len(sessions) > 3
    for messages in sessions.values():
        assert messages == [(messages[0][0], number) for number in range(len(messages))]


def test_a_seed_replays_exactly(monkeypatch):
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)

    def play(seed):
        monkeypatch.setattr(trio._core._run, "_r", Random(seed))
        return trio.run(_storm, seed, clock=trio.testing.MockClock(autojump_threshold=0))

    assert play(7) == play(7) != play(8)


@pytest.mark.parametrize("phase_s", [0.01, 0.1, 0.2, 0.32])
async def test_an_idle_peer_may_be_silent_for_four_fifths_of_the_limit(world, clock, phase_s):
    ann, _ = await world.linked("ann", "bob")
    await next_period(1)
    await trio.sleep(phase_s)
    world.network.cut("bob", "ann")
    await trio.sleep(0.8)
    assert ann.events == ["up bob"]
    await until(lambda: not ann.peers, timeout_s=0.35)


@pytest.mark.parametrize("phase_s", [0.01, 0.1, 0.2, 0.3])
async def test_a_busy_peer_may_be_silent_for_the_whole_limit(world, clock, phase_s):
    ann, bob = await world.linked("ann", "bob")
    await next_period(1)
    await trio.sleep(phase_s)
    bob.links.send("ann", b"the last")
    await trio.sleep(0.01)
    world.network.cut("bob", "ann")
    await trio.sleep(1.1)
    assert ann.events == ["up bob"]
    await until(lambda: not ann.peers, timeout_s=0.05)
