"""The comparison with RabbitMQ reports what differs, and holds the manual to it."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from chaos.clusters.base import HTTP_PORT
from chaos.clusters.processes import loopback_hosts
from chaos.compare import listed
from chaos.compare.cases import Answer, Suite, Target
from chaos.compare.command import SUITES, compare
from chaos.compare.comparison import Comparison
from chaos.compare.http.client import Request
from chaos.compare.http.world import case_of

LEVERET, RABBITMQ = Target("127.0.0.1"), Target("127.0.0.2")
ANSWER = {"status": 200, "reason": "fine", "field durable": "boolean"}


def rows(*lines):
    table = "\n".join(["| Request | Differs in | Why |", "|---|---|---|", *lines])
    return listed.read_rows(f"## Answers\n\n{table}\n\n## Other\n\n| a |\n|---|\n| b |", "Answers")


def compared(ours, *lines):
    """A case of two requests, to the first of which Leveret answers `ours`."""

    def case(target):
        yield Answer("GET queue", "GET queues/q", ours if target == LEVERET else ANSWER)
        yield Answer("GET overview", "GET overview", ANSWER)

    comparison = Comparison(rows(*lines), LEVERET, RABBITMQ)
    comparison.run_case(case)
    return comparison


def test_equal_answers_pass_and_so_does_an_added_field():
    comparison = compared(ANSWER | {"field zone": "text"})
    assert (comparison.has_passed, comparison.requests) == (True, 2)


@pytest.mark.parametrize("aspect", ANSWER)
def test_a_changed_or_missing_aspect_is_reported(aspect):
    for ours in ANSWER | {aspect: "planted"}, {k: v for k, v in ANSWER.items() if k != aspect}:
        comparison = compared(ours)
        assert not comparison.has_passed
        assert f"UNLISTED `GET queue` in `{aspect}`" in "\n".join(comparison.report(False))


def test_a_case_ends_at_a_different_status_which_alone_is_reported():
    comparison = compared({"status": 404})
    assert (comparison.requests, list(comparison.unlisted)) == (1, [("GET queue", "status")])


@pytest.mark.parametrize(
    ("row", "passes"),
    [
        ("| `GET q*` | `status` | Because. |", True),
        ("| `GET queue` | `status=404` | Because. |", True),
        ("| `GET queue` | `status!=200` | Because. |", True),
        ("| `GET queue` | `status!=500` | Because. |", False),
        ("| `GET queue` | `status=400` | Because. |", False),
        ("| `GET overview` | `status` | Because. |", False),
        ("| `GET queue`, `GET overview` | `status` | One of these is outdated. |", False),
        ("| `GET queue` | `status`, `reason` | One of these is outdated. |", False),
    ],
)
def test_the_list_must_name_exactly_what_differs(row, passes):
    assert compared({"status": 404}, row).has_passed == passes


def test_a_row_needs_a_reason():
    with pytest.raises(listed.ListError, match="needs requests, aspects and a reason"):
        rows("| `GET queue` | `status` | |")


def test_the_seed_decides_which_cases_are_drawn():
    def drawn_with(seed):
        numbers = []

        def draw(random):
            numbers.append(random.random())
            return lambda _: (answer for answer in [Answer("GET", "GET", ANSWER)])

        Comparison([], LEVERET, RABBITMQ).run(Suite("", lambda: iter(()), draw), seed, requests=5)
        return numbers

    assert drawn_with(1) == drawn_with(1) != drawn_with(2)
    assert len(drawn_with(1)) == 5


def test_the_manual_has_a_table_for_each_suite():
    for suite in SUITES.values():
        assert listed.read_rows(listed.PAGE.read_text(), suite.heading)


def test_only_loopback_addresses_are_taken():
    result = CliRunner().invoke(compare, ["--leveret", "no address"])
    assert result.exit_code == 2
    assert "must be a loopback address" in result.output


QUEUES = [{"name": "orders", "messages": 3, "message_stats": {"ack": 1}}]


@contextmanager
def answering_once(host, status=200, phrase="OK", body=QUEUES):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status, phrase)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer((host, HTTP_PORT), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield Target(host)


@pytest.mark.parametrize(
    ("planted", "aspects"),
    [
        ({"body": [QUEUES[0] | {"messages": 4}]}, []),
        ({"status": 201}, ["status"]),
        ({"phrase": ""}, ["phrase"]),
        ({"body": [QUEUES[0] | {"name": "other"}]}, ["value name"]),
        ({"body": [QUEUES[0] | {"messages": 3.0}]}, ["field messages"]),
        ({"body": [QUEUES[0] | {"message_stats": {}}]}, ["field message_stats.ack"]),
    ],
)
def test_a_difference_that_is_planted_in_an_http_answer_is_found(planted, aspects):
    first, second = loopback_hosts(2)
    with answering_once(first, **planted) as ours, answering_once(second) as theirs:
        comparison = Comparison([], ours, theirs)
        comparison.run_case(case_of([Request("GET queues")], 1))
    assert list(comparison.unlisted) == [("GET queues", aspect) for aspect in aspects]


@pytest.mark.skipif(
    not os.environ.get("COMPARE_RABBITMQ"),
    reason="needs RabbitMQ, or micromamba to fetch it: set COMPARE_RABBITMQ=1, as .ci/run does",
)
@pytest.mark.timeout(1200)
def test_leveret_differs_from_rabbitmq_only_as_listed():
    run = subprocess.run([sys.executable, "-m", "chaos", "compare"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
