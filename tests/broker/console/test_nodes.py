"""The console while nodes are drained, frozen, dead or forgotten."""

import shutil

import pytest

from chaos.clusters.base import CLUSTER_PORT, wait_for
from tests.broker.console.support import not_in_firefox

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_node_is_drained_and_revived(console, node):
    node.api("PUT", "queues/%2F/lone", {"node": "n3"})
    console.open("nodes")
    row = console.row("n3", console.panel("Members"))
    console.button("Drain", row).click()
    expect(console.warnings.first).to_contain_text("stop when it does: queue 'lone'")
    console.submit("Drain")
    expect(row).to_contain_text("drained")
    console.button("Revive", row).click()
    console.submit("Revive")
    expect(row).to_contain_text("running")


@not_in_firefox
def test_a_banner_tells_of_a_partition_until_it_heals(own_console, cluster, declare, name):
    console = own_console
    declare(name, "quorum")
    console.open("queues", "/", name)
    expect(console.row("online")).to_have_count(3)
    expect(console.banners).to_be_empty()
    try:
        for other in cluster.nodes[1:]:
            other.freeze()
        expect(console.banners).to_contain_text("n2 and n3 cannot be reached")
        expect(console.banners).to_contain_text("Clients are refused on n1")
        expect(console.row("offline")).to_have_count(2)
        expect(console.tile("Ready")).to_have_text("\N{EN DASH}")  # Unknown, which is not zero.
    finally:
        for other in cluster.nodes[1:]:
            other.thaw()
    expect(console.banners).to_be_empty()
    cluster.wait_ready()

    console.page.context.set_offline(True)
    expect(console.banners).to_contain_text("does not answer. The figures below are the last known")
    expect(console.panel("Replicas")).to_be_visible()


@pytest.fixture
def doomed(cluster, node):
    """The third node. Whatever becomes of it, an empty one takes its place afterwards."""
    yield (third := cluster.nodes[2])
    third.kill()
    if third.name in [each["name"] for each in node.api("GET", "nodes")]:
        node.api("DELETE", f"nodes/{third.name}?force=true")
    shutil.rmtree(third.data_directory)
    at = third.command.index("--peers")
    third.command[at : at + 2] = "--join", f"{node.host}:{CLUSTER_PORT}"
    third.start()
    cluster.wait_ready()


def test_a_dead_node_is_told_the_truth_about_and_forgotten(
    console, visitor, node, declare, fill, doomed, name
):
    node.api("PUT", "queues/%2F/lone", {"node": "n3"})
    declare("orders", "quorum")
    pair = declare("pair", "quorum")
    node.api("DELETE", "queues/quorum/%2F/pair/replicas/delete", {"node": "n2"})
    wait_for(lambda: sorted(node.api("GET", pair)["members"]) == ["n1", "n3"], "two replicas")
    fill("pair", 2)
    console.open("nodes")
    row = console.row("n3", console.panel("Members"))
    console.button("Drain", row).click()
    doomed.kill()
    expect(console.banners).to_contain_text("n3 cannot be reached")
    expect(console.refusal("Drain")).to_have_text("n3 cannot be reached, so nothing was done.")
    console.cancel()
    expect(row.get_by_role("button")).to_have_text(["Forget"])
    troubled = console.panel("Queues that are down or at risk")
    for queue, state in [("lone", "down"), ("pair", "down"), ("orders", "at risk")]:
        expect(console.row(queue, troubled).locator(".state")).to_have_text(state)

    node.api("PUT", f"users/{name}", {"password": "secret", "tags": "management"})
    visitor.open()
    visitor.sign_in(name, "secret")
    expect(visitor.banners).to_contain_text("Only 2 of 3 nodes are online.")

    console.open("queues", "/", "orders")
    console.button("Demote", console.row("online")).click()
    expect(console.refusal("Demote")).to_contain_text("n3 cannot be reached, so orders would have")

    console.open("nodes")
    console.button("Forget", row).click()
    expect(console.warnings).to_contain_text(
        ["lost, with all their messages: queue 'lone'", "online: queue 'pair'", "queue 'orders'"]
    )
    console.fill(Type_its_name_to_confirm="n2")
    expect(console.refusal("Forget")).to_have_text("That is not its name.")
    console.fill(Type_its_name_to_confirm="n3")
    expect(console.refusal("Forget")).to_contain_text("no quorum for queue 'pair'")
    console.tick("Even if")
    console.submit("Forget")
    expect(row).to_have_count(0)

    console.open("queues", "/", "pair")
    console.button("Force online").click()
    expect(console.dialog).to_contain_text("It would continue from n1.")
    console.fill(Type_its_name_to_confirm="pair")
    console.submit("Force online")
    expect(console.tile("Ready")).to_have_text("2")
