"""Nodes join and leave a registry that has many groups."""

from random import Random

import pytest
from msgspec import msgpack

from cluster import node_changes
from cluster.placement import ReplicaCounts
from cluster.registry import METADATA_GROUP, NON_VOTER, VOTER, NodeRecord, Registry, RegistryState
from tests.work import counting_lines

NAMES = ["n1", "n2", "n3", "n4", "n5"]


def registry_with(groups):
    registry = Registry()
    nodes = [NodeRecord(name, n, "host", 1, "aabbc"[n]) for n, name in enumerate(NAMES)]
    node_changes.found(registry, nodes)
    for _ in range(groups):
        registry.create_group("queue", 3, NAMES)
    return registry


@pytest.mark.parametrize("seed", range(10))
def test_reusing_plans_places_every_group_where_its_own_plan_would(seed):
    random, registry = Random(seed), registry_with(150)
    for group in random.choices(list(registry.groups)[1:], k=60):
        name, nodes = random.choice(NAMES), registry.groups[group].nodes
        if random.random() < 0.4:
            registry.set_replica_counts(group, ReplicaCounts(*random.choices([1, 2], k=2)), NAMES)
        elif name not in nodes:
            registry.add_replica(group, name, random.random() < 0.5, False)
        elif len(nodes) > 1:
            registry.delete_replica(group, name, True)
    registry.nodes[random.choice(NAMES)].is_departing = True
    registry.nodes["n6"] = NodeRecord("n6", 6, "host", 1, "c", random.choice([VOTER, NON_VOTER]))
    one_by_one = Registry(msgpack.decode(msgpack.encode(registry.state), type=RegistryState))
    reachable = random.sample(list(registry.nodes), 5)

    registry.replan_all(reachable)
    for group in one_by_one.groups.values():
        one_by_one.replan(group, reachable)
    assert registry.state == one_by_one.state


def test_a_node_that_joins_costs_each_group_a_few_lines():
    def lines(groups):
        registry = registry_with(groups)
        with counting_lines() as work:
            node_changes.register(registry, NodeRecord("n6", 6, "host", 1, "c"), "")
        return work.lines

    assert lines(1000) - lines(100) < 900 * 20


def test_a_departure_costs_its_groups_and_not_their_square():
    def lines(groups):
        registry = registry_with(groups)
        node_changes.begin_departure(registry, "n1", NAMES)
        *leaving, last = [
            g for g in registry.groups.values() if g.leaving and g.id > METADATA_GROUP
        ]
        with counting_lines() as work:
            for group in leaving:
                registry.retire(group.id, "n1", group.revision)
                node_changes.forget_departed(registry)
        assert registry.holds_data("n1")
        registry.lose(last.id, "its disks have failed")
        assert not registry.holds_data("n1")
        return work.lines / len(leaving)

    assert lines(500) == pytest.approx(lines(50), rel=0.1)
