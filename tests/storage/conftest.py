from random import Random

import pytest
import trio

from tests.storage.support import Node


@pytest.fixture
def node():
    return Node()


@pytest.fixture(autouse=True)
def same_schedule_every_time(monkeypatch):
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr(trio._core._run, "_r", Random(0))
