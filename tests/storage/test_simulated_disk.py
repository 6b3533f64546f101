"""The simulated disk must really lose and reorder writes, or its tests prove nothing."""

from pathlib import Path
from random import Random

import pytest

from chaos.sim.disk import SimulatedCrash, SimulatedDisk

ROOT, FILE = Path("/"), Path("/file")


def after_power_cuts(act):
    """All that the file may hold after `act` and a power cut."""
    outcomes = set()
    for seed in range(100):
        disk = SimulatedDisk(Random(seed), sector_bytes=2)
        act(disk, disk.create(FILE))
        disk.power_cut()
        outcomes.add(disk.open(FILE).read(0, 100) if disk.exists(FILE) else None)
    return outcomes


def test_unsynced_sectors_land_in_any_order():
    def overwrite(disk, file):
        file.write(0, [b"aaaa"])
        file.sync()
        disk.sync_directory(ROOT)
        file.write(0, [b"bbbb"])

    assert after_power_cuts(overwrite) == {b"aaaa", b"aabb", b"bbaa", b"bbbb"}


def test_a_synced_file_may_lose_its_unsynced_name():
    def write(disk, file):
        file.write(0, [b"aa"])
        file.sync()

    assert after_power_cuts(write) == {None, b"aa"}


def test_a_sync_that_is_retried_reports_success_and_writes_nothing():
    def retry(disk, file):
        disk.sync_directory(ROOT)
        file.write(0, [b"aa"])
        disk.fail_sync_after(0)
        with pytest.raises(OSError, match="Input/output error"):
            file.sync()
        file.sync()
        assert file.read(0, 2) == b"aa"

    assert after_power_cuts(retry) == {b"\0\0"}


def test_a_full_disk_writes_short_and_then_refuses():
    disk = SimulatedDisk(Random(0))
    disk.capacity_bytes = 3
    file = disk.create(FILE)
    assert file.write(0, [b"aaaaa"]) == 3
    with pytest.raises(OSError, match="No space left"):
        file.write(3, [b"aa"])
    disk.remove(FILE)
    assert disk.free_bytes(ROOT) == 0
    file.close()
    assert disk.free_bytes(ROOT) == 3


def test_a_crash_keeps_the_cache_but_not_the_handles_and_a_wipe_keeps_nothing():
    disk = SimulatedDisk(Random(0))
    file = disk.create(FILE)
    file.write(0, [b"aa"])
    disk.crash()
    with pytest.raises(SimulatedCrash):
        file.write(0, [b"bb"])
    assert disk.open(FILE).read(0, 2) == b"aa"
    disk.wipe()
    assert disk.files() == {}
