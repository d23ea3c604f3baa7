"""Starting `torch.distributed`'s default process group."""

import atexit
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment

from stoke_lightning.distributed import links, shared_memory
from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.loopback import LOOPBACK, on_loopback
from stoke_lightning.trainer import internals
from stoke_lightning.utils.settings import integer, passed_on, positive

_LAST_THREADS_SECONDS = 0.1
_URL_SCHEMES = ("env://", "tcp://", "file://")
_RESERVED = {
    **dict.fromkeys(("backend", "init_method", "timeout", "store"), "the strategy has its own settings for that"),
    **dict.fromkeys(("world_size", "rank"), "the Trainer decides it"),
}
# By default group, which outlives a Trainer.
_HOST_GROUPS: WeakKeyDictionary[Any, dict[tuple[str, timedelta | None], dist.ProcessGroup]] = WeakKeyDictionary()
_AGREEMENTS: WeakKeyDictionary[Any, dict[timedelta | None, Agreement]] = WeakKeyDictionary()


@dataclass
class ProcessGroupSettings:
    backend: str | None
    timeout: timedelta | None
    init_method: str | None
    address: str | None
    port: int | None
    extra: dict[str, Any]

    @classmethod
    def parse(
        cls, backend: Any, timeout: Any, init_method: Any, address: Any, port: Any, extra: Any
    ) -> "ProcessGroupSettings":
        if backend is not None:
            backend = str(backend).strip().lower()
            # Lightning's `sync_dist` breaks on a list such as "cpu:gloo,cuda:nccl".
            if ":" in backend or not dist.is_backend_available(backend):
                usable = " or ".join(repr(n) for n in ("gloo", "nccl", "mpi", "ucc") if dist.is_backend_available(n))
                raise ValueError(f"process_group_backend={backend!r} is not one that this torch has. Pass {usable}.")
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            timeout = timedelta(seconds=positive("timeout", seconds))
        if init_method is not None:
            if not str(init_method).startswith(_URL_SCHEMES):
                raise ValueError(f"init_method={init_method!r} is not valid: it must start with one of {_URL_SCHEMES}.")
            if init_method != "env://" and (address is not None or port is not None):
                raise ValueError(
                    f"init_method={init_method!r} says where ranks meet, so main_address and main_port would have no "
                    "effect. Pass one or the other."
                )
        if address is not None and not (isinstance(address, str) and address.strip()):
            raise ValueError(f"main_address={address!r} is not valid: pass a host name or an IP address.")
        extra = passed_on("process_group_kwargs", extra, dist.init_process_group, _RESERVED)
        port = None if port is None else integer("main_port", port, 1, 65535)
        return cls(backend, timeout, init_method, address, port, extra)

    def connect(self, cluster: ClusterEnvironment, backend: str, device: torch.device, one_machine: bool) -> None:
        atexit.unregister(_leave)
        atexit.register(_leave)
        if dist.is_initialized():
            self._adopt(cluster)
            return
        arguments = {"rank": cluster.global_rank(), "world_size": cluster.world_size(), "timeout": self.timeout}
        with on_loopback(one_machine):
            dist.init_process_group(
                backend,
                **arguments,  # type: ignore[arg-type]
                **self._rendezvous(cluster, one_machine),
                **{"device_id": None if device.type == "cpu" else device, **self.extra},
            )
        atexit.register(internals.destroy_process_group)  # which runs before `_leave`

    def host_group(self, purpose: str, one_machine: bool) -> dist.ProcessGroup:
        """A gloo group beside the default one. Every rank must ask for it at the same point."""
        groups = _HOST_GROUPS.setdefault(dist.group.WORLD, {})
        if (purpose, self.timeout) not in groups:
            with on_loopback(one_machine):
                groups[purpose, self.timeout] = dist.new_group(backend="gloo", timeout=self.timeout)
        return groups[purpose, self.timeout]

    def subgroup(self, rows: list[list[int]], on_host: bool, one_machine: bool) -> dist.ProcessGroup:
        """The group of this rank's row. Every rank must ask for the same rows at the same point."""
        groups, key = _HOST_GROUPS.setdefault(dist.group.WORLD, {}), (repr((rows, on_host)), self.timeout)
        if key not in groups:
            with on_loopback(one_machine):
                groups[key] = dist.new_subgroups_by_enumeration(rows, self.timeout, "gloo" if on_host else None)[0]
        return groups[key]

    def agreement(self, one_machine: bool) -> Agreement:
        """The one of this process, so that whoever enters it compares and helps with everything."""
        group, agreements = self.host_group("guards", one_machine), _AGREEMENTS.setdefault(dist.group.WORLD, {})
        if self.timeout not in agreements:
            seconds, own = (self.timeout or dist.default_pg_timeout).total_seconds(), None
            if one_machine and links.AVAILABLE:
                own = links.Links(group.get_group_store(), group.rank(), group.size(), seconds)
            agreements[self.timeout] = Agreement(group, seconds, own)
        return agreements[self.timeout]

    def engine_group(self, device: torch.device, one_machine: bool) -> dist.ProcessGroup | None:
        """Shared memory for the CPU ranks of one machine, unless the user has chosen a backend."""
        if not (device.type == "cpu" and one_machine and links.AVAILABLE and self.backend is None):
            return None
        groups, key = _HOST_GROUPS.setdefault(dist.group.WORLD, {}), (shared_memory.BACKEND, self.timeout)
        if key not in groups:
            if shared_memory.BACKEND not in dist.Backend.backend_list:
                dist.Backend.register_backend(shared_memory.BACKEND, shared_memory.SharedMemoryGroup, devices=["cpu"])
            groups[key] = dist.new_group(backend=shared_memory.BACKEND, timeout=self.timeout)
        return groups[key]

    def _adopt(self, cluster: ClusterEnvironment) -> None:
        """Go on with the group that an earlier Trainer or the user started."""
        backend, size = str(dist.get_backend()), dist.get_world_size()
        if size != cluster.world_size() or self.backend not in (None, backend):
            raise RuntimeError(
                f"This process is in a {backend} group of {size} ranks already, and the Trainer asks for "
                f"{cluster.world_size()} ranks on {self.backend or backend}. Keep them equal, or use a new process."
            )
        if self.timeout is not None:
            dist.distributed_c10d._set_pg_timeout(self.timeout)

    def _rendezvous(self, cluster: ClusterEnvironment, one_machine: bool) -> dict[str, Any]:
        if self.init_method not in (None, "env://"):
            return {"init_method": self.init_method}
        port = self.port or cluster.main_port
        launcher_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if launcher_hosts_store and self.address is None and port == cluster.main_port:
            return {"init_method": "env://"}

        address = self.address or (LOOPBACK if one_machine else cluster.main_address)
        hosts = cluster.global_rank() == 0 and not (launcher_hosts_store and port == cluster.main_port)
        # torch's store listens on every interface unless it is handed a socket.
        only_there = one_machine or (self.address is None and getattr(cluster, "all_ranks_use_main_address", False))
        listener = _listen(address, port) if hosts and only_there else None
        timeout = self.timeout or dist.default_pg_timeout
        store = dist.TCPStore(
            address, port, cluster.world_size(), hosts, timeout, wait_for_workers=False, master_listen_fd=listener
        )
        return {"store": store}


def _leave() -> None:
    """A gloo thread takes the GIL to free the tensors of its last collective, which aborts a Python that is ending.

    So let the threads have the GIL now, whoever has started the default group. See pytorch/pytorch#190489.
    """
    _AGREEMENTS.clear()
    _HOST_GROUPS.clear()  # which joins their threads
    time.sleep(_LAST_THREADS_SECONDS)  # for the groups that an engine or the user still holds


def _listen(address: str, port: int) -> int:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family).detach()
    except OSError as error:
        raise OSError(
            f"Rank 0 cannot listen on {address}:{port} ({error}). Pass a free main_port and an address of this machine."
        ) from error
