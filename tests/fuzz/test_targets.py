"""A quick, seeded pass over the fuzz targets, without the fuzzer."""

from importlib import import_module
from pathlib import Path
from random import Random

import pytest

import chaos.fuzz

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
