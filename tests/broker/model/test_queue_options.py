"""Arguments, policies, redeclares and rules all follow the table of queue options."""

import pytest

from broker.catalog.policy_keys import can_follow, check_definition, merge
from broker.catalog.records import QueueRecord
from broker.formats.tables import canonical
from broker.model.errors import InvalidRequestError
from broker.model.option_row import Precedence
from broker.model.option_values import MAX_INTEGER
from broker.model.queue_options import OPTIONS, POLICY_KEYS, QUEUE_TYPES
from broker.protocols.stream.topology_commands import queue_arguments
from broker.queues.arguments import check_declaration
from broker.queues.fifo import precedence
from broker.queues.replica_counts import replicated_counts
from broker.queues.stream import rules as stream_rules
from chaos.sim.story import story
from tests.broker.http.support import start

# `x-queue-type` chooses which checks apply. tests/broker/http/test_policies.py covers it.
ROWS = [option for option in OPTIONS.values() if option.name != "queue-type"]
ARGUMENTS = [option for option in ROWS if option.argument]

# What other arguments an option needs before it is valid or has an effect.
RETRYING = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 1}
NEEDS = {
    "dead-letter-routing-key": {"x-dead-letter-exchange": "dlx"},
    "delayed-retry-type": {"x-delayed-retry-min": 1},
    "delayed-retry-min": {"x-delayed-retry-type": "all"},
    "delayed-retry-max": RETRYING,
    "cache-size": {"x-message-deduplication": True},
    "cache-ttl": {"x-message-deduplication": True},
}


def each(options):
    return pytest.mark.parametrize("option", options, ids=lambda option: option.name)


def valid_and_invalid(values):
    """Values on both sides of each bound."""
    match values.type:
        case "integer":
            low, high = values.lowest, values.highest
            return [low, high], [low - 1, high + 1, True, 1.5, str(low)]
        case "choice":
            return values.choices, ["other", 1, [values.choices[0]]]
        case "boolean":
            return [False, True], [1, "true"]
        case "text":
            return ["", "x" * 255], ["x" * 256, "é" * 128, 1]
        case "age":
            return ["1s", "07D", "9" * 20 + "Y"], ["0s", "7d", "1" * 21 + "s", 7]
    return [], [0, [], "text"]


def low_and_high(values):
    """As text, the two ages would sort the other way."""
    if values.type == "integer":
        return max(values.lowest, 0) + 1, values.highest
    return ("2h", "1D") if values.type == "age" else valid_and_invalid(values)[0][:2]


def arguments_with(option, value):
    return NEEDS.get(option.name, {}) | ({} if value is None else {option.argument_name: value})


def record(kind, arguments):
    return QueueRecord("/", "q", kind, arguments=canonical(arguments))


@each(ROWS)
def test_the_argument_and_the_policy_key_keep_to_their_bounds(option):
    valid, invalid = valid_and_invalid(option.values)
    # No field of a table can hold more than 64 bits.
    invalid = [value for value in invalid if value not in (MAX_INTEGER + 1, -MAX_INTEGER - 2)]
    for kind in option.argument:
        for value in valid:
            check_declaration(record(kind, arguments_with(option, value)))
        for value in invalid:
            if option.is_lenient:
                check_declaration(record(kind, arguments_with(option, value)))
                assert effect(kind, option, value) == effect(kind, option)
                continue
            with pytest.raises(InvalidRequestError, match=f"arg 'x-{option.name}'.*: expected"):
                check_declaration(record(kind, arguments_with(option, value)))
    if option.policy:
        valid, invalid = valid_and_invalid(option.policy_values or option.values)
        for value in valid:
            needs = {"ha-params": {"exactly": 1, "nodes": ["n1"]}.get(value)}
            needs = needs if option.name == "ha-mode" and value != "all" else {}
            check_definition({option.name: value, **needs}, is_operator=False)
        for value in invalid:
            with pytest.raises(InvalidRequestError, match=f"key '{option.name}': expected"):
                check_definition({option.name: value}, is_operator=False)


@each(ROWS)
def test_an_option_applies_only_where_the_table_says(option):
    for kind in [kind for kind in QUEUE_TYPES if kind not in option.argument]:
        queue = record(kind, {option.argument_name: ["never valid"]})
        if kind == "stream" and option.stream_refusal:
            with pytest.raises(InvalidRequestError, match=option.stream_refusal):
                check_declaration(queue)
        else:
            check_declaration(queue)
    if not option.policy:
        with pytest.raises(InvalidRequestError, match="not a recognised policy setting"):
            check_definition({option.name: 1}, is_operator=False)
        return
    assert tuple(k for k in QUEUE_TYPES if can_follow(k, {option.name: 1})) == option.policy
    if not option.operator:
        with pytest.raises(InvalidRequestError, match="an operator policy cannot set it"):
            check_definition({option.name: 1}, is_operator=True)


@story()
async def test_a_redeclare_must_repeat_the_arguments_that_the_table_compares(cluster):
    [api] = await start(cluster)
    for kind in QUEUE_TYPES:
        path, declared = f"queues/%2F/{kind}", {"x-queue-type": kind}
        declared |= {o.argument_name: low_and_high(o.values)[1] for o in ARGUMENTS}
        if kind == "stream":
            for option in ARGUMENTS:
                if option.stream_refusal:
                    del declared[option.argument_name]
        await api.ok("PUT", path, {"arguments": declared})
        await api.ok("PUT", path, {"arguments": declared | {"x-unknown": 1}})
        for option in ARGUMENTS:
            key = option.argument_name
            changed = declared | {key: low_and_high(option.values)[0]}
            left_out = {name: value for name, value in declared.items() if name != key}
            for body in ({"arguments": changed}, {"arguments": left_out}):
                if kind in option.compared:
                    assert f"inequivalent arg '{key}'" in (await api("PUT", path, body)).reason
                else:
                    await api.ok("PUT", path, body)


def winner(precedence, own, from_policy, low, high):
    by_size = {Precedence.LOWER: low, Precedence.HIGHER: high}
    return by_size.get(precedence, from_policy if precedence is Precedence.POLICY else own)


def effect(kind, option, argument=None, from_policy=None):
    arguments = arguments_with(option, argument)
    policy = {} if from_policy is None else {option.name: from_policy}
    queue = record(kind, arguments)
    if kind == "stream":
        return stream_rules.rules_of(arguments, policy, "rabbitmq"), replicated_counts(
            queue, policy
        )
    return precedence.rules_of(queue, policy), replicated_counts(queue, policy)


@each([o for o in ARGUMENTS if o.policy and o.ignored_by != QUEUE_TYPES])
def test_the_value_that_the_table_prefers_reaches_the_queue(option):
    low, high = low_and_high(option.values)
    for kind in option.policy:
        rule = option.precedence_for(kind)
        if rule is Precedence.ARGUMENT_ONLY:
            assert option.given(kind, {}, {option.name: low}) is None
            continue
        assert effect(kind, option, low) != effect(kind, option, high)
        for own, from_policy in ((low, high), (high, low)):
            expected = effect(kind, option, winner(rule, own, from_policy, low, high))
            assert effect(kind, option, own, from_policy) == expected
            assert effect(kind, option, from_policy=own) == effect(kind, option, own)


@each([o for o in POLICY_KEYS.values() if o.operator and o.values.type != "other"])
def test_an_operator_policy_is_merged_as_the_table_says(option):
    low, high = low_and_high(option.values)
    for user, operator in ((low, high), (high, low)):
        merged = merge({option.name: user}, {option.name: operator})
        assert merged == {option.name: winner(option.operator, user, operator, low, high)}


def test_an_argument_that_was_stored_unchecked_counts_as_absent():
    queue = record("quorum", {"x-max-length": "many"})
    assert precedence.rules_of(queue, {"max-length": 5}).max_length == 5


def test_the_stream_protocol_passes_on_a_streams_arguments_with_numbers_as_numbers():
    given = {
        "max-length": "5",
        "stream-compaction-key": "5",
        "queue-type": "quorum",
        "expires": "5",
    }
    assert queue_arguments(given) == {"x-max-length": 5, "x-stream-compaction-key": "5"}


@story()
async def test_a_management_user_can_read_the_table(cluster):
    [api] = await start(cluster)
    ann = await api.add_user("ann", "management")
    rows = {row["name"]: row for row in await api.get("queue-options", auth=ann)}
    assert list(rows) == list(OPTIONS)
    assert rows["overflow"]["precedence"] == {"classic": "argument", "quorum": "policy"}
    assert rows["delivery-limit"]["default"] == {"quorum": 20}
    assert (rows["max-priority"]["minimum"], rows["max-priority"]["maximum"]) == (0, 255)
    assert rows["target-group-size"]["argument"] is None
