import pytest

from broker.node.sources import load


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A directory like /etc/rabbitmq, on a host named hare."""
    monkeypatch.setattr("socket.gethostname", lambda: "hare")
    (tmp_path / "rabbitmq/conf.d").mkdir(parents=True)
    return tmp_path / "rabbitmq"


@pytest.fixture
def read(home):
    """read(text, flags, **variables) gives the settings of that rabbitmq.conf."""

    def read(text="", flags=None, **variables):
        (home / "rabbitmq.conf").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(flags or {}, variables, home / "rabbitmq.conf")

    return read
