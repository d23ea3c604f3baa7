"""Reading YAML and JSON files as people save them, within limits that keep a hostile one from taking the machine."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

MAX_BYTES = 2**20
MAX_DEPTH = 50
MAX_VALUES = 100_000
# A string, which may lack its end, or a character of the structure.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[][{},:]')


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit for a config, {MAX_BYTES // 2**20} MiB.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in a known encoding. Save it as UTF-8. ({error})") from None


@contextmanager
def naming_syntax_errors(path: Path, text: str, language: str = "YAML") -> Iterator[None]:
    try:
        yield
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not text in a known encoding. Save it as UTF-8. ({error.reason})") from None
    except (json.JSONDecodeError, yaml.MarkedYAMLError) as error:
        if isinstance(error, json.JSONDecodeError):
            number, problem = error.lineno, error.msg
        else:
            number, problem = error.problem_mark.line + 1, ", ".join(filter(None, (error.context, error.problem)))
        line = "".join(text.splitlines()[number - 1 : number])
        hints = "It has a no-break space, where an ordinary one may be meant. " if "\xa0" in text else ""
        hints += "It has a tab (\\t), and YAML is indented with spaces. " if "\t" in line and language == "YAML" else ""
        raise ValueError(
            f"{path} is not valid {language}. {hints}At line {number}, {line.strip()[:60]!r}: {problem}."
        ) from None


@dataclass
class _Node:
    anchor: str | None
    # The count of values before this one.
    start: int
    is_mapping: bool = False
    height: int = 0
    children: int = 0
    key_lines: dict[str, int] = field(default_factory=dict)


def read_json(path: Path, pairs_hook: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    text, depth, count = read_text(path), 0, 0
    for token in _JSON_TOKEN.findall(text):
        depth, count = depth + (token in "[{") - (token in "]}"), count + (token in "[{,:")
        _check_limits(path, depth, count)
    with naming_syntax_errors(path, text, "JSON"):
        return json.loads(text, object_pairs_hook=pairs_hook)


def _check_limits(source: object, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{source} is nested deeper than the limit for a config, {MAX_DEPTH} levels.")
    if count > MAX_VALUES:
        raise ValueError(f"{source} has more than the limit of {MAX_VALUES:,} values, with its aliases expanded.")


def count_values(text: str, source: object) -> int:
    """The values in a YAML text, with aliases expanded. It builds nothing, and refuses a key that is there twice."""
    count, opened = 0, [_Node(None, 0)]
    anchors: dict[str, tuple[int, int]] = {}
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionEndEvent):
            node = opened.pop()
        elif isinstance(event, yaml.AliasEvent):
            if any(outer.anchor == event.anchor for outer in opened):
                raise ValueError(f"{source} has an alias inside the value that it stands for, at line {line}.")
            size, height = anchors.get(event.anchor, (1, 0))
            node, count = _Node(None, count, height=height), count + size
        elif isinstance(event, yaml.NodeEvent):
            node, count = _Node(event.anchor, count, isinstance(event, yaml.MappingStartEvent)), count + 1
        else:
            continue
        _check_limits(source, len(opened) + node.height, count)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(node)
            continue
        if node.anchor is not None:
            anchors[node.anchor] = count - node.start, node.height
        parent = opened[-1]
        if parent.is_mapping and parent.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in parent.key_lines and event.value != "<<":
                first = parent.key_lines[event.value]
                raise ValueError(f"{source} has the key {event.value!r} twice, at lines {first} and {line}. Keep one.")
            parent.key_lines[event.value] = line
        parent.children, parent.height = parent.children + 1, max(parent.height, node.height + 1)
    return count
