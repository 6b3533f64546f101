"""The positions of shovels in their source streams, as a backup holds them."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from broker.bridges.shovel_definition import read_shovel
from broker.bridges.stream_positions import MAX_OFFSET, NOT_A_STREAM
from broker.catalog.bridges import SHOVEL, Bridges, StoreShovelPosition, StreamPosition
from broker.model.errors import InvalidRequestError


class SavedPosition(Struct):
    """Says where one shovel resumes."""

    vhost: str
    name: str
    is_local: bool  # Whether its stream is in the same cluster, and so in the same backup.
    position: StreamPosition

    def after_restore(self, saved_groups: Collection[int]) -> "SavedPosition":
        """A restored stream has another identity. It is empty unless its messages were saved."""
        if not self.is_local:
            return self
        offset = self.position.offset if self.position.identity in saved_groups else 0
        return replace(self, position=replace(self.position, offset=offset, identity=None))


def positions_to_save(bridges: Bridges) -> Iterator[SavedPosition]:
    for each in [each for table in bridges.parameters.values() for each in table.values()]:
        if (position := bridges.positions.get(each.serial)) and position.offset != NOT_A_STREAM:
            uris = read_shovel(msgspec.json.decode(each.json)).source_uris
            yield SavedPosition(each.vhost, each.name, not any(uri.host for uri in uris), position)


def change_to_restore(bridges: Bridges, saved: SavedPosition) -> StoreShovelPosition | None:
    """None if the shovel is gone or has a position of its own. Raises InvalidRequestError."""
    if not 0 <= saved.position.offset <= MAX_OFFSET:
        raise InvalidRequestError(f"an offset must be from 0 to {MAX_OFFSET}")
    shovel = bridges.find(saved.vhost, SHOVEL, saved.name)
    if shovel is None or shovel.serial in bridges.positions:
        return None
    return StoreShovelPosition(shovel.vhost, shovel.name, shovel.serial, saved.position)
