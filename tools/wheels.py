"""Collect the wheels that the GPU tests and benchmarks need on a machine that has only torch and NumPy."""

import argparse
import subprocess
import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

WANTED = "stoke-lightning[deepspeed]", "accelerate", "matplotlib", "psutil", "pytest-timeout", "torchdata"
PRESENT = "torch", "numpy"
# Published as source only, and pure Python.
BUILT_HERE = {"deepspeed", "fairscale"}


def closure(texts, found):
    """The installed versions of these requirements and of all that they need, by name."""
    for requirement in map(Requirement, texts):
        name = canonicalize_name(requirement.name)
        if name in found and not requirement.extras:
            continue
        found[name] = (installed := distribution(name)).version
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = [need for need in map(Requirement, installed.requires or ()) if _applies(need, extras)]
        closure(map(str, needs), found)
    return found


def _applies(need, extras):
    return need.marker is None or any(map(need.marker.evaluate, extras))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    args = parser.parse_args()
    left_out = {"stoke-lightning", *closure(PRESENT, {})}
    pins = {name: f"{name}=={version}" for name, version in closure(WANTED, {}).items() if name not in left_out}
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", args.folder, *map(pins.pop, BUILT_HERE)], check=True)
    binary = ["--no-deps", "--only-binary=:all:", "--python-version", args.python]
    subprocess.run([*pip, "download", *binary, "-d", args.folder, *pins.values()], check=True)


if __name__ == "__main__":
    main()
