"""MQTT clients of simulated nodes, which stay connected until they are dropped."""

import pytest
import trio

from broker.model.mqtt_options import MqttOptions, StoreLimits
from chaos.client import ConnectionLost, Login
from chaos.mqtt_client import MqttClient
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from cluster.network import Address


class Device(MqttClient):
    def __init__(self, socket, login, nursery):
        super().__init__(socket, login, 30, nursery)
        self.drop = socket.close

    async def rest(self):
        """The payloads that arrive until there is a pause."""
        got = []
        while await self.pause(1) or self.messages:
            got += await self.take(len(self.messages))
        return payloads(got)

    async def ending(self):
        """The reason code and the text with which the broker closes the connection."""
        with pytest.raises(ConnectionLost) as loss:
            await self.pause(60)
        return loss.value.reply_code, str(loss.value)

    async def leave(self):
        self.disconnect()
        await trio.sleep(0.5)
        self.drop()


async def start(cluster, count=1, limits=None, options=None, **settings):
    mqtt = MqttOptions(**options or {}, limits=StoreLimits(**limits or {}))
    return await cluster.start(count, protocols=("mqtt",), mqtt=mqtt, **settings)


async def dial(cluster, node, login=LOGIN):
    socket = await cluster.network.host(CLIENTS_IP).connect(Address(node.ip, 1883))
    return Device(socket, login and Login(*login), cluster.nursery)


async def connect(cluster, node, client_id="", *filters, login=LOGIN, **options):
    """`filters` are subscribed to, each with its QoS."""
    device = await dial(cluster, node, login)
    device.is_resumed = bool((await device.connect(client_id, **options)).packet_id)
    if filters:
        assert await device.subscribe(*filters) == [options & 3 for _, options in filters]
    return device


async def absent(cluster, node, client_id, *filters):
    """Leave a persistent session behind."""
    await (await connect(cluster, node, client_id, *filters, is_lasting=True)).leave()


def payloads(messages):
    return [message.payload for message in messages]


def store_group(cluster):
    return cluster.best_informed().parts.catalog.now.vhost("/").mqtt.record.group


def store(cluster):
    group = store_group(cluster)
    return cluster.replicas(group)[cluster.leader_of(group)].machine
