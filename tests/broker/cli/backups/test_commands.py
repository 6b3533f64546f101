"""`leveret backup` and `leveret restore` as an operator types them, and what damage does."""

import hashlib
import json
import shutil
import stat
from contextlib import ExitStack

import pytest

from broker.cli.backups import files
from broker.cli.backups.manifest import encode_manifest, read_manifest
from tests.broker.cli.support import Operator, leveret, one_line_error, start_node

NAME = "../a b/\u00fc"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An operator of a node of its own, and a backup of a queue that has since been deleted."""
    with ExitStack() as stack:
        operator, directory = Operator(start_node(stack)), tmp_path_factory.mktemp("saved") / "new"
        operator.declare(NAME)
        operator.publish(NAME, "one", "two")
        result = operator.run("backup --json", directory)
        assert [row["messages"] for row in json.loads(result.stdout)] == [2], result.output
        operator.ctl("delete_queue", NAME)
        yield Operator(operator.node, vhost=None), directory


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "copy")


def queues(operator):
    return {each["name"]: each["messages"] for each in operator.node.api("GET", "queues")}


def test_the_files_are_private_and_named_by_their_checksums(saved):
    _, directory = saved
    for path in (directory, *directory.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        if path.is_file() and path.name != "manifest.json":
            assert hashlib.sha256(path.read_bytes()).hexdigest() == path.stem
    result = leveret("backup", "--verify", directory, LEVERET_URL="http://127.0.0.1:1")
    assert result.exit_code == 0 and "complete and undamaged" in result.stderr


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-2])


def remove(path):
    path.unlink()


@pytest.mark.parametrize("harm", [flip_a_bit, cut_short, remove])
@pytest.mark.parametrize("pattern", ["manifest.json", "*.definitions", "*/*.items", "*/*.pieces"])
def test_a_damaged_or_partial_backup_is_refused_before_anything_changes(saved, copy, pattern, harm):
    operator, _ = saved
    [path] = copy.glob(pattern)
    harm(path)
    assert path.name in operator.error("backup --verify", copy)
    assert path.name in operator.error("restore", copy)
    assert queues(operator) == {}


def test_a_manifest_must_name_every_piece_and_have_a_known_format(saved, copy):
    operator, manifest = saved[0], read_manifest(copy)
    manifest.queues[0].pieces = []
    (copy / "manifest.json").write_bytes(encode_manifest(manifest))
    assert "lacks some messages of queue" in operator.error("restore", copy)
    (copy / "manifest.json").write_text('{"format": 2}')
    for command in ("restore", "backup"):
        assert "has format 2, and this release reads format 1" in operator.error(command, copy)
    assert queues(operator) == {}


def test_a_backup_replaces_nothing_but_its_own_clusters_backup(saved, copy, tmp_path):
    operator, manifest = saved[0], read_manifest(copy)
    with files.opened(copy, for_writing=False):
        assert "another backup or restore is using" in operator.error("backup", copy)
    manifest.cluster_id = "0" * 16
    (copy / "manifest.json").write_bytes(encode_manifest(manifest))
    assert "the backup of another cluster" in operator.error("backup", copy)
    assert "holds 'copy'; give the backup a directory" in operator.error("backup", tmp_path)
    assert "cannot use" in operator.error("backup", copy / "manifest.json")
    assert "no 'typo' to skip" in operator.error("backup --skip typo", tmp_path / "new")
    assert "No such file" in one_line_error(leveret("restore", tmp_path / "missing"))


def test_a_second_backup_says_that_it_copied_nothing(saved, tmp_path):
    operator, _ = saved
    operator.run("backup", tmp_path)
    assert "This run copied 0 B." in operator.run("backup", tmp_path).output


def test_a_restore_loads_a_queue_once(saved):
    operator, directory = saved
    for result in ("restored", "restored earlier"):
        done = operator.run("restore --json --queue", NAME, directory)
        assert [row["result"] for row in json.loads(done.stdout)] == [result], done.output
        assert queues(operator) == {NAME: 2}
    assert "Done: 0 messages." in operator.run("restore --queue", NAME, directory).output
    operator.ctl("purge_queue", NAME)
    assert "Done: 2 messages." in operator.run("restore --queue", NAME, directory).output
    operator.ctl("delete_queue", NAME)
