import json
from urllib.parse import urlsplit

import pytest
import trio

from broker.auth.credentials import BackendError
from broker.auth.web import WebAnswer, WebClient
from chaos.sim.node import EPOCH_MS
from tests.broker.auth.servers import Backend, Issuer


class SimulatedIssuer(Issuer):
    """Dates its tokens by the simulator's clock."""

    def token(self, *scopes, life_s=3600, **changes):
        expires_s = int(EPOCH_MS / 1000 + trio.current_time() + life_s)
        return super().token(*scopes, **{"exp": expires_s, **changes})

    @property
    def settings(self):
        return {"oauth2_audience": "broker", "oauth2_issuer": self.url}

    @property
    def fetches(self):
        return sum(path.endswith("/keys") for path, _ in self.calls)


@pytest.fixture
def web(monkeypatch):
    """The servers by address. Nodes reach them without sockets, so that time can be virtual."""
    servers = {}

    async def send(_, method, url, fields=None, login=None):
        server, path = servers[urlsplit(url).netloc], urlsplit(url).path
        fields = json.loads(json.dumps(fields or {}, default=bytes.decode))
        server.calls.append((path, {"method": method, **fields}))
        if server.delay_s is None:
            raise BackendError("it cannot be reached")
        await trio.sleep(server.delay_s)
        status, text = server.override or server.reply(path, fields)
        return WebAnswer(status, text.encode())

    monkeypatch.setattr(WebClient, "send", send)
    yield servers
    for server in servers.values():
        server.server.server_close()


def _simulated(server, web):
    server.delay_s = 0.01  # None stands for a closed port.
    web[server.address] = server
    return server


@pytest.fixture
def issuer(web, tmp_path):
    return _simulated(SimulatedIssuer(tmp_path), web)


@pytest.fixture
def backend(web):
    return _simulated(Backend(), web)
