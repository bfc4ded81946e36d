"""Runs a script with a fault at its Nth change to the disk or start of a program.

    faults.py [--trace FILE] FAULT N MODULE ARGS...

FAULT is `kill`, which is SIGKILL to itself, or ENOSPC, EROFS or EACCES. An error lasts from that
point on, as a full disk does. With N = 0 nothing happens, and the number of points is printed last
on stderr. N may also be `before:PATTERN` or `after:PATTERN`, for the first call that matches.

With --trace every write is a point too, and is cut half-way; git meets the full disk as well; FILE
gets each point's kind and call; and there are more faults:

    nearly-full     no file grows past ROOM
    ENOSPC-cut      git is cut short in its first file over ROOM, and then the disk is full
    kill-locked     git dies at its first write, so its locks stay; then the script is killed
    kill-cut        the same in git's first file over ROOM
    kill-checkout   git, its children and the script are killed as it checks out a file `large*`

If git comes through one of the last four unharmed, FILE.unharmed is made.
"""

import builtins
import errno
import importlib
import io
import os
import re
import signal
import sqlite3
import stat
import subprocess
import sys

TRACE = sys.argv[2] if sys.argv[1] == "--trace" else None
FAULT, AT, MODULE, *WORDS = sys.argv[3 if TRACE else 1 :]
KILLS, ROOM, PID = FAULT.startswith("kill"), 16384, os.getpid()
ERROR = getattr(errno, FAULT, errno.ENOSPC)
READERS = """cat-file check-attr check-ignore check-ref-format diff-files diff-index diff-tree
    for-each-ref log ls-files ls-tree merge-base rev-list rev-parse show show-ref var version
    """.split()
real_open, real_write, real_statvfs = open, os.write, os.statvfs
trace = TRACE and os.open(TRACE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
calls, struck = [], []


def arrive(kind, call):
    """Notes a point, and tells whether the fault begins at it.

    Kinds: `write` needs room, `free` does not, `sync` changes nothing that a kill could show,
    `git` may write, `reader` is a git that does not, and `program` is any other.
    """
    if os.getpid() != PID:
        return False
    calls.append(" ".join(call.split()))
    when, _, pattern = AT.partition(":")
    if pattern:
        due = any(
            re.search(pattern, each) for each in (calls[-2:-1] if when == "after" else calls[-1:])
        )
    else:
        due = len(calls) == int(AT)
    begins = due and not struck
    if TRACE and not struck:
        real_write(trace, os.fsencode(f"{kind} {calls[-1]}\n"))
    if begins:
        struck.append(call)
    return begins


def is_failing():
    return bool(struck) and not KILLS and FAULT != "nearly-full" and os.getpid() == PID


def strike(path=None):
    if KILLS:
        os.kill(PID, signal.SIGKILL)
    raise OSError(ERROR, os.strerror(ERROR), path)


def point(kind, call, path=None):
    begins = arrive(kind, call)
    # A rename can need room in its folder, but a full disk allows most.
    fails = kind != "free" or ERROR != errno.ENOSPC or (TRACE and begins and call.startswith("re"))
    if (begins and KILLS) or (fails and is_failing()):
        strike(path)


def watch(name, kind, counts=lambda *args, **named: True):
    real = getattr(os, name)

    def watched(*args, **named):
        if counts(*args, **named):
            paths = [os.fsdecode(a) for a in args[:2] if isinstance(a, (str, os.PathLike))]
            point(kind, " ".join([name, *(paths or [name_of(args[0])])]), *paths[:1])
        return real(*args, **named)

    setattr(os, name, watched)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in abilities:
            abilities.add(watched)


def name_of(descriptor):
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return str(descriptor)


def is_there(path, *args, dir_fd=None, **named):
    return os.access(path, os.F_OK, dir_fd=dir_fd, follow_symlinks=False)


def write(descriptor, data, put=None):
    put, facts = put or (lambda part: real_write(descriptor, part)), os.fstat(descriptor)
    if stat.S_ISREG(facts.st_mode) and descriptor > 2 and len(data):
        begins = arrive("write", f"write {name_of(descriptor)}")
        if FAULT == "nearly-full":
            begins = struck and facts.st_size + len(data) > ROOM
        if begins:
            put(bytes(data)[: len(data) // 2])
        if begins or is_failing():
            strike()
    return put(data)


class File(io.FileIO):
    def write(self, data):
        return write(self.fileno(), data, super().write)


def open_file(
    file,
    mode="r",
    buffering=-1,
    encoding=None,
    errors=None,
    newline=None,
    closefd=True,
    opener=None,
):
    if not set(mode) & set("wax+"):
        return real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    opener = opener or (lambda path, flags: os.open(path, flags, 0o666))
    raw = File(file, mode.replace("t", ""), closefd, opener)
    if buffering == 0:
        return raw
    buffered = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw)
    if "b" in mode:
        return buffered
    return io.TextIOWrapper(buffered, encoding, errors, newline, buffering == 1)


def cannot_send(*args, **named):
    """So that copies go through `write`."""
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def statvfs(path):
    facts = list(real_statvfs(path))
    if struck and not KILLS:
        facts[3:5] = 0, 0
    return os.statvfs_result(facts)


def kind_of(words):
    if os.path.basename(words[0]) != "git":
        return "program"
    rest = words[1:]
    while len(rest) > 1 and rest[0].startswith("-"):
        rest = rest[2 if rest[0] in ("-c", "-C") else 1 :]
    reads = rest[0] in READERS or rest[:2] == ["worktree", "list"]
    return "reader" if reads else "git"


def hindered(words, begins):
    """The real git under a limit on file size: SIGXFSZ kills it, or if ignored fails the write."""
    roomy = FAULT == "nearly-full" or (begins and FAULT.endswith("-cut"))
    limit = f"ulimit -c 0 -f {ROOM // 1024 if roomy else 0}"
    if FAULT == "kill-checkout":
        with real_open(f"{TRACE}.attributes", "w") as file:
            file.write("large* filter=fault\n")
        settings = ["-c", f"core.attributesFile={TRACE}.attributes"]
        settings += ["-c", f"filter.fault.smudge=kill -9 {PID} 0"]
        words, limit = [words[0], *settings, *words[1:]], ":"
    run = f'({limit}; exec "$@")'
    if not KILLS:
        said = "sed 's/File too large/No space left on device/' >&2"
        run = f"trap '' XFSZ; {run} 2> >({said})"
    if begins and "-" in FAULT:
        run += ' && : > "$0.unharmed"'
    return ["bash", "-c", f"{run}; kill -9 {PID}" if KILLS else run, TRACE, *words]


class Popen(subprocess.Popen):
    def __init__(self, args, *more, **named):
        words = [args] if isinstance(args, str) else list(map(os.fsdecode, args))
        kind = kind_of(words)
        begins = arrive(kind, " ".join(words))
        if begins and KILLS and (FAULT == "kill" or kind != "git"):
            strike()
        if TRACE and struck and kind == "git" and ERROR == errno.ENOSPC:
            args = hindered(words, begins)
            named.pop("process_group", None)
            named["start_new_session"] = True  # `kill 0` must reach git's own family alone
        super().__init__(args, *more, **named)


class Connection(sqlite3.Connection):
    def __init__(self, path, *args, **named):
        super().__init__(path, *args, **named)
        self.is_on_disk = path != ":memory:"

    def execute(self, sql, *values):
        if self.is_on_disk and sql.startswith(("INSERT", "UPDATE", "DELETE", "COMMIT")):
            try:
                point("sync", f"sqlite {sql[:40]}")
            except OSError:
                raise sqlite3.OperationalError("database or disk is full") from None
        return super().execute(sql, *values)


def creates(path, flags, *args, **named):
    return flags & os.O_CREAT and (not TRACE or flags & os.O_TRUNC or not is_there(path, **named))


script = importlib.import_module(MODULE)
connect = sqlite3.connect
sqlite3.connect = lambda *args, **named: connect(*args, **named, factory=Connection)
subprocess.Popen = Popen
watch("open", "write", creates)
watch("mkdir", "write", lambda *args, **named: not TRACE or not is_there(*args, **named))
watch("unlink", "free", lambda *args, **named: not TRACE or is_there(*args, **named))
watch("fsync", "sync")
for each in ("pwrite", "link"):
    watch(each, "write")
for each in ("replace", "rename"):
    watch(each, "free")
if TRACE:
    watch("symlink", "write")
    for each in ("rmdir", "chmod", "fchmod", "truncate", "ftruncate"):
        watch(each, "free")
    builtins.open = io.open = open_file
    os.remove, os.write, os.statvfs = os.unlink, write, statvfs
    os.sendfile = os.copy_file_range = cannot_send
status = script.main(WORDS)
if AT == "0":
    print(len(calls), file=sys.stderr)
sys.exit(status)
