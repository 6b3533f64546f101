import pytest

from broker.bridges.uri import parse_uri
from broker.model.errors import InvalidRequestError


@pytest.mark.parametrize(
    ("text", "shown", "vhost", "login"),
    [
        ("amqp://", "amqp://", "/", (None, None)),
        ("amqp:///shop", "amqp:///shop", "shop", (None, None)),
        ("amqp://ann@/%2f", "amqp://", "/", ("ann", None)),
        (" amqp://a%40b:p%2Fw+@h:1/a%2Fb\n", "amqp://h:1/a%2Fb", "a/b", ("a@b", "p/w+")),
        ("amqps://u:p@w@[::1]/?password=w&verify=verify_none", "amqps://[::1]", "/", ("u", "p@w")),
    ],
)
def test_a_uri_is_read_and_shown_without_its_secrets(text, shown, vhost, login):
    uri = parse_uri(text)
    assert (str(uri), uri.vhost, (uri.user, uri.password)) == (shown, vhost, login)
    assert "'w'" not in repr(uri) and "p/w" not in repr(uri)


def test_the_scheme_gives_the_port():
    assert [parse_uri(f"{s}://h").address.port for s in ("amqp", "amqps")] == [5672, 5671]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("secret", "must begin with amqp://"),
        ("http://u:secret@h", "must begin with amqp://"),
        ("amqp://u:secret/x@h", "percent-encode"),
        ("amqp://u:12/secret@h", "percent-encode"),
        ("amqp://u:12#secret@h", "percent-encode"),
        ("amqp://u:12?secret@h", "a key that is none of"),
        ("amqp://u:secret@h:70000", "port"),
        ("amqp://u:secret@:5672", "a port needs a host"),
        ("amqp://h?heartbeat=secret", "heartbeat must be a number"),
        ("amqp://h/" + "v" * 256, "longer than 255"),
    ],
)
def test_a_bad_uri_is_refused_without_being_quoted(text, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        parse_uri(text)
    assert "secret" not in caught.value.detail
