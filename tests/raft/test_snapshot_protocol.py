import pytest
import trio

from raft.snapshot_protocol import receive_offer


class FakeBulkStream:
    def __init__(self, *payloads):
        self.payloads = list(payloads)

    async def receive(self):
        return self.payloads.pop() if self.payloads else await trio.sleep_forever()


async def test_a_silent_transfer_is_given_up(autojump_clock):
    with pytest.raises(ConnectionError, match="stalled"):
        await receive_offer(FakeBulkStream())


async def test_a_malformed_transfer_ends_only_its_stream():
    with pytest.raises(ConnectionError, match="malformed"):
        await receive_offer(FakeBulkStream(b"\xc1"))
