"""Requests to login backends over real sockets."""

import socket

import pytest
import trio

from broker.auth.credentials import BackendError
from broker.auth.options import ClientTls
from broker.auth.web import MOST_CONNECTIONS, WebClient
from tests.broker.auth.servers import Backend, Issuer
from tests.broker.auth.support import example, serving
from tests.contract.own_nodes import answer, session
from tests.contract.wire import declare, drain, publish


async def test_a_servers_certificate_and_name_are_checked(tmp_path):
    with Issuer(tmp_path) as issuer:
        keys = f"{issuer.url}/keys"
        assert (await WebClient(ClientTls(issuer.ca_file), 9999).send("GET", keys)).status == 200
        for tls in (ClientTls(), ClientTls(issuer.ca_file, server_name="other.example")):
            with pytest.raises(BackendError, match="certificate verify failed"):
                await WebClient(tls, 9999).send("GET", keys)


async def test_fields_arrive_unchanged_and_answers_are_bounded():
    client, fields = WebClient(ClientTls(), 100), {"password": "p&ss=w rd+%#é"}
    with Backend() as backend:
        url = f"http://{backend.address}/user?tenant=1"
        await client.send("GET", url, fields)
        assert backend.calls == [("/user", {"method": "GET", "tenant": "1", **fields})]
        backend.override = 200, "allow" + " " * 100
        with pytest.raises(BackendError, match="is over 100 bytes"):
            await client.send("POST", url, fields)


async def test_a_closed_port_is_named_without_the_request():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        with pytest.raises(BackendError, match=r"cannot be reached.*refused") as caught:
            await WebClient(ClientTls(), 100).send("GET", url, {"password": "hush"})
    assert "hush" not in str(caught.value)


async def test_requests_that_are_given_up_leave_their_connections_free():
    client = WebClient(ClientTls(), 100)
    with Backend() as backend:
        url = f"http://{backend.address}/user"
        backend.answering.clear()
        async with trio.open_nursery() as nursery:
            for _ in range(2 * MOST_CONNECTIONS):
                nursery.start_soon(client.send, "POST", url)
            while len(backend.calls) < MOST_CONNECTIONS:
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        assert len(backend.calls) == MOST_CONNECTIONS
        backend.answering.set()
        assert await client.send("POST", url) == (200, b"deny")


def test_the_manuals_example(tmp_path):
    with Backend() as backend:
        backend.admit("ann", "secret")
        addresses = {"https://auth.example": f"http://{backend.address}"}
        with serving(example("http.toml", tmp_path, addresses)) as node:
            with session(node, "ann", "secret") as channel:
                publish(channel, declare(channel, "orders"), b"bread")
                assert drain(channel, "orders") == [b"bread"]
            assert (answer(node, "ann", "secret"), answer(node, "ann", "wrong")) == (200, 403)
        assert [each["password"] for each in backend.asked("user", "ann")] == ["secret", "wrong"]
