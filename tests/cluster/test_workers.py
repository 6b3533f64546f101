"""A node with several workers behaves as one node."""

from functools import partial

import pika
import pytest
import trio
from msgspec.structs import replace

from broker.node.recovery import recover
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import DATA_DIR
from chaos.sim.identities import MARKED_AFTER_S, RESTORED, node_id_of
from chaos.sim.story import story
from cluster.messenger import Signal
from cluster.registry import METADATA_GROUP
from storage.inspection import inspect
from tests.broker.http.support import Api
from tests.cluster.support import api, done
from tests.sim.support import SMALL, healed

QUEUES = [f"q{number}" for number in range(6)]


async def filled(cluster, count=3, kind="quorum", workers=3):
    nodes = await cluster.start(count, workers=workers)
    for queue in QUEUES:
        await nodes[0].declare(queue, kind)
        await nodes[0].publish(queue, queue.encode())
    return nodes


async def has_everything(node):
    return [await node.drain(queue) for queue in QUEUES] == [[q.encode()] for q in QUEUES]


async def on_each_worker(nursery, node):
    """One client for each worker, since connections go to the workers in turn."""

    async def hold(task_status):
        try:
            async with node.client() as client:
                task_status.started(client)
                await trio.sleep_forever()
        except* ConnectionLost:
            pass

    connections = [await nursery.start(hold) for _ in node.workers]
    assert all(len(list(worker.clients)) == 1 for worker in node.workers)
    return connections


def replica_states(node):
    return {group: (r.log.incarnation, r.log.last_index > 0) for group, r in node.groups.items()}


@story()
async def test_queues_spread_over_the_workers_and_users_see_only_nodes(cluster):
    n1, *_ = await filled(cluster)
    await healed(cluster)
    assert [len(worker.cluster.raft.replicas) for worker in n1.workers] == [3, 2, 2]
    async with trio.open_nursery() as nursery:
        for client in await on_each_worker(nursery, n1):
            await Consumer.on(client, "q1")
        for subject, count in (("nodes", 3), ("queues", 6), ("connections", 3), ("consumers", 3)):
            answer = await api(n1, "GET", subject)
            assert len(answer.body) == count and "#" not in str(answer.body)
        queue = (await api(n1, "GET", "queues/%2F/q1")).body
        assert (queue["consumers"], sorted(queue["online"])) == (3, ["n1", "n2", "n3"])
        metrics = (await Api(n1)("GET", "/metrics")).body.decode()
        for line in ("workers 3.0", "connections 3.0", "replicas 7.0"):
            assert f"\nleveret_{line}\n" in metrics
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("count", [1, 3])
def test_a_worker_that_dies_is_restarted_and_loses_nothing(count, number):
    @story()
    async def run(cluster):
        n1, *_ = await filled(cluster, count, "classic")
        before = n1.process
        n1.kill_worker(number)
        await cluster.until(lambda: n1.process is not before and n1.is_ready)
        assert n1.worker_count == 3 and await has_everything(n1)

    run()


@pytest.mark.parametrize("number", range(3))
def test_the_others_take_over_from_a_frozen_worker_and_it_is_then_restarted(number):
    @story()
    async def run(cluster):
        n1, n2, _ = await filled(cluster)
        before = n1.process
        n1.pause_worker(number)
        with trio.fail_after(4):
            assert await has_everything(n2)
        await cluster.until(lambda: n1.process is not before and n1.is_ready, within_s=20)
        await healed(cluster)

    run()


@pytest.mark.parametrize(("sender", "receiver"), [(0, 1), (1, 0)])
@story()
async def test_a_large_message_between_two_workers_is_not_taken_for_silence(
    cluster, sender, receiver
):
    n1, *_ = await filled(cluster)
    before, linked = n1.process, [dict(each.cluster.messenger.linked) for each in n1.workers]
    cluster.network.set_delay(n1.ip, n1.ip, 0.05)  # As if each turn of their loops took that long.
    one, other = (n1.workers[number].cluster.messenger for number in (sender, receiver))
    started_at = trio.current_time()
    one.tell(other.name, Signal("unknown", bytes), bytes(40 * cluster.network.buffer_bytes))
    await cluster.until(lambda: not one.backlog_bytes(other.name))
    assert trio.current_time() - started_at > 1.5
    await trio.sleep(1)
    assert n1.process is before
    for worker, hellos in zip(n1.workers, linked, strict=True):
        assert all(worker.cluster.messenger.linked.get(name) is hellos[name] for name in hellos)


@story()
async def test_a_primary_that_is_slow_to_restore_its_replicas_is_waited_for(cluster):
    (node,) = await filled(cluster, 1)
    node.crash()
    cluster.on_boot.append(lambda _: node.pause_worker(0))
    node.start()
    before = node.process
    await trio.sleep(30)
    cluster.on_boot.pop()
    node.resume()
    await cluster.ready()
    assert node.process is before and await has_everything(node)


@story()
async def test_a_change_is_not_answered_while_one_worker_could_still_route_without_it(cluster):
    n1, n2, _ = await filled(cluster)
    async with trio.open_nursery() as nursery:
        publishers = [await Publisher.on(each) for each in await on_each_worker(nursery, n1)]
        async with n2.client() as client:
            await client.call(client.channel.queue_bind, "q0", "amq.fanout")
            n1.pause_worker(2)
            for publisher in publishers:
                publisher.send("", b"before", exchange="amq.fanout")
            await client.call(client.channel.queue_bind, "q1", "amq.fanout")
            n1.resume()
            assert not n1.workers[2].catalog.is_current
        for publisher in publishers:
            publisher.send("", b"after", exchange="amq.fanout")
            await publisher.confirmed()
        nursery.cancel_scope.cancel()
    assert (await n2.drain("q1")).count(b"after") == 3


# Changing the number of workers


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_replicas_move_between_workers_and_stay_the_same(kind):
    @story()
    async def run(cluster):
        n1, *_ = await filled(cluster, kind=kind, workers=1)
        await healed(cluster)
        before, node_id = replica_states(n1), node_id_of(n1)
        for count in (3, 4, 2, 1):
            n1.settings = replace(n1.settings, workers=count)
            n1.cut_power()
            n1.start()
            await healed(cluster)
            assert (n1.worker_count, replica_states(n1), node_id_of(n1)) == (count, before, node_id)
            assert n1.parts.cluster.storage.directory.worker_numbers() == [*range(1, count)]
        assert await has_everything(n1)

    run()


@pytest.mark.parametrize(("first", "then"), [(2, 2), (1, 4), (4, 3)])
def test_a_power_cut_at_any_point_of_the_move_loses_nothing(first, then):
    @story()
    async def run(cluster):
        (node,) = await filled(cluster, 1)
        before = replica_states(node)
        await node.stop()
        image, operations, has_crashed = node.disk.image(), 0, True
        while has_crashed:
            node.restore(image)
            node.settings = replace(node.settings, workers=first)
            node.disk.crash_after(operations := operations + 7)
            node.start()
            await cluster.until(lambda: node.is_ready or not node.is_running)
            has_crashed = not node.is_running
            node.cut_power()
            node.settings = replace(node.settings, workers=then)
            node.start()
            await cluster.ready()
            assert replica_states(node) == before, operations
            assert await has_everything(node), operations
        assert operations > 100

    run()


@story()
async def test_a_node_runs_one_worker_until_the_upgrade_is_complete(cluster):
    n1, *_ = nodes = await cluster.start(3, workers=2, hold_upgrade=True)
    await n1.declare("q0")
    await n1.parts.cluster.admin.finalize_upgrade()
    await trio.sleep(5)
    assert [node.worker_count for node in nodes] == [1, 1, 1]
    assert not n1.disk.exists(DATA_DIR / "workers")
    n1.restart()
    await cluster.until(lambda: n1.is_ready and n1.worker_count == 2)


@story(errors=["waiting for disk space"])
async def test_a_full_disk_postpones_the_first_workers_and_not_the_start(cluster):
    (node,) = await filled(cluster, 1, workers=1)
    node.crash()
    node.disk.capacity_bytes = node.disk.used_bytes
    node.settings = replace(node.settings, workers=3)
    node.start()
    await cluster.ready()
    assert node.worker_count == 1 and await has_everything(node)


# Disks


def put_back(node, image, directory):
    """Replace one directory by its state in `image`."""
    node.disk.remove(directory)
    for path in image.files(directory):
        for parent in reversed(path.parents):
            if not node.disk.exists(parent):
                node.disk.make_directory(parent)
        node.disk.create(path).write(0, [image.synced_bytes(path)])


@pytest.mark.parametrize("harm", ["whole image", "one older", "one missing", "two swapped"])
def test_a_node_is_rebuilt_if_any_of_its_workers_has_forgotten_a_write(harm):
    @story(errors=[RESTORED])
    async def run(cluster):
        n1, n2, _ = await filled(cluster)
        await trio.sleep(MARKED_AFTER_S)
        image, node_id, workers = n1.disk.image(), node_id_of(n1), DATA_DIR / "workers"
        await n2.publish("q0", b"only worker 1 writes this")
        await trio.sleep(MARKED_AFTER_S)
        n1.cut_power()
        if harm == "whole image":
            n1.restore(image)
        elif harm == "one older":
            put_back(n1, image, workers / "1")
        elif harm == "one missing":
            n1.disk.remove(workers / "1")
        else:
            for source, target in (("1", "x"), ("2", "1"), ("x", "2")):
                n1.disk.rename(workers / source, workers / target)
        n1.start()
        await healed(cluster)
        assert node_id_of(n1) != node_id and n1.worker_count == 3
        assert await n1.drain("q0") == [b"q0", b"only worker 1 writes this"]

    run()


@story(errors=["the directory is missing"])
async def test_a_lone_node_refuses_to_start_without_a_workers_directory(cluster):
    (node,) = await filled(cluster, 1)
    await node.stop()
    node.disk.remove(DATA_DIR / "workers" / "2")
    node.start()
    await cluster.until(lambda: node.exits)
    assert "workers/2" in str(node.exits[0])


@story()
async def test_inspect_and_recover_read_every_worker(cluster):
    n1, n2, n3 = await filled(cluster)
    await healed(cluster)
    for node in (n2, n3):
        node.crash()
    await n1.stop()
    report = inspect(n1.disk, DATA_DIR)
    assert [each.group for each in report.replicas] == [*range(METADATA_GROUP, 8)]
    assert report.is_healthy and report.stopped_cleanly and report.workers == [1, 2]

    told, log = [], cluster.timeline.logger("recover", lambda: True)
    assert await recover(n1.disk, DATA_DIR, lambda s: not told.extend(s), cluster.random, log)
    assert "LOST" not in "".join(told)
    n1.start()
    await cluster.ready()
    assert await has_everything(n1)


@story()
async def test_a_hung_disk_fails_all_workers_though_only_one_writes(cluster):
    n1, n2, _ = await filled(cluster)
    await healed(cluster)
    n1.hang_disk()
    await n2.publish("q0", b"for worker 1")
    await cluster.until(lambda: all(each.cluster.health.is_disk_hung for each in n1.workers), 15)
    await cluster.until(lambda: not any(replica.leadership for replica in n1.groups.values()), 5)
    assert not n1.is_ready
    n1.release_disk()
    await healed(cluster)


# Clients on different workers


@story()
async def test_direct_replies_find_their_caller_on_any_worker(cluster):
    n1, n2, _ = await filled(cluster)
    async with trio.open_nursery() as nursery:
        callers, servers = await on_each_worker(nursery, n1), await on_each_worker(nursery, n2)
        requests = await Consumer.on(servers[0], "q0", auto_ack=True)
        await requests.received(1)
        for count, caller in enumerate(callers, 2):
            replies = await Consumer.on(caller, "amq.rabbitmq.reply-to", auto_ack=True)
            properties = pika.BasicProperties(reply_to="amq.rabbitmq.reply-to")
            caller.channel.basic_publish("", "q0", b"?", properties)
            await requests.received(count)
            for server in (*callers, *servers):
                server.channel.basic_publish("", requests.deliveries[-1].properties.reply_to, b"!")
            await replies.received(6)
        nursery.cancel_scope.cancel()


@story()
async def test_exclusive_queues_belong_to_their_connection_on_any_worker(cluster):
    n1, n2, _ = await cluster.start(3, workers=3)
    queues = n2.parts.catalog.now.vhosts["/"].queues
    async with trio.open_nursery() as nursery:
        owners = await on_each_worker(nursery, n1)
        for number, owner in enumerate(owners):
            await owner.call(owner.channel.queue_declare, f"own{number}", exclusive=True)
            await n2.publish(f"own{number}", b"private")
            await (await Consumer.on(owner, f"own{number}")).received(1)
        await owners[1].close()
        await cluster.until(lambda: sorted(queues) == ["own0", "own2"])
        cluster.isolate(n1)
        await cluster.until(lambda: not queues)
        cluster.heal()
        await cluster.until(lambda: not any(list(worker.clients) for worker in n1.workers))
        nursery.cancel_scope.cancel()


@story()
async def test_only_one_of_the_single_active_consumers_is_listed_as_active(cluster):
    (node,) = await cluster.start(1, workers=3)
    await node.declare("q0", single_active_consumer=True)
    async with trio.open_nursery() as nursery:
        for client in await on_each_worker(nursery, node):
            await Consumer.on(client, "q0")
        consumers = (await api(node, "GET", "consumers")).body
        assert sorted(each["active"] for each in consumers) == [False, False, True]
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("limit", ["max-connections", "max-channels"])
def test_a_users_limit_counts_all_workers(limit):
    @story()
    async def run(cluster):
        (node,) = await cluster.start(1, workers=3)
        async with trio.open_nursery() as nursery:
            await on_each_worker(nursery, node)
            await done(node, "PUT", f"user-limits/admin/{limit}", value=3)
            await trio.sleep(0.01)
            with pytest.raises(Exception, match="limit"):
                await node.declare("q0")
            nursery.cancel_scope.cancel()

    run()


@story()
async def test_an_alarm_on_one_worker_blocks_every_publisher_and_names_the_node(cluster):
    n1, n2, _ = await filled(cluster)
    n1.workers[2].memory.limit_bytes, n1.memory_used_bytes = 1, 2
    everyone = [worker for node in cluster.nodes for worker in node.workers]
    await cluster.until(lambda: all(each.flow.alarms == {"n1": ["memory"]} for each in everyone))
    assert (await api(n2, "GET", "nodes/n1")).body["mem_alarm"]
    n1.memory_used_bytes = 0
    await cluster.until(lambda: not any(each.flow.alarms for each in everyone))


@story()
async def test_a_drain_closes_the_clients_and_moves_the_leaders_of_all_workers(cluster):
    n1, n2, _ = await filled(cluster)
    await healed(cluster)
    async with trio.open_nursery() as nursery:
        await on_each_worker(nursery, n1)
        await done(n2, "POST", "nodes/n1/drain")
        await cluster.until(lambda: not any(list(worker.clients) for worker in n1.workers))
        await cluster.until(lambda: not any(each.leadership for each in n1.groups.values()))
        nursery.cancel_scope.cancel()


@story()
async def test_an_idle_cluster_sends_nothing_between_secondaries(cluster):
    n1, *_ = await filled(cluster)
    await trio.sleep(10)
    sent = []
    for node in cluster.nodes:
        for worker in node.workers[1:]:
            for name, session in worker.cluster.messenger.links._sessions.items():
                if name != node.name:
                    session.connection.flush = lambda name=name: sent.append(name)
    await trio.sleep(30)
    assert sent == [] and len(n1.workers[1].cluster.messenger.linked) == 8


@story()
async def test_a_secondary_declares_only_after_its_node_has_registered(cluster):
    n1, n2, _ = await cluster.start(3, workers=2, partition_handling="autoheal")
    cluster.isolate(n1)
    n1.restart()
    await cluster.ready()
    router = n1.parts.cluster.raft.leader_router
    router.forward = lambda group, request: None  # The registration is slow to arrive.
    async with trio.open_nursery() as nursery:
        _, client = await on_each_worker(nursery, n1)
        cluster.heal()
        await trio.sleep(4)
        nursery.start_soon(
            partial(client.call, client.channel.queue_declare, "own", exclusive=True)
        )
        await trio.sleep(2)
        del router.forward
        router.clients[METADATA_GROUP].resend()
        await trio.sleep(4)
        assert "own" in n2.parts.catalog.now.vhosts["/"].queues
        nursery.cancel_scope.cancel()


@story()
async def test_all_workers_pause_and_resume_together(cluster):
    n1, *_ = await cluster.start(3, workers=3, partition_handling="pause-minority")
    for change, is_paused in ((partial(cluster.isolate, n1), True), (cluster.heal, False)):
        change()
        await cluster.until(lambda: n1.is_ready != is_paused)  # noqa: B023
        await trio.sleep(0.001)
        assert [each.cluster.health.is_paused for each in n1.workers] == [is_paused] * 3


@story(errors=[".snapshot is damaged"])
async def test_workers_that_find_damage_as_they_start_rebuild_their_replicas(cluster):
    """Such a worker reports to the primary before it has read anything from their link."""
    cluster.limits = SMALL
    node, *_ = await filled(cluster)
    for worker in node.workers:
        assert await worker.cluster.storage.store.checkpoint()
    await node.stop()
    snapshots = [p for p in node.stored_files() if p.suffix == ".snapshot" and "workers" in p.parts]
    assert snapshots
    for path in snapshots:
        node.disk.flip_bit(path, 0)

    node.start()
    await healed(cluster)
    assert len(cluster.timeline.find("rebuilding a damaged replica")) == len(snapshots)
    assert await has_everything(node)


@story()
async def test_a_node_that_joins_with_a_full_disk_has_one_worker_until_it_is_restarted(cluster):
    cluster.limits = SMALL
    nodes = cluster.plan(3, workers=3)
    for node in nodes:
        node.start()
    disk = nodes[0].disk
    await trio.sleep(0.001)  # It has opened its store, but has no link yet.
    disk.capacity_bytes = disk.used_bytes + 2048
    await cluster.ready()
    assert [node.worker_count for node in nodes] == [1, 3, 3]
    assert cluster.timeline.find("one worker until this node is restarted cause=the disk is full")

    disk.capacity_bytes = disk.CAPACITY_BYTES
    await nodes[0].stop()
    nodes[0].start()
    await healed(cluster)
    assert nodes[0].worker_count == 3
