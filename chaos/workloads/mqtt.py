"""MQTT clients that keep their sessions, and move from node to node at any step of a delivery."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import count

import trio

from broker.formats.mqtt import Property
from broker.protocols.mqtt.codes import V3_1_1, V5, PacketType, Reason
from chaos import mqtt_packets as packets
from chaos.checkers import Checker
from chaos.client import Client, ConnectionLost
from chaos.history import Confirmed, Nacked, Published
from chaos.mqtt_client import MqttClient
from chaos.sim.clients import Publisher
from chaos.workloads import mqtt_checkers as events
from chaos.workloads.base import WorkloadContext
from cluster.network import Address

MQTT_PORT = 1883
PACKET_IDS = range(1, 7)  # So few that each is soon used again.
RETAINED_TOPICS = ("state/a", "state/b", "state/c/d")
SHARED = "$share/workers/data/#"
PADDING_BYTES = (0, 0, 0, 12_000)  # Large messages beside small ones make entries sparse.


async def _retry(
    context: WorkloadContext, name: str, job: Callable[[MqttClient], Awaitable[object]]
) -> None:
    addresses = [Address(each.host, MQTT_PORT) for each in context.target.addresses]
    await context.retry_as(MqttClient, addresses, f"mqtt {name}", job)


class _Device:
    """A client with a lasting session, which leaves each connection at a random moment."""

    def __init__(self, context: WorkloadContext, name: str) -> None:
        self._context, self._name, self._has_session = context, name, False
        self._version = context.random.choice((V3_1_1, V5))
        self._leaves_at = 0.0

    async def _resume(self, client: MqttClient) -> None:
        random = self._context.random
        properties = {Property.RECEIVE_MAXIMUM: random.choice((2, 100))}
        connack = await client.connect(self._name, self._version, True, properties=properties)
        if self._has_session and not connack.packet_id:
            self._context.record(events.SessionLost(self._name))
        self._has_session = True
        self._leaves_at = trio.current_time() + random.choice((0.2, 1, 5))

    def _leave_if_due(self, client: MqttClient) -> None:
        """Whatever has arrived meanwhile, or has not been sent yet, is lost."""
        if trio.current_time() > self._leaves_at and not self._context.faults_ended.is_set():
            if self._context.random.random() < 0.3:
                client.disconnect()
            raise ConnectionLost("it moves on")


class _Sender(_Device):
    """Publishes numbered messages at QoS 1 or 2, and repeats what is unanswered when it resumes."""

    def __init__(self, context: WorkloadContext, name: str, qos: int) -> None:
        super().__init__(context, name)
        self._qos, self._numbers, self._left_after_faults = qos, count(1), 3
        self._unanswered: dict[int, int] = {}  # Numbers by packet id.
        self._releasing: dict[int, None] = {}

    async def run(self) -> None:
        await _retry(self._context, self._name, self._publish)

    async def _publish(self, client: MqttClient) -> None:
        await self._resume(client)
        client.reply(PacketType.PUBREL, list(self._releasing))
        for packet_id in self._unanswered:
            self._send(client, packet_id, dup=True)
        context = self._context
        while self._left_after_faults or self._unanswered or self._releasing:
            free = [n for n in PACKET_IDS if n not in self._unanswered and n not in self._releasing]
            for packet_id in free[: min(context.random.choice((1, 1, 3)), self._left_after_faults)]:
                self._unanswered[packet_id] = number = next(self._numbers)
                self._left_after_faults -= context.faults_ended.is_set()
                context.record(Published(f"{self._name}-{number}", "data", self._name, number))
                self._send(client, packet_id, dup=False)
            await client.until(lambda: client.answers, "an answer")
            self._leave_if_due(client)
            self._take_answers(client)
            await client.pause(context.random.expovariate(context.target.messages_per_s))
        client.disconnect()

    def _send(self, client: MqttClient, packet_id: int, dup: bool) -> None:
        digest = f"{self._name}-{(number := self._unanswered[packet_id])}"
        self._context.record(events.Sent(digest, self._name, number, self._qos))
        payload = digest.encode() + b" " * PADDING_BYTES[number % len(PADDING_BYTES)]
        topic = f"data/{self._name}"
        client.send(packets.publish(self._version, topic, payload, self._qos, packet_id, dup=dup))

    def _take_answers(self, client: MqttClient) -> None:
        while client.answers:
            kind, packet_id, [code], _ = client.answers.pop(0)
            if kind == PacketType.PUBCOMP:
                del self._releasing[packet_id]
                continue
            digest = f"{self._name}-{self._unanswered.pop(packet_id)}"
            is_refused = code >= Reason.UNSPECIFIED_ERROR
            self._context.record(Nacked(digest) if is_refused else Confirmed(digest))
            if kind == PacketType.PUBREC and not is_refused:
                self._releasing[packet_id] = None
                client.reply(PacketType.PUBREL, [packet_id])


class _Receiver(_Device):
    """Subscribes once, and then takes messages as the specification says a client must."""

    def __init__(self, context: WorkloadContext, name: str, topic_filter: str, qos: int) -> None:
        super().__init__(context, name)
        self._filter, self._qos = topic_filter, qos
        self._shown_as = topic_filter if topic_filter == SHARED else name
        self._unreleased: set[int] = set()

    async def subscribe(self) -> None:
        async def job(client: MqttClient) -> None:
            await self._resume(client)
            if await client.subscribe((self._filter, self._qos)) != [self._qos]:
                raise ConnectionLost("the subscription was refused")

        await _retry(self._context, self._name, job)
        self._context.record(events.Subscribed(self._shown_as))

    async def run(self) -> None:
        await _retry(self._context, self._name, self._receive)

    async def _receive(self, client: MqttClient) -> None:
        await self._resume(client)
        while True:
            await client.pause(2, lambda: client.messages or client.answers)
            if not (client.messages or client.answers):
                client.send(packets.PINGREQ)
                await client.answer(PacketType.PINGRESP)
            self._take(client)
            self._leave_if_due(client)

    def _take(self, client: MqttClient) -> None:
        """A packet id is not used again before its PUBCOMP, so releases may be taken last."""
        while client.messages:
            message = client.messages.pop(0)
            if message.qos == 1 or message.packet_id not in self._unreleased:
                digest = message.payload.decode().strip()
                self._context.record(
                    events.Received(digest, self._shown_as, message.qos, message.dup)
                )
            if message.qos == 2:
                self._unreleased.add(message.packet_id)
            kind = PacketType.PUBREC if message.qos == 2 else PacketType.PUBACK
            client.reply(kind, [message.packet_id])
        while client.answers:
            self._unreleased.discard(packet_id := client.answers.pop(0).packet_id)
            client.reply(PacketType.PUBCOMP, [packet_id])


class _RetainedValues:
    """Raises the numbers that some topics retain, and reads them back with new subscriptions."""

    def __init__(self, context: WorkloadContext) -> None:
        self._context, self._numbers = context, count(1)
        self._acknowledged = dict.fromkeys(RETAINED_TOPICS, 0)

    async def run(self) -> None:
        is_last = False
        while not is_last:
            is_last = not await self._context.sleep_during_faults(0.5)
            await _retry(self._context, "state writer", self._write)
            await _retry(self._context, "state reader", self._read)

    async def _write(self, client: MqttClient) -> None:
        """Its client id stays the same, so a late publish of an earlier connection is fenced."""
        await client.connect("state writer")
        topic, number = self._context.random.choice(RETAINED_TOPICS), next(self._numbers)
        client.send(packets.publish(V5, "state/end", bytes(PADDING_BYTES[-1]), 1, 1, retain=True))
        client.send(packets.publish(V5, "state/end", b"", 1, 2, retain=True))
        answer = await client.publish(topic, b"%d" % number, retain=True)
        if answer and answer.codes[0] < Reason.UNSPECIFIED_ERROR:
            self._acknowledged[topic] = number

    async def _read(self, client: MqttClient) -> None:
        """The session's queue is in order, so a message of its own marks the end."""
        await client.connect("")
        least = dict(self._acknowledged)
        granted = await client.subscribe(("state/#", 1))
        end = await client.publish("state/read", b"")
        if granted != [1] or not end or end.codes[0]:
            raise ConnectionLost("a request was refused")
        found = {}
        while (message := (await client.take())[0]).topic != "state/read":
            if message.retain and message.topic in least:
                found[message.topic] = int(message.payload)
        for topic, number in least.items():
            self._context.record(events.RetainedRead(topic, found.get(topic, 0), number))


async def _leave_wills(context: WorkloadContext) -> None:
    """Each connection has a client id of its own, since a return would cancel a delayed will."""
    numbers = count(1)

    async def vanish(client: MqttClient) -> None:
        digest = f"will-{next(numbers)}"
        delay = {Property.WILL_DELAY: context.random.choice((0, 2))}
        will = "data/will", digest.encode(), 2, False, delay
        await client.connect(digest, will=will, properties={Property.SESSION_EXPIRY: 3})
        context.record(events.WillOwed(digest))
        await client.pause(context.random.choice((0, 2)))

    while await context.sleep_during_faults(1):
        await _retry(context, "will", vanish)


async def _publish_by_amqp(context: WorkloadContext) -> None:
    numbers = count(1)

    async def publish(client: Client) -> None:
        publisher = await Publisher.on(client)
        while not context.faults_ended.is_set():
            await client.pause(3 / context.target.messages_per_s)
            digest = f"amqp-{next(numbers)}"
            publisher.acked.clear()
            publisher.send("data.amqp", digest.encode(), exchange="amq.topic")
            await publisher.answered()
            if publisher.acked:
                context.record(Confirmed(digest))

    await context.retry("amqp publisher", publish)


@dataclass(frozen=True)
class Devices:
    """Publishes at QoS 1 and 2, by AMQP and by wills, to lasting and shared subscriptions."""

    name: str = "devices"
    checkers: Sequence[Checker] = events.MQTT_CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        receivers = [
            _Receiver(context, "exactly-once", "data/+", 2),
            _Receiver(context, "at-least-once", "data/#", 1),
            *(_Receiver(context, f"member-{number}", SHARED, number) for number in (1, 2)),
        ]
        for receiver in receivers:
            await receiver.subscribe()
        context.ready.set()
        async with trio.open_nursery() as receiving:
            for receiver in receivers:
                receiving.start_soon(receiver.run)
            async with trio.open_nursery() as sending:
                for qos in (1, 2):
                    sending.start_soon(_Sender(context, f"qos-{qos}", qos).run)
                sending.start_soon(_RetainedValues(context).run)
                sending.start_soon(_leave_wills, context)
                sending.start_soon(_publish_by_amqp, context)
            while any(events.every_subscriber_gets_what_was_acknowledged(context.history)):
                await trio.sleep(0.5)
            receiving.cancel_scope.cancel()
