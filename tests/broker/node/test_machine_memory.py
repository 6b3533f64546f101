"""A node takes the lowest memory limit of the cgroups that it is in for its machine's size."""

import ctypes
import os
import subprocess
import sys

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


FRAGMENTING = """
from broker.node.machine_memory import ResidentMemory, restart_with_system_allocator

restart_with_system_allocator(153 << 20)
memory = ResidentMemory(1)
pieces = [b"%d" % number * 40 for number in range(100_000, 300_000)]
print(memory.reusable_bytes() >> 20)
pieces = pieces[::10]  # One that lives in about every page.
print(memory.used_bytes() and memory.reusable_bytes() >> 20)
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it needs glibc 2.33")
def test_a_small_node_knows_how_much_of_its_resident_memory_is_free():
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONMALLOC"}
    command = [sys.executable, "-c", FRAGMENTING]
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    while_live_mib, after_freeing_mib = map(int, output.split())
    assert while_live_mib < 5 and 40 < after_freeing_mib < 60
