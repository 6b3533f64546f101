"""`python -m chaos.fuzz TARGET`.

This is a separate command because it must instrument modules before they are imported.
"""

import sys
from importlib import import_module
from pathlib import Path

import atheris
import click

from chaos.fuzz import FuzzTarget

TARGETS = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
HANG_S = 20
LIMIT_MIB = 1024


@click.command()
@click.argument("name", type=click.Choice(TARGETS))
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--output", type=Path, default=Path("fuzz-output"), show_default=True)
def main(name: str, minutes: float, output: Path) -> None:
    """Fuzz a parser until it crashes, hangs or allocates without bound, or the time is up."""
    with atheris.instrument_imports(include=["broker", "cluster", "raft", "storage", "h2"]):
        target: FuzzTarget = import_module(f"chaos.fuzz.{name}")
    corpus = output / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(target.examples()):
        (corpus / f"example-{number}").write_bytes(example)
    flags = {
        "max_total_time": max(1, round(minutes * 60)),
        "timeout": HANG_S,
        "rss_limit_mb": LIMIT_MIB,
        "max_len": 4096,
        "artifact_prefix": f"{output}/{name}-",
    }
    arguments = [f"-{flag}={value}" for flag, value in flags.items()]
    atheris.Setup([sys.argv[0], str(corpus), *arguments], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(prog_name="python -m chaos.fuzz")
