import json
import shlex
from urllib.parse import quote

from click.testing import CliRunner

from broker.cli import main
from chaos.clusters.base import Cluster
from chaos.clusters.processes import leveret_nodes, loopback_hosts, scratch_directory


def start_node(stack):
    """A real node, with a control socket in its directory."""
    [node] = leveret_nodes(scratch_directory(stack), loopback_hosts(1))
    node.environment["LEVERET_CONTROL_SOCKET"] = str(node.directory / "control")
    Cluster([node]).start(stack)
    return node


def leveret(*arguments, stdin=None, **environment):
    arguments = [str(argument) for argument in arguments]
    runner = CliRunner(env=environment)
    return runner.invoke(main, arguments, stdin, catch_exceptions=False, prog_name="leveret")


def one_line_error(result):
    assert result.exit_code in (1, 2), result.output
    error = result.stderr[result.stderr.index("Error: ") :]
    assert error.endswith("\n") and error[:-1].isprintable()
    return error


class Operator:
    """Types commands. The first argument is split as a shell would, and the rest stay whole."""

    def __init__(self, node, vhost="/"):
        self.node, self.vhost = node, vhost

    def run(self, line, *arguments, stdin=None, **environment):
        command, *words = shlex.split(line)
        place = [] if self.vhost is None else ["--vhost", self.vhost]
        environment = {"LEVERET_URL": self.node.http_url, **environment}
        return leveret(command, *place, *words, *arguments, stdin=stdin, **environment)

    def ctl(self, line, *arguments, **options):
        result = self.run(f"ctl {line}", *arguments, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, line, *arguments):
        return json.loads(self.ctl(f"--json {line}", *arguments))

    def error(self, line, *arguments, **options):
        return one_line_error(self.run(line, *arguments, **options))

    def declare(self, name, kind="quorum", **arguments):
        arguments = {key.replace("_", "-"): value for key, value in arguments.items()}
        body = {"durable": True, "arguments": {"x-queue-type": kind, **arguments}}
        self.node.api("PUT", f"queues/{quote(self.vhost, safe='')}/{quote(name, safe='')}", body)

    def publish(self, queue, *payloads):
        route = f"exchanges/{quote(self.vhost, safe='')}/amq.default/publish"
        for payload in payloads:
            assert self.node.api("POST", route, {"routing_key": queue, "payload": payload})[
                "routed"
            ]
