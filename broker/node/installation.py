"""Tells a command about the node on its own machine, from the variables that both are given.

In the image, every command gets the node's LEVERET_DATA_DIR and LEVERET_CONFIG, and runs as the
node's user. This module imports little, so that commands start quickly.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from broker.model.errors import FatalError
from broker.model.product import DEFAULT_DATA_DIR
from broker.node.rabbitmq import files, plugins
from broker.textfiles import read_text


def data_directory(environment: Mapping[str, str]) -> Path:
    """The data directory of a node that was started without `--data-dir`. Raises FatalError."""
    if given := environment.get("LEVERET_DATA_DIR"):
        return Path(given).expanduser()
    config = _config(environment)
    if config and not files.is_rabbitmq_config(config):
        table = read_toml(config)
        if written := table.get("data_dir") or table.get("data-dir"):
            return config.parent / Path(str(written)).expanduser()
    return DEFAULT_DATA_DIR


def plugins_file(environment: Mapping[str, str]) -> Path | None:
    """The `enabled_plugins` that the node reads at its start if it exists, or None if none."""
    config = _config(environment)
    is_read = config and files.is_rabbitmq_config(config)
    return plugins.plugins_file(config, environment) if config and is_read else None


def enabled_plugins(environment: Mapping[str, str]) -> list[str] | None:
    """The plugins that the node's list names, or None if it has no list.

    The list opens and closes only the ports of `plugins.PORTS_OF`. Without one, the ports of the
    management and stream plugins are open. Raises FatalError.
    """
    config = _config(environment)
    if config is None or not files.is_rabbitmq_config(config):
        return None
    return plugins.listed_plugins(config, environment)


def read_toml(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FatalError(f"{path} is not valid TOML: {error}") from error


def _config(environment: Mapping[str, str]) -> Path | None:
    return Path(given) if (given := environment.get("LEVERET_CONFIG")) else None
