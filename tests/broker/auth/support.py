"""Tries logins on simulated nodes, and reads the manual's examples."""

import re
from contextlib import contextmanager

from chaos.clusters.processes import leveret_nodes, loopback_hosts
from tests.paths import DOCS


async def trial(api, user, password, **asked):
    """What the login results in, or the cause of its refusal as text."""
    answer = await api("POST", "auth/trial", {"user": user, "password": password, **asked})
    assert answer.status in (200, 401), answer
    return answer.json if answer.status == 200 else answer.reason


async def rights(api, user, password, *queues):
    found = await trial(api, user, password, queues=queues)
    return [each["rights"] for each in found["resources"]]


def example(name, directory, replacements):
    """Save the example of docs/security.md that begins with `# name`, with other addresses."""
    text = re.search(rf"```\w+\n(# {name}\b.*?)```", (DOCS / "security.md").read_text(), re.S)[1]
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    (directory / name).write_text(text)
    return directory / name


@contextmanager
def serving(config, host=None, **variables):
    """A real node that reads that file."""
    (node,) = leveret_nodes(config.parent, [host] if host else loopback_hosts(1))
    node.command += ["--config", str(config)]
    node.environment |= variables
    node.start()
    try:
        node.wait_ready()
        yield node
        assert "Traceback" not in node.log(), node.log()
    finally:
        node.kill()
