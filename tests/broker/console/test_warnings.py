"""The console says what an action will destroy, and names a mistake before it is made."""

import json

import pytest

from chaos.clusters.base import wait_for

expect = pytest.importorskip("playwright.sync_api").expect


def depth(node, queue):
    return node.api("GET", f"queues/%2F/{queue}")["messages"]


def test_a_policy_is_previewed_before_it_cuts_every_queue(console, node, declare, fill):
    declare("orders", "quorum")
    declare("events", "stream")
    fill("orders", 5)
    node.api("PUT", "policies/%2F/old", {"pattern": "^orders", "definition": {"expires": 10**7}})
    console.open("policies")
    console.button("Add policy").click()
    console.fill(Name="cap", Priority=1)
    console.enter("max-length", "1")
    console.add_row("overflow", "drop-head")
    console.button("Preview").dblclick()  # Its second click must not save.
    expect(console.warnings).to_contain_text(
        [
            "4 messages would be dropped",
            "The pattern is empty",
            "orders would lose the policy old",
            "max-length cannot apply to events",
        ]
    )
    expect(console.row("orders", console.dialog)).to_contain_text("max-length: unset → 1")
    assert depth(node, "orders") == 5

    console.fill(Pattern="^orders$")  # What was previewed is no longer what would be saved.
    expect(console.warnings).to_have_count(0)
    console.review("Preview")
    console.submit("Save anyway")
    wait_for(lambda: depth(node, "orders") == 1, "the policy to act")


def test_deleting_a_policy_previews_the_one_that_takes_over(console, node, declare, fill):
    declare("orders")
    for priority, (name, limit) in enumerate([("tight", 1), ("roomy", 100)]):
        policy = {"pattern": "^orders", "priority": priority, "definition": {"max-length": limit}}
        node.api("PUT", f"policies/%2F/{name}", policy)
    fill("orders", 3)
    console.open("policies")
    console.button("Delete", console.row("roomy")).click()
    expect(console.warnings).to_contain_text(["2 messages would be dropped"])


def test_only_if_empty_counts_unacknowledged_and_dead_letters(console, declare, channel, fill):
    waits = {"x-dead-letter-exchange": "none", "x-dead-letter-strategy": "at-least-once"}
    declare("jobs", "quorum", waits)
    fill("jobs", 3)
    *_, last = (channel.basic_get("jobs")[0] for _ in range(3))
    channel.basic_reject(last.delivery_tag, requeue=False)
    console.open("queues", "/", "jobs")
    expect(console.tile("To dead-letter")).to_have_text("1")
    console.button("Delete").click()
    expect(console.warnings).to_contain_text(["3 messages will be gone for good"])
    counts = "not empty: 2 unacknowledged, 1 waiting to be dead-lettered"
    expect(console.refusal("Delete")).to_contain_text(counts)
    console.cancel()
    console.button("Purge").click()
    expect(console.warnings).to_contain_text(["gone for good: 1 waiting to be dead-lettered"])
    console.cancel()
    console.button("Delete").click()
    console.tick("Only if it is empty", False)
    console.submit("Delete")


def test_deleting_an_exchange_names_what_waits_in_it_and_uses_it(console, node, declare, name):
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    node.api("PUT", f"exchanges/%2F/{name}", delayed)
    declare("orders", "classic", {"x-dead-letter-exchange": name})
    declare("retries")
    node.api("POST", f"bindings/%2F/e/{name}/q/retries", {})
    later = {"routing_key": "", "payload": "", "properties": {"headers": {"x-delay": 600_000}}}
    for _ in range(2):
        node.api("POST", f"exchanges/%2F/{name}/publish", later)
    console.open("exchanges", "/", name)
    console.button("Delete").click()
    expect(console.warnings).to_contain_text(
        ["2 delayed messages will be gone", "dead letters of orders", "routes messages to retries"]
    )
    console.cancel()
    console.button("Unbind").click()
    expect(console.warnings).to_contain_text(["2 delayed messages", "dead letters of orders"])
    console.open("queues", "/", "retries")
    console.button("Delete").click()
    expect(console.warnings).to_contain_text(["The dead letters of orders go to retries"])


def test_a_move_or_a_publish_into_a_short_queue_warns_first(console, node, declare, fill):
    declare("orders")
    declare("short", "classic", {"x-max-length": 2})
    fill("orders", 13)
    console.open("queues", "/", "orders")
    console.button("Move messages").click()
    console.fill(To_queue="short")
    expect(console.review("Move")).to_contain_text(["it would drop 11 messages"])
    assert depth(node, "orders") == 13
    console.fill(At_most=2)
    console.submit("Move")
    expect(console.notice).to_have_text("Moved 2 messages, leaving 11.")

    console.open("queues", "/", "short")
    console.button("Publish").click()
    expect(console.review("Publish")).to_contain_text(["it would drop 1 message,"])


def test_the_only_administrator_cannot_be_lost(console, node):
    console.open("users", "guest")
    console.button("Edit").first.click()
    console.tick("monitoring")
    console.tick("administrator", False)
    expect(console.refusal("Save")).to_contain_text("guest is the only administrator")
    console.tick("administrator")
    console.submit("Save")
    assert node.api("GET", "users/guest")["tags"] == ["monitoring", "administrator"]

    console.button("Delete").click()
    expect(console.refusal("Delete")).to_contain_text("guest is the only administrator")
    console.open("vhosts")
    console.button("Import definitions").click()
    choose_file(console, {"users": [{"name": "guest", "tags": "administrator monitoring"}]})
    expect(console.refusal("Preview")).to_contain_text("without an administrator")


def choose_file(console, definitions):
    content = json.dumps(definitions).encode()
    upload = {"name": "saved.json", "mimeType": "application/json", "buffer": content}
    console.dialog.get_by_label("File").set_input_files(upload)


def test_an_import_that_changes_ones_own_password_says_that_it_worked(visitor, node, name):
    node.api("PUT", f"users/{name}", {"password": "old", "tags": "administrator"})
    visitor.open("vhosts")
    visitor.sign_in(name, "old")
    visitor.button("Import definitions").click()
    choose_file(visitor, {"users": [{"name": name, "password": "new"}]})
    visitor.review("Preview")
    expect(visitor.dialog).to_contain_text("Replaces1 in users")
    visitor.submit("Import")
    expect(visitor.page.get_by_role("alert")).to_have_text(
        "Imported saved.json. It changed your password, so sign in again."
    )
    node.api("DELETE", f"users/{name}")


def test_a_queue_with_one_voter_is_at_risk_on_every_page(console, node, declare):
    path = declare("orders", "quorum")
    console.open("queues", "/", "orders")
    for voters, left in [(2, "2 voters"), (1, "1 voter")]:
        expect(console.button("Demote")).to_have_count(voters)
        console.button("Demote").first.click()
        expect(console.warnings).to_contain_text([f"orders will be at risk with {left}"])
        console.submit("Demote")
    wait_for(lambda: len(node.api("GET", path)["voters"]) == 1, "the demotion")
    expect(console.page.locator(".about .state")).to_have_text("at risk")
    console.open("queues")
    expect(console.row("orders")).to_contain_text("at risk")
    console.open("users")
    expect(console.banners).to_contain_text("at risk. One more failure would stop orders.")


def test_each_mistake_in_a_new_queue_or_exchange_is_named(console, node):
    console.open("queues")
    console.button("Add queue").click()
    console.fill(Name="orders ", Voters=5)
    console.enter("x-mesage-ttl", "1000")
    console.add_row("x-max-age", "1D")
    console.add_row("x-dead-letter-exchange", "dlx")
    warnings = console.review("Add")
    expect(warnings).to_have_count(5)
    for words in [
        '"orders " ends with a space',
        "did you mean 'x-message-ttl'",
        "'x-max-age' changes nothing: it has no effect on the type quorum",
        "exchange 'dlx' does not exist",
        "3 nodes has no room for 5 voters",
    ]:
        expect(warnings.filter(has_text=words)).to_have_count(1)
    assert node.api("GET", "queues") == []

    console.open("exchanges")
    console.button("Add exchange").click()
    console.fill(Name="ev\N{ZERO WIDTH SPACE}ents")
    console.enter("alternate-exchange", "none")
    expect(console.review("Add")).to_contain_text(["U+200B", "'none' does not exist"])


def test_headers_and_bindings_keep_the_text_as_typed(console, node, declare, channel):
    typed = {"version": "1.10", "hash": "12e345", "id": "12345678901234567890"}

    def enter_typed():
        for entry in typed.items():
            console.add_row(*entry)

    declare("orders")
    console.open("exchanges", "/", "amq.headers")
    console.button("Bind", console.panel("Bindings")).click()
    console.fill(Name="orders")
    enter_typed()
    console.submit("Bind")
    assert node.api("GET", "bindings/%2F/e/amq.headers/q/orders")[0]["arguments"] == typed

    console.button("Publish").click()
    enter_typed()
    console.add_row("n", "", "number")
    for text in ("12e345", typed["id"]):
        console.fill(Value=text)
        expect(console.refusal("Publish")).to_contain_text(f'"{text}", is too large')
    console.fill(Value="9007199254740993")
    console.add_row("flag", "true", "boolean")
    console.add_row("list", '[1, "a"]', "JSON")
    console.submit("Publish")
    chosen = {"n": 9007199254740993, "flag": True, "list": [1, "a"]}
    assert channel.basic_get("orders", auto_ack=True)[1].headers == typed | chosen


def test_a_binding_whose_key_is_a_dot_can_be_removed(console, node, declare):
    declare("orders")
    route = "bindings/%2F/e/amq.direct/q/orders"
    for key in (".", "..", "%2E"):
        node.api("POST", route, {"routing_key": key})
    console.open("queues", "/", "orders")
    for key in (".", ".."):
        row = console.row("amq.direct").filter(has=console.page.get_by_text(key, exact=True))
        console.button("Unbind", row).click()
        console.submit("Unbind")
    assert [each["routing_key"] for each in node.api("GET", route)] == ["%2E"]


@pytest.mark.parametrize("kind", ["vhosts", "users"])
def test_saving_what_was_deleted_meanwhile_does_not_bring_it_back(console, node, name, kind):
    node.api("PUT", f"{kind}/{name}", {})
    console.open(*(["vhosts"] if kind == "vhosts" else ["users", name]))
    console.button("Edit", console.row(name) if kind == "vhosts" else None).click()
    node.api("DELETE", f"{kind}/{name}")
    expect(console.refusal("Save")).to_have_text("It has been deleted meanwhile.")
    assert name not in [each["name"] for each in node.api("GET", kind)]


def test_the_permissions_form_says_that_a_pattern_matches_anywhere(console, node, name):
    node.api("PUT", f"users/{name}", {})
    console.open("users", name)
    console.button("Grant").click()
    expect(console.dialog).to_contain_text("app.* also matches happy.secret")
    console.fill(Read="app.*", Write=r"^app\.")
    expect(console.review("Save")).to_contain_text(["Read: app.* also matches in the middle"])
    expect(console.warnings).to_have_count(1)
