"""`alter_queue`, `apply --alter` and `set_policy --dry-run`."""

import json
import re


def queue(operator, *columns):
    [row] = operator.json("list_queues", *columns)
    return tuple(row.values())


def test_alter_queue_asks_before_it_drops_messages(operator):
    operator.declare("orders", "classic", x_message_ttl=60_000)
    operator.publish("orders", "1", "2", "3")
    operator.ctl("set_policy old orders '{\"expires\": 90000}' --apply-to classic_queues")

    done = operator.run("ctl alter_queue orders --type quorum '{\"x-message-ttl\": null}'")
    assert "it leaves the policy 'old'" in done.stderr
    assert queue(operator, "type", "arguments") == ("quorum", {"x-queue-type": "quorum"})

    lower = "alter_queue orders '{\"x-max-length\": 1}'"
    assert "max-length: unset -> 1\t2" in operator.ctl(f"{lower} --dry-run")
    for typed in ("n\n", ""):
        assert "nothing was changed" in operator.error(f"ctl {lower}", stdin=typed)
    assert queue(operator, "messages") == (3,)
    operator.ctl(f"{lower} --yes")
    assert queue(operator, "messages") == (1,)
    assert "to stream" in operator.error("ctl alter_queue orders --type stream")


def test_alter_queue_names_the_arguments_that_change_nothing(operator):
    operator.declare("orders", "classic", x_max_priority=5, x_note="kept")
    operator.ctl("set_policy cap orders '{\"max-length\": 5}'")
    arguments = {
        "x-mesage-ttl": None,
        "x-max-lenght": 1,
        "x-max-length": 9,
        "x-delivery-limit": "3",
        "x-message-ttl": 9000,
    }

    done = operator.run(f"ctl alter_queue orders --type quorum '{json.dumps(arguments)}'")

    ignored = dict(re.findall(r"'(.+)' changes nothing: (.+)\.", done.stderr))
    assert ignored.pop("x-delivery-limit").startswith("it is not an integer")
    assert ignored == {
        "x-mesage-ttl": "the queue has no such argument to remove",
        "x-max-lenght": "it is not an option of any queue (did you mean 'x-max-length'?)",
        "x-max-length": "the value in a policy wins",
        "x-max-priority": "it has no effect on the type quorum",
    }
    assert "message-ttl: unset -> 9000, delivery-limit: unset -> 20" in done.stderr


def test_apply_alter_makes_a_queue_match_its_file(operator):
    operator.declare("orders", "classic", x_max_length=5)
    operator.publish("orders", "paid")
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 3}
    entry = {"name": "orders", "durable": True, "arguments": arguments}
    file = json.dumps({"queues": [entry]})
    assert "inequivalent arg" in operator.error("apply -f -", stdin=file)

    shown = operator.run("apply -f - --alter --dry-run", stdin=file).stdout
    assert "exists\targuments.x-max-length: 5 -> unset" in shown
    assert queue(operator, "type") == ("classic",)
    assert "1 changed" in operator.run("apply -f - --alter", stdin=file).stderr
    assert "0 changed" in operator.run("apply -f - --alter", stdin=file).stderr
    assert queue(operator, "arguments", "messages") == (arguments, 1)

    file = json.dumps({"queues": [entry | {"arguments": {"x-max-length": 0}}]})
    warned = operator.run("apply -f - --alter --dry-run", stdin=file).stderr
    assert "Queue 'orders': The new limits drop 1 message." in warned
    assert queue(operator, "messages") == (1,)

    file = json.dumps({"queues": [entry | {"auto_delete": True}]})
    assert "'auto_delete' is fixed" in operator.error("apply -f - --alter", stdin=file)


def test_a_dry_run_of_set_policy_shows_its_effects_and_sets_nothing(operator):
    operator.declare("orders")
    operator.publish("orders", "1", "2", "3")
    operator.ctl('set_policy dlx orders \'{"dead-letter-exchange": "dlx"}\'')

    done = operator.run("ctl set_policy cap ^o '{\"max-length\": 1}' --priority 1 --dry-run")

    changes = 'max-length: unset -> 1, dead-letter-exchange: "dlx" -> unset'
    assert done.stdout.splitlines()[1:] == [f"orders\tquorum\tdlx\tcap\t{changes}\t2\t"]
    assert "1 would lose the policy 'dlx'" in done.stderr
    assert queue(operator, "policy", "messages") == ("dlx", 3)
