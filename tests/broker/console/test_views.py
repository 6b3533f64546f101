"""What the pages show is complete and current, for each user and on each screen."""

import asyncio
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest
from paho.mqtt import client as mqtt
from paho.mqtt import publish, subscribe
from rstream import Producer

from chaos.clusters.base import wait_for
from tests.optional import require_proton

expect = pytest.importorskip("playwright.sync_api").expect

ACTIONS = "main button:not(th *, .ranges *)"
# What sticks out of the screen, or is hidden in a box that scrolls sideways.
OUT_OF_VIEW = """() => [...document.querySelectorAll("td, button, a, dd, input, select")]
    .filter((each) => each.getBoundingClientRect().right > innerWidth)
    .map((each) => each.textContent)"""


def test_the_browsed_list_follows_a_move_a_purge_and_a_publish(console, declare, fill):
    declare("orders")
    declare("parked")
    fill("orders", 35)
    rows = console.panel("Messages").locator("summary")
    console.open("queues", "/", "orders")
    console.button("Browse").click()
    console.button("Next").click()
    expect(rows).to_have_count(15)
    console.button("Move messages").click()
    console.fill(To_queue="parked", At_most=20)
    console.submit("Move")
    expect(rows.first).to_have_text(re.compile("^0.*order 20"))
    expect(rows).to_have_count(15)

    console.button("Purge").click()
    expect(console.notice).to_be_empty()
    console.submit("Purge")
    expect(console.panel("Messages")).to_contain_text("There are no messages.")
    console.button("Publish").click()
    console.fill(Body="fresh")
    console.submit("Publish")
    expect(rows).to_contain_text(["fresh"])
    fill("orders", 1)  # Somebody else's change shows too.
    expect(rows).to_contain_text(["fresh", "order 0"])
    console.open("queues")
    expect(console.notice).to_be_empty(timeout=1000)


def test_an_offset_past_a_streams_end_shows_its_last_messages(console, declare, fill):
    declare("events", "stream")
    fill("events", 3)
    console.open("queues", "/", "events")
    console.button("Browse").click()
    console.page.get_by_label("Go to offset").fill("500")
    console.page.keyboard.press("Enter")
    expect(console.panel("Messages")).to_contain_text("500 is past the end")
    expect(console.page.locator("summary")).to_contain_text(["order 0", "order 1", "order 2"])


def test_users_are_offered_only_what_they_may_do(visitor, node, declare, channel, name):
    declare("orders", "quorum")
    node.api("POST", "bindings/%2F/e/amq.direct/q/orders", {})
    node.api("PUT", "policies/%2F/p", {"pattern": "^x", "definition": {"max-length": 1}})
    node.api("PUT", f"users/{name}", {"password": "secret", "tags": "monitoring"})
    [connection] = node.api("GET", "connections")
    visitor.open()
    visitor.sign_in(name, "secret")
    visitor.button("Sign out").wait_for()
    for *segments, landmark in [
        ("queues", "queues"),
        ("queues", "/", "orders", "Replicas"),
        ("exchanges", "exchanges"),
        ("exchanges", "/", "amq.direct", "Bindings"),
        ("policies", "policies"),
        ("policies", "/", "p", "Settings"),
        ("bridges", "Shovels"),
        ("nodes", "Members"),
        ("connections", connection["name"], "Channels"),
    ]:
        visitor.open(*segments)
        visitor.panel(landmark).wait_for()
        assert visitor.page.locator(ACTIONS).all_inner_texts() == [], segments
    visitor.open("users")
    expect(visitor.page.locator("main")).to_contain_text("for users with the tag administrator")

    node.api("PUT", f"permissions/%2F/{name}", {"configure": "^$", "write": "", "read": "^orders$"})
    visitor.open("queues", "/", "orders")
    expect(visitor.page.locator(ACTIONS)).to_have_text(["Purge", "Browse"])


def test_a_connection_is_found_opened_and_closed(console, node, declare, name):
    node.api("PUT", f"vhosts/{name}-host", {})
    node.api("PUT", f"users/{name}-user", {"password": "secret"})
    rights = dict.fromkeys(("configure", "write", "read"), ".*")
    node.api("PUT", f"permissions/{name}-host/{name}-user", rights)
    parameters = pika.URLParameters(f"amqp://{name}-user:secret@{node.host}/{name}-host")
    parameters.client_properties = {"connection_name": "Invoicing"}
    channel = pika.BlockingConnection(parameters).channel()
    channel.queue_declare("invoices", durable=True)
    channel.basic_consume("invoices", lambda *_: None, consumer_tag="printer")

    console.open("connections")
    for text in ("invoic", f"{name}-user", f"{name}-host"):
        for typed, rows in [("nothing", 0), (text, 1)]:
            console.page.get_by_role("searchbox").fill(typed)
            expect(console.row("Invoicing")).to_have_count(rows)
    console.row("Invoicing").get_by_role("link").click()
    expect(console.row("printer", console.panel("Consumers"))).to_contain_text("invoices")
    console.button("Close").click()
    console.submit("Close")
    expect(console.page).to_have_title("Connections · Leveret")
    wait_for(lambda: not node.api("GET", f"vhosts/{name}-host/connections"), "the close")
    console.page.go_back()
    expect(console.page.get_by_role("heading", level=1)).to_have_text("This connection is closed.")
    expect(console.banners).not_to_contain_text("Not Found")
    node.api("DELETE", f"vhosts/{name}-host")


def test_the_clients_of_every_protocol_show_what_they_use(console, node, declare):
    require_proton()
    from proton.utils import BlockingConnection

    declare("orders")
    amqp = BlockingConnection(f"amqp://guest:guest@{node.host}", allowed_mechs="PLAIN")
    links = amqp.create_sender("/queues/orders"), amqp.create_receiver("/queues/orders")
    device = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "thermostat")
    device.username_pw_set("guest", "guest")
    device.connect(node.host)
    device.subscribe("rooms/+/heat")
    with socket.create_connection((node.host, 61613)) as stomp:
        stomp.sendall(b"CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\n\n\0")
        stomp.sendall(b"SUBSCRIBE\nid:feed\ndestination:/amq/queue/orders\n\n\0")
        for protocol, panel, words in [
            ("AMQP 1", "Links", ["sends/queues/orders", "receives/queues/orders"]),
            ("thermostat", "Subscriptions", ["rooms/+/heat"]),
            ("STOMP", "Consumers", ["feedorders"]),
        ]:
            console.open("connections")
            console.row(protocol).get_by_role("link").click()
            expect(console.panel(panel).locator("tbody tr")).to_contain_text(words)
    device.disconnect()
    for each in (*links, amqp):
        each.close()


def test_an_offline_mqtt_session_and_a_retained_message_are_listed(console, node):
    login = {"hostname": node.host, "auth": {"username": "guest", "password": "guest"}}
    publish.single("doors/1", "open", qos=1, retain=True, **login)
    subscribe.simple("doors/#", qos=1, client_id="alarm", clean_session=False, **login)
    publish.single("doors/2", "shut", qos=1, **login)
    console.open("connections")
    console.page.get_by_role("link", name="Retained messages").click()
    expect(console.row("doors/1").locator("[data-label=QoS]")).to_have_text("1")
    console.page.get_by_role("link", name="MQTT sessions").click()
    expect(console.row("alarm")).to_contain_text("offlinedoors/#: 1")
    console.button("Delete", console.row("alarm")).click()
    expect(console.warnings).to_contain_text(["will be gone for good"])
    console.submit("Delete")
    expect(console.row("alarm")).to_have_count(0)


def test_a_client_of_the_stream_protocol_shows_its_publishers(console, node, declare):
    declare("events", "stream")
    is_seen = threading.Event()

    async def produce():
        async with Producer(node.host, username="guest", password="guest") as producer:
            await producer.send_wait("events", b"paid", publisher_name="till")
            await asyncio.to_thread(is_seen.wait)

    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop.
        producing = pool.submit(asyncio.run, produce())
        try:
            [publisher] = wait_for(lambda: node.api("GET", "stream/publishers"), "the publisher")
            console.open("connections", publisher["connection_details"]["name"])
            cells = console.panel("Publishers").get_by_role("cell")
            expect(cells).to_have_text(["events", "till", "1", "1"])
        finally:
            is_seen.set()
        producing.result()


def test_a_policy_a_user_and_an_exchange_show_what_belongs_to_them(console, node, declare, name):
    declare("orders")
    declare("other")
    node.api("PUT", "policies/%2F/cap", {"pattern": "^ord", "definition": {"max-length": 9}})
    console.open("queues")
    console.row("orders").get_by_role("link", name="cap").click()
    followers = console.panel("queues or exchanges that follow it").get_by_role("link")
    expect(followers).to_have_text(["orders"])

    node.api("PUT", f"users/{name}", {"limits": {"max-connections": 7}})
    console.open("users", name)
    expect(console.panel("Limits")).to_contain_text("Connections7")
    console.button("Set limits").click()
    console.fill(Channels_on_each_node=3)
    console.submit("Save")
    console.button("Restrict").click()
    console.fill(Write=r"^eu\.")
    console.submit("Save")
    expect(console.row("amq.topic", console.panel("Topic permissions"))).to_contain_text(r"^eu\.")
    assert node.api("GET", f"users/{name}")["limits"] == {"max-connections": 7, "max-channels": 3}

    node.api("PUT", f"exchanges/%2F/{name}", {})
    node.api("POST", f"bindings/%2F/e/amq.topic/e/{name}", {"routing_key": "eu.#"})
    console.open("exchanges", "/", name)
    expect(console.row("amq.topic", console.panel("Bindings into it"))).to_contain_text("eu.#")


def test_depths_and_actions_are_in_view_on_a_phone(console, node, declare, fill):
    declare(long_name := "w" * 255, "quorum")
    fill(long_name, 3)
    node.api("PUT", "policies/%2F/p", {"pattern": "w" * 99, "definition": {"max-length": 9}})
    page, size = console.page, console.page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    try:
        for *segments, landmark in [
            ("Zone a",),
            ("queues", "/", long_name, "Replicas"),
            ("exchanges", "exchanges"),
            ("connections", "connections"),
            ("policies", "policies"),
            ("nodes", "Members"),
            ("users", "guest", "Permissions"),
            ("vhosts", "virtual hosts"),
            ("audit", "entries"),
            ("queues", "queues"),
        ]:
            console.open(*segments)
            console.panel(landmark).wait_for()
            assert page.evaluate(OUT_OF_VIEW) == [], segments
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, segments
        ready = console.row(long_name).locator("[data-label=Ready]")
        expect(ready).to_have_text("3")
        expect(ready).to_be_visible()
    finally:
        page.set_viewport_size(size)
