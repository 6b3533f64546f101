"""The verb that says what is wrong or at risk."""

import click

from broker.cli.api import Json, path
from broker.cli.ctl.verbs import VerbSection
from broker.cli.output import Output
from broker.cli.remote import CommandContext

section = VerbSection("Diagnosis")


@section.verb()
@click.argument("queue", required=False)
def diagnose(remote: CommandContext, queue: str | None) -> None:
    """Say what is wrong or at risk, why, and what to do.

    It examines the whole cluster, the vhost of --vhost, or one QUEUE. It exits with 0 whatever it
    finds; a script can read `status` from --json.
    """
    if queue is not None:
        route = path("diagnosis/{}/{}", remote.vhost, queue)
    else:
        route = "diagnosis" if remote.named_vhost is None else path("diagnosis/{}", remote.vhost)
    diagnosis = remote.api.get(route)
    if remote.out.is_json:
        remote.out.json(diagnosis)
    else:
        _explain(remote.out, diagnosis)


def _explain(out: Output, diagnosis: Json) -> None:
    """Findings that have one cause and one remedy are printed together."""
    by_cause: dict[tuple[str, str], list[Json]] = {}
    for finding in diagnosis["findings"]:
        by_cause.setdefault((finding["why"], finding["advice"]), []).append(finding)
    for (why, advice), findings in by_cause.items():
        for finding in findings:
            out.line(f"{finding['severity'].capitalize()}: {finding['what']}")
        out.line(f"  Why: {why}")
        out.line(f"  What to do: {advice}")
        out.line()
    for kind, number in diagnosis["omitted"].items():
        out.line(f"Not shown: {number:,} more of the kind {kind}. Ask about one vhost or queue.")
    out.line(diagnosis["summary"])
