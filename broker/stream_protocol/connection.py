"""One stream client's connection. Its commands take effect one after another."""

from math import inf

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.broker import Broker
from broker.session.base import HANDSHAKE_TIMEOUT_S, READ_BYTES, ClientConnection
from broker.stream_protocol import commands as c
from broker.stream_protocol import wire
from broker.stream_protocol.atlas import Atlas
from broker.stream_protocol.consuming import Consuming
from broker.stream_protocol.lookup import holds, refusal_of
from broker.stream_protocol.managing import Managing
from broker.stream_protocol.opening import EARLY_FRAME_MAX, Opening
from broker.stream_protocol.publishes import Publish
from broker.stream_protocol.publishing import Publishing
from broker.stream_protocol.wire import RESPONSE, Code, FrameError, Key, RefusalError, malformed
from broker.streams.handle import Stream
from broker.tls.sockets import TlsSocket
from cluster.network import Socket

MAX_REASON_CHARACTERS = 255

_VERSIONS = wire.array([key.to_bytes(2) + b"\0\1" + key.newest_version.to_bytes(2) for key in Key])
_CLOSE_CORRELATION = 0
_CLOSED_FRAME = wire.response(Key.CLOSE, _CLOSE_CORRELATION, Code.OK)


class StreamConnection(ClientConnection):
    heartbeat_frame = wire.frame(Key.HEARTBEAT)

    def __init__(self, atlas: Atlas, broker: Broker, socket: Socket) -> None:
        super().__init__(broker, socket)
        self._opening = Opening(self.link)
        self.publishing = Publishing(self.link, self._drop)
        self.consuming = Consuming(self.link, self._drop, self._close)
        self._atlas, self._is_secure = atlas, isinstance(socket, TlsSocket)
        self._managing = Managing(self.link, atlas, self._is_secure)
        self._framer = wire.Framer(EARLY_FRAME_MAX)
        self._followed: dict[Stream, None] = {}
        self._farewell = b""

    async def _converse(self) -> None:
        self._serving.deadline = trio.current_time() + HANDSHAKE_TIMEOUT_S
        try:
            while data := await self._receive():
                for frame in self._framer.feed(data):
                    await self._handle(c.read_command(frame))
                    if self._serving.cancel_called:
                        return
                self.publishing.seal()
        except FrameError as error:
            self._close(error)

    async def _handle(self, command: c.Command) -> None:
        publishing = self.publishing
        if isinstance(command, Publish) and self.link.vhost:
            if publishing.is_retiring or self._flow.obstacle(self.link.unconfirmed_bytes):
                publishing.seal()
                await self._hold_back()
                await publishing.wait_until_retired()
            publishing.take(command)
        elif isinstance(command, c.Credit) and self.link.vhost:
            self.consuming.credit(command)
        elif isinstance(command, c.Close):
            self._leave(wire.response(Key.CLOSE, command.correlation, Code.OK))
        elif not isinstance(command, c.Heartbeat):
            publishing.seal()
            self._is_holding_back = True  # Its silence is ours while a command waits.
            try:
                await (self._obey(command) if self.link.vhost else self._open(command))
            except AmqpError as error:
                self._refuse(command, refusal_of(error))
            except RefusalError as refusal:
                self._refuse(command, refusal)

    async def _open(self, command: c.Command) -> None:
        link = self.link
        await self._opening.handle(command, self._atlas.endpoints(self._is_secure)[link.owner.node])
        if link.vhost:
            self._serving.deadline, self._framer.frame_max = inf, link.frame_max
            self._start_heartbeats(self._opening.heartbeat_s)

    async def _obey(self, command: c.Command) -> None:
        match command:
            case c.StoreOffset():
                await self.consuming.store_offset(command)
            case c.ConsumerUpdated():
                self.consuming.on_answer(command)
            case c.Metadata():
                content = await self._managing.metadata(command)
                correlation = command.correlation.to_bytes(4)
                self.link.write(wire.frame(RESPONSE | Key.METADATA, correlation, content))
            case c.Request():
                content = await self._answer(command) or b""
                self.link.write(wire.response(command.KEY, command.correlation, Code.OK, content))
            case _:
                raise _out_of_place(command)

    async def _answer(self, request: c.Request) -> bytes | None:
        publishing, consuming, managing = self.publishing, self.consuming, self._managing
        match request:
            case c.DeclarePublisher():
                self._follow(await publishing.declare(request))
            case c.DeletePublisher():
                publishing.delete(request)
            case c.QuerySequence():
                return await publishing.query_sequence(request)
            case c.Subscribe():
                self._follow(await consuming.subscribe(request, self.nursery))
            case c.Unsubscribe():
                consuming.unsubscribe(request)
            case c.QueryOffset():
                return await consuming.query_offset(request)
            case c.ResolveOffset():
                return await consuming.resolve_offset(request)
            case c.StreamStats():
                return await consuming.stats(request)
            case c.Create():
                await managing.create(request)
            case c.Delete():
                await managing.delete(request)
            case c.CreateSuperStream():
                await managing.create_super_stream(request)
            case c.DeleteSuperStream():
                await managing.delete_super_stream(request)
            case c.Route():
                return await managing.route(request)
            case c.Partitions():
                return await managing.partitions(request)
            case c.CommandVersions():
                consuming.deliver_version = 2 if request.newest.get(Key.DELIVER, 1) >= 2 else 1
                return _VERSIONS
            case c.SaslAuthenticate():
                await self._opening.log_in_again(request)
            case _:
                raise _out_of_place(request)
        return None

    def _refuse(self, command: c.Command, refusal: RefusalError) -> None:
        if refusal.detail:
            what, cause = type(command).__name__, refusal.detail[:MAX_REASON_CHARACTERS]
            self._log.info("command refused", connection=self.link.name, command=what, cause=cause)
        if isinstance(command, c.Request):
            answer = wire.response(command.KEY, command.correlation, refusal.code, command.REFUSED)
            self.link.write(answer)
            if not self.link.vhost or isinstance(command, c.SaslAuthenticate):
                self._serving.cancel()

    # Streams that change

    def _follow(self, stream: Stream) -> None:
        self._followed[stream] = None
        self._atlas.follow(stream, self._review)

    def _review(self, stream: Stream) -> None:
        """Publishers move to a new leader, to save a hop. Readers need no leader."""
        link, name, group = self.link, stream.record.name, stream.record.group
        publishers, feeds = self.publishing.of(stream), self.consuming.of(stream)
        needs_quorum = publishers or any(feed.membership for feed in feeds)
        if (
            not (publishers or feeds)
            or group not in link.broker.services.catalog.now.queues
            or (publishers and not holds(link, name, "write"))
            or (feeds and not holds(link, name, "read"))
            or (needs_quorum and stream.outage())
        ):
            self._drop(stream)
        elif leader := self._atlas.leader_of(group):
            has_moved = any(each.leader not in (None, leader) for each in publishers)
            for publisher in publishers:
                publisher.leader = leader
            if has_moved and leader != link.owner.node:
                self.publishing.retire(stream)

    def _drop(self, stream: Stream) -> None:
        """To a client, this update means that all its publishers and subscriptions there ended."""
        self._followed.pop(stream, None)
        self._atlas.unfollow(stream, self._review)
        if self.publishing.end_all(stream) | self.consuming.end_all(stream):
            code = Code.STREAM_NOT_AVAILABLE.to_bytes(2)
            self.link.write(wire.frame(Key.METADATA_UPDATE, code, wire.text(stream.record.name)))

    # Closing

    def fail(self, error: AmqpError, cause: tuple[int, int] = (0, 0)) -> None:
        is_forced = error.reply is Reply.CONNECTION_FORCED
        self._close(FrameError(Code.OK if is_forced else Code.INTERNAL_ERROR, error.detail))

    def _close(self, error: FrameError) -> None:
        if not self._farewell:
            self._log.info("connection closed", connection=self.link.name, cause=error.detail)
        reason = wire.text(error.detail[:MAX_REASON_CHARACTERS])
        correlation = _CLOSE_CORRELATION.to_bytes(4)
        self._leave(wire.frame(Key.CLOSE, correlation, error.code.to_bytes(2), reason))

    def _leave(self, farewell: bytes) -> None:
        self._farewell = self._farewell or farewell
        self._serving.cancel()

    async def _release(self) -> None:
        self.publishing.seal()
        self.publishing.end_all()
        self.consuming.end_all()
        for stream in self._followed:
            self._atlas.unfollow(stream, self._review)

    async def _say_goodbye(self) -> None:
        self.link.write(self._farewell)
        self.link.flush()
        await self.link.writer.drain()
        is_awaited = self._farewell[4:6] == Key.CLOSE.to_bytes(2)
        while is_awaited and (data := await self._socket.receive(READ_BYTES)):
            is_awaited = not data.endswith(_CLOSED_FRAME)


def _out_of_place(command: c.Command) -> FrameError:
    return malformed(f"{type(command).__name__} is out of place on an open connection")
