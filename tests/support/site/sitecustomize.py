"""For the processes that tests start: torchmetrics would spend a third of a start importing two optional packages."""

from lightning_utilities.core.imports import RequirementCache

_is_met = RequirementCache.__bool__
RequirementCache.__bool__ = lambda self: (
    not str(self.requirement).startswith(("scipy", "transformers")) and _is_met(self)
)
