"""Clusters of real processes that begin on the earlier release."""

import pytest

from tests.upgrade.releases import install_old_release


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    """The directory that holds its packages."""
    return install_old_release(tmp_path_factory.mktemp("release"))
