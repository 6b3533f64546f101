"""The LDAP backend against a real slapd."""

import socket
from dataclasses import replace

import pytest
import structlog
import trio

from broker.auth.credentials import (
    BackendError,
    CertificateCredentials,
    LoginError,
    Origin,
    PasswordCredentials,
)
from broker.auth.ldap.backend import LdapBackend
from broker.auth.options import ClientTls, LdapAccount, LdapAddress, LdapOptions
from broker.auth.rights import ResourceQuestion
from tests.broker.auth.slapd import (
    GROUPS,
    ODD_NAME,
    PEOPLE,
    PORT,
    READER,
    TLS_PORT,
    password_of,
    slapd,
)
from tests.broker.auth.support import example, serving
from tests.broker.cli.support import leveret
from tests.contract.own_nodes import answer, http, session
from tests.contract.wire import declare, drain, publish, refused

ACCOUNT = LdapAccount(READER, b"hush")
BY_PATTERN = {"user_dn": f"uid=${{username}},{PEOPLE}"}
BY_SEARCH = {
    "lookup_base": PEOPLE,
    "lookup_attribute": "uid",
    "lookup_account": ACCOUNT,
    "query_account": ACCOUNT,
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with slapd(tmp_path_factory.mktemp("slapd")) as running:
        yield running


@pytest.fixture
def ldap(directory):
    """ldap(**options) makes a backend."""
    servers = (LdapAddress(directory.host, PORT, False),)
    usual = LdapOptions(servers, tls=ClientTls(directory.ca_file), group_base=GROUPS)
    return lambda **options: LdapBackend(replace(usual, **options), structlog.get_logger())


async def log_in(backend, name, password=None):
    password = password_of(name) if password is None else password
    return await backend.log_in(PasswordCredentials(name, password.encode()), Origin())


@pytest.mark.parametrize("way", [BY_PATTERN, BY_SEARCH], ids=["bind", "search"])
async def test_only_a_users_own_name_and_password_log_in(ldap, way):
    bakers = f'[{{management, {{in_group, "cn=bakers,{GROUPS}"}}}}]'
    backend = ldap(**way, tag_queries=bakers)
    for name, tags in [("ann", ("management",)), ("bob", ()), (ODD_NAME, ("management",))]:
        assert (await log_in(backend, name))[:2] == (name, tags)
    texts = ["", "nobody", "an*", "ann)(uid=ann", r"\61nn", "ann\0", f"ann,{PEOPLE}"]
    attempts = [("ann", ""), ("ann", "wrong"), *((text, password_of("ann")) for text in texts)]
    for attempt in attempts:
        with pytest.raises(LoginError) as caught:
            await log_in(backend, *attempt)
        assert not isinstance(caught.value, BackendError), attempt


async def test_an_ambiguous_name_and_a_wrong_service_password_are_explained(ldap):
    with pytest.raises(LoginError, match="4 entries have that sn"):
        await log_in(ldap(**BY_SEARCH | {"lookup_attribute": "sn"}), "Smith", password_of("ann"))
    wrong = BY_SEARCH | {"lookup_account": LdapAccount(READER, b"wrong")}
    with pytest.raises(BackendError, match=f"refused the bind of {READER}"):
        await log_in(ldap(**wrong), "ann")


async def test_a_certificates_name_must_be_in_the_directory(ldap):
    backend = ldap(**BY_SEARCH)
    assert (await backend.log_in(CertificateCredentials("ann"), Origin())).name == "ann"
    with pytest.raises(LoginError, match="0 entries"):
        await backend.log_in(CertificateCredentials("nobody"), Origin())


@pytest.mark.parametrize(
    ("query", "allowed"),
    [
        ('{in_group, "cn=bakers,GROUPS"}', ["ann"]),
        ('{in_group, "cn=staff,GROUPS"}', []),
        ('{in_group_nested, "CN=Staff, GROUPS"}', ["ann", "bob"]),
        ('{in_group_nested, "cn=owners,GROUPS", "member", onelevel}', ["eve"]),
        ('{in_group, "cn=${name},GROUPS"}', ["bob"]),
        ("{'not', {in_group, \"cn=bakers,GROUPS\"}}", ["bob", "eve"]),
        ("{'not', {in_group, \"cn=misspelt,GROUPS\"}}", []),
        ('{\'or\', [{exists, "cn=no,GROUPS"}, {equals, "${username}", "eve"}]}', ["eve"]),
        (
            '{\'and\', [{exists, "cn=crew,GROUPS"}, {match, "${username}", "^[ab]"}]}',
            ["ann", "bob"],
        ),
        ('{equals, {attribute, "${user_dn}", "cn"}, {string, "bob"}}', ["bob"]),
        ("{for, [{permission, write, {constant, true}}]}", []),
        ("{for, [{resource, queue, {constant, true}}]}", ["ann", "bob", "eve"]),
    ],
)
async def test_each_form_of_query(ldap, query, allowed):
    backend = ldap(**BY_PATTERN, resource_query=query.replace("GROUPS", GROUPS))
    question = ResourceQuestion("/", "read", "queue", "drivers")
    users = [await log_in(backend, name) for name in ("ann", "bob", "eve")]
    assert [user.name for user in users if await user.rights.ask(question)] == allowed


async def test_a_users_name_is_plain_text_in_a_pattern(ldap):
    query = '{match, "${name}", "^${username}-"}'
    user = await log_in(ldap(**BY_SEARCH, resource_query=query), ODD_NAME)
    questions = [
        ResourceQuestion("/", "read", "queue", q) for q in (f"{ODD_NAME}-1", "o'neil, j-1")
    ]
    assert [user.rights.decide(each) for each in questions] == [True, False]


@pytest.mark.parametrize("uses_starttls", [False, True])
async def test_tls_checks_the_servers_certificate_and_name(ldap, directory, uses_starttls):
    def secured(host, **options):
        address = LdapAddress(host, PORT if uses_starttls else TLS_PORT, not uses_starttls)
        return ldap(**BY_PATTERN, servers=(address,), uses_starttls=uses_starttls, **options)

    await log_in(secured(directory.host), "ann")
    for backend in (secured(directory.host, tls=ClientTls()), secured(directory.other_host)):
        with pytest.raises(BackendError, match="certificate verify failed"):
            await log_in(backend, "ann")


async def test_servers_that_are_closed_or_silent_are_passed_over(ldap, directory):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        bad = [LdapAddress(*each.getsockname(), False) for each in (closed, silent)]
        servers = *bad, LdapAddress(directory.host, PORT, False)
        backend = ldap(**BY_PATTERN, servers=servers, timeout_s=2)
        for name in ("ann", "bob"):
            await log_in(backend, name)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):  # The second login went straight to the good one.
            silent.accept()
        with pytest.raises(BackendError, match=r"refused.*did not answer within 0\.2 s"):
            await log_in(ldap(**BY_PATTERN, servers=tuple(bad), timeout_s=0.2), "ann")


async def test_parallel_logins_do_not_mix_up_their_binds(ldap):
    backend, results = ldap(**BY_SEARCH), []

    async def attempt(name, password):
        try:
            results.append(((await log_in(backend, name, password)).name, password))
        except LoginError:
            results.append(None)

    async with trio.open_nursery() as nursery:
        for name in ["ann", "bob"] * 15:
            nursery.start_soon(attempt, name, password_of("ann"))
    assert results.count(None) == results.count(("ann", password_of("ann"))) == 15


def test_the_manuals_example_on_a_node_with_workers(directory, tmp_path):
    addresses = {
        "ldap1.example": f"{directory.other_host}:{TLS_PORT}",
        "ldap2.example": f"{directory.host}:{TLS_PORT}",
        "ldap-ca.pem": directory.ca_file,
    }
    config, ann = example("ldap.toml", tmp_path, addresses), ("ann", password_of("ann"))
    with serving(config, LEVERET_LDAP_BIND_PASSWORD="hush", LEVERET_WORKERS="2") as node:
        with session(node, *ann) as channel:
            publish(channel, declare(channel, "orders"), b"bread")
        with session(node, "bob", password_of("bob")) as channel:
            assert drain(channel, "orders") == [b"bread"]
            with refused(403):
                publish(channel, "orders", b"cake")
        assert (answer(node, "eve", password_of("eve")), answer(node, "ann", "")) == (530, 403)
        assert http(node, "GET", "queues", auth=tuple(map(str.encode, ann))).ok
        tried = "ctl", "--url", node.http_url, "authenticate_user", "ann", "--queue", "orders"
        assert leveret(*tried, stdin=ann[1]).stdout.splitlines() == [
            "User: ann",
            "Login checked by: ldap",
            "Rights given by: ldap",
            "Tags: management",
            "Vhosts: /",
            f"Rule: The LDAP queries are run for uid=ann,{PEOPLE}.",
            "Rights to queue orders: configure, write, read",
        ]
        assert "ldap: invalid credentials" in leveret(*tried, stdin="wrong").stderr
        assert "hush" not in node.log() and "ssword" not in node.log().replace("the password", "")
