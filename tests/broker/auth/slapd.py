"""A real OpenLDAP server on loopback, with a few people and groups."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from chaos.clusters.base import wait_for
from chaos.clusters.processes import loopback_hosts
from tests.broker.transport.conftest import Authority

BASE = "dc=example,dc=com"
PEOPLE, GROUPS, READER = f"ou=people,{BASE}", f"ou=groups,{BASE}", f"cn=reader,{BASE}"
PORT, TLS_PORT = 10389, 10636
ODD_NAME = "o'neil, (jö*)+"
# By each name, how a DN spells it.
USERS = {"ann": "ann", "bob": "bob", "eve": "eve", ODD_NAME: r"o'neil\, (jö*)\+"}
MEMBERS = {
    "bakers": [f"uid=ann,{PEOPLE}", f"uid={USERS[ODD_NAME]},{PEOPLE}"],
    "drivers": [f"uid=bob,{PEOPLE}", f"cn=crew,{GROUPS}"],  # It forms a cycle with crew.
    "crew": [f"cn=bakers,{GROUPS}", f"cn=drivers,{GROUPS}"],
    "staff": [f"cn=crew,{GROUPS}"],
    "owners": [f"uid=eve,{PEOPLE}"],
}
# Like some servers, it takes a name with an empty password for an anonymous bind.
CONFIGURATION = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/inetorgperson.schema
modulepath /usr/lib/ldap
moduleload back_mdb
allow bind_anon_dn
TLSCertificateFile cert.pem
TLSCertificateKeyFile key.pem
database mdb
suffix "dc=example,dc=com"
directory .
dbnosync
access to attrs=userPassword by anonymous auth
access to * by users read by anonymous auth
"""


class Directory(NamedTuple):
    host: str
    other_host: str  # The same server, at an address that its certificate does not name.
    ca_file: object


def password_of(name):
    return f"{name}'s pässword"


def entries():
    yield f"dn: {BASE}\nobjectClass: domain\ndc: example"
    for unit in ("people", "groups"):
        yield f"dn: ou={unit},{BASE}\nobjectClass: organizationalUnit\nou: {unit}"
    yield f"dn: {READER}\nobjectClass: person\ncn: reader\nsn: r\nuserPassword: hush"
    for name, spelt in USERS.items():
        fields = f"uid: {name}\ncn: {name}\nsn: Smith\nuserPassword: {password_of(name)}"
        yield f"dn: uid={spelt},{PEOPLE}\nobjectClass: inetOrgPerson\n{fields}"
    for group, members in MEMBERS.items():
        listed = "".join(f"\nmember: {each}" for each in members)
        yield f"dn: cn={group},{GROUPS}\nobjectClass: groupOfNames\ncn: {group}{listed}"


@contextmanager
def slapd(home):
    path = f"{os.environ['PATH']}:/usr/sbin"
    if not (program := shutil.which("slapd", path=path)) and not os.environ.get("CI"):
        pytest.skip("slapd is not installed")
    hosts, authority = loopback_hosts(2), Authority(home)
    authority.issue_server(hosts[0])
    (home / "slapd.conf").write_text(CONFIGURATION)
    ldif = "\n\n".join(entries()).encode() + b"\n"
    subprocess.run([program, "-T", "add", "-f", "slapd.conf"], input=ldif, cwd=home, check=True)
    urls = " ".join(f"ldap://{host}:{PORT} ldaps://{host}:{TLS_PORT}" for host in hosts)
    with subprocess.Popen([program, "-d", "0", "-f", "slapd.conf", "-h", urls], cwd=home) as server:
        try:
            wait_for(lambda: socket.create_connection((hosts[1], TLS_PORT)), "slapd").close()
            yield Directory(*hosts, authority.ca_file)
        finally:
            server.kill()
