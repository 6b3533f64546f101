"""An OpenID provider on loopback. Authlib runs the code flow with PKCE, and signs the tokens."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import flask
from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, grants
from authlib.oauth2.rfc7636 import CodeChallenge
from authlib.oauth2.rfc9068 import JWTBearerTokenGenerator
from authlib.oidc.core import OpenIDCode, UserInfo
from joserfc.jwk import KeySet, RSAKey
from werkzeug.serving import make_server

from tests.broker.auth.servers import rsa_key

CLIENT_ID = "leveret-console"
ROLES = {"ann": ["operator"], "bob": []}
FORM = '<form method="post"><label>Account <input name="user"></label></form>'


class Client(ClientMixin):
    """The console, as a public client."""

    def __init__(self, redirect_uri):
        self.redirect_uri = redirect_uri

    def get_client_id(self):
        return CLIENT_ID

    def get_allowed_scope(self, scope):
        return scope

    def check_redirect_uri(self, redirect_uri):
        return redirect_uri == self.redirect_uri

    def check_endpoint_auth_method(self, method, endpoint):
        return method == "none"

    def check_response_type(self, response_type):
        return response_type == "code"

    def check_grant_type(self, grant_type):
        return True


class User(str):
    def get_user_id(self):
        return f"id-of-{self}"


class Grant(SimpleNamespace):
    """What a code or a refresh token stands for."""

    def get_redirect_uri(self):
        return self.redirect_uri

    def get_scope(self):
        return self.scope

    def check_client(self, client):
        return True

    def get_nonce(self):
        return None

    get_auth_time = get_acr = get_amr = get_nonce


@contextmanager
def openid_provider(redirect_uri):
    """Yields its `url`, and lists of the `grants` that it served and the `tokens` that it made."""
    app, codes, refresh_tokens = flask.Flask(__name__), {}, {}
    http = make_server("127.0.0.1", 0, app, threaded=True)
    url = f"http://127.0.0.1:{http.port}"
    state = SimpleNamespace(url=url, grants=[], tokens=[], logouts=[])
    key = RSAKey.import_key(rsa_key(0), {"kid": "first"})

    class CodeGrant(grants.AuthorizationCodeGrant):
        TOKEN_ENDPOINT_AUTH_METHODS = ("none",)

        def save_authorization_code(self, code, request):
            assert request.payload.data["code_challenge_method"] == "S256"
            codes[code] = Grant(**request.payload.data, code=code)
            codes[code].user = request.user

        def query_authorization_code(self, code, client):
            return codes.get(code)

        def delete_authorization_code(self, grant):
            del codes[grant.code]

        def authenticate_user(self, grant):
            return grant.user

    class RefreshGrant(grants.RefreshTokenGrant):
        TOKEN_ENDPOINT_AUTH_METHODS = ("none",)
        INCLUDE_NEW_REFRESH_TOKEN = True

        def authenticate_refresh_token(self, token):
            return refresh_tokens.pop(token, None)

        def authenticate_user(self, grant):
            return grant.user

        def revoke_old_credential(self, grant):
            pass

    class AccessTokens(JWTBearerTokenGenerator):
        def get_jwks(self):
            return KeySet([key])

        def get_audiences(self, client, user, scope):
            return "leveret"

        def get_extra_claims(self, client, grant_type, user, scope):
            return {"preferred_username": str(user), "roles": ROLES[user]}

    class IdTokens(OpenIDCode):
        def exists_nonce(self, nonce, request):
            return False

        def resolve_client_private_key(self, client):
            return key

        def get_client_algorithm(self, client):
            return "RS256"

        def get_client_claims(self, client):
            return {"iss": url, "aud": [CLIENT_ID]}

        def generate_user_info(self, user, scope):
            return UserInfo(sub=user.get_user_id())

    def save_token(token, request):
        state.grants.append(request.payload.grant_type)
        state.tokens.append(token["access_token"])
        refresh_tokens[token["refresh_token"]] = Grant(user=request.user, scope=token["scope"])

    server = AuthorizationServer(app, {CLIENT_ID: Client(redirect_uri)}.get, save_token)
    tokens = AccessTokens(
        url,
        expires_generator=3600,
        refresh_token_generator=lambda **_: f"refresh{len(state.tokens)}",
    )
    server.register_token_generator("default", tokens)
    server.register_grant(CodeGrant, [CodeChallenge(required=True), IdTokens()])
    server.register_grant(RefreshGrant)

    @app.get("/.well-known/openid-configuration")
    def discovery():
        endpoints = ("authorization", "token", "end_session")
        urls = {f"{name}_endpoint": f"{url}/{name}" for name in endpoints}
        return {"issuer": url, "jwks_uri": f"{url}/keys", **urls}

    @app.get("/keys")
    def keys():
        return KeySet([key]).as_dict(private=False)

    @app.route("/authorization", methods=["GET", "POST"])
    def authorization():
        grant = server.get_consent_grant()
        if flask.request.method == "GET":
            return FORM
        user = User(name) if (name := flask.request.form["user"]) in ROLES else None
        return server.create_authorization_response(grant_user=user, grant=grant)

    @app.post("/token")
    def token():
        return server.create_token_response()

    @app.get("/end_session")
    def end_session():
        state.logouts.append(flask.request.args["id_token_hint"])
        return flask.redirect(flask.request.args["post_logout_redirect_uri"])

    threading.Thread(target=http.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield state
    finally:
        http.shutdown()
