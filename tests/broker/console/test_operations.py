"""Diagnosis, history, changes in place, replays, bridges and the audit log."""

import re

import pytest

from chaos.clusters.base import wait_for

expect = pytest.importorskip("playwright.sync_api").expect


def test_findings_show_on_the_overview_and_on_their_queue(console, declare):
    declare("orders", "classic", {"x-dead-letter-exchange": "none"})
    cause = "Its dead-letter exchange 'none' does not exist."
    console.open()
    expect(console.panel("Diagnosis")).to_contain_text(cause)
    console.panel("Diagnosis").get_by_role("link", name="orders").click()
    expect(console.page).to_have_title("orders · Leveret")
    expect(console.panel("Diagnosis")).to_contain_text(cause)


def test_the_charts_reach_back_a_day(console):
    def with_a_day(route):
        """The cluster is seconds old, so this gives it a past: a depth of 70, half a day ago."""
        answer = route.fetch().json()
        newest = console.page.evaluate("Date.now()") // 1_800_000 * 1_800_000
        times = [newest - step * 1_800_000 for step in range(49)]
        depths = [{"timestamp": at, "sample": 70 * (at == times[24])} for at in times]
        totals = [{"timestamp": at, "sample": at // 1000 * 5} for at in times]
        answer["queue_totals"]["messages_ready_details"]["samples"] = depths
        answer["message_stats"]["publish_details"]["samples"] = totals
        route.fulfill(json=answer)

    console.open()
    console.page.route(day := re.compile("lengths_age=86400&lengths_incr=1800"), with_a_day)
    console.button("1 day").click()
    chart = console.page.get_by_label("Depth over the last 1 day")
    expect(console.panel("Depth").locator(".y")).to_contain_text("80")  # The top of the scale.
    line = chart.locator(".series-0 .line").get_attribute("d")
    [peak] = re.findall(r"([\d.]+),12.50", line)
    assert 47.9 <= float(peak) <= 50
    chart.hover()
    expect(console.panel("Rates")).to_contain_text("Publish5/s")
    console.page.unroute(day)
    console.button("5 min").click()


def test_a_queue_is_changed_in_place_after_a_preview(console, node, declare, fill):
    path = declare("orders", "classic", {"x-message-ttl": 10**7})
    fill("orders", 5)
    console.open("queues", "/", "orders")
    console.button("Change").click()
    console.choose("Type", "quorum")
    console.button("Remove", console.dialog).click()
    console.add_row("x-max-length", "3")
    expect(console.review("Preview")).to_contain_text(["2 messages would be dropped"])
    expect(console.dialog).to_contain_text("message-ttl: 10000000 → unset")
    console.submit("Change anyway")
    expect(console.tile("Ready")).to_have_text("3")
    assert node.api("GET", path)["arguments"] == {"x-queue-type": "quorum", "x-max-length": 3}


def test_dead_letters_show_their_deaths_and_are_replayed(console, node, declare, channel, fill):
    declare("dead")
    declare("orders", "quorum", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
    fill("orders", 3)
    for _ in range(3):
        channel.basic_reject(channel.basic_get("orders")[0].delivery_tag, requeue=False)
    console.open("queues", "/", "dead")
    expect(console.tile("Ready")).to_have_text("3")
    console.button("Browse").click()
    console.page.locator("summary").first.click()
    opened = console.page.locator(".message[open]")
    date = re.compile(r"20\d\d-\d\d-\d\d \d\d:\d\d:\d\d")
    expect(opened.get_by_role("cell")).to_contain_text(["orders", "rejected", "1", date])
    expect(opened).not_to_contain_text("x-death")
    console.button("Remove", opened).click()
    console.submit("Remove")

    console.button("Replay dead letters").click()
    console.choose("Reason of death", "rejected")
    console.submit("Replay")
    expect(console.notice).to_have_text("Replayed 2 messages, leaving 0.")
    expect(console.row("where they died", console.panel("Moves"))).to_contain_text("finished")
    assert [channel.basic_get("orders", True)[2] for _ in range(2)] == [b"order 1", b"order 2"]


def test_a_shovel_is_added_stopped_and_edited_without_showing_a_password(
    console, node, declare, fill
):
    declare("orders")
    fill("orders", 4)
    uri = f"amqp://guest:guest@{node.host}"
    console.open("bridges")
    console.button("Add shovel").click()
    console.fill(Name="archiver", Source_queue="orders", Destination_queue="archive")
    expect(console.review("Save")).to_contain_text(["There is no queue archive"])
    console.fill(Destination_broker=uri)
    console.submit("Save")
    row = console.row("archiver")
    expect(row.locator("[data-label=Forwarded]")).to_have_text("4")
    console.button("Stop", row).click()
    console.submit("Stop")
    expect(row).to_contain_text("stopped")

    console.button("Edit", row).click()
    console.enter("ack-mode", "no-ack")
    expect(console.review("Save")).to_contain_text(["a failure loses messages"])
    assert "guest@" not in console.page.content()
    console.submit("Save anyway")
    value = node.api("GET", "parameters/shovel/%2F/archiver")["value"]
    assert (value["dest-uri"], value["ack-mode"]) == (uri, "no-ack")


def test_a_federation_link_shows_why_it_is_down(console, node, declare):
    declare("orders")
    console.open("bridges")
    console.button("Add upstream").click()
    console.fill(Name="london", Broker=f"amqp://guest:guest@{node.host}/missing")
    console.submit("Save")
    policy = {"pattern": "^amq.fanout$", "definition": {"federation-upstream": "london"}}
    node.api("PUT", "policies/%2F/federate", policy)
    link = console.row("amq.fanout", console.panel("Federation links"))
    expect(link.locator("[data-label=State]")).to_have_text(re.compile("^error.*missing"))
    assert "guest@" not in console.page.content()
    console.button("Delete", console.panel("Federation upstreams")).click()
    console.submit("Delete")
    wait_for(lambda: not node.api("GET", "federation-links"), "the link to end")


def test_the_audit_log_says_who_did_what(console, node, declare, name):
    node.api("DELETE", declare(name) + "/contents")
    console.open("audit")
    console.page.get_by_role("searchbox").fill(name)
    rows = console.panel("entries").locator("tbody tr")
    expect(rows).to_have_text([re.compile(f"queue.{a}.*guest") for a in ("purged", "created")])
    console.page.get_by_label("Section", exact=True).select_option("logins")
    expect(rows).to_have_count(0)
