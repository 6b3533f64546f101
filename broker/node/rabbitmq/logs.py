"""The keys that say what is logged, and where."""

import re
from pathlib import Path

from broker.node.log_files import LogFile, LogOutputs
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_path

USUAL_DIRECTORY, USUAL_FILE = "/var/log/rabbitmq", "leveret.log"
MOST_KEPT_FILES = 1000
OFF = "none"
LEVELS = {
    **{level: level for level in ("debug", "info", "warning", "error", OFF)},
    "notice": "info",
    **dict.fromkeys(("critical", "alert", "emergency"), "error"),
}

KEYS: Keys = {
    "log.{console,file,default}.level": lambda text: LEVELS[values.choice(*LEVELS)(text)],
    "log.console": values.switch,
    "log.console.stdio": values.choice("stdout", "stderr"),
    "log.{console,file}.formatter": values.choice("plaintext", "json"),
    "log.dir": parse_path,
    "log.file": parse_filled,
    "log.file.rotation.date": str,
    "log.file.rotation.size": values.integer(),
    "log.file.rotation.count": values.integer(0, MOST_KEPT_FILES),
}


def translate(conf: Conf) -> Values:
    usual = conf.get("log.default.level")
    level, file = (
        conf.get("log.console.level", usual),
        _file(conf, conf.get("log.file.level", usual)),
    )
    formatter = conf.get("log.console.formatter")
    # RabbitMQ would fall back on a file of its own, but ours would be left without any log.
    is_off = level == OFF or (conf.get("log.console") is False and file is not None)
    outputs = LogOutputs(
        has_console=not is_off or "log_level" in conf.given,
        uses_stdout=conf.get("log.console.stdio") == "stdout",
        is_json=formatter and formatter == "json",
        file=file,
    )
    return {"log_outputs": outputs} | ({"log_level": level} if level not in (None, OFF) else {})


def _file(conf: Conf, level: str | None) -> LogFile | None:
    name, directory = conf.get("log.file"), conf.path("log.dir")
    if name is None and directory is None:
        for key in conf.under("log.file"):
            conf.remark(key, "no log file is written unless log.file or log.dir is set")
        return None
    if level == OFF or str(name).lower() == "false":
        return None
    directory = Path(conf.environment.get("RABBITMQ_LOG_BASE") or directory or USUAL_DIRECTORY)
    return LogFile(
        directory / (name or USUAL_FILE),
        level or "info",
        conf.get("log.file.formatter") == "json",
        conf.get("log.file.rotation.size", 0),
        _rotation_hour(conf),
        conf.get("log.file.rotation.count", 0),
    )


def _rotation_hour(conf: Conf) -> int | None:
    key = "log.file.rotation.date"
    if not (schedule := conf.get(key, "").strip('"')):
        return None
    if daily := re.fullmatch(r"\$D([01]?[0-9]|2[0-3])", schedule):
        return int(daily[1])
    conf.remark(key, "the log is rotated each midnight, as only daily schedules are understood")
    return 0
