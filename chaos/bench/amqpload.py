"""Build and run amqpload.c, a load generator that checks every delivery."""

import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from chaos.clusters.base import ClusterError
from chaos.clusters.tools import cache_directory, run


def compile_amqpload() -> Path:
    """Compile it into the user's cache, once for each version of the source."""
    source = Path(__file__).with_name("amqpload.c")
    program = cache_directory() / f"amqpload-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    if not program.exists():
        partial = program.with_suffix(f".{os.getpid()}")
        run(os.environ.get("CC", "cc"), "-O2", "-o", partial, source)
        partial.replace(program)
    return program


def amqpload(*, check: bool = True, **options: Any) -> dict[str, Any]:
    """Run amqpload, which limits its own time. `ack_every=5` means `--ack-every=5`."""
    command = [str(compile_amqpload())]
    for key, value in options.items():
        if value is not False:
            command.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}"))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise ClusterError(f"amqpload exited with {done.returncode}: {done.stderr.strip()}")
    result: dict[str, Any] = json.loads(done.stdout)
    if check and result["error"]:
        raise ClusterError(f"amqpload: {result['error']}")
    return result
