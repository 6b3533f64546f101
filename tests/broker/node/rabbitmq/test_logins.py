"""The settings of the login backends, by RabbitMQ's keys and by Leveret's own."""

import subprocess
import sys

import pytest

from broker.auth.options import CacheOptions, LdapAccount
from broker.model.errors import FatalError
from broker.node.login_options import login_options
from broker.node.sources import load
from tests.paths import ROOT

LDAP = "auth_backends.1 = ldap\nauth_ldap.servers.1 = ldap.example\n"
OAUTH2 = "auth_backends.1 = oauth2\nauth_oauth2.resource_server_id = broker\n"


def test_a_cached_directory_with_queries_in_advanced_config(read, home):
    (home / "advanced.config").write_text(
        "[{rabbitmq_auth_backend_ldap, [  % Who may enter.\r\n"
        '  {vhost_access_query, {in_group, "cn=${vhost},ou=Groups"}},\r\n'
        "  {tag_queries, [{administrator, {'not', {constant, true}}}]}]}].\r\n"
    )
    options = login_options(
        read("""
            auth_backends.10 = internal
            auth_backends.2.authn = rabbit_auth_backend_cache
            auth_backends.2.authz = internal
            auth_cache.cached_backend = ldap
            auth_cache.cache_ttl = 5000
            auth_ldap.servers.1 = a.example
            auth_ldap.servers.2 = b.example
            auth_ldap.use_ssl = true
            auth_ldap.timeout = 2000
            auth_ldap.dn_lookup_attribute = sAMAccountName
            auth_ldap.dn_lookup_base = DC=corp
            auth_ldap.dn_lookup_bind.user_dn = CN=reader
            auth_ldap.dn_lookup_bind.password = hush
            auth_ldap.other_bind = anon
        """)
    )
    ldap = options.ldap
    assert list(map(str, options.chain)) == ["ldap+internal", "internal"]
    assert options.cache == CacheOptions(("ldap",), 5) and ldap.timeout_s == 2
    assert list(map(str, ldap.servers)) == ["ldaps://a.example:636", "ldaps://b.example:636"]
    assert ldap.lookup_account == LdapAccount("CN=reader", b"hush")
    assert ldap.query_account == LdapAccount() and "hush" not in repr(options)
    assert ldap.vhost_query == '{in_group, "cn=${vhost},ou=Groups"}'
    assert ldap.tag_queries == "[{administrator, {not, {constant, true}}}]"


def test_each_audience_has_its_own_provider_and_inherits_the_rest(read):
    settings = read(
        f"""{OAUTH2}
        auth_oauth2.issuer = https://a.example
        auth_oauth2.scope_prefix = ''
        auth_oauth2.scope_aliases.1.alias = api://admin
        auth_oauth2.scope_aliases.1.scope = tag:administrator read:*/*
        auth_oauth2.resource_servers.second.oauth_provider_id = b
        auth_oauth2.oauth_providers.b.issuer = https://b.example
        management.oauth_enabled = true
        management.oauth_client_id = console
        management.oauth_client_secret = hush
        management.oauth_resource_servers.second.disabled = true
        """,
        {"oauth2_audience": "first"},
    )
    first, second = login_options(settings).resource_servers
    assert (first.audience, first.provider.issuer) == ("first", "https://a.example")
    assert (second.audience, second.provider.issuer) == ("second", "https://b.example")
    assert second.scope_prefix == ""
    assert second.scope_aliases == {"api://admin": "tag:administrator read:*/*"}
    assert (first.console.secret, second.console) == ("hush", None)
    assert settings.hides_password_form and "hush" not in repr(settings)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("auth_backends.1 = ldap", "needs --ldap-servers"),
        ("auth_backends.1 = http", "auth_http.user_path"),
        ("auth_backends.1 = http\nauth_http.user_path = u:hush@a.example", "expected a URL"),
        ("management.disable_basic_auth = true", "would let nobody use the HTTP API"),
        (OAUTH2, "needs --oauth2-issuer"),
        (f"{OAUTH2}auth_oauth2.issuer = http://a.example", "expected an https URL"),
        (f"{OAUTH2}auth_oauth2.algorithms.1 = none", "expected one of RS256"),
        (f"{LDAP}auth_ldap.other_bind.password = hush", "needs both"),
        (f"{LDAP}auth_ldap.dn_lookup_attribute = uid.", "expected the name of an attribute"),
        (f"{LDAP}auth_ldap.user_dn_pattern = cn=ann", "must contain ${username}"),
        (f"{LDAP}auth_ldap.queries.vhost_access = {{is_admin}}", "is_admin is not supported"),
        (f"{LDAP}auth_ldap.queries.tags = [{{a, {{'or', [{{x, 1}}]}}}}]", "x is not supported"),
        (f"{LDAP}auth_ldap.queries.vhost_access = {{exists}}", 'must read {exists, "DN"}'),
        (f"{LDAP}auth_ldap.queries.vhost_access = {{constant true}}", "expected a comma"),
        (LDAP + 'auth_ldap.queries.vhost_access = {exists, "${host}"}', "none of the variables"),
        (LDAP + 'auth_ldap.queries.vhost_access = {match, "a", "("}', "invalid pattern"),
        (LDAP + 'auth_ldap.queries.vhost_access = {in_group_nested, "a"}', "--ldap-group-base"),
        (
            LDAP + r'auth_ldap.queries.vhost_access = {match, "a", "\d"}',
            "write its backslash twice",
        ),
    ],
)
def test_a_backend_that_could_not_work_stops_the_start(read, written, cause):
    with pytest.raises(FatalError) as caught:
        read(written)
    assert cause in str(caught.value) and "hush" not in str(caught.value)


def test_a_setting_of_a_backend_that_is_not_in_the_chain_is_refused():
    with pytest.raises(FatalError, match="--ldap-servers has no effect"):
        load({"ldap_servers": "ldaps://a.example"}, {})


def test_a_plain_node_imports_no_backends_library():
    script = """if True:
        import sys, broker.cli.serve, broker.node.process as process, broker.node.rabbitmq.reader
        process.import_backends(process.login_options(process.Settings()))
        print(sorted({"httpx", "httpcore", "jwt", "ldap3", "pyasn1"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"[]\n"


def test_flags_that_refuse_tokens_hold_for_every_audience(read):
    settings = read(
        """auth_backends.1 = oauth2
        auth_oauth2.issuer = https://a.example
        auth_oauth2.resource_servers.1.id = named
        """,
        {"oauth2_algorithms": "ES256"},
        LEVERET_OAUTH2_VERIFY_ISSUER="true",
        LEVERET_OAUTH2_REQUIRE_EXPIRY="true",
    )
    [server] = login_options(settings).resource_servers
    assert server.verifies_issuer and server.requires_expiry
    assert server.provider.algorithms == ("ES256",)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"ldap_ca": "ca.pem"}, "--ldap-ca has no effect"),
        ({"ldap_lookup_base": "ou=people"}, "--ldap-lookup-base has no effect"),
    ],
)
def test_an_ldap_setting_that_would_protect_nothing_is_refused(flags, cause):
    with pytest.raises(FatalError, match=cause):
        load({"auth_backends": "ldap", "ldap_servers": "ldap://a.example", **flags}, {})


def test_turning_off_the_check_of_a_host_name_gets_a_warning(read):
    remarks = read(f"{LDAP}auth_ldap.use_ssl = true\nauth_ldap.ssl_options.sni = none").remarks
    assert [each.level for each in remarks if "host name" in each.event] == ["warning"]
