"""Seeded mayhem on bare cores. The bench checks safety at every step."""

import pytest

from tests.raft.bench import Bench


def reconfigure(bench, leader, other):
    config = leader.core.config
    if other is leader or not leader.core.may_reconfigure:
        return
    if other.name not in config.voters:
        leader.core.reconfigure(config.with_voter(other.name, other.log.incarnation))
    elif len(config.voters) > 3:
        leader.core.reconfigure(config.with_non_voter(other.name))


def step(bench, number):
    random = bench.random
    one, other = random.sample(list(bench), 2)
    busy = [pair for pair, messages in bench.links.items() if messages]
    luck = random.random()
    if luck < 0.55 and busy:
        bench.deliver(*random.choice(busy))
    elif luck < 0.75:
        one.log.sync()
    elif luck < 0.88:
        one.core.tick()
    elif luck < 0.93:
        bench.connect(one, other)
    elif luck < 0.945:
        bench.cut(one, other)
    elif luck < 0.95:
        bench.restart(one)
    elif one.leads and luck < 0.985:
        one.propose(b"%d" % number)
    elif one.leads and luck < 0.995:
        reconfigure(bench, one, other)
    elif one.leads and (successor := one.core.leadership.best_successor()):
        one.core.leadership.hand_over(successor)
    one.advance()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_was_committed_is_everywhere_after_the_faults_stop(seed):
    bench = Bench("abc", non_voters="de", seed=seed)
    for number in range(4000):
        step(bench, number)
    bench.heal()
    bench.run(300)
    bench.leader().propose(b"last")
    bench.settle()
    expected = [entry.data for _, entry in sorted(bench.committed.items()) if not entry.marked]
    assert expected[-1] == b"last"
    assert [replica.committed for replica in bench] == [expected] * 5
