"""Starting and ending a server's process."""

import subprocess
import time
from contextlib import suppress

import psutil

from tests.support.scripts import ROOT

CONDA, DEBIAN = ROOT / "build/cluster/conda", ROOT / "build/cluster/debian/usr"


def wait_until(condition, explain, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return value


class Daemon:
    def __init__(self, command, log, env=None):
        self.log = log
        with open(log, "ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=log.parent
            )

    def wait_until(self, condition):
        def is_met():
            assert self.process.poll() is None, self.last_words()
            return condition()

        wait_until(is_met, self.last_words)

    def last_words(self):
        return f"{self.log.name}:\n{self.log.read_text()[-3000:]}"

    def listening(self):
        sockets = psutil.Process(self.process.pid).net_connections("tcp")
        return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}

    def kill(self):
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self.process.kill()
        self.process.wait()
