"""A quick, seeded pass over the fuzz targets, without the fuzzer."""

from importlib import import_module
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

import chaos.fuzz
from chaos.sim.disk import SimulatedDisk
from storage import files
from storage.errors import DamageError
from storage.records import Manifest
from storage.recovery import StoreRecovery, create_store, encode_manifest
from storage.state import ReplicaState

NAMES = sorted(path.stem for path in Path(chaos.fuzz.__file__).parent.glob("[a-z]*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_mutated_examples_are_refused_cleanly_or_read(name):
    target, random = import_module(f"chaos.fuzz.{name}"), Random(1)
    examples = target.examples()
    assert examples
    for _ in range(400):
        data = bytearray(random.choice(examples))
        for _ in range(random.randrange(4)):
            data[random.randrange(len(data))] = random.choice([0, 1, 255, random.randrange(256)])
        target.check(bytes(data))  # It raises on a crash, or on a wrong read.


@pytest.mark.parametrize("nonsense", [{"term_starts": [9]}, {"terms": []}, {"base_index": -1}])
def test_a_manifest_that_passes_its_checksum_but_makes_no_sense_is_damage(nonsense):
    disk, store = SimulatedDisk(Random(0)), Path("/store")
    create_store(disk, store)
    record = replace(ReplicaState(2, 1, b"").to_record(), **nonsense)
    files.replace_file(disk, store / files.MANIFEST, encode_manifest(Manifest(1, 1, [record])))
    with pytest.raises(DamageError, match="no sense"):
        StoreRecovery(disk, store)
