"""Reducing jsonargparse's error, which lists every type that a value failed to match, to one sentence."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Iterable
from contextlib import suppress

from stoke_lightning.utils.settings import suggest


def explain(message: str, keys: Iterable[str]) -> str:
    """`keys`: the dotted names of the parser's options."""
    text = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", message)
    names = re.findall(r'Parser key "([^"]+)"', text)
    where = f"{'.'.join(dict.fromkeys(names))}: " if names else ""
    classes = re.findall(r"class_path '([^']+)'", text)
    if unknown := re.search(r"Option '([^']+)' is not accepted|Group '([^']+)' does not accept option '([^']+)'", text):
        key = unknown[1] or f"{unknown[2]}.{unknown[3]}"
        if classes:
            return f"{where}{classes[-1]} has no setting {key!r}.{suggest(key, _settings(classes[-1]))}"
        return f"{where}{key!r} is not a key of the config.{suggest(key, keys)}"
    if unknown := re.search(r"[Uu]nrecognized arguments: (\S+)", text):
        key = unknown[1].partition("=")[0]
        return f"{key} is not an option.{suggest(key, (f'--{known}' for known in keys))}"
    if missing := re.search(r"module '([^']+)' has no attribute '([^']+)'", text):
        close = [name for name in dir(pkgutil.resolve_name(missing[1])) if not name.startswith("_")]
        return f"{where}the module {missing[1]} has no {missing[2]!r}.{_closest(missing[2], close)}"
    if missing := re.search(r"No module named '[^']+'", text):
        return f"{where}{missing[0]} is installed, in the working directory, or beside the config."
    account, *given = re.split(r"\s*Given value type:.*\s*Given value: ", text, maxsplit=1)
    lines = [re.sub(r'^(- )?(Parser key "[^"]+":\s*)*', "", line.strip()) for line in account.splitlines()]
    noise = r"Does not validate|Subtypes:|Errors:|Expected a (path but|[\w.]+$)|Problem with given class_path '[^']+':$"
    if causes := [line for line in dict.fromkeys(lines) if line and not re.match(noise, line)]:
        return where + " ".join(causes)[:600]
    types = [name for name in dict.fromkeys(re.findall(r"Expected a ([\w.]+)$", account, re.M)) if name != "NoneType"]
    return f"{where}{''.join(given)[:80]!r} is not valid: pass a value of type {' or '.join(types)}."


def _closest(given: str, known: list[str]) -> str:
    """As `suggest`, which handles only lower-case names, for names in any case."""
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(given.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def _settings(class_path: str) -> list[str]:
    with suppress(ImportError, AttributeError, ValueError):
        bases = inspect.getmro(pkgutil.resolve_name(class_path))
        return list({name: None for base in bases for name in inspect.signature(base.__init__).parameters})  # type: ignore[misc]
    return []
