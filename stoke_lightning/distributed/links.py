"""Unix sockets between the ranks of one Linux machine, which the calling thread reads itself.

gloo receives on a thread of its own. Where every core is busy, each message waits for the scheduler to run that thread.
"""

import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch.distributed as dist

AVAILABLE = sys.platform == "linux"
# Ranks in lockstep are seldom further apart, and a core that has gone to sleep is slow to wake.
_SPIN_SECONDS = 0.0002
_CREDENTIALS = struct.Struct("iII")
_BROKEN: "WeakSet[Links]" = WeakSet()


def any_is_broken() -> bool:
    return bool(_BROKEN)


class Links:
    """Each of two or more ranks must make it."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        # By rank. Empty once an exchange has failed.
        self.sockets: dict[int, socket.socket] = {}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            # An abstract address leaves no file, and reaches as far as the loopback interface.
            server.bind(f"\0stoke-{(name := secrets.token_hex(16))}")
            server.listen(size)
            server.settimeout(timeout)
            store.set(f"links/{rank}", name)
            for other in range(rank):
                self.sockets[other] = link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                link.connect(b"\0stoke-" + store.get(f"links/{other}"))
                link.send(str(rank).encode())
            while len(self.sockets) < size - 1:
                link = server.accept()[0]
                credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():  # any user can connect to such an address
                    self.sockets[int(link.recv(16))] = link
                else:
                    link.close()
        for link in self.sockets.values():
            link.settimeout(None)

    def exchange(self, message: bytes) -> list[bytes]:
        """Within `in_use`: send it to all other ranks, and return theirs, which are as long."""
        for link in self.sockets.values():
            link.send(message, socket.MSG_NOSIGNAL)
        return [self._receive(rank, link, len(message)) for rank, link in self.sockets.items()]

    def _receive(self, rank: int, link: socket.socket, nbytes: int) -> bytes:
        start = time.monotonic()
        while True:
            try:
                if message := link.recv(nbytes, socket.MSG_DONTWAIT):
                    return message
                raise ConnectionResetError(f"Connection closed by peer, rank {rank}")
            except BlockingIOError:
                waited = time.monotonic() - start
            if waited > self.timeout:
                raise TimeoutError(f"Timed out waiting {self.timeout:g} s for rank {rank}")
            if waited > _SPIN_SECONDS:
                (waiting := select.poll()).register(link, select.POLLIN)
                waiting.poll(1000 * min(self.timeout - waited, 3600))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around one collective. If it is interrupted, a later one would take its messages, so none may follow."""
        if not self.sockets:
            raise dist.DistError("An earlier collective of these ranks has failed. Start new processes.")
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, (ConnectionError, TimeoutError)):
                raise dist.DistError(f"Rank {self.rank} has lost contact with another. {error}") from None
            raise

    def close(self) -> None:
        _BROKEN.add(self)
        while self.sockets:
            link = self.sockets.popitem()[1]
            link.shutdown(socket.SHUT_RDWR)  # a loader's workers have it open too
            link.close()

    def __del__(self) -> None:
        for link in self.sockets.values():
            link.close()
