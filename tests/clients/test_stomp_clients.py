"""STOMP from a page in a browser."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from chaos.clusters.processes import process_cluster

# Subscribes, sends a text and a binary body, and resolves to what came back or to the close code.
ROUND_TRIP = """(url) => new Promise((resolve) => {
  const socket = new WebSocket(url, "v12.stomp"), bodies = [];
  socket.onopen = () => {
    socket.send("CONNECT\\naccept-version:1.2\\n\\n\\0SUBSCRIBE\\nid:1\\ndestination:/topic/page\\n\\n\\0");
    socket.send("SEND\\ndestination:/topic/page\\n\\nh\\u00e9\\0SEND\\ndestination:/topic/page\\n\\n");
    socket.send(new Uint8Array([255, 0]));
  };
  socket.onmessage = ({data}) => {
    if (data instanceof Blob) socket.send("DISCONNECT\\n\\n\\0");
    else if (data.startsWith("MESSAGE")) bodies.push(data.split("\\n\\n")[1]);
  };
  socket.onclose = ({code}) => resolve([code, bodies]);
})"""


@pytest.fixture(scope="module")
def site():
    """A page on loopback, which has two origins: by its address, and as localhost."""

    class EmptyPage(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def node(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEVERET_WEBSOCKET_ORIGINS", site)
        with process_cluster(1, protocols=("stomp", "web-stomp")) as cluster:
            yield cluster.nodes[0]


def test_a_page_of_an_allowed_site_exchanges_messages_and_another_cannot(node, site, browser):
    results = []
    for origin in (site, site.replace("127.0.0.1", "localhost")):
        with browser.new_context() as context:
            (page := context.new_page()).goto(origin)
            results.append(page.evaluate(ROUND_TRIP, f"ws://{node.host}:15674/ws"))
    assert results == [[1000, ["h\u00e9\0\n"]], [1006, []]]
