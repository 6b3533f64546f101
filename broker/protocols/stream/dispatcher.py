"""The commands of a connection that has opened a virtual host."""

from collections.abc import Callable

import trio

from broker.core.guard import Guard
from broker.core.session import Session
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.locator import StreamWatcher
from broker.protocols.stream.publishers import PublisherCommands
from broker.protocols.stream.subscriptions import SubscriptionCommands
from broker.protocols.stream.topology_commands import TopologyCommands
from broker.protocols.stream.wire import RESPONSE, CommandKey, FrameError, ResponseCode, malformed
from broker.queues.stream.handle import StreamHandle
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput

_VERSIONS = wire.array(
    [key.to_bytes(2) + b"\0\1" + key.newest_version.to_bytes(2) for key in CommandKey]
)


class CommandDispatcher:
    """Carries out an open connection's commands, and tells its client of streams that change."""

    def __init__(
        self,
        session: Session,
        client: ClientInfo,
        output: SocketOutput,
        topology: TopologyCommands,
        watcher: StreamWatcher,
        guard: Guard,
        close: Callable[[FrameError], None],
    ) -> None:
        self.session, self._streams, self._node = session, session.streams, session.connection.node
        self._output, self._topology, self._watcher = output, topology, watcher
        details: dict[str, object] = {"name": client.name, "user": session.user, "node": self._node}
        details |= client.describe_addresses()
        self.publishers = PublisherCommands(session, output, client.frame_max, self._drop)
        self.subscriptions = SubscriptionCommands(
            session.streams, output, client.frame_max, details, self._drop, close
        )
        self._watched: dict[StreamHandle, None] = {}
        self._on_stream_changed = guard(self._check_stream)

    async def carry_out(self, command: c.Command, nursery: trio.Nursery) -> None:
        """Carry out any command but a publish or a credit, which the connection handles."""
        match command:
            case c.StoreOffset():
                await self._streams.store_offset(command.stream, command.name, command.offset)
            case c.ConsumerUpdateResponse():
                self.subscriptions.on_answer(command)
            case c.Metadata():
                content = await self._topology.metadata(command)
                correlation = command.correlation.to_bytes(4)
                self._output.write(wire.frame(RESPONSE | CommandKey.METADATA, correlation, content))
            case c.Request():
                content = await self._answer(command, nursery) or b""
                self._output.write(
                    wire.response(command.KEY, command.correlation, ResponseCode.OK, content)
                )
            case _:
                raise _out_of_place(command)

    async def _answer(self, request: c.Request, nursery: trio.Nursery) -> bytes | None:
        streams, subscriptions, topology = self._streams, self.subscriptions, self._topology
        match request:
            case c.DeclarePublisher():
                self._watch(await self.publishers.declare(request))
            case c.DeletePublisher():
                self.publishers.delete(request)
            case c.QuerySequence():
                return (await streams.last_sequence(request.stream, request.name)).to_bytes(8)
            case c.Subscribe():
                self._watch(await subscriptions.subscribe(request, nursery))
            case c.Unsubscribe():
                subscriptions.unsubscribe(request)
            case c.QueryOffset():
                return await subscriptions.query_offset(request)
            case c.ResolveOffset():
                return await subscriptions.resolve_offset(request)
            case c.StreamStats():
                return await subscriptions.stats(request)
            case c.Create():
                await topology.create(request)
            case c.Delete():
                await streams.delete(request.stream)
            case c.CreateSuperStream():
                await topology.create_super_stream(request)
            case c.DeleteSuperStream():
                await topology.delete_super_stream(request)
            case c.Route():
                return wire.texts(await streams.route(request.super_stream, request.routing_key))
            case c.Partitions():
                return wire.texts(await streams.partitions(request.super_stream))
            case c.CommandVersions():
                subscriptions.deliver_version = (
                    2 if request.newest.get(CommandKey.DELIVER, 1) >= 2 else 1
                )
                return _VERSIONS
            case _:
                raise _out_of_place(request)
        return None

    def stop(self) -> None:
        self.publishers.flush()
        self.publishers.end_all()
        self.subscriptions.end_all()
        for stream in self._watched:
            self._watcher.unwatch(stream, self._on_stream_changed)

    # Streams that change

    def _watch(self, stream: StreamHandle) -> None:
        self._watched[stream] = None
        self._watcher.watch(stream, self._on_stream_changed)

    def _check_stream(self, stream: StreamHandle) -> None:
        """Drop a changed stream if this connection can no longer use it.

        Publishers are also dropped when the leader moves to another node, so that they reconnect
        there and save a hop. Plain consumers need no leader.
        """
        publishers, subscriptions = self.publishers.of(stream), self.subscriptions.of(stream)
        needs_quorum = publishers or any(each.consumer.membership for each in subscriptions)
        if (
            not (publishers or subscriptions)
            or (publishers and not self._streams.may_still_use(stream, "write"))
            or (subscriptions and not self._streams.may_still_use(stream, "read"))
            or (needs_quorum and stream.outage())
        ):
            self._drop(stream)
        elif leader := stream.leader:
            has_moved = any(each.leader not in (None, leader) for each in publishers)
            for publisher in publishers:
                publisher.leader = leader
            if has_moved and leader != self._node:
                self.publishers.drain_and_drop(stream)

    def _drop(self, stream: StreamHandle) -> None:
        """End the stream's publishers and subscriptions, and send the client a metadata update."""
        self._watched.pop(stream, None)
        self._watcher.unwatch(stream, self._on_stream_changed)
        if self.publishers.end_all(stream) | self.subscriptions.end_all(stream):
            code, name = ResponseCode.STREAM_NOT_AVAILABLE.to_bytes(2), stream.record.name
            self._output.write(wire.frame(CommandKey.METADATA_UPDATE, code, wire.text(name)))


def _out_of_place(command: c.Command) -> FrameError:
    return malformed(f"{type(command).__name__} is out of place on an open connection")
