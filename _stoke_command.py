"""The `stoke` command's options. It lies outside the package, so that `--help` imports neither torch nor Lightning."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

_CONFIG_HELP = """the config:
  -c, --config FILE     YAML or JSON with model, data, trainer, optimizer, lr_scheduler,
                        seed_everything and ckpt_path; repeat it to merge several
  --KEY VALUE           any entry of the config, as in --trainer.strategy stoke_fsdp
  --print_config        print the whole config, with every default, and exit
  --model.help CLASS    list the arguments of a class; likewise --data.help"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoke: {message}. See `{self.prog} --help`.\n")


def _above_zero(kind: Callable[[str], float], text: str) -> float:
    try:
        if 0 < (value := kind(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number above 0")


def _mesh(text: str) -> tuple[int, int]:
    parts = [
        re.fullmatch(r"(tensor|context)(?:_parallel)?=([1-9]\d{0,5})", part.strip()) for part in text.lower().split(",")
    ]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh such as tensor=2 or tensor=2,context=4")
    return sizes.get("tensor", 1), sizes.get("context", 1)


def _bytes(text: str) -> float:
    if not (found := re.fullmatch(r"(.+?)\s*([mgt])(i?)b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 512MiB")
    return float(_above_zero(float, found[1]) * (1024 if found[3] else 1000) ** ("mgt".index(found[2]) + 2))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="stoke",
        description="Train a LightningModule from YAML, under any strategy and precision.",
        epilog="`stoke COMMAND --help` lists a command's options.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    count, amount = partial(_above_zero, int), partial(_above_zero, float)

    def add(name: str, summary: str, config: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage="%(prog)s --config FILE [--KEY VALUE ...] [options]" if config else None,
            epilog=_CONFIG_HELP if config else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(takes_config=config)
        return command

    for name, summary in {
        "fit": "train a model",
        "validate": "validate a checkpoint, or each one in a folder",
        "test": "test a checkpoint, or each one in a folder",
        "predict": "run a model's predict_step over its data",
    }.items():
        add(name, summary, config=True).add_argument(
            "--dry_run", "--dry-run", action="store_true", help="check the config, the model and one step; save nothing"
        )

    add("doctor", "list versions, devices, and what can run here")

    verify = add("verify", "check that the strategy trains your model as one plain process does", config=True)
    verify.add_argument("--steps", type=count, default=5, help="optimizer steps to train (default: 5)")
    verify.add_argument("--tolerance", type=amount, help="as a share of the distance trained (default: by precision)")

    compare = add("compare", "time your model under each strategy and precision", config=True)
    compare.add_argument("--strategies", nargs="+", metavar="NAME", help="default: all that can run here")
    compare.add_argument("--precisions", nargs="+", metavar="NAME", help="default: one name of each kind")
    compare.add_argument(
        "--meshes", nargs="+", type=_mesh, metavar="MESH", help="also time these, as in tensor=2 tensor=2,context=2"
    )
    compare.add_argument("--steps", type=count, default=10, help="optimizer steps to time (default: 10)")
    compare.add_argument("--plot", metavar="FILE", help="draw speed against memory, as .svg, .png or .pdf")
    for command in (verify, compare):
        command.add_argument("--timeout", type=amount, default=600, help="seconds for each run (default: 600)")

    plan = add("plan", "rank strategies and meshes by their memory and traffic, without running them", config=True)
    plan.add_argument("--devices", type=count, required=True, help="the ranks of the whole job")
    plan.add_argument("--memory", type=_bytes, required=True, help="for tensors on each device, as in 80GB")
    plan.add_argument("--devices_per_node", "--devices-per-node", type=count, default=8, help="default: 8")

    inspect = add("inspect", "describe a checkpoint without loading its tensors")
    export = add("export", "write a checkpoint as safetensors, as a peft adapter, or as a single file")
    convert = add("convert", "write a folder of Lightning's deepspeed, fsdp or ModelParallelStrategy as one file")
    for command in (inspect, export):
        command.add_argument("checkpoint", metavar="CHECKPOINT", help="a file, a sharded folder or a ZeRO folder")
    convert.add_argument("checkpoint", metavar="CHECKPOINT", help="a sharded folder or a ZeRO folder")
    convert.add_argument("out", metavar="OUT", help="the file to write")
    convert.add_argument(
        "--weights_only",
        "--weights-only",
        type=str.lower,
        choices=("true", "false"),
        default="true",
        help="false also unpickles other objects than plain data, for a checkpoint that you trust",
    )
    inspect.add_argument("--tensors", action="store_true", help="also list each weight's shape and type")
    export.add_argument("out", metavar="OUT", help="ends in .safetensors, or in .ckpt, .pt or .pth; or a folder")
    export.add_argument(
        "--adapter", nargs="?", const="default", metavar="NAME", help="write this peft adapter into the folder OUT"
    )
    export.add_argument("--prefix", default="", help="only this submodule's weights, under its own names")
    export.add_argument("--ema", action="store_true", help="the average that WeightEMA saved, not the live weights")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    options, config_arguments = parser.parse_known_args(arguments or ["--help"])
    if config_arguments and not options.takes_config:
        parser.error(f"{options.command} does not take {config_arguments[0]!r}")

    from stoke_lightning.cli import run

    return run(options, config_arguments)
