"""A scenario that compares a user of the HTTP backend with an internal one."""

import statistics
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from chaos.bench.cluster import BenchCluster, BenchScenario, Metrics, Options
from chaos.clusters.base import ClusterError
from chaos.clusters.processes import LEVERET

PAIRS = 10
# The load always logs in as guest/guest. With another internal password, the backend admits it.
PASSWORDS = {"internal": "guest", "http": "another"}


class _AllowingBackend(BaseHTTPRequestHandler):
    """Allows everything."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"allow administrator")

    def log_message(self, *_: object) -> None:
        """Keep the report free of a line for each request."""


def logins(cluster: BenchCluster) -> Metrics:
    """Leveret only. As quorum, for an internal user and one of a cached HTTP backend in turn."""
    if tuple(cluster.nodes[0].command[: len(LEVERET)]) != LEVERET:
        raise ClusterError("this compares Leveret with itself: pass --broker leveret")
    with ThreadingHTTPServer(("127.0.0.1", 0), _AllowingBackend) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        urls = {f"LEVERET_AUTH_HTTP_{kind}_URL": url for kind in ("USER", "VHOST", "RESOURCE")}
        try:
            cluster.restart(
                LEVERET_AUTH_BACKENDS="internal,http", LEVERET_AUTH_CACHE="http", **urls
            )
            for node in cluster.nodes:
                node.wait_ready(len(cluster.nodes))
            with cluster.queue("logins") as queue:
                return _compare(cluster, queue)
        finally:
            server.shutdown()


def _compare(cluster: BenchCluster, queue: Options) -> Metrics:
    """The two take turns at going first, so that a drift of the machine favours neither."""
    rates = defaultdict[str, list[float]](list)
    for pair in range(cluster.scaled(PAIRS)):
        for backend in sorted(PASSWORDS, reverse=pair % 2 == 1):
            cluster.api("PUT", "users/guest", {"password": PASSWORDS[backend]})
            trial = cluster.api("POST", "auth/trial", {"user": "guest", "password": "guest"})
            if trial["rights_backend"] != backend:
                raise ClusterError(f"guest did not get its rights from the backend {backend}")
            result = cluster.load(**queue, vary=True, seconds=cluster.seconds)
            rates[backend].append(result["confirmed_per_s"])
    return {f"{backend}_per_s": statistics.median(each) for backend, each in rates.items()}


SCENARIOS = [BenchScenario(logins, needs_own_cluster=True, is_by_name_only=True)]
