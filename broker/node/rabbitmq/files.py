"""Finds RabbitMQ's configuration files. It imports little, so that commands start quickly."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from broker.model.errors import FatalError
from broker.textfiles import read_text

MAIN_FILE, FRAGMENTS, SUFFIX = "rabbitmq.conf", "conf.d", ".conf"


def is_rabbitmq_config(config: Path) -> bool:
    """Whether `--config` names RabbitMQ's kind of file, or a directory of them, and not TOML."""
    return config.is_dir() or (config.suffix.lower() == SUFFIX and not _has_own_settings(config))


def _has_own_settings(config: Path) -> bool:
    """The first release read a file of any name as TOML, such as a leveret.conf."""
    if config.name == MAIN_FILE:
        return False
    try:
        keys = {key.replace("-", "_") for key in tomllib.loads(read_text(config))}
    except (FatalError, tomllib.TOMLDecodeError, RecursionError):
        return False  # The reader of RabbitMQ's files names the fault, if there is one.
    from broker.node.settings import OPTIONS

    return keys <= OPTIONS.keys()


def home_of(config: Path) -> Path | None:
    """The directory like /etc/rabbitmq, if `config` is that or its rabbitmq.conf."""
    if not config.is_dir():
        return config.parent if config.name == MAIN_FILE else None
    return config if config.name == "rabbitmq" or (config / FRAGMENTS).is_dir() else None


def companion(config: Path, name: str, moved_to: str | None) -> Path | None:
    """Where a file that RabbitMQ keeps beside rabbitmq.conf would be. A variable may move it."""
    home = home_of(config)
    return Path(moved_to) if moved_to else home and home / name


def conf_files(config: Path, environment: Mapping[str, str]) -> list[Path]:
    """The files to read, in order. A later one overrides an earlier one."""
    home = home_of(config)
    if home is None:
        return _fragments(config) if config.is_dir() else [config]
    if not config.is_dir():
        main = [config]
    elif moved := environment.get("RABBITMQ_CONFIG_FILE"):
        main = [Path(moved.removesuffix(SUFFIX) + SUFFIX)]
    else:
        main = [home / MAIN_FILE] if (home / MAIN_FILE).exists() else []
    more = Path(environment.get("RABBITMQ_CONFIG_FILES") or home / FRAGMENTS)
    return main + (_fragments(more) if more.is_dir() else sorted(more.parent.glob(more.name)))


def visible_files(directory: Path) -> list[Path]:
    """In the order of their names. Editors and Kubernetes leave hidden ones there."""
    try:
        found = [path for path in directory.iterdir() if not path.name.startswith(".")]
        return sorted(path for path in found if not path.is_dir())
    except OSError as error:
        raise FatalError(f"cannot read {directory}: {error.strerror}") from error


def _fragments(directory: Path) -> list[Path]:
    return [path for path in visible_files(directory) if path.suffix.lower() == SUFFIX]


def files_at(path: Path) -> list[Path]:
    """A file, or the files in a directory."""
    return visible_files(path) if path.is_dir() else [path]
