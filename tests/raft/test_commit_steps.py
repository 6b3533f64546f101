"""What a lone commit does first, and what it leaves undone."""

import trio

from broker.transport.output import SocketOutput
from chaos.sim.story import story
from cluster.messenger import PeerMessenger
from raft.messages import AppendEntries
from tests.raft.multi_raft_support import QUEUE, start_with_queue


@story()
async def test_a_follower_does_not_wake_its_review_for_each_entry(cluster):
    leader, *_ = await start_with_queue(cluster)
    await trio.sleep(2)
    woken = []

    class Reviews(trio.abc.Instrument):
        def before_task_step(self, task):
            if task.name.endswith("_review_forever"):
                woken.append(task)

    trio.lowlevel.add_instrument(Reviews())
    for _ in range(30):
        await leader.publish(QUEUE, b"x")
    await trio.sleep(1)
    assert 0 < len(woken) < 30


@story()
async def test_a_confirm_leaves_before_the_followers_are_told_of_the_commit(cluster, monkeypatch):
    n1, *_ = await cluster.start(3)
    await n1.declare("log", "stream")  # Its followers are told of each commit at once.
    leader = await cluster.leader("log")
    await leader.publish("log", b"first")
    await trio.sleep(1)
    sent, group = [], cluster.group_id("log")
    flush, send_batch = SocketOutput.flush, PeerMessenger.send_batch

    def note_output(output):
        sent.append("client")
        flush(output)

    def note_batch(messenger, worker, messages):
        appends = [each for each in messages if type(each) is AppendEntries and each.group == group]
        sent.extend("entry" if each.entries else "commit" for each in appends)
        send_batch(messenger, worker, messages)

    monkeypatch.setattr(SocketOutput, "flush", note_output)
    monkeypatch.setattr(PeerMessenger, "send_batch", note_batch)
    await leader.publish("log", b"second")
    assert sent[sent.index("entry") :][:5] == ["entry", "entry", "client", "commit", "commit"]
