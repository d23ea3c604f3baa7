"""Choosing parameters and modules by name."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from stoke_lightning.utils.omega import without_omegaconf

_MOST_LISTED = 40


def listing(names: Iterable[str], near: str = "") -> str:
    """The names for an error message. Of a long list, those most like `near`."""
    names = list(names)
    if len(names) <= _MOST_LISTED:
        return ", ".join(names) or "none"
    closest = set(difflib.get_close_matches(near, names, _MOST_LISTED, cutoff=0))
    return f"{', '.join(name for name in names if name in closest)} and {len(names) - _MOST_LISTED} more"


class Patterns:
    """The value of a setting that takes one or more shell-style patterns, in which `*` also matches dots."""

    def __init__(self, setting: str, value: Any) -> None:
        self.setting, value = setting, without_omegaconf(value)
        self.patterns = list(value) if isinstance(value, (list, tuple, set)) else [value]
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise ValueError(f"{setting}={value!r} is not valid: pass a name pattern such as '*.weight', or a list.")

    def matches(self, name: str) -> bool:
        return any(name_matches(name, pattern) for pattern in self.patterns)

    def select(self, names: Iterable[str]) -> list[str]:
        """The names that match, in their order. A pattern that matches none of them is an error."""
        names = list(names)
        for pattern in self.patterns:
            if not any(name_matches(name, pattern) for name in names):
                raise ValueError(
                    f"The pattern {pattern!r} in `{self.setting}` matches nothing. It must match a whole name, with "
                    f"`*` for any text. The names are: {listing(names, pattern)}."
                )
        return [name for name in names if self.matches(name)]


def name_matches(name: str, pattern: str) -> bool:
    """The one meaning of a pattern, in every setting."""
    return name == pattern or fnmatchcase(name, pattern)  # a name may have brackets
