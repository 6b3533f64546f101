import pytest

from broker.catalog.policy_keys import can_follow, check_definition, merge
from broker.model.errors import (
    InvalidRequestError,
)


@pytest.mark.parametrize(
    ("definition", "named"),
    [
        ({}, "definition"),
        ({"max-length": True}, "max-length"),
        ({"max-age": "7 days"}, "max-age"),
        ({"overflow": ["drop-head"]}, "overflow"),
        ({"ha-mode": "exactly"}, "ha-params"),
        ({"ha-mode": "nodes", "ha-params": 2}, "ha-params"),
        ({"ha-mode": "all", "ha-params": 2}, "ha-params"),
        ({"federation-upstream": "a", "federation-upstream-set": "all"}, "federation-upstream-set"),
    ],
)
def test_a_bad_definition_names_its_key(definition, named):
    with pytest.raises(InvalidRequestError, match=f"'{named}'"):
        check_definition(definition, is_operator=False)


def test_an_operator_caps_limits_and_raises_replicas():
    user = {"delivery-limit": -1, "max-length": 5, "target-group-size": 5, "overflow": "drop-head"}
    operator = {
        "delivery-limit": 9,
        "max-length": 7,
        "target-group-size": 3,
        "overflow": "reject-publish",
    }
    assert merge(user, operator) == operator | {"max-length": 5, "target-group-size": 5}


def test_a_mirroring_policy_does_not_bring_its_ttl_to_quorum_queues_unless_it_asks_for_them():
    mirrored = {"ha-mode": "all", "message-ttl": 1}
    assert [can_follow(kind, mirrored) for kind in ("classic", "quorum")] == [True, False]
    assert can_follow("quorum", mirrored | {"queue-type": "quorum"})
