"""One three-node cluster and one headless Chromium for all these tests."""

import shutil
import uuid

import pytest

from chaos.clusters.processes import process_cluster
from tests.console.support import Console

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 20_000


@pytest.fixture(scope="package")
def cluster():
    with process_cluster() as started:
        yield started


@pytest.fixture
def node(cluster):
    return cluster.nodes[0]


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def declare(node):
    """declare(name, kind, arguments) makes a queue, and returns its path in the API."""

    def declare_queue(name, kind="classic", arguments=None):
        path = f"queues/%2F/{name}"
        node.api("PUT", path, {"arguments": {"x-queue-type": kind, **(arguments or {})}})
        return path

    return declare_queue


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip(f"none of {', '.join(BROWSERS)} is on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=QUIET)


@pytest.fixture
def visitor(browser, node):
    """A tab that has not signed in. A script's error or a breach of the policy fails the test."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: problems.append(line.text))
        yield Console(page, node.http_url)
    assert [text for text in problems if not text.startswith("Failed to load resource")] == []


@pytest.fixture
def console(visitor):
    visitor.open()
    visitor.sign_in("guest", "guest")
    visitor.button("Sign out").wait_for()
    return visitor
