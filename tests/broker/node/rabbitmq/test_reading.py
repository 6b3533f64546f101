"""From RabbitMQ's files and variables to settings."""

import ssl
from contextlib import closing

import pytest

from broker.formats.tables import decode_table
from broker.model.errors import FatalError
from broker.node import installation
from broker.node.log_files import LogFile
from broker.node.rabbitmq import reader
from broker.node.settings import Settings
from broker.node.sizes import MIB
from broker.node.sources import load
from cluster.identity import NodeIdentity, save_identity
from cluster.network import Address
from storage.directory import DataDirectory
from storage.disk import LocalDisk
from tests.paths import DOCS, ROOT

SAMPLES = ROOT / "tests/samples/rabbitmq"
TLS = "ssl_options.certfile = c.pem\nssl_options.keyfile = k.pem\nlisteners.ssl.1 = 5671\n"
NODES = "".join(
    f"cluster_formation.classic_config.nodes.{host} = rabbit@{host}.example\n"
    for host in ("doe", "hare")
)


def remarks(settings):
    """The level of the remark on each setting."""
    return {each.split()[0]: r.level for r in settings.remarks for each in r.settings}


def ports(settings):
    return {key: [str(each) for each in settings.addresses(key)] for key in settings.listeners}


def test_without_keys_nothing_changes(read):
    assert read("# Nothing yet.\n") == Settings(name="hare")


def test_the_tuned_sample(read):
    text = (SAMPLES / "rabbitmq-tuned.conf").read_text().replace("/etc/rabbitmq", str(SAMPLES))
    settings = read(f"{text}total_memory_available_override_value = 4GiB")
    assert (settings.default_user, settings.default_vhost) == ("baker", "bakery")
    assert settings.definition_files == (SAMPLES / "definitions.json",)
    assert settings.skips_unchanged_definitions
    assert (settings.memory_limit_bytes, settings.disk_free_limit_bytes) == (2 << 30, 3 * 10**9)
    assert settings.amqp_terms[:3] == (30, 131_072, 512) and settings.consumer_timeout_s == 900
    assert (settings.log_level, settings.log_outputs.file) == ("warning", None)
    assert ports(settings)["http_port"] == ["0.0.0.0:15672"]
    assert ports(settings)["prometheus_port"] == ["127.0.0.1:15692"]


@pytest.mark.parametrize(
    ("written", "password"),
    [
        ("default_pass=a b  # c", "a b"),
        ("\tdefault_pass\t=\t'a # b' # c", "a # b"),
        ("default_pass = a=b'c", "a=b'c"),
        ("default_pass = '''\na\nb\n'''", "a\nb"),
        ("default_pass = a\ndefault_pass = b", "b"),
        ("default_pass = $(ONE)-$( ONE )", "$(TWO)#-$(TWO)#"),
        ("default_pass = $(default_user)!\ndefault_user = $(ONE)", "$(TWO)#!"),
        ("default_pass = $(<secret)", "kept apart"),
        ("default_pass = a\ninclude more/*.txt", "included"),
        ("\ufeffdefault_pass\u00a0= zürich \r\n".encode("utf-16-le"), "zürich"),
    ],
)
def test_values_are_read_as_rabbitmq_reads_them(read, home, written, password):
    (home / "secret").write_text("kept apart\r\n")
    (home / "more").mkdir()
    (home / "more/1.txt").write_text("default_pass = included")
    settings = read(written, ONE="$(TWO)#")
    assert (settings.default_pass, settings.remarks) == (password, ())


@pytest.mark.parametrize(("written", "password"), [("ab#cd", "ab"), ('"ab"', '"ab"')])
def test_a_value_that_is_likely_not_what_was_meant_gets_a_warning(read, written, password):
    settings = read(f"default_pass = {written}")
    assert (settings.default_pass, remarks(settings)) == (password, {"default_pass": "warning"})


def test_later_files_win_and_variables_and_flags_beat_them_all(read, home):
    for name, seconds in {"20-b.conf": 2, "10-a.conf": 1, "30.conf~": 3, ".40.conf": 4}.items():
        (home / "conf.d" / name).write_text(f"heartbeat = {seconds}")
    text = "heartbeat = 9\ndefault_user = a\ndefault_pass = a\ndefault_vhost = a"
    variables = {f"RABBITMQ_DEFAULT_{each}": "b" for each in ("USER", "PASS", "VHOST")}
    settings = read(text, {"default_vhost": "d"}, LEVERET_DEFAULT_USER="c", **variables)
    assert settings.amqp_terms.heartbeat_s == 2
    assert (settings.default_user, settings.default_pass, settings.default_vhost) == tuple("cbd")
    assert load({}, {}, home).default_user == "a"
    assert load({}, {}, home / "conf.d").default_user == "guest"
    assert load({}, {}, home / "conf.d/10-a.conf").amqp_terms.heartbeat_s == 1
    assert load({}, variables).default_vhost == "b"


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("hartbeat = 10", "'hartbeat' is no key of rabbitmq.conf; did you mean heartbeat?"),
        ("tcp_listen_options.backlgo = 1", "did you mean tcp_listen_options.backlog?"),
        ("default_users.a.pasword = hush", "did you mean default_users.NAME.password?"),
        ('data_dir = "d"', "Leveret's TOML file"),
        ("default_pass hush", "expected `key = value`"),
        ("default_pass = #hush", "has no value"),
        ("default_pass = encrypted:hush", "cannot decrypt"),
        ("default_pass = $(UNSET)", "needs the variable UNSET"),
        ("default_pass = $(default_user)\ndefault_user = $(default_pass)", "refer to each other"),
        ("include rabbitmq.conf", "files include each other"),
        ("heartbeat = 30s", "heartbeat '30s' is not valid"),
        ('heartbeat = "30"', "only single quotes enclose a value"),
        ("frame_max = 100", "at least 4096"),
        ("vm_memory_high_watermark.relative = 0,5", "with a point"),
        ("vm_memory_high_watermark.relative = 50", "from 0 to 1"),
        ("default_limits.vhosts.a.pattern = (", "invalid pattern"),
        ("default_policies.operator.a.queue_pattern = q", "needs at least one key"),
        ("load_definitions = absent.json", "which does not exist"),
        ("definitions.import_backend = https", "expected local_filesystem"),
        ("listeners.ssl.default = 5671", "needs ssl_options.certfile"),
        ("management.ssl.port = 15671", "needs management.ssl.certfile"),
        (f"ssl_options.verify = verify_peer\n{TLS}", "needs ssl_options.cacertfile"),
        (f"ssl_options.fail_if_no_peer_cert = true\n{TLS}", "needs ssl_options.verify"),
        ("ssl_options.versions.1 = tlsv1.1", "leaves neither TLS 1.3 nor 1.2"),
        ("ssl_options.crl_check = peer", "needs ssl_options.crl_sources.1 = dir"),
        ("auth_backends.1 = kerberos", "has the backends internal, oauth2, ldap, http"),
        ("auth_backends.1.authz = http", "needs auth_backends.1.authn"),
        ("auth_mechanisms.1 = RABBIT-CR-DEMO", "no way to log in"),
        ("auth_oauth2.scope_pattern_syntax = regex", "cannot be obeyed"),
        ("credential_validator.min_length = 30", "no rules for passwords"),
        ("cluster_formation.peer_discovery_backend = k8s", "must be classic_config or dns"),
        ("cluster_formation.peer_discovery_backend = dns", "needs cluster_formation.dns.hostname"),
        ("cluster_formation.classic_config.nodes.1 = hare", "such as rabbit@host"),
    ],
)
def test_a_line_that_cannot_be_obeyed_stops_the_start_and_is_named(read, written, cause):
    with pytest.raises(FatalError) as caught:
        read(f"cluster_name = '''two\nlines'''\n{written}")
    message = str(caught.value)
    assert "rabbitmq.conf, line 3: " in message and cause in message and "hush" not in message


def test_keys_without_effect_are_logged_together_unless_they_ask_for_what_is_done(read):
    settings = read(
        "raft.wal_max_size_bytes = 1\ntcp_listen_options.backlog = 9\nnode_tags.a = b\n"
        "auth_backends.1 = internal\nlog.syslog = false\nmax_message_size = 536870912"
    )
    assert [(each.level, len(each.settings)) for each in settings.remarks] == [
        ("info", 2),
        ("warning", 1),
        ("warning", 1),
    ]
    assert settings.remarks[0].settings[1].endswith("rabbitmq.conf, line 2)")
    assert settings.max_message_bytes == 128 * MIB


def test_no_key_is_both_obeyed_and_unobeyed():
    assert reader.PARSERS.keys() & reader.UNOBEYED.keys() == set()


def test_the_manual_names_every_family_of_obeyed_keys():
    page = (DOCS / "rabbitmq-conf.md").read_text()
    assert {key for key in reader.PARSERS if f"`{key.partition('.')[0]}" not in page} == set()


def test_each_listener_is_opened_where_it_is_asked_for(read):
    text = "listeners.tcp.a = 10.0.0.1:5673\nlisteners.tcp.b = ::1:5674\nmanagement.tcp.port = 80"
    assert ports(read(text, {"bind": "0.0.0.0"})) == {
        "amqp_port": ["10.0.0.1:5673", "[::1]:5674"],
        "stream_port": ["10.0.0.1:5552", "[::1]:5552"],
        "http_port": ["0.0.0.0:80"],
        "cluster_port": ["0.0.0.0:25672"],
    }
    assert ports(read(text, {"amqp_port": "1"}))["amqp_port"] == ["10.0.0.1:1", "[::1]:1"]
    both = "listeners.tcp.1 = 0.0.0.0:5672\nlisteners.tcp.2 = :::5672"
    assert ports(read(both))["amqp_port"] == ["[::]:5672"]
    assert ports(read("prometheus.tcp.listener = ::1:9"))["prometheus_port"] == ["[::1]:9"]
    assert "prometheus_port" not in ports(read("prometheus.tcp.listener = none"))
    assert read(RABBITMQ_NODE_PORT="5999").amqp_port == 5999


def test_a_file_for_tls_alone_leaves_no_plain_port_and_no_other_tls_port(read, home):
    settings = read(f"{TLS}listeners.tcp = none\nmanagement.ssl.certfile = web.pem")
    assert list(ports(settings)) == ["amqps_port", "https_port", "cluster_port"]
    assert settings.http_tls["https_port"][:2] == (home / "web.pem", home / "web.pem")
    assert settings.stream_address(False) is settings.stream_address(True) is None


def test_clients_are_verified_and_may_log_in_by_certificate_only_if_the_file_says_so(read, home):
    trusting = f"{TLS}ssl_options.cacertfile = ca.pem\n"
    assert read(trusting).tls_ca is None
    settings = read(f"{trusting}ssl_options.verify = verify_peer\nssl_options.versions.1 = tlsv1.3")
    assert (settings.tls_ca, settings.tls_client_certs) == (home / "ca.pem", "required")
    assert settings.tls_rules.lowest_version == ssl.TLSVersion.TLSv1_3
    assert "EXTERNAL" not in settings.amqp_terms.mechanisms + settings.stream_terms.mechanisms
    assert read(f"{trusting}auth_mechanisms.1 = EXTERNAL").amqp_terms.mechanisms == ("EXTERNAL",)


def test_units_are_rabbitmqs(read):
    policy = "default_policies.operator.p\\.1"
    settings = read(
        "frame_max = 64KB\nvm_memory_high_watermark.absolute = 2GB\n"
        "disk_free_limit.relative = 1.5\n"
        "total_memory_available_override_value = 1Gi\nvm_memory_high_watermark.relative = 0.1\n"
        f"{policy}.message_ttl = 1h30m\n{policy}.max_length_bytes = 1MB"
    )
    assert settings.amqp_terms.frame_max == 65_536
    assert (settings.memory_limit_bytes, settings.disk_free_limit_bytes) == (2 * 10**9, 1536 * MIB)
    [(_, record)] = settings.vhost_defaults.policies
    assert record.name == "p.1"
    assert decode_table(record.definition) == {"message-ttl": 5_400_000, "max-length-bytes": MIB}


@pytest.mark.parametrize(
    "key", ["load_definitions", "management.load_definitions", "definitions.local.path"]
)
def test_definitions_are_found_under_each_spelling_and_must_be_json(read, home, key):
    (home / "d.json").write_text("{}")
    assert read(f"{key} = d.json").definition_files == (home / "d.json",)
    (home / "d.json").write_text("{\n,}")
    with pytest.raises(FatalError, match=r"d\.json are not valid JSON: .* line 2"):
        read(f"{key} = d.json")


def test_a_listed_node_finds_its_name_and_takes_the_cookie_for_its_secret(read, home):
    (home / ".erlang.cookie").write_text("CRUMBS\n")
    settings = read(NODES, {"bind": "0.0.0.0"}, HOME=str(home))
    assert (settings.name, settings.cluster_secret) == ("rabbit@hare.example", "CRUMBS")
    assert settings.peers["rabbit@doe.example"] == Address("doe.example", 25672)
    secrets = {"RABBITMQ_ERLANG_COOKIE": "a", "LEVERET_CLUSTER_SECRET": "b"}
    unlisted = read(NODES, RABBITMQ_NODENAME="rabbit@buck", **secrets)
    assert (len(unlisted.peers), unlisted.address.host, unlisted.cluster_secret) == (2, "buck", "b")
    assert list(read(NODES, {"name": "a", "peers": "a=localhost:1"}).peers) == ["a"]
    with pytest.raises(FatalError, match="several nodes need a shared secret"):
        read(NODES)


def test_discovery_by_dns_names_the_node_as_rabbitmq_does(read):
    text = "cluster_formation.peer_discovery_backend = dns\ncluster_formation.dns.hostname = all"
    settings = read(text, RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+S 2 -setcookie crumbs")
    assert (settings.name, settings.peers_hostname) == ("rabbit@hare", "all")
    assert (settings.address.host, settings.cluster_secret) == ("hare", "crumbs")


def test_a_data_directory_keeps_its_name_when_the_hosts_changes(read, tmp_path):
    with closing(DataDirectory.open(LocalDisk(), tmp_path / "data")) as directory:
        save_identity(directory, NodeIdentity("rabbit@gone", 1))
    (tmp_path / "mnesia").mkdir()
    flags = {"data_dir": str(tmp_path / "data")}
    assert load(flags, {}).name == "rabbit@gone"
    assert read("", flags, RABBITMQ_NODENAME="rabbit").name == "rabbit@gone"
    assert "their messages are not read" in read("", flags).remarks[0].event


def test_the_images_defaults_rank_below_the_file(read):
    usual = read(LEVERET_RABBITMQ_IMAGE_DEFAULTS="true")
    assert (usual.name, usual.loopback_users) == ("rabbit@hare", ())
    strict = read("loopback_users.guest = true", LEVERET_RABBITMQ_IMAGE_DEFAULTS="true")
    assert strict.loopback_users == ("guest",)


def test_the_log_goes_to_a_file_only_if_one_is_named(read, home):
    settings = read(
        "log.dir = logs\nlog.file = r.log\nlog.console = false\nlog.default.level = notice\n"
        "log.file.formatter = json\nlog.file.rotation.date = $D3\nlog.file.rotation.count = 5"
    )
    assert settings.log_outputs.file == LogFile(home / "logs/r.log", "info", True, 0, 3, 5)
    assert not settings.log_outputs.has_console
    assert read("log.console = false").log_outputs.has_console


def test_the_list_of_plugins_opens_and_closes_ports(read, home):
    (home / "enabled_plugins").write_text(
        "% Ours.\r\n[rabbitmq_prometheus,\n 'rabbitmq_sharding'].\n"
    )
    settings = read("management.tcp.port = 80")
    assert list(ports(settings)) == ["amqp_port", "prometheus_port", "cluster_port"]
    assert remarks(settings)["rabbitmq_sharding"] == "warning"
    assert read(flags={"http_port": "81"}).http_port == 81
    (home / "enabled_plugins").write_text("[rabbitmq_stream_management].")
    assert list(ports(read())) == ["amqp_port", "stream_port", "http_port", "cluster_port"]
    assert "rabbitmq_stream_management" in installation.enabled_plugins(
        {"LEVERET_CONFIG": str(home)}
    )


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("enabled_plugins", "rabbitmq_management", "should read like"),
        ("enabled_plugins", "[rabbitmq_trust_store].", "only by their CA"),
        ("advanced.config", "[{rabbit, [{auth_backends, [x]}]}].", "holds Erlang terms"),
        ("rabbitmq-env.conf", "# Ours.\nNODENAME=r@$(hostname)", "line 2: only NAME=value"),
        ("rabbitmq-env.conf", "SSL_VERIFY=verify_peer", "RABBITMQ_SSL_VERIFY is not read"),
        ("rabbitmq-env.conf", "SERVER_START_ARGS='-rabbit tcp_listeners []'", "tcp_listeners"),
    ],
)
def test_the_other_files_stop_the_start_if_they_cannot_be_obeyed(read, home, file, text, cause):
    (home / file).write_text(text)
    with pytest.raises(FatalError, match=cause):
        read()


def test_the_other_files_are_obeyed_in_their_common_uses(read, home):
    (home / "advanced.config").write_text("[\n {rabbit, [\n  {consumer_timeout, undefined}]}].")
    (home / "rabbitmq-env.conf").write_text("export NODENAME='bunny@burrow' # Ours.")
    settings = read(RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="-rabbit channel_max 9 -rabbit log [x]")
    assert (settings.name, settings.amqp_terms.channel_max) == ("bunny@burrow", 9)
    assert settings.consumer_timeout_s > 10**8 and remarks(settings) == {"log": "warning"}


def test_each_pair_of_an_erlang_flag_is_read_for_its_own_application(read):
    flags = (
        "+S 2 -rabbit log_levels [{connection, error}] disk_free_limit 2147483648 -kernel a b "
        '-rabbitmq_stream advertised_host <<"localhost">> heartbeat 7 '
        '-rabbitmq_management path_prefix "/rabbit"'
    )
    settings = read(RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=flags)
    assert settings.disk_free_limit_bytes == 1 << 31 and settings.http_site.path_prefix == "/rabbit"
    assert settings.stream_advertised_host == "localhost"
    assert (settings.stream_terms.heartbeat_s, settings.amqp_terms.heartbeat_s) == (7, 60)
    assert remarks(settings) == {"log_levels": "warning"}
    for text in ("-rabbit heartbeat 5 default_pass sesame", "-rabbit default_pass open sesame"):
        with pytest.raises(FatalError, match="ERL_ARGS") as refusal:
            read(RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=text)
        assert "sesame" not in str(refusal.value)


def test_keys_that_would_weaken_queues_or_passwords_get_a_warning_instead(read):
    size, hashing = "quorum_queue.initial_cluster_size", "password_hashing_module"
    settings = read(f"{size} = 1\n{hashing} = rabbit_password_hashing_md5")
    assert (settings.quorum_voters, settings.password_hashing) == (3, "sha256")
    assert remarks(settings) == {size: "warning", hashing: "warning"}
