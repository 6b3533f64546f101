import json
import os
import subprocess
from contextlib import suppress
from urllib.parse import quote

import pika

from chaos.clusters.base import wait_for
from chaos.clusters.processes import CHECKOUT, LEVERET
from tests.broker.cli.support import leveret

VHOST = "shop/eu"


class Side:
    """One broker's part of a test: a vhost that is deleted afterwards, and its clients."""

    def __init__(self, stack, node):
        self.node, self._stack = node, stack
        self.is_rabbitmq = "leveret_version" not in node.api("GET", "overview")
        stack.callback(self._delete_vhost)

    def _delete_vhost(self):
        with suppress(OSError):
            self.api("DELETE", "vhosts/{}")

    def api(self, method, route, body=None):
        return self.node.api(method, route.format(quote(VHOST, safe="")), body, 60)

    def channel(self, name="application"):
        parameters = pika.ConnectionParameters(
            self.node.host,
            virtual_host=VHOST,
            heartbeat=0,
            client_properties={"connection_name": name},
        )
        connection = pika.BlockingConnection(parameters)
        self._stack.callback(lambda: connection.is_open and connection.close())
        return connection.channel()

    def declare(self, queue, kind="quorum", auto_delete=False, **arguments):
        table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        body = {"durable": True, "auto_delete": auto_delete}
        self.api("PUT", "queues/{}/" + queue, body | {"arguments": {"x-queue-type": kind, **table}})

    def publish(self, queue, numbers, size=0):
        """The last message's confirm shows that all have arrived."""
        channel, (*first, last) = self.channel(), [str(n).ljust(size).encode() for n in numbers]
        for body in first:
            channel.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2))
        channel.confirm_delivery()
        channel.basic_publish("", queue, last, pika.BasicProperties(delivery_mode=2))
        channel.connection.close()

    def count(self, queue):
        channel = self.channel()
        with channel.connection:
            return channel.queue_declare(queue, passive=True).method.message_count

    def read(self, queue, count=None, **arguments):
        """Consume that many messages, or all of a queue."""
        channel, found = self.channel(), []
        count = self.count(queue) if count is None else count
        channel.basic_qos(prefetch_count=5000)
        with channel.connection:
            deliveries = channel.consume(queue, arguments=arguments, inactivity_timeout=20)
            while len(found) < count:
                found.append(delivery := next(deliveries))
                assert delivery[0], f"only {len(found) - 1} of {count} messages came"
                if len(found) % 1000 == 0 or len(found) == count:
                    channel.basic_ack(delivery[0].delivery_tag, multiple=True)
        return found

    def numbers(self, queue):
        return [int(body) for _, _, body in self.read(queue)]

    def offsets(self, stream, count):
        found = self.read(stream, count, **{"x-stream-offset": "first"})
        return {properties.headers["x-stream-offset"]: body for _, properties, body in found}


class Move:
    """Runs `leveret migrate` from the old broker to the new."""

    def __init__(self, stack, old_node, new_node, directory):
        self.old, self.new = Side(stack, old_node), Side(stack, new_node)
        self._stack, self._output, self._process = stack, directory / "output", None
        self.old.api("PUT", "vhosts/{}")
        self.addresses = ["--from", old_node.http_url, "--url", new_node.http_url]

    def run(self, *options, stdin=None):
        return leveret("migrate", *self.addresses, *options, stdin=stdin)

    def finish(self, *options, status=0):
        """Returns each queue's row, and the sentences."""
        result = self.run("--yes", "--json", *options)
        assert result.exit_code == status, result.output
        return {row["name"]: row for row in json.loads(result.stdout)}, result.stderr

    def start(self, *options, program=LEVERET):
        self._process = process = subprocess.Popen(
            [*program, "migrate", *self.addresses, "--yes", *options],
            cwd=CHECKOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=self._stack.enter_context(self._output.open("w")),
            stderr=subprocess.STDOUT,
        )
        self._stack.callback(self._stack.enter_context(process).kill)
        return process

    def output(self):
        return self._output.read_text()

    def _wait_for(self, check, what):
        def is_true():
            assert self._process is None or self._process.poll() is None, self.output()
            return check()

        wait_for(is_true, what, 60)

    def wait_for_output(self, text):
        self._wait_for(lambda: text in self.output(), f"the command to print {text!r}")

    def wait_for_messages(self, queue, count):
        def has_them():
            return self.new.api("GET", "queues/{}/" + queue)["messages"] >= count

        self._wait_for(has_them, f"{count} messages in '{queue}'")
