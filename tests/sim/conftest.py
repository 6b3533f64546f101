import logging

import pytest


@pytest.fixture(autouse=True)
def quiet_pika(caplog):
    caplog.set_level(logging.CRITICAL, "pika")
