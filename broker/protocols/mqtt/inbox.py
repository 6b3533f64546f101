"""Passes an MQTT client's publishes to the core, and answers them."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from itertools import groupby

from broker.core.guard import Guard
from broker.core.mqtt_publisher import PublishResult
from broker.core.mqtt_session import MqttSession
from broker.formats.mqtt import Publication
from broker.model.errors import AccessRefusedError, BrokerError
from broker.protocols.mqtt import encoder
from broker.protocols.mqtt.codes import V5, MqttError, PacketType, Reason, reason_for
from broker.protocols.mqtt.encoder import PacketEncoder
from broker.protocols.mqtt.packets import Publishes
from broker.transport.output import SocketOutput

RECEIVE_MAXIMUM = 1024  # The QoS 1 and 2 publishes that an MQTT 5 client may have unanswered.

# The refusals that an answer can carry. After any other, the message may or may not be stored.
_ANSWERABLE = (Reason.NOT_AUTHORIZED, Reason.TOPIC_NAME_INVALID, Reason.QUOTA_EXCEEDED)


class _Step(Enum):
    """How far a QoS 2 publish has got."""

    STORING = auto()
    STORED = auto()
    RELEASING = auto()


class Inbox:
    """Answers a client's publishes in order, and lets each QoS 2 packet id through only once."""

    def __init__(
        self,
        session: MqttSession,
        output: SocketOutput,
        packets: PacketEncoder,
        unreleased: list[int],
        closes_if_unauthorized: bool,
        close_with: Callable[[BrokerError], None],
        guard: Guard,
    ) -> None:
        self._session, self._output, self._packets = session, output, packets
        self._closes_if_unauthorized, self._close_with = closes_if_unauthorized, close_with
        self._guard, self._guarded_answer = guard, guard(self._answer)
        self._steps = dict.fromkeys(unreleased, _Step.STORED)  # By QoS 2 packet id.
        self._inherited = len(unreleased)  # These need not count against the receive maximum.
        self.unanswered = 0  # At QoS 1.

    async def publish(self, run: Publishes) -> None:
        publication, packet_ids = run.publication, run.packet_ids
        if publication.qos < 2:
            self.unanswered += len(packet_ids)
            await self._publish(publication, packet_ids)
            return
        are_new = []
        for packet_id in packet_ids:
            are_new.append(packet_id not in self._steps)
            self._steps.setdefault(packet_id, _Step.STORING)
        start = 0
        for is_new, alike in groupby(are_new):
            part = slice(start, start := start + len(list(alike)))
            if is_new:
                payloads = publication.payloads[part]
                await self._publish(publication.with_payloads(payloads), packet_ids[part])
            else:
                self._session.publisher.then(self._guard(partial(self._repeat, packet_ids[part])))

    def try_publish(self, run: Publishes) -> bool:
        """Do as `publish` does if that needs no wait. Otherwise do nothing, and return False."""
        publication, packet_ids = run.publication, run.packet_ids
        if publication.qos == 2 or self._room < len(packet_ids):
            return False
        self.unanswered += len(packet_ids)
        on_done = partial(self._guarded_answer, publication.qos, packet_ids)
        if not (is_taken := self._session.publisher.try_publish(publication, on_done)):
            self.unanswered -= len(packet_ids)
        return is_taken

    @property
    def _room(self) -> int:
        return RECEIVE_MAXIMUM - self.unanswered - len(self._steps) + self._inherited

    async def _publish(self, publication: Publication, packet_ids: list[int]) -> None:
        if self._room < 0 and packet_ids and self._packets.version == V5:
            detail = f"more than {RECEIVE_MAXIMUM} publishes are unanswered"
            raise MqttError(Reason.RECEIVE_MAXIMUM_EXCEEDED, detail)
        on_done = partial(self._guarded_answer, publication.qos, packet_ids)
        recorded = packet_ids if publication.qos == 2 else []
        await self._session.publisher.publish(publication, recorded, on_done)

    def _answer(self, qos: int, packet_ids: list[int], result: PublishResult) -> None:
        kind = PacketType.PUBREC if qos == 2 else PacketType.PUBACK
        accepted, refused = packet_ids[: result.accepted], packet_ids[result.accepted :]
        if qos == 2:
            self._steps.update(dict.fromkeys(accepted, _Step.STORED))
            for packet_id in refused:
                del self._steps[packet_id]
        else:
            self.unanswered -= len(packet_ids)
        if accepted:
            reason = Reason.SUCCESS if result.has_subscribers else Reason.NO_MATCHING_SUBSCRIBERS
            self._output.write(self._packets.answers(kind, accepted, reason))
        if result.error:
            self._refuse(kind, refused, result.error)

    def _refuse(self, kind: int, packet_ids: list[int], error: BrokerError) -> None:
        """Before MQTT 5 an answer cannot refuse, so only closing tells the client."""
        reason = reason_for(error)
        is_fatal = isinstance(error, AccessRefusedError) and self._closes_if_unauthorized
        if is_fatal or reason not in _ANSWERABLE or (packet_ids and self._packets.version < V5):
            self._close_with(error)
        elif packet_ids:
            self._output.write(self._packets.answers(kind, packet_ids, reason, error.detail))

    def _repeat(self, packet_ids: list[int]) -> None:
        """Answer again for messages that are stored. One that was refused has had its answer."""
        stored = [packet_id for packet_id in packet_ids if packet_id in self._steps]
        self._output.write(encoder.answers(PacketType.PUBREC, stored))

    def release(self, packet_ids: list[int]) -> None:
        """Take PUBREL packets. After PUBCOMP the client may use the id for another message."""
        known, unknown = [], []
        for packet_id in packet_ids:
            if (step := self._steps.get(packet_id)) is _Step.STORED:
                self._steps[packet_id] = _Step.RELEASING
                known.append(packet_id)
            elif step is None:
                unknown.append(packet_id)
        if known:
            self._session.release(known, partial(self._complete, known))
        if unknown:
            not_found = Reason.PACKET_IDENTIFIER_NOT_FOUND
            self._output.write(self._packets.answers(PacketType.PUBCOMP, unknown, not_found))

    def _complete(self, packet_ids: list[int]) -> None:
        for packet_id in packet_ids:
            del self._steps[packet_id]
        self._output.write(encoder.answers(PacketType.PUBCOMP, packet_ids))
