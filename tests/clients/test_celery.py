"""A real Celery worker, unchanged."""

import contextlib
import os
import subprocess
import sys
import time

from chaos.clusters.base import wait_for
from chaos.clusters.processes import CHECKOUT
from tests.clients.celery_app import make_app


@contextlib.contextmanager
def worker(urls, log):
    command = [sys.executable, "-m", "celery", "-A", "tests.clients.celery_app:app", "worker"]
    command += ["--pool", "solo", "--hostname", "worker@test", "--loglevel", "info"]
    environment = {**os.environ, "ORDERS_BROKERS": ";".join(urls)}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=CHECKOUT, stdout=output, stderr=output
        )
    try:
        wait_for(lambda: "worker@test ready" in log.read_text(), "the worker", timeout_s=60)
        yield
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def test_a_worker_runs_tasks_and_countdowns_through_the_death_of_the_leader(cluster, tmp_path):
    with make_app(cluster.nodes[0].amqp_url) as app, app.connection_for_write() as connection:
        app.amqp.queues["celery"](connection.default_channel).declare()
    leader = cluster.leader_of("celery")
    survivor, other = (node for node in cluster.nodes if node is not leader)

    # The worker starts on the node that will die, and has to find another.
    urls = [leader.amqp_url, other.amqp_url]
    with worker(urls, tmp_path / "worker.log"), make_app(survivor.amqp_url) as app:
        add = app.tasks["add"]
        assert add.delay(1, 2).get(timeout=20) == 3
        assert app.control.inspect(timeout=20, limit=1).ping() == {"worker@test": {"ok": "pong"}}
        delay_queues = [q for q in survivor.api("GET", "queues") if "celery_delayed" in q["name"]]
        assert [queue["type"] for queue in delay_queues] == ["quorum"] * 28

        started_s = time.monotonic()
        countdown = add.apply_async((20, 22), countdown=3)
        results = [add.delay(number, number) for number in range(10)]
        leader.kill()
        results += [add.delay(number, number) for number in range(10, 20)]

        assert countdown.get(timeout=40) == 42
        assert time.monotonic() - started_s >= 3
        assert [result.get(timeout=20) for result in results] == list(range(0, 40, 2))
        assert app.control.inspect(timeout=20, limit=1).ping() == {"worker@test": {"ok": "pong"}}
