import os
import subprocess
import sys

import pytest

from tests.paths import ROOT


@pytest.mark.skipif(
    not os.environ.get("CHAOS_BACKENDS"),
    reason="needs root, Docker and docker-compose: set CHAOS_BACKENDS=1, as .ci/run does",
)
@pytest.mark.timeout(1800)
def test_the_image_stands_in_for_rabbitmqs():
    command = [sys.executable, "-m", "tests.deploy.drop_in_trial"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
