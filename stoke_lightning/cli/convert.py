"""`stoke convert`."""

from argparse import Namespace

from stoke_lightning.checkpoint.convert import folder_to_file
from stoke_lightning.checkpoint.storage.atomic import locate
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import printable


def run(options: Namespace) -> int:
    filesystem, name = locate(options.checkpoint)
    if filesystem.isfile(name):
        # Lightning's `fsdp` numbers the optimizer's state its own way in a file, and only the module can undo that.
        raise Mistake(
            f"{options.checkpoint} is a file, and convert takes a folder. If it is part of one, pass that. A "
            "checkpoint in a single file resumes under a Stoke strategy as it is."
        )
    folder_to_file(options.checkpoint, options.out, weights_only=options.weights_only == "true")
    print(f"Wrote {printable(options.out)}")
    return 0
