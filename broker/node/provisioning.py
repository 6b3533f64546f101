"""Puts what the settings describe into the catalog: the first user, a name and definitions."""

from hashlib import sha256
from pathlib import Path
from random import Random

import msgspec
import trio
from msgspec.structs import replace

from broker.auth.passwords import PasswordHasher
from broker.catalog import changes
from broker.catalog.catalog import Catalog
from broker.catalog.defaults import VHostDefaults
from broker.catalog.records import (
    DEFAULT_VHOST,
    EVENT_EXCHANGE,
    Permission,
    UserRecord,
    event_exchange,
)
from broker.catalog.view import CatalogView
from broker.core.identity import CLUSTER_NAME
from broker.core.topology import Topology
from broker.http.calls import ApiError
from broker.http.definitions import CHANGES_PER_ENTRY
from broker.http.importing import ImportPlan
from broker.model.actor import CLUSTER, Actor, acting_as
from broker.model.errors import BrokerError, FatalError, UnavailableError
from broker.node.environment import Environment
from broker.node.settings import Settings
from broker.textfiles import decode_text
from cluster.interface import MetadataView
from storage.files import read_at

IMPORTED_HASH = "imported_definition_hash"  # The global parameter, as RabbitMQ names it.
RETRY_S = 5


def bootstrap(settings: Settings, random: Random) -> changes.Change:
    """The change that fills a new cluster's catalog, and leaves any other as it is.

    `Bootstrap` can only make the vhost `/` and a user with every right in it. For anything else
    it makes a placeholder user, in a batch whose second step is refused unless that user exists.
    So the rest of the batch applies once, and in the same way on every release.
    """
    user = PasswordHasher(random, settings.password_hashing).new_user(
        settings.default_user, settings.default_pass, settings.default_user_tags
    )
    vhost, defaults = settings.default_vhost, settings.vhost_defaults
    rights = Permission(vhost, user.name, *settings.default_permissions)
    is_usual = rights == Permission(DEFAULT_VHOST, user.name, ".*", ".*", ".*")
    if is_usual and defaults == VHostDefaults() and settings.definition_files is None:
        return changes.Bootstrap(user)
    placeholder = UserRecord(random.randbytes(16).hex(), b"", user.hashing, ())
    steps: list[changes.SingleChange] = [
        changes.Bootstrap(placeholder),
        changes.SetLimit("user", placeholder.name, "max-connections", 0),
        changes.DeleteUser(placeholder.name),
        changes.DeleteVHost(DEFAULT_VHOST),
    ]
    if settings.definition_files is None:
        record = replace(defaults.record(vhost), description="Default virtual host")
        steps += [changes.PutVHost(record), changes.PutUser(user), changes.PutPermission(rights)]
        steps += defaults.changes_for(vhost, {user.name})
    return changes.Batch(steps)


class Provisioner:
    """Names the cluster and imports the definitions files, at each start of a node."""

    def __init__(
        self,
        settings: Settings,
        environment: Environment,
        metadata: MetadataView[Catalog],
        catalog: CatalogView,
        topology: Topology,
    ) -> None:
        self._settings, self._env, self._log = settings, environment, environment.log
        self._metadata, self._catalog, self._topology = metadata, catalog, topology

    async def start(self, nursery: trio.Nursery) -> None:
        """Finish before clients are served, or else once a majority is back. Raises FatalError."""
        self._declare_event_exchange()
        is_wanted = self._settings.cluster_name or self._settings.definition_files
        if is_wanted and not await self._try():
            self._log.warning("the configured name and definitions wait for a majority")
            nursery.start_soon(self._retry)

    def _declare_event_exchange(self) -> None:
        """A new vhost gets it from `VHostDefaults`, but this one may be older than the setting."""
        vhost = self._catalog.now.vhosts.get(self._catalog.vhost_defaults.event_vhost)
        if vhost and EVENT_EXCHANGE not in vhost.exchanges:
            self._catalog.submit(changes.DeclareExchange(event_exchange(vhost.name), None))

    async def _retry(self) -> None:
        try:
            while not await self._try():
                await trio.sleep(RETRY_S)
        except FatalError as error:  # The node has clients by now, and others may need its vote.
            self._log.error("the definitions were not imported", cause=str(error))

    async def _try(self) -> bool:
        if not await self._catalog.catch_up_unless_cut_off():
            return False
        try:
            with acting_as(Actor(CLUSTER.user, protocol="definitions file")):
                await self._import_all()
            if self._settings.cluster_name:
                await self._set_parameter(CLUSTER_NAME, self._settings.cluster_name)
        except UnavailableError:
            return False
        return True

    async def _import_all(self) -> None:
        settings = self._settings
        if not settings.definition_files:
            return
        if len(self._metadata.registry.nodes) < settings.expected_nodes:
            self._log.info("the definitions are left to the node that completes the cluster")
            return
        contents = {path: read_at(self._env.disk, path, 0) for path in settings.definition_files}
        digest = sha256(msgspec.msgpack.encode([*contents.values()])).hexdigest()
        if settings.skips_unchanged_definitions and self._has_parameter(IMPORTED_HASH, digest):
            self._log.info("the definitions have not changed since their import")
            return
        for path, data in contents.items():
            await self._import(path, data)
        if settings.skips_unchanged_definitions:
            await self._set_parameter(IMPORTED_HASH, digest)

    async def _import(self, path: Path, data: bytes) -> None:
        hasher = PasswordHasher(self._env.random, self._settings.password_hashing)
        plan = ImportPlan(self._settings.name, self._metadata, self._topology, hasher, None)
        try:
            text = decode_text(data, str(path))
            steps = await plan.run(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
            for start in range(0, len(steps), CHANGES_PER_ENTRY):
                batch = steps[start : start + CHANGES_PER_ENTRY]
                await self._catalog.change(changes.Batch([step.change for step in batch]))
        except UnavailableError:
            raise
        except (ApiError, BrokerError, msgspec.DecodeError, RecursionError) as error:
            raise FatalError(f"cannot import {path}: {error}") from error
        self._log.info("definitions imported", file=str(path))

    def _has_parameter(self, name: str, value: str) -> bool:
        return self._catalog.now.parameters.get(name) == msgspec.json.encode(value)

    async def _set_parameter(self, name: str, value: str) -> None:
        if not self._has_parameter(name, value):
            await self._catalog.change(changes.SetParameter(name, msgspec.json.encode(value)))
