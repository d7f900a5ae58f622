"""Runs a command, and ends all its processes once it or Strop has ended, in whatever way.

Usage: python -m strop.drivers.keeper STROP_PID FOLDER COMMAND...
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

PATIENCE = 5  # seconds for the command to see its closed socket, and to tidy up


def keep(parent: int, folder: str, command: list[str]) -> None:
    is_told = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_told.set())
    child = subprocess.Popen(command, start_new_session=True)
    os.close(0)  # the socket: Strop sees it close when the child ends
    family, own = set[psutil.Process](), psutil.Process()
    while os.getppid() == parent and child.poll() is None and not is_told.wait(0.5):
        # Noted now, since those that leave the group can't be found once their parent has gone.
        family.update(own.children(recursive=True))
    family.update(own.children(recursive=True))
    with suppress(subprocess.TimeoutExpired):
        child.wait(PATIENCE)
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    child.wait()
    while os.getppid() == parent and not is_told.wait(0.5):  # Strop may still read the log there
        pass
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
