"""The digits example from a config: `python examples/digits_cli.py fit --config examples/digits.yaml`."""

from digits import Classifier, Digits
from lightning.pytorch.cli import LightningCLI

import stoke_lightning  # noqa: F401  (registers the names)

if __name__ == "__main__":
    LightningCLI(Classifier, Digits)
