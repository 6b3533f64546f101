"""What a connection's channels share: its identity, its socket's output and its limits."""

from base64 import urlsafe_b64encode
from collections.abc import Callable, Sized

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table
from broker.amqp.methods import Method, method_frame
from broker.broker import Broker
from broker.catalog.access import Access
from broker.catalog.records import Owner
from cluster.network import Socket, SocketWriter

CONGESTED_BYTES = 1 << 20  # With this much unsent, consumers get no more credit.


class ClientLink:
    access: Access  # From connection.open on.

    def __init__(self, broker: Broker, socket: Socket) -> None:
        self.broker, self.socket = broker, socket
        self.name = f"{socket.remote_address} -> {socket.local_address}"
        self.owner = Owner(broker.services.cluster.name, broker.services.random.getrandbits(63))
        self.writer = SocketWriter(socket)
        self.connected_at_ms = broker.services.clock()
        self.received_bytes = self.sent_bytes = 0
        self.mechanism = ""
        self.user = ""
        self.vhost = ""  # Empty until the connection is open.
        self.frame_max = 0
        self.client_properties: Table = {}
        self.has_exclusive_queues = False
        self.unconfirmed_bytes = 0
        self.has_sent = False  # Since the heartbeat task last looked.
        self.turn = broker.services.cluster.host.turn
        self.on_decongested: dict[Callable[[], None], None] = {}
        self.writer.on_drained = self._on_drained
        self._output: list[bytes | memoryview] = []

    async def open(self, vhost: str, channels: Sized) -> None:
        """Enter a virtual host as the user who has logged in. Raises AmqpError."""
        catalog = self.broker.services.catalog
        try:
            await catalog.find(lambda now: now.vhost(vhost))
        except AmqpError as error:
            raise AmqpError(Reply.NOT_ALLOWED, f"vhost {vhost} not found") from error
        self.access = Access(catalog, self.user, vhost)
        self.access.require_vhost()
        await catalog.quotas.admit(self.owner, vhost, self.user, channels)
        self.access.require_vhost()  # It may have been revoked while others were counted.
        self.vhost = vhost

    def supports(self, capability: str) -> bool:
        capabilities = self.client_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def generate_name(self, prefix: str) -> str:
        return prefix + urlsafe_b64encode(self.broker.services.random.randbytes(16))[:22].decode()

    @property
    def is_congested(self) -> bool:
        return self.writer.backlog_bytes > CONGESTED_BYTES

    def _on_drained(self) -> None:
        waiting, self.on_decongested = self.on_decongested, {}
        for callback in waiting:
            callback()

    def send(self, channel: int, method: Method) -> None:
        self.write(method_frame(channel, method))

    def write(self, frames: bytes | memoryview) -> None:
        """Everything written in one turn leaves in one system call."""
        if not self._output:
            self.turn.last(self.flush)
        self._output.append(frames)

    def flush(self) -> None:
        if self._output:
            output, self._output = self._output, []
            self.writer.send(data := b"".join(output))
            self.sent_bytes += len(data)
            self.has_sent = True
