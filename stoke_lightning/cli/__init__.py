"""The `stoke` command. `_stoke_command`, beside the package, has parsed its options."""

import io
import sys
from argparse import Namespace
from importlib import import_module

from stoke_lightning.cli.mistakes import Mistake, as_mistakes
from stoke_lightning.cli.text import printable

_TRAINER_CALLS = ("fit", "validate", "test", "predict")


def run(options: Namespace, config_arguments: list[str]) -> int:
    """The exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # ASCII means that no locale is set, and a printed config must keep its letters.
        sys.stdout.reconfigure(encoding="utf-8" if sys.stdout.encoding == "ascii" else None, errors="backslashreplace")
    command = import_module(f"{__name__}.{'training' if options.command in _TRAINER_CALLS else options.command}")
    try:
        with as_mistakes():
            return command.run(options, config_arguments) if options.takes_config else command.run(options)
    except Mistake as mistake:
        print(f"stoke: {printable(mistake)}", file=sys.stderr)
        return 2
