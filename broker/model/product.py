"""What Leveret calls itself to clients and tools."""

PRODUCT = "Leveret"
VERSION = "0.1.0"
RABBITMQ_VERSION = "4.2.0"  # Tools choose features by it.
