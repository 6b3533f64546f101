"""Sums up what an import would change, and warns of what it would destroy."""

from collections import Counter

from broker.catalog.records import PolicyRecord, UserRecord
from broker.catalog.view import CatalogView
from broker.core.policy_preview import PolicyPreview
from broker.diagnosis.wording import count
from broker.http.calls import Json
from broker.http.differences import differences
from broker.http.importing import ImportStep, SkippedEntry
from broker.http.users import is_administrator
from broker.http.warnings import MOST_WARNINGS, first_warnings
from broker.pacing import paced


async def risks_of_import(
    steps: list[ImportStep],
    skipped: list[SkippedEntry],
    catalog: CatalogView,
    preview: PolicyPreview,
) -> Json:
    """Each policy is judged by itself, against the queues and policies that exist now."""
    new, replaced = dict[str, str](), dict[str, str]()  # The section of each entry.
    users: dict[str, object] = dict(catalog.now.users)
    warnings: list[str] = []
    async for step in paced(steps):
        if step.is_new:
            new[step.entry] = step.section
        elif not any(differences(step.before, step.after)):
            continue
        elif step.entry not in new:
            replaced[step.entry] = step.section
        if isinstance(step.after, UserRecord):
            users[step.after.name] = step.after
        elif isinstance(step.after, PolicyRecord) and step.after.vhost in catalog.now.vhosts:
            effects = preview.of_policy(step.after)
            if dropped := sum([effect.messages_dropped or 0 async for effect in effects]):
                warnings.append(f"{step.entry} would drop {count(dropped, 'message')}.")
    warnings += [f"{each.entry} is skipped: {each.cause}" for each in skipped[:MOST_WARNINGS]]
    return {
        "new": Counter(new.values()),
        "replaced": Counter(replaced.values()),
        "skipped": len(skipped),
        "keeps_an_administrator": any(map(is_administrator, users.values())),
        "warnings": first_warnings(warnings),
    }
