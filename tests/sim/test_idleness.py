"""An idle cluster wakes rarely and sends little, and still notices what happens."""

import pytest
import trio

from chaos.sim.story import story
from cluster import membership_controller

WATCHED_S = 20
BURST_S = 0.005  # Steps that are this close count as one wake-up.


class WakeUps(trio.abc.Instrument):
    """Counts the moments at which any task of the cluster runs."""

    def __init__(self):
        self.count, self._last_at = 0, 0.0

    def before_task_step(self, task):
        now = trio.current_time()
        self.count += now - self._last_at > BURST_S
        self._last_at = now


async def start_idle(cluster, queues=0):
    """Start the nodes at odd times, so that only their wall clocks can bring them into step."""
    nodes = cluster.plan(3)
    for node in nodes:
        node.start()
        await trio.sleep(0.073)
    await cluster.ready()
    for number in range(queues):
        await nodes[0].declare(f"q{number}")
    await trio.sleep(15.1)
    return nodes


@pytest.mark.parametrize("queues", [0, 30])
@story()
async def test_an_idle_cluster_wakes_and_sends_little(cluster, monkeypatch, queues):
    await start_idle(cluster, queues)
    packets, schedule = [], cluster.network.schedule
    monkeypatch.setattr(cluster.network, "schedule", lambda s: (packets.append(s), schedule(s)))
    trio.lowlevel.add_instrument(wake_ups := WakeUps())
    await trio.sleep(WATCHED_S)
    assert wake_ups.count / WATCHED_S < 6
    assert len(packets) / WATCHED_S < 41


@story()
async def test_an_idle_node_checks_its_health_rarely_until_a_client_comes(cluster):
    node, *_ = await start_idle(cluster)
    checks = []
    node.parts.cluster.health.on_check.append(lambda: checks.append(None))
    await trio.sleep(5)
    assert len(checks) == 5
    async with node.client():
        checks.clear()
        await trio.sleep(1)
        assert len(checks) >= 4


@pytest.mark.parametrize("phase_s", [0, 0.2, 0.4, 0.6, 0.8])
@story()
async def test_an_idle_node_is_as_quick_to_find_itself_cut_off(cluster, phase_s):
    node, *_ = await start_idle(cluster)
    await trio.sleep(phase_s)
    health = node.parts.cluster.health
    cluster.isolate(node)
    await cluster.until(lambda: not health.has_metadata_leader, within_s=1.2)
    await cluster.until(lambda: health.is_cut_off, within_s=2.5)


@story()
async def test_groups_that_are_as_wanted_need_no_plan_when_a_node_changes(cluster, monkeypatch):
    nodes = await start_idle(cluster, queues=9)
    plans, plan = [], membership_controller.next_configuration
    monkeypatch.setattr(
        membership_controller, "next_configuration", lambda view: plans.append(view) or plan(view)
    )
    cluster.network.reset_connections(nodes[1].ip, nodes[2].ip)
    await trio.sleep(2 * membership_controller.STEADY_S)
    assert not plans
