"""Keeping a job that runs on one machine off the network."""

import os
import sys
from contextlib import AbstractContextManager

from stoke_lightning.utils.overrides import environment

LOOPBACK = "127.0.0.1"


def on_loopback(one_machine: bool) -> AbstractContextManager[None]:
    """Keep the sockets of gloo and NCCL off the network, unless the user chose an interface."""
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform) if one_machine else None
    names = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    return environment(dict.fromkeys(names, interface) if interface else {})
