"""Where RabbitMQ answers otherwise, programs written for the first release keep working."""

from chaos.sim.story import story
from tests.broker.http.support import start

BINDINGS = "bindings/%2F/e/amq.topic/q/orders"


@story()
async def test_defaults_and_empty_lists_stay(cluster):
    [api] = await start(cluster)
    policy = {"pattern": "", "definition": {"max-length": 1}}
    await api.ok("PUT", "operator-policies/%2F/cap", policy)
    assert (await api.get("operator-policies/%2F/cap"))["apply-to"] == "queues"
    assert await api.get("stream/publishers/%2F/missing") == []


@story()
async def test_a_plus_in_a_bare_key_is_not_taken_for_a_space(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "queues/%2F/orders")
    for key in "a b", "a+b":
        await api.ok("POST", BINDINGS, {"routing_key": key})
    await api.ok("DELETE", f"{BINDINGS}/a%2Bb")
    assert [each["properties_key"] for each in await api.get(BINDINGS)] == ["a%20b"]


@story()
async def test_a_stored_name_with_a_line_break_stays_usable(cluster):
    [api] = await start(cluster)
    for section in "queues", "exchanges":
        await api.ok("POST", "definitions/%2F", {section: [{"name": "a\nb"}]})
        assert (await api("PUT", f"{section}/%2F/a%0Ab")).status == 204
        assert (await api("GET", f"{section}/%2F/ab")).status == 404
        await api.ok("DELETE", f"{section}/%2F/a%0Ab")


@story()
async def test_the_caller_of_an_import_learns_of_a_conflict(cluster):
    [api] = await start(cluster)
    await api.ok("PUT", "queues/%2F/orders")
    request = "POST", "definitions/%2F", {"queues": [{"name": "orders", "durable": False}]}
    assert "inequivalent arg 'durable'" in (await api(*request, dry_run="true")).reason
    [row] = await api.ok(*request, dry_run="true", strict="false")
    assert "it exists" in row["skipped"]
    answer = await api(*request)
    assert (answer.status, answer.headers[b"leveret-skipped-entries"]) == (204, b"1")
