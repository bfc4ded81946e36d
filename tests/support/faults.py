"""Runs a script with a fault at its Nth change to the disk or start of a program.

    faults.py kill|ENOSPC|EROFS|EACCES N MODULE ARGS...

`kill` is SIGKILL to itself. An error lasts from that point on, as a full disk does. With N = 0
nothing happens, and the number of points is printed last on stderr.
"""

import errno
import importlib
import os
import signal
import sqlite3
import subprocess
import sys

FAULT, AT = sys.argv[1], int(sys.argv[2])
PID, points = os.getpid(), []


def point(path=None, fails=True):
    if os.getpid() != PID:
        return
    points.append(path)
    if FAULT == "kill" and len(points) == AT:
        os.kill(PID, signal.SIGKILL)
    if FAULT != "kill" and fails and 0 < AT <= len(points):
        raise OSError(getattr(errno, FAULT), os.strerror(getattr(errno, FAULT)), path)


def watch(module, name, counts=lambda *args, **named: True, fails=True):
    real = getattr(module, name)

    def watched(*args, **named):
        if counts(*args, **named):
            point(args[0] if isinstance(args[0], str) else None, fails)
        return real(*args, **named)

    setattr(module, name, watched)


class Connection(sqlite3.Connection):
    def execute(self, sql, *values):
        if sql.startswith(("INSERT", "UPDATE", "DELETE", "COMMIT")):
            try:
                point()
            except OSError:
                raise sqlite3.OperationalError("database or disk is full") from None
        return super().execute(sql, *values)


connect = sqlite3.connect
sqlite3.connect = lambda *args, **named: connect(*args, **named, factory=Connection)
watch(os, "open", lambda path, flags, *args, **named: flags & os.O_CREAT)
for each in ("fsync", "pwrite", "mkdir", "link"):
    watch(os, each)
for each in ("replace", "rename", "unlink"):  # a full disk still allows these
    watch(os, each, fails=FAULT != "ENOSPC")
watch(subprocess, "Popen", fails=False)
status = importlib.import_module(sys.argv[3]).main(sys.argv[4:])
if not AT:
    print(len(points), file=sys.stderr)
sys.exit(status)
