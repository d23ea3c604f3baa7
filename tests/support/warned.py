"""A warning fails its test, unless `pytest.warns` or a `filterwarnings` mark expects it.

Warnings are recorded and not raised, so the package runs as it does for users. A rank's are issued again in the pytest
process once its function has returned, and so meet the same marks, `pytest.warns` and list in pyproject.toml.
"""

import sys
import warnings
from contextlib import contextmanager

import pytest


@contextmanager
def none_unexpected():
    with warnings.catch_warnings(record=True) as caught:
        yield
    if found := sorted({f"{w.filename}:{w.lineno}: {w.category.__name__}: {w.message}" for w in caught}):
        pytest.fail("\n".join(["Unexpected warnings:", *found]), pytrace=False)


@contextmanager
def recorded():
    """A list that holds the block's warnings once it ends, for `issue_again` in another process."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    for warning in caught:
        kinds = tuple((kind.__module__, kind.__name__) for kind in warning.category.__mro__)
        if (entry := (str(warning.message), kinds, warning.filename, warning.lineno)) not in found:
            found.append(entry)


def issue_again(found):
    for message, kinds, filename, line in found:
        # The nearest class that is known here, since unpickling the warning's own would import its engine.
        category = next(filter(None, (getattr(sys.modules.get(module), name, None) for module, name in kinds)))
        warnings.warn_explicit(message, category, filename, line)
