"""A client that sends any frame, and describes what comes back."""

import re
import socket
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple

from pika import spec

from chaos.client import GUEST, Login
from chaos.compare.amqp.fields import Table, encode_table, flatten_table, sized
from chaos.compare.cases import Answer, Target

GREETING = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
FRAME_MAX = 131_072
PATIENCE_S = 20
CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}
HANG_UP, SILENCE = "hang-up", "silence"

_GENERATED = re.compile(r"(amq\.gen-|amq\.ctag-|amq\.rabbitmq\.reply-to\.)[\w.+/=%-]+")
_HEADERS_FLAG = 0x2000


class Message(NamedTuple):
    """A message to publish. Its properties are pika's, apart from the headers."""

    body: bytes = b"m"
    properties: Table = MappingProxyType({})
    headers: Table | None = None

    def frames(self, channel: int = 1) -> bytes:
        step = FRAME_MAX - 8
        bodies = (self.body[start : start + step] for start in range(0, len(self.body), step))
        header = content_header(len(self.body), self._encode_properties(), channel)
        return header + b"".join(frame(BODY, channel, body) for body in bodies)

    def _encode_properties(self) -> bytes:
        encoded = b"".join(spec.BasicProperties(**self.properties).encode())
        if self.headers is None:
            return encoded
        before = [self.properties.get(name) for name in ("content_type", "content_encoding")]
        place = len(b"".join(spec.BasicProperties(*before).encode()))
        flags = (int.from_bytes(encoded[:2]) | _HEADERS_FLAG).to_bytes(2)
        return flags + encoded[2:place] + encode_table(self.headers) + encoded[place:]


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BH", kind, channel) + sized(payload) + b"\xce"


def method_frame(method: Any, channel: int = 1, arguments: Table | None = None) -> bytes:
    payload = method.INDEX.to_bytes(4) + b"".join(method.encode())
    if arguments:  # They are the last field of every method that has them.
        payload = payload.removesuffix(sized(b"")) + encode_table(arguments)
    return frame(METHOD, channel, payload)


def content_header(body_bytes: int, properties: bytes = b"\0\0", channel: int = 1) -> bytes:
    return frame(HEADER, channel, struct.pack(">HHQ", 60, 0, body_bytes) + properties)


def name_of(method: Any) -> str:
    """The specification's name, such as `queue.declare-ok`."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "-", method.NAME).lower()


def is_refusal(answer: Answer) -> bool:
    return "reason" in answer.aspects or answer.aspects["reply"] in (HANG_UP, SILENCE)


class Client:
    """Holds one connection. It works on channel 1, which it opens again after each refusal."""

    def __init__(self, target: Target) -> None:
        self.is_open = True
        self.last: Any = None  # The newest method from the broker, with its generated names.
        self._socket = socket.create_connection(target.amqp_address, timeout=PATIENCE_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def close(self) -> None:
        if self.is_open:
            self.send("", method_frame(spec.Connection.Close(200, "", 0, 0), 0), ["*.close-ok"])
        self._input.close()
        self._socket.close()

    def open(self, login: Login) -> None:
        for data, reply in handshake(login):
            if is_refusal(answer := self.send("", data, [reply])):
                raise ConnectionError(f"{login.user} cannot connect: {answer.aspects}")

    def ask(
        self,
        request: str,
        method: Any,
        arguments: Table | None = None,
        then: Sequence[str] = (),
        message: Message | None = None,
    ) -> Answer:
        """Send a method, and wait for its reply and for the methods that `then` names.

        If nothing is due, the answer is whatever comes before the reply to a further request.
        """
        name = name_of(method)
        data = method_frame(method, 1, arguments) + (message.frames() if message else b"")
        has_reply = method.synchronous and not getattr(method, "nowait", False)
        awaited = [f"{name}-*"] * has_reply + list(then)
        if not awaited:
            data, awaited = data + method_frame(spec.Channel.Flow(True)), ["channel.flow-ok"]
        fields = {key: value for key, value in vars(method).items() if value}
        details = " ".join(f"{each!r:.400}" for each in (fields, arguments, message) if each)
        return self.send(request, data, awaited)._replace(sent=f"{name} {details}")

    def send(self, request: str, data: bytes, awaited: Sequence[str]) -> Answer:
        """Send any bytes, and read until each awaited method or a refusal has come."""
        replies: list[str] = []
        aspects: dict[str, object] = {}
        awaited = list(awaited)
        try:
            self._socket.sendall(data)
            while awaited:
                name, found = self._read_method()
                aspects |= found
                if name.endswith(".close"):
                    replies.append(f"{name} {self.last.reply_code}")
                    self._confirm_close(name)
                    break
                replies.append(name)
                if match := next((each for each in awaited if fnmatchcase(name, each)), None):
                    awaited.remove(match)
        except (TimeoutError, ConnectionError) as error:
            self.is_open = False
            replies.append(SILENCE if isinstance(error, TimeoutError) else HANG_UP)
        if replies[-1] == "connection.close 541":  # The list admits this only of RabbitMQ.
            request += ", internal error"
        return Answer(request, repr(data[:1000]), {"reply": " + ".join(replies), **aspects})

    def _confirm_close(self, name: str) -> None:
        if name == "channel.close":
            reopening = method_frame(spec.Channel.CloseOk()) + method_frame(spec.Channel.Open())
            self.send("", reopening, ["channel.open-ok"])
        else:
            self.is_open = False
            with suppress(ConnectionError):
                self._socket.sendall(method_frame(spec.Connection.CloseOk(), 0))

    def _read_frame(self) -> bytes:
        while len(start := self._input.read(7)) == 7 and not start.startswith(b"AMQP"):
            kind, _, size = struct.unpack(">BHI", start)
            if (payload := self._input.read(size + 1)[:-1]) or kind != HEARTBEAT:
                return payload
        raise ConnectionError("the broker hung up")

    def _read_method(self) -> tuple[str, dict[str, object]]:
        payload = self._read_frame()
        self.last = method = spec.methods[int.from_bytes(payload[:4])]()
        method.decode(payload, 4)
        name, fields = name_of(method), dict(vars(method))
        aspects: dict[str, object] = {}
        if name.endswith(".close"):
            # What follows the colon is often an Erlang term, so it is an aspect of its own.
            reason, _, explanation = _plain(fields.pop("reply_text")).partition(": ")
            aspects = {"reason": reason, "explanation": explanation}
        for key, value in fields.pop("server_properties", {}).items():
            aspects[f"server property {key}"] = type(value).__name__
            for capability, has_it in value.items() if key == "capabilities" else ():
                aspects[f"capability {capability}"] = has_it
        if "mechanisms" in fields:
            fields["mechanisms"] = sorted(fields["mechanisms"].decode().split())
        aspects |= {f"field {key}": _plain(repr(value)) for key, value in fields.items()}
        if spec.has_content(int.from_bytes(payload[:4])):
            aspects |= self._read_content()
        return name, aspects

    def _read_content(self) -> dict[str, object]:
        header, body = self._read_frame(), b""
        while len(body) < int.from_bytes(header[4:12]):
            body += self._read_frame()
        properties = vars(spec.BasicProperties().decode(header, 12))
        aspects: dict[str, object] = {"body": (len(body), zlib.crc32(body))}
        if properties.pop("headers"):
            before = spec.BasicProperties(
                properties["content_type"], properties["content_encoding"]
            )
            table = header[12 + len(b"".join(before.encode())) :]
            for path, typed in flatten_table(table[4 : 4 + int.from_bytes(table[:4])]):
                aspects[f"header {path}"] = typed.letter if path.endswith(".time") else repr(typed)
        return aspects | {f"property {k}": _plain(repr(value)) for k, value in properties.items()}


def _plain(text: str) -> str:
    """Remove the random part of the names that a broker generates."""
    return _GENERATED.sub(r"\1", text)


def start_ok(mechanism: str, response: bytes) -> bytes:
    method = spec.Connection.StartOk({"capabilities": CAPABILITIES}, mechanism, response, "en_US")
    return method_frame(method, 0)


def tune_and_open(vhost: str = "/", frame_max: int = FRAME_MAX, channel_max: int = 8) -> bytes:
    methods = spec.Connection.TuneOk(channel_max, frame_max, 0), spec.Connection.Open(vhost)
    return b"".join(method_frame(method, 0) for method in methods)


def handshake(login: Login = GUEST) -> list[tuple[bytes, str]]:
    """What a client sends until it has a channel, each with the reply that it waits for."""
    return [
        (GREETING, "connection.start"),
        (start_ok("PLAIN", f"\0{login.user}\0{login.password}".encode()), "connection.tune"),
        (tune_and_open(), "connection.open-ok"),
        (method_frame(spec.Channel.Open()), "channel.open-ok"),
    ]


@contextmanager
def connect(
    target: Target, queues: Iterable[str] = (), exchanges: Iterable[str] = (), login: Login = GUEST
) -> Iterator[Client]:
    """Afterwards the connection is closed, and the queues and exchanges are deleted."""
    deletions: list[Any] = [spec.Queue.Delete(queue=name) for name in queues]
    deletions += [spec.Exchange.Delete(exchange=name) for name in exchanges]
    try:
        with closing(Client(target)) as client:
            client.open(login)
            yield client
    finally:
        if deletions:
            with connect(target) as cleaner:
                for deletion in deletions:
                    cleaner.ask("", deletion)
