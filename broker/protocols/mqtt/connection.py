"""One MQTT client's connection. Its packets take effect one after another."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from broker.core.clients import Json
from broker.core.memory import ALLOWANCE_BYTES, LARGE_INPUT_BYTES
from broker.core.mqtt_session import MqttServices, MqttSession, SessionRequest, SubscribeRequest
from broker.formats.mqtt import Properties, Property
from broker.model.errors import AccessRefusedError, BrokerError
from broker.model.mqtt_options import MqttOptions
from broker.protocols.mqtt import packets
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, MqttError, PacketType, Reason, reason_for
from broker.protocols.mqtt.encoder import PINGRESP, PacketEncoder
from broker.protocols.mqtt.inbox import RECEIVE_MAXIMUM, Inbox
from broker.protocols.mqtt.login import PROTOCOLS, MqttLogins
from broker.protocols.mqtt.outbox import Outbox
from broker.protocols.mqtt.packets import Packet, protocol_error
from broker.protocols.mqtt.parser import PacketParser
from broker.routing.mqtt_filters import filter_fault, split_shared
from broker.timers import Timers
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput

NEVER_EXPIRES = 0xFFFF_FFFF
KEEP_ALIVE_FACTOR = 1.5
FINISH_TIMEOUT_S = 5  # For what a client published just before it left.
PACKET_OVERHEAD_BYTES = 4 << 10  # A packet may be this much larger than the largest message.
LINGER_S = 0.5
_UNANSWERED_BEFORE_5 = (Reason.MALFORMED_PACKET, Reason.PROTOCOL_ERROR, Reason.PACKET_TOO_LARGE)
VERSION_NAMES = {V3_1: "3-1-0", V3_1_1: "3-1-1", V5: "5-0"}


class MqttFrontEnd(NamedTuple):
    """What all MQTT connections of a worker share."""

    logins: MqttLogins
    services: MqttServices
    options: MqttOptions
    timers: Timers
    now_ms: Callable[[], int]
    log: FilteringBoundLogger


class MqttConnection(ClientConnection):
    """Reads an MQTT client's packets, and passes them to its session, inbox and outbox."""

    _inbox: Inbox  # Once the connection is open.

    def __init__(
        self,
        shared: MqttFrontEnd,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
    ) -> None:
        super().__init__(client, socket_input, output, shared.log)
        self._shared, options = shared, shared.options
        self._parser = PacketParser(options.max_connect_bytes, options.topic_alias_maximum)
        self._packets = PacketEncoder(0, {})
        self._mqtt: tuple[MqttSession, Outbox] | None = None
        self._client_id = ""
        self._is_open = self._is_bridge = self._keeps_will = False
        self._unhandled: Packet | None = None  # What `_handle_at_once` has left to the task.
        self._last_packet: bytes | None = None  # Set once the connection is closing.
        self._heard_at = 0.0

    async def _serve_client(self) -> None:
        self._serving.deadline = trio.current_time() + self.client.terms.handshake_timeout_s
        try:
            while (connect := self._parser.next_packet()) is None:
                if not await self._read():
                    return
            assert isinstance(connect, packets.Connect)
            session, outbox = await self._open(connect)
            del connect
            await self._handle_packets(session, outbox)
        except BrokerError as error:
            self._prepare_close(error)
        if self._mqtt:
            self._is_reading_paused = True
            with trio.move_on_after(FINISH_TIMEOUT_S):
                await self._mqtt[0].publisher.wait_settled()

    # Connecting

    async def _open(self, connect: packets.Connect) -> tuple[MqttSession, Outbox]:
        shared, client, options = self._shared, self.client, self._shared.options
        self._packets = encoder = PacketEncoder(connect.version, connect.properties)
        self._client_id, self._is_bridge = (
            shared.logins.client_id_of(connect, client),
            connect.is_bridge,
        )
        client.heartbeat_s = connect.keep_alive_s
        user_properties = dict(connect.properties.get(Property.USER_PROPERTY, ()))
        client.keep_properties(user_properties)
        client.properties["client_id"] = self._client_id
        core = self._adopt(await shared.logins.log_in(connect, self._client_id, client, self.guard))
        self._serving.deadline = inf  # Each wait for the cluster has a deadline of its own.
        store = await shared.services.directory.declare(core.vhost)
        request = self._request_of(connect)
        outbox = Outbox(self.output, encoder, request.receive_maximum, shared.now_ms, self.guard)
        session = outbox.session = MqttSession(
            shared.services,
            core,
            store,
            request,
            outbox,
            self.close_with,
            self.guard,
            PROTOCOLS[connect.version],
        )
        self._mqtt = session, outbox
        connected = await session.connect(request)
        await trio.lowlevel.checkpoint_if_cancelled()  # It may have been taken over already.
        self._inbox = Inbox(
            session,
            self.output,
            encoder,
            connected.unreleased,
            options.disconnect_on_unauthorized,
            self.close_with,
            self.guard,
        )
        self._parser.max_payload_bytes = core.max_message_bytes
        largest_bytes = core.max_message_bytes + PACKET_OVERHEAD_BYTES
        self._parser.max_packet_bytes = client.frame_max = min(
            options.max_packet_bytes, largest_bytes
        )
        aliases = connect.properties.get(Property.TOPIC_ALIAS_MAXIMUM, 0)
        encoder.use_aliases(min(aliases, options.topic_alias_maximum))
        is_resumed = connected.is_resumed and connect.version != V3_1
        self.output.write(encoder.connack(is_resumed, self._offer_for(connect, request)))
        self._is_open = self._keeps_will = True
        self._heard_at = trio.current_time()
        self._watch_keep_alive()
        outbox.resume()
        return session, outbox

    def _request_of(self, connect: packets.Connect) -> SessionRequest:
        options, asked = self._shared.options, connect.properties
        before_5 = NEVER_EXPIRES if connect.version < V5 and not connect.clean_start else 0
        return SessionRequest(
            self._client_id,
            connect.clean_start,
            self._granted_expiry_ms(asked.get(Property.SESSION_EXPIRY, before_5)),
            min(asked.get(Property.RECEIVE_MAXIMUM, options.prefetch), options.prefetch),
            connect.will,
            connect.will_delay_s * 1000,
        )

    def _granted_expiry_ms(self, asked_s: int) -> int | None:
        most_s = self._shared.options.max_session_expiry_s
        granted_s = asked_s if most_s is None else min(asked_s, most_s)
        return None if granted_s == NEVER_EXPIRES else granted_s * 1000

    def _offer_for(self, connect: packets.Connect, request: SessionRequest) -> Properties:
        granted_s = NEVER_EXPIRES if request.expiry_ms is None else request.expiry_ms // 1000
        is_lowered = granted_s < connect.properties.get(Property.SESSION_EXPIRY, 0)
        return {
            Property.SESSION_EXPIRY: granted_s if is_lowered else None,
            Property.RECEIVE_MAXIMUM: RECEIVE_MAXIMUM,
            Property.MAXIMUM_PACKET_SIZE: self._parser.max_packet_bytes,
            Property.TOPIC_ALIAS_MAXIMUM: self._shared.options.topic_alias_maximum,
            Property.ASSIGNED_CLIENT_ID: None if connect.client_id else self._client_id,
        }

    def _watch_keep_alive(self) -> None:
        """This uses a shared timer, as a task for each of many idle devices would cost more."""
        if not (allowed_s := KEEP_ALIVE_FACTOR * self.client.heartbeat_s):
            return
        if self._is_reading_paused:
            self._heard_at = trio.current_time()
        if (left_s := self._heard_at + allowed_s - trio.current_time()) > 0:
            self._shared.timers.call_within(self, left_s, self._watch_keep_alive)
        else:
            detail = f"nothing has arrived for {allowed_s:g} s"
            self.close_with(MqttError(Reason.KEEP_ALIVE_TIMEOUT, detail))

    # Reading

    async def _read(self) -> bool:
        """Returns False once the client has gone."""
        parser, needed_bytes = self._parser, self._parser.needed_bytes
        is_new_and_large = needed_bytes > LARGE_INPUT_BYTES and not self.input.has_large_message
        if self.session and is_new_and_large and self.session.window.obstacle(needed_bytes):
            # A blocked publisher must not keep the memory for large messages from other clients.
            await self._wait_to_publish(self.session, needed_bytes, parser.held_bytes)
        self._heard_at = trio.current_time() if self._is_reading_paused else self._heard_at
        if self._is_open and self._may_read_on() and not self.input.has_reservation:
            self._is_reading_paused = False
            return await self.input.receive_each(self._handle_at_once)
        parser.feed(data := await self._receive(needed_bytes, parser.held_bytes))
        self._heard_at = trio.current_time()
        return bool(data)

    def _may_read_on(self) -> bool:
        needs_memory = self._parser.needed_bytes > ALLOWANCE_BYTES
        return not (
            needs_memory or self.output.has_too_many_replies or self._last_packet is not None
        )

    def _handle_at_once(self, data: bytes) -> bool:
        """Handle the packets that need no wait. Returns whether the next read may follow."""
        self._heard_at = trio.current_time()
        self._parser.feed(data)
        while packet := self._parser.next_packet():
            if self.output.scheduler.turn.is_over() or not self._try_handle(packet):
                self._unhandled = packet
                self.input.hold(self._parser.held_bytes)
                return False
        return self._may_read_on()

    def _try_handle(self, packet: Packet) -> bool:
        assert self._mqtt is not None
        if isinstance(packet, packets.Publishes):
            return self._may_publish_now(self._mqtt[0], packet) and self._inbox.try_publish(packet)
        if isinstance(packet, packets.PingRequest):
            self.output.write(PINGRESP)
        elif not isinstance(packet, packets.Answers):
            return False
        elif packet.type == PacketType.PUBREL:
            self._inbox.release(packet.packet_ids)
        else:
            self._mqtt[1].on_answers(packet)
        return True

    def _may_publish_now(self, session: MqttSession, run: packets.Publishes) -> bool:
        assert self.session is not None
        obstacle = self.session.window.obstacle(run.publication.size_bytes)
        return not (obstacle or session.publisher.is_ahead_of_subscribers)

    async def _handle_packets(self, session: MqttSession, outbox: Outbox) -> None:
        """Returns once the client has left."""
        parser, turn, has_handled = self._parser, self.output.scheduler.turn, False
        while self._last_packet is None:
            packet, self._unhandled = self._unhandled or parser.next_packet(), None
            if packet is None:
                if has_handled:
                    self.input.keep_only(parser.held_bytes)
                if not await self._read():
                    return
                has_handled = False
                continue
            if has_handled and turn.is_over():
                await self._wait_for_turn(parser.held_bytes)
            has_handled = True
            if isinstance(packet, packets.Publishes):
                await self._publish(session, packet)
            elif isinstance(packet, packets.Disconnect):
                self._disconnect(session, packet)
                return
            elif not self._try_handle(packet):
                self._is_reading_paused = True
                self.input.hold(parser.held_bytes)
                await self._change_subscriptions(session, outbox, packet)

    async def _publish(self, session: MqttSession, run: packets.Publishes) -> None:
        assert self.session is not None
        held_bytes = self._parser.held_bytes
        while session.publisher.is_ahead_of_subscribers:
            await self._wait_for_turn(held_bytes)
        if self.session.window.obstacle(size_bytes := run.publication.size_bytes):
            await self._wait_to_publish(self.session, size_bytes, held_bytes)
        self._is_reading_paused = True
        await self._inbox.publish(run)

    # Subscribing

    async def _change_subscriptions(
        self, session: MqttSession, outbox: Outbox, packet: Packet
    ) -> None:
        if isinstance(packet, packets.Subscribe):
            outbox.pause()
            await self._subscribe(session, packet)
            outbox.resume()
            return
        assert isinstance(packet, packets.Unsubscribe)
        existed = await session.unsubscribe(packet.filters)
        codes = [0 if each else int(Reason.NO_SUBSCRIPTION_EXISTED) for each in existed]
        self.output.write(self._packets.suback(PacketType.UNSUBACK, packet.packet_id, codes))

    async def _subscribe(self, session: MqttSession, packet: packets.Subscribe) -> None:
        faults = [filter_fault(request.filter) for request in packet.requests]
        valid = [r for r, fault in zip(packet.requests, faults, strict=True) if not fault]
        of_valid = iter(await session.subscribe([*map(self._adjusted, valid)]))
        refusals = [
            MqttError(Reason.TOPIC_FILTER_INVALID, fault) if fault else next(of_valid)
            for fault in faults
        ]
        codes = [
            reason_for(refusal) if refusal else request.subscription.qos
            for request, refusal in zip(packet.requests, refusals, strict=True)
        ]
        detail = next((refusal.detail for refusal in refusals if refusal), "")
        self.output.write(self._packets.suback(PacketType.SUBACK, packet.packet_id, codes, detail))
        if detail:
            self._log.info("subscription refused", client_id=self._client_id, cause=detail)
        for refusal in refusals if self._shared.options.disconnect_on_unauthorized else ():
            if isinstance(refusal, AccessRefusedError):
                raise refusal

    def _adjusted(self, request: SubscribeRequest) -> SubscribeRequest:
        """A Mosquitto bridge relies on two options that MQTT 3 has no way to ask for."""
        if not self._is_bridge or split_shared(request.filter)[0] is not None:
            return request
        options = replace(request.subscription, no_local=True, retain_as_published=True)
        return request._replace(subscription=options)

    # Closing

    def _disconnect(self, session: MqttSession, packet: packets.Disconnect) -> None:
        if packet.session_expiry_s is not None:
            if packet.session_expiry_s and session.expiry_ms == 0:
                raise protocol_error("a session that ends with its connection cannot be extended")
            session.expiry_ms = self._granted_expiry_ms(packet.session_expiry_s)
        self._keeps_will = packet.reason != Reason.SUCCESS

    def _prepare_close(self, error: BrokerError) -> None:
        if self._last_packet is not None:
            return
        self._log.info("connection closed", client_id=self._client_id, cause=error.detail)
        reason, encoder = reason_for(error), self._packets
        encoder.version = self._parser.version
        if self._is_open:
            self._last_packet = encoder.disconnect(reason, error.detail)
        elif encoder.version == V5 or reason not in _UNANSWERED_BEFORE_5:
            self._last_packet = encoder.refusal(reason, error.detail)
        else:
            self._last_packet = b""

    def _stop(self) -> None:
        self._shared.timers.cancel(self)
        self._parser, self._unhandled = PacketParser(0, 0), None  # Its input is no longer charged.
        if self._mqtt:
            session, outbox = self._mqtt
            session.close(self._keeps_will, outbox.close())

    async def _finish_closing(self) -> None:
        """Let the client close first after a last packet, as unread input resets a socket."""
        if self._last_packet:
            self.output.write(self._last_packet)
        self.output.flush()
        await self.output.writer.drain()
        with trio.move_on_after(LINGER_S if self._last_packet else 0):
            while await self.input.receive():
                pass

    # For the management API

    def _describe_protocol(self) -> Json:
        name = "Web MQTT" if self.client.terms.websocket else "MQTT"
        return {
            "protocol": f"{name} {VERSION_NAMES[self._packets.version]}",
            "channels": 0,
            "channel_max": 0,
            "client_id": self._client_id,
            "subscriptions": list(self._mqtt[0].subscriptions) if self._mqtt else [],
            "messages_unacknowledged": self._mqtt[1].unacknowledged if self._mqtt else 0,
        }
