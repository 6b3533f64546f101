"""The alerts and the dashboard ask only for series and labels that nodes report."""

import json
import re
from collections import defaultdict

import promql_parser
import pytest
import trio
import yaml
from prometheus_client.parser import text_string_to_metric_families

from chaos.clusters.processes import CHECKOUT
from chaos.sim.story import story
from tests.broker.http.support import start

FILES = CHECKOUT / "deploy/monitoring"
ALERTS = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
TARGET_LABELS = {"job", "instance"}  # Prometheus adds these, and the series `up`.


def labels_of(node, series):
    """The labels of an expression's result. Asserts that all that it names exists."""
    match node:
        case promql_parser.VectorSelector():
            assert node.name in series, f"no node reports {node.name}"
            assert {each.name for each in node.matchers.matchers} <= series[node.name], node
            return series[node.name]
        case promql_parser.MatrixSelector():
            return labels_of(node.vector_selector, series)
        case promql_parser.AggregateExpr():
            inner = labels_of(node.expr, series)
            kept = set(node.modifier.labels) if node.modifier else set()
            assert kept <= inner, node
            return inner if str(node.op) == "topk" else kept
        case promql_parser.BinaryExpr():
            left, right = labels_of(node.lhs, series), labels_of(node.rhs, series)
            assert left == right or not (left and right), f"the sides of {node} never match"
            return left | right
        case promql_parser.Call():
            return set().union(*(labels_of(each, series) for each in node.args))
    assert isinstance(node, promql_parser.NumberLiteral), node
    return set()


def check(query, caption, series):
    labels = labels_of(promql_parser.parse(query.replace("$__rate_interval", "1m")), series)
    assert set(re.findall(r"{{(?: \$labels\.)?(\w+) ?}}", caption)) <= labels, caption


async def reported_series(cluster):
    api, *_ = await start(cluster, 3)
    node = cluster.nodes[0]
    await node.declare("jobs")
    await node.declare("log", "stream")
    async with node.client() as client:
        await client.call(client.channel.basic_qos, prefetch_count=1)
        await client.call(client.channel.basic_consume, "log", lambda *_: None)
        await trio.sleep(1)
        text = (await api("GET", "/metrics")).body.decode()
    series = defaultdict(set, up=TARGET_LABELS)
    for family in text_string_to_metric_families(text):
        if family.name.startswith("leveret_tls_"):  # Simulated nodes have no certificate.
            series[family.name] |= TARGET_LABELS
        for sample in family.samples:
            series[sample.name] |= TARGET_LABELS | set(sample.labels)
    return series


@story()
async def test_every_query_fits_what_a_node_reports(cluster):
    series = await reported_series(cluster)
    for alert in ALERTS:
        check(alert["expr"], alert["annotations"]["summary"], series)
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            check(target["expr"], target.get("legendFormat", ""), series)
    for variable in DASHBOARD["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        check(query, "{{" + label + "}}", series)

    for wrong in ("leveret_queue_depth", "sum by (node) (leveret_queues)", 'up{zone="a"}'):
        with pytest.raises(AssertionError):
            check(wrong, "", series)


def test_the_manual_lists_every_alert():
    rows = re.findall(
        r"^\| `(Leveret\w+)` \|.*\| (\w+) \| (\w+) \|$",
        (CHECKOUT / "docs/monitoring.md").read_text(),
        re.MULTILINE,
    )
    assert rows == [(each["alert"], each["for"], each["labels"]["severity"]) for each in ALERTS]
