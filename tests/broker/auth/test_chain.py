"""The order of the backends, the cache, and what a failing backend does to everybody else."""

import json

import pytest
import trio

from broker.auth.cache import CACHE_BYTES, AnswerCache
from broker.auth.credentials import LoginError, Origin, PasswordCredentials, Principal
from broker.auth.options import CacheOptions, LdapAddress
from broker.auth.rights import AllRights
from broker.core.login_timer import RECHECK_S
from chaos.client import Login
from chaos.sim.clients import Publisher
from chaos.sim.cluster import LOGIN
from chaos.sim.story import story
from tests.broker.auth.support import rights, trial
from tests.broker.core.front_ends import Amqp091, Refused
from tests.broker.diagnosis.support import the_finding
from tests.broker.http.support import start

ANN = Login("ann", "ann's secret")


async def start_with(cluster, backend, *chain, **settings):
    backend.admit(*ANN, "allow management")
    chain = chain or ("internal", "http")
    return (await start(cluster, auth_backends=chain, **backend.settings, **settings))[0]


@pytest.mark.parametrize("chain", [("internal", "http"), ("http", "internal")], ids=",".join)
@story()
async def test_a_hung_backend_refuses_in_time_and_holds_up_no_internal_user(
    cluster, backend, chain
):
    api = await start_with(cluster, backend, *chain)
    backend.delay_s = 1000

    async def be_refused(user):
        with trio.fail_after(5.1):
            assert (await api("GET", "whoami", auth=(user, "secret"))).status == 401

    async with trio.open_nursery() as nursery:
        for number in range(30):
            nursery.start_soon(be_refused, f"user{number}")
        for most_s in (0.6, 0.01):  # The first finds out that the backend is slow.
            with trio.fail_after(most_s):
                await api.get("whoami")
    assert len(cluster.timeline.find("a login backend has failed")) == 1
    finding = await the_finding(api, "login_backend_down")
    assert backend.address in finding["what"] and "did not answer within 5 s" in finding["why"]
    backend.delay_s = 1
    await api.get("whoami", auth=ANN)
    await the_finding(api, "login_backend_slow")


@story()
async def test_only_allow_logs_in(cluster, backend):
    api = await start_with(cluster, backend)
    for override, cause in [
        ((500, "allow"), "status 500"),
        ((302, "allow"), "status 302"),
        ((200, ""), "neither allow nor deny"),
        ((200, "allowed"), "neither allow nor deny"),
        ((200, "deny because"), "denied it"),
    ]:
        backend.override = override
        assert cause in await trial(api, *ANN)
    backend.override = 200, "\ufeffALLOW monitoring\r\n"
    assert (await trial(api, *ANN))["tags"] == ["monitoring"]
    assert "the password is empty" in await trial(api, "ann", "")


@story()
async def test_one_backend_checks_the_login_and_another_gives_the_rights(cluster, backend):
    api = await start_with(cluster, backend, "internal", "http+internal")
    await api.add_user("ann", "policymaker", configure="", write="")
    found = await trial(api, *ANN)
    assert (found["login_backend"], found["rights_backend"]) == ("http", "internal")
    assert found["tags"] == ["management", "policymaker"]
    assert await rights(api, *ANN, "q") == [["read"]] and not backend.asked("resource", "ann")


@story()
async def test_the_api_can_have_a_chain_of_its_own(cluster, backend):
    api = await start_with(cluster, backend, api_auth_backends=("internal",))
    assert (await api("GET", "whoami", auth=ANN)).status == 401
    await Amqp091(cluster, ANN).declare("s")


@story()
async def test_guesses_at_a_backend_are_slowed_and_all_counted(cluster, backend):
    api = await start_with(cluster, backend)
    async with trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(lambda n=number: api("GET", "whoami", auth=("ann", f"guess{n}")))
    assert 0 < len(backend.asked("user", "ann")) < 70
    [counts] = await api.get("auth/attempts/n1")
    assert counts["auth_attempts_failed"] == cluster.nodes[0].parts.authenticator.failures == 100


@story()
async def test_the_cache_spares_the_backend_and_lets_no_other_password_in(cluster, backend):
    api = await start_with(cluster, backend, auth_cache=("http",), auth_cache_ttl_s=30)
    for _ in range(3):
        await Amqp091(cluster, ANN).declare("s")
    assert [len(backend.asked(kind, "ann")) for kind in ("user", "vhost", "resource")] == [1, 1, 1]
    assert "denied" in await trial(api, "ann", "wrong")
    backend.admit("ann", "wrong")
    assert (await trial(api, "ann", "wrong"))["name"] == "ann"  # No refusal was cached.
    await Amqp091(cluster, ANN).declare("s")
    await trio.sleep(30)
    with pytest.raises(Refused, match="403"):
        await Amqp091(cluster, ANN).declare("s")


@story()
async def test_a_cached_refusal_holds_but_a_failure_does_not(cluster, backend):
    api = await start_with(cluster, backend, auth_cache=("http",), auth_cache_refusals=True)
    assert "denied" in await trial(api, "bob", "secret")
    backend.admit("bob", "secret")
    assert "denied" in await trial(api, "bob", "secret")
    backend.delay_s = None
    assert "cannot be reached" in await trial(api, *ANN)
    backend.delay_s = 0
    assert (await trial(api, *ANN))["name"] == "ann"


async def test_the_cache_drops_its_oldest_answers_when_it_is_full():
    cache = AnswerCache(CacheOptions(), b"salt")
    for key in range(1000):
        cache.put(key, True, 10_000)
    assert CACHE_BYTES / 2 < cache.size_bytes <= CACHE_BYTES
    assert (cache.get(0), cache.get(999)) == (None, True)


@story()
async def test_a_publisher_asks_once_outlasts_an_outage_and_obeys_a_refusal(cluster, backend):
    await start_with(cluster, backend)
    await cluster.nodes[0].declare("q")

    async def publish(count):
        for _ in range(count):
            publisher.send("q", b"m")
        await publisher.confirmed()

    with pytest.raises(Refused, match="403"):
        async with Amqp091(cluster, ANN).connect() as client:
            publisher = await Publisher.on(client)
            await publish(100)
            await publish(100)
            assert len(backend.asked("resource", "ann")) == 1
            backend.delay_s = None
            await client.pause(RECHECK_S)
            await publish(1)
            backend.delay_s = 0
            backend.admit(*ANN, resource=lambda _: False)
            await client.pause(RECHECK_S)
            await publish(1)
    assert len(await cluster.nodes[0].drain("q")) == 201


@story()
async def test_the_api_shows_a_backends_user_only_the_vhosts_that_it_allows(cluster, backend):
    api = await start_with(cluster, backend)
    backend.admit(*ANN, "allow policymaker", vhost=lambda asked: asked["vhost"] != "private")
    for vhost in ("private", "shared"):
        await api.ok("PUT", f"vhosts/{vhost}")
    assert [each["name"] for each in await api.get("vhosts", auth=ANN)] == ["/", "shared"]
    for vhost, status in [("private", 400), ("shared", 201)]:
        ends = {"src-uri": f"amqp:///{vhost}", "src-queue": "a", "dest-uri": "amqp://"}
        body = {"value": ends | {"dest-queue": "b"}}
        assert (await api("PUT", "parameters/shovel/%2F/s", body, auth=ANN)).status == status


@story()
async def test_a_user_without_access_cannot_tell_whether_a_vhost_exists(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "vhosts/private")
    ann = await api.add_user("ann", "policymaker")
    for path in ("vhosts/{}", "queues/{}", "policies/{}/p"):
        real, missing = [await api("GET", path.format(v), auth=ann) for v in ("private", "absent")]
        assert real.status == missing.status == 401
        assert real.body.replace(b"private", b"absent") == missing.body
    assert (await api("GET", "vhosts/absent")).status == 404


@story()
async def test_no_secret_reaches_the_log_an_event_or_the_api(cluster, backend, issuer):
    api = await start_with(cluster, backend, "internal", "oauth2", "http", **issuer.settings)
    await api.ok("PUT", "queues/%2F/events")
    await api.ok("POST", "bindings/%2F/e/amq.rabbitmq.event/q/events", {"routing_key": "#"})
    good, expired = issuer.token(), issuer.token(life_s=-9)
    for login in [("", expired), (good, "hush"), ("ann", "hush")]:
        assert (await api("GET", "whoami", auth=login)).status == 401
    backend.override = 200, f"you sent {ANN.password}"
    shown = [await trial(api, *ANN), await trial(api, "", good), await trial(api, good, "")]
    async with Amqp091(cluster, Login(good[:200], good)).connect() as client:
        await client.pause(6)
        shown += [await api.get(path) for path in ("connections", "diagnosis", "audit")]
    get = {"count": 99, "ackmode": "ack_requeue_false", "encoding": "auto"}
    shown.append(await api.ok("POST", "queues/%2F/events/get", get))
    text = json.dumps(shown) + "".join(map(str, cluster.timeline.lines))
    assert "user.authentication.failure" in json.dumps(shown[-1]) and "login refused" in text
    for secret in (good[:60], good[-40:], expired[-40:], "hush", ANN.password, LOGIN.password):
        assert secret not in text


@story()
async def test_a_right_ends_when_the_service_answers_403(cluster, backend):
    await start_with(cluster, backend)
    with pytest.raises(Refused, match="320"):
        async with Amqp091(cluster, ANN).connect() as client:
            backend.override = 403, "Forbidden"
            await client.pause(RECHECK_S + 1)


@story()
async def test_a_key_is_checked_once_its_exchange_has_become_a_topic_exchange(cluster, issuer):
    [api] = await start(cluster, auth_backends=("internal", "oauth2"), **issuer.settings)
    await api.ok("PUT", "exchanges/%2F/x", {"type": "direct"})
    login = Login("", issuer.token("broker.write:*/x"))
    with pytest.raises(Refused, match="403"):
        async with Amqp091(cluster, login).connect() as client:
            publisher = await Publisher.on(client)
            publisher.send("key", b"allowed", exchange="x")
            await publisher.confirmed()
            await api.ok("DELETE", "exchanges/%2F/x")
            await api.ok("PUT", "exchanges/%2F/x", {"type": "topic"})
            publisher.send("key", b"refused", exchange="x")
            await publisher.confirmed()


@pytest.fixture
def directory_settings(monkeypatch):
    """For a directory that accepts the password "right" with any name."""

    async def log_in(_, credentials, origin):
        if credentials.password != b"right":
            raise LoginError("invalid credentials")
        return Principal(credentials.name, (), AllRights(), "ldap", "ldap", origin)

    monkeypatch.setattr("broker.auth.ldap.backend.LdapBackend.log_in", log_in)
    servers = (LdapAddress("127.0.0.1", 389, False),)
    return {"auth_backends": ("internal", "ldap"), "ldap_servers": servers}


@story()
async def test_a_loopback_user_stays_one_however_ldap_lets_it_be_spelt(cluster, directory_settings):
    await start(cluster, **directory_settings, loopback_users=("Root",))

    async def log_in(name, host):
        authenticate = cluster.nodes[0].parts.authenticator.authenticate
        return await authenticate(PasswordCredentials(name, b"right"), Origin(host), False)

    for name in ("Root", "root", " ROOT "):
        assert (await log_in(name, "127.0.0.1")).name == name
        with pytest.raises(LoginError, match="only from this machine"):
            await log_in(name, "192.0.2.1")
    assert (await log_in("ann", "192.0.2.1")).name == "ann"


@story()
async def test_a_token_given_as_an_ldap_user_name_is_not_logged(
    cluster, directory_settings, issuer
):
    [api] = await start(cluster, **directory_settings)
    token = issuer.token()
    shown = await trial(api, token, "wrong") + "".join(map(str, cluster.timeline.lines))
    assert "login refused" in shown and token[100:140].lower() not in shown.lower()
