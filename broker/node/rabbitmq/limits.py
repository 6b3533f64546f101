"""The keys for memory, disk, and the most that clients may use."""

from broker.catalog.defaults import CatalogLimits
from broker.model.node_limits import NodeLimits
from broker.node.machine_memory import DEFAULT_MEMORY_FRACTION, machine_bytes
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.sizes import MIB, parse_size

LARGEST_MESSAGE_BYTES = 128 * MIB
MEMORY, DISK = "vm_memory_high_watermark", "disk_free_limit"
TOTAL_MEMORY = "total_memory_available_override_value"
CONNECTIONS = ("connection_max", "ranch_connection_max", "max_connections")

KEYS: Keys = {
    f"{MEMORY}.absolute {DISK}.absolute {TOTAL_MEMORY}": parse_size,
    f"{MEMORY}.relative": values.fraction(1),
    f"{DISK}.relative": values.fraction(1000),
    "max_message_size consumer_timeout": values.integer(1),
    " ".join(CONNECTIONS): values.limit,
    "channel_max_per_node consumer_max_per_channel": values.limit,
    "vhost_max cluster_{queue,exchange}_limit": values.limit,
}


def translate(conf: Conf) -> Values:
    connections = map(conf.get, CONNECTIONS)
    found: Values = {
        "node_limits": NodeLimits(
            min((each for each in connections if each is not None), default=None),
            conf.get("channel_max_per_node"),
            conf.get("consumer_max_per_channel"),
        ),
        "catalog_limits": CatalogLimits(
            *map(conf.get, ("vhost_max", "cluster_queue_limit", "cluster_exchange_limit"))
        ),
    }
    usual_fraction = DEFAULT_MEMORY_FRACTION if conf.get(TOTAL_MEMORY) else None
    if (memory_bytes := _watermark_bytes(conf, MEMORY, usual_fraction)) is not None:
        found["memory_limit_bytes"] = max(1, memory_bytes)  # 0 blocks all publishers.
    if (disk_bytes := _watermark_bytes(conf, DISK, None)) is not None:
        found["disk_free_limit_bytes"] = disk_bytes
    if message_bytes := conf.get("max_message_size"):
        found["max_message_bytes"] = min(message_bytes, LARGEST_MESSAGE_BYTES)
        if message_bytes > LARGEST_MESSAGE_BYTES:
            conf.remark("max_message_size", "Leveret takes messages of at most 128 MiB")
    if timeout_ms := conf.get("consumer_timeout"):
        found["consumer_timeout_s"] = timeout_ms / 1000
    return found


def _watermark_bytes(conf: Conf, prefix: str, usual_fraction: float | None) -> int | None:
    """An absolute one wins. A relative one is a multiple of the memory, for the disk too."""
    absolute: int | None = conf.get(f"{prefix}.absolute")
    fraction = conf.get(f"{prefix}.relative", usual_fraction)
    if absolute is not None or fraction is None:
        return absolute
    return int(fraction * (conf.get(TOTAL_MEMORY) or machine_bytes()))
