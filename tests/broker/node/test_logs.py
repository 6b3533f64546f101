import io
import json
import logging
import os

import pytest
import structlog

from broker.node import logs
from broker.node.log_files import LogFile, LogOutputs


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def logging_of_its_own(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    yield
    logging.root.setLevel(level)
    logging.captureWarnings(False)
    structlog.reset_defaults()


def test_away_from_a_terminal_each_event_is_one_line_of_json():
    log = logs.configure("info", output := io.StringIO())
    log.debug("too quiet")
    log.info("queue declared", queue="a\nb", tag=b"\xff")
    logging.getLogger("library").warning("100%% of %s", "it")

    ours, theirs = map(json.loads, output.getvalue().splitlines())
    assert (ours["event"], ours["level"], ours["queue"]) == ("queue declared", "info", "a\nb")
    assert (theirs["event"], theirs["level"]) == ("100% of it", "warning")
    assert theirs["logger"] == "library"


def test_users_text_cannot_steer_a_terminal():
    log = logs.configure("info", output := Terminal())
    log.info("refused \x1b[2J", queue="grüß\nforged\u202e", names=["\x9b"])

    (line,) = output.getvalue().splitlines()
    assert line.isprintable()
    assert "refused \\x1b[2J" in line and "grüß\\nforged\\u202e" in line


def test_a_traceback_is_indented_and_shows_no_local_variables():
    log = logs.configure("info", output := Terminal())
    password = "hunter" + "2"
    try:
        raise ValueError(f"{len(password)}\n\x1b[31mforged")
    except ValueError:
        log.exception("it broke")

    _, *traceback = output.getvalue().splitlines()
    assert traceback[-2:] == ["    ValueError: 7", "    \\x1b[31mforged"]
    assert password not in output.getvalue()


def test_logging_goes_on_after_the_disk_was_full():
    class FullOnce(io.StringIO):
        def write(self, text):
            if "first" in text:
                raise OSError(28, "No space left on device")
            return super().write(text)

    log = logs.configure("info", output := FullOnce())
    log.info("first")
    log.info("second")
    assert json.loads(output.getvalue())["event"] == "second"


def test_a_file_has_its_own_level_and_form_and_is_rotated(tmp_path):
    file = LogFile(tmp_path / "logs/node.log", "debug", rotate_above_bytes=1, kept_files=2)
    log = logs.configure("error", output := io.StringIO(), LogOutputs(file=file))
    for number in range(4):
        log.debug(f"line\n{number}")
    kept = {path.name: path.read_text().split()[-1] for path in file.path.parent.iterdir()}
    assert kept == {"node.log": r"line\n3", "node.log.0": r"line\n2", "node.log.1": r"line\n1"}
    assert output.getvalue() == ""


def test_a_daily_file_is_rotated_at_its_first_line_of_another_day(tmp_path):
    file = LogFile(tmp_path / "node.log", rotate_at_hour=0, kept_files=1)
    file.write("old")
    os.utime(file.path, (0, 0))
    file.write("new")
    assert (file.path.read_text(), (tmp_path / "node.log.0").read_text()) == ("new", "old")


def test_the_level_changes_for_loggers_that_exist_already():
    log = logs.naming_groups(logs.configure("info", output := io.StringIO()), lambda _: {"q": "a"})
    for level in ("debug", "none", "warning"):
        logs.set_level(level)
        log.debug(level, group=2)
        logging.getLogger("library").error(level)
    lines = [json.loads(line) for line in output.getvalue().splitlines()]
    assert [(line["event"], line["level"], line.get("q")) for line in lines] == [
        ("debug", "debug", "a"),
        ("debug", "error", None),
        ("warning", "error", None),
    ]
