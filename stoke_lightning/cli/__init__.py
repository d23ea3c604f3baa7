"""The `stoke` command. `_stoke_command`, beside the package, has parsed its options."""

import io
import sys
from argparse import Namespace

from stoke_lightning.cli.config import lightning_of_model
from stoke_lightning.cli.mistakes import Mistake, as_mistakes
from stoke_lightning.cli.text import printable
from stoke_lightning.lightnings.importing import load

_TRAINER_CALLS = ("fit", "validate", "test", "predict")


def run(options: Namespace, config_arguments: list[str]) -> int:
    """The exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # ASCII means that no locale is set, and a printed config must keep its letters.
        sys.stdout.reconfigure(encoding="utf-8" if sys.stdout.encoding == "ascii" else None, errors="backslashreplace")
    module = f"{__name__}.{'training' if options.command in _TRAINER_CALLS else options.command}"
    try:
        with as_mistakes():
            command = load(lightning_of_model(config_arguments), module)
            return command.run(options, config_arguments) if options.takes_config else command.run(options)
    except Mistake as mistake:
        print(f"stoke: {printable(mistake)}", file=sys.stderr)
        return 2
