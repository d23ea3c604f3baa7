"""Telling which ranks share a machine, and which see the very same file."""

import os
import socket
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path


def machine() -> str:
    """Machines that were cloned from one image may have one host name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def file_identity(path: str) -> Hashable:
    """It differs for a copy, on another machine, and after a write."""
    found = os.stat(path)
    return machine(), found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
