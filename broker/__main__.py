"""`python -m broker` is the `leveret` command."""

from broker.cli import main

main(prog_name="leveret")
