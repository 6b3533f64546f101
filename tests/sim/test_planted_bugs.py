"""The checks bite: each bug is planted alone, and an early seed must fail for the right reason."""

import re
from copy import deepcopy

import pytest
import trio
from msgspec.structs import replace

from broker.catalog import view
from broker.catalog.records import VHostRecord
from broker.model.message import Outcome
from broker.queues.base import PublishReceipt
from broker.queues.fifo import backlog
from broker.queues.fifo.live_messages import LiveMessages
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.operations import Enqueue, Settle
from broker.queues.fifo.state import QueueState
from broker.queues.fifo.subscription import FifoSubscription
from broker.queues.fifo.waiting_deliveries import WaitingDeliveries
from broker.queues.stream.machine import StreamMachine
from chaos.sim.admin import SimulatedAdmin
from chaos.sim.catalog_changes import CatalogChanges
from chaos.sim.faults import FAULTS
from chaos.sim.scenario import Scenario
from chaos.sim.scenarios import bulk, full_disks, slow_readers, standbys
from chaos.sim.scenarios.catalog import MixedPersistence
from chaos.sim.simulation import run_scenario
from chaos.sim.worker_faults import change_workers
from chaos.workloads.backlog import Backlog
from chaos.workloads.fencing import Fencing
from chaos.workloads.routing import FanOut
from chaos.workloads.stragglers import Stragglers
from chaos.workloads.traffic import Traffic
from chaos.workloads.transactions import Transactions
from cluster.applied_reports import AppliedReports
from cluster.workers.mirror import MetadataMirror
from raft import inference
from raft.client import GroupClient
from raft.config import Configuration
from raft.core import NOBODY, RaftCore
from raft.leadership import Leadership
from raft.sessions import ReplicatedState
from raft.shared_payloads import PayloadExchange
from storage import files, transfer
from storage.reserve import ReservedSpace
from storage.segments import SegmentFiles

SEEDS = range(1, 41)

pytestmark = pytest.mark.timeout(600)  # A search may take all of its seeds.


def traffic(cluster):
    return Traffic("quorum", "quorum")


def assert_caught(symptom, *faults, workload=traffic, nodes=({},) * 3, more=()):
    """Only the faults that can expose the bug are drawn, which keeps the search short."""
    scenario = Scenario(
        lambda cluster: [workload(cluster)],
        nodes=lambda random: nodes,
        without=[name for name in FAULTS if name not in faults],
        faults=more,
    )
    for seed in SEEDS:
        if re.search(symptom, "\n".join(run_scenario(seed, "planted", scenario).failures)):
            return
    pytest.fail(f"no seed showed {symptom!r}")


def test_confirming_before_the_sync(monkeypatch):
    def count_what_was_sent(leadership):
        sent = [progress.next_index - 1 for _, progress in leadership._voting_followers()]
        index = leadership._config.reached_by_quorum([leadership._log.last_index, *sent])
        return index if index >= leadership.first_index else 0

    monkeypatch.setattr(Leadership, "committable_index", count_what_was_sent)
    assert_caught("before a quorum of voters synced it", "blackout")


def test_a_wal_that_only_claims_to_sync(monkeypatch):
    sync_file = files.sync_file
    monkeypatch.setattr(
        files, "sync_file", lambda file, path: path.suffix == ".wal" or sync_file(file, path)
    )
    assert_caught("'nothing confirmed is lost' was broken", "blackout")


def test_messages_that_take_the_space_of_acks(monkeypatch):
    monkeypatch.setattr(ReservedSpace, "admits", lambda *_: True)
    failures = (run_scenario(seed, "planted", full_disks.SCENARIO).failures for seed in SEEDS)
    assert any("cannot be emptied" in "".join(each) for each in failures)


def test_committing_an_entry_of_an_older_term(monkeypatch):
    def count_copies_of_any_term(leadership):
        synced = [progress.synced_index for _, progress in leadership._voting_followers()]
        return leadership._config.reached_by_quorum([leadership._log.synced_index, *synced])

    monkeypatch.setattr(Leadership, "committable_index", count_copies_of_any_term)
    assert_caught("of an older term", "ambush", "blackout")


def test_inferring_a_commit_before_the_followers_own_sync(monkeypatch):
    monkeypatch.setattr(
        inference, "synced_by_both", lambda log, report: min(log.last_index, report.synced_index)
    )
    assert_caught("before a quorum of voters synced it", "slow_disk")


def test_inferring_a_commit_beyond_what_the_leader_has_synced(monkeypatch):
    report_sync = Leadership._report_sync

    def report_what_is_only_written(leadership, commit_index):
        log = leadership._log
        synced_index, log.synced_index = log.synced_index, log.last_index
        report_sync(leadership, commit_index)
        log.synced_index = synced_index

    monkeypatch.setattr(Leadership, "_report_sync", report_what_is_only_written)
    assert_caught("before a quorum of voters synced it", "slow_disk")


def test_inferring_a_commit_on_a_non_voter(monkeypatch):
    monkeypatch.setattr(
        inference, "are_two_of_three_voters", lambda config, *_: len(config.voters) == 3
    )
    failures = (run_scenario(seed, "planted", standbys.SCENARIO).failures for seed in SEEDS)
    assert any("before a quorum of voters synced it" in "".join(each) for each in failures)


def test_forgetting_the_vote_at_a_restart(monkeypatch):
    start = RaftCore.__init__

    def start_without_vote(core, node, log, *rest):
        log.save_vote(log.term, NOBODY)
        start(core, node, log, *rest)

    monkeypatch.setattr(RaftCore, "__init__", start_without_vote)
    assert_caught("forgot or changed its vote", "ambush")


def test_counting_a_non_voter_in_the_quorum(monkeypatch):
    def count_every_follower(leadership):
        synced = [progress.synced_index for progress in leadership.followers.values()]
        index = leadership._config.reached_by_quorum([leadership._log.synced_index, *synced])
        return index if index >= leadership.first_index else 0

    monkeypatch.setattr(Leadership, "committable_index", count_every_follower)

    async def slow_down_two_voters(nemesis):
        for node in nemesis.random.sample(nemesis.cluster.nodes[:3], 2):
            node.disk.sync_latency_s = 0.3
        await trio.sleep(1)

    assert_caught(
        "before a quorum of voters synced it",
        workload=lambda cluster: standbys.workloads(cluster)[0],
        nodes=[{}] * 3 + [{"role": "non-voter"}],
        more=[slow_down_two_voters],
    )


def test_letting_a_wiped_replica_keep_its_vote(monkeypatch):
    monkeypatch.setattr(Configuration, "counts", lambda config, node, _: node in config.voters)
    assert_caught("before a quorum of voters synced it|without committed entry", "wipe", "crash")


def test_voting_for_a_candidate_with_a_shorter_log(monkeypatch):
    on_request = RaftCore._on_vote_request

    def ignore_the_logs(core, sender, request):
        request = replace(request, last_term=core.log.last_term, last_index=core.log.last_index)
        on_request(core, sender, request)

    monkeypatch.setattr(RaftCore, "_on_vote_request", ignore_the_logs)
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
    # Few seeds leave a holder behind until the end, and more consumers make that likelier.
    crowd = Traffic("quorum", "quorum", publishers=1, consumers=6)
    assert_caught("for a client of n. that has gone", "crash", workload=lambda _: crowd)


def test_ignoring_the_ack_of_a_redelivery(monkeypatch):
    apply = QueueMachine.apply

    def keep_what_was_redelivered(machine, context, operation):
        is_ack = isinstance(operation, Settle) and operation.outcome is Outcome.DONE
        if is_ack and (holder := machine.holders.by_key.get((context.node, operation.holder))):
            again = {
                run.first + n for run in holder.runs() if run.returns for n in range(run.count)
            }
            ids = [first + n for first, count in operation.ranges for n in range(count)]
            operation = replace(operation, ranges=[(each, 1) for each in ids if each not in again])
        return apply(machine, context, operation)

    monkeypatch.setattr(QueueMachine, "apply", keep_what_was_redelivered)
    assert_caught(
        "came again after its ack was committed", "snapshot", workload=lambda _: Transactions("q")
    )


def test_a_snapshot_that_forgets_the_lower_priorities(monkeypatch):
    snapshot = QueueMachine.snapshot

    def keep_the_highest_priority(machine):
        whole = machine.state.ready
        machine.state.ready = ready = deepcopy(whole)
        while len(ready.lanes) > 1:
            ready.take(ready.lanes[-1], 1)
        try:
            return snapshot(machine)
        finally:
            machine.state.ready = whole

    monkeypatch.setattr(QueueMachine, "snapshot", keep_the_highest_priority)
    assert_caught(
        r"of publisher[14]\S* to q was confirmed but never delivered",
        "snapshot",
        "blackout",
        workload=lambda _: Backlog("q", priorities=(1, 4, 9)),
    )


def test_a_relocation_that_leaves_a_message_behind(monkeypatch):
    spans = LiveMessages.__iter__

    def without_the_last_of_each_entry(live):
        last = {index: ids for index, ids, _ in spans(live)}
        return (span for span in spans(live) if span[1] != last[span[0]])

    monkeypatch.setattr(LiveMessages, "__iter__", without_the_last_of_each_entry)
    assert_caught("lacks some of", "crash", "snapshot", workload=lambda _: Stragglers("q"))


def test_a_linked_segment_whose_index_is_not_synced(monkeypatch):
    append_index = SegmentFiles.append_index

    def without_a_sync(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(files, "sync_file", lambda file, path: None)
            append_index(*arguments)

    monkeypatch.setattr(SegmentFiles, "append_index", without_a_sync)
    assert_caught(
        r"\.segment is damaged", "blackout", workload=lambda cluster: bulk.workloads(cluster)[0]
    )


def test_confirming_after_the_first_of_several_queues(monkeypatch):
    start = PublishReceipt.__init__
    monkeypatch.setattr(
        PublishReceipt,
        "__init__",
        lambda receipt, count, queues, on_done: start(receipt, count, min(queues, 1), on_done),
    )
    assert_caught(
        "was confirmed before fan-steady. had committed it",
        "crash",
        "partition",
        workload=lambda cluster: FanOut("fan", SimulatedAdmin(cluster)),
    )


def test_accepting_a_fenced_producer(monkeypatch):
    append = StreamMachine._append_deduplicated

    def honour_any_claim(machine, context, operation):
        return append(machine, context, replace(operation, claim=machine.state.claims))

    monkeypatch.setattr(StreamMachine, "_append_deduplicated", honour_any_claim)
    assert_caught("of a fenced producer was accepted", "crash", workload=lambda _: Fencing("s"))


def test_a_session_that_accepts_a_gap(monkeypatch):
    admit = ReplicatedState._admit

    def skip_ahead(state, request):
        session = state.sessions.get(request.node)
        if session and session.boot_id == request.boot_id:
            session.sequence = max(session.sequence, request.sequence - 1)
        return admit(state, request)

    monkeypatch.setattr(ReplicatedState, "_admit", skip_ahead)
    assert_caught("was confirmed but never delivered", "lose_request")


def test_a_shared_payload_that_is_never_released(monkeypatch):
    monkeypatch.setattr(PayloadExchange, "_withdraw", lambda exchange, payload: None)
    assert_caught(
        "bytes of shared payloads",
        "partition",
        workload=lambda cluster: FanOut(
            "fan", SimulatedAdmin(cluster), ["quorum"] * 3, padding_bytes=70_000
        ),
    )


def test_settling_a_delivery_that_waits_for_its_socket(monkeypatch):
    send = WaitingDeliveries._send

    def settle_unsent(waiting, *pushed):
        send(waiting, *pushed)
        if waiting._waiting and not waiting._is_fetching:
            rest = waiting._waiting.popleft().rest
            waiting._recipient._holder.settle(Outcome.DONE, [(rest.first, rest.count)])

    monkeypatch.setattr(WaitingDeliveries, "_send", settle_unsent)
    assert_caught(
        "was confirmed but never delivered",
        "crash",
        workload=lambda cluster: slow_readers.workloads(cluster)[0],
    )


def test_taking_any_report_for_one_of_the_latest_change(monkeypatch):
    nodes_at = AppliedReports.nodes_at
    monkeypatch.setattr(AppliedReports, "nodes_at", lambda reports, _: nodes_at(reports, 1))
    assert_caught(
        "'each routed queue gets its copy' was broken",
        "partition",
        workload=lambda cluster: FanOut("fan", SimulatedAdmin(cluster), ["quorum"], changing=3),
    )


THREE_WITH_WORKERS = ({"workers": 2},) * 3


def test_forgetting_the_vote_of_a_replica_that_moves_to_another_worker(monkeypatch):
    write = transfer._write_manifest

    def write_without_votes(disk, store, old, replicas):
        write(disk, store, old, [replace(each, voted_for=NOBODY) for each in replicas])

    monkeypatch.setattr(transfer, "_write_manifest", write_without_votes)
    assert_caught("forgot or changed its vote", nodes=THREE_WITH_WORKERS, more=[change_workers])


def test_a_secondary_whose_copy_of_the_metadata_drifts(monkeypatch):
    apply = MetadataMirror.apply

    def apply_and_drift(mirror, update):
        apply(mirror, update)
        mirror._machine.registry.nodes["n1"].free_bytes = 1

    monkeypatch.setattr(MetadataMirror, "apply", apply_and_drift)
    assert_caught("has other metadata than its primary", nodes=THREE_WITH_WORKERS)


def test_storing_new_values_while_the_upgrade_is_held(monkeypatch):
    monkeypatch.setattr(view, "require_supported", lambda *_: None)
    held = [{"hold_upgrade": True}] * 3
    assert_caught("stored at machine version 1", "crash", workload=CatalogChanges, nodes=held)


def test_deleting_a_protected_vhost(monkeypatch):
    monkeypatch.setattr(VHostRecord, "require_deletable", lambda _: None)
    assert_caught("lacks the protected vhost", "crash", workload=CatalogChanges)


def test_not_counting_the_transient_messages_of_a_snapshot(monkeypatch):
    monkeypatch.setattr(backlog.Backlog, "recount_transient", lambda _: None)
    symptom = "figures that restoring changes: .*messages_persistent"
    assert_caught(symptom, "crash", workload=lambda _: MixedPersistence())
