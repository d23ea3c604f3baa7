"""Collect the wheels that the GPU tests and benchmarks need on a machine that has only torch and NumPy."""

import argparse
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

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
        found[name] = distribution(name).version
        closure(map(str, needs_of(requirement)), found)
    return found


def needs_of(requirement):
    extras = [{"extra": extra} for extra in ("", *requirement.extras)]
    needs = map(Requirement, distribution(requirement.name).requires or ())
    return [need for need in needs if need.marker is None or any(map(need.marker.evaluate, extras))]


def _extras(requirement):
    return f"[{','.join(requirement.extras)}]" if requirement.extras else ""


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
    # What install_wheels.py asks pip for. The package itself runs from the clone.
    own, *others = map(Requirement, WANTED)
    wanted = [f"{need.name}{_extras(need)}{need.specifier}" for need in (*needs_of(own), *others)]
    Path(args.folder, "requirements.txt").write_text("\n".join(wanted))


if __name__ == "__main__":
    main()
