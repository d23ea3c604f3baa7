"""For the processes that tests start."""

import os

from lightning_utilities.core.imports import RequirementCache

# torchmetrics would spend a third of a start importing two optional packages.
_is_met = RequirementCache.__bool__
RequirementCache.__bool__ = lambda self: (
    not str(self.requirement).startswith(("scipy", "transformers")) and _is_met(self)
)

if os.environ.get("SIMULATED_DEVICE"):
    import tests.support.device  # noqa: F401
