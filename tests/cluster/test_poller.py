"""The poller calls readers outside their tasks, and hides nothing from Trio."""

import subprocess
import sys
import threading
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
import trio

from broker.node.process import NodeClock
from cluster import poller as poller_module
from cluster.network import Address, LocalNetwork
from cluster.poller import SocketPoller, Urgent
from cluster.thread_calls import ThreadCalls
from raft.scheduler import BatchScheduler
from storage.disk import LocalDisk

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the poller needs epoll"),
    pytest.mark.timeout(30),  # A wake-up that is lost leaves the whole run waiting.
]


def polled(test):
    """Run the test as a node runs, and give it the poller, its scheduler and a way to connect."""

    async def main(poller):
        network, scheduler = LocalNetwork("127.0.0.1", poller), BatchScheduler()

        @asynccontextmanager
        async def pair():
            with closing(await network.listen(Address("127.0.0.1", 0))) as listener:
                near, far = await network.connect(listener.local_address), await listener.accept()
            with closing(near), closing(far):
                yield near, far

        async with trio.open_nursery() as nursery:
            nursery.start_soon(scheduler.run)
            nursery.start_soon(poller.run, scheduler)
            await trio.sleep(0.001)
            await test(SimpleNamespace(pair=pair, scheduler=scheduler, poller=poller))
            nursery.cancel_scope.cancel()

    def run():
        trio.run(main, poller := SocketPoller(), clock=NodeClock(poller))

    return run


async def echo_counting_task_steps(world, rounds):
    """Each byte is answered from a job, as a publish is."""
    steps = []

    class Steps(trio.abc.Instrument):
        def before_task_step(self, task):
            steps.append(task)

    async with world.pair() as (near, far):
        answers = iter(range(rounds))

        def echo():
            assert near.try_receive(9) == b"x"
            if wants_more := next(answers, None) is not None:
                world.scheduler.soon(lambda: far.try_send(b"x"))
            return wants_more

        trio.lowlevel.add_instrument(Steps())
        far.try_send(b"x")
        await near.serve_reads(echo)
    return len(steps)


@polled
async def test_reads_and_their_jobs_wake_no_task(world):
    assert await echo_counting_task_steps(world, 500) < 10


def test_without_trios_attributes_each_task_reads_for_itself(monkeypatch):
    monkeypatch.setattr(poller_module, "_TrioLoop", lambda: trio.no_such_attribute)

    @polled
    async def run(world):
        assert await echo_counting_task_steps(world, 50) > 50

    run()


@polled
async def test_timers_threads_and_other_sockets_are_served_beside_a_socket_that_is_never_empty(
    world,
):
    async with (
        world.pair() as (busy, flooder),
        world.pair() as (near, far),
        trio.open_nursery() as nursery,
    ):
        flooder.try_send(b"never read")
        nursery.start_soon(busy.serve_reads, lambda: True)
        await trio.sleep(0.01)
        assert await trio.to_thread.run_sync(lambda: "done") == "done"
        far.try_send(b"for a task")
        assert await near.receive(99) == b"for a task"
        nursery.cancel_scope.cancel()


@polled
async def test_readers_are_served_beside_a_task_that_never_waits(world):
    async def spin():
        while True:
            await trio.lowlevel.checkpoint()

    async with world.pair() as (near, far), trio.open_nursery() as nursery:
        nursery.start_soon(spin)
        far.try_send(b"x")
        await near.serve_reads(lambda: near.try_receive(9) != b"x")
        nursery.cancel_scope.cancel()


@polled
async def test_all_readable_sockets_are_read_before_their_jobs_run(world):
    events = []

    def job():
        events.append("job")

    def read(end):
        events.append(end.try_receive(9))
        world.scheduler.soon(job)
        return False

    async with world.pair() as (near, far), trio.open_nursery() as nursery:
        for end in (near, far):
            nursery.start_soon(end.serve_reads, lambda end=end: read(end))
        await trio.sleep(0.001)
        for end in (near, far):
            end.try_send(b"x")
    assert events == [b"x", b"x", "job"]


@polled
async def test_an_exception_in_a_reader_ends_only_its_own_task(world):
    async with world.pair() as (near, far):
        far.try_send(b"x")
        with pytest.raises(ZeroDivisionError):
            await near.serve_reads(lambda: 1 / 0)
        with trio.CancelScope() as scope, pytest.raises(ZeroDivisionError):
            await near.serve_reads(lambda: scope.cancel() or 1 / 0)
    assert await echo_counting_task_steps(world, 50) < 10


def test_an_exception_in_a_job_ends_the_run():
    @polled
    async def run(world):
        async with world.pair() as (near, far):
            far.try_send(b"x")
            await near.serve_reads(lambda: world.scheduler.soon(lambda: 1 / 0) or True)

    with pytest.raises(ExceptionGroup) as caught:
        run()
    assert caught.group_contains(ZeroDivisionError)


@polled
async def test_a_cancelled_reader_is_not_called_again(world):
    async with world.pair() as (near, far):
        with trio.move_on_after(0.001):
            await near.serve_reads(lambda: near.try_receive(9) or True)
        far.try_send(b"for the next reader")
        await trio.sleep(0.001)
        assert near.try_receive(99) == b"for the next reader"


@polled
async def test_a_reader_sees_the_end_when_its_own_side_closes(world):
    reads = []
    async with world.pair() as (near, _), trio.open_nursery() as nursery:
        nursery.start_soon(near.serve_reads, lambda: reads.append(near.try_receive(9)))
        await trio.sleep(0.001)
        near.close()
    assert reads == [b""]


@polled
async def test_a_disk_thread_reports_without_a_task(world):
    worker = LocalDisk(world.poller.thread_calls.try_add).worker()
    done, reports = trio.Event(), []

    def on_done(result):
        reports.append((result.unwrap(), threading.current_thread(), trio.lowlevel.in_trio_task()))
        done.set()

    with closing(worker):
        assert worker.try_start(threading.current_thread, on_done)
        await done.wait()
        disk_thread = await worker.run(threading.current_thread)
    assert reports == [(disk_thread, threading.current_thread(), False)]
    assert disk_thread is not threading.current_thread()


def test_no_call_from_a_thread_is_lost_when_the_poller_stops():
    calls, made = ThreadCalls(), []
    with calls.accepting():
        assert calls.try_add(lambda: made.append("in time"))
    assert not calls.try_add(lambda: made.append("too late"))
    assert made == ["in time"]


def test_unsent_bytes_are_limited_on_a_python_that_lacks_the_options_name():
    program = """
import socket, trio
option = socket.__dict__.pop("TCP_NOTSENT_LOWAT", 25)
from cluster.network import LocalNetwork
with socket.create_server(("127.0.0.1", 0)) as server:
    raw = socket.create_connection(server.getsockname())
    LocalNetwork("127.0.0.1").wrap(raw).limit_unsent(12345)
    print(raw.getsockopt(socket.IPPROTO_TCP, option))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "12345\n"


@polled
async def test_an_urgent_socket_and_its_jobs_are_served_before_another_is_read(world):
    events = []

    def read(end):
        events.append(name := end.try_receive(9))
        world.scheduler.soon(lambda: events.append(b"job of " + name))
        return False

    async with world.pair() as (client, peer), trio.open_nursery() as nursery:
        nursery.start_soon(client.serve_reads, lambda: read(client))
        nursery.start_soon(peer.serve_reads, Urgent(lambda: read(peer)))
        await trio.sleep(0.001)
        peer.try_send(b"client")
        client.try_send(b"peer")
    assert events == [b"peer", b"job of peer", b"client", b"job of client"]
