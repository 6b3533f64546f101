"""How the console's files are served. These need no browser."""

from importlib.resources import files

import pytest
import requests


@pytest.fixture
def fetch(node):
    with requests.Session() as session:
        session.trust_env = False
        yield lambda path, **headers: session.get(node.http_url + path, headers=headers, timeout=10)


def test_the_page_needs_no_login_and_may_load_only_its_own_files(fetch):
    response = fetch("/")
    assert response.content == (files("broker.console") / "static/index.html").read_bytes()
    directives = [each.split() for each in response.headers["Content-Security-Policy"].split(";")]
    policy = {name: sources for name, *sources in directives}
    assert policy.pop("require-trusted-types-for") == ["'script'"]
    assert policy["default-src"] == policy["frame-ancestors"] == ["'none'"]
    assert {source for sources in policy.values() for source in sources} == {"'none'", "'self'"}


def test_a_file_is_sent_again_only_if_it_has_changed(fetch):
    first = fetch("/console/main.js")
    assert first.headers["Content-Type"] == "text/javascript; charset=utf-8"
    assert first.headers["Cache-Control"] == "no-cache"
    known = {"If-None-Match": first.headers["ETag"]}
    assert fetch("/console/main.js", **known).status_code == 304
    assert fetch("/console/app.js", **known).status_code == 200


@pytest.mark.parametrize("path", ["/console/", "/console/__init__.py", "/console/..%2F__init__.py"])
def test_nothing_else_is_served(fetch, path):
    assert fetch(path).status_code == 404
