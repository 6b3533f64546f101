"""Random faults on bare Raft cores, from a seed. The group checks safety at every step."""

import pytest

from tests.raft.manual_group import ManualGroup


def reconfigure(group, leader, other):
    config = leader.core.config
    if other is leader or not leader.core.may_reconfigure:
        return
    if other.name not in config.voters:
        leader.core.reconfigure(config.with_voter(other.name, other.log.incarnation))
    elif len(config.voters) > 3:
        leader.core.reconfigure(config.with_non_voter(other.name))


def step(group, number):
    random = group.random
    one, other = random.sample(list(group), 2)
    busy = [pair for pair, messages in group.links.items() if messages]
    luck = random.random()
    if luck < 0.55 and busy:
        group.deliver(*random.choice(busy))
    elif luck < 0.75:
        one.log.sync()
    elif luck < 0.88:
        one.core.tick()
    elif luck < 0.93:
        group.connect(one, other)
    elif luck < 0.945:
        group.cut(one, other)
    elif luck < 0.95:
        group.restart(one)
    elif one.leads and luck < 0.985:
        one.propose(b"%d" % number)
    elif one.leads and luck < 0.995:
        reconfigure(group, one, other)
    elif one.leads and (successor := one.core.leadership.best_successor()):
        one.core.leadership.transfer_leadership(successor)
    one.advance()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_was_committed_is_everywhere_after_the_faults_stop(seed):
    group = ManualGroup("abc", non_voters="de", seed=seed)
    for number in range(4000):
        step(group, number)
    group.heal()
    group.run(300)
    group.leader().propose(b"last")
    group.settle()
    expected = [entry.data for _, entry in sorted(group.committed.items()) if not entry.marked]
    assert expected[-1] == b"last"
    assert [replica.committed for replica in group] == [expected] * 5
