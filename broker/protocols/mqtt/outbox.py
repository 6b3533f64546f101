"""Sends an MQTT client its messages, and takes its answers to them."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice

from broker.core.guard import Guard
from broker.core.mqtt_session import MqttSession
from broker.formats.mqtt import Publication
from broker.protocols.mqtt import encoder
from broker.protocols.mqtt.codes import PacketType, Reason
from broker.protocols.mqtt.encoder import PacketEncoder
from broker.protocols.mqtt.packets import Answers
from broker.queues.mqtt import copies
from broker.queues.mqtt.copies import FLAG_BITS, ON_SUBSCRIBE, QOS_MASK, RECEIVED, SHARED
from broker.queues.mqtt.direct import Encodings
from broker.queues.mqtt.operations import Delivery, Subscription
from broker.transport.output import CONGESTED_BYTES, SocketOutput

WRITE_BYTES = 64 << 10  # Deliveries are gathered into writes of about this size.
UNCOPIED_BYTES = 256 << 10
READ_AHEAD = 256

# A packet id, its copy, whether it may have been sent before, and when it expires.
_Waiting = tuple[int, int, bool, int | None]
# What a delivery that has been sent awaits. STORING is the commit between PUBREC and PUBREL.
_PUBACK, _PUBREC, _STORING, _PUBCOMP = PacketType.PUBACK, PacketType.PUBREC, 0, PacketType.PUBCOMP


class Outbox:
    """Delivers as far as the client's receive maximum and its socket allow.

    Copies from the store wait here without their bodies. Messages at QoS 0 come with theirs, so
    they are dropped if the client is behind.
    """

    session: MqttSession  # Set before the store knows of this connection.

    def __init__(
        self,
        output: SocketOutput,
        packets: PacketEncoder,
        receive_maximum: int,
        now_ms: Callable[[], int],
        guard: Guard,
    ) -> None:
        self._output, self._packets, self._now_ms = output, packets, now_ms
        self._receive_maximum = receive_maximum
        self._is_paused = True  # While a CONNACK or a SUBACK must go first.
        self._waiting: deque[_Waiting] = deque()
        self._retained_waiting = 0
        self._awaited: dict[int, int] = {}  # By packet id.
        self._direct: list[tuple[Publication, Subscription, Encodings]] = []
        self._direct_bytes = 0
        self._send = guard(self._send_some)

    def pause(self) -> None:
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        self._send()

    def close(self) -> int:
        """Returns the packet id of the first delivery that no connection has sent, or 0."""
        self.pause()
        self._output.stop_waiting(self._send)
        first_unsent = next((each[0] for each in self._waiting if not each[2]), 0)
        self._waiting.clear()
        self._direct.clear()
        return first_unsent

    @property
    def unacknowledged(self) -> int:
        return len(self._awaited)

    def _send_some(self) -> None:
        if self._waiting and not self._is_paused:
            self._send_stored()
        # A retained message is older than these, and must not seem to replace them.
        if self._direct and not (self._is_paused or self._retained_waiting):
            self._send_direct()

    # At QoS 0

    def offer(self, publication: Publication, options: Subscription, shared: Encodings) -> None:
        output, count = self._output, len(publication.payloads)
        size_bytes = count * len(publication.payloads[0]) + publication.overhead_bytes
        is_behind = self._direct_bytes > CONGESTED_BYTES or output.is_congested(self._send)
        if is_behind or not output.may_buffer(size_bytes):
            self.session.note_dropped(count)
            return
        if not self._direct:
            output.scheduler.soon(self._send)
        self._direct.append((publication, options, shared))
        self._direct_bytes += size_bytes

    def _send_direct(self) -> None:
        offered, self._direct, self._direct_bytes = self._direct, [], 0
        parts, count = [], 0
        for publication, options, shared in offered:
            retain = publication.retain and options.retain_as_published
            variant = self._packets.variant_for(publication.topic)
            if (packets := shared.get(key := (variant, retain, options.identifiers))) is None:
                packets = self._encode_direct(publication, retain, options.identifiers)
                if variant:
                    shared[key] = packets
            parts.append(packets)
            count += len(publication.payloads)
        self.session.counts.consume_auto_ack += count
        for publication, _, _ in offered if self.session.traced_vhosts else ():
            self.session.trace_delivery(publication, 0, is_repeated=False)
        self._output.write(b"".join(parts))
        self._output.flush()  # Here, so that a large fan-out is spread over several turns.

    def _encode_direct(
        self, publication: Publication, retain: bool, identifiers: tuple[int, ...]
    ) -> bytes:
        packets, parts = self._packets, list[bytes]()
        properties = packets.properties_for(publication, identifiers, publication.expiry_ms)
        for payload in publication.payloads:
            if head := packets.publish(retain, publication.topic, 0, properties, len(payload)):
                parts += head, payload
        return b"".join(parts)

    # From the store

    def on_delivery(self, delivery: Delivery) -> None:
        is_repeated, expiry_of = delivery.is_repeated, delivery.expires_ms.get
        for packet_id, copy in zip(delivery.packet_ids, delivery.copies, strict=True):
            self._waiting.append((packet_id, copy, is_repeated, expiry_of(copy >> FLAG_BITS)))
            if copy & ON_SUBSCRIBE:
                self._retained_waiting += 1
        self._output.scheduler.soon(self._send)

    def _send_stored(self) -> None:
        output, completed = self._output, list[int]()
        while self._may_send_next() and not output.is_congested(self._send):
            if not self._write_some(completed):
                break
            if output.scheduler.turn.is_over():
                output.scheduler.next(self._send)
                break
        if completed:
            self.session.acknowledge([], completed)

    def _may_send_next(self) -> bool:
        if not self._waiting:
            return False
        return len(self._awaited) < self._receive_maximum or not self._waiting[0][1] & QOS_MASK

    def _write_some(self, completed: list[int]) -> bool:
        """Make one write. Returns False if the next message must wait for its body or for room."""
        output, waiting, parts = self._output, self._waiting, list[bytes]()
        room_bytes = min(output.room_bytes, WRITE_BYTES)
        may_go_on = True
        while self._may_send_next():
            packet_id, copy, is_repeated, _ = waiting[0]
            if copy == RECEIVED:
                waiting.popleft()
                self._awaited[packet_id] = _PUBCOMP
                parts.append(encoder.answers(PacketType.PUBREL, [packet_id]))
                continue
            if (message := self.session.message(copy >> FLAG_BITS)) is None:
                ids = [each[1] >> FLAG_BITS for each in islice(waiting, READ_AHEAD) if each[1]]
                self.session.fetch(ids, self._send)
                may_go_on = False
                break
            publication, payload = message
            size_bytes = len(payload) + publication.overhead_bytes
            if (room_bytes := room_bytes - size_bytes) < 0:
                if parts:
                    break
                if not output.has_room_for(size_bytes, self._send):
                    return False
            if head := self._begin(waiting.popleft(), publication, len(payload)):
                parts += head, payload
                if self.session.traced_vhosts:
                    single = publication.with_payloads([payload])
                    self.session.trace_delivery(single, copy & QOS_MASK, is_repeated)
            if not (head and copy & QOS_MASK):
                completed.append(packet_id)
        if parts and len(parts[-1]) > UNCOPIED_BYTES:
            output.write_uncopied(parts)
        elif parts:
            output.write(b"".join(parts))
        return may_go_on

    def _begin(self, delivery: _Waiting, publication: Publication, payload_bytes: int) -> bytes:
        """The start of a delivery's packet, or no bytes if it has expired or is too large."""
        packet_id, copy, is_repeated, expires_ms = delivery
        session, packets, qos = self.session, self._packets, copy & QOS_MASK
        if copy & ON_SUBSCRIBE:
            self._retained_waiting -= 1
        left_ms = None if expires_ms is None else max(0, expires_ms - self._now_ms())
        if left_ms == 0 and not is_repeated:
            return b""
        identifiers = session.identifiers_for(publication.topic, bool(copy & SHARED))
        properties = packets.properties_for(publication, identifiers, left_ms)
        flags = qos << 1 | (encoder.RETAIN if copy & copies.RETAIN else 0)
        flags |= encoder.DUP if is_repeated else 0
        head = packets.publish(flags, publication.topic, packet_id, properties, payload_bytes)
        if not head:
            session.note_dropped(1)
        elif qos:
            self._awaited[packet_id] = _PUBACK if qos == 1 else _PUBREC
            session.counts.consume_manual_ack += 1
            session.counts.redelivered += is_repeated
        else:
            session.counts.consume_auto_ack += 1
        return head

    # The client's answers

    def on_answers(self, answers: Answers) -> None:
        """Take PUBACK, PUBREC or PUBCOMP packets."""
        awaited, kind, known = self._awaited, answers.type, []
        has_second_step = kind == _PUBREC and not answers.is_refusal
        for packet_id in answers.packet_ids:
            if awaited.get(packet_id) == kind or self._is_early(packet_id, kind):
                known.append(packet_id)
                if has_second_step:
                    awaited[packet_id] = _STORING
                else:
                    del awaited[packet_id]
            elif has_second_step and awaited.get(packet_id) != _STORING:
                is_released = awaited.get(packet_id) == _PUBCOMP
                reason = Reason.SUCCESS if is_released else Reason.PACKET_IDENTIFIER_NOT_FOUND
                self._output.write(self._packets.answers(PacketType.PUBREL, [packet_id], reason))
        if known and has_second_step:
            self.session.acknowledge(known, [], partial(self._release, known))
        elif known:
            self.session.counts.acknowledged += len(known)
            self.session.acknowledge([], known)
            if self._waiting:
                self._output.scheduler.soon(self._send)

    def _is_early(self, packet_id: int, kind: int) -> bool:
        """Whether this answers what an earlier connection sent, before this one has repeated it.

        If so, the delivery counts as sent.
        """
        for position, (waiting_id, copy, is_repeated, _) in enumerate(self._waiting):
            if not is_repeated:
                break
            expected = (_PUBCOMP, _PUBACK, _PUBREC)[copy & QOS_MASK]
            if waiting_id == packet_id and expected == kind:
                del self._waiting[position]
                self._retained_waiting -= bool(copy & ON_SUBSCRIBE)
                self._awaited[packet_id] = kind
                self._output.scheduler.soon(self._send)
                return True
        return False

    def _release(self, packet_ids: list[int]) -> None:
        """The client forgets a packet id at PUBREL, so the store must never repeat its PUBLISH."""
        self._awaited.update(dict.fromkeys(packet_ids, _PUBCOMP))
        self._output.write(encoder.answers(PacketType.PUBREL, packet_ids))
