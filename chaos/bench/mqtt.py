"""Scenarios that speak MQTT 3.1.1, with payloads of 100 bytes."""

import resource
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle

from broker.protocols.mqtt.codes import V3_1_1
from chaos import mqtt_packets as packets
from chaos.bench.cluster import WARM_UP_S, BenchCluster, BenchScenario, Metrics
from chaos.bench.programs import attempt
from chaos.client import GUEST
from chaos.clusters.base import ClusterError

DEVICES = 10_000
CONNECTING_AT_ONCE = 50
PING_EVERY_S = 60
KEEP_ALIVE_S = 1200  # The pings begin only once all clients have connected.
ANSWER_TIMEOUT_S = 120
CONNACK, SUBACK, PINGRESP = b"\x20\x02\x00\x00", b"\x90\x03\x00\x01\x01", b"\xd0\x00"


def mqtt_qos1(cluster: BenchCluster) -> Metrics:
    """MQTT at QoS 1 to persistent sessions: one pair with 100 under way; 100 pairs with one."""
    return {
        **_measure(cluster, "one_pair", qos=1, window=100),
        **_measure(cluster, "100_pairs", qos=1, topics=cluster.scaled(100)),
    }


def mqtt_fan_out(cluster: BenchCluster) -> Metrics:
    """MQTT at QoS 0 to 300 subscribers, without loss: 100 messages under way; one at a time."""
    subscribers = cluster.scaled(300)
    return {
        **_measure(cluster, "stream", subscribers=subscribers, window=100),
        **_measure(cluster, "single", subscribers=subscribers),
    }


def _measure(cluster: BenchCluster, label: str, **options: int) -> Metrics:
    for seconds in (min(WARM_UP_S, cluster.seconds), cluster.seconds):
        result = attempt("mqttload", {**options, "host": cluster.hosts(), "seconds": seconds})
        if result["error"]:
            raise ClusterError(f"mqttload: {result['error']}")
    return {f"{label}_per_s": result["delivered_per_s"]}


def mqtt_idle(cluster: BenchCluster) -> Metrics:
    """10,000 MQTT clients with persistent sessions, which ping once a minute: CPU and memory."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    count, devices = cluster.scaled(DEVICES), list[socket.socket]()

    def connect(number: int) -> None:
        host = cluster.nodes[number % len(cluster.nodes)].host
        device = stack.enter_context(socket.create_connection((host, 1883), ANSWER_TIMEOUT_S))
        hello = packets.connect(V3_1_1, f"device-{number}", GUEST, False, KEEP_ALIVE_S)
        _exchange(device, hello, CONNACK)
        _exchange(device, packets.subscribe(V3_1_1, 1, [(f"devices/{number}/set", 1)]), SUBACK)
        devices.append(device)

    with ExitStack() as stack:
        started_at_s = time.monotonic()
        with ThreadPoolExecutor(CONNECTING_AT_ONCE) as pool:
            list(pool.map(connect, range(count)))
        connect_s = time.monotonic() - started_at_s
        with _pinging(devices):
            metrics = cluster.idle()
        for device in devices:  # They must all have stayed connected.
            _exchange(device, packets.PINGREQ, PINGRESP)
    return {"connect_s": connect_s, **metrics}


def _exchange(device: socket.socket, request: bytes, expected: bytes) -> None:
    device.sendall(request)
    if (answer := device.recv(len(expected))) != expected:
        raise ClusterError(f"an MQTT client got {answer!r}, and expected {expected!r}")


@contextmanager
def _pinging(devices: list[socket.socket]) -> Iterator[None]:
    """The pings are spread evenly, so that a broker wakes up for each."""
    ended = threading.Event()

    def ping() -> None:
        due_s = time.monotonic()
        for device in cycle(devices):
            due_s += PING_EVERY_S / len(devices)
            if ended.wait(due_s - time.monotonic()):
                return
            with suppress(OSError, ClusterError):  # The last check finds a closed connection.
                _exchange(device, packets.PINGREQ, PINGRESP)

    (thread := threading.Thread(target=ping)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


SCENARIOS = [
    BenchScenario(run, needs_own_cluster=True, protocols=("mqtt",))
    for run in (mqtt_qos1, mqtt_fan_out, mqtt_idle)
]
