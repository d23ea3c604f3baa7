"""The rules under which jsonargparse reads a config, and the files and values that it includes."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jsonargparse
import yaml  # type: ignore[import-untyped]

from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.lightnings.names import LIGHTNING, lightning_of
from stoke_lightning.utils.config_files import MAX_VALUES, count_values, naming_syntax_errors, read_text
from stoke_lightning.utils.overrides import overriding_class

MAX_FILES = 200


class _Files:
    """The limits hold for all files together, since includes can multiply as aliases do."""

    def __init__(self) -> None:
        self._reads = self._values = 0

    def read(self, file: Any) -> str:
        path = Path(file.absolute)
        try:
            text = read_text(path)
            with naming_syntax_errors(path, text):
                self._values += count_values(text, path)
                content = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (ValueError, OSError) as error:
            raise Mistake(str(error)) from None
        if not isinstance(content, (dict, list)):
            raise Mistake(
                f"{path} holds no settings. A config has lines such as `trainer:`, with a space after a colon."
            )
        self._reads += 1
        if self._reads > MAX_FILES or self._values > MAX_VALUES:
            raise Mistake(f"With {path}, the config is past the limit of {MAX_FILES} files or {MAX_VALUES:,} values.")
        _import_from(str(path.parent))
        return text


def _load(original: Callable[[str], Any], text: str) -> Any:
    """jsonargparse also reads flags, and strings within a config, as YAML."""
    try:
        with suppress(yaml.YAMLError):  # then it is a plain string, or the loader says what is wrong
            count_values(text, f"The value {text[:30]!r}")
    except ValueError as error:
        raise Mistake(str(error)) from None
    return original(text)


def _import_from(folder: str) -> None:
    """Append to `sys.path`, so that a user's file cannot shadow a library that is imported later."""
    if folder not in sys.path:
        sys.path.append(folder)


@contextmanager
def reading_configs() -> Iterator[None]:
    _import_from(os.getcwd())
    files, original = _Files(), jsonargparse.get_loader("yaml")
    jsonargparse.set_loader("yaml", partial(_load, original), (yaml.YAMLError,))
    try:
        # jsonargparse has no hook for opening a file, and would read all of it, in the locale's encoding.
        with overriding_class(jsonargparse.Path, read_text=lambda file: files.read(file)):
            yield
    finally:
        jsonargparse.set_loader("yaml", original, (yaml.YAMLError,))


def lightning_of_model(arguments: list[str]) -> str:
    """The Lightning whose LightningCLI must parse these arguments. That one then reports whatever is wrong in them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", dest="given", action="append", type=lambda text: (text, "model"))
    parser.add_argument(
        "--model", "--model.class_path", "--model.help", dest="given", action="append", type=lambda text: (text,)
    )
    _import_from(os.getcwd())
    with suppress(Exception):
        paths = [_class_path(Path(), *given) for given in parser.parse_known_args(arguments)[0].given]
        bases = pkgutil.resolve_name([path for path in paths if path][-1]).__mro__
        return next(filter(None, (lightning_of(base.__module__) for base in bases)))
    return LIGHTNING


def _class_path(folder: Path, value: Any, key: str = "class_path") -> str | None:
    """`value` is a class path, a section, YAML for one, or the name of a file with one."""
    if isinstance(value, str):
        if os.path.isfile(path := folder / value):
            _import_from(str(folder := path.absolute().parent))
            value = read_text(path)
        count_values(value, path)
        value = yaml.load(value, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if key == "model":
        return _class_path(folder, value.get(key)) if isinstance(value, dict) else None
    return value.get(key) if isinstance(value, dict) else value
