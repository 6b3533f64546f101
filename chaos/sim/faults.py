"""The usual faults. Each one undoes itself, except that the nemesis restarts stopped nodes."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import trio

from chaos.sim import identities, outages
from chaos.sim.health import group_records
from chaos.sim.nemesis import Fault, Nemesis
from chaos.sim.node import CLIENTS_IP, SimulatedNode
from cluster.registry import METADATA_GROUP
from storage.limits import KIB
from storage.store import Store
from storage.wal_format import BATCH_MAGIC, position_of

# The network


async def partition(nemesis: Nemesis) -> None:
    """Cut some nodes off from the rest: fully, in one direction, or with one node as a bridge."""
    cluster, random = nemesis.cluster, nemesis.random
    side = [nemesis.victim()]
    side += random.sample(cluster.others(*side), random.randrange(max(1, len(cluster.nodes) // 2)))
    rest = cluster.others(*side)
    shape = random.choice(("full", "full", "mute", "deaf", "bridged"))
    if shape == "bridged":
        rest = random.sample(rest, max(0, len(rest) - 1))
    routes = [(one.ip, other.ip) for one in side for other in rest if shape != "deaf"]
    routes += [(other.ip, one.ip) for one in side for other in rest if shape != "mute"]
    cluster.timeline.note("", f"{shape} partition of {side} from {rest}")
    for route in routes:
        cluster.network.cut(*route)
    await nemesis.sleep_fault_duration()
    cluster.timeline.note("", f"the partition of {side} ends")
    for route in routes:
        cluster.network.uncut(*route)


def _some_route(nemesis: Nemesis) -> list[str]:
    node = nemesis.victim()
    others = [CLIENTS_IP, *(other.ip for other in nemesis.cluster.others(node))]
    return nemesis.random.sample([node.ip, nemesis.random.choice(others)], 2)


async def reset(nemesis: Nemesis) -> None:
    one, other = _some_route(nemesis)
    for _ in range(nemesis.random.randint(1, 3)):
        nemesis.cluster.timeline.note("", f"reset between {one} and {other}")
        nemesis.cluster.network.reset_connections(one, other)
        await trio.sleep(nemesis.random.uniform(0, 0.3))


async def delay(nemesis: Nemesis) -> None:
    source, destination = _some_route(nemesis)
    delay_s, network = nemesis.random.choice((0.01, 0.1, 0.6)), nemesis.cluster.network
    nemesis.cluster.timeline.note("", f"delay of {delay_s} s from {source} to {destination}")
    network.set_delay(source, destination, delay_s / 2, jitter_s=delay_s)
    await nemesis.sleep_fault_duration()
    network.set_delay(source, destination, nemesis.delay_s, nemesis.delay_s)


async def lose_request(nemesis: Nemesis) -> None:
    """One forwarded request vanishes while later ones arrive, until the node's links are reset."""
    cluster, node = nemesis.cluster, nemesis.victim()
    if not node.is_ready:
        return
    leader_router = node.workers[-1].cluster.raft.leader_router
    forward = leader_router.forward

    def lose_one(group: int, request: bytes) -> None:
        leader = leader_router.leaders.get(group)
        if leader is None or leader.node == node.name:
            forward(group, request)
        else:
            cluster.timeline.note(node.name, f"a request for group {group} is lost")
            del vars(leader_router)["forward"]

    vars(leader_router).setdefault("forward", lose_one)
    await trio.sleep(nemesis.random.uniform(0.3, 1.5))
    vars(leader_router).pop("forward", None)
    for other in cluster.others(node):
        cluster.network.reset_connections(node.ip, other.ip)


# Processes and machines


def _kill(nemesis: Nemesis, node: SimulatedNode) -> None:
    nemesis.random.choice((node.crash, node.cut_power))()


async def crash(nemesis: Nemesis) -> None:
    _kill(nemesis, nemesis.victim())


async def crash_in_disk_call(nemesis: Nemesis) -> None:
    """Crash between two file operations, perhaps during recovery. A power cut may follow."""
    node = nemesis.victim()
    if nemesis.random.random() < 0.4:
        _kill(nemesis, node)
    node.disk.crash_after(nemesis.random.randrange(40))
    await nemesis.sleep_fault_duration()
    if not node.is_running and nemesis.random.random() < 0.5:
        node.cut_power()


async def ambush(nemesis: Nemesis) -> None:
    """Force an election, and kill its winner or another node just after the term begins."""
    cluster, random = nemesis.cluster, nemesis.random
    first = nemesis.victim()
    first.crash()
    with trio.move_on_after(3):
        for _ in range(random.randint(1, 3)):
            winner = cluster[await nemesis.invariants.next_elected()]
            await nemesis.sleep_part_of_a_commit()
            _kill(nemesis, random.choice((winner, random.choice(cluster.nodes))))
            if not first.stays_off:
                first.start()


async def blackout(nemesis: Nemesis) -> None:
    for node in nemesis.cluster.nodes:
        node.cut_power()


async def stop(nemesis: Nemesis) -> None:
    if (node := nemesis.victim()).is_running:
        await node.stop()


async def pause(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    node.pause()
    await nemesis.sleep_fault_duration()
    node.resume()


async def jump_clock(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    node.clock_offset_ms = nemesis.random.choice((-1, 1)) * 10 ** nemesis.random.randint(2, 8)
    nemesis.cluster.timeline.note(node.name, f"clock is off by {node.clock_offset_ms} ms")
    await nemesis.sleep_fault_duration()
    node.clock_offset_ms = 0


# Disks


def _perhaps_interrupt_recovery(nemesis: Nemesis, node: SimulatedNode) -> None:
    if nemesis.random.random() < 0.5:
        node.disk.crash_after(nemesis.random.randrange(nemesis.random.choice((20, 100))))


async def wipe(nemesis: Nemesis) -> None:
    if node := nemesis.pick_data_loss_victim():
        node.wipe()
        nemesis.damaged_files.clear()
        _perhaps_interrupt_recovery(nemesis, node)


async def flip_bit(nemesis: Nemesis) -> None:
    """Flip a bit in the store, except in a WAL's last batch, where it looks like a torn write."""
    node = nemesis.pick_data_loss_victim()
    if node is None or not node.is_ready or node.disk.is_down:
        return
    sizes = node.stored_files()
    for path in sizes:
        if len(node.disk.names_of(path, path.parent)) > 1:
            sizes[path] = 0  # It is becoming a segment, so either name could be reported.
        elif path.suffix == ".wal":
            sizes[path] = node.disk.synced_bytes(path).rfind(BATCH_MAGIC)
    path = nemesis.random.choice([path for path, size in sizes.items() if size > 0])
    offset = node.disk.flip_bit(path, nemesis.random.randrange(sizes[path]))
    nemesis.cluster.timeline.note(node.name, f"bit flips in {path} at {offset}")
    nemesis.damaged_files.append(path)
    nemesis.allow_errors(node, f"/{path.name} is damaged")
    if path.suffix == ".wal":
        _track_damaged_entry(nemesis, node, path, offset)
    if nemesis.random.random() < 0.5:
        await nemesis.sleep_fault_duration()
        node.crash()
        _perhaps_interrupt_recovery(nemesis, node)


def _track_damaged_entry(nemesis: Nemesis, node: SimulatedNode, path: Path, offset: int) -> None:
    """A checkpoint copies frames as they are, so the damage may outlive its WAL file."""
    position, storages = (
        position_of(int(path.stem), offset),
        (w.cluster.storage for w in node.workers),
    )
    store = next(each.store for each in storages if each.directory.path == path.parent.parent)
    for log in store.logs.values():
        places = zip(log.state.positions, log.state.sizes, strict=True)
        for index, (start, size) in enumerate(places, log.state.wal_first):
            if start <= position < start + size:
                nemesis.damaged_entries.append((log.group, log.incarnation, index))
                nemesis.allow_errors(node, f"entry {index} of group {log.group} fails its checksum")


async def fail_sync(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    nemesis.cluster.timeline.note(node.name, "a sync will fail")
    nemesis.allow_errors(node, "Input/output error")
    node.disk.fail_sync_after(nemesis.random.randrange(8))


async def fill_disk(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    disk = node.disk
    free_bytes = nemesis.random.choice((-node.limits.reserve_bytes, 0, 2 * KIB, 20 * KIB))
    nemesis.cluster.timeline.note(node.name, f"disk has {free_bytes} bytes left")
    nemesis.allow_errors(node, "No space left on device")
    disk.capacity_bytes = disk.used_bytes + free_bytes
    await nemesis.sleep_fault_duration()
    nemesis.cluster.timeline.note(node.name, "disk has room")
    disk.capacity_bytes = disk.CAPACITY_BYTES


async def slow_disk(nemesis: Nemesis) -> None:
    node = nemesis.victim()
    node.disk.sync_latency_s = nemesis.random.choice((0.02, 0.2, 1.0))
    nemesis.cluster.timeline.note(node.name, f"syncs take {node.disk.sync_latency_s} s")
    await nemesis.sleep_fault_duration()
    node.disk.sync_latency_s = nemesis.sync_latency_s


# Operations


async def snapshot(nemesis: Nemesis) -> None:
    async def take(store: Store) -> None:
        await trio.lowlevel.checkpoint()
        store.on_snapshots_wanted(store.logs.values())

    for node in nemesis.cluster.nodes:
        if node.is_ready:
            nemesis.cluster.timeline.note(node.name, "snapshot")
            for worker in node.workers:
                worker.nursery.start_soon(take, worker.cluster.storage.store)


async def move(nemesis: Nemesis) -> None:
    """Give a group other members, or another number of voters."""
    cluster, random = nemesis.cluster, nemesis.random
    nodes = [node for node in cluster.nodes if not node.stays_off]
    fewest = 3 if nemesis.loses_disks else 1
    records = [
        record
        for record in group_records(cluster)
        if record.durable and record.id != METADATA_GROUP and record.voters >= fewest
    ]
    if records and len(nodes) >= fewest:
        members = random.sample(nodes, random.randint(fewest, len(nodes)))
        cluster.move(random.choice(records).id, members, random.randint(fewest, len(members)))


# Scenarios with unreplicated queues leave these out.
DISK_LOSSES = ("wipe", "flip_bit", "restore_disk", "replace_machine")
_LONG: tuple[Fault, ...] = (
    outages.freeze,
    outages.hang_disk,
    outages.partial_cut,
    identities.restore_disk,
    identities.replace_machine,
    identities.clone_machine,
)
LONG_FAULTS = tuple(fault.__name__ for fault in _LONG)  # A seed has each of these at most once.
_ALL: tuple[Fault, ...] = (
    *(partition, reset, delay, lose_request),
    *(crash, crash_in_disk_call, ambush, blackout, stop, pause, jump_clock),
    *(wipe, flip_bit, fail_sync, fill_disk, slow_disk),
    *(snapshot, move),
    outages.skew_clocks,
    *_LONG,
)
FAULTS: Mapping[str, Fault] = MappingProxyType({fault.__name__: fault for fault in _ALL})
