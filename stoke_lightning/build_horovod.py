"""Builds Horovod for the installed torch, and installs it: `python -m stoke_lightning.build_horovod`.

Horovod is published as source only, and its build files predate the C++ standard that torch's headers need.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch

VERSION = "0.28.1"
_BUILD_TOOLS = ("setuptools", "wheel", "packaging")
_PIP = (sys.executable, "-m", "pip")


class BuildError(Exception):
    pass


def _cache_folder(root: Path | None, nccl: bool) -> Path:
    """A wheel fits one build of torch, one Python and one platform."""
    root = root or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoke-lightning")
    parts = (VERSION, f"torch{torch.__version__}", sys.implementation.cache_tag, sysconfig.get_platform())
    return root / "-".join(("horovod", *parts, "nccl" if nccl else "cpu"))


def _missing_tools(nccl: bool) -> None:
    if nccl and torch.version.cuda is None:
        raise BuildError(f"--nccl needs a CUDA build of torch, and this is {torch.__version__}.")
    if shutil.which(shlex.split(_compiler())[0]) is None:
        raise BuildError(f"The C++ compiler {_compiler()!r} was not found. Install g++ 10 or newer, or set CXX.")
    if nccl and not (shutil.which("nvcc") or {"HOROVOD_CUDA_HOME", "CUDACXX"} & set(os.environ)):
        raise BuildError("--nccl needs nvcc. Put it on the PATH, or set HOROVOD_CUDA_HOME.")
    if shutil.which("make") is None:
        raise BuildError("`make` was not found. Install it with your system's package manager.")


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"


def _nccl_of_torch(scratch: Path) -> dict[str, str]:
    """The copy that pip installed for torch, unless the user names one. It lacks the name that linkers look for."""
    found = (Path(folder, "nvidia", "nccl") for folder in sys.path)
    home = next((folder for folder in found if (folder / "include" / "nccl.h").exists()), None)
    if home is None or any(name.startswith("HOROVOD_NCCL_") for name in os.environ):
        return {}
    (scratch / "libnccl.so").symlink_to(home / "lib" / "libnccl.so.2")
    places = {"INCLUDE": home / "include", "LIB": scratch, "LINK": "SHARED"}
    return {f"HOROVOD_NCCL_{name}": str(value) for name, value in places.items()}


def _environment(scratch: Path, nccl: bool, jobs: int) -> dict[str, str]:
    compiler = scratch / "c++"
    # The flag comes last, to override Horovod's. Not when nvcc is the caller: its kernels include nothing of torch.
    run = f'exec {shlex.join(shlex.split(_compiler()))} "$@"'
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *__NVCC__*|*cudafe1*) {run};; esac\n{run} -std=c++20 -g0\n')
    compiler.chmod(0o755)
    switches = ("WITH_PYTORCH", "WITH_GLOO", "WITHOUT_MPI", "WITHOUT_TENSORFLOW", "WITHOUT_MXNET")
    return {
        **os.environ,
        **{f"HOROVOD_{switch}": "1" for switch in switches},
        **({"HOROVOD_GPU_OPERATIONS": "NCCL", **_nccl_of_torch(scratch)} if nccl else {}),
        "CXX": str(compiler),
        "MAKEFLAGS": f"-j{jobs}",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "PATH": os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", ""))),
    }


def _run(command: list[str], log: Path, environment: dict[str, str] | None = None) -> None:
    """Shows the compiler's progress, and keeps the rest for a failure."""
    start, shown = time.monotonic(), -10
    with (
        log.open("a", encoding="utf-8") as file,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if (progress := re.match(r"\s*\[\s*(\d+)%\]", line)) and int(progress[1]) >= shown + 5:
                shown = int(progress[1])
                print(f"  {shown:3d}% after {time.monotonic() - start:.0f} s", flush=True)
    if process.returncode:
        lines = log.read_text(encoding="utf-8").splitlines()
        errors = [line.strip()[:300] for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)]
        raise BuildError(
            "\n".join([*(errors[:8] or lines[-8:]), f"`pip {command[3]}` failed. The whole output is in {log}."])
        )


def _build(folder: Path, nccl: bool, jobs: int, log: Path) -> Path:
    print(f"Building Horovod {VERSION} for torch {torch.__version__}. That takes a few minutes.", flush=True)
    _run([*_PIP, "install", *_BUILD_TOOLS, *([] if shutil.which("cmake") else ["cmake"])], log)
    # Beside the cache, so that the wheel appears there whole or not at all.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = ["-v", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--wheel-dir", scratch]
        _run([*_PIP, "wheel", *options, f"horovod=={VERSION}"], log, _environment(Path(scratch), nccl, jobs))
        wheel = next(Path(scratch).glob("horovod-*.whl"))
        return wheel.replace(folder / wheel.name)


def _is_installed(wheel: Path) -> bool:
    try:
        return wheel.resolve().as_uri() in (metadata.distribution("horovod").read_text("direct_url.json") or "")
    except metadata.PackageNotFoundError:
        return False


def install(nccl: bool, cache: Path | None, jobs: int, rebuild: bool) -> None:
    folder = _cache_folder(cache, nccl)
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    # The build for GPUs serves CPU ranks too.
    for fitting in (
        () if rebuild else (*folder.glob("horovod-*.whl"), *_cache_folder(cache, True).glob("horovod-*.whl"))
    ):
        if _is_installed(fitting):
            print(f"Horovod {VERSION} is installed already, from {fitting}.")
            return
    if wheel is None:
        _missing_tools(nccl)
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    log.write_text("")
    wheel = wheel or _build(folder, nccl, jobs, log)
    _run([*_PIP, "install", "--force-reinstall", "--no-deps", str(wheel.resolve())], log)
    _run([*_PIP, "install", str(wheel.resolve())], log)  # what it needs at run time
    check = subprocess.run(
        [sys.executable, "-c", "import horovod.torch as hvd; assert hvd.gloo_built()"], capture_output=True, text=True
    )
    if check.returncode:
        raise BuildError(f"{check.stdout}{check.stderr}{wheel} does not load. Run this again with --rebuild.")
    print(f"Installed {wheel}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stoke_lightning.build_horovod", description=__doc__)
    parser.add_argument("--nccl", action="store_true", help="for GPUs; needs nvcc and NCCL (see HOROVOD_NCCL_HOME)")
    parser.add_argument("--cache", type=Path, help="where wheels are kept; by default ~/.cache/stoke-lightning")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compilers that run at once")
    parser.add_argument("--rebuild", action="store_true", help="do not use a cached wheel")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    try:
        install(arguments.nccl, arguments.cache, arguments.jobs, arguments.rebuild)
    except (BuildError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
