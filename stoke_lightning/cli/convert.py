"""`stoke convert`."""

from argparse import Namespace

from stoke_lightning.checkpoint.convert import folder_to_file
from stoke_lightning.cli.text import printable


def run(options: Namespace) -> int:
    folder_to_file(options.checkpoint, options.out, weights_only=options.weights_only == "true")
    print(f"Wrote {printable(options.out)}")
    return 0
