"""The checks of moves bite: each bug is planted alone, and an early seed must show it."""

from broker.queues.fifo import moves
from broker.queues.fifo.transfer_writer import TransferWriter
from chaos.sim.admin import SimulatedAdmin
from chaos.sim.moved_messages import MovedMessages
from chaos.sim.scenarios.moves import strike_during_a_batch
from tests.sim.test_planted_bugs import assert_caught


def assert_shown(symptom):
    assert_caught(
        symptom,
        workload=lambda cluster: MovedMessages(cluster, SimulatedAdmin(cluster)),
        more=[strike_during_a_batch],
    )


def test_forgetting_under_a_new_leader_what_the_destination_has_stored(monkeypatch):
    claim = TransferWriter.claim

    async def claim_and_forget(*arguments):
        (writer := await claim(*arguments)).forget([(0, 1 << 40)])
        return writer

    monkeypatch.setattr(TransferWriter, "claim", claim_and_forget)
    assert_shown("was doubled")


def test_dropping_refused_messages(monkeypatch):
    monkeypatch.setattr(moves, "restore", lambda *_: None)
    assert_shown("was confirmed and is in no queue")


def test_putting_refused_messages_back_out_of_order(monkeypatch):
    def restore_in_reverse(ready, runs, _):
        while runs:
            last = runs.pop()
            last.returns = 1
            for single in reversed([last.split_off(1) for _ in range(last.count)]):
                ready.give_back(single, in_original_order=False)

    monkeypatch.setattr(moves, "restore", restore_in_reverse)
    assert_shown("overtook")
