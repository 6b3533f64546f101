"""The earlier release fills a cluster and is killed. Today's code then opens its files."""

import contextlib
from types import SimpleNamespace
from urllib.parse import quote

import pika
import pytest

from chaos.client import GUEST
from chaos.clusters.processes import CHECKOUT
from chaos.clusters.shims import ShiftedClock
from cluster.registry import METADATA_GROUP
from storage.disk import LocalDisk
from storage.inspection import inspect
from tests.contract.wire import confirming
from tests.upgrade.releases import await_completed_upgrade, start_from
from tests.upgrade.stories import DOWNTIME_S, STORIES
from tests.upgrade.stream_stories import STREAM_STORIES
from tests.upgrade.support import (
    await_all_replicas,
    complaints,
    force_checkpoint,
    found_on_old_release,
    planned_cluster,
)

ALL_STORIES = (*STORIES, *STREAM_STORIES)

pytestmark = pytest.mark.timeout(300)  # The first test's time includes filling the cluster.


class Site:
    """Gives the stories their connections to the cluster, and closes them in the end."""

    def __init__(self, nodes):
        self.nodes = nodes
        self._connections = []

    def channel(self, node=0, login=GUEST, vhost="/"):
        """A confirming channel. It has no heartbeats, since it lies unused between the parts."""
        address = self.nodes[node].amqp_address
        url = f"amqp://{':'.join(login)}@{address}/{quote(vhost, safe='')}?heartbeat=0"
        self._connections.append(pika.BlockingConnection(pika.URLParameters(url)))
        return confirming(self._connections[-1])

    def get(self, path):
        return self.nodes[0].api("GET", path)

    def put(self, path, **body):
        self.nodes[0].api("PUT", path, body)

    def queue(self, name):
        return self.get(f"queues/%2F/{name}")

    def depths(self, name):
        """How many of the queue's messages are ready, and how many are unacknowledged."""
        queue = self.queue(name)
        return queue.get("messages_ready"), queue.get("messages_unacknowledged")

    def close(self):
        for connection in self._connections:
            with contextlib.suppress(pika.exceptions.AMQPError):
                connection.close()


@pytest.fixture(scope="module", params=["checkpoint", "wal-only"])
def upgraded(request, old_release):
    """The cluster on today's code, with every story paused before its last part.

    After a checkpoint, today's code restores the old snapshots and reads the old segments.
    Without one, it applies every old entry.
    """
    has_checkpoint = request.param == "checkpoint"
    with contextlib.ExitStack() as stack:
        cluster = planned_cluster(stack)
        nodes, site = cluster.nodes, stack.enter_context(contextlib.closing(Site(cluster.nodes)))
        found_on_old_release(cluster, old_release)
        stories = {story: story(site) for story in ALL_STORIES}
        for story in stories.values():
            next(story)
        if has_checkpoint:
            force_checkpoint(cluster)
        for story in stories.values():
            next(story)
        old_definitions = site.get("definitions")
        for node in nodes:
            node.freeze()  # So that none sees the others go.
        for node in nodes:
            node.kill()

        reports = [inspect(LocalDisk(), node.data_directory) for node in nodes]
        suffixes = [{path.suffix for path in node.directory.glob("data/store/*")} for node in nodes]
        for node in nodes:
            ShiftedClock(node).set_ahead(DOWNTIME_S)
        start_from(CHECKOUT, *nodes)
        cluster.wait_ready()
        await_completed_upgrade(nodes)
        await_all_replicas(nodes[0])
        yield SimpleNamespace(
            nodes=nodes,
            has_checkpoint=has_checkpoint,
            stories=stories,
            reports=reports,
            suffixes=suffixes,
            old_definitions=old_definitions,
            new_definitions=[node.api("GET", "definitions") for node in nodes],
        )


def test_the_old_release_left_its_data_in_the_intended_files(upgraded):
    for report, suffixes in zip(upgraded.reports, upgraded.suffixes, strict=True):
        assert report.is_healthy and not report.stopped_cleanly and len(report.replicas) > 30
        snapshotted = [each.group for each in report.replicas if each.snapshot_index]
        if upgraded.has_checkpoint:
            assert suffixes >= {".wal", ".segment", ".snapshot"}
            assert METADATA_GROUP in snapshotted and len(snapshotted) > 20
            assert sum(bool(each.segment_bytes and each.wal_bytes) for each in report.replicas) > 10
        else:
            assert ".segment" not in suffixes and not snapshotted


def test_every_node_has_all_the_definitions(upgraded):
    sections = {k: v for k, v in upgraded.old_definitions.items() if isinstance(v, list)}
    assert all(sections[name] for name in ("users", "vhosts", "policies", "queues", "bindings"))
    added = {"protected_from_deletion": False}  # The first release has no such field.
    sections["vhosts"] = [
        {**vhost, **added, "metadata": vhost["metadata"] | added} for vhost in sections["vhosts"]
    ]
    for definitions in upgraded.new_definitions:
        assert {name: definitions[name] for name in sections} == sections


@pytest.mark.parametrize("story", ALL_STORIES, ids=lambda story: story.__name__)
def test_clients_find_what_they_left(upgraded, story):
    assert list(upgraded.stories[story]) == []  # Its last part runs, and holds the assertions.


def test_no_node_has_stopped_or_logged_an_error(upgraded):
    for node in upgraded.nodes:
        assert node.is_running() and complaints(node) == []
