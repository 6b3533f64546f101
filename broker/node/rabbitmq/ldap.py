"""The keys of the LDAP backend."""

from broker.auth.options import ALLOW_ALL, LdapAccount, LdapAddress, LdapOptions
from broker.node.login_values import (
    LDAP_PORTS,
    parse_ldap_attribute,
    parse_ldap_query,
    parse_ldap_tag_queries,
    parse_user_template,
)
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.rabbitmq.logins import client_tls, client_tls_keys, timeout_s
from broker.node.setting_values import parse_filled, parse_host, parse_port

# The key for each query that an advanced.config can hold.
QUERY_KEYS = {
    **{
        f"{kind}_access_query": f"auth_ldap.queries.{kind}_access"
        for kind in ("vhost", "resource", "topic")
    },
    "tag_queries": "auth_ldap.queries.tags",
}

KEYS: Keys = {
    "auth_ldap.{servers,ssl_options}": values.choice("none"),
    "auth_ldap.servers.*": parse_host,
    "auth_ldap.port": parse_port,
    "auth_ldap.timeout": values.limit,
    "auth_ldap.use_{ssl,starttls}": values.switch,
    "auth_ldap.user_{dn,bind}_pattern": parse_user_template,
    "auth_ldap.dn_lookup_attribute": parse_ldap_attribute,
    "auth_ldap.{dn,group}_lookup_base auth_ldap.{dn_lookup,other}_bind.user_dn": parse_filled,
    "auth_ldap.{dn_lookup,other}_bind": values.choice("as_user", "anon"),
    "auth_ldap.{dn_lookup,other}_bind.password": values.password,
    "auth_ldap.queries.{vhost,resource,topic}_access": parse_ldap_query,
    "auth_ldap.queries.tags": parse_ldap_tag_queries,
    **client_tls_keys("auth_ldap.ssl_options"),
}


def translate(conf: Conf) -> Values:
    def text(name: str) -> str:
        value: str = conf.get(f"auth_ldap.{name}", "none")
        return "" if value == "none" else value

    uses_tls = conf.get("auth_ldap.use_ssl", False)
    port = conf.get("auth_ldap.port", LDAP_PORTS["ldaps" if uses_tls else "ldap"])
    hosts = conf.each("auth_ldap.servers")
    in_order = sorted(hosts, key=lambda name: (len(name), name))
    options = LdapOptions(
        tuple(LdapAddress(hosts[name], port, uses_tls) for name in in_order),
        conf.get("auth_ldap.use_starttls", False),
        client_tls(conf, "auth_ldap.ssl_options"),
        timeout_s(conf, "auth_ldap.timeout"),
        user_dn=text("user_dn_pattern") or "${username}",
        user_bind=text("user_bind_pattern"),
        lookup_base=text("dn_lookup_base"),
        lookup_attribute=text("dn_lookup_attribute"),
        group_base=text("group_lookup_base"),
        lookup_account=_account(conf, "auth_ldap.dn_lookup_bind"),
        query_account=_account(conf, "auth_ldap.other_bind"),
        vhost_query=text("queries.vhost_access") or ALLOW_ALL,
        resource_query=text("queries.resource_access") or ALLOW_ALL,
        topic_query=text("queries.topic_access") or ALLOW_ALL,
        tag_queries=text("queries.tags") or "[]",
    )
    return {"ldap_options": options}


def _account(conf: Conf, key: str) -> LdapAccount | None:
    """None stands for each user's own."""
    if not (keys := conf.under(key)):
        return LdapAccount() if conf.get(key) == "anon" else None
    if len(keys) != 2:
        raise conf.refusal(keys[0], f"needs both {key}.user_dn and {key}.password")
    return LdapAccount(conf.get(f"{key}.user_dn"), conf.get(f"{key}.password").encode())
