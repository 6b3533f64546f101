"""What a node tells clients about itself and its cluster."""

import msgspec

from broker.catalog.catalog import Catalog
from broker.model.product import RABBITMQ_VERSION, VERSION
from cluster.interface import MetadataView

CLUSTER_NAME = "cluster_name"  # The global parameter.


def cluster_name(metadata: MetadataView[Catalog]) -> str:
    """Until it is given one, the name of the first of its present nodes."""
    if named := metadata.catalog.parameters.get(CLUSTER_NAME):
        return msgspec.json.decode(named, type=str)
    return next(iter(metadata.registry.nodes))


def server_properties(product: str, metadata: MetadataView[Catalog]) -> dict[str, str]:
    return {
        "product": product,
        "version": RABBITMQ_VERSION,  # Clients choose features by it.
        "leveret_version": VERSION,
        "platform": "Python",
        "cluster_name": cluster_name(metadata),
        # Some clients require these two.
        "copyright": "",
        "information": "A Raft-replicated message broker",
    }
