"""A node takes the lowest memory limit of the cgroups that it is in for its machine's size."""

import psutil
import pytest

from broker.node.machine_memory import machine_bytes

V1 = "memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": 1000, "a/memory.max": "max", "c/memory.max": 5}),
        ("0::/a/b", {"a/b/memory.max": 2000, "a/memory.max": 1000, "a/b/c/memory.max": 5}),
        ("0::/a:b", {"a:b/memory.max": 1000}),
        ("0::/", {"memory.max": 1000}),
        ("5:cpu:/c\n4:memory:/a/b\n0::/", {f"memory/a/b/{V1}": 1000, f"memory/c/{V1}": 5}),
        ("4:cpu,memory:/a/b", {f"memory/a/b/{V1}": 1 << 63, f"memory/a/{V1}": 1000}),
        ("4:memory:/docker/not-mounted-here", {f"memory/{V1}": 1000}),
    ],
)
def test_the_lowest_limit_of_its_cgroup_and_their_ancestors_counts(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{path}": limit for path, limit in limits.items()}
    for path, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")

    assert machine_bytes(tmp_path) == 1000


def test_without_cgroups_it_is_the_whole_machine(tmp_path):
    assert machine_bytes(tmp_path) == psutil.virtual_memory().total
