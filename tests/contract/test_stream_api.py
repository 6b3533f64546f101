"""What the HTTP API shows of a stream."""

import pytest

from tests.contract.support import eventually, receive

TRACKED = {"x-stream-offset": "first", "x-stream-automatic-offset-tracking": True}


@pytest.mark.beyond
@pytest.mark.parametrize(("dialect", "base"), [("rabbitmq", 0), ("lavinmq", 1)])
def test_segments_and_the_lag_of_a_consumer_that_left(api, channel, name, dialect, base):
    arguments = {"x-stream-dialect": dialect, "x-stream-max-segment-size-bytes": 5000}
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": "stream", **arguments})
    for _ in range(10):
        channel.basic_publish("", name, bytes(1000))
    with channel.connection.channel() as reader:
        options = {"arguments": {**TRACKED, "x-stream-track-on": "delivery"}, "consumer_tag": "a"}
        receive(reader, name, 3, ack=False, prefetch=3, **options)

    def consumers():
        listed = api("GET", "stream/consumers", node=1).json()
        own = [each for each in listed if each["queue"]["name"] == name]
        return [(c["consumer_tag"], c["active"], c["offset"] - base, c["offset_lag"]) for c in own]

    eventually(lambda: consumers() == [("a", False, 2, 7)])
    segments = api("GET", f"stream/segments/%2F/{name}", node=2).json()
    shown = [(each["first_offset"] - base, each["messages"], each["active"]) for each in segments]
    assert shown == [(0, 4, False), (4, 4, False), (8, 2, True)]
    assert api("DELETE", f"queues/%2F/{name}").ok
    assert api("GET", f"stream/consumers/%2F/{name}").status_code == 404
