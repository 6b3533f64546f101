"""Puts the previewed effect of a change in place into words, for `alter_queue` and `apply`."""

from collections.abc import Iterator

from broker.cli.api import Json
from broker.cli.output import count


def warnings_about(effect: Json) -> Iterator[str]:
    """What an operator may not expect of a change in place."""
    if effect["old_policy"] not in (None, effect["new_policy"]):
        yield f"With its new type it leaves the policy '{effect['old_policy']}'."
    for each in effect["ignored_keys"]:
        yield f"'{each['key']}' changes nothing: {each['reason']}."
    yield from effect["warnings"]
    if (dropped := effect["messages_dropped"]) != 0:
        amount = "an unknown number of messages" if dropped is None else count(dropped, "message")
        yield f"The new limits drop {amount}."
