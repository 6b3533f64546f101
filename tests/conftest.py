"""`make test` runs two workers. Tests that share a cluster or a cache stay on one of them."""

import pytest

SHARING_A_CLUSTER = ("cli", "clients", "console", "contract")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        package = item.path.parent.name
        group = package if package in SHARING_A_CLUSTER else f"{package}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
