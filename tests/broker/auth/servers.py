"""An identity provider and an HTTP backend on loopback, which run on threads of the test."""

import json
import ssl
import threading
import time
import uuid
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
import trustme
from cryptography.hazmat.primitives.asymmetric import rsa

FULL = ["broker.configure:*/*", "broker.write:*/*", "broker.read:*/*"]
REQUESTS = "user", "vhost", "resource", "topic"


class Server:
    """An HTTP server that notes each request in `calls`. Subclasses define `reply`.

    While `answering` is cleared, requests hang. `override` is a status and a body for all of them.
    """

    def __init__(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                fields = dict(parse_qsl(form or url.query, keep_blank_values=True))
                outer.calls.append((url.path, {"method": self.command, **fields}))
                outer.answering.wait()
                status, text = outer.override or outer.reply(url.path, fields)
                self.send_response(status)
                self.send_header("Content-Length", str(len(text.encode())))
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.calls, self.override, self.answering = [], None, threading.Event()
        self.answering.set()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.socket.listen(128)
        self.server.handle_error = lambda *_: None  # A node hangs up when its deadline passes.
        self.address = f"127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.server.shutdown()
        self.server.server_close()


def claims(scopes=FULL, life_s=600, **changes):
    """The claims of a token for the audience "broker". A claim set to None is left out."""
    usual = {"sub": "someone", "aud": ["broker"], "exp": int(time.time()) + life_s}
    merged = usual | {"scope": " ".join(scopes)} | changes
    return {key: value for key, value in merged.items() if value is not None}


@cache
def rsa_key(number=-1):
    """Making one is slow, so tests share them. No issuer publishes the default one."""
    return rsa.generate_private_key(65537, 2048)


class Issuer(Server):
    """An OpenID provider over TLS: discovery, a key set, and tokens signed with RS256."""

    def __init__(self, directory):
        super().__init__()
        self.url, self.keys = f"https://{self.address}/realm", {}
        self.first = self.add_key()
        self.ca_file, authority = directory / "issuer-ca.pem", trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.server.socket = context.wrap_socket(
            self.server.socket, server_side=True, do_handshake_on_connect=False
        )

    def add_key(self):
        """Publish one more key, and return its id."""
        kid = uuid.uuid4().hex
        self.keys = self.keys | {kid: rsa_key(len(self.keys))}
        return kid

    def token(self, *scopes, kid=None, key=None, **changes):
        """A token with these scopes, by default those that allow everything."""
        kid = kid or self.first
        payload = claims(scopes or FULL, **{"iss": self.url, **changes})
        return jwt.encode(payload, key or self.keys[kid], "RS256", {"kid": kid})

    def reply(self, path, _fields):
        if path == "/realm/.well-known/openid-configuration":
            return 200, json.dumps({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})
        if path == "/realm/keys":
            keys = [
                jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
                | {"kid": kid, "alg": "RS256", "use": "sig"}
                for kid, key in self.keys.items()
            ]
            return 200, json.dumps({"keys": keys})
        return 404, "{}"


class Backend(Server):
    """An HTTP backend that knows only the users given to `admit`."""

    def __init__(self):
        super().__init__()
        self.users = {}
        urls = {kind: f"http://{self.address}/{kind}" for kind in REQUESTS}
        self.conf = "".join(f"auth_http.{kind}_path = {url}\n" for kind, url in urls.items())
        self.settings = {f"auth_http_{kind}_url": url for kind, url in urls.items()}

    def admit(self, user, password, greeting="allow", **rules):
        """vhost=, resource= and topic= take a request's fields and say whether to allow it."""
        self.users[user] = password, greeting, rules

    def asked(self, kind, user):
        """The fields of each request of this kind about the user, and its method."""
        return [f for path, f in self.calls if (path, f.get("username")) == (f"/{kind}", user)]

    def reply(self, path, fields):
        if fields.get("username") not in self.users:
            return 200, "deny"
        password, greeting, rules = self.users[fields["username"]]
        if path == "/user":
            return 200, greeting if password == fields.get("password") else "deny"
        return 200, "allow" if rules.get(path.strip("/"), bool)(fields) else "deny"
