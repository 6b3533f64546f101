from contextlib import closing
from random import Random

import pytest
import structlog
import trio

from cluster.identity import load_identity
from storage.directory import DataDirectory
from storage.disk import LocalDisk
from storage.entry import Entry
from tests.broker.cli.test_commands import leveret


@pytest.fixture
def data_dir(tmp_path):
    """A stopped node named ann, whose group 7 has three entries in a segment."""

    async def fill(directory):
        store = directory.open_store(structlog.get_logger())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.run)
            store.create(7, 1, b"").append([Entry(i, 1, 0, b"precious") for i in (1, 2, 3)])
            await store.checkpoint()
            await store.close()

    with closing(DataDirectory.open(LocalDisk(), tmp_path)) as directory:
        load_identity(directory, "ann", Random(1))
        trio.run(fill, directory)
    return tmp_path


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_healthy_directory_is_described_and_left_as_it_was(data_dir):
    before = files_in(data_dir)
    result = leveret("inspect", data_dir)

    assert result.exit_code == 0
    assert "Node ann" in result.output and "The node stopped cleanly." in result.output
    assert ["7", "0", "0", "3", "3", "1"] in [row.split()[:6] for row in result.output.split("\n")]
    assert files_in(data_dir) == before


def test_a_changed_byte_is_traced_to_its_file(data_dir):
    path, data = next(each for each in files_in(data_dir).items() if b"precious" in each[1])
    path.write_bytes(data.replace(b"precious", b"precioUs", 1))
    result = leveret("inspect", data_dir)

    assert result.exit_code == 1
    assert f"{path} is damaged at byte" in result.output and "(group 7)" in result.output


@pytest.mark.parametrize("name", ["", "missing"])
def test_any_other_directory_gets_one_line(tmp_path, name):
    result = leveret("inspect", tmp_path / name)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and str(tmp_path / name) in line
    assert list(tmp_path.iterdir()) == []
