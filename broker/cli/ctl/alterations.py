"""The verb that changes a queue in place, and the previews of such a change and of a policy."""

from itertools import groupby
from operator import itemgetter

import click

from broker.cli.api import Json, path
from broker.cli.ctl.replicas import await_placement
from broker.cli.ctl.verbs import VerbSection, parse_object
from broker.cli.effects import warnings_about
from broker.cli.output import count, shown_value
from broker.cli.remote import CommandContext

section = VerbSection("Changes in place")

_COLUMNS = (
    "name",
    "kind",
    "old_policy",
    "new_policy",
    "changes",
    "messages_dropped",
    "ignored_keys",
)


@section.verb()
@click.argument("queue")
@click.argument("arguments", required=False)
@click.option("--type", "kind", metavar="classic|quorum", help="The queue's new type.")
@click.option("--forget-former", is_flag=True, help="Refuse its earlier declarations from now on.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even if messages would be dropped.")
@click.option("--no-wait", is_flag=True, help="Do not wait for its replicas.")
def alter_queue(
    remote: CommandContext, queue: str, arguments: str | None, kind: str | None, **flags: bool
) -> None:
    """Change a queue's type or arguments, keeping its messages and clients.

    ARGUMENTS is a JSON object, as in {"x-max-length": 5000, "x-message-ttl": null}, in which null
    removes an argument.
    """
    route = path("queues/{}/{}", remote.vhost, queue)
    table = {} if arguments is None else parse_object(arguments, "ARGUMENTS")
    body = {"type": kind, "arguments": table, "forget_former": flags["forget_former"]}
    effect = remote.api.call("PATCH", route, body, {"dry_run": "true"})
    if flags["dry_run"]:
        if remote.out.is_json:
            remote.out.json(effect)
        else:
            remote.out.table([_row(effect)], _COLUMNS)
        remote.out.remark("Dry run: nothing was changed.")
        return
    for warning in warnings_about(effect):
        remote.out.warning(warning)
    if effect["messages_dropped"] != 0:
        remote.confirm("Go on?", flags["yes"])
    remote.api.call("PATCH", route, body)
    if effect["changes"]:
        remote.out.remark(f"Changed {_row(effect)['changes']}.")
    if not flags["no_wait"]:
        await_placement(remote, queue)
    remote.out.done(f"Altered queue '{queue}' in vhost '{remote.vhost}'.")


def preview_policy(remote: CommandContext, route: str, policy: Json) -> None:
    preview = remote.api.call("POST", f"{route}/preview", policy)
    if remote.out.is_json:
        remote.out.json(preview)
        return
    remote.out.table([_row(each) for each in preview["effects"]], _COLUMNS)
    for warning in preview["warnings"]:
        remote.out.warning(warning)
    for name, number in preview["displaced"].items():
        remote.out.warning(f"{number:,} would lose the policy '{name}'.")
    if uncounted := preview["uncounted_queues"]:
        remote.out.warning(f"No leader could count the messages of {count(uncounted, 'queue')}.")
    dropped = count(preview["messages_dropped"], "message")
    remote.out.remark(
        f"Dry run: {preview['changed']:,} would change, and {dropped} would be dropped. "
        "Nothing was changed."
    )


def _row(effect: Json) -> Json:
    changes = ", ".join(
        f"{each['key']}: {shown_value(each['old'])} -> {shown_value(each['new'])}"
        for each in effect["changes"]
    )
    ignored = "; ".join(
        f"{', '.join(each['key'] for each in alike)}: {reason}"
        for reason, alike in groupby(effect["ignored_keys"], itemgetter("reason"))
    )
    return effect | {"changes": changes, "ignored_keys": ignored}
