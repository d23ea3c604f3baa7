"""`stoke doctor`."""

import os
import platform
from argparse import Namespace
from importlib import metadata

import torch

from stoke_lightning.cli.availability import obstacle
from stoke_lightning.cli.text import print_table
from stoke_lightning.precision.base import StokePrecision, product_type
from stoke_lightning.registry import LIGHTNING_PRECISIONS, PRECISIONS, REFUSED_PAIRS, STRATEGIES

_PACKAGES = "stoke-lightning torch lightning torchmetrics jsonargparse fairscale deepspeed horovod torch-xla matplotlib"
# With what needs each. They are not imported, which takes seconds and may reach for the network.
_FINETUNING = {"peft": "LoRA", "bitsandbytes": "QLoRA", "torchao": "fp8"}
_EXTRAS = ("stoke_deepspeed", "stoke_horovod", "stoke_xla")


def run(options: Namespace) -> int:
    packages = ([name, _version(name)] for name in (*_PACKAGES.split(), *_FINETUNING))
    print_table([["python", platform.python_version()], *packages])
    devices = [["cpu", f"{platform.machine()}, {os.cpu_count()} cores"]]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        devices.append([f"cuda:{index}", f"{card.name}, {card.total_memory / 2**30:.0f} GiB"])
    if torch.backends.mps.is_available():
        devices.append(["mps", "Apple's GPU"])
    device = devices[-1][0]
    strategies = {name: obstacle(name, torch.device(device)) for name in STRATEGIES}
    precisions = {name: _try_precision(name, device) for name in (*PRECISIONS, *LIGHTNING_PRECISIONS)}
    rows = []
    for name, problem in precisions.items():
        refusing = [other for other in STRATEGIES if (other, name) in REFUSED_PAIRS and not strategies[other]]
        rows.append([name, problem or "yes" + (f", but not under {', '.join(refusing)}" if refusing else "")])
    for table in (
        devices,
        [["strategy", "can run"], *([name, f"no: {why}" if why else "yes"] for name, why in strategies.items())],
        [["precision", f"can run on {device}"], *rows],
    ):
        print()
        print_table(table)
    broken = [name for name, why in strategies.items() if why and not name.startswith(_EXTRAS)]
    broken += ["32-true"] if precisions["32-true"] else []
    print(f"\nRequired, and not working: {', '.join(broken)}." if broken else "\nThe required parts work.")
    return 1 if broken else 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        use = _FINETUNING.get(package)
        return "not installed" + (f". For {use}: pip install {package}" if use else "")


def _try_precision(name: str, device: str) -> str | None:
    """Try a matrix product in the precision's compute type. Returns the problem, or None."""
    precision = {**PRECISIONS, **LIGHTNING_PRECISIONS}[name]()
    if isinstance(precision, StokePrecision) and (why := precision.obstacle(torch.device(device))):
        return f"no: {why}"
    dtype = product_type(precision.precision)
    try:
        ones = torch.ones(2, 2, dtype=dtype, device=device)
        (ones @ ones).sum().item()
    except (RuntimeError, TypeError) as error:
        return f"no: {str(error).splitlines()[0]} Pass --trainer.accelerator cpu, or another precision."
    return None
