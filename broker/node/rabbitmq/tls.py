"""The keys that configure TLS, for messaging clients and for each HTTP server."""

import ssl
from dataclasses import replace
from pathlib import Path

from broker.node.ports import TLS_PORTS
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_path
from broker.node.settings import ALTERNATIVE_SOURCES, COMMON_NAME, REQUIRED
from broker.transport.tls_options import CIPHERS, TlsOptions, TlsRules

MESSAGING = "ssl_options"
HTTP_SERVERS = {
    "management.listener.ssl_opts": "https_port",
    "management.ssl": "https_port",
    "prometheus.ssl": "prometheus_tls_port",
    "web_mqtt.ssl": "web_mqtt_tls_port",
    "web_stomp.ssl": "web_stomp_tls_port",
}
SECTIONS = "{" + ",".join([MESSAGING, *HTTP_SERVERS]) + "}"
CRL_SOURCES = f"{MESSAGING}.crl_sources"
VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}

KEYS: Keys = {
    f"{SECTIONS}.{{certfile,keyfile,cacertfile}}": parse_path,
    f"{SECTIONS}.password": values.password,
    f"{SECTIONS}.verify": values.choice("verify_peer", "verify_none"),
    f"{SECTIONS}.fail_if_no_peer_cert": values.switch,
    f"{SECTIONS}.depth": values.integer(0, 255),
    f"{SECTIONS}.versions.*": values.choice(*VERSIONS, "tlsv1.1", "tlsv1", "sslv3"),
    f"{SECTIONS}.ciphers.*": str.upper,
    f"{SECTIONS}.crl_check": values.choice("true", "peer", "best_effort", "false"),
    f"{CRL_SOURCES}.*": values.choice("dir", "http"),
    f"{CRL_SOURCES}.*.path": parse_path,
    "ssl_cert_login_from": values.choice(
        "distinguished_name", "common_name", "subject_alternative_name", "subject_alt_name"
    ),
    "ssl_cert_login_san_type": values.choice(*ALTERNATIVE_SOURCES.values()),
    "ssl_cert_login_san_index": values.integer(),
}


def translate(conf: Conf) -> Values:
    """The ports of the listeners' own keys override those that are closed here."""
    found: Values = {"http_tls": {}}
    for section, port in HTTP_SERVERS.items():
        if set(conf.under(section)) - {f"{section}.listener"}:
            found["http_tls"][port] = _http_options(conf, section)
    source = conf.get("ssl_cert_login_from", "")
    if source == "common_name":
        found["tls_login_from"] = COMMON_NAME
    name = conf.get("ssl_cert_login_san_type", "dns"), conf.get("ssl_cert_login_san_index", 0)
    is_alternative = source.startswith("subject_alt") and "tls_login_from" not in conf.given
    found["tls_rules"] = replace(
        _rules(conf, MESSAGING), alternative_name=name if is_alternative else None
    )
    if cert := conf.path(f"{MESSAGING}.certfile"):
        found |= dict.fromkeys(TLS_PORTS, 0)  # RabbitMQ opens only those that are asked for.
        found |= {"tls_cert": cert, "tls_key": conf.path(f"{MESSAGING}.keyfile") or cert}
    elif "tls_cert" not in conf.given:
        for prefix in ("", "stream.", "mqtt.", "stomp."):
            for key in conf.under(f"{prefix}listeners.ssl"):
                raise conf.refusal(key, f"needs {MESSAGING}.certfile")
        return found
    ca, is_required = _client_check(conf, MESSAGING)
    return found | {"tls_ca": ca} | ({"tls_client_certs": REQUIRED} if is_required else {})


def _http_options(conf: Conf, section: str) -> TlsOptions:
    """A server that names no certificate of its own shows that of the messaging ports."""
    owner = section if conf.get(f"{section}.certfile") else MESSAGING
    cert, key = conf.path(f"{owner}.certfile"), conf.path(f"{owner}.keyfile")
    if owner == MESSAGING:
        cert, key = conf.given.get("tls_cert", cert), conf.given.get("tls_key", key)
    if cert is None:
        raise conf.refusal(conf.under(section)[0], f"needs {section}.certfile")
    ca, is_required = _client_check(conf, section)
    if is_required and f"{section}.depth" in conf.values:
        raise conf.refusal(f"{section}.depth", "cannot be enforced for HTTPS; remove it")
    password = conf.get(f"{owner}.password")
    rules = replace(_rules(conf, section), key_password=password, verifies_http=True)
    return TlsOptions(cert, key or cert, ca, is_required, False, rules)


def _client_check(conf: Conf, section: str) -> tuple[Path | None, bool]:
    """The CAs of clients' certificates, and whether each client must show one."""
    verify, must = f"{section}.verify", f"{section}.fail_if_no_peer_cert"
    if conf.get(verify) != "verify_peer":
        if conf.get(must):
            raise conf.refusal(must, f"needs {verify} = verify_peer")
        return None, False
    if not (ca := conf.path(f"{section}.cacertfile") or conf.given.get("tls_ca")):
        raise conf.refusal(verify, f"needs {section}.cacertfile")
    return ca, conf.get(must, True)


def _rules(conf: Conf, section: str) -> TlsRules:
    keys = conf.under(f"{section}.versions")
    for key in keys:
        if conf.get(key) not in VERSIONS:
            conf.remark(key, "Leveret speaks no TLS older than 1.2")
    listed = [conf.get(key) for key in keys] or VERSIONS
    versions, ciphers = (
        [VERSIONS[each] for each in listed if each in VERSIONS],
        _ciphers(conf, section),
    )
    if not ciphers and VERSIONS["tlsv1.2"] in versions:
        versions = [each for each in versions if each != VERSIONS["tlsv1.2"]]
    if not versions:
        raise conf.refusal(keys[0], "leaves neither TLS 1.3 nor 1.2 with ECDHE and GCM or ChaCha20")
    return TlsRules(
        conf.get(f"{section}.password"),
        conf.path(f"{section}.cacertfile"),
        min(versions),
        max(versions),
        ciphers or CIPHERS,
        conf.get(f"{section}.depth"),
        revocation_lists=_revocation_lists(conf, f"{section}.crl_check"),
        checks_cas_for_revocation=conf.get(f"{section}.crl_check") != "peer",
    )


def _revocation_lists(conf: Conf, key: str) -> tuple[Path, ...]:
    if conf.get(key, "false") == "false":
        return ()
    if conf.get(key) == "best_effort":
        raise conf.refusal(key, "must be true or peer: Leveret needs a current list of each CA")
    for source in conf.under(CRL_SOURCES):
        if conf.get(source) == "http":
            conf.remark(source, "ignored, since Leveret reads revocation lists only from files")
    paths = [conf.path(each) for each in conf.under(CRL_SOURCES) if each.endswith(".path")]
    if found := tuple(filter(None, [conf.given["tls_crl"]] if "tls_crl" in conf.given else paths)):
        return found
    raise conf.refusal(key, f"needs {CRL_SOURCES}.1 = dir and {CRL_SOURCES}.1.path, or --tls-crl")


def _ciphers(conf: Conf, section: str) -> str:
    """Those of our suites for TLS 1.2 that the file allows. OpenSSL's three for 1.3 are fixed."""
    if not (keys := conf.under(f"{section}.ciphers")):
        return CIPHERS
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers(CIPHERS)
    ours = {suite["name"]: suite["protocol"] for suite in context.get_ciphers()}
    listed = [conf.get(key) for key in keys]
    if set(listed) != set(ours):
        conf.remark(
            keys[0],
            "TLS 1.2 uses those of the listed ciphers that have ECDHE and GCM or ChaCha20, "
            "and TLS 1.3 uses any of its own",
        )
    return ":".join(name for name in listed if ours.get(name) == "TLSv1.2")
