import pytest

# These modules hold assertions, whose failures should show their values as those of tests do.
pytest.register_assert_rewrite(f"{__name__}.stories", f"{__name__}.stream_stories")
