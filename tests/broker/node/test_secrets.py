"""Changing the cluster's secret or certificates, and regaining administrator access."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest
import trio
import trustme
from msgspec.structs import replace
from structlog import get_logger
from structlog.testing import capture_logs

from broker.auth.passwords import HASHING, PasswordHasher
from broker.diagnosis.trust import TrustCheck
from broker.model.errors import FatalError
from broker.model.findings import Report, Scope
from broker.node.admin_reset import leave_request, pending_request
from broker.node.cluster_certificates import ClusterCertificates
from broker.node.sources import load
from chaos.sim.cluster import DATA_DIR, LOGIN
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings
from tests.broker.http.support import Api, start


async def restart_with(node, secret, secondary=""):
    await node.stop()
    node.settings = replace(
        node.settings, cluster_secret=secret, secondary_cluster_secret=secondary
    )
    node.start()


@story()
async def test_the_secret_changes_node_by_node_without_an_outage(cluster):
    old, new = cluster.secret, "the new secret"
    nodes, sent = await cluster.start(3), []
    await nodes[0].declare("orders")
    for secrets in ((old, new), (new, old), (new, "")):
        for node in nodes:
            await restart_with(node, *secrets)
            with trio.fail_after(2):
                for each in cluster.others(node):
                    sent.append(b"%d" % len(sent))
                    await each.publish("orders", sent[-1])
            await cluster.ready()
            await trio.sleep(1)
            assert all(len(each.parts.cluster.messenger.reachable()) == 3 for each in nodes)
        accepting = [
            f["node"] for f in await findings(Api(node)) if f["kind"] == "secondary_secret"
        ]
        assert accepting == (["n1", "n2", "n3"] if secrets[1] else [])
    assert await nodes[0].drain("orders") == sent
    assert not cluster.timeline.find("link refused")

    await restart_with(nodes[2], old, new)
    await trio.sleep(10)
    assert sorted(nodes[0].parts.cluster.messenger.reachable()) == ["n1", "n2"]
    assert cluster.timeline.find("link refused")


def test_the_secondary_secret_comes_from_a_variable_or_a_file(tmp_path):
    (file := tmp_path / "new").write_text("\ufefffrom the file\r\n", "utf-16-le")
    variables = {"LEVERET_CLUSTER_SECRET": "old", "LEVERET_SECONDARY_CLUSTER_SECRET": "hush"}
    assert (settings := load({}, variables)).secondary_cluster_secret == "hush"
    assert "hush" not in repr(settings)
    flags = {"secondary_secret_file": str(file)}
    assert load(flags, variables).secondary_cluster_secret == "from the file"
    with pytest.raises(FatalError, match="either the secondary cluster secret or"):
        load({}, variables | {"LEVERET_SECONDARY_SECRET_FILE": str(file)})
    with pytest.raises(FatalError, match="needs LEVERET_CLUSTER_SECRET"):
        load(flags, {})


def issue(directory, authority, **details):
    issued = authority.issue_cert("node.example", **details)
    issued.cert_chain_pems[0].write_to_path(directory / "node.pem")
    issued.private_key_pem.write_to_path(directory / "node.key")


async def test_only_usable_certificates_are_reloaded_and_the_rest_are_diagnosed(tmp_path):
    authority, now = trustme.CA(), datetime.now(UTC)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issue(tmp_path, authority, not_after=now + timedelta(days=3))
    paths = (tmp_path / name for name in ("ca.pem", "node.pem", "node.key"))
    files = ClusterCertificates(*paths, get_logger())
    credentials, first = files.credentials, files.credentials.dialling

    async def diagnosed(days_later=0):
        clock_ms = (now + timedelta(days=days_later)).timestamp() * 1000
        await TrustCheck("n1", [files], False, lambda: clock_ms).diagnose(report := Report(Scope()))
        return {each.kind: (each.severity, each.why) for each in report.findings()}

    assert await diagnosed() == {
        "certificate_expiring": ("risk", "In 3 days, new connections will fail.")
    }
    assert (await diagnosed(days_later=4))["certificate_expiring"][0] == "problem"

    for cause, spoil in {
        "unable to get local issuer": lambda: issue(tmp_path, trustme.CA()),
        "has expired": lambda: issue(tmp_path, authority, not_after=now - timedelta(days=1)),
        "not yet valid": lambda: issue(tmp_path, authority, not_before=now + timedelta(days=1)),
        "No such file": (tmp_path / "node.key").unlink,
    }.items():
        spoil()
        with capture_logs() as logged:
            assert not files.reload_if_changed() and not files.reload_if_changed()
        assert [cause in line["cause"] for line in logged] == [True]
        assert cause in (await diagnosed())["certificate_not_reloaded"][1]
        assert credentials.dialling is first

    issue(tmp_path, authority)
    assert files.reload_if_changed() and not files.reload_if_changed()
    assert credentials.dialling is not first
    assert await diagnosed() == {}


def request_reset(node, user, password):
    leave_request(
        node.disk, DATA_DIR, PasswordHasher(Random(1), HASHING).new_user(user, password, ())
    )


@story()
async def test_a_mistyped_tag_is_repaired_from_any_data_directory(cluster):
    (api, *_), (n1, n2, _) = await start(cluster, 3), cluster.nodes
    await n1.declare("orders")
    await n1.publish("orders", b"paid")
    await api.ok("PUT", f"user-limits/{LOGIN.user}/max-channels", {"value": 9})
    await api.ok("PUT", f"users/{LOGIN.user}", {"tags": "adminstrator"})
    assert (await api("GET", "users")).status == 401

    request_reset(n2, LOGIN.user, "new")
    await trio.sleep(2.5)
    assert pending_request(n2.disk, DATA_DIR) is None
    assert (await api("GET", "users")).status == 401
    login = LOGIN.user, "new"
    [user] = await api.get("users", auth=login)
    assert (user["tags"], user["limits"]) == (
        ["adminstrator", "administrator"],
        {"max-channels": 9},
    )
    [message] = await api.get("queues/%2F/orders/messages", auth=login)
    assert message["payload"] == "paid"
    [entry] = await api.get("audit", auth=login, action="administrator.reset")
    assert (entry["name"], entry["node"], entry["protocol"]) == (LOGIN.user, "n2", "data-directory")


@story(errors=["cannot reset the administrator"])
async def test_a_request_waits_for_a_start_and_a_majority_and_takes_effect_once(cluster):
    n1, n2, n3 = await cluster.start(3)
    for node in (n1, n2, n3):
        node.crash()
    request_reset(n1, "rescue", "first")
    n1.start()
    await trio.sleep(40)
    assert pending_request(n1.disk, DATA_DIR)
    n2.start()
    await cluster.until(lambda: not pending_request(n1.disk, DATA_DIR))
    await Api(n2).ok("DELETE", "users/rescue", auth=("rescue", "first"))
    n1.cut_power()
    n1.start()
    await trio.sleep(10)
    assert (await Api(n1)("GET", "users/rescue")).status == 404

    n1.disk.create(DATA_DIR / "reset-admin.record").close()
    await trio.sleep(10)
    assert len(cluster.timeline.find("cannot reset the administrator")) == 1 and n1.is_ready
