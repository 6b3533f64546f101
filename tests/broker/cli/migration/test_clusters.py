"""`leveret migrate` from clusters whose streams are not behind the plain port of the node asked."""

import os
from contextlib import ExitStack

import pytest
import trustme

from chaos.clusters.base import Cluster
from chaos.clusters.processes import leveret_nodes, loopback_hosts
from chaos.clusters.rabbitmq import rabbitmq_cluster
from tests.broker.cli.migration.support import Move
from tests.broker.cli.support import one_line_error


@pytest.mark.skipif(not os.environ.get("COMPARE_RABBITMQ"), reason="set COMPARE_RABBITMQ=1")
@pytest.mark.timeout(300)
def test_a_stream_is_read_from_the_node_that_has_it(new_node, tmp_path):
    with ExitStack() as stack:
        asked, other = stack.enter_context(rabbitmq_cluster(2)).nodes
        move = Move(stack, asked, new_node, tmp_path)
        move.old.node = other
        move.old.declare("events", "stream", initial_cluster_size=1)
        assert move.old.api("GET", "queues/{}/events")["members"] == [other.name]
        move.old.publish("events", range(3))
        assert move.finish()[0]["events"]["moved"] == 3
        assert move.new.offsets("events", 3) == {0: b"0", 1: b"1", 2: b"2"}


def test_after_https_every_protocol_has_tls(new_node, tmp_path):
    [old], authority = leveret_nodes(tmp_path, loopback_hosts(1)), trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    certificate = authority.issue_cert(old.host)
    certificate.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    old.environment |= {"LEVERET_TLS_CERT": str(cert), "LEVERET_TLS_KEY": str(key)}
    with ExitStack() as stack:
        Cluster([old]).start(stack)
        move = Move(stack, old, new_node, tmp_path)
        move.addresses[1] = f"https://{old.host}:15671"
        for queue, kind in (("jobs", "quorum"), ("events", "stream")):
            move.old.declare(queue, kind)
            move.old.publish(queue, range(3))
        assert "name its CA with --from-cacert" in one_line_error(move.run("--yes"))
        plain = ["--from-cacert", ca, "--from-stream", f"{old.host}:5552", "--yes"]
        assert "--from-stream names" in one_line_error(move.run(*plain))
        rows, _ = move.finish("--from-cacert", ca)
        assert [rows[queue]["moved"] for queue in ("jobs", "events")] == [3, 3]
