"""The runbooks for certificates, administrator access and diagnosis, on real nodes."""

import trustme

from chaos.clusters.base import wait_for
from tests.broker.cli.support import Operator, leveret, one_line_error
from tests.broker.node.test_secrets import issue


def test_a_new_ca_needs_no_restart_and_a_locked_out_operator_returns(new_nodes):
    n1, n2 = nodes = new_nodes(2)
    old, new = trustme.CA(), trustme.CA()

    def trust(node, *authorities):
        (node.directory / "ca.pem").write_bytes(b"".join(ca.cert_pem.bytes() for ca in authorities))

    for node in nodes:
        trust(node, old)
        issue(node.directory, old)
        del node.environment["LEVERET_CLUSTER_SECRET"]
        node.command += ["--cluster-ca=ca.pem", "--cluster-cert=node.pem", "--cluster-key=node.key"]
        node.start()
    for node in nodes:
        node.wait_ready(2)

    trust(n1, old, new)
    issue(n1.directory, new)
    [entry, *_] = wait_for(lambda: n2.api("GET", "audit?action=certificates.reloaded"), "a reload")
    assert (entry["node"], entry["name"]) == ("n1", "node.pem")
    assert "link down" not in n1.log()

    n1.api("PUT", "users/guest", {"tags": "adminstrator"})
    n2.kill()
    waiting = leveret("reset_admin", n1.data_directory, "guest", "--timeout=0", stdin="x\n")
    assert "needs a majority" in one_line_error(waiting)
    assert "is now" not in waiting.stdout
    stopped = leveret("reset_admin", n2.data_directory, "rescue", stdin="x\n")
    assert "when it starts" in stopped.stdout

    # It now trusts only the new CA, so it links only if the running node has the new files.
    trust(n2, new)
    issue(n2.directory, new)
    n2.start()
    n1.login = n1.login._replace(user="rescue", password="x")
    n1.wait_ready(2)
    done = leveret("reset_admin", n1.data_directory, "guest", stdin="guest\n")
    assert done.stdout == "'guest' is now an administrator, with the new password.\n"

    assert Operator(n1, vhost=None).ctl("diagnose").splitlines() == [
        "Risk: The cluster's metadata is one failure from stopping.",
        "  Why: It has only 2 voters, and it takes 3 to outlive a failure.",
        "  What to do: Add a node to the cluster.",
        "",
        "Examined 2 nodes and 0 queues, and found 1 risk.",
    ]


def test_reset_admin_names_bad_input(tmp_path):
    error = one_line_error(leveret("reset_admin", tmp_path, "ann", stdin="x\n"))
    assert "not a Leveret data directory" in error and not list(tmp_path.iterdir())
    assert "without ':'" in one_line_error(leveret("reset_admin", tmp_path, "ann:rye", stdin="x\n"))
