"""Reads JSON and YAML files, and refuses ambiguous input such as repeated keys."""

import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from broker.model.errors import FatalError
from broker.textfiles import MAX_FILE_BYTES, decode_text, read_text

MAX_VALUES = 1_000_000  # In one YAML document, with its aliases written out.
SUFFIXES = (".json", ".yaml", ".yml")
_TAG = "tag:yaml.org,2002:"
_JSON_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null")}


class Document(NamedTuple):
    """One parsed JSON or YAML document, with the file and line that it came from."""

    source: str
    line: int | None  # Where it begins, in a format that can hold several.
    content: Any

    @property
    def place(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


def read_documents(name: str, is_recursive: bool = False) -> list[Document]:
    """Read a file, a directory's files or, for "-", standard input. Finding nothing is an error."""
    if name == "-":
        name = "standard input"
        if len(data := sys.stdin.buffer.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise FatalError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        documents = parse(decode_text(data, name), name)
    else:
        files = _files(name, is_recursive)
        documents = [each for file in files for each in parse(read_text(file), str(file))]
    if not documents:
        raise FatalError(f"{name} holds no definitions or manifests")
    return documents


def _files(name: str, is_recursive: bool) -> list[Path]:
    if not name:
        raise FatalError("the file's name is empty")
    try:
        entries = sorted(Path(name).iterdir())
    except NotADirectoryError:
        return [Path(name)]
    except OSError as error:
        raise FatalError(f"cannot read {name}: {error.strerror}") from error
    files = []
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not os.path.isdir(entry):
            files += [entry] if entry.suffix.lower() in SUFFIXES else []
        elif is_recursive and not entry.is_symlink():
            files += _files(str(entry), is_recursive)
    return files


def parse(text: str, source: str) -> list[Document]:
    try:
        if _is_json(text, Path(source).suffix.lower()):
            content = json.loads(
                text,
                object_pairs_hook=_without_repeats,
                parse_float=_finite,
                parse_constant=_finite,
            )
            return [Document(source, None, content)]
        return list(_yaml_documents(text, source))
    except json.JSONDecodeError as error:
        place = f"{source}, line {error.lineno}, column {error.colno}"
        raise FatalError(f"{place}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; is this a template that was not filled in?" if "{{" in text else ""
        raise FatalError(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise FatalError(f"{source}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise FatalError(f"{source} is nested too deeply") from None


def _is_json(text: str, suffix: str) -> bool:
    return suffix == ".json" if suffix in SUFFIXES else text.lstrip().startswith(("{", "["))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.80} is not a number that JSON can hold")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r:.80} appears twice in one object")
        table[key] = value
    return table


def _yaml_documents(text: str, source: str) -> Iterator[Document]:
    # Joining files leaves their byte order marks at the starts of lines.
    loader = yaml.SafeLoader(text.replace("\n\ufeff", "\n"))
    while loader.check_node():
        node = loader.get_node()
        assert node is not None
        if _prepare(node, {}) > MAX_VALUES:
            raise _problem(node, f"its aliases stand for more than {MAX_VALUES:,} values")
        if (content := loader.construct_document(node)) is not None:
            yield Document(source, node.start_mark.line + 1, content)


def _prepare(node: yaml.Node, sizes: dict[int, float]) -> float:
    """Retag a node to parse as in Kubernetes, and count its values with aliases expanded."""
    if id(node) in sizes:
        return sizes[id(node)]
    sizes[id(node)] = math.inf  # A node that contains itself is infinitely large.
    children: list[yaml.Node] = []
    if isinstance(node, yaml.MappingNode):
        _prepare_keys([key for key, _ in node.value])
        children = [value for _, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = node.value
    elif node.tag in (_TAG + "timestamp", _TAG + "value") or _is_base_60(node):
        node.tag = _TAG + "str"
    elif node.tag == _TAG + "float" and node.value.lower().endswith((".inf", ".nan")):
        raise _problem(node, f"{node.value} is not a number that JSON can hold")
    if node.tag not in _JSON_TAGS:
        raise _problem(node, f"the tag {node.tag} has no meaning here")
    sizes[id(node)] = 1 + sum(_prepare(child, sizes) for child in children)
    return sizes[id(node)]


def _is_base_60(node: yaml.Node) -> bool:
    """PyYAML would read 12:30 as 750."""
    return node.tag in (_TAG + "int", _TAG + "float") and ":" in node.value


def _prepare_keys(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be text")
        if key.value in seen:
            raise _problem(key, f"{key.value!r:.80} appears twice; is a --- missing above it?")
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"
            seen.add(key.value)


def _problem(node: yaml.Node, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)
