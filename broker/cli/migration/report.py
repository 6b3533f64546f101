"""Puts a survey and the results of a migration into tables and sentences."""

from collections.abc import Iterator, Sequence

from broker.cli.api import Json
from broker.cli.migration.old_cluster import OldCluster, OldQueue, number_in
from broker.cli.migration.survey import Survey, without_index
from broker.cli.output import Output, count
from broker.node.sizes import format_size

MOST_NAMED = 20  # In one sentence. The tables have every queue.
_COUNTED = ("vhosts", "users", "permissions", "policies", "exchanges", "queues", "bindings")


class Report:
    """Prints tables and sentences. With JSON the sentences go to standard error."""

    def __init__(self, out: Output) -> None:
        self.out = out
        self.say = out.warning if out.is_json else out.line

    def section(self, title: str, lines: Sequence[str]) -> None:
        if lines:
            self.say("")
            self.say(title)
            for line in lines:
                self.say(f"  - {line}")

    def show_plan(self, old: OldCluster, survey: Survey, with_table: bool) -> None:
        entries = ", ".join(f"{key} {len(survey.definitions.get(key) or ())}" for key in _COUNTED)
        self.say(f"From {old}: {entries}.")
        if with_table:
            rows = [
                row_of(each.queue)
                | {"messages": each.messages, "bytes": each.size_bytes, "replicas": each.replicas}
                for each in survey.planned
            ]
            self.out.table(rows, ["vhost", "name", "type", "messages", "bytes", "replicas"])
        self.say(_disk_needed(survey))
        self.section("Classic queues that would have only one copy:", [*_single_copies(survey)])
        self.section("What differs here:", [*_differences(old, survey)])
        problems = [f"{each.queue}: {each.problem}" for each in survey.planned if each.problem]
        self.section("What cannot be taken:", [*problems, *never_taken(survey)])


def row_of(queue: OldQueue) -> Json:
    return {"vhost": queue.vhost, "name": queue.name, "type": queue.type}


def listing(items: Sequence[object]) -> str:
    more = f", and {len(items) - MOST_NAMED:,} more" if len(items) > MOST_NAMED else ""
    return ", ".join(map(str, items[:MOST_NAMED])) + more


def never_taken(survey: Survey) -> Iterator[str]:
    for queue, reason in survey.staying:
        yield f"{queue}, with {count(number_in(queue.row, 'messages'), 'message')}: {reason}"
    for exchange in survey.old_exchanges:
        if exchange["type"] == "x-delayed-message" or "x-delayed-exchange" in exchange["arguments"]:
            yield (
                f"the messages that wait in the delayed exchange '{exchange['name']}' in vhost "
                f"'{exchange['vhost']}': --follow moves each once it is due"
            )
    yield from survey.refused


def _disk_needed(survey: Survey) -> str:
    planned, nodes = survey.planned, [each for each in survey.new_nodes if each["running"]]
    needed = sum((each.size_bytes or 0) * each.replicas for each in planned)
    free = sum(
        max(0, number_in(each, "disk_free") - number_in(each, "disk_free_limit")) for each in nodes
    )
    messages = count(sum(each.messages for each in planned), "message")
    text = (
        f"{messages} would move. With their replicas they need about {format_size(needed)} of "
        f"disk, and {format_size(free)} is free on {count(len(nodes), 'node')}."
    )
    if unknown := [each.queue for each in planned if each.size_bytes is None]:
        text += f" The old cluster does not tell the size of {listing(unknown)}."
    return text + (" That is NOT ENOUGH." if needed > free else "")


def _single_copies(survey: Survey) -> Iterator[str]:
    if found := [e.queue for e in survey.planned if e.queue.type == "classic" and e.replicas == 1]:
        yield listing(found)
        yield (
            "An operator policy with `ha-mode` gives them replicas, and keeps their own policies. "
            "After the move, so does `leveret ctl alter_queue QUEUE --type quorum`."
        )


def _differences(old: OldCluster, survey: Survey) -> Iterator[str]:
    queues = [each.queue for each in survey.planned]
    changed = [without_index(e["entry"]) for e in survey.changes if e["changes"] and not e["new"]]
    hashing = [
        f"'{each['name']}' in vhost '{each['vhost']}'"
        for each in survey.definitions["exchanges"]
        if each["type"] == "x-consistent-hash"
    ]
    protocols = _protocols_of(old.overview) - _protocols_of(survey.new_overview) - {"clustering"}
    streams = [each for each in queues if each.kind == "stream"]
    findings: list[tuple[Sequence[object], str]] = [
        (changed, "These exist here, and are overwritten"),
        (sorted(protocols), "The old cluster has listeners that this one lacks"),
        (
            [each for each in queues if each.kind == "queue" and each.row.get("consumers")],
            "Consumers are still connected, and the migration competes with them for",
        ),
        (
            [each for each in queues if each.option("message-ttl") is not None],
            "A message's TTL starts again when it arrives in",
        ),
        (
            [each for each in queues if each.option("expires")],
            "Unless a client uses them in time, these expire here with their messages",
        ),
        (
            streams if old.stream_address else [],
            "The filter values that stream clients gave are not copied, so a consumer that filters "
            "needs `match-unfiltered` to get their old messages from",
        ),
        (
            [] if old.stream_address else streams,
            "Without the stream protocol, messages are converted to AMQP 0-9-1 and get a new time, "
            "and RabbitMQ leaves out compressed sub-batches. That concerns",
        ),
        (
            streams if old.is_lavinmq and survey.stream_dialect != "lavinmq" else [],
            "The nodes lack `--stream-dialect lavinmq`, so consumers get RabbitMQ's rules from",
        ),
        ([] if old.is_leveret else hashing, "Keys map to other queues in the exchanges"),
        (
            [f"{each['component']} '{each['name']}'" for each in survey.imported.stopped],
            "These are imported as stopped, until `leveret ctl start_bridges`",
        ),
    ]
    return (f"{text}: {listing(found)}." for found, text in findings if found)


def _protocols_of(overview: Json) -> set[str]:
    return {each["protocol"] for each in overview["listeners"]}
