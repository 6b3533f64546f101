"""How many workers a node runs."""

import pytest

from broker.model.errors import FatalError
from broker.node import sources
from broker.node.worker_count import count_to_keep, usable_cpus, wanted_workers
from chaos.sim.cluster import DATA_DIR
from chaos.sim.story import story

GIB = 1 << 30


@pytest.mark.parametrize(
    ("cpus", "limit_bytes", "expected"),
    [(8, 100 * GIB, 8), (8, 3 * GIB + 1, 3), (8, GIB // 2, 1), (200, 1000 * GIB, 32)],
)
def test_auto_follows_the_cores_and_is_capped_by_the_memory_limit(cpus, limit_bytes, expected):
    assert wanted_workers(None, cpus, limit_bytes, 1000 * GIB) == expected


def test_more_workers_than_the_machine_has_memory_for_are_refused():
    assert wanted_workers(1, 8, 1, 1) == 1 and wanted_workers(4, 1, 1, GIB // 2) == 4
    with pytest.raises(FatalError, match=r"--workers 5 needs .* has memory for 4"):
        wanted_workers(5, 8, GIB, GIB // 2)
    with pytest.raises(FatalError, match="has memory for 1"):
        wanted_workers(4, 8, 200 << 20, 100 * GIB)


@story()
async def test_the_last_number_is_kept_while_the_disk_is_nearly_full(cluster):
    (node,) = await cluster.start(1, workers=3)
    assert count_to_keep(node.disk, DATA_DIR) is None
    node.disk.capacity_bytes = node.disk.used_bytes
    assert count_to_keep(node.disk, DATA_DIR) == 3


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_a_cpu_quota_counts_in_whole_cores(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**paths, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected


def test_the_setting_is_a_number_or_auto():
    assert sources.load({}, {"LEVERET_WORKERS": " Auto"}).workers is None
    assert sources.load({"workers": "4"}, {}).workers == 4
    for text in ("0", "33", "-1", "1.5", "many"):
        with pytest.raises(FatalError, match="expected auto, or a number from 1 to 32"):
            sources.load({"workers": text}, {})
