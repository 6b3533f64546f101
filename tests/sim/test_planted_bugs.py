"""The checks bite: each bug is planted alone, and an early seed must fail for the right reason."""

import re

import pytest
import trio
from msgspec.structs import replace

from broker.queues.machine import QueueMachine
from broker.queues.operations import Enqueue
from broker.queues.state import QueueState
from broker.queues.subscription import FifoSubscription
from chaos.sim.faults import FAULTS
from chaos.sim.scenario import Scenario
from chaos.sim.simulation import run_scenario
from chaos.workloads.traffic import Traffic
from raft.client import GroupClient
from raft.config import Configuration
from raft.core import NOBODY, Core
from raft.leadership import Leadership
from raft.sessions import ReplicatedState
from storage import files

SEEDS = range(1, 41)


def assert_caught(symptom, *faults):
    """Only the faults that can expose the bug are drawn, which keeps the search short."""
    scenario = Scenario(
        lambda cluster: [Traffic("quorum", "quorum")],
        nodes=lambda random: [{}] * 3,
        without=[name for name in FAULTS if name not in faults],
    )
    for seed in SEEDS:
        if re.search(symptom, "\n".join(run_scenario(seed, "planted", scenario).failures)):
            return
    pytest.fail(f"no seed showed {symptom!r}")


def test_confirming_before_the_sync(monkeypatch):
    def count_what_was_sent(office):
        sent = [progress.next_index - 1 for _, progress in office._voting_followers()]
        index = office._config.reached_by_quorum([office._log.last_index, *sent])
        return index if index >= office.first_index else 0

    monkeypatch.setattr(Leadership, "committable_index", count_what_was_sent)
    assert_caught("before a quorum of voters synced it", "blackout")


def test_a_wal_that_only_claims_to_sync(monkeypatch):
    sync_file = files.sync_file
    monkeypatch.setattr(
        files, "sync_file", lambda file, path: path.suffix == ".wal" or sync_file(file, path)
    )
    assert_caught("without committed entry|forgot or changed its vote", "blackout")


def test_committing_an_entry_of_an_older_term(monkeypatch):
    def count_copies_of_any_term(office):
        synced = [progress.synced_index for _, progress in office._voting_followers()]
        return office._config.reached_by_quorum([office._log.synced_index, *synced])

    monkeypatch.setattr(Leadership, "committable_index", count_copies_of_any_term)
    assert_caught("of an older term", "ambush", "blackout")


def test_forgetting_the_vote_at_a_restart(monkeypatch):
    start = Core.__init__

    def start_without_vote(core, node, log, *rest):
        log.save_vote(log.term, NOBODY)
        start(core, node, log, *rest)

    monkeypatch.setattr(Core, "__init__", start_without_vote)
    assert_caught("forgot or changed its vote", "ambush")


def test_counting_a_non_voter_in_the_quorum(monkeypatch):
    monkeypatch.setattr(Leadership, "_voting_followers", lambda office: office.followers.items())
    assert_caught("before a quorum of voters synced it", "move", "slow_disk")


def test_letting_a_wiped_replica_keep_its_vote(monkeypatch):
    monkeypatch.setattr(Configuration, "counts", lambda config, node, _: node in config.voters)
    assert_caught("before a quorum of voters synced it|without committed entry", "wipe", "crash")


def test_voting_for_a_candidate_with_a_shorter_log(monkeypatch):
    on_request = Core._on_vote_request

    def ignore_the_logs(core, sender, request):
        request = replace(request, last_term=core.log.last_term, last_index=core.log.last_index)
        on_request(core, sender, request)

    monkeypatch.setattr(Core, "_on_vote_request", ignore_the_logs)
    assert_caught("without committed entry", "ambush", "crash")


def test_storing_a_forwarded_publish_twice(monkeypatch):
    admit = ReplicatedState._admit

    def apply_repeated_publishes(state, request):
        session = admit(state, request)
        if session is None and request.sequence <= state.sessions[request.node].sequence:
            for operation in request.operations:
                if isinstance(operation, Enqueue):
                    state.machine.apply(state, operation)
        return session

    monkeypatch.setattr(ReplicatedState, "_admit", apply_repeated_publishes)
    assert_caught("came twice without the flag", "crash", "reset")


def test_not_forwarding_again_after_a_leader_change(monkeypatch):
    resend = GroupClient.resend
    monkeypatch.setattr(
        GroupClient, "resend", lambda client: client.notices_received or resend(client)
    )
    assert_caught("work resumes after the faults|unconfirmed bytes", "crash", "reset")


def test_a_machine_that_reads_its_own_clock(monkeypatch):
    apply = ReplicatedState.apply

    def apply_at_local_time(state, entry):
        apply(state, replace(entry, time_ms=int(trio.current_time() * 1000)))

    monkeypatch.setattr(ReplicatedState, "apply", apply_at_local_time)
    assert_caught("has another state at index", "delay")


def test_a_restore_that_forgets_part_of_the_state(monkeypatch):
    restore = ReplicatedState.restore

    def forget_the_time(state, snapshot):
        config = restore(state, snapshot)
        state.time_ms = 0
        return config

    monkeypatch.setattr(ReplicatedState, "restore", forget_the_time)
    assert_caught("that restoring changes", "snapshot")


def test_requeueing_without_the_redelivered_flag(monkeypatch):
    deliver = FifoSubscription.on_delivery
    monkeypatch.setattr(
        FifoSubscription, "on_delivery", lambda self, got: deliver(self, replace(got, returns=0))
    )
    assert_caught("came twice without the flag", "reset")


def test_dropping_what_a_consumer_held_when_it_hangs_up(monkeypatch):
    monkeypatch.setattr(QueueState, "take_back", lambda *_: None)
    assert_caught("was confirmed but not delivered again", "reset")


def test_never_taking_back_what_a_dead_node_held(monkeypatch):
    monkeypatch.setattr(QueueMachine, "abandon", lambda *_: None)
    assert_caught("for a client of n. that has gone", "crash")
