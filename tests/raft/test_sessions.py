"""A client and a machine with nothing but a list of entries between them."""

import pytest
from msgspec import msgpack

from raft.client import GATHER_TURNS, GONE, MANY_BUSY_GROUPS, REQUEST_BYTES, GroupClient
from raft.config import Configuration
from raft.machine import MACHINE_VERSION, MachineCodec, Request
from raft.sessions import ReplicatedState, VersionError
from storage.entry import Entry
from storage.ranges import IndexRanges

CODEC = MachineCodec(str, str)


class RecordingMachine:
    """A state machine that records its operations, and answers those that end in "?"."""

    def __init__(self):
        self.lines, self.abandoned = [], []

    def apply(self, context, line):
        self.lines.append(line)
        return line.upper() if line.endswith("?") else None

    def finish_entry(self, context):
        self.time_ms = context.time_ms

    def abandon(self, context, node):
        self.abandoned.append(node)

    def snapshot(self):
        return msgpack.encode(self.lines), IndexRanges()

    def restore(self, state):
        self.lines = msgpack.decode(state)


class FakeRouter:
    """Stands in for a client's router and scheduler, and keeps what the client sends."""

    worker = "ann"
    version = MACHINE_VERSION

    def __init__(self, boot_id=1):
        self.boot_id, self.scheduler, self.sent, self.results = boot_id, self, [], []
        self.client, self.jobs = GroupClient(7, CODEC, self), []
        self.busy_groups, self.next_jobs = set(), []

    def next(self, job):
        self.next_jobs.append(job)

    def soon(self, job):
        self.jobs.append(job)

    def forward(self, group, request):
        self.sent.append(request)

    def send(self, *lines):
        for line in lines:
            self.client.submit(line, self.results.append)
        while self.jobs:
            self.jobs.pop()()
        self.jobs, self.next_jobs = self.next_jobs, []

    def receive_notices(self, state):
        session = state.sessions[self.worker]
        for number, notice in enumerate(session.notices, session.notices_received + 1):
            self.client.receive(number, notice)
        self.client.on_applied(session.sequence)


def apply(state, *requests, time_ms=0):
    for request in requests:
        state.apply(Entry(state.index + 1, 1, time_ms, request))


@pytest.fixture
def state():
    return ReplicatedState(RecordingMachine(), CODEC)


def test_resent_requests_apply_once_and_none_overtakes_a_lost_one(state):
    route = FakeRouter()
    route.send("one")
    route.send("two")
    apply(state, route.sent[1])
    assert state.machine.lines == []
    route.client.resend()
    apply(state, *route.sent)
    assert state.machine.lines == ["one", "two"]


def test_results_survive_a_snapshot_and_arrive_once_and_in_order(state):
    route = FakeRouter()
    route.send("a", "b?", "c")
    apply(state, *route.sent)
    heir = ReplicatedState(RecordingMachine(), CODEC)
    heir.restore(state.snapshot(1, Configuration()))
    route.receive_notices(heir)
    route.receive_notices(state)
    assert route.results == [None, "B?", None]
    route.send("d")
    apply(heir, *route.sent)
    assert heir.machine.lines == ["a", "b?", "c", "d"] and heir.sessions["ann"].notices == []


def test_operations_gather_while_earlier_requests_are_in_flight(state):
    route = FakeRouter()
    for line in "abcde":
        route.send(line)
    apply(state, *route.sent)
    route.receive_notices(state)
    route.send()
    assert [CODEC.request(sent).operations for sent in route.sent] == [["a"], ["b"], list("cde")]


def test_a_new_boot_starts_a_new_session_and_frees_what_the_old_one_held(state):
    for boot_id in (1, 2):
        route = FakeRouter(boot_id)
        route.send("hello")
        apply(state, *route.sent)
    assert (state.machine.lines, state.machine.abandoned) == (["hello", "hello"], ["ann"])


def test_the_machines_time_never_goes_back(state):
    route = FakeRouter()
    route.send("a")
    route.send("b")
    apply(state, route.sent[0], time_ms=500)
    apply(state, route.sent[1], time_ms=100)
    assert state.machine.time_ms == 500


def test_an_entry_from_a_newer_release_is_refused(state):
    with pytest.raises(VersionError, match="newer"):
        apply(state, msgpack.encode(Request(MACHINE_VERSION + 1, "ann", 1, 1, 0, ["x"])))
    assert state.machine.lines == []


def test_deleting_the_group_answers_everything():
    route = FakeRouter()
    route.send("sent")
    route.client.submit("waiting", route.results.append)
    route.client.close()
    route.send("late")
    assert route.results == [GONE] * 3


@pytest.mark.parametrize(("others", "requests"), [(MANY_BUSY_GROUPS - 1, 2), (MANY_BUSY_GROUPS, 1)])
def test_operations_gather_sooner_while_many_groups_are_busy(others, requests):
    router = FakeRouter()
    router.busy_groups.update(range(100, 100 + others))
    for line in "abc":
        router.send(line)
    assert len(router.sent) == requests
    router.client.on_applied(requests)
    assert len(router.busy_groups) == others
    router.send()
    assert len(router.sent) == requests + 1
    router.client.close()
    assert len(router.busy_groups) == others


def test_a_request_gathers_for_a_few_turns_on_a_busy_node():
    router = FakeRouter()
    router.busy_groups.update(range(100, 101 + MANY_BUSY_GROUPS))
    for _ in range(2):  # The first finds the client idle, and the second follows an answer.
        sent = len(router.sent)
        for _ in range(GATHER_TURNS):
            router.send("early")
        assert len(router.sent) == sent
        router.send("late")
        assert CODEC.request(router.sent[sent]).operations[-2:] == ["early", "late"]
        router.client.submit("waiting")
        router.client.on_applied(sent + 1)


def test_a_full_request_does_not_wait_on_a_busy_node():
    router = FakeRouter()
    router.busy_groups.update(range(100, 101 + MANY_BUSY_GROUPS))
    for line in "ab":
        router.client.submit(line, size_bytes=REQUEST_BYTES)
    router.send()
    assert [CODEC.request(each).operations for each in router.sent] == [["a"]]
