"""Run the system's programs, with errors that say which one failed and why."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from chaos.clusters.base import ClusterError

_TIMEOUT_S = 1200


def run(*command: str | Path, stdin: str = "") -> str:
    """Run a program to its end and return its output."""
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        words = (done.stderr or done.stdout).strip()[-2000:]
        raise ClusterError(f"`{' '.join(map(str, command))}` failed: {words}")
    return done.stdout


def require_root(backend: str, *programs: str) -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise ClusterError(f"the {backend} back end needs root on Linux")
    if missing := [program for program in programs if shutil.which(program) is None]:
        raise ClusterError(f"the {backend} back end needs {', '.join(missing)}")


def cache_directory() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path.mkdir(parents=True, exist_ok=True)
    return path


def compile_c(source: Path, *flags: str) -> Path:
    """Compile a C file into the user's cache, once for each version of the source."""
    files = [source, *sorted(source.parent.glob("*.h"))]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    output = cache_directory() / f"{source.stem}-{digest}"
    if not output.exists():
        partial = output.with_suffix(f".{os.getpid()}")
        run(os.environ.get("CC", "cc"), "-O2", "-o", partial, source, *flags)
        partial.replace(output)
    return output
