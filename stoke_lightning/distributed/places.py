"""Saying where ranks are, for error messages."""

import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_MOST_RANKS = 8


def users_place(frame: FrameType | None = None) -> str:
    """The innermost line of a stack, by default this thread's, that is not in a library."""
    stack = list(traceback.walk_stack(frame or sys._getframe(1)))
    own = (entry for entry in stack if not entry[0].f_code.co_filename.startswith((*_LIBRARIES, "<")))
    found, line = next(own, stack[0])
    return f"{found.f_code.co_filename}:{line} ({found.f_code.co_name})"


def by_rank(states: Mapping[int, str]) -> str:
    """One sentence for each distinct state."""
    ranks: dict[str, list[int]] = {}
    for rank, state in states.items():
        ranks.setdefault(state, []).append(rank)
    sentences = []
    for state, its in ranks.items():
        more = f" and {len(its) - _MOST_RANKS} more" if len(its) > _MOST_RANKS else ""
        sentences.append(f"Rank{'s' * (len(its) > 1)} {', '.join(map(str, its[:_MOST_RANKS]))}{more}: {state}.")
    return " ".join(sentences)
