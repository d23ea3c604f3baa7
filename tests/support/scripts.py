"""Running a command as a user would, in a new process."""

import atexit
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import warm

ROOT = Path(__file__).parents[2]
PATHS = [str(ROOT), str(ROOT / "tests/support/site"), *filter(None, [os.environ.get("PYTHONPATH")])]


def run(*command, cwd=ROOT, env=None, timeout=150, succeeds=True, cold=False, leaves_none=None):
    """Returns the finished process. It gets a process group of its own, so that no rank outlives a timeout.

    Unless `cold`, `python script.py` starts with torch and Lightning imported. The processes that it starts do not.
    With `leaves_none`, those must all have ended by themselves that many seconds later.
    """
    command = [str(word) for word in command]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(PATHS), "OMP_NUM_THREADS": "1", **(env or {})}
    is_script = command[0] == sys.executable and command[1].endswith(".py")
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        target, words = (_script, command[1:]) if is_script and not cold else (_program, command)
        process = warm.CONTEXT.Process(target=_start, args=(target, words, cwd, environment, outputs))
        process.start()
        try:
            process.join(timeout)
            code = process.exitcode
            left = [] if leaves_none is None else _left_after(leaves_none, process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        stdout, stderr = (path.read_text() for path in outputs)
    assert code is not None, f"no end in {timeout} s\n{stdout}\n{stderr}"
    assert (code == 0) == succeeds, f"exit {code}\n{stdout}\n{stderr}"
    assert not left, f"still running: {left}"
    return subprocess.CompletedProcess(command, code, stdout, stderr)


def _left_after(seconds, group):
    deadline = time.monotonic() + seconds
    while True:
        left = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process.pid)
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.1)


def _start(target, words, cwd, environment, outputs):
    os.setsid()
    os.chdir(cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    warm.as_if_just_started(environment)
    target(words)


def _program(words):
    os.execvp(words[0], words)


def _script(words):
    sys.argv = words
    sys.path.insert(0, os.path.dirname(words[0]))
    try:
        runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
