import pytest
import trio
from click.testing import CliRunner

from broker.cli.plan import plan
from broker.queues.stream.rules import StreamRules
from broker.queues.stream.sizing import plan_for
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from tests.broker.queues.stream.support import SMALL_STORE

RATE, BODY_BYTES, SEGMENT_BYTES = 50, 4000, 100_000
MESSAGE_BYTES = BODY_BYTES + len("log") + 5  # With its routing key and properties.


@pytest.mark.parametrize(
    ("argument", "rule"),
    [
        ({"max_age": "5s"}, {"max_age_ms": 5000}),
        ({"max_length": 250}, {"max_length": 250}),
        ({"max_length_bytes": 1_000_000}, {"max_length_bytes": 1_000_000}),
    ],
)
@story()
async def test_the_plan_covers_the_measured_peak_and_little_more(cluster, argument, rule):
    cluster.limits = SMALL_STORE
    [node] = await cluster.start(1)
    await node.declare("log", "stream", stream_max_segment_size_bytes=SEGMENT_BYTES, **argument)
    peak_bytes, sync_directory = 0, node.disk.sync_directory

    def measure(path):  # A checkpoint syncs after its new files, and before the old ones go.
        nonlocal peak_bytes
        peak_bytes = max(peak_bytes, node.disk.used_bytes)
        sync_directory(path)

    node.disk.sync_directory = measure
    async with node.client() as client:
        publisher, began = await Publisher.on(client), trio.current_time()
        for number in range(12 * RATE):
            await trio.sleep_until(began + number / RATE)
            publisher.send("log", bytes(BODY_BYTES))
            await publisher.confirmed()
    rules = StreamRules(segment_bytes=SEGMENT_BYTES, **rule)
    planned = plan_for(MESSAGE_BYTES, RATE, rules, 1, SMALL_STORE)
    assert planned.retained + planned.overshoot < peak_bytes <= planned.node_bytes
    assert planned.node_bytes < 1.25 * peak_bytes


def run(arguments):
    return CliRunner().invoke(plan, arguments.split())


def test_the_tightest_limit_counts():
    result = run("--message-size 912 --rate 1024 --max-age 1024s --max-length-bytes 5GiB")
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert "retained messages 1.0 GiB" in lines
    assert "Replication, out of the leader 2.0 MiB/s" in lines


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--message-size 1KiB --rate 5", "grows for ever"),
        ("--message-size 1KiB --rate 5 --max-age 7d", "such as 7D"),
        ("--message-size big --rate 5 --max-age 7D", "expected a size"),
        ("--message-size 1KiB --rate nan --max-age 7D", "above 0"),
    ],
)
def test_bad_input_is_explained(arguments, cause):
    result = run(arguments)
    assert result.exit_code == 2
    assert cause in result.output
