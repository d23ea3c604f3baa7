"""A SLURM cluster of two nodes on loopback. Its config, key and state lie in one temporary folder."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import scripts
from tests.support.cluster.daemons import DEBIAN, Daemon, wait_until
from tests.support.ranks import free_port

# Lightning takes the first node's name for the address at which the ranks meet.
NODES = "127.0.0.1", "127.0.0.2"
_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=10
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        (libraries,) = DEBIAN.glob("lib/*/slurm-wlm")
        config = _CONFIG.format(port=free_port(), folder=folder, plugins=libraries)
        config += "".join(f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1\n" for node in NODES)
        (folder / "slurm.conf").write_text(config)
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), str(DEBIAN / "bin"), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": f"{libraries}:{libraries.parent}",
            "PYTHONPATH": os.pathsep.join(scripts.PATHS),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start(self, until):
        def daemon(name, program, *arguments):
            self.daemons.append(Daemon([DEBIAN / "sbin" / program, *arguments], self.folder / name, self.environment))
            until.callback(self.daemons[-1].kill)
            return self.daemons[-1]

        self(DEBIAN / "sbin/mungekey", "--create", f"--keyfile={self.folder}/munge.key")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munge = daemon("munged.log", "munged", "-F", *(f"--{k}={self.folder}/munge.{v}" for k, v in files.items()))
        munge.wait_until((self.folder / "munge.socket").exists)
        controller = daemon("slurmctld.log", "slurmctld-wlm", "-D")
        controller.wait_until(lambda: "UP" in self("scontrol", "ping", check=False))
        for node in NODES:
            slurmd = daemon(f"slurmd-{node}.log", "slurmd-wlm", "-D", "-N", node, "-d", DEBIAN / "sbin/slurmstepd-wlm")
            slurmd.wait_until(lambda node=node: self("sinfo", "-h", "-n", node, "-o", "%t") == "idle")
        until.callback(self.cancel_all)

    def __call__(self, *command, cwd=None, check=True):
        done = subprocess.run(
            list(map(str, command)), env=self.environment, cwd=cwd, capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def cancel_all(self):
        """A job's processes are not children of the daemons."""
        self("scancel", "--partition=all")
        wait_until(lambda: not self("squeue", "-h"), lambda: self("squeue"))


class Job:
    def __init__(self, slurm, folder, *words):
        self.slurm, self.folder = slurm, folder
        self.id = slurm("sbatch", "--parsable", *words, cwd=folder)

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self.slurm("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{self.id}.out"))

    def wait_until(self, condition):
        def is_met():
            has_ended, met = self.has_ended(), condition()
            assert met or not has_ended, self._explain()
            return met

        wait_until(is_met, self._explain, 200)

    def has_ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def end(self):
        self.wait_until(self.has_ended)
        return self["JobState"]

    def _explain(self):
        return "\n".join([self["JobState"], self.output, *(daemon.last_words() for daemon in self.slurm.daemons)])


@contextmanager
def running_slurm():
    # Not in pytest's folder: a socket's path must be short, and munge wants all users to be able to reach it.
    with TemporaryDirectory() as folder, ExitStack() as until:
        os.chmod(folder, 0o755)
        (slurm := Slurm(Path(folder))).start(until)
        yield slurm
