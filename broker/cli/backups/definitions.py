"""Imports another cluster's definitions without locking out the user who imports them."""

from broker.catalog.bridges import SHOVEL, UPSTREAM
from broker.cli.api import Json, RefusalError
from broker.cli.backups.client import ClusterClient
from broker.cli.output import Output, count
from broker.model.errors import FatalError

BRIDGES = (SHOVEL, UPSTREAM)
_USER_FIELDS = {"users": "name", "permissions": "user", "topic_permissions": "user"}
_EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


class DefinitionsImport:
    """Declares definitions in two steps, between which the caller loads messages.

    The caller's own login and rights come last. Shovels and federation links start stopped.
    """

    def __init__(self, client: ClusterClient, out: Output, definitions: Json) -> None:
        self.new_vhosts: list[str] = []
        self.stopped: list[Json] = []
        self._client, self._out = client, out
        self._first = {key: value for key, value in definitions.items() if value is not None}
        self._last: Json = {}
        self._user = ""
        self._keeps_vhosts = False

    def postpone(self, section: str) -> None:
        self._last[section] = self._first.pop(section, [])

    def keep_existing_vhosts(self) -> None:
        """Leave the description and the limits of a vhost that exists as they are."""
        self._keeps_vhosts = True

    async def check(self) -> list[Json]:
        """Change nothing. Returns the rows of the cluster's dry run, and warns of skipped ones."""
        await self._prepare()
        whole = self._first | {
            key: self._first.get(key, []) + each for key, each in self._last.items()
        }
        try:
            rows: list[Json] = await self._post(whole, dry_run="true")
        except RefusalError as error:
            raise FatalError(f"{error} (nothing was changed)") from None
        for row in rows:
            if row.get("skipped") and "internal_cluster_id" not in row["entry"]:
                self._out.warning(f"Not imported: {row['entry']}: {row['skipped']}.")
        return rows

    async def _prepare(self) -> None:
        client, first = self._client, self._first
        self._user = user = (await client.json("GET", "whoami"))["name"]
        for section, field in _USER_FIELDS.items():
            entries = first.get(section, [])
            self._last[section] = [each for each in entries if each.get(field) == user]
            first[section] = [each for each in entries if each.get(field) != user]
        existing = {each["name"] for each in await client.json("GET", "vhosts")}
        self.new_vhosts = [
            each["name"] for each in first.get("vhosts", []) if each["name"] not in existing
        ]
        if self._keeps_vhosts:
            first["vhosts"] = [each for each in first["vhosts"] if each["name"] not in existing]
        # As when they create a vhost by hand, unless another backend has logged them in.
        if any(each["name"] == user for each in await client.json("GET", "users")):
            first["permissions"] += [
                {"user": user, "vhost": each, **_EVERYTHING} for each in self.new_vhosts
            ]
        known = set(map(_key_of, await client.json("GET", "parameters")))
        for parameter in first.get("parameters", []):
            if parameter.get("component") in BRIDGES:
                parameter.pop("stopped", None)  # One that exists keeps its state.
                if _key_of(parameter) not in known:
                    parameter["stopped"] = True
                    self.stopped.append(parameter)

    async def declare_first(self) -> None:
        await self._post(self._first)

    async def declare_last(self) -> None:
        if self._last["users"]:
            self._out.remark(f"The user '{self._user}' now gets the imported password and rights.")
        if any(self._last.values()):
            await self._post(self._last)

    def say_how_to_start_bridges(self) -> None:
        if self.stopped:
            self._out.warning(
                f"{count(len(self.stopped), 'imported bridge')} (shovels and federation upstreams) "
                "will stay stopped, so that two clusters do not compete for one source. Stop the "
                "old cluster's, and then run `leveret ctl start_bridges`."
            )

    async def _post(self, definitions: Json, **query: str) -> list[Json]:
        rows: list[Json] = await self._client.json(
            "POST", "definitions", definitions, strict="false", **query
        )
        return rows


def _key_of(parameter: Json) -> tuple[object, ...]:
    return tuple(map(parameter.get, ("vhost", "component", "name")))


def definitions_of_queue(definitions: Json, vhost: str, name: str) -> Json:
    """One queue, its vhost, the bindings that lead to it, and their exchanges."""

    def entries(section: str, field: str, names: set[str]) -> list[Json]:
        return [
            each for each in definitions[section] if each["vhost"] == vhost and each[field] in names
        ]

    if not (queues := entries("queues", "name", {name})):
        others = sorted(each["vhost"] for each in definitions["queues"] if each["name"] == name)
        advice = (
            f"; it has one in {count(len(others), 'other vhost')}, such as -p {others[0]}"
            if others
            else ""
        )
        raise FatalError(f"the backup has no queue '{name}' in vhost '{vhost}'{advice}")
    bindings = [
        each
        for each in entries("bindings", "destination", {name})
        if each["destination_type"] == "queue"
    ]
    return {
        "vhosts": [each for each in definitions["vhosts"] if each["name"] == vhost],
        "exchanges": entries("exchanges", "name", {each["source"] for each in bindings}),
        "queues": queues,
        "bindings": bindings,
    }
