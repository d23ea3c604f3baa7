"""Builds and loads the device, gives it its `torch.simulated` module, and collects the faults that it finds."""

import ctypes
import fcntl
import hashlib
import subprocess
import sys
import threading
import traceback
import types
from contextlib import nullcontext
from pathlib import Path

import torch

TYPE = "simulated"
HERE = Path(__file__).parent

# Races, and waits of the host while `forbids_waits` is set. Each is (what, the calls that led there).
faults = []
forbids_waits = False


def build():
    sources, home = sorted(HERE.glob("*.cpp")), Path(torch.__file__).parent
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, HERE / "device.h"]) + bytes(home))
    library = HERE.parents[2] / f"build/device/{torch.__version__}-{digest.hexdigest()[:12]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include"]
            flags += [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *sources, *flags, "-o", library.with_suffix(".new")], check=True)
            library.with_suffix(".new").rename(library)
    return library


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _report(kind, text):
    if kind == b"hang":
        print(f"The host waits for good, in {text.decode()}.", file=sys.stderr, flush=True)
        threading.Event().wait()
    if kind == b"race" or forbids_waits:
        faults.append((f"{kind.decode()}: {text.decode()}", traceback.extract_stack()[:-1]))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device(TYPE, _index(device)))


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, TYPE, **options)


class _OnStream:
    """`with stream:` cannot be nested in older torch."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.device = torch.accelerator.current_device_index()
        self.before = torch.accelerator.current_stream(self.stream.device)
        torch.accelerator.set_stream(self.stream)

    def __exit__(self, *_):
        torch.accelerator.set_stream(self.before)
        torch.accelerator.set_device_index(self.device)


def _index(device):
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
    return torch.accelerator.current_device_index() if index is None else index


def _default_stream(device=None):
    kind = torch.accelerator.current_stream().device_type
    return torch.Stream(stream_id=0, device_index=_index(device), device_type=kind)


module = types.ModuleType(f"torch.{TYPE}")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _lazy_init=lambda: None,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 4,
    current_device=torch.accelerator.current_device_index,
    set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
    device=lambda device: torch.accelerator.device_index(_index(device)),
    Stream=Stream,
    Event=Event,
    stream=lambda stream: nullcontext() if stream is None else _OnStream(stream),
    current_stream=torch.accelerator.current_stream,
    default_stream=_default_stream,
    set_stream=torch.accelerator.set_stream,
    synchronize=torch.accelerator.synchronize,
    empty_cache=lambda: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    # Its kernels draw from the host's generator.
    manual_seed=torch.default_generator.manual_seed,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)

torch.utils.rename_privateuse1_backend(TYPE)
library = ctypes.CDLL(str(build()))
library.start(_report)
torch._register_device_module(TYPE, module)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # as in torch 2.9
    without_gradients = torch.library.Library("_", "IMPL")
    without_gradients.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
