"""Starting and stopping Horovod. It runs for one `fit` only, since its thread keeps a core busy even when idle."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple

import horovod.torch as hvd
import psutil
import torch
import torch.distributed as dist
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from stoke_lightning.distributed.loopback import LOOPBACK
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.horovod import BUILD_HOROVOD
from stoke_lightning.utils.overrides import environment

_TUNED = "HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"
_TUNERS = *_TUNED, "HOROVOD_AUTOTUNE"
# Every cycle is a collective. At Horovod's own 1 ms they take a fifth of a CPU rank's time.
_CPU_CYCLE_MS = 5
# Those of `_TUNED` that Horovod has read in this process.
_fixed: set[str] = set()


class Place(NamedTuple):
    node: int
    local_rank: int
    # The address of rank 0, or None if the job is on one machine.
    main_address: str | None


def check_build(device: torch.device) -> None:
    # Horovod only prints a notice when its extension does not load.
    if not hasattr(hvd, "init") or not hvd.gloo_built():
        raise ImportError(f"Horovod was not built with gloo for torch {torch.__version__}. Run: {BUILD_HOROVOD}")
    if device.type != "cpu" and not hvd.nccl_built():
        raise ImportError(f"Horovod was built for CPU ranks only. Run: {BUILD_HOROVOD} --nccl")


def _timeouts(timeout: timedelta | None) -> dict[str, str]:
    """gloo's own is 30 s, and by default a rank waits for a stalled one for ever."""
    seconds = max(int((timeout or dist.default_pg_timeout).total_seconds()), 2)
    ours = {
        "HOROVOD_GLOO_TIMEOUT_SECONDS": seconds,
        "HOROVOD_STALL_CHECK_TIME_SECONDS": min(seconds // 2, 60),
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": seconds,
    }
    return {name: str(value) for name, value in ours.items() if timeout is not None or name not in os.environ}


def _start(variables: dict[str, str]) -> None:
    with environment(variables):
        _fixed.update(os.environ.keys() & _TUNED)
        hvd.init()


def _stop() -> None:
    """Once both tuned values were fixed, Horovod would crash the process as it starts again."""
    if len(_fixed) < len(_TUNED):
        hvd.shutdown()


def find_main_rank(timeout: timedelta | None) -> tuple[str, int]:
    ours = not hvd.is_initialized()
    if ours:
        _start(_timeouts(timeout))
    point = None
    if hvd.rank() == 0:
        address = LOOPBACK if hvd.cross_size() == 1 else _address_towards(os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"])
        with socket.create_server((address, 0)) as server:
            point = server.getsockname()[:2]
    agreed = hvd.broadcast_object(point, name="meeting point")
    if ours:
        _stop()
    return agreed


def interface_of_horovodrun() -> AbstractContextManager[None]:
    """`--network-interfaces` holds for torch's sockets too."""
    chosen = os.environ.get("HOROVOD_GLOO_IFACE")
    return environment({"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", chosen)} if chosen else {})


def _address_towards(host: str) -> str:
    """The address that this machine's packets to `host` come from. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]


def _interface(address: str) -> str:
    for variable in ("HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME"):
        if variable in os.environ:
            return os.environ[variable].split(",")[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    raise OSError(f"No network interface has the address {address}. Name one in GLOO_SOCKET_IFNAME.")


@contextmanager
def running(ranks: Ranks, place: Place, timeout: timedelta | None) -> Iterator[None]:
    """Rank 0 hosts the meeting point, whichever launcher started the ranks."""
    if hvd.is_initialized():  # by the user, whose it stays
        if (hvd.rank(), hvd.size()) != (ranks.rank, ranks.size):
            raise RuntimeError(
                f"Horovod runs already, as rank {hvd.rank()} of {hvd.size()}, and this is rank {ranks.rank} of "
                f"{ranks.size}. Leave `hvd.init()` to the strategy."
            )
        yield
        return
    main = socket.gethostbyname(place.main_address or LOOPBACK)
    interface = _interface(_address_towards(main))
    with ExitStack() as stack:
        port = None
        if ranks.rank == 0:
            # Horovod's own server listens on every interface.
            server = stack.enter_context(RendezvousHTTPServer((main, 0), RendezvousHandler, verbose=False))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            port = server.server_port
        places = ranks.all_gather_object((place.node, place.local_rank, port))
        variables = {
            "RANK": ranks.rank,
            "SIZE": ranks.size,
            "HOSTNAME": f"node{place.node}",
            "LOCAL_RANK": place.local_rank,
            "LOCAL_SIZE": sum(node == place.node for node, _, _ in places),
            "CROSS_RANK": sum(local == place.local_rank for _, local, _ in places[: ranks.rank]),
            "CROSS_SIZE": sum(local == place.local_rank for _, local, _ in places),
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_IFACE": interface,
            "GLOO_RENDEZVOUS_ADDR": main,
            "GLOO_RENDEZVOUS_PORT": places[0][2],
        }
        nccl = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", interface)}
        stack.enter_context(environment(nccl if place.main_address is None else {}))  # read at the first reduction
        if ranks.device.type == "cpu" and _fixed.isdisjoint(_TUNED[1:]) and os.environ.keys().isdisjoint(_TUNERS):
            variables["CYCLE_TIME"] = _CPU_CYCLE_MS
        _start({f"HOROVOD_{name}": str(value) for name, value in variables.items()} | _timeouts(timeout))
        stack.callback(_stop)
        ranks.all_gather_object(None)  # every rank is done with the server
        yield
