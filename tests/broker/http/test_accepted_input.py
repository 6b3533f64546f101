"""Bodies and exports as RabbitMQ's and LavinMQ's users have them."""

import json

import bcrypt
import pytest
import trio

from broker.auth.passwords import PasswordChecker
from chaos.sim.story import story
from tests.broker.http.support import EVERYTHING, start
from tests.paths import SAMPLES

RYE = bcrypt.hashpw(b"rye", b"$2a$04$" + b"." * 22).decode()
LAVINMQ = json.loads((SAMPLES / "definitions" / "lavinmq.json").read_text())


def ignored(cluster):
    return [text for line in cluster.timeline.lines if "input ignored" in (text := str(line))]


async def can_log_in(api, name, password):
    return (await api("GET", "whoami", auth=(name, password))).status == 200


@story()
async def test_a_password_is_cleared_only_by_a_body_that_names_its_algorithm(cluster):
    [api] = await start(cluster)
    await api.add_user("ann", "management")
    await api.ok("PUT", "users/ann", {"tags": "monitoring"})
    assert await can_log_in(api, "ann", "secret")
    await api.ok("PUT", "users/ann", {"hashing_algorithm": "rabbit_password_hashing_sha512"})
    await api.ok("PUT", "users/new", {"tags": "management"})
    for name in ("ann", "new"):
        assert not await can_log_in(api, name, "secret") and not await can_log_in(api, name, "")
    assert (await api.get("users/ann"))["tags"] == ["monitoring"]


@story()
async def test_a_new_user_comes_with_limits_and_permissions_or_not_at_all(cluster):
    [api] = await start(cluster)
    body = {"administrator": True, "limits": {"max-channels": 2**63 - 1}}
    refused = await api("PUT", "users/ann", body | {"permissions": {"nowhere": EVERYTHING}})
    assert "nowhere" in refused.reason and (await api("GET", "users/ann")).status == 404
    assert (await api("PUT", "users/ann", body | {"permissions": {"/": EVERYTHING}})).status == 201
    ann = await api.get("users/ann")
    assert (ann["tags"], ann["limits"]) == (["administrator"], body["limits"])
    assert (await api.get("permissions/%2F/ann"))["read"] == ".*"


@pytest.mark.parametrize("algorithm", ["lavinmq_bcrypt", "Bcrypt", None])
@story()
async def test_a_bcrypt_password_from_lavinmq_works_and_is_exported_again(
    cluster, monkeypatch, algorithm
):
    api, other, _ = await start(cluster, 3)
    checks, check = [], bcrypt.checkpw
    monkeypatch.setattr(bcrypt, "checkpw", lambda *given: checks.append(given) or check(*given))
    user = LAVINMQ["users"][0] | {"password_hash": RYE, "hashing_algorithm": algorithm}
    await api.ok("POST", "definitions", LAVINMQ | {"users": [user]})
    attempts = ["wheat", "x" * 100, "\0", "rye", "rye", "wheat", "rye"]
    assert [each for each in attempts if await can_log_in(other, "baker", each)] == ["rye"] * 3
    assert len(checks) == 4, "the slow check ran again after the password was known"

    exported = await api.get("definitions")
    assert {"password_hash": RYE, "tags": ["policymaker"]}.items() <= exported["users"][1].items()
    await api.ok("PUT", "users/baker", {"password": "spelt"})
    assert not await can_log_in(other, "baker", "rye")
    await api.ok("POST", "definitions", exported)
    assert await can_log_in(other, "baker", "rye")


@story()
async def test_guesses_that_arrive_during_a_bcrypt_check_are_throttled_too(cluster, monkeypatch):
    async def all_at_once(password):
        async def attempt():
            results.append(await can_log_in(api, "baker", password))

        results = []
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(attempt)
        return results

    [api] = await start(cluster)
    checks = []
    monkeypatch.setattr(bcrypt, "checkpw", lambda given, _: checks.append(given) or given == b"rye")
    await api.ok("PUT", "users/baker", {"password_hash": RYE, "tags": "management"})
    assert not any(await all_at_once("wheat")) and len(checks) <= 62  # 6 s at 0.1 s apart.
    await trio.sleep(70)
    assert all(await all_at_once("rye")) and checks.count(b"rye") == 1


@story()
async def test_a_user_who_is_deleted_during_a_bcrypt_check_is_refused(cluster, monkeypatch):
    async def delete_meanwhile(*_):
        await api.ok("DELETE", "users/baker")
        return True

    [api] = await start(cluster)
    await api.ok("PUT", "users/baker", {"password_hash": RYE, "tags": "management"})
    monkeypatch.setattr(PasswordChecker, "_run_bcrypt", delete_meanwhile)
    assert not await can_log_in(api, "baker", "rye")


@story()
async def test_a_hash_is_taken_in_each_spelling_and_refused_if_no_password_could_match(cluster):
    [api] = await start(cluster)
    salted = LAVINMQ["users"][0]["password_hash"]
    for text in (f"$5${salted}", f"{salted}\n"):
        body = {"password_hash": text, "hashing_algorithm": "SHA256", "tags": "management"}
        await api.ok("PUT", "users/baker", body)
        assert await can_log_in(api, "baker", "rye")
    for text, cause in [(RYE[:-1], "not a bcrypt hash"), (RYE.replace("$04", "$31"), "4 to 14")]:
        assert cause in (await api("PUT", "users/baker", {"password_hash": text})).reason


@story()
async def test_only_lavinmqs_policy_maker_becomes_a_policymaker(cluster):
    [api] = await start(cluster)
    await api.ok("POST", "definitions", {"users": LAVINMQ["users"]})
    assert (await api.get("users/baker"))["tags"] == ["policy_maker"]


@story()
async def test_what_belongs_to_the_other_broker_is_skipped_with_its_bindings(cluster):
    [api] = await start(cluster)
    session = {"name": "mqtt.till", "arguments": {"x-queue-type": "mqtt"}}
    ends = [("amq.topic", "amq.gen-1"), ("mqtt.default", "mqtt.till"), ("amq.rabbitmq.log", "kept")]
    export = {
        "exchanges": [{"name": "mqtt.default", "type": "mqtt"}],
        "queues": [{"name": "amq.gen-1"}, session, {"name": "kept"}],
        "bindings": [
            {"source": source, "destination": queue, "destination_type": "queue"}
            for source, queue in [*ends, ("amq.rabbitmq.trace", "kept")]
        ],
    }
    rows = await api.ok("POST", "definitions/%2F", export, dry_run="true")
    assert sum("skipped" in row for row in rows) == len(ignored(cluster)) == 6
    await api.ok("POST", "definitions/%2F", export)
    imported = await api.get("definitions/%2F")
    assert [each["name"] for each in imported["queues"] + imported["exchanges"]] == ["kept"]
    assert [each["source"] for each in imported["bindings"]] == ["amq.rabbitmq.trace"]


@story()
async def test_the_first_definition_of_a_queue_or_exchange_stays(cluster):
    [api] = await start(cluster)
    first, second = {"name": "a", "durable": True}, {"name": "a", "durable": False}
    for section in ("queues", "exchanges"):
        await api.ok("POST", "definitions/%2F", {section: [first, second]}, strict="true")
        assert f"{section}[1]" in ignored(cluster)[-1] and "earlier entry" in ignored(cluster)[-1]
        await api.ok("POST", "definitions/%2F", {section: [second]})
        assert "it exists" in ignored(cluster)[-1]
        refused = await api("POST", "definitions/%2F", {section: [second]}, strict="true")
        assert "inequivalent arg 'durable'" in refused.reason
        assert (await api.get(f"{section}/%2F/a"))["durable"]


@story()
async def test_a_policy_among_the_parameters_is_a_policy(cluster):
    [api] = await start(cluster)
    value = [["pattern", "^a"], ["definition", {"expires": 2**63 - 1}], ["priority", 2**63 - 1]]
    parameter = {"component": "policy", "name": "old", "value": value}
    await api.ok("POST", "definitions/%2F", {"parameters": [parameter], "queues": [{"name": "a"}]})
    assert (await api.get("queues/%2F/a"))["policy"] == "old"


@story()
async def test_each_field_without_effect_is_logged_once(cluster):
    [api] = await start(cluster)
    message = {"routing_key": "", "payload": "", "properties": {"colour": 1}}
    for _ in range(2):
        await api.ok("PUT", "queues/%2F/a", {"name": "a", "durabel": False})
        await api.ok("PUT", "queues/%2F/a", {"arguments": {"x-consumer-timeout": 5}})
        await api.ok("PUT", "queues/%2F/b", {"arguments": {"x-delivery-limit": "5"}, "node": "n9"})
        await api.ok("POST", "exchanges/%2F/amq.direct/publish", message)
        await api.ok("POST", "definitions", {"vhosts": [{"name": "v", "shade": 1}], "x": []})
    fields = ["durabel", "x-consumer-timeout", "n9", "x-delivery-limit", "colour", "x", "shade"]
    assert all(f"'{f}" in line for f, line in zip(fields, ignored(cluster), strict=True))


@story()
async def test_a_queue_is_put_on_the_node_that_its_body_names(cluster):
    api, *_ = await start(cluster, 3)
    for name, node in (("classic", "n2"), ("quorum", "rabbit@n3")):
        await api.ok("PUT", f"queues/%2F/{name}", {"type": name, "node": node})
        await cluster.nodes[0].publish(name, b"m")
        assert (await api.get(f"queues/%2F/{name}"))["leader"] == node[-2:]


@story()
async def test_a_protected_vhost_cannot_be_deleted(cluster):
    [api] = await start(cluster)
    metadata = {"protected_from_deletion": True, "default_queue_type": "rabbit_quorum_queue"}
    await api.ok("POST", "definitions", {"vhosts": [{"name": "shop", "metadata": metadata}]})
    await api.ok("PUT", "vhosts/shop", {"description": "It stays protected."})
    assert (await api("DELETE", "vhosts/shop")).status == 412
    assert (await api.get("vhosts/shop"))["default_queue_type"] == "quorum"
    await api.ok("DELETE", "vhosts/shop/deletion/protection")
    await api.ok("DELETE", "vhosts/shop")
    await api.ok("POST", "vhosts/%2F/deletion/protection")
    assert (await api("DELETE", "vhosts/%2F")).status == 412
