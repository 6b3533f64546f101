"""The scenario `backups` notices a restore that doubles messages, and a backup that omits some."""

from broker.queues.fifo.restoring import RestoreProgress
from broker.queues.stream.capture import StreamCapture
from chaos.sim.scenarios.backups import BackupsAndRestores
from tests.sim.test_planted_bugs import assert_caught


def test_loading_a_part_again_when_its_answer_was_lost(monkeypatch):
    take = RestoreProgress.take
    monkeypatch.setattr(
        RestoreProgress, "take", lambda progress, part: take(progress, part) or True
    )
    assert_caught("duplicates are flagged", "crash", "partition", workload=BackupsAndRestores)


def test_leaving_out_the_first_block_of_a_stream(monkeypatch):
    runs = StreamCapture._runs
    monkeypatch.setattr(StreamCapture, "_runs", lambda capture: list(runs(capture))[1:])
    assert_caught("was confirmed but never delivered", "crash", workload=BackupsAndRestores)
