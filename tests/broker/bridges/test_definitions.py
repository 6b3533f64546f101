import pytest

from broker.bridges.parameters import checked_parameter
from broker.bridges.shovel_definition import read_shovel
from broker.bridges.upstreams import read_upstream
from broker.catalog.versions import require_supported
from broker.model.errors import InvalidRequestError

URI = "amqp://ann:unspoken@host"
SHOVEL = {"src-uri": URI, "src-queue": "a", "dest-uri": URI}


@pytest.mark.parametrize(
    ("component", "value", "cause"),
    [
        ("shovel", [], "must be a JSON object"),
        ("shovel", SHOVEL | {"src_queue": "a"}, "did you mean 'src-queue'"),
        ("shovel", SHOVEL | {"dest-uri": []}, "length >= 1 - at `dest-uri`"),
        ("shovel", SHOVEL | {"dest-uri": [URI, URI + ":x"]}, "'dest-uri': the URI is not valid"),
        ("shovel", SHOVEL | {"dest-queue": "é" * 128}, "longer than 255 bytes"),
        ("shovel", SHOVEL | {"src-prefetch-count": 70_000}, "<= 65535"),
        ("shovel", SHOVEL | {"src-queue-args": {"x": 2**70}}, "no AMQP field type"),
        ("shovel", SHOVEL | {"src-queue-args": {"x": "y" * 70_000}}, "larger than 65536"),
        ("shovel", SHOVEL | {"publish-properties": {"priority": 256}}, "out of range"),
        ("shovel", SHOVEL | {"dest-publish-properties": {"expiration": "soon"}}, "milliseconds"),
        ("shovel", SHOVEL | {"dest-publish-properties": {"type": 1}}, "must be text"),
        ("shovel", SHOVEL | {"dest-keep-offsets": True}, "needs 'src-queue', 'dest-queue'"),
        ("federation-upstream", {"uri": URI, "queue-type": "stream"}, "queue-type"),
        ("federation-upstream-set", {"upstream": "a"}, "must be a list"),
        ("federation-upstream-set", [{"upstream": "a", "uri": URI}], "unknown key 'uri'"),
    ],
)
def test_a_refusal_names_the_key_and_no_password(component, value, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        checked_parameter("/", component, "name", value, None)
    assert "unspoken" not in caught.value.detail


def test_what_older_releases_and_tools_write_is_read():
    former = {"prefetch-count": 5, "delete-after": 3, "src-delete-after": 4, "dest-queue": None}
    shovel = read_shovel(SHOVEL | former | {"publish-properties": []})
    assert (shovel.src_prefetch_count, shovel.src_delete_after, shovel.dest_queue) == (5, 4, None)
    upstream = read_upstream(
        {"uri": URI, "exchange": "", "expires": 0, "max-hops": 2, "queue": "q"},
        {"upstream": "u", "max-hops": 3, "queue": None},
    )
    assert (upstream.max_hops, upstream.queue, upstream.uris("shop")[0].vhost) == (3, "q", "shop")


def test_a_cluster_that_is_being_upgraded_takes_no_bridge():
    change, _ = checked_parameter("/", "shovel", "name", SHOVEL, None)
    with pytest.raises(InvalidRequestError, match="until every node is upgraded"):
        require_supported(change, 1)
