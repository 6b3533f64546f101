"""A rabbitmq.conf whose values have been parsed, and the shape of the table of its keys."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from broker.model.errors import FatalError
from broker.node.rabbitmq.syntax import Line
from broker.node.settings import Remark

Parse = Callable[[str], Any]
Keys = Mapping[str, Parse]  # By a pattern, as `spellings` describes.
Values = dict[str, Any]  # By the name of a field of Settings.

_SEGMENT = r"(?:\\\.|[^.])+"


def spellings(patterns: str) -> Iterator[str]:
    """Split at white space, and write out each {a,b}.

    In the result, * stands for one part of a key, and ** for all of its remaining parts.
    """
    for pattern in patterns.split():
        if found := re.fullmatch(r"(.*?)\{([^{}]*)\}(.*)", pattern):
            for each in found[2].split(","):
                yield from spellings(found[1] + each + found[3])
        else:
            yield pattern


def match(spelling: str, key: str) -> list[str] | None:
    """If the key has that spelling, the parts that stand in for each *."""
    if not key.startswith(spelling.partition("*")[0]):
        return None
    expression = re.escape(spelling).replace(r"\*\*", ".+").replace(r"\*", f"({_SEGMENT})")
    found = re.fullmatch(expression, key)
    return found and [part.replace("\\.", ".") for part in found.groups()]


@dataclass
class Conf:
    """Gives each area of the configuration the values of its keys, and collects its remarks."""

    lines: Mapping[str, Line]
    environment: Mapping[str, str]
    given: Mapping[str, Any]  # The settings from flags and variables, which override the file.
    values: dict[str, Any] = field(default_factory=dict)  # By key.
    remarks: list[Remark] = field(default_factory=list)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def path(self, key: str) -> Path | None:
        return self.lines[key].directory / self.values[key] if key in self.values else None

    def under(self, prefix: str) -> list[str]:
        """The keys that begin with `prefix` and a dot, in the order of their lines."""
        return [key for key in self.values if key.startswith(f"{prefix}.")]

    def each(self, prefix: str) -> dict[str, Any]:
        """The values of the keys PREFIX.NAME, by that name."""
        found = ((match(f"{prefix}.*", key), key) for key in self.values)
        return {parts[0]: self.values[key] for parts, key in found if parts}

    def groups(self, prefix: str) -> dict[str, str]:
        """For the keys PREFIX.NAME.FIELD, each name with its PREFIX.NAME as it is written."""
        found = (match(f"{prefix}.*.**", key) for key in self.values)
        return {
            parts[0]: "{}.{}".format(prefix, parts[0].replace(".", "\\."))
            for parts in found
            if parts
        }

    def renamed(self, **keys: str) -> Values:
        """Each of these settings with the value of its key, if that is present."""
        return {setting: self.values[key] for setting, key in keys.items() if key in self.values}

    def refusal(self, key: str, problem: str) -> FatalError:
        return self.lines[key].error(f"{key} {problem}")

    def remark(self, key: str, event: str, level: Literal["info", "warning"] = "warning") -> None:
        """Keys with the same remark share one line of the log."""
        remark = next((each for each in self.remarks if each.event == event), None)
        if remark is None:
            self.remarks.append(remark := Remark(level, event, []))
        setting = f"{key} ({self.lines[key].origin})" if key in self.lines else key
        if setting not in remark.settings:
            remark.settings.append(setting)
