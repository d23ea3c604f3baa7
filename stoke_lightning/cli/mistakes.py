"""Telling a user's mistake, which gets one message, from a fault in code, which keeps its traceback."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stoke_lightning.lightnings.names import LIGHTNING_ROOTS

_LIBRARIES = {"stoke_lightning", *LIGHTNING_ROOTS, "lightning_utilities", "jsonargparse", "torch", "fsspec", "yaml"}
_REFUSALS = (ValueError, TypeError, OSError, ImportError, pickle.UnpicklingError)


class Mistake(BaseException):
    """Not an `Exception`, which jsonargparse would catch to try the value as another type."""


def involves_users_code(error: BaseException | None) -> bool:
    if error is None:
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(name.partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names for name in modules):
        return True
    return involves_users_code(error.__cause__ or error.__context__)


@contextmanager
def as_mistakes() -> Iterator[None]:
    """Turn an error about bad input into a `Mistake`, unless its traceback includes the user's code."""
    try:
        yield
    except Exception as error:
        is_refusal = isinstance(error, _REFUSALS) or type(error).__name__ == "MisconfigurationException"
        # Most RuntimeErrors are torch's, from a backward pass or a device, and their place matters.
        if not is_refusal and "does not fit this run" not in str(error):
            raise
        if involves_users_code(error) or os.environ.get("STOKE_TRACEBACK") == "1":
            raise
        if isinstance(error, pickle.UnpicklingError):  # torch adds a page of advice
            cause = str(error).partition(" If you trust it")[0]
            raise Mistake(
                f"{cause} If you trust it, fit, validate, test, predict and convert take --weights_only false."
            ) from None
        raise Mistake(" ".join(str(error).split())) from None
