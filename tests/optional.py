"""Libraries that `make setup` leaves out, because installing them needs more than Python."""

import os
from importlib.util import find_spec

import pytest


def require_proton():
    """Skip the test, or the module that is being imported, if Qpid Proton is missing."""
    if not find_spec("proton") and not os.environ.get("CI"):
        reason = "Qpid Proton needs a C compiler: install it with `pip install -e '.[proton]'`"
        pytest.skip(reason, allow_module_level=True)
