"""What Leveret calls itself to clients and tools, and its directory."""

from pathlib import Path

PRODUCT = "Leveret"
VERSION = "0.2.0"
RABBITMQ_VERSION = "4.2.0"  # Tools choose features by it.
DEFAULT_DATA_DIR = Path("leveret-data")
WARNINGS_HEADER = "Leveret-Warnings"  # Of an HTTP answer that is a success.
