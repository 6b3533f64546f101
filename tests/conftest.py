"""What tests of several folders share: seeds, places on the two workers, and a browser."""

import os
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

SHARING_A_CLUSTER = ("cli", "clients", "console", "contract")
BROWSERS = {
    # The first needs much less CPU than a whole browser.
    "chromium": ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 20_000

# Property tests try the same examples in every run, and do not fail because a machine is slow.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster or a cache stay on one worker."""
    for item in items:
        package = item.path.parent.name
        group = package if package in SHARING_A_CLUSTER else f"{package}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@contextmanager
def launched_browser():
    """Chromium, or Firefox if TEST_BROWSER says so."""
    playwright = pytest.importorskip("playwright.sync_api")
    names = BROWSERS[kind := os.environ.get("TEST_BROWSER", "chromium")]
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip(f"none of {', '.join(names)} is on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        # That channel drives an ordinary Firefox, and not only Playwright's own build.
        options = {"args": QUIET} if kind == "chromium" else {"channel": "moz-firefox"}
        yield getattr(driver, kind).launch(executable_path=executable, **options)


@pytest.fixture(scope="module")
def browser():
    with launched_browser() as launched:
        yield launched
