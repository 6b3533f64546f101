"""Which tokens log in, and what they allow."""

import hmac
import json

import jwt
import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from broker.auth.oauth2.keys import read_key_file
from broker.auth.oauth2.provider import FETCH_PAUSE_S, KEYS_LIFE_S
from broker.auth.oauth2.scopes import ScopeRights, scopes_in
from broker.auth.options import ProviderOptions, ResourceServer
from broker.auth.rights import ResourceQuestion, TopicQuestion, VHostQuestion
from broker.model.errors import FatalError
from chaos.sim.story import story
from tests.broker.auth.servers import claims, rsa_key
from tests.broker.auth.support import rights, trial
from tests.broker.diagnosis.support import kinds, the_finding
from tests.broker.http.support import start

CHAIN = {"auth_backends": ("internal", "oauth2")}


def pem_of(key):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def signed(key, algorithm, kid):
    return jwt.encode(claims(exp=None), key, algorithm, {"kid": kid})


async def logs_in(api, token):
    return isinstance(await trial(api, "", token), dict)


@story()
async def test_the_key_and_the_settings_choose_the_algorithm(cluster, tmp_path):
    rsa, curve = rsa_key(), ec.generate_private_key(ec.SECP256R1())
    edwards, secret = ed25519.Ed25519PrivateKey.generate(), b"s" * 32
    for name, key in {"rsa": rsa, "curve": curve, "edwards": edwards}.items():
        (tmp_path / f"{name}.pem").write_bytes(pem_of(key))
    shared = {"kty": "oct", "alg": "HS256", "k": base64url_encode(secret).decode()}
    (tmp_path / "shared.json").write_text(json.dumps(shared), encoding="utf-8-sig")
    [api] = await start(
        cluster,
        **CHAIN,
        oauth2_audience="broker",
        oauth2_signing_keys=tmp_path,
        oauth2_algorithms=("RS256", "ES256", "EdDSA", "HS256"),
    )
    keys = [(rsa, "RS256", "rsa"), (curve, "ES256", "curve"), (edwards, "EdDSA", "edwards")]
    for key in [*keys, (secret, "HS256", "shared")]:
        assert await logs_in(api, signed(*key) + "\r\n"), key
    content = signed(secret, "HS256", "rsa").rpartition(".")[0].encode()
    by_public_key = base64url_encode(hmac.digest(pem_of(rsa), content, "sha256"))
    for token in [
        signed(rsa, "PS256", "rsa"),
        signed(rsa, "RS256", "curve"),
        signed(None, "none", "rsa"),
        (content + b"." + by_public_key).decode(),
    ]:
        assert "algorithm is not allowed" in await trial(api, "", token)


@pytest.mark.parametrize(
    "text", ["", "hush", '{"kty": "oct", "k": ""}', '{"kty": "oct", "k": "hush", "alg": "RS256"}']
)
def test_a_file_without_a_usable_key_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "key").write_text(text)
    with pytest.raises(FatalError, match="key is no key for signatures") as caught:
        read_key_file(tmp_path / "key")
    assert "hush" not in str(caught.value)


@story()
async def test_odd_claims_are_refused_with_their_cause(cluster, issuer):
    strict = {"oauth2_verify_issuer": True, "oauth2_require_expiry": True}
    [api] = await start(cluster, **CHAIN, **issuer.settings, **strict)
    assert await logs_in(api, issuer.token())
    for number, (changes, cause) in enumerate(
        [
            ({"exp": None}, "no exp claim"),
            ({"exp": "soon"}, "exp claim is not a time"),
            ({"exp": True}, "exp claim is not a time"),
            ({"exp": float("nan")}, "exp claim is not a time"),
            ({"life_s": -1}, "the token expired"),
            ({"nbf": 4e9}, "is valid only in"),
            ({"iss": "https://other.example"}, "issuer is not"),
            ({"aud": {"broker": 1}}, "audience must include"),
            ({"sub": "n" * 256}, "over 255 characters"),
            ({"scope": [f"broker.read:*/{n}" for n in range(2049)]}, "over 2048 scopes"),
            ({"padding": "p" * 70_000}, "over 65536 bytes"),
        ]
    ):
        assert cause in await trial(api, "", issuer.token(**{"sub": f"u{number}", **changes}))


@story()
async def test_prefix_aliases_and_further_claims_give_scopes(cluster, issuer):
    [api] = await start(
        cluster,
        **CHAIN,
        **issuer.settings,
        oauth2_scope_prefix="api://",
        oauth2_scope_claims=("realm_access.roles", "https://example.com/roles"),
        oauth2_scope_aliases=(("baker", "api://tag:management api://read:*/bread"),),
    )
    more = {"realm_access": {"roles": ["baker"]}, "https://example.com/roles": "api://write:*/jam"}
    token = issuer.token("api://configure:%2F/jam", "broker.read:*/*", **more)
    assert await rights(api, "", token, "bread", "jam") == [["read"], ["configure", "write"]]
    assert (await trial(api, "", token))["tags"] == ["management"]


@pytest.mark.parametrize(
    ("scope", "question", "is_granted"),
    [
        ("read:a%2Fb/*", VHostQuestion("a/b"), True),
        ("tag:administrator", VHostQuestion("/"), False),
        ("read:*/a%2Ab", ResourceQuestion("/", "read", "queue", "a*b"), True),
        ("read:*/a%2Ab", ResourceQuestion("/", "read", "queue", "aab"), False),
        ("read:*/ab*ba", ResourceQuestion("/", "read", "queue", "aba"), False),
        ("read:*/*a*b*", ResourceQuestion("/", "read", "queue", "ba"), False),
        ("read:*/{sub}-*", ResourceQuestion("/", "read", "queue", "a*-1"), True),
        ("read:*/{sub}-*", ResourceQuestion("/", "read", "queue", "ann-1"), False),
        ("read:*/{missing}*", ResourceQuestion("/", "read", "queue", "{missing}"), False),
        ("write:*/x/{vhost}.*", TopicQuestion("eu", "write", "x", "eu.fr"), True),
        ("write:*/x/{vhost}.*", TopicQuestion("us", "write", "x", "eu.fr"), False),
        ("write:*/x", TopicQuestion("/", "write", "x", "key"), False),
    ],
)
def test_the_grammar_of_scopes(scope, question, is_granted):
    assert ScopeRights([scope], {"sub": "a*"}).decide(question) is is_granted


@story()
async def test_unknown_key_ids_cannot_flood_the_issuer(cluster, issuer):
    [api] = await start(cluster, **CHAIN, **issuer.settings)
    key = ec.generate_private_key(ec.SECP256R1())

    async def try_unknown_keys(client):
        for number in range(10):
            token = jwt.encode(claims(sub=f"{client}.{number}"), key, "ES256", {"kid": f"{number}"})
            assert "key is unknown" in await trial(api, "", token)
            await trio.sleep(2)

    began_s = trio.current_time()
    async with trio.open_nursery() as nursery:
        for client in range(10):
            nursery.start_soon(try_unknown_keys, client)
    assert 1 < issuer.fetches <= 1 + (trio.current_time() - began_s) / FETCH_PAUSE_S < 7
    await trio.sleep(FETCH_PAUSE_S)
    assert await logs_in(api, issuer.token(kid=issuer.add_key()))


@story()
async def test_known_keys_serve_while_the_issuer_hangs_or_talks_nonsense(cluster, issuer):
    [api] = await start(cluster, **CHAIN, **issuer.settings)
    assert await logs_in(api, issuer.token())
    new_key = issuer.add_key()
    for delay_s, override, cause in [
        (1000, None, "did not answer within 5 s"),
        (0, (500, ""), "status 500"),
        (0, (200, "<html>"), "is not a JSON object"),
        (0, (200, '{"jwks_uri": "http://keys.example"}'), "no https URL as jwks_uri"),
        (0, (200, json.dumps({"jwks_uri": issuer.url, "keys": 1})), "no list of keys"),
    ]:
        issuer.delay_s, issuer.override = delay_s, override
        await trio.sleep(KEYS_LIFE_S + 1)
        with trio.fail_after(1):
            assert await logs_in(api, issuer.token())
        with trio.fail_after(6):
            assert cause in await trial(api, "", issuer.token(kid=new_key))
        assert cause in (await the_finding(api, "login_backend_down"))["why"]
    issuer.override = None
    await trio.sleep(FETCH_PAUSE_S)
    assert await logs_in(api, issuer.token(kid=new_key))
    assert "login_backend_down" not in await kinds(api)


@story()
async def test_a_token_can_prove_the_user_whose_rights_are_internal(cluster, issuer):
    [api] = await start(cluster, auth_backends=("internal", "oauth2+internal"), **issuer.settings)
    await api.add_user("ann", "monitoring", configure="", write="")
    assert await rights(api, "", issuer.token(sub="ann"), "q") == [["read"]]
    assert "no internal user of that name" in await trial(api, "", issuer.token(sub="bob"))


@story()
async def test_the_api_can_take_only_tokens(cluster, issuer):
    [api] = await start(cluster, **CHAIN, **issuer.settings, api_tokens_only=True)
    assert "only bearer tokens" in (await api("GET", "whoami")).reason
    bearer = {"authorization": f"bearer {issuer.token('broker.tag:management')}"}
    assert (await api.get("whoami", auth=None, headers=bearer))["name"] == "someone"
    await cluster.nodes[0].declare("passwords-still-work-here")


@story()
async def test_a_key_id_that_is_no_text_is_refused(cluster, issuer):
    [api] = await start(cluster, **CHAIN, **issuer.settings)
    header = base64url_encode(b'{"alg": "RS256", "kid": [1]}').decode()
    assert "no signed JWT" in await trial(api, "", f"{header}.{issuer.token().partition('.')[2]}")


@pytest.mark.parametrize("space", ["\t", "\n", "\u00a0", "\u2003"])
def test_only_a_plain_space_separates_scopes(space):
    """To the provider, this is one scope or role with an odd name."""
    claims = {"scope": f"broker.tag:management  team{space}broker.tag:administrator"}
    assert scopes_in(claims, ResourceServer("broker", ProviderOptions())) == ["tag:management"]


def test_lists_within_lists_are_not_searched_for_scopes():
    nested = [{"permissions": {"scopes": "broker.tag:management"}}]
    server = ResourceServer("broker", ProviderOptions())
    assert scopes_in({"authorization": nested}, server) == ["tag:management"]
    for _ in range(2000):
        nested = [nested]
    assert scopes_in({"authorization": nested}, server) == []


@story()
async def test_a_listing_matches_a_tokens_scopes_once_for_each_vhost(cluster, issuer, monkeypatch):
    """With many scopes that takes milliseconds, so it must happen where the work is paced."""
    [api] = await start(cluster, **CHAIN, **issuer.settings)
    await api.ok("PUT", "vhosts/private")
    asked, decide = [], ScopeRights.decide
    monkeypatch.setattr(ScopeRights, "decide", lambda its, q: asked.append(q) or decide(its, q))
    login = "", issuer.token("broker.tag:management", "broker.read:%2F/*")
    assert [each["name"] for each in await api.get("vhosts", auth=login)] == ["/"]
    assert asked == [VHostQuestion("/"), VHostQuestion("private")]
