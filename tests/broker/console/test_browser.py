"""An operator's errands, in Chromium against a real cluster."""

import http.server
import json
import re
import threading
from urllib.parse import quote

import pika
import pytest

from chaos.clusters.base import wait_for
from tests.broker.console.support import not_in_firefox

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '<img src=x onerror=alert(1)>&amp; "a/b" #?%2F\''


def test_signing_in_leads_to_the_bookmarked_page_and_signing_out_forgets(visitor):
    page = visitor.page
    visitor.open("nodes")
    visitor.sign_in("guest", "wrong")
    expect(page.get_by_role("alert")).to_have_text("Login failed")
    visitor.sign_in("guest", "guest")
    expect(visitor.row("running", visitor.panel("Members"))).to_have_count(3)
    page.reload()
    expect(visitor.panel("Partition handling")).to_contain_text("pause-minority")
    assert page.context.cookies() == []
    visitor.button("Sign out").click()
    expect(page.get_by_label("User name")).to_be_focused()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_refused_queue_form_says_why_and_keeps_what_was_typed(console, node, name):
    console.open("queues")
    console.button("Add queue").click()
    console.fill(Name=name, Voters=1, **{"Non-voters": 1})
    console.enter("x-max-length", "many")
    expect(console.refusal("Add")).to_contain_text("x-max-length")
    console.fill(Value="9007199254740993")  # More than a float holds.
    console.review("Add")
    console.submit("Add anyway")

    expect(console.panel("Settings")).to_contain_text("x-max-length: 9007199254740993")
    assert node.api("GET", f"queues/%2F/{name}")["arguments"] == {
        "x-queue-type": "quorum",
        "x-quorum-initial-group-size": 1,
        "x-non-voters": 1,
        "x-max-length": 9007199254740993,
    }
    console.button("Delete").click()
    console.submit("Delete")
    expect(console.page).to_have_title("Queues · Leveret")
    console.open("queues", "/", name)
    expect(console.page.locator("main")).to_contain_text(f"no queue '{name}'")


def test_a_chart_shows_what_happened_before_its_page_was_opened(console, node, channel, name):
    channel.queue_declare(name, durable=True)
    for _ in range(15):
        channel.basic_publish("", name, b"")
    route = f"queues/%2F/{name}?msg_rates_age=5&msg_rates_incr=5"
    wait_for(lambda: node.api("GET", route)["message_stats"]["publish_details"]["avg"], "a sample")
    channel.queue_purge(name)
    console.open("queues", "/", name)
    expect(console.page.get_by_label(re.compile("Depth over the last 5"))).to_be_visible()
    expect(console.panel("Depth").locator(".y")).to_contain_text("20")  # The top of the scale.


def test_the_forms_suggest_and_explain_the_options_that_the_node_lists(console):
    def suggested(key):
        return console.dialog.locator(f"datalist option[value='{key}']")

    console.open("queues")
    console.button("Add queue").click()
    console.enter("x-delayed-retry-type", "all")
    expect(console.dialog).to_contain_text("It takes one of disabled, all, failed, returned.")
    expect(suggested("x-max-age")).to_have_count(0)
    console.choose("Type", "stream")
    expect(suggested("x-max-age")).to_have_count(1)
    expect(console.dialog).not_to_contain_text("It takes")
    console.choose("Type", "classic")
    console.fill(Name="unused", Voters=3)
    expect(console.refusal("Add")).to_have_text("A classic queue has one voter.")

    console.open("policies")
    console.button("Add policy").click()
    expect(suggested("dead-letter-exchange")).to_have_count(1)
    console.page.keyboard.press("Escape")
    console.page.get_by_role("link", name="Operator policies").click()
    expect(console.page).to_have_title("Operator policies · Leveret")
    console.button("Add policy").click()
    expect(suggested("max-length")).to_have_count(1)
    expect(suggested("dead-letter-exchange")).to_have_count(0)


def test_replicas_are_shown_added_promoted_and_removed(console, node, declare, name):
    path = declare(name, "quorum", {"x-quorum-initial-group-size": 2})
    [spare] = {"n1", "n2", "n3"} - set(node.api("GET", path)["members"])
    console.open("queues", "/", name)
    row = console.row(spare, console.panel("Replicas"))
    console.button("Add replica").click()
    console.choose("Part", "non_voter")
    console.submit("Add")
    expect(row.get_by_role("cell")).to_contain_text([spare, "non-voter", "online", "0"])
    console.button("Promote", row).click()
    console.submit("Promote")
    wait_for(lambda: spare in node.api("GET", path)["voters"], "the promotion")
    console.button("Remove", row).click()
    console.submit("Remove")
    expect(row).to_have_count(0)


def test_names_headers_and_bodies_stay_text(console, declare, channel):
    declare(quote(MARKUP, safe=""))
    channel.basic_publish("", MARKUP, MARKUP, pika.BasicProperties(headers={MARKUP: MARKUP}))
    console.open("queues")
    console.page.get_by_role("link", name=MARKUP).click()
    expect(console.page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    console.button("Browse").click()
    console.page.locator("summary").click()
    expect(console.page.locator("pre")).to_have_text(MARKUP)
    expect(console.panel("Messages")).to_contain_text(f"{MARKUP}: {MARKUP}")
    expect(console.page.locator("main img")).to_have_count(0)


def test_a_name_that_a_browser_would_resolve_away_reaches_no_other_object(console):
    console.open("queues", "/", "..")
    expect(console.banners).to_contain_text('cannot address the name ".."')


def test_dead_letters_are_browsed_untouched_then_replayed(console, node, declare, channel, name):
    declare(f"{name}.dead", "quorum")
    declare(name, "quorum")
    for body in [b"\x00\xffA", b"\x08\x01", *(b"order %d" % n for n in range(2, 23))]:
        channel.basic_publish("", f"{name}.dead", body)
    console.open("queues", "/", f"{name}.dead")
    console.button("Browse").click()
    expect(console.page.locator("pre")).to_contain_text(["00 ff 41", "08 01", "order 2"])
    console.button("Next").click()
    expect(console.page.locator("summary")).to_contain_text(["order 20", "order 21", "order 22"])
    expect(console.button("Next")).to_be_disabled()

    console.button("Move messages").click()
    console.fill(To_queue=name, At_most=20)
    console.submit("Move")
    expect(console.notice).to_have_text("Moved 20 messages, leaving 3.")
    method, _, body = channel.basic_get(name)
    assert (body, method.message_count) == (b"\x00\xffA", 19)
    console.button("Purge").click()
    console.submit("Purge")
    expect(console.tile("Ready")).to_have_text("0")


def test_a_refresh_updates_figures_and_disturbs_nothing(console, declare, channel, name):
    declare(name)
    channel.basic_publish("", name, b"first")
    console.open("queues", "/", name)
    console.button("Browse").click()
    console.page.locator("summary").click()
    position = console.page.get_by_label("Go to position")
    position.press_sequentially("12")  # These keys are shortcuts anywhere else.

    channel.basic_publish("", name, b"second")
    expect(console.panel("Depth")).to_contain_text("Ready2")
    expect(position).to_be_focused()
    expect(position).to_have_value("12")
    expect(console.page.locator("pre")).to_be_visible()
    line = console.panel("Depth").locator(".series-0 .line").get_attribute("d")
    heights = [float(y) for y in re.findall(r",([\d.]+)", line)]
    assert [*dict.fromkeys(heights)][-2:] == [50, 0]  # From 1 up to 2, on a scale of 2.


def test_a_stream_shows_its_segments_and_where_a_consumer_is(console, node, declare, channel, name):
    declare(name, "stream", {"x-stream-max-segment-size-bytes": 2000})
    for _ in range(20):
        channel.basic_publish("", name, b"x" * 500)
    channel.basic_qos(prefetch_count=5)
    arguments = {"x-stream-offset": "first"}
    channel.basic_consume(name, lambda *_: None, consumer_tag="audit", arguments=arguments)
    segments = node.api("GET", f"stream/segments/%2F/{name}")
    assert len(segments) > 3

    console.open("queues")
    expect(console.row(name).get_by_role("cell").last).to_have_text("\N{EN DASH}")  # Not "0/s".
    console.open("queues", "/", name)
    expect(console.panel("Segments").locator("rect")).to_have_count(len(segments))
    expect(console.panel("Segments").locator("line")).to_have_attribute("x1", "25%")
    cells = console.row("audit", console.panel("Positions")).get_by_role("cell")
    expect(cells).to_have_text(["audit", "on n1", "", "4", "15", "5"])

    console.panel("Consumers").get_by_role("link").click()
    expect(console.panel("Channels")).to_contain_text("confirm")


def test_a_long_list_is_fetched_a_page_at_a_time_by_keyboard(console, node, name):
    node.api("PUT", f"vhosts/{name}", {})
    queues = [{"name": f"{name}.{n:03}", "durable": True} for n in range(120)]
    node.api("POST", f"definitions/{name}", {"queues": queues})
    page, links = console.page, console.panel("queues").get_by_role("link")
    page.keyboard.press("2")
    page.get_by_label("Virtual host").select_option(name)
    expect(console.panel("queues")).to_contain_text("50 of 120")
    with page.expect_response(re.compile("page=2")) as second:
        page.keyboard.press("]")
    assert len(second.value.json()["items"]) == 50
    expect(links.first).to_have_text(f"{name}.050")

    page.keyboard.press("/")
    page.keyboard.type(".11")
    expect(links).to_have_text([f"{name}.{n}" for n in range(110, 120)])
    expect(page.get_by_label("Filter by name")).to_be_focused()
    console.button("Name").click()
    console.button("Name").click()
    page.reload()
    expect(links.first).to_have_text(f"{name}.119")
    node.api("DELETE", f"vhosts/{name}")


def test_a_policy_is_added_and_edited_but_not_replaced_by_accident(console, node, name):
    console.open("policies")
    console.button("Add policy").click()
    console.fill(Name=name, Pattern=f"^{name}$")
    console.enter("dead-letter-routing-ky", "42")
    expect(console.refusal("Preview")).to_contain_text("did you mean 'dead-letter-routing-key'")
    console.enter("dead-letter-routing-key", "42")
    console.review("Preview")
    console.submit("Save")
    console.button("Edit", console.row(name)).click()
    console.add_row("max-length", "42")
    console.review("Preview")
    console.submit("Save")
    console.button("Add policy").click()
    console.fill(Name=name, Pattern="other")
    console.enter("max-length", "1")
    console.review("Preview")
    expect(console.refusal("Save")).to_have_text("That name is taken.")
    definition = node.api("GET", f"policies/%2F/{name}")["definition"]
    assert definition == {"dead-letter-routing-key": "42", "max-length": 42}


def test_an_exchange_is_added_bound_published_to_and_unbound(console, declare, channel, name):
    declare(name)
    console.open("exchanges")
    console.button("Add exchange").click()
    console.fill(Name=name)
    console.choose("Type", "topic")
    console.submit("Add")
    console.button("Bind", console.panel("Bindings")).click()
    console.fill(Name=name, Routing_key="a/b.#")
    console.submit("Bind")
    console.button("Publish").click()
    console.fill(Routing_key="other", Body="häst")
    expect(console.refusal("Publish")).to_contain_text("No queue took the message")
    console.fill(Routing_key="a/b.c")
    console.submit("Publish")
    assert channel.basic_get(name)[2].decode() == "häst"
    console.button("Unbind").click()
    console.submit("Unbind")
    expect(console.panel("Bindings")).to_contain_text("There are no bindings.")


def test_a_new_user_sees_what_the_tags_allow_until_deleted(own_console, node, name):
    console = own_console
    console.open("users")
    console.button("Add user").click()
    console.fill(Name=name, Password="pässword:1")
    console.tick("management")
    console.submit("Save")
    console.button("Grant").click()
    console.fill(Configure="^mine")
    console.submit("Save")
    console.button("Sign out").click()

    console.open("queues")
    console.sign_in(name, "pässword:1")
    sections = console.page.get_by_role("navigation").get_by_role("link")
    expect(sections).to_have_text(
        ["Overview", "Queues", "Exchanges", "Connections", "Policies", "Bridges"]
    )
    console.button("Add queue").click()
    console.fill(Name=name)
    expect(console.refusal("Add")).to_contain_text(f"refused for user '{name}'")
    node.api("DELETE", f"users/{name}")
    console.page.get_by_label("User name").wait_for()
    expect(console.page.get_by_role("alert")).to_have_text("Your login is no longer valid.")


@not_in_firefox
def test_definitions_are_imported_and_exported(console, name):
    saved = json.dumps({"vhosts": [{"name": name}]}).encode("utf-16")
    console.open("vhosts")
    console.button("Import definitions").click()
    upload = {"name": "saved.json", "mimeType": "application/json", "buffer": saved}
    console.dialog.get_by_label("File").set_input_files(upload)
    console.review("Preview")
    console.submit("Import")
    console.button("Export definitions").click()
    with console.page.expect_download() as download:
        console.submit("Download")
    assert name in [
        each["name"] for each in json.loads(download.value.path().read_text())["vhosts"]
    ]

    console.button("Delete", console.row(name)).click()
    console.fill(Type_its_name_to_confirm="yes")
    expect(console.refusal("Delete")).to_have_text("That is not its name.")
    console.fill(Type_its_name_to_confirm=name)
    console.submit("Delete")
    expect(console.row(name)).to_have_count(0)


@not_in_firefox
def test_the_theme_follows_the_system_until_chosen(own_console):
    console = own_console
    page, body = console.page, console.page.locator("body")
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(20, 22, 24)")
    console.button("Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", "rgb(246, 245, 242)")


@pytest.fixture
def other_site():
    class EmptyPage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_another_site_cannot_act_for_a_user_who_is_signed_in(own_console, node, other_site, name):
    console = own_console
    console.page.goto(other_site)
    request = {"method": "POST", "mode": "no-cors", "credentials": "include"}
    request["body"] = json.dumps({"vhosts": [{"name": name}]})
    url = f"{node.http_url}/api/definitions"
    with console.page.expect_response(url) as answer:
        console.page.evaluate("([url, init]) => fetch(url, init).catch(() => {})", [url, request])
    assert answer.value.status == 403
    assert name not in [vhost["name"] for vhost in node.api("GET", "vhosts")]
