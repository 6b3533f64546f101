import pytest

from broker.transport.proxy import V2_SIGNATURE, ProxyHeaderError, read_header
from tests.contract.wire import proxy_v1, proxy_v2


class Trickle:
    """A socket that gives at most `step` bytes at a time."""

    def __init__(self, data, step):
        self.data, self._step = data, step

    def try_receive(self, _):
        return None

    async def receive(self, max_bytes):
        size = min(max_bytes, self._step)
        piece, self.data = self.data[:size], self.data[size:]
        return piece


@pytest.mark.parametrize("step", [1, 5, 1000])
@pytest.mark.parametrize(
    ("header", "ends"),
    [
        (proxy_v1("198.51.100.7", 9), "198.51.100.7:9 192.0.2.1:5672"),
        (proxy_v2("198.51.100.7", 9, extra=bytes(5000)), "198.51.100.7:9 192.0.2.1:5672"),
        (proxy_v1("2001:DB8:0::7", 9, "::1"), "[2001:db8::7]:9 [::1]:5672"),
        (proxy_v2("2001:db8::7", 9, "::1"), "[2001:db8::7]:9 [::1]:5672"),
        (b"PROXY UNKNOWN\r\n", ""),
        (V2_SIGNATURE + b"\x20\x11\x00\x0c" + bytes(12), ""),  # The proxy's own health check.
        (V2_SIGNATURE + b"\x21\x31\x00\xd8" + bytes(216), ""),  # Unix sockets.
    ],
    ids=lambda each: "" if isinstance(each, bytes) else each,
)
async def test_a_header_is_read_and_nothing_after_it(header, ends, step):
    socket = Trickle(header + b"AMQP", step)
    assert " ".join(map(str, await read_header(socket) or ())) == ends
    assert socket.data == b"AMQP"


@pytest.mark.parametrize(
    "header",
    [
        b"AMQP\x00\x00\x09\x01",
        b"PROXY " + b"9" * 200,
        b"PROXY TCP4 ::1 ::1 1 2\r\n",
        b"PROXY TCP4 1.2.3.4 1.2.3.4 65536 2\r\n",
        b"PROXY TCP4 1.2.3.4 1.2.3.4 1 2\n",
        b"PROXY TCP4 \xff 1.2.3.4 1 2\r\n",
        V2_SIGNATURE + b"\x31\x11\x00\x0c" + bytes(12),
        V2_SIGNATURE + b"\x21\x21\x00\x0c" + bytes(12),
    ],
)
async def test_a_malformed_header_is_refused(header):
    with pytest.raises(ProxyHeaderError):
        await read_header(Trickle(header, 1000))


async def test_a_header_that_is_cut_short_ends_the_connection():
    with pytest.raises(ConnectionError):
        await read_header(Trickle(proxy_v2("198.51.100.7", 9)[:-1], 1000))
