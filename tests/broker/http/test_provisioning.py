"""Uploads, parameters and errors, as RabbitMQ's provisioning tools use them."""

import json

from chaos.sim.story import story
from tests.broker.http.support import start

FORM = {"content-type": 'multipart/form-data; boundary="b"'}


def form(*fields):
    head = '--b\r\nContent-Type: text/plain\r\ncontent-disposition: form-data; name="{}"\r\n\r\n'
    parts = (head.format(name).encode() + content + b"\r\n" for name, content in fields)
    return b"".join(parts) + b"--b--\r\n"


def file_with(queue, encoding="utf-8"):
    text = json.dumps({"queues": [{"name": queue, "vhost": "/"}]}, ensure_ascii=False)
    return "file", (text + " " * 50_000).encode(encoding)


@story()
async def test_an_uploaded_file_is_imported_in_any_encoding(cluster):
    [api] = await start(cluster)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        body = form(("other", b"x"), file_with(f"é {encoding}", encoding))
        await api.ok("POST", "definitions", body, headers=FORM)
        await api.get(f"queues/%2F/é {encoding}")
    body = form(file_with("q"), ("redirect", b"../#/done\r\nSet-Cookie: a"))
    answer = await api("POST", "definitions/%2F", body, headers=FORM)
    assert (answer.status, answer.headers[b"location"]) == (303, b"../#/done%0D%0ASet-Cookie:%20a")


@story()
async def test_a_bad_form_is_refused_with_its_cause(cluster):
    [api] = await start(cluster)
    for body, headers, cause in [
        (form(("other", b"{}")), FORM, "no field 'file'"),
        (form(file_with("a"), file_with("b")), FORM, "more than one field 'file'"),
        (form(file_with("a")), {"content-type": "multipart/form-data"}, "names no boundary"),
        (b"--b\r\nno header\r\n\r\n", FORM, "malformed"),
        (form(("n" * 3000, b"{}")), FORM, "over 2048 bytes"),
        (form(file_with("a"))[:110], FORM, "truncated"),
    ]:
        answer = await api("POST", "definitions", body, headers=headers)
        assert answer.status == 400 and cause in answer.reason, answer
    assert await api.get("queues") == []


@story()
async def test_only_an_administrator_sets_limits_and_operator_policies_as_parameters(cluster):
    [api] = await start(cluster)
    ann = await api.add_user("ann", "policymaker")
    policy = {"pattern": "", "definition": {"max-length": 1}, "apply-to": "queues", "priority": 0}
    for path, value, shown in [
        ("parameters/operator_policy/%2F/cap", policy, "operator-policies"),
        ("parameters/vhost-limits/%2F/limits", {"max-queues": 3}, "vhost-limits"),
    ]:
        assert (await api("PUT", path, {"value": value}, auth=ann)).status == 401
        assert (await api("PUT", path, {"value": value})).status == 201
        assert (await api.get(path, auth=ann))["value"] == value
        assert (await api("DELETE", path, auth=ann)).status == 401
        assert len(await api.get(shown)) == 1
        await api.ok("DELETE", path)
        assert await api.get(shown) == []


@story()
async def test_the_cause_stands_beside_a_reason_that_tools_compare(cluster):
    [api] = await start(cluster)
    assert (await api("GET", "queues/%2F/typo")).json == {
        "error": "Object Not Found",
        "reason": "Not Found",
        "detail": "no queue 'typo' in vhost '/'",
    }


@story()
async def test_bindings_outlive_neither_their_vhost_nor_the_spelling_of_their_key(cluster):
    [api] = await start(cluster)
    assert await api.get("bindings/gone/e/amq.topic/q/orders") == []
    await api.ok("PUT", "queues/%2F/orders")
    for key in "a%2Bb", "a%2520b", "a%20b":  # As RabbitMQ lists it, as Leveret does, and bare.
        await api.ok("POST", "bindings/%2F/e/amq.topic/q/orders", {"routing_key": "a b"})
        await api.ok("DELETE", f"bindings/%2F/e/amq.topic/q/orders/{key}")


@story()
async def test_a_hashed_password_can_be_given_to_a_user(cluster):
    [api] = await start(cluster)
    hashed = (await api.get("auth/hash_password/a%2Fb"))["ok"]
    await api.ok("PUT", "users/ann", {"password_hash": hashed, "tags": "management"})
    assert (await api.get("whoami", auth=("ann", "a/b")))["name"] == "ann"
