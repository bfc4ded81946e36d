"""Runs orc's commands in forks of a process that has imported orc already.

Starting Python and importing take longer than most commands, and the tests run thousands.
Each command is still a process of its own, with its own environment, directory and pipes.
"""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Python reads these when it starts, so each combination of values gets its own server.
START_UP = ("LANG", "LC_", "TZ", "PYTHON", "COVERAGE")


@functools.cache
def server(start_up):
    """Start a server, and return the socket that takes its requests. It ends with this process."""
    ours, theirs = socket.socketpair()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    argv = [sys.executable, __file__, str(theirs.fileno())]
    with theirs:
        return ours, subprocess.Popen(argv, env=dict(start_up), pass_fds=[theirs.fileno()], **pipes)


def run(argv, cwd, env, timeout):
    """Run `orc ARGV` with no input, and return what `subprocess.run` would."""
    requests, _ = server(tuple(item for item in env.items() if item[0].startswith(START_UP)))
    ours, theirs = socket.socketpair()
    readers, writers = zip(os.pipe(), os.pipe())
    socket.send_fds(requests, [b"!"], [theirs.fileno(), *writers])
    for descriptor in (theirs.detach(), *writers):
        os.close(descriptor)
    ours.sendall(json.dumps([argv, str(cwd), env, timeout]).encode() + b"\n")
    with ours, ThreadPoolExecutor(1) as pool:
        stderr = pool.submit(read_all, readers[1])
        stdout = read_all(readers[0])
        return subprocess.CompletedProcess(argv, int(ours.recv(9)), stdout, stderr.result())


def read_all(descriptor):
    with open(descriptor, encoding="utf-8") as file:
        return file.read()


def serve(requests):
    """Fork for each request. Return the arguments of a command, in the fork that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.close()
            return start_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def start_command(caller, stdout, stderr):
    """Fork again. The parent reports the exit code, and the child returns the arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(caller, closefd=False) as file:
        argv, cwd, env, timeout = json.loads(file.readline())
    if pid := os.fork():
        os.close(stdout), os.close(stderr)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(pid, signal.SIGKILL))
        signal.alarm(timeout)
        os.write(caller, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(caller)
    for target, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    return argv


if __name__ == "__main__":
    sys.path.pop(0)
    for name in "argparse datetime hashlib selectors shlex shutil sqlite3 tempfile uuid".split():
        __import__(name)
    import gc

    import orc

    gc.freeze()  # so that a fork does not copy these objects in order to collect them
    sys.argv[:] = [orc.__file__, *serve(socket.socket(fileno=int(sys.argv[1])))]
    sys.exit(orc.main())
