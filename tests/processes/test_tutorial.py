"""The tutorial's commands in their order, and the examples, on the cluster that `make run` starts.

In the tutorial, a `text` block is what the commands before it must print last.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.clusters.base import wait_for
from chaos.clusters.processes import LEVERET, loopback_hosts
from tests.optional import require_proton
from tests.paths import DOCS, ROOT
from tests.processes.test_dev import announced_nodes, read_until

PRINTED = {
    "amqp10_invoices.py": "invoice 7\n",
    "http_api.py": "weekly\n",
    "mqtt_retained.py": "home/kitchen/temperature 21.5\n",
    "stomp_jobs.py": "RECEIPT\nresize\n",
    "stream_protocol.py": "0 home page\n",
}


class Terminals:
    """Runs commands as the tutorial's reader does, but on a loopback address of its own."""

    def __init__(self, directory, stack):
        (self.host,) = loopback_hosts(1)
        self.directory, self.stack = directory, stack
        (directory / "examples").symlink_to(ROOT / "examples")
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "BROKER_HOST": self.host,
        }
        self.dev = self.start("dev")
        self.nodes = [process for _, process in announced_nodes(self.dev)]

    def start(self, *arguments):
        command = [*LEVERET, *arguments, "--bind", self.host]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        process = self.stack.enter_context(subprocess.Popen(command, cwd=self.directory, **pipes))
        self.stack.callback(process.terminate)
        return process

    def type(self, line):
        words = shlex.split(line.replace("127.0.0.1", self.host))
        match words:
            case ["make", "run"] | [".", ".venv/bin/activate"]:
                pass  # The constructor has done both.
            case ["export", assignment]:
                self.environment.update([assignment.split("=")])
            case [".venv/bin/leveret", "serve", *flags]:
                self.start("serve", *flags)
            case ["kill", "-9", "PID"]:
                self.nodes[0].kill()
            case _:
                return self.run(*words)
        return ""

    def press_enter(self):
        self.dev.send_signal(signal.SIGUSR1)
        read_until(self.dev, "n1 is back")

    def run(self, *words):
        done = subprocess.run(
            words, cwd=self.directory, env=self.environment, capture_output=True, text=True
        )
        assert (done.returncode == 0 or "diagnose" in words) and "Warning" not in done.stderr, done
        return done.stdout


@pytest.fixture(scope="module")
def terminals(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Terminals(tmp_path_factory.mktemp("tutorial"), stack)


def ends_with(printed, expected):
    return printed.split()[-len(expected.split()) :] == expected.split()


def test_the_tutorial_goes_as_written(terminals):
    text = (DOCS / "tutorial.md").read_text().replace("\\\n", "")
    steps = re.findall(r"```(sh|text)\n(.*?)```|(Press Enter)", text, re.DOTALL)
    for kind, block, enter in steps:
        if enter:
            terminals.press_enter()
        elif kind == "sh":
            *earlier, last = block.splitlines()
            before = "".join(map(terminals.type, earlier))
            printed = before + terminals.type(last)
        elif "list_queues" in last:  # The cluster may need a moment.
            wait_for(lambda: ends_with(before + terminals.type(last), block), block)  # noqa: B023
        else:
            assert ends_with(printed, block)
    assert [kind for kind, _, _ in steps].count("text") == 7


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_runs(terminals, name):
    if "proton" in (ROOT / "examples" / name).read_text():
        require_proton()
    assert terminals.run("python", f"examples/{name}") == PRINTED[name]


def test_every_example_is_run_and_listed():
    in_tutorial = set(re.findall(r"python examples/(\S+)", (DOCS / "tutorial.md").read_text()))
    listed = set(re.findall(r"\]\((\w+\.py)\)", (ROOT / "examples/README.md").read_text()))
    present = {path.name for path in (ROOT / "examples").glob("*.py")}
    assert present == listed == in_tutorial | set(PRINTED)


def test_the_readme_has_only_commands_that_the_tutorial_runs():
    readme, tutorial = (ROOT / "README.md").read_text(), (DOCS / "tutorial.md").read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)).splitlines()
    commands = {line.split("#")[0].strip().removeprefix(".venv/bin/") for line in lines}
    assert {each for each in commands if f"\n{each}\n" not in tutorial} == {"make test"}
