"""The verbs of `leveret ctl` about MQTT, against three real nodes."""

import socket

from broker.protocols.mqtt.codes import V3_1_1
from chaos import mqtt_packets as packets
from chaos.clusters.base import wait_for
from chaos.clusters.processes import process_cluster
from tests.broker.cli.support import Operator


def test_an_mqtt_store_is_shrunk_grown_and_forced_online_like_a_queue():
    with process_cluster(protocols=("mqtt",)) as cluster:
        operator = Operator(cluster.nodes[0])

        def replicas():
            return {each["node"] for each in operator.json("quorum_status amq.mqtt")}

        with socket.create_connection((operator.node.host, 1883), timeout=30) as device:
            device.sendall(packets.connect(V3_1_1, "pump", None, clean_start=False))
            assert device.recv(4) == b"\x20\2\0\0"
            listed = operator.json("list_mqtt_connections client_id protocol")
        assert listed == [{"client_id": "pump", "protocol": "MQTT 3-1-1"}]

        assert operator.ctl("-s shrink n2") == "/\tamq.mqtt\tok\n"
        assert replicas() == {"n1", "n3"}
        assert operator.ctl("-s grow n2 all") == "/\tamq.mqtt\tok\n"
        operator.ctl("delete_member amq.mqtt n1")
        assert replicas() == {"n2", "n3"}

        cluster.nodes[2].kill()
        force = "ctl force_queue_online amq.mqtt"
        wait_for(lambda: operator.run(force, "--dry-run").exit_code == 0, "the store to stop")
        operator.ctl("force_queue_online amq.mqtt --yes")
        assert operator.json("list_mqtt_sessions client_id") == [{"client_id": "pump"}]
