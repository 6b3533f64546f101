"""Builds and runs the C programs beside this file."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chaos.clusters.base import ClusterError
from chaos.clusters.tools import compile_c

Result = dict[str, Any]


def compiled(name: str, *flags: str) -> Path:
    """Compile `name`.c into the user's cache, once for each version of the source."""
    return compile_c(Path(__file__).with_name(f"{name}.c"), *flags)


def amqpload(**options: Any) -> Result:
    """Run amqpload, which checks every delivery and limits its own time."""
    result = attempt("amqpload", options)
    if result["error"]:
        raise ClusterError(f"amqpload: {result['error']}")
    return result


def attempt(name: str, options: Mapping[str, Any]) -> Result:
    """Run a load generator and return its result, which may hold an "error".

    The option `ack_every=5` becomes the flag `--ack-every=5`.
    """
    command = [str(compiled(name))]
    for key, value in options.items():
        if value is not False:
            command.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise ClusterError(f"{name} exited with {done.returncode}: {done.stderr.strip()}")
    result: Result = json.loads(done.stdout)
    return result
