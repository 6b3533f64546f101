"""The console's login at an OpenID provider, in a browser, with the manual's settings."""

from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from chaos.clusters.base import HTTP_PORT
from chaos.clusters.processes import loopback_hosts
from tests.broker.auth.support import example, serving
from tests.broker.cli.support import leveret, one_line_error
from tests.broker.console.conftest import new_tab
from tests.contract.own_nodes import answer, http

pytest.importorskip("authlib")
expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.filterwarnings("ignore::authlib.deprecate.AuthlibDeprecationWarning")

SINGLE_SIGN_ON = "Sign in with single sign-on"


@pytest.fixture(scope="module")
def host():
    return loopback_hosts(1)[0]


@pytest.fixture(scope="module")
def provider(host):
    from tests.broker.auth.openid import openid_provider

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")  # It has no TLS on loopback.
        with openid_provider(f"http://{host}:{HTTP_PORT}/") as running:
            yield running


@pytest.fixture(scope="module")
def node(provider, host, tmp_path_factory):
    addresses = {"https://id.example/realm": provider.url}
    with serving(example("oauth2.toml", tmp_path_factory.mktemp("node"), addresses), host) as node:
        yield node
        assert not any(token[-40:] in node.log() for token in provider.tokens)


@pytest.fixture
def tab(browser, node):
    with new_tab(browser, node) as tab:
        yield tab
    assert tab.take_problems() == []


def sign_in_at_provider(tab, account):
    tab.button(SINGLE_SIGN_ON).click()
    tab.page.get_by_label("Account").fill(account)
    tab.page.keyboard.press("Enter")


def test_a_user_signs_in_stays_signed_in_and_signs_out_at_the_provider(tab, provider, node):
    provider.grants.clear()
    tab.open("exchanges")
    sign_in_at_provider(tab, "ann")
    expect(tab.row("amq.topic")).to_be_visible()
    assert tab.page.url == f"{node.http_url}/#/exchanges"
    assert provider.grants == ["authorization_code"]

    tab.page.clock.set_system_time(tab.page.evaluate("Date.now()") / 1000 + 3000)
    with tab.page.expect_request(
        lambda sent: (
            len(provider.grants) == 2
            and sent.headers.get("authorization") == f"Bearer {provider.tokens[-1]}"
        )
    ):
        tab.open("queues")
    assert provider.grants == ["authorization_code", "refresh_token"]

    tab.button("Sign out").click()
    expect(tab.button(SINGLE_SIGN_ON)).to_be_visible()
    assert len(provider.logouts) == 1
    assert "Bearer" not in tab.page.evaluate("JSON.stringify(sessionStorage)")

    token = provider.tokens[-1]
    assert answer(node, "", token) == 200 and http(node, "GET", "nodes", token).ok
    ctl = "ctl", "--url", node.http_url
    assert "amq.topic" in leveret(*ctl, "list_exchanges", LEVERET_TOKEN=f"{token}\n").stdout
    assert "administrator" in one_line_error(leveret(*ctl, "list_users", LEVERET_TOKEN=token))
    as_guest = "rabbitmqadmin", "-H", node.host, "-u", "guest", "-p", "guest"
    assert "administrator" in leveret(*as_guest, "list", "users", LEVERET_TOKEN=token).stdout
    assert "LEVERET_TOKEN" in one_line_error(leveret(*ctl, "list_users", LEVERET_TOKEN=token[:-9]))


def test_each_refusal_is_explained_and_a_password_still_works(tab, node):
    alert = tab.page.get_by_role("alert").first
    tab.page.goto(f"{node.http_url}/?code=c&state=from-elsewhere")
    expect(alert).to_have_text("This tab did not begin that login.")
    for account, problem in [("nobody", "provider refused the login"), ("bob", "management")]:
        sign_in_at_provider(tab, account)
        expect(alert).to_contain_text(problem)
    tab.sign_in("guest", "guest")
    expect(tab.button("Sign out")).to_be_visible()


def test_a_code_is_of_no_use_without_its_verifier(node):
    client = {"id": "leveret", "redirect_uri": f"{node.http_url}/"}
    begun = http(node, "POST", "auth/oauth2/begin", json=client).json()
    with requests.Session() as browser:
        browser.trust_env = False
        back = browser.post(begun["url"], {"user": "ann"}, allow_redirects=False)
    [code] = parse_qs(urlsplit(back.headers["Location"]).query)["code"]
    answers = [
        http(node, "POST", "auth/oauth2/token", json=client | {"code": code, "verifier": verifier})
        for verifier in ("v" * 43, begun["verifier"])
    ]
    assert [each.status_code for each in answers] == [401, 200]
    assert "invalid_grant" in answers[0].text and answers[1].headers["Cache-Control"] == "no-store"
