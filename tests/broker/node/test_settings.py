import codecs
from pathlib import Path

import pytest

from broker.model.errors import FatalError
from broker.node.settings import OPTIONS, Settings
from broker.node.sizes import MIB
from broker.node.sources import load
from cluster.network import Address

SECRET = {"LEVERET_CLUSTER_SECRET": "correct horse"}
TWO = {"name": "a", "peers": "a=127.0.0.1:1,b=b.example:2"}


@pytest.fixture
def toml(tmp_path):
    def write(content):
        path = tmp_path / "leveret.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def refusal(flags=None, environment=None, config=None):
    with pytest.raises(FatalError) as caught:
        load(flags or {}, environment or {}, config)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_with_no_settings_a_node_is_a_cluster_of_one_on_loopback():
    settings = load({}, {})
    assert settings == Settings()
    assert settings.peers == {settings.name: Address("127.0.0.1", 25672)}
    assert settings.max_message_bytes == 128 * MIB


def test_a_flag_beats_a_variable_which_beats_the_file(toml):
    config = toml('amqp_port = 1\nhttp_port = 2\ncluster-port = 3\nzone = "a"')
    variables = {"LEVERET_AMQP_PORT": "11", "LEVERET_HTTP_PORT": "12", "LEVERET_ZONE": ""}
    settings = load({"amqp_port": "21"}, variables, config)
    assert (settings.amqp_port, settings.http_port, settings.cluster_port) == (21, 12, 3)
    assert settings.zone == "a"


@pytest.mark.parametrize(
    ("written", "size_bytes"),
    [("4096", 4096), ("2 kB", 2000), ("1.5GiB", 1536 * MIB), ("64Mi", 64 * MIB), ("1g", 10**9)],
)
def test_sizes_take_units(written, size_bytes):
    assert load({"memory_limit_bytes": written}, {}).memory_limit_bytes == size_bytes


@pytest.mark.parametrize(("written", "seconds"), [("2", 2), (".5s", 0.5), ("250ms", 0.25)])
def test_times_take_units(written, seconds):
    assert load({"silence_timeout_s": written}, {}).silence_timeout_s == seconds


@pytest.mark.parametrize(
    "written",
    [
        'peers = "a=127.0.0.1:1, b=[::1]:2,"',
        'peers = ["a=127.0.0.1:1", "b=[::1]:2"]',
        '[peers]\na = "127.0.0.1:1"\nb = "[::1]:2"',
    ],
)
def test_peers_may_be_text_a_list_or_a_table(toml, written):
    peers = load({"name": "a"}, SECRET, toml(written)).peers
    assert peers == {"a": Address("127.0.0.1", 1), "b": Address("::1", 2)}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_the_file_is_read_however_it_was_saved(toml, mark, encoding, newline):
    text = f'zone = "zürich"{newline}amqp_port = 1{newline}'
    settings = load({}, {}, toml(mark + text.encode(encoding)))
    assert (settings.zone, settings.amqp_port) == ("zürich", 1)


def test_a_legacy_code_page_is_refused_rather_than_guessed(toml):
    config = toml('amqp_port = 1\nzone = "zürich"'.encode("cp1252"))
    assert "line 2: not UTF-8 text; save the file as UTF-8" in refusal(config=config)


def test_paths_in_the_file_are_relative_to_it(toml, tmp_path):
    assert load({}, {}, toml('data_dir = "data"')).data_dir == tmp_path / "data"
    assert load({}, {}, toml('data_dir = "/srv/data"')).data_dir == Path("/srv/data")


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("amqp_prot = 1", "'amqp_prot' is no setting; did you mean amqp_port?"),
        ("[server]\nzone = 'a'", "outside any [section]"),
        ("data-dir = 'a'\ndata_dir = 'b'", "data_dir is set twice"),
        ("amqp_port = true", "a port is a number"),
        ("zone = 1", "expected text in quotes"),
        ("zone = a", "line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(toml, written, cause):
    assert cause in refusal(config=toml(written))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"amqp_port": "70000"}, "--amqp-port '70000' is not valid"),
        ({"amqp_port": "15672"}, "--amqp-port and --http-port are both 15672"),
        ({"bind": "localhost:5672"}, "without a port"),
        ({"name": "a b"}, "letters, digits"),
        ({"max_message_bytes": "1GiB"}, "between 1 byte and 128MiB"),
        ({"memory_limit_bytes": "0.4"}, "a fraction needs a unit"),
        ({"memory_limit_bytes": "2 gigs"}, "such as 1048576, 500MB or 2GiB"),
        ({"silence_timeout_s": "0"}, "above zero"),
        ({"log_level": "loud"}, "one of debug, info"),
        ({"peers": "h:1"}, "should read NAME=HOST:PORT"),
        ({"peers": "a=h"}, "HOST:PORT"),
        ({"peers": "a=h:1,a=h:2"}, "a is listed twice"),
        ({"peers": "a=h:1,b=h:1"}, "two nodes have the address h:1"),
        ({**TWO, "name": "c"}, "this node's name, c, is not in --peers (a, b)"),
        ({"name": "c", "peers": "a=h:25672", "advertise": "h"}, "an address of its own"),
        ({"name": "c", "peers": "a=h:25672", "advertise": "c"}, "need a shared secret"),
        ({"peers": "a=[::1]:1,b=[0:0::1]:1"}, "two nodes have the address"),
        ({"advertise": "[::0]"}, "other nodes cannot dial ::"),
        ({"bind": "::1", "advertise": "2001:db8::1"}, "listens only on ::1"),
        (TWO, "several nodes need a shared secret"),
        ({"name": "a", "peers": "a=192.0.2.1:1"}, "listens only on 127.0.0.1"),
        ({"cluster_ca": "ca.pem"}, "also need --cluster-cert and --cluster-key"),
        ({"secret_file": "/no/such/file"}, "cannot read /no/such/file"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(flags, cause):
    assert cause in refusal(flags)


def test_a_misspelt_variable_is_refused_but_those_of_kubernetes_are_not():
    assert "did you mean LEVERET_DATA_DIR?" in refusal(environment={"LEVERET_DATADIR": "x"})
    others = ["LEVERET_PORT", "LEVERET_SERVICE_HOST", "LEVERET_URL", "LEVERET_CONFIG"]
    assert load({}, dict.fromkeys(others, "x")) == Settings()


def test_the_secret_comes_from_the_strongest_source(tmp_path):
    (file := tmp_path / "secret").write_text("from the file\r\n")
    assert load(TWO, SECRET).cluster_secret == "correct horse"
    assert load({**TWO, "secret_file": str(file)}, SECRET).cluster_secret == "from the file"
    assert "not both" in refusal(TWO, {**SECRET, "LEVERET_SECRET_FILE": str(file)})


def test_certificates_stand_in_for_the_secret():
    flags = {**TWO, "cluster_ca": "ca", "cluster_cert": "cert", "cluster_key": "key"}
    assert load(flags, {}).cluster_key == Path("key")
    assert "not both" in refusal(flags, SECRET)


def test_secrets_are_never_shown(toml):
    settings = load(TWO, {**SECRET, "LEVERET_DEFAULT_PASS": "battery staple"})
    assert "horse" not in f"{settings} {settings!r}" and "staple" not in repr(settings)
    assert "31415" not in refusal(config=toml("default_pass = 31415"))
    assert [key for key, option in OPTIONS.items() if option.secret] == [
        "cluster_secret",
        "secondary_cluster_secret",
        "default_pass",
        "anonymous_login_pass",
        "oauth2_client_secret",
        "ldap_bind_password",
    ]


def test_a_name_is_the_same_with_composed_and_decomposed_accents():
    assert load({"zone": "zu\u0308rich"}, {}).zone == "z\u00fcrich"


def test_a_toml_file_may_be_named_like_one_of_rabbitmq(tmp_path):
    (config := tmp_path / "leveret.conf").write_text('amqp-port = 5673\ndefault_user = "ann"\n')
    assert load({}, {}, config).listeners["amqp_port"].port == 5673
    config.write_text("listeners.tcp.default = 5674\n")
    assert load({}, {}, config).listeners["amqp_port"].port == 5674
