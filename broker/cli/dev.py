"""`leveret dev`: a local cluster with no configuration."""

from pathlib import Path

import click


@click.command()
@click.option("--nodes", type=click.IntRange(1, 9), default=3, show_default=True)
@click.option(
    "--data-dir",
    type=click.Path(path_type=Path, file_okay=False),
    default="leveret-dev",
    show_default=True,
    help="Keeps the nodes' data, logs and secret from one run to the next.",
)
@click.option("--bind", default="127.0.0.1", show_default=True, metavar="ADDRESS")
def dev(nodes: int, data_dir: Path, bind: str) -> None:
    """Run a local cluster, until Ctrl-C.

    The first node has the standard ports (AMQP 5672, HTTP 15672, cluster 25672), and the others
    the ports after them. Each node is a process of its own: kill one and see what happens.
    """
    from broker.cli.local_cluster import LocalCluster

    LocalCluster(nodes, data_dir, bind).run()
