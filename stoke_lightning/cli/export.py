"""`stoke export`."""

from argparse import Namespace
from pathlib import PurePath

from stoke_lightning.checkpoint.convert import export_adapter, export_safetensors, folder_to_file
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import printable


def run(options: Namespace) -> int:
    extension = PurePath(options.out).suffix.lower()
    if options.adapter is not None:
        if extension in (".safetensors", ".ckpt", ".pt", ".pth"):
            raise Mistake(f"--adapter writes a folder, and {options.out} is the name of a file.")
        export_adapter(options.checkpoint, options.out, adapter=options.adapter, prefix=options.prefix, ema=options.ema)
    elif extension == ".safetensors":
        export_safetensors(options.checkpoint, options.out, prefix=options.prefix, ema=options.ema)
    elif extension not in (".ckpt", ".pt", ".pth"):
        raise Mistake(
            f"{options.out} must end in .safetensors for the weights, or .ckpt, .pt or .pth for everything. For a "
            "folder with a peft adapter, pass --adapter."
        )
    elif options.prefix or options.ema:
        raise Mistake(
            f"--prefix and --ema choose the weights of a .safetensors file, and {options.out} would hold all."
        )
    else:
        folder_to_file(options.checkpoint, options.out)
    print(f"Wrote {printable(options.out)}")
    return 0
