#!/usr/bin/env python3
"""orc: find, check and resume coding agents' conversations, and run tasks through Claude Code.

Start with `orc.py continue` or `orc.py --help`. One file, standard library only.

Each section has one job and uses only the sections above it.

Plumbing:
    Basics            the error type, foreign JSON, waiting
    Text              widths, wrapping, and text made safe for a terminal or a shell (pure)
    Time              reading and writing dates
    Files             careful reads and writes, real paths, locks
    Processes         finding, starting and signalling programs
    YAML              the subset that state.yaml needs (pure)

orc's own state, and git:
    Model             tasks, sessions, statuses and their transitions (pure)
    Places            the repository and worktree of a folder, read from git's files
    Git               snapshots, worktrees and merges, by running git
    Marks             what the user said of sessions: hidden rows, moved folders
    Store             .orc/: task state, event log, leases, stop requests
    Journal           what was saved before a change, for 30 days

The agents; nothing outside an agent's own sections knows its files:
    Conversations     summaries and turns, whichever client wrote them (pure)
    Lines             large files with a record on each line
    Agent             what every agent offers
    Claude records    what a line of a transcript or of Claude's stream says
    Claude damage     what keeps a transcript from loading whole (pure; table: DAMAGE_RULES)
    Claude            Claude Code's folder
    Client            Claude Code's process: its flags and its stream
    Codex             Codex's folder
    Gemini            Gemini's folder
    OpenCode          OpenCode's three stores, and opencode_repair.py
    Agents            all of them (table: AGENTS)
    Shelf             kept copies of conversations
    Orbital           orbital's state files

Finding sessions:
    Index             every conversation's summary and speech, cached in SQLite
    Sessions          one collector for each source of rows (table: SOURCES)
    Search            queries over what was said

Running tasks; the actions are shared by command line, selector and web:
    Prompts           what Claude is told in each phase (pure)
    Workspace         a task's files: checkpoints, its worktree, its diff
    User commands     a task's set-up, check and notification
    Runner            one task's phases and iterations
    Leases            becoming a task's only writer
    File actions      rewind, merge, remove, clean
    Undo              taking those back (table: REVERSALS)
    Task actions      create, begin, pause, attach, describe
    Row actions       open, hide, recover and keep a row of the list
    Mending           checking and repairing a conversation, and undoing that
    Hand-over         a conversation retold for another agent
    Archives          export, and reading an archive without trusting it
    Import            an archive's conversations, work and task, put in place
    Queue             joining and leaving it, and the dispatcher
    Status            who needs the person, in all projects
    Panes             finding a process in tmux, and opening windows
    Reopening         what was open before a crash

Interfaces:
    Selector          the picker's `update` and `view` (pure)
    Console           lines of output, questions, the clipboard
    Terminal          the picker in curses, and its plain fallback
    Page              HTML, CSS and JavaScript
    Routes            the HTTP API (table: ROUTES)
    Sockets           WebSockets that follow the tasks
    Server            who may ask, listening, starting and stopping
    Task commands     new, run, pause, show, attach, rewind, merge and the like
    Queue commands    queue and serve, which dispatch
    Session commands  continue, list, search, keep, log
    Status commands   status, jump, reopen
    Carry commands    check, repair, undo, export, import
    Install           launchers on the PATH
    Doctor            checks of the machine, the client and the stores
    Command line      the commands' flags (table: COMMANDS), completion, `main`
"""

import sys

# The whole file keeps to syntax that Python 3.6 can parse, so that this line is reached.
if sys.version_info < (3, 9):
    sys.exit("orc needs Python 3.9 or newer; this is " + sys.version.split()[0] + ".")

# Start-up time is most of a listing's time, so slower modules are imported where they are used.
import codecs
import collections
import contextlib
import fcntl
import functools
import gc
import itertools
import json
import marshal
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import (
    IO,
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    ContextManager,
    Literal,
    NamedTuple,
    Optional,
    TextIO,
    TypeVar,
    Union,
)

if TYPE_CHECKING:
    import argparse
    import curses
    import socket
    import sqlite3
    import subprocess

__all__ = ["main"]
__version__: str = "0.1.0"  # orc needs Python 3.9 or newer (Python 2 stops here and shows this)


# Basics ###########################################################################################

Json = dict[str, Any]
Notify = Callable[[str], None]
T = TypeVar("T")

KB, MB = 1024, 1024 * 1024
SCRIPT = os.path.realpath(__file__)
INSTALLED = ".orc-modules"  # beside the launchers that `install` makes
IS_MACOS = sys.platform == "darwin"


class OrcError(Exception):
    """A failure told in words: the cause, then the next step.

    `kind` lets an interface choose its code: invalid, usage, missing, busy, running (a runner
    has the task), lost (its conversation is gone) or cancelled.
    """

    def __init__(self, message: str, kind: str = "invalid", field: str = "") -> None:
        super().__init__(message)
        self.kind, self.field = kind, field  # the option that the message begins with


def explain(error: Exception) -> str:
    """An expected error as a sentence for the user."""
    if not isinstance(error, OSError):
        return str(error)
    import errno

    advice = {
        errno.ENOSPC: "Free some space and try again.",
        errno.EDQUOT: "Free some space and try again.",
        errno.EROFS: "Make that folder writable and try again.",
        errno.EACCES: "Check its owner and permissions, then try again.",
        errno.EPERM: "Check its owner and permissions, then try again.",
    }.get(error.errno or 0, "Put that right and try again.")
    return f"{error.filename or 'system error'}: {error.strerror or error}. {advice}"


def member(record: Any, key: str, kind: type[T]) -> T:
    """`record[key]` of foreign JSON if it has that type, else the type's empty value."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def wait_until(condition: Callable[[], Optional[T]], seconds: float) -> Optional[T]:
    """The condition's first true value within that time."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value or time.monotonic() >= deadline:
            return value or None
        time.sleep(0.02)


# Text #############################################################################################


def is_os_text(text: str) -> bool:
    """Whether text from a file can be a path or an argument: no NUL, no half of an emoji."""
    return text.isprintable() or not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def indented(lines: Iterable[str]) -> str:
    """A list to put after a colon."""
    return "".join(f"\n  {line}" for line in lines)


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


# Control characters, line separators, overrides of the text's direction, and halves of a pair.
UNSAFE = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Text that cannot command a terminal. Line breaks and tabs stay."""
    return text if text.isprintable() else re.sub(UNSAFE, "\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@functools.lru_cache(maxsize=4096)
def character_width(character: str) -> int:
    import unicodedata

    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width(text: str) -> int:
    """The terminal cells that printable text takes."""
    return len(text) if text.isascii() else sum(map(character_width, text))


def prefix_within(text: str, cells: int) -> str:
    if text.isascii():
        return text[: max(cells, 0)]
    for index, character in enumerate(text):
        cells -= character_width(character)
        if cells < 0:
            return text[:index]
    return text


def clip(text: str, cells: int) -> str:
    if prefix_within(text, cells) == text:
        return text
    return prefix_within(text, cells - 1) + "…" if cells > 0 else ""


def pad(text: str, cells: int) -> str:
    text = clip(text, cells)
    return text + " " * (cells - width(text))


def wrap(text: str, cells: int) -> list[str]:
    """One line of printable text as lines of that width, broken at spaces where there are any."""
    lines = []
    while text:
        line = prefix_within(text, cells) or text[0]
        if len(line) < len(text) and text[len(line)] != " " and " " in line.strip():
            line = line.rpartition(" ")[0]
        lines.append(line)
        text = text[len(line) :].lstrip(" ")
    return lines


def fold(text: str) -> str:
    """Text with case and the encoding of accents taken out, for matching."""
    if text.isascii():
        return text.lower()
    import unicodedata

    # The Turkish dotted and dotless i fold to neither of each other's capitals.
    folded = text.casefold().replace("i\u0307", "i").replace("\u0131", "i")
    return unicodedata.normalize("NFC", folded)


def shell_word(word: str) -> str:
    import shlex

    if printable(word) == word and "\n" not in word and "\t" not in word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in word.encode(errors="backslashreplace")) + "'"


def shell_line(
    words: Iterable[str], directory: Optional[str] = None, env: Optional[dict[str, str]] = None
) -> str:
    """A command that can be pasted into a shell."""
    settings = [f"{name}={shell_word(value)}" for name, value in (env or {}).items()]
    line = " ".join([*settings, *map(shell_word, words)])
    return f"cd {shell_word(directory)} && {line}" if directory else line


# Time #############################################################################################

DAY = 86_400


def timestamp(seconds: Optional[float] = None, *, precise: bool = False) -> str:
    """RFC 3339 in UTC. Precise ones have milliseconds, and sort as text."""
    whole, milliseconds = divmod(round((time.time() if seconds is None else seconds) * 1000), 1000)
    text = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*time.gmtime(whole))
    return f"{text}.{milliseconds:03}Z" if precise else text + "Z"


def parse_time(text: Any) -> Optional[float]:
    """A date with the year first, in any usual spelling. Without a zone it is UTC."""
    import datetime

    pattern = (
        r"(?ai)(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?)?"
        r" *(?:Z|UTC|GMT|([-+])(\d\d?):?(\d\d)?(?: [A-Z]+)?)?"
    )
    match = re.fullmatch(pattern, text.strip()) if isinstance(text, str) else None
    if not match:
        return None
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    try:
        moment = datetime.datetime(year, month, day, hour, minute, second, 0, datetime.timezone.utc)
    except ValueError:
        return None
    offset = (int(match[9] or 0) * 3600 + int(match[10] or 0) * 60) * (-1 if match[8] == "-" else 1)
    return moment.timestamp() + float((match[7] or "0").replace(",", ".")) - offset


def sortable_time(text: Any, default: float = 0) -> str:
    if isinstance(text, str) and len(text) == 24 and text[10::13] == "TZ":
        return text
    seconds = parse_time(text)
    return timestamp(default if seconds is None else seconds, precise=True)


def local_time(text: Any, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(parse_time(text) or 0))


def typed_time(text: str, end: bool) -> str:
    """`2d`, `yesterday` or a date, in local time. A whole day gives its start, or its `end`."""
    words, now = text.strip().lower(), time.time()
    units = {"m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": DAY, "day": DAY}
    units.update(w=7 * DAY, week=7 * DAY, month=30 * DAY, y=365 * DAY, year=365 * DAY)
    span = re.fullmatch(r"(\d{1,6}) ?([a-z]+?)s?(?: ago)?", words)
    if span and span[2] in units:
        return timestamp(max(now - int(span[1]) * units[span[2]], 0), precise=True)
    seconds = parse_time(text)
    if words in ("today", "yesterday"):
        year, month, day = time.localtime(now)[:3]
        fields = [year, month, day - (words == "yesterday") + end, 0, 0, 0]
    elif seconds is None or seconds < DAY:
        raise ValueError("such as 2d, 3h, yesterday, or a date with the year first: 2026-01-10")
    elif re.search(r":.*(z|utc|gmt|[-+]\d)", words):
        return timestamp(seconds, precise=True)
    else:
        fields = list(time.gmtime(seconds + DAY * (end and ":" not in words))[:6])
    local = time.mktime((*fields, 0, 0, -1))  # type: ignore[arg-type]
    return timestamp(min(local, 250e9), precise=True)  # a year of five digits would sort first


def age(text: str, now: float) -> str:
    seconds = now - (parse_time(text) or 0)
    units = (("year", 365 * DAY), ("month", 30 * DAY), ("day", DAY), ("hour", 3600), ("minute", 60))
    for unit, length in units:
        if seconds >= length:
            return f"{count(int(seconds // length), unit)} ago"
    return "just now"


def short_age(text: str, now: float) -> str:
    """Such as `5m` or `2mo`."""
    return re.sub(r" (mo|\w)\w* ago", r"\1", age(text, now)).replace("just ", "")


# Files ############################################################################################

Stamp = tuple[int, int, int, int]  # a plain tuple, since the cache holds thousands
INODE, SIZE, MODIFIED, CHANGED = range(4)


def user_folder(variable: str, default: str, name: str = "orc") -> str:
    """A program's folder under one of the XDG base folders."""
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), name)


def make_private_folder(path: str) -> None:
    os.makedirs(path, mode=0o700, exist_ok=True)


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def folder_size(path: str) -> int:
    files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    return sum(os.lstat(file).st_size for file in files)


def file_stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def composed(path: str) -> str:
    """On macOS both spellings of an accent name one file, and Claude records the composed one."""
    if not IS_MACOS or path.isascii():
        return path
    import unicodedata

    return unicodedata.normalize("NFC", path)


def real_path(path: str) -> str:
    """The spelling in which folders are compared."""
    return composed(os.path.realpath(path))


def is_same_folder(one: str, other: str) -> bool:
    """Also where the file system ignores letter case, which a real path does not show."""
    return os.path.isdir(one) and os.path.samefile(one, other)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def read_text(path: str, limit: int) -> str:
    """A file that a person may have saved: a BOM and CRLF make no difference."""
    # O_NONBLOCK: a named pipe in the file's place must not hang us.
    with open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise OrcError(f"{path} is over the limit of {limit // KB} KB. Shorten it.")
        data = file.read(size) or b""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OrcError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def without_comments(text: str) -> str:
    """JSON less the comments that editors allow in settings. Its lines keep their numbers."""
    unescaped, pieces, at = text.replace("\\\\", "__").replace('\\"', "__"), [], 0
    for match in re.finditer(r'"[^"\n]*"?|(//.*|/\*[\s\S]*?(?:\*/|\Z))', unescaped):
        if match[1]:
            pieces += [text[at : match.start()], "\n" * match[1].count("\n")]
            at = match.end()
    return "".join([*pieces, text[at:]])


def read_json(path: str, limit: int = 4 * MB) -> Json:
    text = read_text(path, limit)
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = json.loads(without_comments(text))
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "too deep or too long")
        raise OrcError(f"{path}, line {line}: not JSON ({cause}). Correct or delete it.") from None
    if not isinstance(value, dict):
        raise OrcError(f"{path}, line 1: expected a JSON object. Correct or delete it.")
    return value


def peek_json(path: str, limit: int = 4 * MB) -> Json:
    """A JSON object from a file that may be absent or half written; then it is empty."""
    try:
        return read_json(path, limit)
    except (OSError, OrcError):
        return {}


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A temporary name that takes the place of `path`, unless the block fails."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def write_atomic(
    path: str, data: Union[bytes, Iterable[bytes]], *, mode: int = 0o600, durable: bool = True
) -> None:
    with replacing(path) as temporary:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            if durable:
                os.fsync(file.fileno())


def copy_file(source: str, target: str) -> None:
    with open(source, "rb") as file:
        write_atomic(target, iter(functools.partial(file.read, MB), b""))


def try_lock(path: str) -> Optional[int]:
    """A descriptor that holds the file's lock until it is closed, or None if another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        # Shared, so that two who only look do not take each other for the holder.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def label_lock(descriptor: int, **facts: Any) -> None:
    """Write into a held lock who holds it. The label means nothing once the lock is free."""
    os.pwrite(descriptor, json.dumps(facts).encode().ljust(512), 0)


@contextlib.contextmanager
def locked(path: str, seconds: float = 30) -> Iterator[None]:
    descriptor = wait_until(lambda: try_lock(path), seconds)
    if descriptor is None:
        raise OrcError(f"another process keeps {path} locked. Try again when it is done.", "busy")
    try:
        yield
    finally:
        os.close(descriptor)


# Processes ########################################################################################

PROC = "/proc"


def find_program(name: str) -> Optional[str]:
    import shutil

    path = shutil.which(os.path.expanduser(name))
    return os.path.abspath(path) if path else None


@functools.cache
def own_name() -> tuple[str, ...]:
    """The words that start this program from any folder."""
    started = sys.argv[0]
    name = os.path.basename(started)
    on_path = find_program(name)
    if on_path and os.path.realpath(on_path) == os.path.realpath(started):
        if name == "orc" or os.path.realpath(on_path) == SCRIPT:
            return (name,)
    if len(self_command()) == 1:
        return tuple(self_command())
    return ("python3" if find_program("python3") else sys.executable, SCRIPT)


def orc_line(*words: str) -> str:
    return shell_line([*own_name(), *words])


def self_command() -> list[str]:
    """This very program for a child to run: installed, with its bytecode."""
    folder = os.path.dirname(SCRIPT)
    launcher = f"{os.path.dirname(folder)}/orc"
    if os.path.basename(folder) == INSTALLED and os.path.isfile(launcher):
        return [launcher]
    return [sys.executable, SCRIPT]


def program_answer(*words: str, seconds: Optional[float] = 30) -> tuple[int, str, str]:
    """A program's exit status, its output and its errors."""
    import subprocess

    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, "", explain(error)
    output, errors = (each.decode(errors="replace").strip() for each in (done.stdout, done.stderr))
    return done.returncode, output, errors


def process_start(pid: Any) -> Optional[str]:
    """What tells this process from a later one with its pid; None if it is dead or a zombie."""
    if type(pid) is not int or not 0 < pid < 2**31:
        return None
    if os.path.exists(f"{PROC}/self/stat"):
        try:
            with open(f"{PROC}/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].decode().split()
        except OSError:
            return None
        return fields[19] if len(fields) > 19 and fields[0] not in "ZX" else None
    import subprocess

    answer = subprocess.run(
        ["ps", "-o", "stat=", "-o", "lstart=", "-p", str(pid)],
        capture_output=True,
        text=True,
        env={**os.environ, "LC_ALL": "C", "TZ": "UTC"},
        check=False,
    )
    fields = answer.stdout.split()
    return " ".join(fields[1:]) if fields and not fields[0].startswith("Z") else None


def is_same_process(pid: Any, start: Any) -> bool:
    """Whether the pid lives and, as far as `start` can tell, was not given to another since."""
    actual = process_start(pid)
    recorded = " ".join(str(start or "").split())
    if actual is None or not recorded or recorded.isdigit() != actual.isdigit():
        return actual is not None
    return actual == recorded


def birth_order() -> list[float]:
    """Sorts this process among others by when each was started."""
    start = process_start(os.getpid()) or "0"
    return [int(start) if start.isdigit() else time.mktime(time.strptime(start)), os.getpid()]


def boot_time() -> float:
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def proc_file(pid: int, name: str) -> Optional[list[str]]:
    """Its entries, which NUL separates. None if it is not to be had, as on macOS."""
    try:
        with open(f"{PROC}/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read()).split("\0")
    except OSError:
        return None


def ask_ps(pid: int, column: str) -> str:
    return program_answer("ps", "-o", f"{column}=", "-p", str(pid))[1]


def ancestry(pid: int) -> list[int]:
    """The process, its parent, and so on."""
    line: list[int] = []
    while pid > 1 and pid not in line:
        line.append(pid)
        stat = proc_file(pid, "stat")
        pid = int(stat[0].rpartition(")")[2].split()[1] if stat else ask_ps(pid, "ppid") or 0)
    return line


def terminal_of(pid: int) -> Optional[str]:
    try:
        name = os.readlink(f"{PROC}/{pid}/fd/0")
    except OSError:
        name = f"/dev/{ask_ps(pid, 'tty')}"
    return name if name.startswith(("/dev/pts/", "/dev/tty")) else None


@functools.lru_cache(maxsize=1)
def process_table(moment: int) -> dict[int, list[str]]:
    """Of all processes. Those who ask at the same `moment` share one look."""
    if os.path.exists(f"{PROC}/self/stat"):
        pids = map(int, filter(str.isdigit, os.listdir(PROC)))
        return {pid: proc_file(pid, "cmdline") or [] for pid in pids}
    rows = map(
        str.split, program_answer("ps", "-axww", "-o", "pid=", "-o", "command=")[1].splitlines()
    )
    return {int(pid): words for pid, *words in rows}


def open_paths(pid: int) -> list[str]:
    """Its working folder, then the files that it has open. Nothing of another user's process."""
    if not os.path.exists(f"{PROC}/self/stat"):
        lines = program_answer("lsof", "-Fn", "-p", str(pid))[1].splitlines()
        return [line[1:] for line in lines if line.startswith("n/")]
    paths = []
    with contextlib.suppress(OSError):
        for link in ["cwd", *(f"fd/{name}" for name in os.listdir(f"{PROC}/{pid}/fd"))]:
            with contextlib.suppress(FileNotFoundError):
                paths.append(os.readlink(f"{PROC}/{pid}/{link}"))
    return paths


def signal_group(pid: int, name: str) -> None:
    import signal

    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, getattr(signal, name))


def signal_process(pid: int, name: str) -> None:
    import signal

    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, getattr(signal, name))


@contextlib.contextmanager
def handling_signals(handler: Callable[[], None], *names: str) -> Iterator[None]:
    import signal

    numbers = [getattr(signal, name) for name in names or ("SIGINT", "SIGTERM", "SIGHUP")]
    # Under nohup a hang-up is meant to change nothing.
    numbers = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, lambda *_: handler()) for number in numbers]
    try:
        yield
    finally:
        for number, previous in zip(numbers, before):
            signal.signal(number, previous)


def spawn_self(words: list[str], directory: str, log: str, keep: Sequence[int] = ()) -> int:
    """Start this script again, apart from our terminal and our lifetime. Gives its pid."""
    import subprocess
    import threading

    with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as errors:
        child = subprocess.Popen(
            [*self_command(), *words],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=keep,
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()  # or it would stay as a zombie
    return child.pid


# YAML #############################################################################################

YAML_DEPTH = 32
YAML_CONSTANTS: Json = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **{form: True for word in ("true", "yes", "on") for form in (word, word.title(), word.upper())},
    **{form: False for w in ("false", "no", "off") for form in (w, w.title(), w.upper())},
}
YAML_ESCAPES = dict(zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029'))


class YamlError(OrcError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@functools.cache
def yaml_patterns() -> dict[str, "re.Pattern[str]"]:
    quoted = r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*(?:''[^']*)*'"""
    bare_key = r"""[^\s"'\[\]{}#&*!|>%@`](?:(?! #).){0,1023}?"""
    patterns = {
        # What orc itself writes takes one match a line.
        "simple": r'([A-Za-z0-9_][\w-]*): (?:"([^"\\]*)"|([\w.-]+))$',
        "key": rf"({quoted}|{bare_key}) {{0,99}}:(?:[ \t]+|$)",
        "quoted": quoted,
        "token": rf"\s+|#.*|[\[\]{{}},:]|{quoted}|(?:[^\s\[\]{{}},:]+|:(?=[^\s,\]}}])| (?!#))+",
        "int": r"[-+]?(?:0|[1-9][0-9]{0,30})$",
        "float": r"(?:[-+]?[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+][0-9]+)?$",
    }
    return {name: re.compile(pattern) for name, pattern in patterns.items()}


class YamlReader:
    """Mappings, lists and scalars in block or flow style; no anchors, tags or second document."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.at = 0
        self.patterns = yaml_patterns()
        self.key_lines: dict[tuple[str, ...], int] = {}
        self.typed: dict[tuple[str, ...], str] = {}  # bare scalars, before `No` became false

    def fail(self, cause: str) -> YamlError:
        return YamlError(min(self.at + 1, len(self.lines)), cause)

    def document(self) -> Any:
        if self.next_indent() < 0 and self.at < len(self.lines) and "-" in self.lines[self.at][:1]:
            self.at += 1
        value = self.block(0, ())
        if self.next_indent() < 0:
            self.at += 1
        if self.next_indent() >= 0:
            raise self.fail("this line does not belong to what is above it; check its indentation")
        return value

    def next_indent(self) -> int:
        """Pass blank lines and comments. The next line's indentation, or -1 at a document's end."""
        while self.at < len(self.lines):
            line = self.lines[self.at]
            text = line.lstrip(" ")
            if text and text[0] not in "#\t-.":
                return len(line) - len(text)
            if text.strip()[:1] not in ("", "#"):
                if text[0] == "\t":
                    raise self.fail("a tab indents this line; use spaces")
                return -1 if line.split(" ")[0] in ("---", "...") else len(line) - len(text)
            self.at += 1
        return -1

    def is_item(self, indent: int) -> bool:
        return self.lines[self.at][indent : indent + 2] in ("- ", "-")

    def block(self, least: int, path: tuple[str, ...]) -> Any:
        indent = self.next_indent()
        if indent < least:
            return None
        if len(path) > YAML_DEPTH:
            raise self.fail(f"nested deeper than the limit of {YAML_DEPTH} levels")
        if self.is_item(indent):
            items: list[Any] = []
            while self.next_indent() == indent and self.is_item(indent):
                self.lines[self.at] = " " * (indent + 1) + self.lines[self.at][indent + 1 :]
                items.append(self.block(indent + 1, (*path, str(len(items)))))
            return items
        if self.patterns["key"].match(self.lines[self.at], indent):
            return self.mapping(indent, path)
        return self.value(self.lines[self.at][indent:], least - 1, path)

    def mapping(self, indent: int, path: tuple[str, ...]) -> Json:
        result: Json = {}
        simple, following = self.patterns["simple"].match, indent
        while following == indent:
            line = self.lines[self.at]
            short = simple(line, indent)
            match = short or self.patterns["key"].match(line, indent)
            if not match or (not short and self.is_item(indent)):
                raise self.fail("expected `name: value`")
            key = self.unquote(match[1]) if match[1][0] in "\"'" else match[1]
            if key in result:
                raise self.fail(f"`{one_line(key)}` is given twice")
            self.key_lines[(*path, key)] = self.at + 1
            start = self.at
            if short:
                self.at += 1
                following = self.next_indent()
                if following <= indent:
                    bare = short[2] is None
                    result[key] = self.plain(short[3], (*path, key)) if bare else short[2]
                    continue
                self.at = start
            rest = line[match.end(1) + 2 :] if short else line[match.end() :]
            if rest[:1] in ("", "#"):
                self.at += 1
                level_list = self.next_indent() == indent and self.is_item(indent)
                result[key] = self.block(indent + (not level_list), (*path, key))
            else:
                result[key] = self.value(rest, indent, (*path, key))
            following = self.next_indent()
        if following > indent:
            raise self.fail("this line is indented more than the one above it")
        return result

    def value(self, first: str, indent: int, path: tuple[str, ...]) -> Any:
        """The scalar or flow collection that starts with `first` and goes on in deeper lines."""
        end = self.at + 1
        while end < len(self.lines):
            line = self.lines[end]
            closes = first[0] in "[{" and line.lstrip()[:1] in ("]", "}")
            if line[: indent + 1].strip(" \t") and not closes:
                break
            end += 1
        more = self.lines[self.at + 1 : end]
        text = "\n".join([first, *more])
        if first[0] in "|>":
            value: Any = self.block_scalar(first, more, indent)
        elif first[0] in "[{\"'":
            tokens = self.tokens(text)
            value = self.flow(tokens, len(path))
            if tokens:
                raise self.fail("unexpected text after the closing quote or bracket")
        else:
            text = re.sub(r"(?m)(?:^|[ \t])#.*", "", text).strip()
            problem = re.search(r":(?:\s|$)", text)
            if problem:
                self.at += text.count("\n", 0, problem.start())
                raise self.fail("unexpected `:`; check the indentation, or put the value in quotes")
            value = self.plain(self.unfold(text), path)
        self.at = end
        return value

    def block_scalar(self, header: str, lines: list[str], indent: int) -> str:
        match = re.fullmatch(r"([|>])([-+]?)([1-9]?)([-+]?)\s*(?:#.*)?", header)
        if not match:
            raise self.fail("text follows `|` or `>` on the same line; put the value in quotes")
        first = next((line for line in lines if line.strip()), "")
        margin = max(indent, 0) + int(match[3]) if match[3] else len(first) - len(first.lstrip(" "))
        for offset, line in enumerate(lines, 1):
            if line[:margin].strip()[:1] not in ("", "#"):
                raise YamlError(self.at + offset + 1, "indented less than the text above it")
        text = "".join(line[margin:] + "\n" for line in lines if not line[:margin].strip())
        if match[1] == ">":
            text = re.sub(r"(?m)^(\S.*)\n(\n*)(?=\S)", lambda m: m[1] + (m[2] or " "), text)
        chomp, body = match[2] + match[4], text.rstrip("\n")
        if chomp == "+":
            return text
        return body if chomp == "-" or not body else body + "\n"

    def tokens(self, text: str) -> list[str]:
        """The tokens of a flow value, last first."""
        found = (token.strip() for token in self.patterns["token"].findall(text))
        return [token for token in found if token and token[0] != "#"][::-1]

    def flow(self, tokens: list[str], depth: int) -> Any:
        if depth > YAML_DEPTH:
            raise self.fail(f"nested deeper than the limit of {YAML_DEPTH} levels")
        token = tokens.pop() if tokens else ","
        if token in ("]", "}", ",", ":"):
            raise self.fail("a value is missing, or a bracket is not closed")
        if token not in ("[", "{"):
            return self.unquote(token) if token[0] in "\"'" else self.plain(token)
        closing, items = "]" if token == "[" else "}", []
        while tokens[-1:] != [closing]:
            item = self.flow(tokens, depth + 1)
            if token == "{":
                if not tokens or tokens.pop() != ":":
                    raise self.fail("expected `name: value` inside the braces")
                item = (str(item), self.flow(tokens, depth + 1))
            items.append(item)
            if tokens[-1:] != [closing] and (not tokens or tokens.pop() != ","):
                raise self.fail(f"expected `,` or `{closing}`")
        tokens.pop()
        return items if token == "[" else dict(items)

    def unfold(self, text: str) -> str:
        """One line break inside a scalar is a space; more are kept, less one."""
        if "\n" not in text:
            return text
        first, *middle, last = text.split("\n")
        lines = [first.rstrip(" \t"), *(line.strip(" \t") for line in middle), last.lstrip(" \t")]
        return re.sub(r"\n(\n*)", lambda m: m[1] or " ", "\n".join(lines))

    def unquote(self, token: str) -> str:
        if not self.patterns["quoted"].fullmatch(token):
            raise self.fail("a quote is not closed")
        if token[0] == "'":
            return self.unfold(token[1:-1]).replace("''", "'")

        def unescape(match: "re.Match[str]") -> str:
            code = match[1]
            if len(code) > 1 and int(code[1:], 16) <= sys.maxunicode:
                return chr(int(code[1:], 16))
            if code not in YAML_ESCAPES:
                raise self.fail(f"unknown escape \\{one_line(code)}; write \\\\ for a backslash")
            return YAML_ESCAPES[code]

        text = self.unfold(re.sub(r"(\\.)|\\\n[ \t]*", lambda m: m[1] or "", token[1:-1]))
        text = re.sub(r"(?s)\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)", unescape, text)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # pairs

    def plain(self, text: str, path: tuple[str, ...] = ()) -> Any:
        self.typed[path] = text
        if text in YAML_CONSTANTS:
            return YAML_CONSTANTS[text]
        if text[0] in "%@`":
            raise self.fail(f"a bare value cannot begin with {text[0]}; put the value in quotes")
        if text[0] in "&*!":
            raise self.fail("anchors, aliases and tags are not supported; put the value in quotes")
        if self.patterns["int"].match(text):
            return int(text)
        return float(text) if self.patterns["float"].match(text) else text


def yaml_scalar(value: Any) -> str:
    if isinstance(value, float):
        text = repr(max(min(value, sys.float_info.max), -sys.float_info.max))
        return text if "." in text else text.replace("e", ".0e")  # YAML 1.1 needs the dot
    if not isinstance(value, str):
        return json.dumps(value)
    # Bare only where no YAML version could read it as anything but text.
    bare = r"[A-Za-z][A-Za-z0-9_-]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    if re.fullmatch(bare, value) and value.lower() not in YAML_CONSTANTS:
        return value
    unprintable = "[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]"
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(unprintable, lambda match: f"\\u{ord(match[0]):04x}", text)


def yaml_lines(value: Any) -> list[str]:
    if not value or not isinstance(value, (dict, list)):
        return [yaml_scalar(value)]
    lines = []
    if isinstance(value, list):
        for first, *rest in map(yaml_lines, value):
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
        return lines
    for key, item in value.items():
        if item and isinstance(item, (dict, list)):
            lines += [f"{yaml_scalar(key)}:", *(f"  {line}" for line in yaml_lines(item))]
        else:
            lines.append(f"{yaml_scalar(key)}: {yaml_scalar(item)}")
    return lines


# Model ############################################################################################

STATE_VERSION = 1
RUNNING = "Session is currently running"
PHASES = {
    "trivial": ("implement",),
    "small": ("spec", "implement", "test"),
    "medium": ("spec", "implement", "test", "docs"),
    "large": ("spec", "implement", "test", "docs", "review"),
}
PERMISSION_MODES = (
    "acceptEdits",
    "auto",
    "bypassPermissions",
    "default",
    "dontAsk",
    "manual",
    "plan",
)
# Any stopped task can be started, queued, or rewound (to created, paused or completed).
FROM_STOPPED = ("running", "queued", "created", "paused", "completed", "failed")
TRANSITIONS = {
    "created": FROM_STOPPED,
    "queued": FROM_STOPPED,
    "running": ("queued", "paused", "interrupted", "blocked", "failed", "completed"),
    "paused": FROM_STOPPED,
    "interrupted": FROM_STOPPED,
    "blocked": FROM_STOPPED,
    "failed": FROM_STOPPED,
    "completed": ("running", "created", "paused"),
}
UUID_PATTERN = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
UUID = re.compile(rf"{UUID_PATTERN}\Z")
TASK_NAME = re.compile(r"(?ai)(?:task-?)?(\d{1,9})")


def task_name(text: str) -> Optional[str]:
    """`TASK-001` for `TASK-001`, `task-1` and `1`."""
    match = TASK_NAME.fullmatch(text.strip())
    return f"TASK-{int(match[1]):03}" if match else None


# Each `as_` function checks one value from a file, a flag or a request, and raises ValueError
# with what it expected.


def as_text(value: Any) -> str:
    if isinstance(value, (dict, list)):
        raise ValueError("text")
    return str(value)


def as_matching(pattern: str, expected: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not re.fullmatch(pattern, as_text(value)) or not is_os_text(str(value)):
            raise ValueError(expected)
        return str(value)

    return check


def as_choice(choices: Iterable[str]) -> Callable[[Any], str]:
    spellings = {choice.lower(): choice for choice in choices}

    def check(value: Any) -> str:
        if str(value).strip().lower() not in spellings:
            raise ValueError("one of " + ", ".join(spellings.values()))
        return spellings[str(value).strip().lower()]

    return check


def as_number(
    kind: Callable[[str], Any], least: float, expected: str, most: float = 1e19
) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(str(value)) <= most:
                return kind(str(value))
        raise ValueError(expected)

    return check


def as_flag(value: Any) -> bool:
    flag = YAML_CONSTANTS.get(str(value).lower())
    if not isinstance(flag, bool):
        raise ValueError("true or false")
    return flag


def as_time(value: Any) -> str:
    seconds = parse_time(value)
    if seconds is None:
        raise ValueError("a time with the year first, such as 2026-01-10T14:30:00Z")
    return timestamp(seconds)


def as_conversation(value: Any) -> str:
    if not UUID.match(str(value)):
        raise ValueError("a conversation id (a UUID)")
    return str(value).lower()


def as_list(check: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda value: [check(item) for item in (value if isinstance(value, list) else [value])]


def as_mapping(check: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    def check_all(value: Any) -> dict[str, T]:
        if not isinstance(value, dict):
            raise ValueError("lines of `name: value`")
        return {key: check(item) for key, item in value.items() if item is not None}

    return check_all


as_count = as_number(int, 0, "a whole number")
as_positive = as_number(int, 1, "a whole number above 0")
as_amount = as_number(float, 0, "a number, such as 2.50")
as_positive_amount = as_number(float, 1e-9, "a number above 0, such as 2.50")
as_phase = as_choice(PHASES["large"])
as_status = as_choice(TRANSITIONS)
as_commit = as_matching(r"[0-9a-f]{40,64}", "a commit's full hash")
as_path = as_matching(r"(?s).{0,4096}", "a path")
as_command = as_matching(r"(?s).{0,8192}", "a shell command of up to 8,192 characters")
as_subfolder = as_matching(r"(?s)(?!/|(?:.*/)?\.\.(?:/|$)).{1,4096}", "a path inside the worktree")
as_branch = as_matching(r"[^-\s][^\s]*", "a branch name")
as_tools = as_list(
    as_matching(
        r"[A-Za-z](?:\w*__[\w*-]*|(?<=[A-Z])\w*)(?:[(, ].*)?",
        "tool names, such as WebFetch, or for a command 'Bash(npm test:*)'",
    )
)


def as_new_tools(value: Any) -> list[str]:
    """Stricter than what a stored task may have: an open bracket swallows the rules after it."""
    if any(rules.count("(") > rules.count(")") for rules in as_tools(value)):
        raise ValueError("rules whose brackets are closed, such as 'Bash(npm test:*)'")
    return as_tools(value)


def as_checkpoint(value: Any) -> Json:
    try:
        return {
            **value,
            "number": as_count(value["number"]),
            "commit": as_commit(value["commit"]),
            "label": as_text(value["label"]),
            "time": as_time(value["time"]),
            "phase": as_phase(value["phase"]),
            "finished": as_list(as_phase)(value["finished"]),
            "iteration": as_count(value["iteration"]),
            "session": value["session"] and as_conversation(value["session"]),
        }
    except (KeyError, TypeError):
        raise ValueError("checkpoints as orc writes them") from None


# A task's attribute: its place in state.yaml, and its check.
TASK_FIELDS: dict[str, tuple[tuple[str, ...], Callable[[Any], Any]]] = {
    "title": (("title",), as_text),
    "weight": (("weight",), as_choice(PHASES)),
    "phase": (("current_phase",), as_phase),
    "status": (("status",), as_status),
    "reason": (("reason",), as_text),
    "created_at": (("created_at",), as_time),
    "updated_at": (("updated_at",), as_time),
    "directory": (("directory",), as_path),
    "specs": (("spec_files",), as_list(as_path)),
    "model": (("model",), as_matching(r"\w\S*", "a model's name")),
    "permission_mode": (("permission_mode",), as_choice(PERMISSION_MODES)),
    "allow": (("allow",), as_tools),
    "needs": (("needs",), as_tools),
    "needs_exactly": (("needs_exactly",), as_tools),
    "setup": (("task_commands", "setup"), as_command),
    "verify": (("task_commands", "verify"), as_command),
    "notify": (("task_commands", "notify"), as_command),
    "is_set_up": (("task_commands", "is_set_up"), as_flag),
    "passed": (("task_commands", "passed"), as_flag),
    "max_iterations": (("max_iterations",), as_positive),
    "budget": (("budget_usd",), as_positive_amount),
    "budget_from": (("budget_from_usd",), as_amount),
    "isolated": (("worktree",), as_flag),
    "worktree": (("worktree_name",), as_matching(r"\w[^/\0]*", "a worktree's name")),
    "origin": (("git", "origin"), as_path),
    "subfolder": (("git", "subfolder"), as_subfolder),
    "branch": (("git", "branch"), as_branch),
    "base_branch": (("git", "base_branch"), as_branch),
    "base_commit": (("git", "base_commit"), as_commit),
    "merged": (("git", "merged"), as_commit),
    "merged_from": (("git", "merged_from"), as_commit),
    "snapshot": (("git", "snapshot"), as_commit),
    "queue_order": (("queue", "order"), as_count),
    "not_before": (("queue", "not_before"), as_time),
    "session_id": (("session", "id"), as_conversation),
    "started_at": (("session", "started_at"), as_time),
    "last_activity": (("session", "last_activity"), as_time),
    "paused_at": (("session", "paused_at"), as_time),
    "iteration": (("session", "iterations"), as_count),
    "briefed": (("session", "briefed"), as_flag),
    "adopt_latest": (("session", "adopt_latest"), as_flag),
    "phase_sessions": (("phase_sessions",), as_mapping(as_text)),
    "finished": (("finished_phases",), as_list(as_phase)),
    "summaries": (("summaries",), as_mapping(as_text)),
    "costs": (("conversations",), as_mapping(as_amount)),
    "last_prompt": (("resume_context", "last_prompt"), as_text),
    "last_summary": (("resume_context", "last_response_summary"), as_text),
    "pending": (("resume_context", "pending_action"), as_text),
    "undone": (("resume_context", "undone"), as_text),
    "imported_from": (("imported_from",), as_text),
    "offered": (("offered",), as_mapping(as_list(as_text))),
    "checkpoints": (("checkpoints",), as_list(as_checkpoint)),
}
ALWAYS_WRITTEN = frozenset(
    "title weight phase status isolated session_id started_at last_activity paused_at iteration"
    " phase_sessions last_prompt last_summary pending".split()
)


class Task:
    """What state.yaml holds. `document` keeps the fields that this version does not know."""

    def __init__(self, name: str, directory: str) -> None:
        self.id = self.title = name
        self.document: Json = {}
        self.weight, self.phase, self.status = "small", "", "created"
        self.reason: Optional[str] = None  # why it stopped
        self.created_at: Optional[str] = None
        self.updated_at: Optional[str] = None
        self.directory = directory
        self.specs: list[str] = []
        self.model: Optional[str] = None
        self.permission_mode = "acceptEdits"
        self.allow: list[str] = []
        self.needs: list[str] = []  # what `allow` would need for the denied calls
        self.needs_exactly: list[str] = []  # the very commands, where `needs` has all of Bash
        self.setup: Optional[str] = None
        self.verify: Optional[str] = None
        self.notify: Optional[str] = None
        self.is_set_up = False  # whether `setup` has succeeded in its present folder
        self.passed = False  # whether `verify` has, since Claude's last turn
        self.max_iterations = 30
        self.budget: Optional[float] = None
        self.budget_from = 0.0  # the cost at which the present budget began
        self.isolated = False
        self.worktree: Optional[str] = None
        self.origin: Optional[str] = None  # the folder it began in; set once its worktree exists
        self.subfolder = ""  # of its worktree, in which it works
        self.branch: Optional[str] = None
        self.base_branch: Optional[str] = None
        self.base_commit: Optional[str] = None
        self.merged: Optional[str] = None
        self.merged_from: Optional[str] = None  # the merge base of that merge
        self.snapshot: Optional[str] = None  # the files as orc last saw them
        self.queue_order: Optional[int] = None  # kept while a dispatcher runs it
        self.not_before: Optional[str] = None
        self.session_id: Optional[str] = None
        self.started_at: Optional[str] = None
        self.last_activity: Optional[str] = None
        self.paused_at: Optional[str] = None
        self.iteration = 0
        self.briefed = True  # whether this conversation has answered the phase's full prompt
        self.adopt_latest = False  # it ran before, but its conversation id is unknown
        self.phase_sessions: dict[str, str] = {}
        self.finished: list[str] = []
        self.summaries: dict[str, str] = {}
        self.costs: dict[str, float] = {}  # the client's running total for each conversation
        self.last_prompt: Optional[str] = None
        self.last_summary: Optional[str] = None
        self.pending: Optional[str] = None  # what Claude has yet to be told
        self.undone: Optional[str] = None  # what it has yet to be told of a rewind
        self.remarks: list[str] = []  # about keys of a hand-edited state that were passed over
        self.imported_from: Optional[str] = None
        self.offered: dict[str, list[str]] = {}  # commands and permissions, not in force
        self.checkpoints: list[Json] = []

    @property
    def phases(self) -> tuple[str, ...]:
        """The weight's phases, and the current one if a hand-written state names another."""
        return tuple(p for p in PHASES["large"] if p in PHASES[self.weight] or p == self.phase)

    @property
    def folder(self) -> str:
        """Where Claude works."""
        return (
            f"{self.directory}/{self.subfolder}"
            if self.origin and self.subfolder
            else self.directory
        )

    @property
    def is_reported(self) -> bool:
        """Whether Claude has said of the last phase that it is complete."""
        return self.phase == self.phases[-1] and self.phase in self.finished

    @property
    def is_done(self) -> bool:
        return self.is_reported and (self.passed or not self.verify)

    @property
    def closing_summary(self) -> Optional[str]:
        return self.summaries.get(self.phase) if self.is_reported else self.last_summary

    @property
    def cost(self) -> float:
        return round(float(sum(self.costs.values())), 6)

    @property
    def budget_left(self) -> float:
        return self.budget_from + self.budget - self.cost if self.budget else float("inf")

    @property
    def awaits_worktree(self) -> bool:
        """Whether it is to have a worktree that the client has not made yet."""
        return self.isolated and not self.origin

    @property
    def conversations(self) -> list[str]:
        """Every conversation that it has had, the current one first."""
        ids = dict.fromkeys([self.session_id or "", *self.costs, *self.phase_sessions.values()])
        return [name for name in ids if UUID.match(name)]

    @property
    def rewindable(self) -> list[Json]:
        """Its checkpoints, less those of a worktree that was cleaned away."""
        return [each for each in self.checkpoints if not each.get("cleaned")]

    def move_to(self, status: str, reason: Optional[str] = None) -> None:
        if status != self.status and status not in TRANSITIONS[self.status]:
            raise OrcError(f"{self.id} is {self.status}, so it cannot become {status}.", "busy")
        self.status, self.reason = status, reason
        self.paused_at = timestamp() if status == "paused" else None
        if status != "queued":
            self.not_before = None
        if status not in ("queued", "running", "interrupted"):
            self.queue_order = None

    def use_conversation(self, session_id: str, *, briefed: bool) -> None:
        self.session_id = self.phase_sessions[self.phase] = session_id
        self.costs.setdefault(session_id, 0.0)
        self.started_at, self.briefed, self.adopt_latest = timestamp(), briefed, False

    def enter_next_phase(self) -> None:
        self.phase = self.phases[self.phases.index(self.phase) + 1]
        self.iteration, self.last_summary = 0, None

    def tell(self, message: str) -> None:
        self.pending = f"{self.pending}\n\n{message}" if self.pending else message


def spelling(key: str) -> str:
    return re.sub(r"[- ]", "_", key.lower())


def respell(reader: YamlReader, document: Json) -> list[str]:
    """Move keys as people type them, such as `Status` or `budget`, to where they belong.

    Gives a remark on each that had to stay, since its place was taken.
    """
    tops = {path[0]: path[:1] for path, _ in TASK_FIELDS.values()}
    checks = dict(TASK_FIELDS.values())
    aliases = {path[-1]: path for path in checks}
    aliases.update(budget=("budget_usd",), phase=("current_phase",), session_id=("session", "id"))
    remarks = []

    def move(holder: Json, old: tuple[str, ...], new: tuple[str, ...]) -> None:
        target = document
        if len(new) == 2:
            target = document[new[0]] = document.get(new[0]) or {}
        if not isinstance(target, dict) or target.get(new[-1]) is not None:
            said = f"`{'.'.join(old)}` is ignored, since `{'.'.join(new)}` is set. Remove one."
            remarks.append(f"state.yaml, line {reader.key_lines.get(old, 1)}: {said}")
            return
        target[new[-1]] = holder.pop(old[-1])
        tables: list[dict[tuple[str, ...], Any]] = [reader.key_lines, reader.typed]
        for table in tables:
            table.update({new + p[len(old) :]: v for p, v in table.items() if p[: len(old)] == old})

    for key in [key for key in document if key not in tops]:
        new = tops.get(spelling(key)) or aliases.get(spelling(key))
        with contextlib.suppress(ValueError):  # then it is another program's key
            if new and new in checks:
                checks[new](document[key])
            if new and (new in checks or isinstance(document[key], dict)):
                move(document, (key,), new)
    for top in (top for top in tops if (top,) not in checks):
        for key in list(member(document, top, dict)):
            if (top, key) not in checks and (top, spelling(key)) in checks:
                move(document[top], (top, key), (top, spelling(key)))
    known = (key for key in document if key not in tops and spelling(key) in {*tops, "budget"})
    named = "".join(remarks)
    return remarks + [
        f"state.yaml, line {reader.key_lines.get((key,), 1)}: `{key}` is ignored; check its value."
        for key in known
        if f"`{key}`" not in named
    ]


def load_task(text: str, name: str, directory: str) -> Task:
    reader = YamlReader(text)
    document = reader.document()
    if not isinstance(document, dict) or not document:
        raise YamlError(1, "expected lines of `name: value`")
    version = document.get("version")
    if version not in (None, STATE_VERSION, str(STATE_VERSION)):
        cause = f"there is no version {one_line(str(version))[:20]}; write `version: 1`"
        if re.fullmatch(r"\d{1,9}", str(version)) and int(str(version)) > STATE_VERSION:
            cause = "its format is newer than this orc; upgrade orc"
        raise YamlError(reader.key_lines.get(("version",), 1), cause)
    task = Task(name, directory)
    task.document, task.remarks = document, respell(reader, document)
    for attribute, (path, check) in TASK_FIELDS.items():
        value = document.get(path[0])
        try:
            if len(path) == 2 and value is not None:
                if not isinstance(value, dict):
                    path = path[:1]
                    raise ValueError("indented lines of `name: value`")
                value = value.get(path[1])
            if isinstance(value, (int, float)):  # `title: 1.10` is text
                value = reader.typed.get(path, value)
            if value is not None and value != "":
                setattr(task, attribute, check(value))
        except ValueError as error:
            line = reader.key_lines.get(path, 1)
            raise YamlError(line, f"`{'.'.join(path)}` should be {error}") from None
    task.phase = task.phase or task.phases[-1 if task.status == "completed" else 0]
    if not task.session_id and task.status not in ("created", "queued"):
        with contextlib.suppress(ValueError):
            task.session_id = as_conversation(task.phase_sessions.get(task.phase))
        task.adopt_latest = not task.session_id
    return task


def dump_task(task: Task) -> str:
    document = {"version": STATE_VERSION, "task_id": task.id, **task.document}
    blank = Task(task.id, "")
    for attribute, (path, _) in TASK_FIELDS.items():
        holder, value = document, getattr(task, attribute)
        if len(path) == 2:
            holder = document[path[0]] = dict(document.get(path[0]) or {})
        if attribute in ALWAYS_WRITTEN or value != getattr(blank, attribute):
            holder[path[-1]] = value
        else:
            holder.pop(path[-1], None)
    optional = ("git", "queue", "task_commands")
    kept = {key: value for key, value in document.items() if value or key not in optional}
    return "\n".join(yaml_lines(kept)) + "\n"


class Ref(NamedTuple):
    """Where one conversation is stored."""

    agent: str
    id: str  # or its start, where the client's file names have no more
    location: str
    stamp: tuple[Any, ...]  # changes whenever the conversation does; a file's begins with its own


class Session(NamedTuple):
    """One row of `orc list`: something that can be resumed, or the reason why it cannot."""

    id: str
    kind: str  # conversation, task, orbital, queue or opencode
    name: str
    session_id: Optional[str]
    directory: Optional[str]
    worktree: Optional[str]
    branch: Optional[str]
    created_at: str
    updated_at: str
    reason: Optional[str] = None
    remedies: tuple[str, ...] = ()  # keys of REMEDY_LABELS
    warning: Optional[str] = None
    project: Optional[str] = None
    source: str = ""  # the file that it was read from
    specs: tuple[str, ...] = ()
    status: Optional[str] = None
    kept: bool = False
    hidden: bool = False
    snippet: Optional[str] = None
    merged: bool = False
    agent: str = "claude"
    approximate: bool = False  # found by a word near to the one that was asked for
    ref: Optional[Ref] = None

    @property
    def is_conversation(self) -> bool:
        return self.kind in ("conversation", "opencode")

    @property
    def is_live(self) -> bool:
        """Then it has a `reason` not to be resumed a second time, but nothing is wrong with it."""
        return (self.reason or "").startswith(RUNNING)

    @property
    def key(self) -> str:
        """Unique across projects, which a task's id is not."""
        return self.id if self.is_conversation else f"{self.project}:{self.id}"

    @property
    def words(self) -> str:
        """What a QUERY is matched against."""
        task = self.id if self.kind == "task" else ""
        return fold(f"{self.name}\n{task}\n{self.branch or ''}\n{self.worktree or ''}\n")

    def to_json(self) -> Json:
        fields: Json = dict(zip(self._fields, self), valid=self.reason is None)
        del fields["remedies"], fields["source"], fields["merged"], fields["ref"]
        if self.snippet is None:
            del fields["snippet"]
        if not self.approximate:
            del fields["approximate"]
        return fields


# Places ###########################################################################################

WORKTREE_GONE = "Worktree directory not found"
WORKTREE_HOLLOW = "Git no longer knows this worktree"
FOLDER_GONE = "Directory not found"
CLAUDE_WORKTREES = "/.claude/worktrees"


class Place(NamedTuple):
    """Where a folder lies, as far as git is concerned."""

    root: Optional[str]  # the repository's main checkout
    checkout: Optional[str]  # the top of the working tree that holds the folder
    worktree: Optional[str]  # that tree's name, if it is a linked one
    problem: Optional[str]


NOWHERE = Place(None, None, None, "It records no directory")


def read_pointer(path: str) -> str:
    """The absolute path that a `.git` or `gitdir` file points to."""
    try:
        target = read_text(path, 8 * KB).strip().removeprefix("gitdir:").strip()
    except (OSError, OrcError):
        return ""
    return composed(os.path.normpath(os.path.join(os.path.dirname(path), target.replace("\0", ""))))


def git_folder(checkout: str) -> str:
    """Git's own files for a working tree, a submodule or a bare repository; else empty."""
    marker = f"{checkout}/.git"
    if os.path.isfile(marker):
        return read_pointer(marker)
    folders = (each for each in (marker, checkout) if os.path.isdir(f"{each}/objects"))
    return next((each for each in folders if os.path.isfile(f"{each}/HEAD")), "")


def main_checkout(common: str) -> str:
    """Of the repository whose git folder that is. A submodule's is named in its configuration."""
    if not common.endswith("/.git"):
        with contextlib.suppress(OSError, OrcError):
            match = re.search(r'(?m)^\s*worktree = "?(.*?)"?$', read_text(f"{common}/config", MB))
            return real_path(os.path.join(common, match[1])) if match else common
    return common.removesuffix("/.git")


def worktree_problem(top: str) -> str:
    """Of a worktree that cannot be used."""
    return WORKTREE_HOLLOW if os.path.isdir(top) else WORKTREE_GONE


def locate(directory: str) -> Place:
    """Read from git's files, not asked of git: a listing does this for every folder."""
    gone = not os.path.isdir(directory)
    top = directory
    while True:
        parent, name = os.path.split(top)
        marker = os.path.join(top, ".git")
        private = read_pointer(marker) if os.path.isfile(marker) else ""
        linked = os.path.basename(os.path.dirname(private)) == "worktrees"
        if linked and os.path.isdir(private):
            root = main_checkout(real_path(private + "/../.."))
            return Place(root, top, name, FOLDER_GONE if gone else None)
        if not linked and os.path.exists(marker):
            return Place(real_path(top), top, None, FOLDER_GONE if gone else None)
        if linked or parent.endswith(CLAUDE_WORKTREES):
            home = parent.removesuffix(CLAUDE_WORKTREES)
            if home == parent:
                home = os.path.dirname(os.path.dirname(private)).removesuffix("/.git")
            outer = locate(home).root if len(home) < len(top) and is_within(top, home) else home
            return Place(outer or home, top, name, worktree_problem(top))
        if parent == top:
            return Place(None, None, None, FOLDER_GONE if gone else None)
        top = parent


def worktree_records(root: str) -> dict[str, str]:
    """The linked worktrees that git has on record, deleted ones included, each with its record."""
    folder = f"{git_folder(root) or root}/worktrees"
    pointers = {read_pointer(f"{folder}/{name}/gitdir"): name for name in list_folder(folder)}
    return {os.path.dirname(path): f"{folder}/{name}" for path, name in pointers.items() if path}


def may_have_branch(root: str, branch: str) -> bool:
    """False when git's files show, with no need to ask git, that it is gone."""
    if os.path.exists(f"{root}/.git/refs/heads/{branch}"):
        return True
    if os.path.isdir(f"{root}/.git/reftable") or not os.path.isdir(f"{root}/.git"):
        return True
    try:
        return f" refs/heads/{branch}\n" in read_text(f"{root}/.git/packed-refs", 1 * MB)
    except (OSError, OrcError) as error:
        return not isinstance(error, FileNotFoundError)


# Git ##############################################################################################

REMAINS = ".orc-remains"
NO_HOOKS = ("-c", "core.hooksPath=/dev/null")
NOT_SPARSE = ("-c", "core.sparseCheckout=false")
ORC_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "orc"), ("EMAIL", "orc@localhost"))
}


def run_git(
    directory: str, *words: str, env: Optional[dict[str, str]] = None, stdin: str = ""
) -> "subprocess.CompletedProcess[bytes]":
    import subprocess

    # Inside a git hook these point at the hook's repository and index.
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
    inherited = {name: value for name, value in os.environ.items() if name not in local}
    try:
        return subprocess.run(
            ["git", "-C", directory, "-c", "core.quotePath=false", *words],
            input=os.fsencode(stdin),
            capture_output=True,
            env={**inherited, "GIT_OPTIONAL_LOCKS": "0", **(env or {})},
            start_new_session=True,  # Ctrl+C asks for a pause; it must not cut a checkpoint short
            check=False,
        )
    except FileNotFoundError:
        raise OrcError("this needs git, which is not on PATH. Install git.") from None


def git(directory: str, *words: str, env: Optional[dict[str, str]] = None, stdin: str = "") -> str:
    done = run_git(directory, *words, env=env, stdin=stdin)
    if done.returncode:
        verb = next(word for word in words if word != "-c" and "=" not in word)
        raise OrcError(f"git {verb} failed: {os.fsdecode(done.stderr or done.stdout).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def ask_git(directory: str, *words: str) -> Optional[str]:
    """Git's answer, or None where it says no."""
    try:
        return git(directory, *words)
    except OrcError:
        return None


def git_names(directory: str, *words: str, env: Optional[dict[str, str]] = None) -> list[str]:
    """The entries of a command that takes -z."""
    return git(directory, words[0], "-z", *words[1:], env=env).split("\0")[:-1]


def set_refs(root: str, refs: dict[str, Optional[str]]) -> None:
    """None deletes one. An object that the repository lacks is passed over."""
    names = "".join(f"{target}\n" for target in refs.values() if target)
    answers = git(root, "cat-file", "--batch-check", stdin=names).splitlines()
    missing = {line.split()[0] for line in answers if line.endswith(" missing")}
    wanted = ((ref, target) for ref, target in refs.items() if target not in missing)
    lines = (f"update {ref} {target}\n" if target else f"delete {ref}\n" for ref, target in wanted)
    git(root, "update-ref", "--stdin", stdin="".join(lines))


def tree_entries(directory: str, tree: str) -> dict[str, str]:
    """Each path, with its mode, type and hash."""
    lines = git_names(directory, "ls-tree", "-r", "--full-tree", tree)
    return {name: entry for entry, _, name in (line.partition("\t") for line in lines)}


def tree_of(directory: str, entries: dict[str, str]) -> str:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="orc-tree-") as scratch:
        env = {"GIT_INDEX_FILE": f"{scratch}/index"}
        listed = "".join(f"{entry}\t{name}\0" for name, entry in entries.items())
        git(directory, *NOT_SPARSE, "update-index", "-z", "--index-info", env=env, stdin=listed)
        return git(directory, *NOT_SPARSE, "write-tree", "--missing-ok", env=env)


def is_gitlink(entry: Optional[str]) -> bool:
    return (entry or "").startswith("160000")


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def resolve_commit(directory: str, name: str) -> Optional[str]:
    return ask_git(directory, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")


def current_branch(directory: str) -> Optional[str]:
    return ask_git(directory, "branch", "--show-current") or None


def local_branches(root: str) -> set[str]:
    names = ask_git(root, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads")
    return set((names or "").split())


def is_ancestor(directory: str, older: str, newer: str) -> bool:
    return ask_git(directory, "merge-base", "--is-ancestor", older, newer) is not None


def checkout_of(root: str, branch: str) -> Optional[str]:
    """The working tree that has this branch checked out, if it still exists."""
    for entry in git(root, "worktree", "list", "--porcelain").split("\n\n"):
        lines = entry.split("\n")
        path = lines[0].removeprefix("worktree ")
        path = root if real_path(path) == real_path(git_folder(root)) else path  # a submodule's
        if f"branch refs/heads/{branch}" in lines and os.path.exists(f"{path}/.git"):
            return path
    return None


def borrowed_links(checkout: str, env: Optional[dict[str, str]] = None) -> list[str]:
    """The links to the main checkout's folders that Claude puts in a worktree, if it is set to."""
    place = locate(checkout)
    if not place.worktree:
        return []
    names = git_names(checkout, "ls-files", "--others", "--exclude-standard", env=env)
    links = (name for name in names if os.path.islink(f"{checkout}/{name}"))
    return [n for n in links if real_path(f"{checkout}/{n}") == real_path(f"{place.root}/{n}")]


def ignored_names(checkout: str) -> list[str]:
    """A folder that is ignored whole is named once, with a slash at its end."""
    flags = ("--others", "--ignored", "--exclude-standard", "--directory")
    return git_names(checkout, "ls-files", *flags)


def filtered(checkout: str, names: list[str]) -> list[str]:
    """Those that pass a filter on their way into git, which may strip some of their content."""
    words = ("check-attr", "-z", "--stdin", "filter")
    fields = git(checkout, *words, stdin="".join(f"{name}\0" for name in names)).split("\0")
    return [name for name, value in zip(fields[::3], fields[2::3]) if value != "unspecified"]


@contextlib.contextmanager
def staged_files(checkout: str, target: Optional[str] = None) -> Iterator[dict[str, str]]:
    """The environment of a throw-away index that holds every file that git does not ignore.

    With the commit that a rewind is about to put there, also all that it would overwrite.
    """
    import shutil

    private = git_folder(checkout)
    env = {"GIT_INDEX_FILE": f"{private}/orc-index-{os.urandom(4).hex()}", "LC_ALL": "C"}

    def update(flag: str, names: list[str]) -> None:
        if names:
            words = (*NOT_SPARSE, "update-index", flag, "-z", "--stdin")
            git(checkout, *words, env=env, stdin="\0".join(names))

    def is_file(name: str) -> bool:
        path = f"{checkout}/{name}"
        reachable = os.path.realpath(os.path.dirname(path)) == os.path.normpath(
            f"{os.path.realpath(checkout)}/{name}/.."
        )
        return reachable and os.path.lexists(path) and not is_real_folder(path)

    try:
        # The copy keeps git's record of unchanged files, and with the time, its trust in it.
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(f"{private}/index", env["GIT_INDEX_FILE"])
        if target or locate(checkout).worktree:  # where a hidden edit is the task's work
            entries = git(checkout, *NOT_SPARSE, "ls-files", "-z", "-v", env=env).split("\0")[:-1]
            unseen = [each[2:] for each in entries if each[0] in "hsS" and is_file(each[2:])]
            update("--no-assume-unchanged", unseen)
            update("--no-skip-worktree", unseen)
        apart = [":(exclude,glob)[.]claude/worktrees/**", ":(exclude,glob)**/[.]orc/**"]
        apart += [f":(exclude,literal){name}" for name in borrowed_links(checkout, env)]
        words = (*NOT_SPARSE, "add", "--all", "--ignore-errors", "--", ".", *apart)
        done = run_git(checkout, *words, env=env)
        errors = re.findall(r"(?m)^(?:error|fatal): .*", os.fsdecode(done.stderr))
        # A repository inside it that has no commit yet cannot be added, and need not be.
        if done.returncode and not (errors and all("/'" in error for error in errors)):
            raise OrcError(f"git add failed: {os.fsdecode(done.stderr).strip()}")
        if target:
            flags = ("--cached", "--name-only", "--diff-filter=D")
            absent = git_names(checkout, "diff-index", *flags, target, env=env)
            update("--add", [n for n in absent if is_file(n) and not repository_above(checkout, n)])
        yield env
    finally:
        remove_file(env["GIT_INDEX_FILE"])


def folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))]


def repository_above(checkout: str, name: str) -> Optional[str]:
    return next((f for f in folders_above(name) if os.path.lexists(f"{checkout}/{f}/.git")), None)


def present_tree(checkout: str, target: Optional[str] = None) -> str:
    with staged_files(checkout, target) as env:
        return git(checkout, "write-tree", env=env)


def nested_repositories(checkout: str) -> list[str]:
    """Submodules and other repositories inside it. No snapshot holds their files."""
    with staged_files(checkout) as env:
        entries = git_names(checkout, "ls-files", "--stage", env=env)
        unadded = git_names(checkout, "ls-files", "--others", "--exclude-standard", env=env)
    names = [entry.partition("\t")[2] for entry in entries if is_gitlink(entry)]
    names += [name[:-1] for name in unadded if name.endswith("/")]
    return [name for name in names if os.path.exists(f"{checkout}/{name}/.git")]


def nested_work(checkout: str) -> list[str]:
    """Those with work of their own."""
    questions = (("status", "--short"), ("log", "-1", "--all", "--not", "--remotes"))
    names = nested_repositories(checkout)
    return [n for n in names if any(git(f"{checkout}/{n}", *words) for words in questions)]


def unfinished_operation(checkout: str) -> Optional[str]:
    """The git command that is under way there."""
    signs = {"rebase-apply/applying": "am", "rebase-merge": "rebase", "rebase-apply": "rebase"}
    signs.update(MERGE_HEAD="merge", CHERRY_PICK_HEAD="cherry-pick", REVERT_HEAD="revert")
    signs.update(sequencer="cherry-pick", BISECT_LOG="bisect")
    folder = git_folder(checkout)
    return next((name for sign, name in signs.items() if os.path.exists(f"{folder}/{sign}")), None)


def commit_tree(checkout: str, tree: str, message: str, env: dict[str, str]) -> str:
    """A commit on top of HEAD that no branch points to."""
    words = ("commit-tree", "--no-gpg-sign", tree)
    try:
        return git(checkout, *words, "-p", "HEAD", env=env, stdin=message)
    except OrcError:
        if resolve_commit(checkout, "HEAD"):
            raise
        return git(checkout, *words, env=env, stdin=message)  # before the first commit


def changed_files(directory: str, old: str, new: str) -> list[tuple[str, str]]:
    """The status letter and the path of each difference between two trees."""
    fields = git(directory, "diff-tree", "-r", "-z", "--name-status", old, new).split("\0")
    return list(zip(fields[::2], fields[1::2]))


def ignored_under(checkout: str, entries: dict[str, str], names: list[str]) -> set[str]:
    """Those that git would ignore by the `.gitignore` files among a tree's entries."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="orc-ignore-") as scratch:
        for name, entry in entries.items():
            if os.path.basename(name) == ".gitignore" and not is_gitlink(entry):
                os.makedirs(os.path.dirname(f"{scratch}/{name}"), exist_ok=True)
                with open(f"{scratch}/{name}", "wb") as file:
                    file.write(run_git(checkout, "cat-file", "blob", entry.split()[2]).stdout)
        env = {"GIT_DIR": git_folder(checkout), "GIT_WORK_TREE": scratch}
        listed = "".join(f"./{name}\0" for name in names)
        done = run_git(
            scratch, "check-ignore", "--no-index", "-z", "--stdin", env=env, stdin=listed
        )
    return {name[2:] for name in os.fsdecode(done.stdout).split("\0")[:-1]}


def in_the_way(checkout: str, name: str, held: dict[str, str]) -> Optional[str]:
    """What writing that file would destroy, though it is not among the files that are `held`."""

    def is_held(path: str) -> bool:
        return path in held and not is_gitlink(held[path])

    for above in folders_above(name):
        if os.path.lexists(f"{checkout}/{above}") and not is_real_folder(f"{checkout}/{above}"):
            return None if is_held(above) else above
    if is_real_folder(f"{checkout}/{name}"):
        for top, folders, files in os.walk(f"{checkout}/{name}"):
            leaves = files + [each for each in folders if os.path.islink(f"{top}/{each}")]
            if not all(is_held(os.path.relpath(f"{top}/{each}", checkout)) for each in leaves):
                return name
    return repository_above(checkout, name)


class Reset(NamedTuple):
    """Putting a checkout's files back to a commit. Both the preview and the act come from it."""

    checkout: str
    commit: str
    present: str  # the tree of the files now, with all that would be overwritten
    goal: str  # the commit's tree, with what is to stay as it is

    @classmethod
    def plan(cls, checkout: str, commit: str) -> "Reset":
        present = present_tree(checkout, commit)
        now, goal = tree_entries(checkout, present), tree_entries(checkout, commit)
        newer = [name for name in now if name not in goal]
        # A file that was ignored then is in no checkpoint, and may well have been there.
        ignored = ignored_under(checkout, goal, newer) if newer else set()
        staying = {name for name in newer if name in ignored or is_gitlink(now[name])}
        staying |= {name for name, entry in goal.items() if is_gitlink(entry)}
        held = {name: entry for name, entry in now.items() if name not in staying}
        written = (n for n, entry in goal.items() if now.get(n) != entry and n not in staying)
        obstacles = sorted(set(filter(None, (in_the_way(checkout, n, held) for n in written))))
        if obstacles:
            what = "That would overwrite a repository or ignored files, which no checkpoint holds"
            raise OrcError(f"nothing was changed. {what}. Move away:{indented(obstacles)}", "busy")
        goal = {name: entry for name, entry in goal.items() if name not in staying}
        goal.update({name: now[name] for name in staying if name in now})
        return cls(checkout, commit, present, tree_of(checkout, goal) if staying else commit)

    def changes(self) -> list[tuple[str, str]]:
        return changed_files(self.checkout, self.present, self.goal)

    def copy_filtered(self, folder: str) -> None:
        """The files that it changes and that no commit holds byte for byte."""
        import shutil

        for name in filtered(self.checkout, [n for letter, n in self.changes() if letter != "A"]):
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            shutil.copy2(f"{self.checkout}/{name}", f"{folder}/{name}", follow_symlinks=False)

    def apply(self) -> None:
        """The index and the branch stay."""
        with staged_files(self.checkout, self.commit) as env:
            if git(self.checkout, "write-tree", env=env) != self.present:
                raise OrcError("files changed meanwhile, so nothing was done. Try again.", "busy")
            words = ("read-tree", "--no-recurse-submodules", "--reset", "-u", self.goal)
            git(self.checkout, *NOT_SPARSE, *words, env=env)


def hide_worktrees_folder(root: str) -> None:
    """Keep Claude's worktrees out of the main checkout's `git status`."""
    os.makedirs(root + CLAUDE_WORKTREES, exist_ok=True)
    if not os.path.exists(f"{root}{CLAUDE_WORKTREES}/.gitignore"):
        write_atomic(f"{root}{CLAUDE_WORKTREES}/.gitignore", b"*\n", mode=0o644)


def rebuild_worktree(
    root: str, path: str, branch: str, snapshot: Optional[str] = None
) -> list[str]:
    """Make the worktree again from its branch, a snapshot's uncommitted work and what is left.

    Gives the files that were not taken from the snapshot, because the branch has changed them.
    The folder of remains exists until all is done, so a rebuild that was cut short is noticed
    and goes on. Its `.git` exists until the checkout is whole.
    """
    import shutil

    tip = resolve_commit(root, f"refs/heads/{branch}")
    if not tip and not snapshot:
        raise OrcError(f"the branch {branch} is gone too. Resume in the main checkout instead.")
    holder = checkout_of(root, branch)
    if holder and holder != path:
        raise OrcError(f"{branch} is checked out in {holder}. Switch that to another branch first.")
    if snapshot and (not tip or is_ancestor(root, tip, f"{snapshot}^")):  # it had left its branch
        git(root, "update-ref", f"refs/heads/{branch}", f"{snapshot}^")
    if is_within(path, root + CLAUDE_WORKTREES):
        hide_worktrees_folder(root)
    remains, skipped = path + REMAINS, []
    if not os.path.isdir(remains) or os.path.lexists(f"{remains}/.git") or not os.path.isdir(path):
        if os.path.lexists(path):
            os.rename(path, f"{remains}-{time.time_ns()}" if os.path.isdir(remains) else remains)
        os.makedirs(remains, exist_ok=True)
        write_atomic(f"{remains}/.git", b"")
        # Twice, because Claude leaves its worktrees locked, and git keeps a deleted one's record.
        git(root, *NO_HOOKS, "worktree", "add", "--force", "--force", path, branch)
        skipped = restore_uncommitted(path, snapshot) if snapshot else []
        remove_file(f"{remains}/.git")
    move_over(remains, path)
    shutil.rmtree(remains)
    return skipped


def restore_uncommitted(path: str, snapshot: str) -> list[str]:
    names = {name for _, name in changed_files(path, f"{snapshot}^", snapshot)}
    newer = {name for _, name in changed_files(path, f"{snapshot}^", "HEAD")}
    if names - newer:
        flags = ("--pathspec-from-file=-", "--pathspec-file-nul", f"--source={snapshot}")
        literal, listed = {"GIT_LITERAL_PATHSPECS": "1"}, "\0".join(names - newer)
        git(path, *NO_HOOKS, "restore", *flags, env=literal, stdin=listed)
    return sorted(names & newer & {name for _, name in changed_files(path, "HEAD", snapshot)})


def move_over(source: str, target: str) -> None:
    """Move a folder's files into another, replacing those of the same name."""
    import shutil

    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(target, name)
        if is_real_folder(old) and is_real_folder(new):
            move_over(old, new)
            continue
        if is_real_folder(new):
            shutil.rmtree(new)
        else:
            remove_file(new)
        os.rename(old, new)


def hook_flags(root: str, hooks: bool) -> tuple[str, str]:
    """The main checkout's hooks: a worktree lacks those that are in an ignored folder."""
    folder = os.path.join(root, git(root, "rev-parse", "--git-path", "hooks"))
    return ("-c", f"core.hooksPath={folder}") if hooks else NO_HOOKS


def merged_commit(
    root: str, base: str, work: str, message: str, env: dict[str, str], hooks: bool
) -> str:
    """The commit that merges `work` into `base`, made where no one's files are touched."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="orc-merge-") as scratch:
        path = os.path.join(os.path.realpath(scratch), "orc-merge")
        git(root, *NO_HOOKS, "worktree", "add", "--detach", path, base)
        try:
            words = (*hook_flags(root, hooks), "merge", "--no-ff", "--no-squash", "--commit")
            done = run_git(path, *words, "-m", message, work, env=env)
            if done.returncode:
                names = git(path, "diff", "--name-only", "--diff-filter=U").replace("\n", ", ")
                said = os.fsdecode(done.stderr).strip()
                raise OrcError(
                    f"conflict in {names}" if names else said, "busy" if names else "invalid"
                )
            return git(path, "rev-parse", "HEAD")
        finally:
            git(root, "worktree", "remove", "--force", "--force", path)


def move_branch(root: str, branch: str, old: str, new: str) -> None:
    """With the files of the checkout that has it, unless changes there are in the way."""
    checkout = checkout_of(root, branch)
    if resolve_commit(root, f"refs/heads/{branch}") != old:
        raise OrcError(f"{branch} has moved meanwhile")
    if not checkout:
        git(root, "branch", "--force", branch, new)  # unlike update-ref, it refuses in a rebase
        return
    words = ["merge", "--ff-only", "--no-squash", "--no-autostash"]
    if not is_ancestor(root, old, new):
        words = [*NO_HOOKS, "checkout", "-B", branch]
    done = run_git(checkout, *words, "--no-overwrite-ignore", new)
    if done.returncode:
        said = os.fsdecode(done.stderr)
        names = ", ".join(re.findall(r"(?m)^\t(.+)", said)) or said.strip()
        raise OrcError(f"your own changes in {checkout} are in the way ({names})")


# Marks ############################################################################################

MARKS_VERSION = 1


def data_folder() -> str:
    return user_folder("XDG_DATA_HOME", "~/.local/share")


def read_marks() -> Json:
    """What the user told orc about sessions in any project: hidden rows, moved folders."""
    path = f"{data_folder()}/marks.json"
    marks = read_json(path) if os.path.exists(path) else {}
    if marks.get("version", MARKS_VERSION) != MARKS_VERSION:
        raise OrcError(f"{path} has a newer format than this orc. Upgrade orc.")
    return marks


def set_mark(table: str, key: str, value: Optional[str]) -> None:
    if member(read_marks(), table, dict).get(key) == value:
        return
    make_private_folder(data_folder())
    with locked(f"{data_folder()}/marks.lock"):
        marks = {"version": MARKS_VERSION, **read_marks()}
        entries = {**member(marks, table, dict), key: value}
        marks[table] = {name: entry for name, entry in entries.items() if entry is not None}
        write_atomic(f"{data_folder()}/marks.json", json.dumps(marks, indent=1).encode())


# Store ############################################################################################

STATE_LIMIT = 1 * MB
EVENT_VERSION = 1
TASK_FILES = ("state.yaml", "events.jsonl")


class Store:
    """A project's `.orc/` folder."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = os.path.join(root, ".orc")
        self.tasks_folder = f"{self.folder}/tasks"
        self.shelf = f"{self.folder}/conversations"

    @functools.cached_property
    def vault(self) -> str:
        """For what has to outlast `git clean`, which deletes `.orc/`."""
        private = git_folder(self.root)
        return f"{private}/orc" if private else f"{self.folder}/vault"

    def mirror(self, *paths: str) -> None:
        """Give files of `.orc/` a second name in the vault."""
        for path in paths:
            twin = f"{self.vault}/{os.path.relpath(path, self.folder)}"
            with contextlib.suppress(OSError):  # a spare is no reason to fail
                if not os.path.exists(twin) or not os.path.samefile(path, twin):
                    make_private_folder(self.vault)
                    make_private_folder(os.path.dirname(twin))
                    with replacing(twin) as temporary:
                        os.link(path, temporary)

    def lost_names(self) -> list[str]:
        """The tasks that only the vault still has."""
        names = (n for n in list_folder(f"{self.vault}/tasks") if task_name(n) == n)
        lost = (name for name in names if self.is_vacant(name))
        return sorted(n for n in lost if os.path.exists(f"{self.vault}/tasks/{n}/state.yaml"))

    @classmethod
    def around(cls, directory: str) -> "Store":
        """At the main checkout's root; outside git, the nearest one above, else right here."""
        root, top = locate(directory).root, directory
        while not root and top != "/":
            if os.path.isdir(f"{top}/.orc/tasks") and os.stat(f"{top}/.orc").st_uid == os.getuid():
                root = top
            top = os.path.dirname(top)
        return cls(root or directory)

    def create(self) -> None:
        make_private_folder(self.folder)
        if not os.path.exists(f"{self.folder}/.gitignore"):
            os.chmod(self.folder, 0o700)
            write_atomic(f"{self.folder}/.gitignore", b"*\n")
        make_private_folder(self.tasks_folder)
        if not os.path.isdir(f"{self.vault}/tasks"):  # an older orc kept no spares
            for name in self.names():
                self.mirror(self.path(name), self.path(name, "events.jsonl"))

    def path(self, name: str, file: str = "state.yaml") -> str:
        return f"{self.tasks_folder}/{name}/{file}"

    def names(self) -> list[str]:
        """The ids of its tasks, in order. A folder that a killed `new` left empty is none."""
        found = [name for name in list_folder(self.tasks_folder) if task_name(name) == name]
        found.sort(key=lambda name: int(name[5:]))
        return [name for name in found if not self.is_vacant(name)]

    def is_vacant(self, name: str) -> bool:
        try:
            os.lstat(self.path(name))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False

    def resolve(self, text: str) -> str:
        name = task_name(text)
        if not name or self.is_vacant(name):
            what = f"no task {name or one_line(text)} in {self.root}"
            advice = f"See what there is with: {orc_line('list')}"
            if name in self.lost_names():
                advice = f"It was deleted with .orc/. Bring it back with: {orc_line('undo')}"
            raise OrcError(f"{what}. {advice}", "missing")
        return name

    def take_name(self) -> str:
        """A number never used here before: a removed task leaves its folder under `removed`."""
        self.create()
        removed = f"{self.folder}/removed"
        folders = (self.tasks_folder, removed, f"{self.vault}/tasks")
        used = (task_name(name) for folder in folders for name in list_folder(folder))
        number = max((int(name[5:]) for name in used if name), default=0)
        while True:
            number += 1
            name = f"TASK-{number:03}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path(name, ""), 0o700)
                if not os.path.exists(f"{removed}/{name}"):
                    return name
                os.rmdir(self.path(name, ""))

    def discard(self, name: str) -> None:
        make_private_folder(f"{self.folder}/removed")
        make_private_folder(f"{self.vault}/tasks/{name}")
        target = f"{self.folder}/removed/{name}"
        for file in TASK_FILES:
            remove_file(f"{self.vault}/tasks/{name}/{file}")
        os.rename(self.path(name, ""), target)
        for file in os.listdir(target):
            with contextlib.suppress(OSError):
                os.unlink(f"{target}/{file}")

    def revive(self, name: str, source: str) -> None:
        """Put a task's files back from a folder that has copies."""
        self.create()
        make_private_folder(self.path(name, ""))
        for file in reversed(TASK_FILES):
            if os.path.exists(f"{source}/{file}"):
                copy_file(f"{source}/{file}", self.path(name, file))
                self.mirror(self.path(name, file))

    def read(self, name: str, path: str = "") -> Task:
        path = path or self.path(name)
        try:
            task = load_task(read_text(path, STATE_LIMIT), name, self.root)
        except YamlError as error:
            raise OrcError(f"{path}, {error}") from None
        # Relative to the project, so that the tasks follow when it is moved.
        task.directory = os.path.normpath(os.path.join(self.root, task.directory))
        task.origin = task.origin and os.path.normpath(os.path.join(self.root, task.origin))
        return task

    def load(self, name: str) -> Task:
        """The task as it really is: `running` without a runner is `interrupted`."""
        task = self.read(name)
        if task.status == "running" and not self.has_runner(name):
            task = self.read(name)  # the runner may have finished since the first read
            if task.status == "running" and not self.has_runner(name):
                task.move_to("interrupted", "Its runner was stopped before it could save.")
        return task

    def tasks(self) -> list[Task]:
        """The readable ones."""
        found = []
        for name in self.names():
            with contextlib.suppress(OSError, OrcError):
                found.append(self.load(name))
        return found

    def save(self, task: Task) -> None:
        import copy

        task.updated_at = timestamp()
        stored = copy.copy(task)
        stored.directory = self.relative(task.directory)
        stored.origin = task.origin and self.relative(task.origin)
        data = dump_task(stored).encode()
        if len(data) > STATE_LIMIT:
            raise OrcError(f"{task.id}'s state would pass {STATE_LIMIT // KB} KB. Send less text.")
        write_atomic(self.path(task.id), data)
        self.mirror(self.path(task.id))
        with contextlib.suppress(OSError):  # one `stat` tells a watcher that some task changed
            os.utime(self.tasks_folder, ns=(time.time_ns(),) * 2)

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.root) if is_within(path, self.root) else path

    def log(self, name: str, kind: str, text: str = "", **facts: Any) -> Json:
        event = {"v": EVENT_VERSION, "time": timestamp(precise=True), "type": kind, "text": text}
        event.update(facts)
        path = self.path(name, "events.jsonl")
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
                size = file.tell()
                torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write((b"\n" if torn else b"") + json.dumps(event).encode() + b"\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        if not size or kind == "status":
            self.mirror(path)
        return event

    def log_size(self, name: str) -> int:
        try:
            return os.stat(self.path(name, "events.jsonl")).st_size
        except OSError:
            return 0

    def events(self, name: str, start: int, end: Optional[int] = None) -> tuple[list[Json], int]:
        """About 256 KB of the whole events from that offset, and the offset to go on from.

        An event's `offset` is where its line ends, which makes it its sequence number.
        """
        found = []
        with contextlib.suppress(FileNotFoundError):
            with open(self.path(name, "events.jsonl"), "rb") as file:
                file.seek(start)
                for line in file.readlines(256 * KB if end is None else max(end - start, 1)):
                    if not line.endswith(b"\n") or (end is not None and start >= end):
                        break
                    start += len(line)
                    with contextlib.suppress(ValueError, RecursionError):
                        event = json.loads(line)
                        if member(event, "type", str) and isinstance(event.get("text"), str):
                            found.append({**event, "offset": start})
        return found, start

    def holder(self, name: str) -> Json:
        """Who holds the task's lease (`role`, `pid`, `since`); empty if nobody does."""
        path = self.path(name, "lease")
        return {"role": "edit", **peek_json(path)} if is_locked(path) else {}

    def has_runner(self, name: str) -> bool:
        return self.holder(name).get("role") == "runner"

    def stray_client(self, name: str) -> Optional[int]:
        """The pid of the client that holds the second lease. A tool it started does not count."""
        path = self.path(name, "client.lease")
        label = peek_json(path) if is_locked(path) else {}
        return label["pid"] if is_same_process(label.get("pid"), label.get("start")) else None

    def request_stop(self, name: str, status: str, seconds: float, **facts: Any) -> None:
        """Ask the runner to stop with that status: gently at first, hard after `seconds`."""
        request = {"status": status, "deadline": time.time() + seconds, **facts}
        write_atomic(self.path(name, "stop"), json.dumps(request).encode(), durable=False)


class Lease:
    """The sole right to write one task's state. The kernel takes it back when its holder dies."""

    def __init__(self, store: Store, name: str, descriptor: int, role: str) -> None:
        self.store, self.name, self.descriptor = store, name, descriptor
        self.label(role)

    def label(self, role: str, pid: Optional[int] = None) -> None:
        label_lock(self.descriptor, role=role, pid=pid or os.getpid(), since=timestamp())

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *details: object) -> None:
        # Closed, never unlocked: a detached runner may share this very lock.
        os.close(self.descriptor)


# Journal ##########################################################################################

JOURNAL_VERSION = 1
JOURNAL_DAYS = 30


class Saved:
    """One entry: a folder of what a change replaced, and refs that keep its commits from `git gc`.

    It is written before the change begins, so a change that was cut short can be taken back too.
    """

    def __init__(self, folder: str, facts: Json) -> None:
        self.folder, self.facts, self.name = folder, facts, os.path.basename(folder)
        self.operation, self.subject = member(facts, "operation", str), member(facts, "id", str)

    def note(self, **facts: Any) -> None:
        self.facts.update(facts)
        write_atomic(f"{self.folder}/entry.json", json.dumps(self.facts, indent=1).encode())

    def commit(self, key: str) -> str:
        value = member(self.facts, key, str)
        return value if re.fullmatch(r"[0-9a-f]{40,64}", value) else ""

    def hold(self, root: str, *objects: Optional[str]) -> None:
        set_refs(root, {f"refs/orc/undo/{self.name}/{each}": each for each in objects if each})

    def delete(self, root: str) -> None:
        import shutil

        refs = ask_git(root, "for-each-ref", "--format=%(refname)", f"refs/orc/undo/{self.name}/")
        if refs:
            set_refs(root, dict.fromkeys(refs.split()))
        shutil.rmtree(self.folder, ignore_errors=True)


class Journal:
    def __init__(self, folder: str, root: str = "/") -> None:
        self.folder, self.root = f"{folder}/undo", root

    def entries(self, problems: list[str]) -> list[Saved]:
        """The newest first."""
        found = []
        names = filter(re.compile(r"\d{19}").fullmatch, list_folder(self.folder))
        for folder in (f"{self.folder}/{name}" for name in sorted(names, reverse=True)):
            try:
                facts = read_json(f"{folder}/entry.json")
                if facts.get("version") != JOURNAL_VERSION:
                    raise OrcError(
                        f"{folder} has a format that this orc does not know. Upgrade orc."
                    )
                found.append(Saved(folder, facts))
            except (OSError, OrcError) as error:
                if not isinstance(error, FileNotFoundError):
                    problems.append(explain(error))
        return found

    def begin(self, operation: str, subject: str, **facts: Any) -> Saved:
        """Entries that share a `batch` were made by one command."""
        for old in self.entries([]):
            if int(old.name) / 1e9 < time.time() - JOURNAL_DAYS * DAY:
                old.delete(self.root)
        saved = Saved(f"{self.folder}/{time.time_ns()}", {"operation": operation, "id": subject})
        make_private_folder(os.path.dirname(self.folder))
        make_private_folder(saved.folder)
        facts["batch"] = facts.get("batch") or saved.name
        saved.note(version=JOURNAL_VERSION, time=timestamp(), **facts)
        return saved


# Conversations ####################################################################################

PATH_ARGUMENTS = ("file_path", "filePath", "path", "notebook_path")
Depth = Literal["speech", "log", "deep"]  # what was said; with tools; with thinking and subagents


class Summary(NamedTuple):
    """What a listing needs of a conversation."""

    id: str
    directory: Optional[str]
    origin: Optional[str]  # the checkout that its worktree was made from
    branch: Optional[str]
    title: Optional[str]  # the user's own
    fallback: str  # the generated title, else the first prompt
    created_at: str
    updated_at: str


class Turn(NamedTuple):
    # prompt, command, reply, thinking, tool, result, error or summary; or, for a name that the
    # conversation was given, the field of Summary that it sets: title or fallback
    kind: str
    text: str
    tool: str = ""
    arguments: Any = None
    failed: bool = False
    call: str = ""  # the id that a tool call and its result share
    time: str = ""
    at: int = 0  # its place in the conversation: an offset in a file that only grows, or a count
    abandoned: bool = False  # by a rewind

    @property
    def is_speech(self) -> bool:
        return self.kind in ("prompt", "reply") or (self.kind == "command" and " " in self.text)

    @property
    def is_shown(self) -> bool:
        return self.kind not in ("thinking", "summary", "title", "fallback")

    def event(self) -> Json:
        """As an event of a task's log. Only tools' input and output are cut short."""
        event: Json = {"type": self.kind, "text": self.text}
        if self.kind == "tool":
            arguments = self.arguments if isinstance(self.arguments, dict) else {}
            inputs = {key: shortened(value) for key, value in list(arguments.items())[:20]}
            event.update(text=shortened(self.text), tool=self.tool, input=inputs, call=self.call)
        elif self.kind == "result":
            event.update(text=shortened(self.text), failed=self.failed, call=self.call)
        if self.time:
            event["time"] = self.time
        if self.abandoned:
            event["abandoned"] = True
        return event


class Edit(NamedTuple):
    """A new value in the record on one line. With no path, that record just gets its own line."""

    at: int
    path: tuple[Union[str, int], ...]
    value: Any


class Finding(NamedTuple):
    """Why a client would not load a conversation whole."""

    rule: str
    effect: str  # left_out, refused, unknown, or note for what is most likely in order
    text: str
    turns: int = 0  # that are left out
    remedy: str = ""  # empty if there is none
    edits: Sequence[Edit] = ()
    needs_force: bool = False

    def to_json(self) -> Json:
        return {name: value for name, value in zip(self._fields, self) if name != "edits"}


class Message(NamedTuple):
    """Of a conversation that is retold for another client."""

    role: str  # user or assistant
    text: str


def shortened(value: Any, limit: int = 4000) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    rest = len(text) - limit
    return f"{text[:limit]}\n… {rest:,} more characters" if rest > 0 else text


def strings_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list)):
            pending.extend(reversed(value.values() if isinstance(value, dict) else value))


def tool_turn(name: str, arguments: Any, call: str) -> Turn:
    return Turn("tool", gist(arguments), name, arguments, call=call)


def gist(arguments: Any) -> str:
    """The argument that best says what a tool call does."""
    names = "command cmd file_path filePath path pattern url query description summary".split()
    texts = (member(arguments, name, str) for name in names)
    return next(filter(None, texts), "") or next(strings_in(arguments), "")


def opening_words(turns: Iterable[Turn]) -> str:
    """The first thing that was typed. A command without arguments counts only if it is all."""
    bare = ""
    for turn in turns:
        if turn.is_speech and turn.kind != "reply":
            return turn.text[:200]
        if turn.kind == "command":
            bare = bare or turn.text[:200]
    return bare


def paired(events: Iterable[Json]) -> Iterator[Json]:
    """Each result right after its own call, though calls made together end in any order."""
    held: list[list[Json]] = []
    waiting: dict[str, list[Json]] = {}
    for event in events:
        call = member(event, "call", str)
        if event["type"] == "result" and call in waiting:
            waiting.pop(call).append(event)
        else:
            held.append([event])
            if event["type"] == "tool" and call:
                waiting[call] = held[-1]
        if not waiting or event["type"] == "prompt":
            yield from (each for group in held for each in group)
            held, waiting = [], {}
    yield from (each for group in held for each in group)


def changed_paths(turn: Turn) -> list[str]:
    """The files that a tool call edits, by any client's tools."""
    patch = "\n".join(strings_in(turn.arguments))
    paths = re.findall(r"(?m)^\*\*\* (?:Add|Update|Delete) File: (.+)", patch)
    if re.search("(?i)edit|write|replace", turn.tool):
        paths += [member(turn.arguments, key, str) for key in PATH_ARGUMENTS]
    return list(filter(None, paths))


def absolute_path(text: str) -> Optional[str]:
    return text if text.startswith("/") and len(text) <= 4096 and is_os_text(text) else None


# Lines ############################################################################################

LINE_LIMIT = 64 * MB  # a longer record is passed over
NEAR_END = 64 * KB  # how far from a file's end a client repeats what it wants found
Skip = Callable[[bytes, int, int], bool]  # whether the line between two offsets is of no interest
decode_json = json.JSONDecoder(strict=False).raw_decode


def record_starts(text: str) -> Iterator[tuple[int, bool]]:
    """Where in a damaged line a record may begin, and whether that may be an inner object."""
    yield text.find("{"), False  # after a BOM or a run of NUL
    yield text.rfind('{"parentUuid"'), True  # a message glued to a torn record
    end = len(text)
    for _ in range(3):  # a note glued to one
        end = text.rfind('{"type"', 0, max(end, 0))
        yield end, True


def record_at(text: str, start: int) -> Json:
    """The object that begins there and ends the line; else nothing."""
    try:
        record, end = decode_json(text, start)
    except (ValueError, RecursionError):
        return {}
    whole = end + 1 >= len(text) or not text[end:].strip(" \0\r\n")
    return record if whole and isinstance(record, dict) else {}


def parse_record(line: bytes) -> Json:
    """A line's record; of a damaged line, the whole record at its end, if it has one."""
    text = line.decode(errors="replace")
    record = record_at(text, 0)
    if record:
        return record
    for start, inner in record_starts(text):
        record = record_at(text, start) if start > 0 else {}
        if record and (not inner or "sessionId" in record):
            return record
    return {}


class Lines:
    """A file with a JSON record on each line. It may be very large, damaged or still growing."""

    def __init__(self, path: str, size: Optional[int] = None) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.path, self.size = path, os.fstat(self.descriptor).st_size if size is None else size

    def __enter__(self) -> "Lines":
        return self

    def __exit__(self, *details: object) -> None:
        os.close(self.descriptor)

    def read(self, start: int, end: int) -> bytes:
        try:
            return os.pread(self.descriptor, min(end, self.size) - start, start)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def forward(self, start: int = 0, skip: Optional[Skip] = None) -> Iterator[tuple[int, bytes]]:
        """Each line with its offset. One that is skipped is never even copied."""
        step = 4 * KB  # many a caller wants only the first
        while start < self.size:
            data = self.read(start, start + step)
            at, stop, step = 0, data.find(b"\n"), min(step * 4, 256 * KB)
            if stop < 0:  # a long line, or the last
                end = self.find(b"\n", start + len(data))
                if end - start <= LINE_LIMIT:
                    data = self.read(start, end)
                    if not skip or not skip(data, 0, len(data)):
                        yield start, data
                at = end + 1 - start
            while stop >= 0:
                if not skip or not skip(data, at, stop):
                    yield start + at, data[at:stop]
                at = stop + 1
                stop = data.find(b"\n", at)
            start += at

    def records(self, start: int = 0, skip: Optional[Skip] = None) -> Iterator[tuple[int, Json]]:
        return ((at, parse_record(line)) for at, line in self.forward(start, skip))

    def find(self, mark: bytes, start: int) -> int:
        """The next offset of one byte, or the file's end."""
        for at in range(start, self.size, NEAR_END):
            found = self.read(at, at + NEAR_END).find(mark)
            if found >= 0:
                return at + found
        return self.size

    def line_start(self, offset: int) -> int:
        """Where the line that is open at that offset begins."""
        for end in range(offset, 0, -16 * KB):
            start = max(end - 16 * KB, 0)
            at = self.read(start, end).rfind(b"\n")
            if at >= 0:
                return start + at + 1
        return 0

    def tail_start(self, reach: int) -> int:
        """Where the lines that cover its last `reach` bytes begin."""
        return self.line_start(max(self.size - reach, 0))

    def backward(self, end: Optional[int] = None) -> Iterator[bytes]:
        """Runs of whole lines from the end towards the start."""
        end = self.size if end is None else end
        while end > 0:
            start = max(end - NEAR_END, 0)
            data = self.read(start, end)
            cut = data.find(b"\n", 0, len(data) - 1) + 1 if start else 0
            if start and not cut:  # a long line
                start = self.line_start(start)
                data = self.read(start, end) if end - start <= LINE_LIMIT else b""
            yield data[cut:]
            end = start + cut

    def fingerprint(self, offset: int) -> int:
        """A sum over both ends of the first `offset` bytes."""
        step = min(offset, 16 * KB, self.size)
        return zlib.crc32(
            self.read(min(offset, self.size) - step, offset), zlib.crc32(self.read(0, step))
        )


def lines_with(word: bytes, block: bytes) -> Iterator[bytes]:
    """Those of a run of lines that hold the word, the last first."""
    at = block.rfind(word)
    while at >= 0:
        start, stop = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at)
        yield block[start:stop] if stop >= 0 else block[start:]
        at = block.rfind(word, 0, start)


def last_note(blocks: Iterable[bytes], kind: str) -> Json:
    """The last record of that type in runs of lines. A tool's input may hold the same words."""
    word = f'"{kind}"'.encode()
    for block in blocks:
        for record in map(parse_record, lines_with(word, block)):
            if record.get("type") == kind:
                return record
    return {}


def as_line(record: Json) -> bytes:
    """As JavaScript writes it: half of a pair, which UTF-8 cannot hold, is escaped."""
    text = json.dumps(record, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def edited_lines(path: str, edits: Iterable[Edit]) -> Iterator[bytes]:
    """The file with those edits, and every other line byte for byte."""
    by_line, at = collections.defaultdict[int, list[Edit]](list), 0
    for edit in edits:
        by_line[edit.at].append(edit)
    with open(path, "rb") as file:
        for line in file:
            own, at = by_line.get(at), at + len(line)
            if not own:
                yield line
                continue
            record = parse_record(line)
            for _, steps, value in (edit for edit in own if edit.path):
                holder: Any = record
                for step in steps[:-1]:
                    holder = holder[step]
                holder[steps[-1]] = value(holder[steps[-1]]) if callable(value) else value
            if not all(edit.path for edit in own):
                yield line[: line.rfind(b'{"parentUuid"')] + b"\n"
            yield as_line(record) + line[len(line.rstrip(b"\r\n")) :]


def file_records(path: str) -> Iterator[Json]:
    with Lines(path) as lines:
        yield from (record for _, record in lines.records() if record)


# Agent ############################################################################################

UNTITLED = "Untitled conversation"
LINK = ".link"  # on a shelf, after the name of a conversation's file


class Presence(NamedTuple):
    """A client that is running now."""

    agent: str
    pid: int
    session_id: Optional[str]
    directory: Optional[str]
    state: str = "open"  # waiting, working or idle, where the client tells
    waiting_for: Optional[str] = None
    since: Optional[str] = None


class Agent:
    """One client: how it keeps conversations, and how one is resumed. Nothing else knows that."""

    name = ""  # as in --agent, and of its program
    label = ""  # as its makers write it
    kind = "conversation"  # of its rows
    variables: tuple[str, ...] = ()  # in the environment: they say where its conversations are
    appends = False  # whether a conversation is a file that only grows, and can be read from `at`
    depth = 1  # how many names of a file's path matter to the client
    has_files = True  # whether a conversation is files of its own, which can be copied
    movable = True  # whether a conversation can go on in another folder

    def root(self) -> str:
        """The folder that holds its conversations."""
        raise NotImplementedError

    def scan(self, root: str, problems: list[str]) -> Iterator[Ref]:
        """The conversations in its folder, or in a copy of that. It reads as little as it can."""
        raise NotImplementedError

    def summary(self, ref: Ref, thorough: bool = False) -> Optional[Summary]:
        """None if there is nothing to resume. Only a `thorough` one may read a large file whole."""
        raise NotImplementedError

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        """At least those of that depth, from the place `start` on. The one reader of all."""
        raise NotImplementedError

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        raise NotImplementedError

    def program(self) -> str:
        """As a printed command names it."""
        return self.name

    def executable(self) -> str:
        path = find_program(self.program())
        if not path:
            raise OrcError(f"cannot find `{self.name}`. Install {self.label}, or put it on PATH.")
        return path

    def environment(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.variables if os.environ.get(name)}

    def live(self) -> dict[str, int]:
        """The pid of the process that has each conversation open, as far as that can be told."""
        return {}

    def is_client(self, pid: int, words: list[str]) -> bool:
        """Not a service of the same program, nor a client with another home."""
        names = [os.path.basename(word).partition(".")[0] for word in words[:4] if word[:1] != "-"]
        if names[:1] in (["node"], ["bun"]):
            del names[0]
        if names[:1] != [self.name] or {"serve", "service", "app-server", "mcp-server"} & {
            *names[1:2]
        }:
            return False
        settings = proc_file(pid, "environ")
        return not settings or f"HOME={os.path.expanduser('~')}" in settings

    def presences(self) -> list[Presence]:
        """Its running clients, as far as their processes tell."""
        if not os.path.isdir(self.root()):
            return []
        found = []
        for pid, words in process_table(int(time.time() * 4)).items():
            paths = open_paths(pid) if self.is_client(pid, words) else []
            if paths:
                found.append(self.presence(pid, words, paths))
        launchers = {parent for each in found for parent in ancestry(each.pid)[1:2]}
        return [each for each in found if each.pid not in launchers]

    def presence(self, pid: int, words: list[str], paths: list[str]) -> Presence:
        named = (word for word in words if UUID.match(word) or word.startswith("ses_"))
        return Presence(self.name, pid, next(named, None), composed(paths[0]))

    def cut_off(self, refs: list[Ref]) -> dict[str, str]:
        """The conversations that were open in a terminal and were not left on purpose, and how."""
        return {}

    def store_stamp(self) -> Any:
        """Where a scan is dear: something that changes whenever its result does."""
        return None

    def health(self, refs: list[Ref], folders: Sequence[str]) -> Optional["Checkup"]:
        """Where only another program can tell whether its conversations can go on."""
        return None

    def prepare(self, session_id: str) -> None:
        """Raises if the client would not open that very conversation."""

    def move(self, session_id: str, directory: str) -> None:
        """Tell the client of a conversation's new folder, if it has to know."""

    def folder_of(self, ref: Ref, folders: Callable[[], Iterable[str]]) -> Optional[str]:
        """For a conversation that does not name its folder: which of these it is."""
        return None

    def cleanup_days(self, folders: Iterable[str]) -> float:
        """After how long it deletes a conversation, if it is ever started in those folders."""
        return float("inf")

    def side_files(self, path: str) -> list[str]:
        """The other files that a conversation needs."""
        return []

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        """What the client would leave out or refuse. With `force`, doubtful remedies count too."""
        if ref.location.endswith(".json"):
            return []  # one document, which its summary has read whole
        with Lines(ref.location) as lines:
            torn = [at for at, line in lines.forward() if line.strip() and not parse_record(line)]
        said = f"{count(len(torn), 'line')} cannot be read, so whatever was there is left out."
        return [Finding("torn-line", "left_out", said)] if torn else []

    def relocated(self, record: Json, directory: str) -> Optional[Json]:
        """A record of its file as it has to be in another folder; None to drop it."""
        return record

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        """Store a new conversation in the client's own format. Gives its id."""
        raise OrcError(f"orc cannot write a conversation for {self.label}. Choose another agent.")

    def shelf_root(self, shelf: str) -> str:
        return f"{shelf}/{self.name}"

    def relative_path(self, path: str) -> str:
        """Where a conversation's file goes in a copy of the client's folder."""
        return "/".join(path.split("/")[-self.depth :])

    def home_path(self, name: str, directory: Optional[str]) -> str:
        """Where the client looks for the file with that `relative_path`."""
        return f"{self.root()}/{name}"

    def ref(self, path: str, session_id: str) -> Ref:
        return Ref(self.name, session_id, path, file_stamp(os.stat(path)))

    def find(self, session_id: str, root: Optional[str] = None) -> Optional[Ref]:
        """The latest of the places that hold this conversation."""
        refs = (r for r in self.scan(root or self.root(), []) if session_id.startswith(r.id))
        found = [
            (s.updated_at, r) for r in refs for s in [self.summary(r)] if s and s.id == session_id
        ]
        return max(found)[1] if found else None

    def recent(self, ref: Ref, wanted: int = 8) -> list[Turn]:
        """The last things that were said."""
        found: list[Turn] = []
        for reach in (256 * KB, 8 * MB):
            start = 0
            if self.appends:
                with Lines(ref.location) as lines:
                    start = lines.tail_start(reach)
            found = [turn for turn in self.turns(ref, start, "speech") if turn.is_speech]
            if len(found) >= wanted or not start:
                break
        return found[-wanted:]


class Checkup(NamedTuple):
    """A dear check, whose result stands for as long as its stamp does."""

    stamp: Any
    run: Callable[[], dict[str, tuple[str, str]]]  # for each id: its health, and the problem


def new_conversation_id(seed: bytes = b"") -> str:
    digits = (seed or os.urandom(16))[:16].hex()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def moments(number: int) -> list[float]:
    """Distinct times that end now, for the messages of a retold conversation."""
    now = time.time()
    return [now - (number - at) / 1000 for at in range(number)]


def write_records(path: str, records: Iterable[Json]) -> None:
    make_private_folder(os.path.dirname(path))
    write_atomic(path, (as_line(record) + b"\n" for record in records))


def stamped_files(folder: str, problems: list[str], wanted: str) -> dict[str, Stamp]:
    """Those in a folder whose names fit. What cannot be looked at goes into `problems`."""
    found = {}
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if isinstance(error, PermissionError):
            problems.append(explain(error))
        return {}
    try:
        for name in filter(re.compile(wanted).fullmatch, os.listdir(descriptor)):
            try:
                found[name] = file_stamp(os.stat(name, dir_fd=descriptor))
            except OSError as error:
                problems.append(f"{folder}/{explain(error)}")
    finally:
        os.close(descriptor)
    return found


def stamp_of(path: str) -> Optional[Stamp]:
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None


def home_folder(variable: str, default: str) -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))


def query_foreign(path: str, *questions: Sequence[Any]) -> list[list[Any]]:
    """Ask a client's database, each question with its values, and make no file beside it."""
    import sqlite3

    real = os.path.realpath(path)
    name = "".join(
        chr(b) if chr(b).isalnum() and b < 128 else f"%{b:02x}" for b in os.fsencode(real)
    )
    before = stamp_of(real), stamp_of(f"{real}-wal")
    locks = before[1] and os.path.exists(f"{real}-shm")
    if locks:
        options = "mode=ro&readonly_shm=1"
    else:
        options = "mode=ro&vfs=unix-none" if before[1] else "immutable=1"
    try:
        with contextlib.closing(
            sqlite3.connect(f"file:{name}?{options}", timeout=10, uri=True)
        ) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            if not locks:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")  # the WAL's index is in memory
            answers = [database.execute(sql, values).fetchall() for sql, *values in questions]
        problem = None
    except sqlite3.Error as error:
        problem = OrcError(f"{path} cannot be read: {error}. Check it with opencode_repair.py.")
    if not locks and before != (stamp_of(real), stamp_of(f"{real}-wal")):
        return query_foreign(path, *questions)  # a client started meanwhile, and may have torn it
    if problem:
        raise problem
    return answers


# Claude records ###################################################################################

# What the client puts beside a person's words, or in their place.
CLIENT_TAGS = r"system-reminder|local-command-\w+|bash-std\w+|task-notification|ide_\w+"
CLIENT_TEXT = rf"(?s)<({CLIENT_TAGS})>.*?</\1>|\A\s*<(?:{CLIENT_TAGS})>.*"
NOT_SPOKEN = ("[Request interrupted by user", "Caveat: The messages below were generated")
# A record's type, its field with a name for the conversation, and what that sets in a Summary.
TITLE_RECORDS = {"custom-title": ("customTitle", "title"), "ai-title": ("aiTitle", "fallback")}
ABSORBED = "absorbed_mid_turn"
# How the client begins the records that make up nearly all of a transcript's bytes.
BULK_RECORD = (
    rb'\{"parentUuid":[^{]*\{(?:'
    rb'(?P<result>"role":"user","content":\[\{"tool_use_id":"[^"]*","type":"tool_result")'
    rb'|(?P<call>"(?:id|model)":"[^{]*\{"type":"t(?:ool_use|hinking)")'
    rb'|"type":"(?!queued_command)[^"]*","(?:content|systemPrompt)")'
    rb'|\{"type":"(?:api-request|file-history'
    rb'|(?P<note>last-prompt|mode|permission-mode)"[^{]*\Z)'
)


def bulk_test() -> Skip:
    """Tells a line with no speech, and nothing glued on, from its two ends."""
    begins = re.compile(BULK_RECORD).match

    def is_bulk(data: bytes, start: int, end: int) -> bool:
        match = begins(data, start, end)
        if not match:
            return False
        kind, at = match.lastgroup, match.end()
        near_end = end - 640 if end - 640 > at else at
        if kind == "result":
            return data.rfind(b'"sourceToolAssistantUUID"', near_end, end) > 0
        if kind == "call":  # or thinking; unless the same record also has text
            whole = data.rfind(b'"type":"assistant"', near_end, end) > data.rfind(
                b'{"p', near_end, end
            )
            return whole and data.rfind(b'"type":"text"', at, end) < 0
        if kind == "note":
            return True
        glued_title = data.find(b'-title"', near_end, end) > 0
        return not glued_title and data.rfind(b'{"parentUuid"', at, end) < 0

    return is_bulk


def typed_turn(text: str) -> Optional[Turn]:
    """What the user typed, without what the client put beside it or in its place."""
    text = (re.sub(CLIENT_TEXT, "", text) if "<" in text else text).strip()
    if text.startswith(("<command-", "<bash-input>")):
        parts = re.findall(r"(?s)<(command-name|command-args|bash-input)>(.*)</\1>", text)
        return Turn("command", " ".join(words for _, words in parts).strip())
    return Turn("prompt", text) if text and not text.startswith(NOT_SPOKEN) else None


def content_blocks(holder: Any) -> list[Any]:
    text = member(holder, "content", str)
    return [{"type": "text", "text": text}] if text else member(holder, "content", list)


def turns_of(record: Json) -> list[Turn]:
    """What happened in a record of a transcript, or in a message of the client's stream."""
    role, message = record.get("type"), record.get("message")
    if role == "attachment" and member(record.get("attachment"), "type", str) == "queued_command":
        role, message = "user", {"content": record["attachment"].get("prompt")}  # typed mid-turn
    if role not in ("user", "assistant") or record.get("isMeta"):
        return []
    turns: list[Optional[Turn]] = []
    for block in content_blocks(message):
        kind = member(block, "type", str)
        if kind == "text" and record.get("isCompactSummary"):
            turns.append(Turn("summary", member(block, "text", str)))
        elif kind == "text" and role == "user":
            turns.append(typed_turn(member(block, "text", str)))
        elif kind == "text":
            made_up = member(message, "model", str) == "<synthetic>"
            turns.append(Turn("error" if made_up else "reply", member(block, "text", str)))
        elif kind == "thinking":
            turns.append(Turn("thinking", member(block, "thinking", str)))
        elif kind == "tool_use":
            name, call = member(block, "name", str), member(block, "id", str)
            turns.append(tool_turn(name, block.get("input"), call))
        elif kind == "tool_result":
            text = "\n".join(member(inner, "text", str) for inner in content_blocks(block))
            failed, call = bool(block.get("is_error")), member(block, "tool_use_id", str)
            turns.append(Turn("result", text, failed=failed, call=call))
        elif kind in ("image", "document") and role == "user":
            turns.append(Turn("command", f"[{kind}]"))
    return [turn for turn in turns if turn]


def client_version(record: Json) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,6}", member(record, "version", str))[:3]))


def is_message(record: Json) -> bool:
    """Whether a record is more than a command, in the main conversation."""
    turns = [] if record.get("isSidechain") else turns_of(record)
    return any(turn.is_speech or turn.kind not in ("command", "summary") for turn in turns)


class Link(NamedTuple):
    """A record's place in the tree that the client follows back from the newest."""

    uuid: str
    parent: Optional[str]
    at: int
    kind: str  # prompt, user, assistant, compaction or other
    time: str


def link_of(at: int, record: Json) -> Optional[Link]:
    uuid, kind = member(record, "uuid", str), record.get("type")
    if not uuid or record.get("isSidechain") or "parentUuid" not in record:
        return None
    if record.get("subtype") == "compact_boundary":
        kind = "compaction"
    elif kind == "user" and any(turn.kind in ("prompt", "command") for turn in turns_of(record)):
        kind = "prompt"
    elif kind not in ("user", "assistant"):
        kind = "other"
    parent = member(record, "parentUuid", str) or None
    return Link(uuid, parent, at, kind, member(record, "timestamp", str))


def abandoned_links(links: list[Link]) -> list[Link]:
    """A rewind starts a new prompt from an old one's parent, and leaves the old turns there."""
    by_uuid = {link.uuid: link for link in links}
    newest = next((link for link in reversed(links) if link.kind != "other"), None)
    current: set[str] = set()
    while newest and newest.uuid not in current:
        current.add(newest.uuid)
        newest = by_uuid.get(newest.parent or "")
    first_prompts: dict[Optional[str], list[Link]] = {}
    for link in links:
        if link.kind == "prompt" and link.parent:
            first_prompts.setdefault(link.parent, []).append(link)
    gone = set()
    for rivals in (each for each in first_prompts.values() if len(each) > 1):
        kept = next((link for link in rivals if link.uuid in current), rivals[-1])
        gone |= {link.uuid for link in rivals if link.uuid != kept.uuid}
    for link in links:
        if link.parent in gone:
            gone.add(link.uuid)
    return [link for link in links if link.uuid in gone]


def storage_name(directory: str) -> str:
    """The client's name for a directory's folder. Past 200 characters it adds a hash."""
    return re.sub("[^A-Za-z0-9]", lambda m: "--" if m[0] > "\uffff" else "-", directory)[:200]


def whereabouts(path: str, first: Json, last: Json, blocks: list[bytes]) -> tuple[str, str, str]:
    """A conversation's folder, the checkout that its worktree was made from, and its branch."""
    began, ended = member(first, "cwd", str), member(last, "cwd", str)
    branch = member(last, "gitBranch", str)
    # Looking for a note that is absent is the dearest part of a listing.
    if began == ended and b'"worktree-state"' not in blocks[-1]:
        tail = blocks[0][-4 * KB :]
        if b'"worktree-state"' not in tail and b'"relocated"' not in tail:
            return began, "", branch
    worktree = last_note(blocks, "worktree-state").get("worktreeSession")
    relocated = member(last_note(blocks, "relocated"), "relocatedCwd", str)
    directory = member(worktree, "worktreePath", str) or relocated or began or ended
    if directory == began != ended and storage_name(began) != storage_name(ended):
        # Later records also name any subfolder that Claude went into. Only when the client has
        # filed the conversation under the later folder has it really moved there.
        if os.path.basename(os.path.dirname(path)) == storage_name(ended):
            directory = ended
    if directory != ended and (worktree or relocated):
        branch = member(worktree, "worktreeBranch", str)
    return directory, member(worktree, "originalCwd", str), branch


# Claude damage ####################################################################################

BRIDGED_SECONDS = 5  # the client takes a record this much older for a missing parent
IMAGE_LIMIT, REQUEST_LIMIT = 5 * MB, 31_000_000  # of base64; the API's 32 MB less the client's own
CONTEXT_TOKENS, WIDE_CONTEXT_TOKENS, CHARACTERS_A_TOKEN = 200_000, 1_000_000, 4
LARGE_TEXT = 100_000
MARKS_REWINDS = (2, 1, 358)  # the oldest client that is known to note each rewind
Path = tuple[Union[str, int], ...]


class Step(NamedTuple):
    """What the rules need of one record, which is far less than all of it."""

    link: Link
    said: bool  # whether it is a prompt or a reply
    characters: int
    large: list[tuple[Path, str, int]]  # each image and each large text, with its size
    refused: list[tuple[Path, str]]  # each call id and tool name that the API does not take
    tokens: int  # of the request that it answers
    failed: bool  # whether it is the client's note of an API error
    notes_rewinds: bool  # whether its writer would have noted a rewind, or cannot make one
    glued: bool  # to a torn record before it


def message_parts_of(holder: Any, path: Path) -> Iterator[tuple[Path, str, Any]]:
    """Each text, image, input, id and name in a message, with its path and its kind."""
    if member(holder, "content", str):
        yield (*path, "content"), "text", holder["content"]
    for number, block in enumerate(member(holder, "content", list)):
        kind, place = member(block, "type", str), (*path, "content", number)
        if kind in ("image", "document"):
            yield place, kind, member(block.get("source"), "data", str)
        elif kind == "text":
            yield (*place, "text"), "text", member(block, "text", str)
        elif kind == "tool_use":
            yield (*place, "id"), "id", member(block, "id", str)
            yield (*place, "name"), "name", member(block, "name", str)
            for key, value in member(block, "input", dict).items():
                own = "input" if isinstance(value, str) else "nested"
                yield from (((*place, "input", key), own, text) for text in strings_in(value))
        elif kind == "tool_result":
            yield (*place, "tool_use_id"), "id", member(block, "tool_use_id", str)
            yield from message_parts_of(block, place)


def step_of(link: Link, record: Json, glued: bool) -> Step:
    message, characters, large, refused = member(record, "message", dict), 0, [], []
    said = link.kind == "prompt"
    for path, kind, value in message_parts_of(message, ("message",)):
        if kind in ("id", "name"):
            if value and not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", value):
                refused.append((path, value))
            continue
        characters += len(value) if kind not in ("image", "document") else 0
        said = said or (link.kind == "assistant" and kind == "text" and bool(value))
        if kind in ("image", "document") or (kind != "nested" and len(value) > LARGE_TEXT):
            large.append((path, kind, len(value)))
    usage = member(message, "usage", dict)
    tokens = sum(member(usage, name, int) for name in usage if name.endswith("input_tokens"))
    notes = client_version(record) >= MARKS_REWINDS or record.get("entrypoint") == "sdk-cli"
    failed = bool(record.get("isApiErrorMessage"))
    return Step(link, said and not failed, characters, large, refused, tokens, failed, notes, glued)


class Transcript:
    """The tree of records as the client follows it, with the repairs that are planned so far."""

    def __init__(self, steps: list[Step], torn: list[int], rewinds: list[int]) -> None:
        self.steps, self.torn, self.rewinds = steps, torn, rewinds  # the last two are offsets
        self.by_uuid = {step.link.uuid: step for step in steps}
        self.parents = {step.link.uuid: step.link.parent for step in steps}
        compactions = (step.link.at for step in reversed(steps) if step.link.kind == "compaction")
        self.start = next(compactions, 0)  # what lies before is replaced by a summary
        self.follow()

    def follow(self) -> None:
        """Sets `chain`, oldest first, and `bridged`, whose parents the client has to guess."""
        step = next((s for s in reversed(self.steps) if s.link.kind != "other"), None)
        seen: dict[str, Step] = {}
        self.bridged: list[tuple[Step, Step]] = []
        while step and step.link.at >= self.start:
            seen[step.link.uuid], parent = step, self.parents[step.link.uuid]
            if parent and (parent in seen or parent not in self.by_uuid):
                guess = self.just_before(step, seen)
                self.bridged += [(step, guess)] if guess else []
                step = guess
            else:
                step = self.by_uuid.get(parent or "")
        self.chain, self.is_whole = list(seen.values())[::-1], step is not None
        self.apart = [s for s in self.steps if s.link.uuid not in seen and s.link.at >= self.start]

    def just_before(self, step: Step, seen: dict[str, Step]) -> Optional[Step]:
        moment = parse_time(step.link.time) or 0
        first, last = (timestamp(moment - gap, precise=True) for gap in (BRIDGED_SECONDS, 0))
        near = (s for s in self.steps if first <= s.link.time <= last and s.link.uuid not in seen)
        return max(near, key=lambda each: (each.link.time, each.link.at), default=None)

    def was_rewound_to(self, prompt: Step) -> bool:
        """The client's note of a rewind comes shortly before or after the next prompt."""
        at = prompt.link.at
        before = max((s.link.at for s in self.steps if s.said and s.link.at < at), default=0)
        later = (s.link.at for s in self.steps if s.link.kind == "prompt" and s.link.at > at)
        after = next(later, float("inf"))
        return any(before < note < after for note in self.rewinds)

    def next_prompt(self, step: Step) -> Step:
        """On the chain, from that step on; else the step itself."""
        later = self.chain[self.chain.index(step) :]
        return next((each for each in later if each.link.kind == "prompt"), step)

    def branches(self) -> Iterator[tuple[Step, list[Step]]]:
        """Each set of records with an answered prompt that leaves the chain, and where."""
        on_chain = {step.link.uuid: at for at, step in enumerate(self.chain[:-1])}
        groups: dict[str, list[Step]] = {}
        for step in self.apart:
            group = groups[step.link.uuid] = groups.get(self.parents[step.link.uuid] or "", [])
            group.append(step)
        for group in {id(each): each for each in groups.values()}.values():
            fork = on_chain.get(self.parents[group[0].link.uuid] or "")
            if fork is None:  # with no parent on the chain, its place in the file decides
                earlier = (
                    at for at, s in enumerate(self.chain[:-1]) if s.link.at < group[0].link.at
                )
                fork = max(earlier, default=None)
            answers = itertools.dropwhile(lambda step: step.link.kind != "prompt", group)
            if fork is None:
                continue
            successor = self.chain[fork + 1]
            # One that opens while another is answering goes on from that other's prompt.
            overtaken = (s for s in group if s.said and s.link.at > successor.link.at)
            if successor.link.kind == "prompt" and any(overtaken):
                yield successor, group
            elif any(step.link.kind == "assistant" and not step.failed for step in answers):
                yield successor, group


def joining(child: Step, parent: Optional[str]) -> Edit:
    return Edit(child.link.at, ("parentUuid",), parent)


def leaves_out(steps: Iterable[Step]) -> tuple[int, str]:
    turns = sum(step.said for step in steps)
    return turns, f"Claude Code leaves out {count(turns, 'turn')}"


def torn_lines(transcript: Transcript) -> Iterator[Finding]:
    for step in (each for each in transcript.chain if each.glued):
        turns, effect = leaves_out([step])
        said = f"{effect}: a record is glued to one that was cut short."
        edits = [Edit(step.link.at, (), None)]
        yield Finding("torn-line", "left_out", said, turns, "Give it a line of its own.", edits)
    for child, parent in transcript.bridged:
        if any(parent.link.at < at < child.link.at for at in transcript.torn):
            said = "Claude Code leaves out what was in a damaged line. That cannot be brought back."
            edits = [joining(child, parent.link.uuid)]
            yield Finding("torn-line", "left_out", said, 1, "Join the records around it.", edits)


def broken_chain(transcript: Transcript) -> Iterator[Finding]:
    if not transcript.chain or transcript.is_whole:
        return
    root = transcript.chain[0]
    earlier = [step for step in transcript.apart if step.link.at < root.link.at]
    if not any(step.said or step.link.kind == "compaction" for step in earlier):
        return
    rule, cause = "broken-chain", "a record's parent is missing"
    if not transcript.parents[root.link.uuid]:
        rule, cause = "second-root", "the conversation starts anew in the middle"
        if transcript.was_rewound_to(transcript.next_prompt(root)):
            return
    for step in transcript.apart[len(earlier) :]:  # the first part may have gone on meanwhile
        if transcript.parents[step.link.uuid] == earlier[-1].link.uuid:
            earlier.append(step)
    turns, effect = leaves_out(earlier)
    edits = [joining(root, earlier[-1].link.uuid)]
    yield Finding(rule, "left_out", f"{effect}: {cause}.", turns, "Join the two parts.", edits)


def two_writers(transcript: Transcript) -> Iterator[Finding]:
    for successor, group in transcript.branches():
        prompt = transcript.next_prompt(successor)
        if group[0].link.at < prompt.link.at and transcript.was_rewound_to(prompt):
            continue
        turns, effect = leaves_out(group)
        edits = [joining(prompt, group[-1].link.uuid)]
        if transcript.parents[group[0].link.uuid] != transcript.parents[prompt.link.uuid]:
            edits.append(joining(group[0], transcript.parents[prompt.link.uuid]))
        remedy = "Put both sets of turns in one line."
        found = Finding("two-writers", "left_out", "", turns, remedy, edits)
        if any(step.said and step.link.at > prompt.link.at for step in group):  # they took turns
            yield found._replace(text=f"{effect}: two clients wrote to it at once.")
        elif prompt.notes_rewinds:
            said = f"{effect}: two clients seem to have written to it, but a rewind looks alike."
            yield found._replace(text=said, needs_force=True)
        else:
            said = f"{effect}, most likely after a rewind; two writers would look the same."
            yield found._replace(effect="note", text=said, needs_force=True)


def accepted_name(name: str) -> str:
    start = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:50]
    return f"{start}_{zlib.crc32(name.encode(errors='replace')):08x}"


def refused_names(transcript: Transcript) -> Iterator[Finding]:
    """Calls that were made together lie beside the chain, and are sent too."""
    loaded = {name for step in transcript.chain for _, name in step.refused}
    every = [(s.link.at, *each) for s in transcript.chain + transcript.apart for each in s.refused]
    for rule, what in (("call-id", "call id"), ("tool-name", "tool name")):
        own = [each for each in every if (each[1][-1] == "name") == (rule == "tool-name")]
        names = [name for _, _, name in own if name in loaded]
        if names:
            said = f"Every prompt fails: the API refuses the {what} {json.dumps(names[0][:40])}."
            edits = [Edit(at, path, accepted_name(name)) for at, path, name in own]
            yield Finding(rule, "refused", said, 0, "Rename it.", edits)


def cut_text(text: str) -> str:
    note = f"[orc cut {len(text) - 6000:,} characters here, since they filled the context.]"
    return f"{text[:4000]}\n{note}\n{text[-2000:]}"


def oversized(transcript: Transcript) -> Iterator[Finding]:
    chain = transcript.chain
    parts = [(size, s.link.at, path, kind) for s in chain for path, kind, size in s.large]
    parts.sort(key=lambda part: -part[0])
    characters, files = (
        sum(step.characters for step in chain),
        [p for p in parts if p[3] in ("image", "document")],
    )
    # After one failure the client drops such an image by itself.
    last_failure = max((step.link.at for step in chain if step.failed), default=-1)
    cut = [p for p in files if p[3] == "image" and p[0] > IMAGE_LIMIT and p[1] > last_failure]
    said, effect = "The next prompt fails: an image is over 5 MB.", "refused"
    turns = sum(step.said for step in chain)
    only_way = f"Claude Code can go on only by a compaction that drops {count(turns, 'turn')}"
    kept = sorted(set(files).difference(cut), key=lambda part: (-part[0], part[1]))
    total = characters + sum(part[0] for part in kept)
    for part in kept:
        if total > REQUEST_LIMIT:
            said, effect = f"{only_way}: its images make a request of over 32 MB.", "left_out"
            total -= part[0]
            cut.append(part)
    if cut:
        note = {
            "type": "text",
            "text": "[orc removed an image or a file here, since it was too large.]",
        }
        edits = [Edit(at, path, note) for _, at, path, _ in cut]
        remedy = f"Put a note in the place of {count(len(cut), 'image')}."
        yield Finding("large-image", effect, said, turns * (effect == "left_out"), remedy, edits)
    is_wide = any(step.tokens > CONTEXT_TOKENS for step in transcript.steps)
    room = (WIDE_CONTEXT_TOKENS if is_wide else CONTEXT_TOKENS) * CHARACTERS_A_TOKEN
    edits, rest = [], characters
    for size, at, path, kind in parts if characters > room else ():
        if (
            kind in ("text", "input") and rest > room * 3 // 4
        ):  # above that the client would compact
            edits.append(Edit(at, path, cut_text))
            rest -= size
    if edits and rest <= room:
        said = f"{only_way}: {count(len(edits), 'long text')} in it would fill the context."
        yield Finding("large-text", "left_out", said, turns, "Keep only both ends of each.", edits)


# The first three may join records, which brings more of them before the rules.
DAMAGE_RULES = (torn_lines, broken_chain, two_writers, refused_names, oversized)


def damage_of(transcript: Transcript, force: bool) -> list[Finding]:
    found: list[Finding] = []
    uuids = {step.link.at: step.link.uuid for step in transcript.steps}
    for _ in range(len(transcript.steps) + 1):
        rest = []
        for finding in (each for rule in DAMAGE_RULES for each in rule(transcript)):
            joins = [edit for edit in finding.edits if edit.path == ("parentUuid",)]
            if joins and (force or not finding.needs_force):
                transcript.parents.update({uuids[edit.at]: edit.value for edit in joins})
                transcript.follow()
                found.append(finding)
                break
            rest.append(finding)
        else:
            return found + rest
    return found


# Claude ###########################################################################################

REOPEN_DAYS = 14
CLOSED_TOGETHER = 3  # seconds
NOTES_ITS_END = (2, 1, 358)  # the oldest client that is known to write a record as it closes
MANAGED_FOLDER = "/Library/Application Support/ClaudeCode" if IS_MACOS else "/etc/claude-code"


class Claude(Agent):
    name, label, appends, variables = "claude", "Claude Code", True, ("CLAUDE_CONFIG_DIR",)

    def home(self) -> str:
        return home_folder("CLAUDE_CONFIG_DIR", "~/.claude")

    def root(self) -> str:
        return f"{self.home()}/projects"

    def program(self) -> str:
        chosen = os.environ.get("ORC_CLAUDE")
        return (find_program(chosen) or chosen) if chosen else "claude"

    def executable(self) -> str:
        path = find_program(self.program())
        if path:
            return path
        raise OrcError(
            f"cannot find Claude Code ({self.program()}). Install it with `npm install -g"
            " @anthropic-ai/claude-code`, or set ORC_CLAUDE to its executable."
        )

    def resume_words(self, session_id: str, directory: str = "", fork: bool = False) -> list[str]:
        return ["--resume", session_id, *(["--fork-session"] if fork else [])]

    def scan(self, root: str, problems: list[str], near: str = "") -> Iterator[Ref]:
        """With `near`, only where it keeps the conversations of that folder and those below."""
        folders = [root]  # a shelf has no folders for projects
        if root == self.root():
            start = storage_name(near)
            folders = [f"{root}/{name}" for name in list_folder(root) if name.startswith(start)]
        for folder in folders:
            files = stamped_files(
                folder, problems, rf"{UUID_PATTERN}(\.jsonl)?|sessions-index\.json"
            )
            index = files.get("sessions-index.json")
            for name, stamp in files.items():
                if name.endswith(".jsonl"):
                    session_id = name[:-6]
                    named = session_id in files and stamp_of(
                        f"{folder}/{session_id}/custom-title.json"
                    )
                    yield Ref(
                        "claude", session_id, f"{folder}/{name}", (*stamp, named or None, index)
                    )

    def copies(self, session_id: str) -> list[str]:
        paths = (f"{self.root()}/{name}/{session_id}.jsonl" for name in list_folder(self.root()))
        return [path for path in paths if os.path.isfile(path)]

    def find(self, session_id: str, root: Optional[str] = None) -> Optional[Ref]:
        """An empty stub, which cannot be resumed, is none."""
        paths = self.copies(session_id)
        if root and root != self.root():
            paths = list(filter(os.path.isfile, [f"{root}/{session_id}.jsonl"]))
        refs = filter(self.summary, (self.ref(path, session_id) for path in paths))
        return max(refs, key=lambda ref: ref.stamp[MODIFIED], default=None)

    def latest_in(self, directory: str) -> Optional[str]:
        """The conversation that `claude --continue` would take there."""
        refs = sorted(self.scan(self.root(), [], directory), key=lambda ref: -ref.stamp[MODIFIED])
        name = storage_name(directory)
        own = (ref for ref in refs if os.path.basename(os.path.dirname(ref.location))[:200] == name)
        return next((ref.id for ref in own if self.summary(ref)), None)

    def ending(self, lines: Lines) -> tuple[Json, list[bytes]]:
        """The last message, and the runs of lines around it, in which the notes are."""
        last: Json = {}
        blocks, passed = [], 0
        for block in lines.backward():
            passed += len(block)
            if len(block) <= NEAR_END:
                blocks.append(block)
            if last or passed > LINE_LIMIT:
                break
            for line in lines_with(b'"message"', block):
                last = parse_record(line)
                if is_message(last):
                    break
                last = {}
            # Where a long line fills the end, the notes are in the lines before it.
            if last and len(line) < NEAR_END // 4 and NEAR_END // 2 < len(block) <= NEAR_END:
                break
        return last, blocks

    def beginning(self, lines: Lines, need_prompt: bool) -> tuple[Json, str, bytes]:
        """The first message, the opening words, and the notes that come before."""
        first: Json = {}
        notes: list[bytes] = []
        turns: list[Turn] = []
        for at, line in lines.forward():
            if b'"message"' in line:
                record = parse_record(line)
                own = [] if record.get("isSidechain") else turns_of(record)
                turns += [turn for turn in own if turn.kind in ("prompt", "command")]
                if own and not first.get("cwd"):
                    first = record
            else:
                notes.append(line[: 8 * KB])
            spoken = not need_prompt or any(turn.is_speech for turn in turns)
            if (first.get("cwd") and spoken) or at > LINE_LIMIT:
                break
        return first, opening_words(turns), b"\n".join(notes)

    def names(self, ref: Ref, blocks: list[bytes]) -> tuple[str, str]:
        """The user's title and a generated one, from where older or newer clients keep them."""
        title = generated = ""
        if any(ref.stamp[4:]):
            side = peek_json(f"{os.path.dirname(ref.location)}/{ref.id}/custom-title.json")
            index = peek_json(f"{os.path.dirname(ref.location)}/sessions-index.json")
            entries = (
                e for e in member(index, "entries", list) if member(e, "sessionId", str) == ref.id
            )
            entry = next(entries, None)
            title = member(side, "customTitle", str) or member(side, "title", str)
            title = title or member(entry, "customTitle", str)
            generated = member(entry, "summary", str)
        if blocks[-1]:  # up to 2.0 a summary came first, and could be of another conversation
            note = last_note(blocks[-1:], "summary")
            leaf = f'"uuid":{json.dumps(note.get("leafUuid"))}'.encode()
            if note and any(leaf in block.replace(b'": "', b'":"') for block in blocks):
                generated = member(note, "summary", str)
        return title, generated

    def summary(self, ref: Ref, thorough: bool = False) -> Optional[Summary]:
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            last, blocks = self.ending(lines)
            generated = member(last_note(blocks, "ai-title"), "aiTitle", str)
            first, prompt, early = self.beginning(lines, not generated)
            blocks.append(early)
            named = last_note(blocks, "custom-title")
            # A client that repeats its last prompt near the end repeats the title there too.
            if (
                not named
                and last
                and (thorough or not (generated or b'"last-prompt"' in blocks[0]))
            ):
                named = last_note(lines.backward(), "custom-title")
        if not last and (not first or lines.size <= LINE_LIMIT):
            return None
        last = last or first
        directory, origin, branch = whereabouts(ref.location, first, last, blocks)
        title, older = self.names(ref, blocks)
        title = member(named, "customTitle", str) or title
        generated = generated or member(last_note([early], "ai-title"), "aiTitle", str) or older
        modified = ref.stamp[MODIFIED] / 1e9
        return Summary(
            ref.id,
            absolute_path(directory),
            absolute_path(origin),
            branch if branch and is_os_text(branch) else None,
            title[:1000] or None,
            generated[:1000] or prompt or UNTITLED,
            sortable_time(first.get("timestamp") or last.get("timestamp"), modified),
            sortable_time(last.get("timestamp"), modified),
        )

    def absorbed_text(self, lines: Lines, at: int, record: Json) -> str:
        """What was typed. Where the record does not repeat it, it is the oldest in the queue."""
        if "content" in record:
            return member(record, "content", str)
        earlier = itertools.islice(lines.backward(at), 128)
        records = [
            parse_record(each) for b in earlier for each in lines_with(b'"queue-operation"', b)
        ]
        queue: list[str] = []
        for each in reversed(records):
            text = member(each, "content", str)
            if each.get("operation") == "enqueue":
                queue.append(text)
            elif each.get("operation") == "popAll":
                queue.clear()
            elif queue and each.get("type") == "queue-operation":
                queue.remove(text if text in queue else queue[0])
        return queue[0] if queue else ""

    def links(self, lines: Lines) -> list[Link]:
        return list(filter(None, (link_of(at, record) for at, record in lines.records())))

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            rewound = abandoned_links(self.links(lines)) if depth == "log" and not start else []
            abandoned = {link.at for link in rewound}
            unmatched: list[tuple[str, str]] = []  # typed mid-turn, which two records may tell
            repeated = b""  # the client writes the same title again after every turn
            for at, line in lines.forward(start, bulk_test() if depth == "speech" else None):
                record = {} if line == repeated else parse_record(line)
                kind = member(record, "type", str)
                if kind in TITLE_RECORDS:
                    field, name = TITLE_RECORDS[kind]
                    repeated = line
                    yield Turn(name, member(record, field, str)[:1000], at=at)
                    continue
                if kind == "queue-operation" and record.get("reason") == ABSORBED:
                    turns = list(filter(None, [typed_turn(self.absorbed_text(lines, at, record))]))
                else:
                    turns = (
                        turns_of(record) if depth == "deep" or not record.get("isSidechain") else []
                    )
                for turn in turns:
                    if kind in ("queue-operation", "attachment"):
                        twin = "attachment" if kind == "queue-operation" else "queue-operation"
                        if (twin, turn.text) in unmatched:
                            unmatched.remove((twin, turn.text))
                            continue
                        unmatched.append((kind, turn.text))
                    yield Turn(*turn[:6], member(record, "timestamp", str), at, at in abandoned)

    def findings(self, ref: Ref, force: bool = False) -> list[Finding]:
        steps, torn, rewinds, size = [], [], [], 0
        with Lines(ref.location) as lines:
            for at, line in lines.forward():
                size += len(line) + 1
                record = record_at(line.decode("utf-8-sig", "replace").lstrip("\0 "), 0)
                is_torn = not record and bool(line.strip())
                if is_torn:
                    torn.append(at)
                    record = parse_record(line)
                link = link_of(at, record)
                if link:
                    steps.append(step_of(link, record, is_torn))
                elif record.get("type") == "last-prompt" and record.get("explicit"):
                    rewinds.append(at)
        if size < lines.size:
            said = f"It has a line of over {LINE_LIMIT // MB} MB, which orc does not read."
            return [Finding("long-line", "unknown", said)]
        return damage_of(Transcript(steps, torn, rewinds), force)

    def relocated(self, record: Json, directory: str) -> Optional[Json]:
        """With these notes the client would go back to the old worktree, or to its permissions."""
        if record.get("type") in ("worktree-state", "relocated", "permission-mode"):
            return None
        return {**record, "cwd": directory} if "cwd" in record else record

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        name, records, parent = new_conversation_id(), [], None
        for (role, text), moment in zip(messages, moments(len(messages))):
            uuid = new_conversation_id()
            message = {"role": role, "content": [{"type": "text", "text": text}]}
            head: Json = {
                "parentUuid": parent,
                "isSidechain": False,
                "type": role,
                "message": message,
            }
            when = timestamp(moment, precise=True)
            records.append(
                {**head, "uuid": uuid, "timestamp": when, "cwd": directory, "sessionId": name}
            )
            parent = uuid
        records.append({"type": "custom-title", "customTitle": title, "sessionId": name})
        write_records(self.home_path(f"{name}.jsonl", directory), records)
        return name

    def side_files(self, path: str) -> list[str]:
        """Its subagents, its long tool outputs and its name."""
        walk = os.walk(path.rpartition(".jsonl")[0])
        return sorted(os.path.join(top, name) for top, _, names in walk for name in names)

    def shelf_root(self, shelf: str) -> str:
        return shelf

    def home_path(self, name: str, directory: Optional[str]) -> str:
        return f"{self.root()}/{storage_name(directory or '/')}/{name}"

    def process_records(self) -> Iterator[tuple[Json, bool]]:
        """What each client says of itself, and whether it lives. Only a kill leaves one behind."""
        folder = f"{self.home()}/sessions"
        records = (peek_json(f"{folder}/{n}") for n in list_folder(folder) if n.endswith(".json"))
        return ((r, is_same_process(r.get("pid"), r.get("procStart"))) for r in records)

    def presences(self) -> list[Presence]:
        states, found = {"waiting": "waiting", "busy": "working", "idle": "idle"}, []
        for record in (each for each, lives in self.process_records() if lives):
            state = states.get(member(record, "status", str), "open")
            moment = member(record, "statusUpdatedAt", int) or member(record, "startedAt", int)
            since = timestamp(moment / 1000, precise=True) if 0 < moment < 1e14 else None
            cause = member(record, "waitingFor", str) or "an answer"
            place = member(record, "sessionId", str), absolute_path(member(record, "cwd", str))
            found.append(
                Presence(
                    "claude",
                    record["pid"],
                    *place,
                    state,
                    cause if state == "waiting" else None,
                    since,
                )
            )
        return found

    def live(self) -> dict[str, int]:
        return {each.session_id or "": each.pid for each in self.presences()}

    def typed_exits(self) -> dict[str, float]:
        """When each conversation was last left with a command."""
        exits: dict[str, float] = {}
        with contextlib.suppress(OSError), Lines(f"{self.home()}/history.jsonl") as lines:
            for _, record in lines.records(lines.tail_start(4 * MB)):
                if member(record, "display", str).strip() in ("/exit", "/quit", "exit", "quit"):
                    exits[member(record, "sessionId", str)] = (
                        member(record, "timestamp", int) / 1000
                    )
        return exits

    def closing(self, ref: Ref) -> Optional[str]:
        """Of one that was last used in a terminal: `closed`, or `killed` before it could be."""
        with Lines(ref.location) as lines:
            last, blocks = self.ending(lines)
        if last.get("entrypoint") != "cli" or not blocks:
            return None
        note = blocks[0].rfind(b'"cost-state"')
        if note > blocks[0].rfind(b'"parentUuid"'):  # later notes hide when that was
            return None if b"\n" in blocks[0][note:].strip() else "closed"
        return "killed" if client_version(last) >= NOTES_ITS_END else None

    def cut_off(self, refs: list[Ref]) -> dict[str, str]:
        """A shutdown leaves no sign but that several conversations were closed at one time."""
        exits, live, oldest = self.typed_exits(), self.live(), time.time() - REOPEN_DAYS * DAY
        found, closed, killed = {}, [], dict[str, float]()
        for record, lives in self.process_records():
            name, moment = member(record, "sessionId", str), member(record, "updatedAt", int) / 1000
            if not lives and record.get("entrypoint") != "sdk-cli":
                killed[name] = max(killed.get(name, 0), moment)
        for ref in refs:
            moment, how = ref.stamp[MODIFIED] / 1e9, None
            if ref.id in live or max(moment, killed.get(ref.id, 0)) < oldest:
                continue
            with contextlib.suppress(OSError):
                how = self.closing(ref)
            if ref.id in killed and not (how == "closed" and moment > killed[ref.id]):
                found[ref.id] = "killed"
            elif how == "killed" and exits.get(ref.id, 0) < moment - 10:
                found[ref.id] = how
            elif how == "closed" and exits.get(ref.id, 0) < moment - 10:
                closed.append((moment, ref.id))
        closed.sort(reverse=True)
        for moment, _ in closed:
            together = [name for other, name in closed if 0 <= moment - other <= CLOSED_TOGETHER]
            if len(together) > 1 or 0 < boot_time() - moment < 300:
                return {**dict.fromkeys(together, "shut down"), **found}
        return found

    def open_in(self, session_id: Optional[str]) -> Optional[int]:
        return self.live().get(session_id) if session_id else None

    def managed_settings(self) -> list[Json]:
        """Those that overrule all others, the strongest first."""
        folder = MANAGED_FOLDER
        parts = [n for n in list_folder(f"{folder}/managed-settings.d") if n.endswith(".json")]
        paths = [f"{folder}/managed-settings.d/{name}" for name in sorted(parts, reverse=True)]
        paths = [f"{self.home()}/remote-settings.json", *paths, f"{folder}/managed-settings.json"]
        return list(map(peek_json, paths))

    def project_settings(self, folder: str) -> list[Json]:
        if not os.path.isdir(f"{folder}/.claude"):
            return []
        return [peek_json(f"{folder}/.claude/settings{kind}.json") for kind in (".local", "")]

    def worktree_setting(self, root: str, name: str) -> list[str]:
        """Paths inside the repository, from `symlinkDirectories` or `sparsePaths`."""
        own = peek_json(f"{self.home()}/settings.json")
        every = [*self.managed_settings(), *self.project_settings(root), own]
        paths = strings_in([member(each.get("worktree"), name, list) for each in every])
        inside = (os.path.normpath(path) for path in paths if is_os_text(path))
        return list(
            dict.fromkeys(p for p in inside if not p.startswith(("/", "..", "-")) and p != ".")
        )

    def cleanup_days(self, folders: Iterable[str]) -> float:
        """A client sweeps every project by its own project's settings, so the shortest counts."""

        def periods(settings: Iterable[Json]) -> list[float]:
            values = (each.get("cleanupPeriodDays") for each in settings)
            return [days for days in values if isinstance(days, (int, float)) and 0 < days < 1e6]

        own = periods([peek_json(f"{self.home()}/settings.json")]) or [30]
        others = [days for f in folders for days in periods(self.project_settings(f))[:1]]
        return next(iter(periods(self.managed_settings())), min(own + others))


CLAUDE = Claude()


# Client ###########################################################################################

OLDEST_CLIENT = (2, 1, 277)  # older ones count cost in another way, or ignore a pause
REPORT_TOOL = "StructuredOutput"
REPORT_STATUSES = ("complete", "continue", "blocked")
REPORT_SCHEMA = {
    "type": "object",
    "properties": {
        "status": {"type": "string", "enum": REPORT_STATUSES},
        "summary": {"type": "string"},
    },
    "required": ["status", "summary"],
}


class Outcome(NamedTuple):
    """How one call of the client ended."""

    kind: str  # answered, stopped, budget, missing or failed
    text: str = ""  # the report's summary, or the cause
    report: Optional[str] = None  # one of REPORT_STATUSES


def refuse_old_client(version: str) -> None:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    if match and tuple(map(int, match.groups())) < OLDEST_CLIENT:
        needed = ".".join(map(str, OLDEST_CLIENT))
        raise OrcError(
            f"Claude Code {match[0]} is too old to run tasks, which need {needed} or newer. Run"
            " `claude update`. Listing and resuming conversations work as it is."
        )


def check_client_for_tasks() -> None:
    refuse_old_client(program_answer(CLAUDE.executable(), "--version")[1])


def hook_settings(event: str, command: str, **more: Any) -> list[str]:
    # Without the explicit false, a project's `disableAllHooks` would silently turn ours off.
    hooks = {event: [{"hooks": [{"type": "command", "command": command}]}]}
    return ["--settings", json.dumps({"disableAllHooks": False, "hooks": hooks, **more})]


def task_flags(task: Task) -> list[str]:
    """A resume restores none of these. Without a name, leaving the client deletes a worktree."""
    flags = ["--name", f"{task.id} {task.phase}: {clip(one_line(task.title), 60)}"]
    flags += ["--permission-mode", task.permission_mode]
    flags += ["--model", task.model] if task.model else []
    return flags + (["--allowedTools", ",".join(task.allow)] if task.allow else [])


def headless_flags(task: Task, stop_file: str, resuming: bool) -> list[str]:
    import shlex

    flags = ["-p", "--output-format", "stream-json", "--verbose"]
    if task.session_id:
        flags += (
            CLAUDE.resume_words(task.session_id) if resuming else ["--session-id", task.session_id]
        )
    else:
        flags.append("--continue")
    if task.awaits_worktree and task.worktree:
        flags += ["--worktree", task.worktree]
    if task.budget:  # the client counts it for each process
        flags += ["--max-budget-usd", f"{max(task.budget_left, 1e-6):f}"]
    stop = f"""if [ -e {shlex.quote(stop_file)} ]; then echo '{{"continue":false}}'; fi"""
    flags += hook_settings("PostToolBatch", stop, worktree={"baseRef": "head"})
    flags += ["--json-schema", json.dumps(REPORT_SCHEMA), "--disallowedTools", "EnterWorktree"]
    return flags + task_flags(task)


def interactive_flags(task: Task, starts_file: str) -> list[str]:
    """The client reports each conversation that it enters in `starts_file`."""
    import shlex

    hook = hook_settings("SessionStart", f"(cat; echo) >> {shlex.quote(starts_file)}")
    told = ["--append-system-prompt", task.undone] if task.undone else []
    return [*CLAUDE.resume_words(task.session_id or ""), *hook, *told, *task_flags(task)]


def cleared_into(starts_file: str) -> list[str]:
    """The conversations that `/clear` began, in order."""
    records = file_records(starts_file) if os.path.exists(starts_file) else ()
    cleared = (record for record in records if record.get("source") == "clear")
    return list(filter(UUID.match, (member(record, "session_id", str) for record in cleared)))


def without_mentions(prompt: str, directory: str) -> str:
    """The client attaches the file that an `@path` names, unasked. A backslash stops that."""

    def escape(match: "re.Match[str]") -> str:
        name = os.path.expanduser(match[1].replace("\0", "").strip('"').partition("#")[0])
        names = filter(None, (name, re.sub(r"\W+$", "", name[:4096])))
        exists = any(os.path.lexists(os.path.join(directory, each)) for each in names)
        return "\\" + match[0] if exists else match[0]

    return re.sub(r'(?<![^\s。、？！])@("[^"\n]+"|\S+)', escape, prompt)


def started_conversation(message: Json) -> Optional[tuple[str, str]]:
    """The conversation id and the folder that an init message reports."""
    if (message.get("type"), message.get("subtype")) != ("system", "init"):
        return None
    session_id = member(message, "session_id", str)
    if not UUID.match(session_id):
        raise OrcError("Claude Code reported no usable conversation id. Check its version.")
    return session_id, absolute_path(member(message, "cwd", str)) or ""


def limit_reset(message: Json) -> Optional[float]:
    """When the usage limit that this message announces ends."""
    info = member(message, "rate_limit_info", dict)
    rejected = info.get("status") == "rejected" and not info.get("isUsingOverage")
    moment = member(message, "usage_limit", dict).get("resets_at")
    moment = info.get("resetsAt") if rejected else moment
    return moment if isinstance(moment, (int, float)) and 0 < moment < 1e11 else None


def retry_notice(message: Json) -> Optional[tuple[int, str]]:
    """The attempt's number and a line about it."""
    if (message.get("type"), message.get("subtype")) != ("system", "api_retry"):
        return None
    attempt, delay = member(message, "attempt", int), message.get("retry_delay_ms")
    seconds = f" in {delay / 1000:.0f} s" if isinstance(delay, (int, float)) and delay < 1e9 else ""
    cause = f"{message.get('error_status') or 'no connection'} {message.get('error') or ''}".strip()
    return attempt, f"API error ({cause}); retry {attempt}/{message.get('max_retries')}{seconds}"


def fallback_notice(message: Json) -> str:
    return member(message, "content", str) if message.get("subtype") == "model_fallback" else ""


def permitting_rules(tool: str, arguments: Any) -> list[str]:
    """The narrowest `--allow` rules that would permit a call."""
    path = member(arguments, "file_path", str)
    if tool in ("Read", "Write", "Edit") and re.fullmatch(r"/[\w./@+-]+", path):
        return [f"{'Read' if tool == 'Read' else 'Edit'}(/{path})"]
    command = member(arguments, "command", str)
    # With these, the client judges more than each command's first words.
    if tool != "Bash" or re.search(r"[$`<>\n]", command.replace("2>&1", "")):
        return [tool] if re.fullmatch(r"[A-Z]\w*|mcp__[\w-]*", tool) else []
    rules = []
    unquoted = re.sub(r""""[^"]*"|'[^']*'""", "_", command.replace("2>&1", ""))
    for words in filter(None, map(str.split, re.split(r"[;|&]+", unquoted))):
        if not re.fullmatch(r"[\w./+-]+", words[0]) or words[0] in ("for", "if", "while"):
            return ["Bash"]
        has_verb = words[0] in ("git", "npm", "cargo", "go", "docker") and len(words) > 1
        start = " ".join(words[:2]) if has_verb and words[1].isalpha() else words[0]
        rules.append(f"Bash({start}:*)")
    # After a `cd`, the client takes no narrow rule for git or for a command that writes files.
    guarded = r"Bash\((git|tee|touch|mkdir|rmdir|rm|mv|cp|sed)\b"
    if "Bash(cd:*)" in rules and any(re.match(guarded, rule) for rule in rules):
        return ["Bash"]
    return list(dict.fromkeys(rules)) or ["Bash"]


def denied_calls(result: Json) -> list[tuple[str, list[str]]]:
    """Each denied call in words, with the rules that would permit it."""
    denials = member(result, "permission_denials", list)
    calls = [(member(each, "tool_name", str), member(each, "tool_input", dict)) for each in denials]
    return [(f"{tool} {gist(given)[:300]}", permitting_rules(tool, given)) for tool, given in calls]


def total_cost(result: Json) -> float:
    cost = result.get("total_cost_usd")
    return float(cost) if isinstance(cost, (int, float)) and 0 < cost < 1e9 else 0.0


def judge(result: Json, exit_status: int, errors: str) -> Outcome:
    """Neither the exit status nor `subtype` tells how a call ended; `terminal_reason` does."""
    reason = result.get("terminal_reason")
    said = member(result, "result", str) or " ".join(strings_in(result.get("errors"))) or errors
    if not result:
        how = f"signal {-exit_status}" if exit_status < 0 else f"exit status {exit_status}"
        cause = f": {errors}" if errors else "."
        return Outcome("failed", f"Claude Code ended with {how}{cause}")
    if result.get("startup_failure_reason") == "resume_target_not_found":
        return Outcome("missing", said)
    if reason in ("hook_stopped", "aborted_tools", "aborted_streaming"):
        return Outcome("stopped")
    if reason == "budget_exhausted":
        return Outcome("budget")
    if result.get("is_error") and reason != "max_turns":
        signed_out = result.get("api_error_status") == 401 or "/login" in said
        advice = "\nSign in with `claude auth login`, or check the API key." if signed_out else ""
        return Outcome("failed", (said or f"Claude Code stopped: {reason}") + advice)
    report = result.get("structured_output")
    status = member(report, "status", str)
    if status in REPORT_STATUSES:
        return Outcome("answered", member(report, "summary", str), status)
    return Outcome("answered", member(result, "result", str))


class Client:
    """One headless Claude Code process, which holds `lease_path` for as long as it lives."""

    def __init__(self, flags: list[str], directory: str, lease_path: str, queued: bool) -> None:
        import subprocess

        # In the background a subagent or a command would outlive a pause.
        env = {**os.environ, "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1", "PWD": directory}
        if queued:  # only with this does the client say when a usage limit resets
            env["CLAUDE_CODE_RETRY_WATCHDOG"] = "1"
        remove_file(lease_path)  # a daemon that an earlier tool left may still hold the old one
        lease = wait_until(lambda: try_lock(lease_path), 5)
        if lease is None:
            raise OrcError(f"another process keeps {lease_path} locked. Try again.", "busy")
        self.errors_path = os.path.join(os.path.dirname(lease_path), "client.log")
        try:
            with open(os.open(self.errors_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as errors:
                errors.truncate()
                self.process = subprocess.Popen(
                    [CLAUDE.executable(), *flags],
                    cwd=directory,
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                    pass_fds=[lease],
                    start_new_session=True,  # Ctrl+C must reach us alone
                )
            # Before the prompt is sent: a client whose pid was never recorded has nothing to do.
            label_lock(lease, pid=self.process.pid, start=process_start(self.process.pid))
        finally:
            os.close(lease)
        self.stopped_at: Optional[float] = None

    def messages(self, prompt: str) -> Iterator[Json]:
        """Its stream until it exits, with an empty message at least every tenth of a second."""
        import select

        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        os.set_blocking(stdin.fileno(), False)
        unsent, line = prompt.encode(errors="replace"), bytearray()
        while True:
            ended = self.process.poll() is not None  # a tool it left may keep the pipe open
            ready = select.select([stdout], [stdin] if unsent else [], [], 0 if ended else 0.1)
            if ready[1]:
                try:
                    unsent = unsent[os.write(stdin.fileno(), unsent) :]
                except BlockingIOError:  # macOS can call a full pipe writable
                    time.sleep(0.002)
                except BrokenPipeError:
                    unsent = b""
                if not unsent:
                    stdin.close()
            data = os.read(stdout.fileno(), 64 * KB) if ready[0] else b""
            *whole, rest = data.split(b"\n")
            for piece in whole:
                yield parse_record(bytes(line + piece))
                line.clear()
            if len(line) < LINE_LIMIT:
                line += rest
            if ended and not data:
                yield parse_record(bytes(line))
                return
            if ready[0] and not data:
                time.sleep(0.002)  # it has closed its output and is about to exit
            yield {}

    def stop(self) -> None:
        """The hard stop. It kills the running tool, and leaves the conversation resumable."""
        if self.process.poll() is not None:
            return
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            signal_group(self.process.pid, "SIGTERM")
        elif time.monotonic() > self.stopped_at + 5:
            signal_group(self.process.pid, "SIGKILL")

    def close(self) -> tuple[int, str]:
        """Its exit status and the end of its error output."""
        while self.process.poll() is None:
            self.stop()
            time.sleep(0.02)
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()
        with open(self.errors_path, "rb") as file:
            file.seek(max(os.path.getsize(self.errors_path) - 2000, 0))
            return self.process.returncode, file.read().decode(errors="replace").strip()


# Codex ############################################################################################


class Codex(Agent):
    name, label, appends, variables = "codex", "Codex", True, ("CODEX_HOME",)
    depth = 4
    STATES: ClassVar[Json] = {
        "task_started": "working",
        "task_complete": "idle",
        "turn_aborted": "idle",
    }
    UNSPOKEN = (
        rb'\{"timestamp":"[^"]*",(?:"ordinal":\d+,)?"type":"(?:turn_context|world_state|token_usage'
        rb'|response_item","payload":\{"type":"(?!message)|event_msg","payload":\{"type":"token_count)'
    )

    def home(self) -> str:
        return home_folder("CODEX_HOME", "~/.codex")

    def root(self) -> str:
        return f"{self.home()}/sessions"

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        """Without -C it works in the folder that it has stored, whoever calls it."""
        ref = self.find(session_id)
        summary = ref and self.summary(ref)
        moved = ["-C", directory] if summary and summary.directory != directory else []
        return ["fork" if fork else "resume", session_id, *moved]

    def scan(self, root: str, problems: list[str]) -> Iterator[Ref]:
        names, index = {}, f"{self.home()}/session_index.jsonl"
        with contextlib.suppress(OSError):
            names = {
                member(r, "id", str): member(r, "thread_name", str) for r in file_records(index)
            }
        for folder, _, _ in os.walk(root):
            files = stamped_files(folder, problems, rf"rollout-.*{UUID_PATTERN}\.jsonl")
            for name, stamp in files.items():
                session_id = name[-42:-6]
                yield Ref("codex", session_id, f"{folder}/{name}", (*stamp, names.get(session_id)))

    def summary(self, ref: Ref, thorough: bool = False) -> Optional[Summary]:
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            head = next((record for _, record in lines.records() if record), {})
            blocks = list(itertools.islice(lines.backward(), 4))
        meta, prompt = member(head, "payload", dict), opening_words(self.turns(ref, 0, "speech"))
        if not prompt or "subagent" in member(meta, "source", dict):
            return None
        context = member(last_note(blocks, "turn_context"), "payload", dict)
        records = (
            parse_record(line) for block in blocks for line in lines_with(b'"timestamp"', block)
        )
        modified, branch = ref.stamp[MODIFIED] / 1e9, member(meta.get("git"), "branch", str)
        return Summary(
            ref.id,
            absolute_path(member(context, "cwd", str) or member(meta, "cwd", str)),
            None,
            branch if branch and is_os_text(branch) else None,
            next(iter(ref.stamp[4:]), None) or None,
            prompt,
            sortable_time(meta.get("timestamp"), modified),
            sortable_time(next(filter(None, records), {}).get("timestamp"), modified),
        )

    def presence(self, pid: int, words: list[str], paths: list[str]) -> Presence:
        """It keeps its conversation's file open, and notes there when a turn begins and ends."""
        found, root = super().presence(pid, words, paths), os.path.realpath(self.root())
        for path in (p for p in paths if is_within(p, root) and UUID.match(p[-42:-6])):
            with contextlib.suppress(OSError), Lines(path) as lines:
                blocks = itertools.islice(lines.backward(), 32)
                for line in (
                    each for block in blocks for each in lines_with(b'"event_msg"', block)
                ):
                    record = parse_record(line)
                    state = self.STATES.get(member(record.get("payload"), "type", str))
                    if state:
                        since = sortable_time(record.get("timestamp"))
                        return found._replace(session_id=path[-42:-6], state=state, since=since)
        return found

    def turn_of(self, record: Json) -> Optional[Turn]:
        """A prompt is read from its event, since the model's copy has the client's own text too."""
        payload = member(record, "payload", dict)
        kind, call = payload.get("type"), member(payload, "call_id", str)

        def text(holder: Any, key: str = "content") -> str:
            parts = (member(part, "text", str) for part in member(holder, key, list))
            return member(holder, key, str) or "\n".join(filter(None, parts))

        if record.get("type") == "compacted":
            return Turn("summary", text(payload, "message"))
        if kind == "user_message":
            return Turn("prompt", text(payload, "message"))
        if kind == "item_completed" and member(payload.get("item"), "type", str) == "UserMessage":
            return Turn("prompt", text(payload["item"]))
        if kind == "thread_rolled_back":
            return Turn("rewind", "", arguments=member(payload, "num_turns", int))
        if kind == "message" and payload.get("role") == "assistant":
            return Turn("reply", text(payload))
        if kind == "reasoning":
            return Turn("thinking", text(payload, "summary"))
        if kind in ("function_call", "custom_tool_call"):
            given = text(payload, "arguments") or text(payload, "input")
            return tool_turn(
                member(payload, "name", str), record_at(given, 0) or {"input": given}, call
            )
        if kind in ("function_call_output", "custom_tool_call_output"):
            output = text(payload, "output")
            failed = bool(
                re.search(r"(?m)^(Process exited with code|Exit code:) [1-9]", output[:400])
            )
            return Turn("result", output, failed=failed, call=call)
        return None

    def read(self, ref: Ref, start: int, depth: Depth) -> Iterator[Turn]:
        unspoken = re.compile(self.UNSPOKEN).match
        skip = (lambda *line: bool(unspoken(*line))) if depth == "speech" else None
        with Lines(ref.location, ref.stamp[SIZE]) as lines:
            for at, record in lines.records(start, skip):
                turn = self.turn_of(record)
                if turn and (turn.text or turn.kind != "prompt"):
                    yield turn._replace(time=member(record, "timestamp", str), at=at)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        prompts: list[int] = []
        rewound = []
        for turn in self.read(ref, 0, "speech") if depth == "log" and not start else ():
            if turn.kind == "prompt":
                prompts.append(turn.at)
            elif turn.kind == "rewind" and turn.arguments > 0 and prompts:
                rewound.append(range(prompts[-turn.arguments :][0], turn.at))
                del prompts[-turn.arguments :]
        for turn in self.read(ref, start, depth):
            if turn.kind != "rewind":
                yield turn._replace(abandoned=any(turn.at in each for each in rewound))

    def relocated(self, record: Json, directory: str) -> Optional[Json]:
        def moved(holder: Json) -> Json:
            inner = {
                key: moved(holder[key])
                for key in ("payload", "thread_settings")
                if member(holder, key, dict)
            }
            return {**holder, **inner, **({"cwd": directory} if "cwd" in holder else {})}

        return moved(record)

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        digits = f"{time.time_ns() // 10**6:012x}"
        name = f"{digits[:8]}-{digits[8:]}-7{new_conversation_id()[15:]}"
        now = timestamp(precise=True)
        meta = {"id": name, "timestamp": now, "cwd": directory, "originator": "orc"}
        payloads: list[tuple[str, Json]] = [
            ("session_meta", {**meta, "cli_version": "0.0.0", "source": "cli"})
        ]
        for role, text in messages:
            part, event = (
                ("input_text", "user_message")
                if role == "user"
                else ("output_text", "agent_message")
            )
            item = {"type": "message", "role": role, "content": [{"type": part, "text": text}]}
            payloads += [("response_item", item), ("event_msg", {"type": event, "message": text})]
        path = f"{self.root()}/{time.strftime('%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S')}-{name}.jsonl"
        write_records(path, ({"timestamp": now, "type": t, "payload": p} for t, p in payloads))
        with open(f"{self.home()}/session_index.jsonl", "ab") as index:
            index.write(as_line({"id": name, "thread_name": title, "updated_at": now}) + b"\n")
        return name


# Gemini ###########################################################################################


class Gemini(Agent):
    name, label, movable, variables = "gemini", "Gemini", False, ("GEMINI_CLI_HOME",)
    depth = 3

    def root(self) -> str:
        return f"{home_folder('GEMINI_CLI_HOME', '~')}/.gemini/tmp"

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        return ["--resume", session_id]

    def marker(self, path: str) -> str:
        """The file that names the folder of a conversation's project. Old versions have none."""
        return f"{os.path.dirname(os.path.dirname(path))}/.project_root"

    def side_files(self, path: str) -> list[str]:
        return list(filter(os.path.isfile, [self.marker(path)]))

    def scan(self, root: str, problems: list[str]) -> Iterator[Ref]:
        for project in list_folder(root):
            folder = f"{root}/{project}/chats"
            files = stamped_files(folder, problems, r"session-.*-\w{8}\.jsonl?")
            marker = stamp_of(f"{root}/{project}/.project_root") if files else None
            for name, stamp in files.items():
                if f"{name}l" not in files:  # a newer client goes on in a file of its own
                    start = name.rpartition(".")[0][-8:]
                    yield Ref("gemini", start, f"{folder}/{name}", (*stamp, marker))

    def replayed(self, ref: Ref) -> tuple[Json, list[Json]]:
        """What it says of itself, and its messages as they last were. Lines edit earlier ones."""
        records: Iterable[Json] = file_records(ref.location)
        if ref.location.endswith((".json", f".json{LINK}")):
            records = [read_json(ref.location, LINE_LIMIT)]
        facts: Json = {}
        messages: dict[str, Json] = {}
        for record in records:
            patch, changes = member(record, "$patch", dict), member(record, "$set", dict)
            if member(record, "$rewindTo", str) in messages:
                for name in list(messages)[list(messages).index(record["$rewindTo"]) :]:
                    messages[name]["abandoned"] = True
            elif patch:
                self.apply_patch(messages, patch)
            elif member(record, "id", str):
                messages[record["id"]] = record
            else:
                facts.update(changes or record)
            if "messages" in facts:
                listed = [m for m in member(facts, "messages", list) if isinstance(m, dict)]
                for message in messages.values():
                    message["abandoned"] = True
                messages.update({member(m, "id", str) or str(n): m for n, m in enumerate(listed)})
                del facts["messages"]
        return facts, list(messages.values())

    def apply_patch(self, messages: dict[str, Json], patch: Json) -> None:
        for update in (patch, *member(patch, "updates", list)):
            message = messages.get(member(update, "id", str), {})
            if message and "content" in update:
                message["content"] = update["content"]
            calls = {member(c, "id", str): c for c in member(message, "toolCalls", list)}
            for call in member(update, "toolCalls", list):
                if member(call, "id", str) and call["id"] in calls:
                    calls[call["id"]].update(call)
        for name in strings_in(patch.get("removeIds")):
            messages.get(name, {})["abandoned"] = True

    def message_turns(self, message: Json) -> Iterator[Turn]:
        shown = "displayContent" if message.get("displayContent") else "content"  # without @files
        parts = [p for p in member(message, shown, list) if not member(p, "thought", bool)]
        texts = [member(message, shown, str), *(member(part, "text", str) for part in parts)]
        text = "\n".join(
            each for each in texts if each and not each.startswith("<session_context>")
        )
        kinds = {"user": "prompt", "gemini": "reply", "error": "error"}
        for thought in member(message, "thoughts", list):
            yield Turn(
                "thinking", "\n".join(member(thought, k, str) for k in ("subject", "description"))
            )
        if text.startswith("<state_snapshot>"):
            yield Turn("summary", text)
        elif text.strip() and member(message, "type", str) in kinds:
            yield Turn(kinds[message["type"]], text.strip())
        for call in member(message, "toolCalls", list):
            name = member(call, "id", str)
            yield tool_turn(member(call, "name", str), member(call, "args", dict), name)
            answers = (
                member(part, "functionResponse", dict) for part in member(call, "result", list)
            )
            output = "\n".join(strings_in([answer.get("response") for answer in answers]))
            yield Turn("result", output, failed=member(call, "status", str) == "error", call=name)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        pairs = ((m, turn) for m in self.replayed(ref)[1] for turn in self.message_turns(m))
        for at, (message, turn) in itertools.islice(enumerate(pairs), start, None):
            moment, abandoned = member(message, "timestamp", str), "abandoned" in message
            yield turn._replace(time=moment, at=at, abandoned=abandoned)

    def summary(self, ref: Ref, thorough: bool = False) -> Optional[Summary]:
        facts, messages = self.replayed(ref)
        prompt = opening_words(turn for message in messages for turn in self.message_turns(message))
        session_id, modified = member(facts, "sessionId", str), ref.stamp[MODIFIED] / 1e9
        if not prompt or not UUID.match(session_id) or facts.get("kind") == "subagent":
            return None
        directory = ""
        with contextlib.suppress(FileNotFoundError):
            directory = read_text(self.marker(ref.location), 8 * KB).strip()
        return Summary(
            session_id,
            absolute_path(directory),
            None,
            None,
            None,
            member(facts, "summary", str)[:1000] or prompt,
            sortable_time(facts.get("startTime"), modified),
            sortable_time(facts.get("lastUpdated"), modified),
        )

    def project_hash(self, directory: str) -> str:
        import hashlib

        return hashlib.sha256(os.fsencode(directory)).hexdigest()

    def home_path(self, name: str, directory: Optional[str]) -> str:
        """In the client's folder for that project. It adopts one that names the project."""
        if not directory:
            return super().home_path(name, directory)
        own = member(peek_json(f"{os.path.dirname(self.root())}/projects.json"), "projects", dict)
        project = member(own, directory, str)
        project = project if re.fullmatch(r"[\w-]+", project) else self.project_hash(directory)
        path = f"{self.root()}/{project}/chats/{os.path.basename(name)}"
        make_private_folder(os.path.dirname(path))
        if not os.path.exists(self.marker(path)):
            write_atomic(self.marker(path), os.fsencode(directory))
        return path

    def relocated(self, record: Json, directory: str) -> Optional[Json]:
        return (
            {**record, "projectHash": self.project_hash(directory)}
            if "projectHash" in record
            else record
        )

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        """In the older format, which every version reads."""
        name, now, stored = new_conversation_id(), timestamp(precise=True), []
        for role, text in messages:
            if role == "user" and text.lstrip().startswith(("/", "?")):  # it would pass them over
                text = f"> {text}"
            kind = "user" if role == "user" else "gemini"
            stored.append(
                {"id": new_conversation_id(), "timestamp": now, "type": kind, "content": text}
            )
        head = {"sessionId": name, "projectHash": self.project_hash(directory), "summary": title}
        path = self.home_path(f"session-{now[:16].replace(':', '-')}-{name[:8]}.json", directory)
        write_records(path, [{**head, "startTime": now, "lastUpdated": now, "messages": stored}])
        return name

    def folder_of(self, ref: Ref, folders: Callable[[], Iterable[str]]) -> Optional[str]:
        """Up to 0.25 a project is known only by the hash of its folder's path."""
        wanted = os.path.basename(os.path.dirname(self.marker(ref.location)))
        own = member(peek_json(f"{os.path.dirname(self.root())}/projects.json"), "projects", dict)
        known = filter(absolute_path, itertools.chain(folders(), own))
        return next((folder for folder in known if self.project_hash(folder) == wanted), None)


# OpenCode #########################################################################################

OPENCODE_ID = re.compile(r"ses_\w+\Z", re.ASCII)


def repair_command() -> Optional[list[str]]:
    """How to run opencode_repair.py, if it is here."""
    beside = [os.path.dirname(SCRIPT), os.path.dirname(sys.argv[0]) or "/"]
    launcher = f"{os.path.dirname(beside[0])}/opencode-repair"
    if os.path.basename(beside[0]) == INSTALLED and os.path.isfile(launcher):
        return [launcher]
    for folder in [*beside, *filter(os.path.isabs, os.get_exec_path())]:
        if os.path.isfile(f"{folder}/opencode_repair.py"):
            return [sys.executable, f"{folder}/opencode_repair.py"]
    installed = find_program("opencode-repair")
    return [installed] if installed else None


def required_repair_command() -> list[str]:
    command = repair_command()
    if not command:
        advice = "It comes with orc.py: put it beside that, or on PATH."
        raise OrcError(f"this needs opencode_repair.py. {advice}")
    return command


def run_repair_script(*words: str) -> str:
    status, answer, errors = program_answer(*required_repair_command(), *words, seconds=None)
    if status not in (0, 3):
        raise OrcError(errors or "opencode_repair.py failed")
    return answer


class OpenCode(Agent):
    """A location is the folder of JSON files, or a database with `#` and its table of sessions."""

    name = kind = "opencode"
    label, has_files, variables = "OpenCode", False, ("OPENCODE_DB",)
    # For each table of sessions: what tells that one has changed, without reading its parts.
    CHANGES: ClassVar[dict[str, str]] = {
        "session_v2": "SELECT count(*) || ' ' || total(time_updated) FROM session_message",
        "session": "SELECT count(*) || ' ' || total(time_updated) || ' ' ||"
        " (SELECT count(*) || max(rowid) FROM part WHERE session_id = s.id) FROM message",
    }

    def root(self) -> str:
        return user_folder("XDG_DATA_HOME", "~/.local/share", "opencode")

    def resume_words(self, session_id: str, directory: str, fork: bool) -> list[str]:
        return ["--session", session_id]

    def databases(self) -> list[str]:
        """The one that the client reads comes first."""
        root = self.root()
        channels = stamped_files(root, [], r"opencode-.+\.db")
        names = [os.environ.get("OPENCODE_DB", ""), "opencode.db"]
        names += sorted(channels, key=lambda name: -channels[name][MODIFIED])
        return list(dict.fromkeys(filter(os.path.isfile, (os.path.join(root, n) for n in names))))

    def session_files(self) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
        storage = f"{self.root()}/storage"
        for project in list_folder(f"{storage}/session"):
            for name, stamp in stamped_files(
                f"{storage}/session/{project}", [], r"ses_\w+\.json"
            ).items():
                messages = f"{storage}/message/{name[:-5]}"
                last = stamp_of(f"{messages}/{max(list_folder(messages), default='')}")
                yield (
                    name[:-5],
                    f"{storage}/session/{project}/{name}",
                    (*stamp, stamp_of(messages), last),
                )

    def store_stamp(self) -> Any:
        files = [(stamp_of(path), stamp_of(f"{path}-wal")) for path in self.databases()]
        older = sorted(self.session_files())
        return (files, zlib.crc32(repr(older).encode())) if files or older else None

    def scan(self, root: str, problems: list[str]) -> Iterator[Ref]:
        found: dict[str, Ref] = {}
        for path in self.databases():
            try:
                tables = query_foreign(path, ["SELECT name FROM sqlite_master"])[0]
                for table in (name for name in self.CHANGES if (name,) in tables):
                    changes = f"{self.CHANGES[table]} WHERE session_id = s.id"
                    columns = "id, title, directory, time_created, time_updated"
                    sql = f"SELECT {columns}, ({changes}) FROM {table} s WHERE parent_id IS NULL"
                    for name, *stamp in query_foreign(path, [sql])[0]:
                        found.setdefault(
                            name, Ref("opencode", name, f"{path}#{table}", tuple(stamp))
                        )
            except OrcError as error:
                problems.append(str(error))
        for name, path, stamp in sorted(self.session_files(), key=lambda file: -file[2][MODIFIED]):
            found.setdefault(name, Ref("opencode", name, path, stamp))
        return (ref for name, ref in found.items() if OPENCODE_ID.match(str(name)))

    def summary(self, ref: Ref, thorough: bool = False) -> Optional[Summary]:
        if ref.location.endswith(".json"):
            data = peek_json(ref.location)
            if data.get("parentID"):
                return None
            times = member(data, "time", dict)
            facts = [
                data.get("title"),
                data.get("directory"),
                times.get("created"),
                times.get("updated"),
            ]
        else:
            facts = list(ref.stamp[:4])
        title, directory = (each if isinstance(each, str) else "" for each in facts[:2])
        moments = (min(max(each, 0), 1e14) if isinstance(each, int) else 0 for each in facts[2:])
        created, updated = (timestamp(each / 1000, precise=True) for each in moments)
        name = title[:1000] or opening_words(self.turns(ref)) or ref.id
        return Summary(ref.id, absolute_path(directory), None, None, None, name, created, updated)

    def messages(self, ref: Ref) -> list[tuple[Json, list[Json]]]:
        """Each message of a session in the client's order, with its id, its role and its parts."""
        if ref.location.endswith(".json"):
            storage = ref.location.rsplit("/", 3)[0]

            def read(folder: str) -> list[Json]:
                names = sorted(list_folder(f"{storage}/{folder}"))
                return [
                    {**peek_json(f"{storage}/{folder}/{n}", LINE_LIMIT), "id": n[:-5]}
                    for n in names
                ]

            found = [(each, read(f"part/{each['id']}")) for each in read(f"message/{ref.id}")]
            return sorted(found, key=lambda pair: member(pair[0].get("time"), "created", int))
        path, _, table = ref.location.rpartition("#")
        own = f"WHERE session_id = ? AND length(CAST(data AS BLOB)) < {LINE_LIMIT} ORDER BY"
        if table == "session":
            heads = f"SELECT id, NULL, data FROM message {own} time_created, id"
            pieces = f"SELECT message_id, data FROM part {own} id"
        else:
            heads = f"SELECT id, type, data FROM session_message {own} seq"
            pieces = f"SELECT message_id, data FROM session_part {own} ordinal"
        rows, part_rows = query_foreign(path, [heads, ref.id], [pieces, ref.id])
        parts: dict[str, list[Json]] = {}
        for name, data in part_rows:
            parts.setdefault(name, []).append(record_at(str(data), 0))
        messages = [
            {"role": role, **record_at(str(data), 0), "id": name} for name, role, data in rows
        ]
        return [(each, parts.get(each["id"]) or member(each, "content", list)) for each in messages]

    def message_turns(self, message: Json, parts: list[Json]) -> Iterator[Turn]:
        role = message.get("role")
        if role == "compaction":
            yield Turn("summary", member(message, "summary", str))
        elif role == "shell":
            yield Turn("command", member(message, "command", str))
        elif role == "user" and member(message, "text", str):
            yield Turn("prompt", message["text"])
        spoken = "prompt" if role == "user" else "reply"
        for part in parts:
            kind, text = member(part, "type", str), member(part, "text", str)
            state = member(part, "state", dict)
            if kind == "text" and text.strip() and not part.get("synthetic"):
                yield Turn("summary" if message.get("summary") is True else spoken, text)
            elif kind == "reasoning":
                yield Turn("thinking", text)
            elif kind == "tool":
                call = member(part, "callID", str) or member(part, "id", str)
                name = member(part, "tool", str) or member(part, "name", str)
                texts = [member(entry, "text", str) for entry in member(state, "content", list)]
                error = member(state, "error", str) or member(state.get("error"), "message", str)
                output = "\n".join(filter(None, [error, member(state, "output", str), *texts]))
                yield tool_turn(name, state.get("input"), call)
                yield Turn("result", output, failed=state.get("status") == "error", call=call)
        failure = member(message, "error", dict)
        words = member(failure, "message", str) or member(failure.get("data"), "message", str)
        if words and role == "assistant":
            yield Turn("error", words)

    def turns(self, ref: Ref, start: int = 0, depth: Depth = "log") -> Iterator[Turn]:
        pairs = (
            (m, turn) for m, parts in self.messages(ref) for turn in self.message_turns(m, parts)
        )
        for at, (message, turn) in itertools.islice(enumerate(pairs), start, None):
            moment = min(max(member(message.get("time"), "created", int), 0), 10**14)
            yield turn._replace(time=timestamp(moment / 1000, precise=True), at=at)

    def health(self, refs: list[Ref], folders: Sequence[str]) -> Checkup:
        def run() -> dict[str, tuple[str, str]]:
            if not repair_command():
                problem = "opencode_repair.py is neither beside orc nor on PATH"
                return {ref.id: ("not_examined", problem) for ref in refs}
            answer = run_repair_script("--list", "--json", *(f"--under={each}" for each in folders))
            rows = member(record_at(f'{{"rows": {answer}}}', 0), "rows", list)
            return {r["id"]: (member(r, "health", str), member(r, "problem", str)) for r in rows}

        command = repair_command()
        return Checkup((self.store_stamp(), command and stamp_of(command[-1])), run)

    def prepare(self, session_id: str) -> None:
        """OpenCode 2 begins a blank session under an id that it does not find."""
        ref = self.find(session_id)
        if not ref:
            raise OrcError(f"OpenCode no longer has {session_id}. Pick another session.", "missing")
        if ref.location.endswith("#session_v2") or not find_program(self.name):
            return
        path, _, table = ref.location.rpartition("#")
        # It carries over what a database of OpenCode 1 has, but only when it first opens that.
        upgraded = "SELECT 1 FROM sqlite_master WHERE name = 'session_v2'"
        if table == "session" and not query_foreign(path, [upgraded])[0]:
            return
        if self.is_second():
            advice = "Start OpenCode once if it is new here, then import it with opencode_repair.py"
            raise OrcError(f"OpenCode 2 does not have {session_id}. {advice} --repair {session_id}")

    def move(self, session_id: str, directory: str) -> None:
        run_repair_script("--repair", session_id, "--directory", directory)

    def is_second(self) -> bool:
        """Whether the installed client is OpenCode 2."""
        return program_answer(self.executable(), "--version")[1].startswith("opencode v")

    def ask(self, directory: str, *words: str) -> str:
        """Its output goes to a file, since into a pipe it is cut short."""
        import subprocess
        import tempfile

        with tempfile.TemporaryFile() as output:
            done = subprocess.run(
                [self.executable(), *words],
                cwd=directory,
                env={**os.environ, "PWD": directory},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                check=False,
            )
            output.seek(0)
            answer = output.read().decode(errors="replace")
        if done.returncode:
            said = one_line(done.stderr.decode(errors="replace") or answer)[-500:]
            raise OrcError(f"`opencode {words[0]}` failed: {said}")
        return answer

    def export(self, session_id: str, directory: str) -> Json:
        words = ["session", "export", "--standalone"] if self.is_second() else ["export"]
        answer = self.ask(directory, *words, session_id)
        document = record_at(answer.strip(), max(answer.strip().find("{"), 0))
        if member(document.get("info"), "id", str) != session_id:
            raise OrcError(
                f"OpenCode did not export {session_id}. Try `opencode {words[0]}` itself."
            )
        return document

    def exported_turns(self, document: Json) -> Iterator[Turn]:
        for each in (m for m in member(document, "messages", list) if isinstance(m, dict)):
            message = member(each, "info", dict) or {**each, "role": each.get("type")}
            yield from self.message_turns(
                message, member(each, "parts", list) or member(each, "content", list)
            )

    def refuse_other_generation(self, document: Json) -> None:
        is_second = "location" in member(document, "info", dict)
        if is_second != self.is_second():
            advice = "Install the same one here, or hand it to another agent there and export that."
            raise OrcError(
                f"OpenCode {1 + is_second} made this, and the other one is here. {advice}"
            )

    def load(self, document: Json, directory: str) -> None:
        """Through the client's own import. Permissions that it came with are left out."""
        import tempfile

        dropped = ("permission", "permissions", "share", "parentID", "workspaceID")
        info = {k: v for k, v in member(document, "info", dict).items() if k not in dropped}
        info.update({"directory": directory} if "directory" in info else {})
        words = ["session", "import", "--standalone"] if "location" in info else ["import"]
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            file.write(as_line({**document, "info": info}))
            file.flush()
            answer = self.ask(directory, *words, file.name)
        ref = self.find(info["id"])
        summary = ref and self.summary(ref)
        if not summary:
            raise OrcError(f"OpenCode did not take the session in: {one_line(answer)[:300]}")
        if summary.directory != directory:
            self.move(info["id"], directory)

    def default_model(self, directory: str) -> Json:
        """OpenCode 1 goes on with the model of the last prompt, so that has to be a real one."""
        state = peek_json(
            f"{user_folder('XDG_STATE_HOME', '~/.local/state', 'opencode')}/model.json"
        )
        recent = next(iter(member(state, "recent", list)), None)
        name = member(record_at(self.ask(directory, "debug", "config").strip(), 0), "model", str)
        if not name and member(recent, "modelID", str):
            name = f"{member(recent, 'providerID', str)}/{member(recent, 'modelID', str)}"
        provider, _, model = (name or self.ask(directory, "models").partition("\n")[0]).partition(
            "/"
        )
        return {"providerID": provider, "modelID": model}

    def first_messages(
        self, name: str, directory: str, heads: list[tuple[Message, Json]]
    ) -> list[Json]:
        """As OpenCode 1 exports them."""
        model, stored, prompt = self.default_model(directory), [], ""
        for (role, text), head in heads:
            info = {**head, "role": role, "sessionID": name, "agent": "build"}
            if role == "user":
                prompt, info["model"] = head["id"], model
            else:
                info.update(
                    model, parentID=prompt, mode="build", path={"cwd": directory, "root": directory}
                )
            owners = {"id": f"prt{head['id'][3:]}", "sessionID": name, "messageID": head["id"]}
            stored.append({"info": info, "parts": [{**owners, "type": "text", "text": text}]})
        return stored

    def second_message(self, message: Message, head: Json) -> Json:
        """As OpenCode 2 exports it."""
        if message.role == "user":
            return {**head, "type": "user", "text": message.text, "files": []}
        model, content = (
            {"id": "retold", "providerID": "orc"},
            {"type": "text", "text": message.text},
        )
        return {**head, "type": "assistant", "model": model, "content": [content]}

    def write(self, title: str, directory: str, messages: list[Message]) -> str:
        def new_id(prefix: str, clock: int) -> str:
            return f"{prefix}_{clock % 2**48:012x}{os.urandom(7).hex()}"

        times = [int(moment * 1000) for moment in moments(len(messages))]
        tokens = {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}
        name, heads = new_id("ses", ~(times[0] << 12)), []
        for number, (message, moment) in enumerate(zip(messages, times)):
            head: Json = {"id": new_id("msg", (moment << 12) + number % 4096)}
            head["time"] = {"created": moment}
            if message.role == "assistant":
                head.update(cost=0, tokens=tokens, agent="build", finish="stop")
                head["time"]["completed"] = moment
            heads.append((message, head))
        info: Json = {
            "id": name,
            "projectID": "global",
            "title": title,
            "cost": 0,
            "tokens": tokens,
        }
        info["time"] = {"created": times[0], "updated": times[-1]}
        if self.is_second():
            info["location"] = {"directory": directory}
            stored = [self.second_message(*each) for each in heads]
        else:
            info.update(slug=name[-8:], directory=directory, version="1")
            stored = self.first_messages(name, directory, heads)
        self.load({"info": info, "messages": stored}, directory)
        return name


OPENCODE = OpenCode()


# Agents ###########################################################################################

AGENTS: dict[str, Agent] = {agent.name: agent for agent in (CLAUDE, Codex(), Gemini(), OPENCODE)}


class Launch(NamedTuple):
    """A client that takes this program's place."""

    agent: Agent
    directory: str
    words: list[str]

    @property
    def line(self) -> str:
        """To paste into any shell: from elsewhere a client would work in the wrong folder."""
        return shell_line(
            [self.agent.program(), *self.words], self.directory, self.agent.environment()
        )


# Shelf ############################################################################################


class Shelf:
    """Copies of conversations that outlast a client's clean-up, and whatever cuts a file short.

    A copy only grows. Beside it is a hard link, which follows the turns that come before the
    next copying. A copy that its conversation has left behind becomes a conversation of its own.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def users(cls) -> "Shelf":
        return cls(f"{data_folder()}/kept-1")  # the number is the layout's version

    def refs(self, problems: list[str]) -> Iterator[Ref]:
        """For each kept conversation, the fuller of its copy and its link."""
        for agent in (each for each in AGENTS.values() if each.has_files):
            for ref in agent.scan(agent.shelf_root(self.folder), problems):
                yield self.fullest(ref)

    def copy_path(self, ref: Ref) -> str:
        """Where the copy of a conversation belongs, wherever the ref is."""
        if is_within(ref.location, self.folder):
            return ref.location.removesuffix(LINK)
        agent = AGENTS[ref.agent]
        name = agent.relative_path(ref.location.removesuffix(LINK))
        return f"{agent.shelf_root(self.folder)}/{name}"

    def fullest(self, copy: Ref) -> Ref:
        stamp = stamp_of(copy.location + LINK)
        if stamp and stamp[SIZE] > copy.stamp[SIZE]:
            link = copy._replace(location=copy.location + LINK, stamp=stamp + copy.stamp[4:])
            if comparison(copy, link) == "behind":
                return link
        return copy

    def find(self, agent: Agent, session_id: str) -> Optional[Ref]:
        copy = agent.find(session_id, agent.shelf_root(self.folder))
        return copy and self.fullest(copy)

    def put(self, ref: Ref) -> None:
        """Keep a conversation with its side files, or bring its copy up to date."""
        agent, target = AGENTS[ref.agent], self.copy_path(ref)
        make_private_folder(os.path.dirname(self.folder))
        make_private_folder(self.folder)
        with locked(f"{self.folder}/.lock"):
            if os.path.exists(target):
                kept = self.fullest(agent.ref(target, ref.id))
                grow_copy(kept.location, target)
                relation = comparison(agent.ref(target, ref.id), ref)
                if relation == "ahead":
                    return
                if relation == "apart":
                    self.set_apart(agent.ref(target, ref.id))
            copy_conversation(ref, target)
            with contextlib.suppress(OSError):  # on another disk
                with replacing(target + LINK) as temporary:
                    os.link(ref.location, temporary)

    def set_apart(self, copy: Ref) -> str:
        """Give a kept conversation the id under which it has been listed since it was left."""
        agent, path = AGENTS[copy.agent], self.copy_path(copy)
        grow_copy(copy.location, path)
        summary, new = agent.summary(copy), id_apart(copy)
        copy_conversation(agent.ref(path, copy.id), path, (summary.id if summary else copy.id, new))
        remove_file(path + LINK)
        os.unlink(path)
        return new

    def keep(self, session_id: str) -> bool:
        """For one of Claude's conversations. False if it has not written that yet."""
        ref = CLAUDE.find(session_id)
        if ref:
            self.put(ref)
        return ref is not None

    def forget(self, agent: Agent, session_id: str) -> None:
        import shutil

        ref = self.find(agent, session_id)
        if ref:
            path = self.copy_path(ref)
            shutil.rmtree(path.removesuffix(".jsonl"), ignore_errors=True)
            for each in (path + LINK, f"{path}.older", path):
                remove_file(each)


def comparison(copy: Ref, other: Ref) -> str:
    """Whether a copy is `behind` the other file or level with it, `ahead` of it, or `apart`."""
    agent, sizes = AGENTS[copy.agent], (copy.stamp[SIZE], other.stamp[SIZE])
    with Lines(copy.location, sizes[0]) as one, Lines(other.location, sizes[1]) as two:
        if one.fingerprint(min(sizes)) == two.fingerprint(min(sizes)):
            return "behind" if sizes[0] <= sizes[1] else "ahead"
    kept, now = (
        [t.text for t in agent.turns(r, 0, "speech") if t.is_speech] for r in (copy, other)
    )
    if kept == now[: len(kept)]:
        return "behind"
    return "ahead" if now == kept[: len(now)] else "apart"


def id_apart(copy: Ref) -> str:
    import hashlib

    with Lines(copy.location, copy.stamp[SIZE]) as lines:
        seed = f"{copy.id} {lines.size} {lines.fingerprint(lines.size)}"
    return new_conversation_id(hashlib.sha256(seed.encode()).digest())


def grow_copy(source: str, target: str) -> None:
    """Make `target` a file of its own like `source`, by appending where that is enough."""
    import shutil

    now, old = os.stat(source), stamp_of(target)
    make_private_folder(os.path.dirname(target))
    # An older orc's copy, which has no link beside it, may be the client's own file.
    if old and (os.stat(target).st_nlink == 1 or os.path.exists(target + LINK)):
        with Lines(source, now.st_size) as lines, Lines(target) as copy:
            if copy.size <= lines.size and copy.fingerprint(copy.size) == lines.fingerprint(
                copy.size
            ):
                if copy.size < lines.size:
                    with open(target, "ab") as file:
                        file.writelines(
                            lines.read(a, a + MB) for a in range(copy.size, lines.size, MB)
                        )
                        file.flush()
                        os.fsync(file.fileno())
                return
    copy_file(source, target)
    shutil.copystat(source, target)


def copy_conversation(ref: Ref, target: str, renaming: tuple[str, str] = ("", "")) -> str:
    """With its side files. `renaming` has its id, and a new one for the copy."""
    old, new = renaming
    folder, name = os.path.split(target)
    if old:
        name = name.replace(old, new) if old in name else name.replace(old[:8], new[:8])
    for path in AGENTS[ref.agent].side_files(ref.location):
        relative = os.path.relpath(path, os.path.dirname(ref.location)).replace(old, new)
        place = os.path.normpath(f"{folder}/{relative}")
        if place != path and not path.endswith((".older", ".tmp")):
            if not os.path.exists(place) or os.path.getsize(place) <= os.path.getsize(path):
                grow_copy(path, place)
    if old:
        make_private_folder(folder)
        with open(ref.location, "rb") as file:
            write_atomic(
                f"{folder}/{name}", (line.replace(old.encode(), new.encode()) for line in file)
            )
    else:
        grow_copy(ref.location, target)
    return f"{folder}/{name}"


def put_back(agent: Agent, session_id: str, shelves: Iterable[Shelf]) -> Optional[Ref]:
    """The conversation where its client looks, brought back from a shelf that has more of it."""
    present = agent.find(session_id)
    for shelf in shelves:
        kept = shelf.find(agent, session_id)
        summary = kept and agent.summary(kept)
        if not kept or not summary:
            continue
        if present and comparison(kept, present) != "ahead":
            shelf.put(present)
            continue
        copy = shelf.copy_path(kept)
        grow_copy(kept.location, copy)
        name = os.path.relpath(copy, agent.shelf_root(shelf.folder))
        target = present.location if present else agent.home_path(name, summary.directory)
        for stub in CLAUDE.copies(session_id):  # with two files the client may take the empty one
            os.replace(stub, f"{stub}.stub")
        path = copy_conversation(agent.ref(copy, kept.id), target)
        for file in [path, *agent.side_files(path)]:
            os.utime(file)  # or the next clean-up would take it at once
        present = agent.ref(path, kept.id)
        shelf.put(present)
    return present


# Orbital ##########################################################################################

ORBITAL_WORKTREES = ".orbital/worktree-state.json"
ORBITAL_MAIN = ".orbital/state/state.json"
ORBITAL_QUEUE = ".orbital/state/queue.json"


def orbital_path(root: str, value: Any) -> Optional[str]:
    usable = isinstance(value, str) and value and printable(value) == value
    return real_path(os.path.join(root, value)) if usable else None


def orbital_row(root: str, file: str, identity: Any, files: Any, began: Any) -> Session:
    """`identity` makes the id. orbital's own ids are no conversation ids, and may be missing."""
    source = f"{root}/{file}"
    moment = sortable_time(began, os.path.getmtime(source))
    name = identity if isinstance(identity, str) and re.fullmatch(r"\w{1,64}", identity) else None
    name = name or f"orbital-{zlib.crc32(json.dumps(identity).encode()):08x}"
    specs = tuple(filter(is_os_text, strings_in(files)))
    row = Session(name, "orbital", "", None, root, None, None, moment, moment)
    if began is not None and parse_time(began) is None:
        row = row._replace(warning=f"Its date, {began}, is unclear; write it with the year first")
    return row._replace(project=root, source=source, specs=specs)


def orbital_worktree(root: str, entry: Any) -> Session:
    path = orbital_path(root, member(entry, "path", str))
    identity = member(entry, "sessionId", str) or [member(entry, "path", str) or entry]
    began = entry.get("createdAt") if isinstance(entry, dict) else None
    row = orbital_row(root, ORBITAL_WORKTREES, identity, member(entry, "specFiles", list), began)
    name, branch = member(entry, "name", str), member(entry, "branch", str)
    if not path or not os.path.exists(path):
        reason: Optional[str] = WORKTREE_GONE
    elif not os.path.isdir(path):
        reason = "Worktree path is not a directory"
    else:
        reason = None if os.path.isfile(f"{path}/.git") else WORKTREE_HOLLOW
    can_rebuild = path and branch and not os.path.exists(path)
    ways = ("rebuild", "remove") if can_rebuild else ("remove",)
    return row._replace(
        name=name or "Unnamed worktree",
        directory=path,
        worktree=name or os.path.basename(path or "") or None,
        branch=branch or None,
        reason=reason,
        remedies=ways if reason else (),
    )


def orbital_worktrees(root: str) -> list[Session]:
    path = f"{root}/{ORBITAL_WORKTREES}"
    entries = read_json(path).get("worktrees") or []
    if not isinstance(entries, list):
        raise OrcError(f"{path}: `worktrees` should be a list. Correct or delete it.")
    return [orbital_worktree(root, entry) for entry in entries]


def orbital_main(root: str) -> list[Session]:
    state = read_json(f"{root}/{ORBITAL_MAIN}")
    began = state.get("started_at")
    identity = state.get("session_id") or [began]
    row = orbital_row(root, ORBITAL_MAIN, identity, state.get("active_files"), began)
    directory = orbital_path(root, state.get("working_dir"))
    pid = str(state.get("pid"))
    alive = re.fullmatch(r"[0-9]{1,9}", pid) and process_start(int(pid))
    row = row._replace(name="Main session", reason=RUNNING if alive else None)
    # The file moves with its project; the path inside it does not.
    return [row._replace(directory=directory if directory and os.path.isdir(directory) else root)]


def orbital_queue(root: str) -> list[Session]:
    if peek_json(f"{root}/{ORBITAL_MAIN}"):
        return []
    queue = read_json(f"{root}/{ORBITAL_QUEUE}")
    files, added = member(queue, "queued_files", list), member(queue, "added_at", dict)
    began = max(added.values(), key=sortable_time, default=None)
    row = orbital_row(root, ORBITAL_QUEUE, [files, added], files, began)
    return [row._replace(kind="queue", name="Queued files")] if row.specs else []


def orbital_sessions(root: str) -> list[Session]:
    rows: list[Session] = []
    for file, read in (
        (ORBITAL_WORKTREES, orbital_worktrees),
        (ORBITAL_MAIN, orbital_main),
        (ORBITAL_QUEUE, orbital_queue),
    ):
        if os.path.exists(f"{root}/{file}"):
            try:
                rows += read(root)
            except (OSError, OrcError) as error:
                row = orbital_row(root, file, [file], None, None)
                rows.append(row._replace(name=f"Unreadable {file}", reason=explain(error)))
    return rows


def orbital_base_branch(row: Session) -> str:
    entries = member(peek_json(row.source), "worktrees", list)
    own = (e for e in entries if orbital_worktree(row.project or "", e).id == row.id)
    return member(next(own, None), "originalBranch", str)


@contextlib.contextmanager
def orbital_lock(path: str) -> Iterator[None]:
    """orbital's own protocol: a file with the holder's pid, stale after 30 s or its death."""

    def take() -> bool:
        try:
            with open(path, "x") as file:
                file.write(f"{os.getpid()}\n")
            return True
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                pid = read_text(path, KB).strip()
                dead = pid.isdecimal() and not process_start(int(pid))
                if dead or time.time() - os.path.getmtime(path) > 30:
                    os.unlink(path)
            return False

    if not wait_until(take, 5):
        raise OrcError(f"orbital is writing its state ({path}). Try again in a moment.", "busy")
    try:
        yield
    finally:
        remove_file(path)


def remove_orbital_entry(row: Session) -> None:
    root, path = row.project or "", row.source
    with orbital_lock(f"{path}.lock"):
        state = read_json(path)
        entries = member(state, "worktrees", list)
        rows = (orbital_worktree(root, entry) for entry in entries)
        identities = [(each.id, each.directory, each.name) for each in rows]
        if (row.id, row.directory, row.name) not in identities:
            return
        del entries[identities.index((row.id, row.directory, row.name))]
        mode = os.stat(path).st_mode & 0o777
        with open(path, "rb") as file:
            write_atomic(f"{path}.bak", file.read(), mode=mode)
        write_atomic(path, json.dumps(state, indent=2).encode() + b"\n", mode=mode)


# Index ############################################################################################

# The index only saves work. All that is read from it has a checksum and the stamp of its source,
# so what is missing, damaged, stale or from a racing process is just made again.
INDEX_SCHEMA = """
    PRAGMA page_size = 16384; PRAGMA secure_delete = ON; PRAGMA synchronous = OFF;
    PRAGMA journal_mode = MEMORY;
    CREATE TABLE IF NOT EXISTS conversations (key BLOB PRIMARY KEY, facts BLOB, sum INTEGER);
    CREATE TABLE IF NOT EXISTS speech (key BLOB, at INTEGER, folded BLOB, plain BLOB);
    CREATE UNIQUE INDEX IF NOT EXISTS speech_by_key ON speech (key, at);
    CREATE TABLE IF NOT EXISTS memos (key BLOB PRIMARY KEY, facts BLOB, sum INTEGER)"""
PASSAGE_BYTES = 128 * KB  # of speech in one row
THOROUGH_BYTES = 128 * MB  # so much may be read whole for a listing, to find a buried title
Progress = Callable[[float], None]
Passage = tuple[int, bytes, bytes]  # from that place on: turns, each ended by NUL, folded and plain


def no_progress(share: float) -> None:
    """For callers that show none."""


class Reading(NamedTuple):
    """How much of a conversation's speech the index has."""

    stamp: tuple[Any, ...]
    end: int  # of its last whole line; what follows is read again next time
    fingerprint: int
    sums: list[tuple[int, int, int]]  # for each passage: its place, and a sum of each form
    names: Json  # the titles that it met, which a summary from the file's ends may miss


class Entry(NamedTuple):
    stamp: tuple[Any, ...]
    summary: Optional[tuple[Any, ...]]
    reading: Optional[tuple[Any, ...]]


UNREAD = Entry((), None, None)


class Job(NamedTuple):
    """A conversation that has changed, and what is wanted of it."""

    ref: Ref
    reading: Optional[tuple[Any, ...]]
    speech: bool
    thorough: bool

    def still_holds(self) -> Optional[Reading]:
        """The earlier reading, if the file has at most been appended to since."""
        if not self.reading or not AGENTS[self.ref.agent].appends:
            return None
        reading, stamp = Reading(*self.reading), self.ref.stamp
        grew = stamp[INODE] == reading.stamp[INODE] and stamp[SIZE] > reading.stamp[SIZE]
        with Lines(self.ref.location, stamp[SIZE]) as lines:
            same = grew and lines.fingerprint(reading.end) == reading.fingerprint
        return reading if same or stamp[:4] == reading.stamp[:4] else None

    def read_speech(self, known: Optional[Reading]) -> tuple[Reading, list[Passage]]:
        ref, agent, start = self.ref, AGENTS[self.ref.agent], known.end if known else 0
        end = fingerprint = 0
        if agent.appends:
            with Lines(ref.location, ref.stamp[SIZE]) as lines:
                end = max(lines.line_start(lines.size), start)
                fingerprint = lines.fingerprint(end)
        names = dict(known.names if known else {})
        groups: list[tuple[int, list[str]]] = []
        size = 0
        for turn in agent.turns(ref, start, "speech"):
            if turn.kind in ("title", "fallback") and turn.text:
                names[turn.kind] = turn.text
            elif turn.is_speech:
                new_line = not groups or turn.at > groups[-1][0]
                if not groups or (
                    new_line and (size > PASSAGE_BYTES or turn.at >= end > groups[-1][0])
                ):
                    groups.append((turn.at, []))
                    size = 0
                groups[-1][1].append(turn.text.replace("\0", " ") + "\0")
                size += len(turn.text)
        passages = [
            (
                at,
                "".join(map(fold, texts)).encode(errors="replace"),
                "".join(texts).encode(errors="replace"),
            )
            for at, texts in groups
        ]
        sums = [each for each in known.sums if each[0] < start] if known else []
        sums += [(at, zlib.crc32(folded), zlib.crc32(plain)) for at, folded, plain in passages]
        return Reading(ref.stamp, end, fingerprint, sums, names), passages

    def run(self) -> Union[str, tuple[Entry, int, list[Passage]]]:
        """The problem; or the entry, the place from which its old speech is void, and the new."""
        try:
            reading, passages = self.still_holds(), list[Passage]()
            void = 2**62 if reading else 0
            summary = AGENTS[self.ref.agent].summary(self.ref, self.thorough and not reading)
            if self.speech and summary:
                void = reading.end if reading else 0
                reading, passages = self.read_speech(reading)
        except (OSError, OrcError) as error:
            return explain(error)
        if summary and reading and reading.stamp == self.ref.stamp:
            summary = summary._replace(**reading.names)
        elif summary and reading:
            summary = summary._replace(title=summary.title or reading.names.get("title"))
        entry = Entry(self.ref.stamp, summary and tuple(summary), reading and tuple(reading))
        return entry, void, passages


def run_batch(work: Callable[[Any], T], batch: list[Any]) -> list[T]:
    return [work(each) for each in batch]


def end_with_parent() -> None:
    """In a worker, which would otherwise wait for ever for a parent that was killed."""
    import multiprocessing
    import signal
    import threading

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def on_all_cores(
    work: Callable[[Any], T], items: list[Any], costs: list[float], progress: Progress
) -> Iterator[list[tuple[Any, T]]]:
    """The items with their results, in batches. Each cost is a guess in seconds."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    total, spent = sum(costs) or 1e-9, 0.0
    batches: list[list[Any]] = []
    shares: list[float] = []
    for at in sorted(range(len(items)), key=lambda at: -costs[at]):
        if not shares or shares[-1] > 0.02:
            batches.append([])
            shares.append(0)
        batches[-1].append(items[at])
        shares[-1] += costs[at]
    threading = sys.modules.get("threading")
    alone = threading is None or threading.active_count() == 1  # forking beside threads can hang
    with contextlib.ExitStack() as stack:
        futures = []
        if alone and cores > 1 and len(batches) > 1 and total > 0.12:  # else starting takes longer
            import concurrent.futures
            import multiprocessing

            with contextlib.suppress(
                OSError, NotImplementedError, concurrent.futures.BrokenExecutor
            ):
                context = multiprocessing.get_context("fork")
                pool = concurrent.futures.ProcessPoolExecutor(
                    min(cores, 8), context, end_with_parent
                )
                stack.callback(pool.shutdown, cancel_futures=True)
                futures = [pool.submit(run_batch, work, batch) for batch in batches]
        for batch, share in zip(batches, shares):
            future = futures.pop(0) if futures else None
            done = future.result() if future and not future.exception() else run_batch(work, batch)
            yield list(zip(batch, done))
            spent += share
            progress(spent / total)


def cost_of(ref: Ref) -> float:
    """Of reading all that was said."""
    return 3e-4 + ref.stamp[SIZE] * 1.5e-9 if AGENTS[ref.agent].has_files else 0.0


class Index:
    """Every conversation's summary and speech, in one SQLite file that is safe to delete."""

    def __init__(self, stored: bool = True) -> None:
        roots = "\0".join(agent.root() for agent in AGENTS.values())
        self.folder = user_folder("XDG_CACHE_HOME", "~/.cache")
        self.path = f"{self.folder}/index-{zlib.crc32(os.fsencode(roots)):08x}.sqlite"
        self.stored, self.failures = stored, 0
        self.database: Optional[sqlite3.Connection] = None
        self.entries: dict[bytes, Entry] = {}
        self.problems: list[str] = []

    def connect(self) -> "sqlite3.Connection":
        import shutil
        import sqlite3

        on_disk = self.stored and self.failures < 2
        if on_disk and not os.path.exists(self.path):
            make_private_folder(os.path.dirname(self.folder))
            make_private_folder(self.folder)
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            for name in filter(re.compile(r"1-[0-9a-f]{8}").fullmatch, list_folder(self.folder)):
                shutil.rmtree(f"{self.folder}/{name}", ignore_errors=True)  # an older orc's text
        database = sqlite3.connect(
            self.path if on_disk else ":memory:", timeout=5, check_same_thread=False
        )
        self.database = database
        database.executescript(INDEX_SCHEMA)
        return database

    def use(self, work: Callable[["sqlite3.Connection"], T]) -> T:
        """One transaction. A damaged file is made again; one that cannot be had is done without."""
        import sqlite3

        while True:
            try:
                with self.database or self.connect() as database:
                    return work(database)
            except (OSError, sqlite3.Error, UnicodeError, TypeError) as error:
                self.close()
                self.failures += 2 if "locked" in str(error) else 1
                if self.failures == 1:
                    with contextlib.suppress(OSError):
                        os.unlink(self.path)
                elif self.failures > 3:
                    raise

    def close(self) -> None:
        if self.database:
            self.database.close()
            self.database = None

    def __del__(self) -> None:
        self.close()

    @staticmethod
    def packed(key: bytes, value: Any) -> tuple[bytes, bytes, int]:
        data = marshal.dumps(value, 4)
        return key, data, zlib.crc32(data, zlib.crc32(key))

    def load(self, table: str, where: str = "", *values: bytes) -> dict[bytes, Any]:
        def read(database: "sqlite3.Connection") -> dict[bytes, Any]:
            found = {}
            for key, data, checksum in database.execute(f"SELECT * FROM {table} {where}", values):
                if zlib.crc32(data, zlib.crc32(key)) != checksum:
                    raise TypeError("not what was written")
                found[key] = marshal.loads(data)
            return found

        return self.use(read)

    def recall(self, name: str) -> Any:
        key = os.fsencode(name)
        return self.load("memos", "WHERE key = ?", key).get(key)

    def remember(self, name: str, value: Any) -> None:
        row = self.packed(os.fsencode(name), value)
        self.use(lambda database: database.execute("REPLACE INTO memos VALUES (?, ?, ?)", row))

    def memo(self, name: str, stamp: Any, compute: Callable[[], T]) -> T:
        """What `compute` gave when the stamp was last the same."""
        known: Optional[tuple[Any, T]] = self.recall(name)
        if not known or known[0] != stamp:
            known = stamp, compute()
            self.remember(name, known)
        return known[1]

    def scan(self, agent: Agent) -> list[Ref]:
        def scanned() -> tuple[list[tuple[Any, ...]], list[str]]:
            problems: list[str] = []
            return list(map(tuple, agent.scan(agent.root(), problems))), problems

        try:
            stamp = agent.store_stamp()
            if stamp is None:
                return list(agent.scan(agent.root(), self.problems))
            refs, problems = self.memo(f"agent scan {agent.name}", stamp, scanned)
        except OSError as error:
            refs, problems = [], [explain(error)]
        if problems:  # they may pass
            self.remember(f"agent scan {agent.name}", None)
        self.problems += problems
        return [Ref(*fields) for fields in refs]

    @staticmethod
    def key(ref: Ref) -> bytes:
        return f"{ref.id} {ref.location}".encode(errors="surrogateescape")

    def hold(self, refs: Iterable[Ref]) -> None:
        """Take these for all the conversations that there are, and forget the others."""
        known, keys = self.load("conversations"), set(map(self.key, refs))
        self.entries = {key: Entry(*facts) for key, facts in known.items() if key in keys}
        gone = [(key,) for key in known if key not in keys]

        def forget(database: "sqlite3.Connection") -> None:
            database.executemany("DELETE FROM conversations WHERE key = ?", gone)
            database.executemany("DELETE FROM speech WHERE key = ?", gone)
            database.execute(
                "DELETE FROM memos WHERE key = ? OR key BETWEEN ? AND ?",
                (b"words", b"agent", b"agent~"),
            )

        if gone:
            self.use(forget)

    def refresh(self, refs: Iterable[Ref], progress: Progress, speech: bool = False) -> None:
        """Read what has changed of their summaries, or of all that was said."""
        stale = []
        for ref in refs:
            entry = self.entries.get(self.key(ref))
            if not entry or entry.stamp != ref.stamp:
                stale.append((ref, entry and entry.reading))
            elif speech and entry.summary and (not entry.reading or entry.reading[0] != ref.stamp):
                stale.append((ref, entry.reading))
        size = sum(ref.stamp[SIZE] for ref, _ in stale if AGENTS[ref.agent].appends)
        jobs = [Job(ref, old, speech, not speech and size < THOROUGH_BYTES) for ref, old in stale]
        # Apple's SQLite can crash after a fork, so a database is read here.
        for apart in (True, False):
            own = [job for job in jobs if AGENTS[job.ref.agent].has_files == apart]
            costs = [
                cost_of(job.ref) if speech and not job.reading else 2e-4 * apart for job in own
            ]
            for batch in on_all_cores(Job.run, own, costs, progress):
                self.store([(self.key(job.ref), result) for job, result in batch])

    def store(self, results: list[tuple[bytes, Any]]) -> None:
        self.problems += [result for _, result in results if isinstance(result, str)]
        read: list[tuple[bytes, Entry, int, list[Passage]]] = []
        for key, result in results:
            entry, void, passages = result if isinstance(result, tuple) else (UNREAD, 0, [])
            read.append((key, entry, void, passages))
        self.entries.update({key: entry for key, entry, _, _ in read})

        def write(database: "sqlite3.Connection") -> None:
            void = [(key, at) for key, _, at, _ in read]
            if database.executemany("DELETE FROM speech WHERE key = ? AND at >= ?", void).rowcount:
                database.execute("DELETE FROM memos WHERE key = ?", [b"words"])
            passages = ((key, *passage) for key, _, _, passages in read for passage in passages)
            database.executemany("REPLACE INTO speech VALUES (?, ?, ?, ?)", passages)
            entries = (self.packed(key, tuple(entry)) for key, entry, _, _ in read)
            database.executemany("REPLACE INTO conversations VALUES (?, ?, ?)", entries)

        self.use(write)

    def summary(self, ref: Ref) -> Optional[Summary]:
        entry = self.entries.get(self.key(ref))
        return Summary(*entry.summary) if entry and entry.summary else None

    def sums(self, key: bytes) -> list[tuple[int, int, int]]:
        reading = self.entries[key].reading
        return list(reading[3]) if reading else []

    def visit(self, refs: list[Ref], look: Callable[[Ref, int, bytes], None]) -> None:
        """Show every passage of these conversations, folded, with its place."""
        wanted = {self.key(ref): ref for ref in refs}
        pending = {(key, at): own for key in wanted for at, own, _ in self.sums(key)}

        def read(database: "sqlite3.Connection") -> None:
            for key, at, folded in database.execute("SELECT key, at, folded FROM speech"):
                if (key, at) in pending and pending[key, at] == zlib.crc32(folded):
                    del pending[key, at]
                    look(wanted[key], at, folded)

        self.use(read)
        for key in {key for key, _ in pending}:
            for at, folded, _ in self.reread(wanted[key]):
                look(wanted[key], at, folded)

    def reread(self, ref: Ref) -> list[Passage]:
        result = Job(ref, None, True, False).run()
        self.store([(self.key(ref), result)])
        return [] if isinstance(result, str) else result[2]

    def turn_with(self, ref: Ref, at: int, word: bytes) -> str:
        """The turn that has a folded word, in the passage at that place."""
        key, sql = self.key(ref), "SELECT at, folded, plain FROM speech WHERE key = ? AND at = ?"

        def read(database: "sqlite3.Connection") -> list[Passage]:
            rows, sums = database.execute(sql, (key, at)), self.sums(key)
            return [row for row in rows if (at, zlib.crc32(row[1]), zlib.crc32(row[2])) in sums]

        for _, folded, plain in self.use(read) or self.reread(ref):
            if word in folded:
                number = folded.count(b"\0", 0, folded.find(word))
                return plain.split(b"\0", number + 1)[number].decode()
        return ""

    def words(self, refs: list[Ref]) -> str:
        """Every distinct word that was said, folded, one on each line."""

        def collect() -> str:
            table = bytes(b if b > 127 or chr(b).isalnum() or b == 95 else 32 for b in range(256))
            found: set[bytes] = set()
            self.visit(refs, lambda ref, at, folded: found.update(folded.translate(table).split()))
            return b"\n".join(word for word in found if 3 <= len(word) <= 80).decode()

        stamp = sum(own for ref in refs for _, own, _ in self.sums(self.key(ref)))
        return self.memo("words", stamp, collect)


# Sessions #########################################################################################

FEW_FILES = 50  # enough for a first screen


class Filter(NamedTuple):
    """Which rows are wanted, by their agent and their last activity."""

    agent: Optional[str] = None
    since: Optional[str] = None
    until: Optional[str] = None

    def admits(self, row: Session) -> bool:
        in_time = (self.since or "") <= row.updated_at < (self.until or "~")
        return in_time and self.agent in (None, row.agent)


EVERYTHING = Filter()


class Conversation(NamedTuple):
    ref: Ref
    summary: Summary
    shelved: bool  # whether only a shelf has all of it


class Survey:
    """One look at the sessions of the current project, or of every project."""

    def __init__(
        self,
        directory: str,
        everywhere: bool,
        progress: Progress = no_progress,
        only: Filter = EVERYTHING,
        glance: bool = False,
    ) -> None:
        """A `glance` sees only Claude's newest conversations, and does without the index."""
        self.here, self.everywhere, self.only = directory, everywhere, only
        self.progress, self.glance, self.index = progress, glance, Index(stored=not glance)
        self.notes = self.index.problems  # about files that could not be read
        self.locate = functools.cache(locate)
        self.real = functools.cache(real_path)
        self.linked = functools.cache(worktree_records)
        self.branches = functools.cache(local_branches)
        self.cleanup_days = functools.cache(lambda name: AGENTS[name].cleanup_days(self.homes()))
        self.root = self.locate(directory).root
        self.store = Store.around(directory)
        try:
            self.marks = read_marks()
        except (OSError, OrcError) as error:
            self.marks = {}
            self.notes.append(explain(error))
        self.registered = list(filter(os.path.isdir, member(self.marks, "projects", dict)))
        self.kept: set[str] = set()  # as `Ref.id`: those on the user's shelf
        self.shelved: dict[Ref, Optional[str]] = {}  # each with a new id, if it needs one
        self.refs = self.newest_refs() if glance else self.all_refs()
        self.live = {name: pid for agent in AGENTS.values() for name, pid in agent.live().items()}
        self.owners: dict[str, str] = {}  # conversation id: the key of its task's row
        self.imported: set[str] = set()  # keys of orbital's rows that are tasks now

    def newest_refs(self) -> list[Ref]:
        near = "" if self.everywhere else self.root or self.here
        with contextlib.suppress(OSError, OrcError):  # the whole survey that follows reports it
            self.kept = {ref.id for ref in Shelf.users().refs([])}
        refs = CLAUDE.scan(CLAUDE.root(), self.notes, near)
        return sorted(refs, key=lambda ref: -ref.stamp[MODIFIED])[:FEW_FILES]

    def all_refs(self) -> list[Ref]:
        refs = [ref for agent in AGENTS.values() for ref in self.index.scan(agent)]
        roots = dict.fromkeys([self.store.root, *self.registered])
        largest: dict[str, Ref] = {}
        for shelf in (Shelf.users(), *(Shelf(Store(root).shelf) for root in roots)):
            try:
                for copy in shelf.refs(self.notes):
                    if shelf.folder == Shelf.users().folder:
                        self.kept.add(copy.id)
                    if not largest:
                        files = (ref for ref in refs if AGENTS[ref.agent].has_files)
                        largest = {r.id: r for r in sorted(files, key=lambda r: r.stamp[SIZE])}
                    self.weigh(copy, refs, largest)
            except (OSError, OrcError) as error:
                self.notes.append(explain(error))
        self.index.hold(refs)
        return refs

    def weigh(self, copy: Ref, refs: list[Ref], largest: dict[str, Ref]) -> None:
        """Add a kept copy to the refs, if it has something that the client's own file lacks."""
        own, relation = largest.get(copy.id), "ahead"
        if own:
            relation = "behind" if own.stamp[SIZE] == copy.stamp[SIZE] else comparison(copy, own)
        if relation == "ahead":
            largest[copy.id] = copy
            if own:
                refs.remove(own)
        if relation != "behind":
            refs.append(copy)
            self.shelved[copy] = id_apart(copy) if relation == "apart" else None

    @functools.cached_property
    def conversations(self) -> list[Conversation]:
        if not self.glance:
            self.index.refresh(self.refs, self.progress)
        found = []
        for ref in self.refs:
            summary = self.index.summary(ref)
            if self.glance:
                with contextlib.suppress(OSError):
                    summary = CLAUDE.summary(ref)
            shelved = ref in self.shelved if self.shelved else False
            if summary and shelved:
                summary = summary._replace(id=self.shelved[ref] or summary.id)
            if summary:
                found.append(Conversation(ref, summary, shelved))
        return found

    @functools.cached_property
    def summaries(self) -> dict[str, Summary]:
        return {each.summary.id: each.summary for each in self.conversations}

    @functools.cached_property
    def sorted_ids(self) -> list[str]:
        return sorted(self.summaries)

    def short_id(self, name: str) -> str:
        """Long enough to fit no other: Codex's ids of one minute begin alike."""
        import bisect

        if not UUID.match(name):
            return name
        at = bisect.bisect_left(self.sorted_ids, name)
        others = [each for each in self.sorted_ids[max(at - 1, 0) : at + 2] if each != name]
        starts = (name[:length] for length in (8, 13, 18, 23))
        return next((s for s in starts if not any(each.startswith(s) for each in others)), name)

    def handles(self, rows: Sequence[Session]) -> list[str]:
        """For each row, the shortest words that name it from here."""
        names = [self.short_id(row.id) for row in rows]
        homes = set(self.projects) | {row.directory or "" for row in rows}
        times = collections.Counter(row.id for row in rows)
        for at, row in enumerate(rows):
            if row.is_conversation:
                home = row.directory if times[row.id] > 1 else None
            else:
                home = None if row.project in (self.store.root, self.here) else row.project
            if home:
                names[at] = f"{shortest_ending(home, homes)}:{names[at]}"
        return names

    @functools.cached_property
    def keep_line(self) -> str:
        return orc_line("keep")

    @functools.cached_property
    def folders(self) -> list[str]:
        return list(
            filter(None, dict.fromkeys(each.summary.directory for each in self.conversations))
        )

    def homes(self) -> set[str]:
        """Where a client may be started."""
        roots = filter(None, (self.locate(folder).root for folder in self.folders))
        return {self.here, self.store.root, *self.folders, *roots}

    def known_folders(self) -> list[str]:
        parts = self.here.split("/")
        above = ["/".join(parts[:length]) for length in range(len(parts), 1, -1)]
        return [*above, *self.linked(self.store.root), *self.registered, *self.folders]

    @functools.cached_property
    def projects(self) -> list[str]:
        if not self.everywhere:
            return [self.store.root]
        roots = filter(None, (self.locate(folder).root for folder in self.folders))
        return list(dict.fromkeys([self.store.root, *self.registered, *roots]))

    def place(self, directory: str, branch: Optional[str], origin: Optional[str] = None) -> Place:
        """`locate`, which also finds the repository of a deleted worktree that lay outside it."""
        place = self.locate(directory)
        if place.worktree or (place.root and not place.problem):
            return place
        real = self.real(directory)
        if not place.problem and (real != directory or not self.linked(self.store.root)):
            return self.locate(real)
        found = [(r, top) for r in self.projects for top in self.linked(r) if is_within(real, top)]
        if origin and self.locate(origin).root:
            found.append((self.locate(origin).root or origin, directory))
        if not found and self.root and branch and self.was_worktree(self.root, real, place, branch):
            found.append((self.root, directory))
        if not found:
            return place
        root, top = found[0]
        return Place(root, top, os.path.basename(top), worktree_problem(top))

    def was_worktree(self, root: str, folder: str, place: Place, branch: str) -> bool:
        """After `git worktree remove` only its branch still ties a folder to its repository."""
        beside = not place.root and is_within(folder, os.path.dirname(root))
        inside = place.root == root and is_within(folder, f"{root}/.worktrees")
        if not place.problem or not (beside or inside) or branch in ("main", "master"):
            return False
        return branch in self.branches(root) and branch != current_branch(root)

    def covers(self, directory: Optional[str], root: Optional[str]) -> bool:
        if self.everywhere:
            return True
        if self.root:
            return root == self.root
        return directory is not None and self.real(directory) == self.here

    def present_folder(self, session_id: str, directory: str) -> str:
        """The folder, or where the user said to find it once it was gone."""
        moves = member(self.marks, "moved", dict)
        for _ in moves:
            if not self.locate(directory).problem:
                break
            old = max((f for f in moves if is_within(directory, f)), key=len, default=None)
            if member(moves, session_id, str) not in ("", directory):
                directory = moves[session_id]
            elif old:
                directory = member(moves, old, str) + directory[len(old) :]
        return directory

    def health(self, agent: Agent) -> Optional[dict[str, tuple[str, str]]]:
        """What another program says of an agent's conversations; None if they need no check."""
        own = [each for each in self.conversations if each.ref.agent == agent.name]
        folders = [self.root, *self.linked(self.root)] if self.root else [self.here]
        folders = [] if self.everywhere else folders
        checkup = agent.health([each.ref for each in own], folders) if own else None
        if not checkup:
            return None
        gone = sorted(
            f for f in {each.summary.directory or "/" for each in own} if self.locate(f).problem
        )
        try:
            return self.index.memo(
                f"agent health {agent.name} {folders}", (checkup.stamp, gone), checkup.run
            )
        except (OSError, OrcError) as error:
            return {each.summary.id: ("not_examined", explain(error)) for each in own}

    def rows(self, *, hidden: bool = False, slow: bool = True) -> list[Session]:
        """Newest activity first. The slow sources start another program."""
        sources = [collect for collect, is_slow in SOURCES if slow or not is_slow]
        return self.arranged([row for collect in sources for row in collect(self)], hidden)

    def slow_rows(self) -> list[Session]:
        return self.arranged([row for collect, slow in SOURCES if slow for row in collect(self)])

    def arranged(self, rows: list[Session], hidden: bool = False) -> list[Session]:
        marks = member(self.marks, "hidden", dict)
        if marks:  # a row stays hidden until something new happens in it
            rows = [r._replace(hidden=r.updated_at <= member(marks, r.key, str)) for r in rows]
        if self.only != EVERYTHING:
            rows = list(filter(self.only.admits, rows))
        return newest_first(row for row in rows if hidden or not row.hidden)

    def find(self, text: str) -> Session:
        """By id or unique prefix, in any project. `FOLDER:ID` tells two with one id apart."""
        home, _, wanted = text.strip().rpartition(":")
        name, wanted = task_name(wanted), wanted.lower()
        rows = self.rows(hidden=True, slow=wanted.startswith("ses"))
        rows += conversation_rows(self, of_tasks=True)
        if home:
            ending = "/" + home.strip("/")
            exact = [row for row in rows if (row.directory or "").endswith(ending)]
            near = [
                row
                for row in rows
                if (row.project or "").endswith(ending) and not row.is_conversation
            ]
            rows = [r for r in exact + near if home in (r.directory, r.project)] or exact + near
        tasks = [row for row in rows if row.kind == "task" and row.id == name]
        prefixed = [row for row in rows if wanted and row.id.lower().startswith(wanted)]
        elsewhere = []
        if wanted.isdecimal() and len(wanted) < 8 and not home:  # a task's number, most likely
            prefixed = [row for row in prefixed if row.project == self.store.root]
            tasks, elsewhere = [row for row in tasks if row.project == self.store.root], tasks
        for found in (
            [row for row in tasks if row.project == self.store.root],
            [row for row in prefixed if row.id.lower() == wanted],
            tasks if home else prefixed,
            prefixed or tasks,
        ):
            if len({row.key for row in found}) == 1:
                return next((row for row in found if row.project == self.store.root), found[0])
            if found:
                raise OrcError(f"{text} fits {len(found)} sessions. Name one:{self.named(found)}")
        advice = f"See them all with: {orc_line('list', '--all', '--hidden')}"
        if elsewhere:
            advice = f"Other projects have that task:{self.named(elsewhere)}"
        raise OrcError(f"session not found: {one_line(text)}. {advice}", "missing")

    def named(self, rows: list[Session]) -> str:
        pairs = zip(self.handles(rows[:10]), rows)
        return indented(f"{name}  {clip(one_line(r.name), 50)}  {r.project}" for name, r in pairs)


def shortest_ending(path: str, others: Iterable[str]) -> str:
    """The fewest last names of a path that end none of the others."""
    parts, rivals = path.split("/"), [other for other in others if other != path]
    endings = ("/".join(parts[-length:]) for length in range(1, len(parts)))
    return next((e for e in endings if not any(other.endswith(f"/{e}") for other in rivals)), path)


def newest_first(rows: Iterable[Session]) -> list[Session]:
    return sorted(rows, key=lambda row: (row.updated_at, len(row.id), row.id), reverse=True)


def open_elsewhere(pid: int, agent: Agent = CLAUDE) -> str:
    return f"{RUNNING} ({agent.label}, pid {pid})"


def remedies_for(place: Place, branch: Optional[str], movable: bool) -> tuple[str, ...]:
    """The ways back for a conversation whose folder has a problem."""
    ways = ["move", "remove"] if movable or place is NOWHERE else ["remove"]
    if place.root and os.path.isdir(place.root):
        if movable:
            ways.insert(0, "main")
        if place.problem != FOLDER_GONE and branch and may_have_branch(place.root, branch):
            ways.insert(0, "rebuild")
    return tuple(ways)


def expiry_warning(survey: Survey, ref: Ref) -> Optional[str]:
    period = survey.cleanup_days(ref.agent)
    days = period - (time.time() - ref.stamp[MODIFIED] / 1e9) / DAY if period < 1e9 else period
    if days >= 7:
        return None
    when = f"in {count(round(days), 'day')}" if days >= 1 else "within a day"
    return f"Claude's clean-up will delete it {when}. Keep it: {survey.keep_line} {ref.id[:8]}"


def conversation_row(survey: Survey, conversation: Conversation) -> Session:
    ref, summary, shelved = conversation
    name, directory, origin, branch, title, fallback, created_at, updated_at = summary
    agent = AGENTS[ref.agent]
    if not directory:
        told = member(survey.marks.get("moved"), name, str)
        directory = agent.folder_of(ref, survey.known_folders) or told or None
    if directory and survey.marks and agent.movable:
        moved = survey.present_folder(name, directory)
        directory, origin = moved, origin if moved == directory else None
    place = survey.place(directory, branch, origin) if directory else NOWHERE
    reason, kept = place.problem, ref.id in survey.kept
    remedies = remedies_for(place, branch, agent.movable) if reason else ()
    if name in survey.live:
        reason, remedies = open_elsewhere(survey.live[name], agent), ("jump", "fork", "takeover")
    return Session(
        id=name,
        kind=agent.kind,
        name=title or fallback,
        session_id=name,
        directory=directory,
        worktree=place.worktree,
        branch=branch,
        created_at=created_at,
        updated_at=updated_at,
        reason=reason,
        remedies=remedies,
        warning=None if kept or shelved else expiry_warning(survey, ref),
        project=place.root or directory,
        source=ref.location,
        kept=kept,
        agent=ref.agent,
        ref=ref,
    )


def rows_of(survey: Survey, conversations: Iterable[Conversation]) -> list[Session]:
    rows = [conversation_row(survey, each) for each in conversations]
    # Two files may hold one conversation; the later one stands for it.
    rows.sort(key=lambda row: row.updated_at)
    unique = {(row.id, row.directory): row for row in rows}
    return [row for row in unique.values() if survey.covers(row.directory, row.project)]


def conversation_rows(survey: Survey, *, of_tasks: bool = False) -> list[Session]:
    own = (each for each in survey.conversations if AGENTS[each.ref.agent].has_files)
    return rows_of(survey, (each for each in own if (each.summary.id in survey.owners) == of_tasks))


def database_rows(survey: Survey) -> list[Session]:
    """Those in a client's database, before anything has checked them."""
    return rows_of(survey, (c for c in survey.conversations if not AGENTS[c.ref.agent].has_files))


def examined_rows(survey: Survey) -> list[Session]:
    """Those in a client's database. Another program has to say whether they can go on."""
    rows = list(filter(survey.only.admits, database_rows(survey)))
    verdicts = {name: survey.health(AGENTS[name]) or {} for name in {row.agent for row in rows}}
    for at, row in enumerate(rows):
        health, problem = verdicts[row.agent].get(row.id, ("not_examined", "its store was refused"))
        if health == "stuck" and not row.reason:
            reason = f"Stuck: {problem or 'its next prompt would fail'}"
            rows[at] = row._replace(reason=reason, remedies=("repair", "remove"))
        elif health == "not_examined":
            rows[at] = row._replace(warning=f"Not checked: {problem}")
    return rows


def task_problem(task: Task, place: Place) -> Optional[str]:
    """What is wrong with the folder that the task has to run in."""
    half_rebuilt = task.origin and os.path.isdir(task.directory + REMAINS)
    if half_rebuilt or (task.origin and place.checkout != task.directory):
        return worktree_problem(task.directory)
    return place.problem


# What a task's row is made from. A cache has these, since parsing 500 states takes half a second.
ROW_FACTS = (
    "title status session_id directory origin worktree branch base_branch specs imported_from"
    " merged created_at updated_at started_at last_activity phase_sessions costs"
    " subfolder needs remarks"
).split()


def cached_tasks(store: Store, index: Index) -> Iterator[tuple[str, Union[Task, Exception]]]:
    """Each id with its task, of which only ROW_FACTS count, or the error that reading it gave."""
    memo = f"tasks {store.root}"
    names = store.names()
    old, new = index.recall(memo) or {}, {}
    for name in names:
        known, facts = old.get(name, (None, {}))
        try:
            stamp = file_stamp(os.stat(store.path(name)))
            if stamp == known and len(facts) == len(ROW_FACTS):
                task = Task(name, store.root)
                vars(task).update(facts)
            else:
                task = store.load(name)
                facts = {fact: getattr(task, fact) for fact in ROW_FACTS}
        except (OSError, OrcError) as error:
            yield name, error
            continue
        if task.status not in ("running", "interrupted"):  # those depend on the lease too
            new[name] = stamp, facts
        yield name, task
    if new != old:
        index.remember(memo, new)


def wide_warning(rules: Sequence[Any]) -> str:
    return " (Bash permits every command)" if "Bash" in rules else ""


def denial_warning(task: Task, name: str) -> Optional[str]:
    if not task.needs or task.status in ("running", "queued"):
        return None
    line = orc_line("resume", name, "--allow", ",".join(task.needs))
    wide = wide_warning(task.needs)
    return f"Permissions were denied, so work may be undone. Allow them{wide} and go on: {line}"


def task_row(survey: Survey, store: Store, name: str, task: Union[Task, Exception]) -> Session:
    source = store.path(name)
    if not isinstance(task, Task):
        moment = timestamp(os.path.getmtime(store.path(name, "")), precise=True)
        row = Session(name, "task", name, None, store.root, None, None, moment, moment)
        reason = f"Unreadable state: {explain(task)}".replace(f"{store.root}/", "")
        return row._replace(reason=reason, remedies=("remove",), project=store.root, source=source)
    place = survey.locate(task.directory)
    problem, pid = task_problem(task, place), survey.live.get(task.session_id or "")
    ways: tuple[str, ...] = ()
    if problem:
        ways = ("rebuild" if task.origin else "move", "remove")
    if task.status == "running":
        problem, ways = RUNNING, ("takeover",)
    elif pid and pid != store.stray_client(name):
        problem, ways = open_elsewhere(pid), ("jump", "takeover")
    updated = task.updated_at or task.last_activity or timestamp(os.path.getmtime(source))
    created = task.created_at or task.started_at or updated
    created, updated = (text.replace("Z", ".000Z") for text in (created, updated))
    summary = survey.summaries.get(task.session_id or "")
    handle = name if store.root == survey.store.root else f"{store.root}:{name}"
    row = Session(
        id=name,
        kind="task",
        name=task.title,
        session_id=task.session_id,
        directory=task.folder,
        warning=denial_warning(task, handle) or next(iter(task.remarks), None),
        worktree=task.worktree or place.worktree,
        branch=task.branch or task.base_branch or (summary.branch if summary else None),
        created_at=created,
        updated_at=max(updated, summary.updated_at if summary else ""),  # typed turns count too
        reason=problem,
        remedies=ways,
        project=store.root,
        source=source,
        specs=tuple(task.specs),
        status=task.status,
        merged=bool(task.merged),
        kept=True,
    )
    survey.owners.update(dict.fromkeys(task.conversations, row.key))
    survey.imported.add(f"{store.root}:{task.imported_from}")
    return row


def task_rows(survey: Survey) -> list[Session]:
    rows = []
    for store in map(Store, survey.projects):
        try:
            rows += [task_row(survey, store, *each) for each in cached_tasks(store, survey.index)]
        except OSError as error:
            survey.notes.append(explain(error))
    lost = survey.store.lost_names()
    if lost:
        advice = f"Bring them back with: {orc_line('undo')}"
        survey.notes.append(f"{count(len(lost), 'task')} went when .orc/ was deleted. {advice}")
    at_home = survey.root or survey.everywhere or survey.store.root == survey.here
    return [row for row in rows if at_home or row.directory == survey.here]


def orbital_rows(survey: Survey) -> list[Session]:
    roots = dict.fromkeys([survey.here, *survey.projects])
    rows = [row for root in roots for row in orbital_sessions(root)]
    homes = {root: Store.around(root).root for root in {row.project or "" for row in rows}}
    return [r for r in rows if f"{homes[r.project or '']}:{r.id}" not in survey.imported]


# Each source's collector, and whether it is too slow for the selector's first rows. Tasks come
# first: they claim their conversations and the orbital sessions that they were made from.
SOURCES: tuple[tuple[Callable[[Survey], list[Session]], bool], ...] = (
    (task_rows, False),
    (conversation_rows, False),
    (orbital_rows, False),
    (examined_rows, True),
)


def matching(rows: list[Session], query: str, *, folders: bool = False) -> list[Session]:
    """By title, branch and worktree; with `folders`, by their paths too."""
    words = fold(query).split()
    if not words:
        return rows
    texts = (row.words + fold(row.directory or "") * folders for row in rows)
    return [row for row, text in zip(rows, texts) if all(word in text for word in words)]


def named_by(rows: list[Session], query: str) -> list[Session]:
    """A folder's path fits all that is in it, so it counts only when nothing else does."""
    return matching(rows, query) or matching(rows, query, folders=True)


# Search ###########################################################################################

SNIPPET_MARGIN = 70
LIVE_HITS = 500  # the most that the selector or the page takes from a search


def folded_offset(text: str, position: int) -> int:
    """The index in `text` of that position in its folded form, whose length may differ."""
    low, high = (position, position) if text.isascii() else (0, len(text))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(fold(text[:middle])) <= position else (low, middle - 1)
    return low


def match_span(text: str, term: str) -> Optional[tuple[int, int]]:
    """Where a folded term lies in the text."""
    at = fold(text).find(term)
    return (folded_offset(text, at), folded_offset(text, at + len(term))) if at >= 0 else None


def passage(text: str, term: str) -> Optional[str]:
    span = match_span(text, term)
    if not span:
        return None
    start, end = max(span[0] - SNIPPET_MARGIN // 2, 0), span[1] + SNIPPET_MARGIN
    before, after = "…" if start else "", "…" if end < len(text) else ""
    return before + " ".join(text[start:end].split()) + after


def edit_distance(typed: str, word: str) -> int:
    """The slips between what was typed and the word, or its start. Swapping two letters is one."""
    older, row = [0], list(range(len(word) + 1))
    for i, letter in enumerate(typed, 1):
        new = [i]
        for j, other in enumerate(word, 1):
            cost = min(row[j] + 1, new[j - 1] + 1, row[j - 1] + (letter != other))
            if i > 1 and j > 1 and letter == word[j - 2] and typed[i - 2] == other:
                cost = min(cost, older[j - 2] + 1)
            new.append(cost)
        older, row = row, new
    return min(row)


def closest_words(typed: str, words: str) -> list[str]:
    """Of those on the lines of `words`: within one slip, or two for a long word."""
    if typed in words or not 4 <= len(typed) <= 60:
        return [typed]
    slips = 1 if len(typed) < 9 else 2
    # A slip can spoil only one of these pieces, since a letter is left out between them.
    step = (len(typed) + 1) / (slips + 1)
    pieces = [typed[round(n * step) : round((n + 1) * step) - 1] for n in range(slips + 1)]
    near = set()
    for match in re.finditer("|".join(map(re.escape, pieces)), words):
        start, end = words.rfind("\n", 0, match.start()) + 1, words.find("\n", match.start())
        near.add(words[start:end] if end >= 0 else words[start:])
    letters = set(typed)
    likely = (word for word in near if len(letters.difference(word)) <= slips)
    ranked = sorted((edit_distance(typed, w[: len(typed) + slips]), len(w), w) for w in likely)
    return [word for distance, _, word in ranked[:8] if distance == ranked[0][0] <= slips]


def deep_passages(job: tuple[Ref, list[list[str]]]) -> tuple[dict[int, str], list[str]]:
    """For each term that occurs anywhere in a conversation or its subagents, a passage."""
    ref, terms = job
    agent, found, problems = AGENTS[ref.agent], dict[int, str](), list[str]()
    subagents = [path for path in agent.side_files(ref.location) if path.endswith(".jsonl")]
    for path in [None, *subagents]:
        try:
            for turn in agent.turns(agent.ref(path, ref.id) if path else ref, 0, "deep"):
                texts = strings_in(turn.arguments) if turn.kind == "tool" else [turn.text]
                for text in texts if turn.is_shown or turn.kind == "thinking" else ():
                    folded = fold(text)
                    for number, spellings in enumerate(terms):
                        word = next((word for word in spellings if word in folded), None)
                        if word and number not in found:
                            found[number] = passage(text, word) or ""
                if len(found) == len(terms):
                    return found, problems
        except (OSError, OrcError) as error:  # one file hides no other
            if not isinstance(error, FileNotFoundError):
                problems.append(explain(error))
    return found, problems


class Search:
    """Looks through a survey's titles and what was said. A term is a list of its spellings."""

    def __init__(self, survey: Survey, deep: bool = False, limit: Optional[int] = None) -> None:
        self.survey, self.deep, self.limit = survey, deep, limit
        self.refs = survey.refs
        if not survey.everywhere or survey.only != EVERYTHING:
            shown = {row.ref for row in survey.rows()}
            own = [
                c for c in survey.conversations if c.ref in shown or c.summary.id in survey.owners
            ]
            self.refs = [each.ref for each in own]
            del survey.conversations  # a whole reading may find better titles
        survey.index.refresh(self.refs, survey.progress, speech=True)
        self.conversations = survey.conversations
        self.spellings: list[str] = []  # those that the last rows were found by

    def exactly(self, phrases: Sequence[str]) -> list[Session]:
        terms = [[fold(phrase)] for phrase in phrases if phrase.strip()]
        if not terms:
            raise OrcError("there is nothing to search for. Give a word or a phrase.", "usage")
        return self.rows(terms)

    def nearly(self, phrases: Sequence[str]) -> list[Session]:
        """With the closest words in place of those that occur nowhere."""
        titles = [each.summary.title or each.summary.fallback for each in self.conversations]
        titles += [row.name for row in task_rows(self.survey)]
        named = "\n".join(set(re.findall(r"\w+", fold(" ".join(titles)))))
        words, terms = f"{self.survey.index.words(self.refs)}\n{named}", []
        for phrase in filter(str.strip, phrases):
            pieces = re.split(r"(\w+)", fold(phrase))
            choices = [closest_words(p, words) if n % 2 else [p] for n, p in enumerate(pieces)]
            terms.append(list(map("".join, itertools.islice(itertools.product(*choices), 16))))
        return [row._replace(approximate=True) for row in self.rows(terms)] if all(terms) else []

    def holdings(self, terms: list[list[str]]) -> dict[Ref, dict[int, Callable[[], str]]]:
        """For each conversation and each term that it holds, a way to get the passage."""
        index, found = self.survey.index, collections.defaultdict[Ref, dict[int, Any]](dict)
        probes = [(n, w, w.encode(errors="replace")) for n, term in enumerate(terms) for w in term]

        def cut(ref: Ref, at: int, word: str, probe: bytes) -> str:
            return passage(index.turn_with(ref, at, probe), word) or ""

        def look(ref: Ref, at: int, folded: bytes) -> None:
            for number, word, probe in probes:
                if probe in folded:
                    found[ref].setdefault(number, functools.partial(cut, ref, at, word, probe))

        index.visit(self.refs, look)
        jobs = [(ref, terms) for ref in self.refs if self.deep and len(found[ref]) < len(terms)]
        for apart in (True, False):
            own = [job for job in jobs if AGENTS[job[0].agent].has_files == apart]
            costs = [cost_of(ref) * 4 for ref, _ in own]
            for batch in on_all_cores(deep_passages, own, costs, self.survey.progress):
                for (ref, _), (passages, problems) in batch:
                    self.survey.notes += problems
                    for number, text in passages.items():
                        found[ref].setdefault(number, functools.partial(str, text))
        return found

    def rows(self, terms: list[list[str]]) -> list[Session]:
        """Those in which every term occurs: title matches first, then the most recent."""
        survey, held = self.survey, self.holdings(terms)
        self.spellings = [word for term in terms for word in term]

        def may_match(each: Conversation) -> bool:
            title = fold(each.summary.title or each.summary.fallback)
            return bool(held.get(each.ref)) or any(word in title for word in terms[0])

        # Rows are dear, so only these get one; but every project still counts.
        _ = survey.projects, survey.summaries, survey.folders
        survey.conversations = list(filter(may_match, self.conversations))
        rows, holders = survey.rows(), collections.defaultdict[str, dict[int, Any]](dict)
        for ref, summary, _ in survey.conversations:
            holders[survey.owners.get(summary.id, summary.id)].update(held.get(ref, {}))
        survey.conversations = self.conversations
        titled, spoken = [], []
        for row in rows:
            title = fold(row.name)
            present = [next((word for word in term if word in title), None) for term in terms]
            missing = [number for number, word in enumerate(present) if not word]
            if not missing:
                titled.append(row._replace(snippet=passage(row.name, present[0] or "")))
            elif all(number in holders[row.key] for number in missing):
                spoken.append((row, holders[row.key][missing[0]]))
        if self.limit is not None:
            titled, spoken = titled[: self.limit], spoken[: max(self.limit - len(titled), 0)]
        return titled + [row._replace(snippet=cut()) for row, cut in spoken]


def phrases_in(query: str) -> list[str]:
    """The words of a typed query. Those in double quotes stay together."""
    return [quoted or word for quoted, word in re.findall(r'["“]([^"”]+)["”]|(\S+)', query)]


def matching_places(events: list[Json], query: str) -> tuple[list[int], list[str]]:
    """The offsets of the turns that hold any of a query's phrases, or else the closest words."""
    said = [
        (e["offset"], fold(e["text"]))
        for e in events
        if e["type"] in ("prompt", "command", "reply")
    ]
    terms = [fold(phrase) for phrase in phrases_in(query) if phrase.strip()]
    if terms and not any(term in text for _, text in said for term in terms):
        words = "\n".join({word for _, text in said for word in re.findall(r"\w+", text)})
        terms = [
            near for word in re.findall(r"\w+", fold(query)) for near in closest_words(word, words)
        ]
    return sorted({at for at, text in said if any(term in text for term in terms)}), terms


def search_apart(survey: Survey, query: str, nearly: bool = True) -> list[Session]:
    """In a process of its own, so that a screen or a server stays quick."""
    request = json.dumps([survey.here, survey.everywhere, survey.only, phrases_in(query), nearly])
    status, answer, errors = program_answer(*self_command(), "_search", request, seconds=None)
    if status:
        raise OrcError(errors.removeprefix("orc: ") or "the search failed. Try again.")
    return [Session(*fields) for fields in json.loads(answer)]


def answer_search(request: str) -> str:
    """The other end of `search_apart`."""
    directory, everywhere, only, phrases, nearly = json.loads(request)
    search = Search(Survey(directory, everywhere, only=Filter(*only)), limit=LIVE_HITS)
    rows = search.exactly(phrases) or (search.nearly(phrases) if nearly else [])
    return json.dumps([row._replace(ref=None) for row in rows])


# Prompts ##########################################################################################

PHASE_BRIEFS = {
    "spec": "Read the code that this task touches and work out what has to change. Do not"
    " implement it yet. Your summary is the plan that the next phase works from: the intended"
    " behaviour, the files to change, the edge cases, and how to tell that it works.",
    "implement": "Make the change. Follow the conventions of the code around it, finish what you"
    " start, and leave unrelated code alone.",
    "test": "Show that the change works. Add or update tests for the new behaviour and its edge"
    " cases, run them and the existing ones, and mend what fails. If you could not run them, say"
    " so; never report a result that you did not see.",
    "docs": "Bring the documentation in line with the change: the README, reference pages, help"
    " texts and comments that it made wrong or incomplete.",
    "review": "Review the whole change as a careful colleague would: against the task, for bugs,"
    " missed cases, security problems and needless complexity. Mend what you find.",
}
HOW_TO_REPORT = (
    "Nobody is watching this run. End your turn with the structured report. Its status is"
    " `complete` when this phase is done, `continue` when work remains that you can do in another"
    " turn, or `blocked` when you cannot go on without an answer or a permission; then put the"
    " question in the summary. Later phases see your summary and not this conversation."
)


def phase_prompt(task: Task, specs: dict[str, str]) -> str:
    """Never starts with the user's text: the client would run a leading `/clear`."""
    parts = [
        f"You are working on {task.id}, in its {task.phase} phase.",
        f"<task>\n{task.title}\n</task>",
    ]
    for path, text in specs.items():
        parts.append(f"<file path={json.dumps(path)}>\n{text.strip()}\n</file>")
    for phase in task.phases[: task.phases.index(task.phase)]:
        if phase in task.summaries:
            parts.append(f'<summary phase="{phase}">\n{task.summaries[phase]}\n</summary>')
    parts.append(PHASE_BRIEFS[task.phase])
    if task.iteration > 1:
        parts.append("An earlier attempt may have done part of this. Check the files first.")
    parts += [task.undone] if task.undone else []
    return "\n\n".join([*parts, *message_parts(task), HOW_TO_REPORT])


def message_parts(task: Task) -> list[str]:
    return [f"<message>\n{task.pending}\n</message>"] if task.pending else []


def continuation_prompt(task: Task, resumed: bool) -> str:
    parts = [f"Continue {task.id} with iteration {task.iteration} of the {task.phase} phase."]
    if resumed:
        parts[0] = f"Resuming after a stop. {parts[0]}"
        if task.last_summary:
            parts.append(f"Where you left off:\n{task.last_summary}")
        parts.append(
            "Take in anything that the user has said here since. A command may have been cut off"
            " and files may have changed, so check their state before you rely on it."
        )
    if task.undone:
        parts.append(task.undone)
    if task.pending:
        parts += ["Act on this message first:", *message_parts(task)]
    return "\n\n".join([*parts, HOW_TO_REPORT])


# Workspace ########################################################################################

SPEC_LIMIT = 256 * KB
IGNORED_LIMIT = 100 * MB  # of ignored files that are saved with a removed worktree


def one_at_a_time(store: Store) -> ContextManager[None]:
    """Git's own locks fail at once, so changes to branches and worktrees take turns."""
    return locked(f"{git_folder(store.root) or store.folder}/orc.lock", 600)


def keep_conversation(store: Store, session_id: str) -> bool:
    kept = Shelf(store.shelf).keep(session_id)
    store.mirror(*(f"{store.shelf}/{session_id}.jsonl{ending}" for ending in ("", LINK) if kept))
    return kept


def read_spec(store: Store, task: Task, name: str) -> str:
    """From the task's worktree if it has the file, else from the project."""
    folders = [task.directory, store.root] if task.origin else [store.root]
    paths = [os.path.join(folder, name) for folder in folders]
    return read_text(next(filter(os.path.exists, paths), paths[-1]), SPEC_LIMIT)


def task_checkout(task: Task) -> Optional[str]:
    """The working tree that the task changes. In a hollow worktree git would find the wrong one."""
    place = locate(task.directory)
    if task.awaits_worktree or task_problem(task, place) or not find_program("git"):
        return None
    return place.checkout


def shared_folder(task: Task) -> Optional[str]:
    """What the task would fight over with another; None while it awaits a worktree of its own."""
    if task.awaits_worktree:
        return None
    return locate(task.directory).checkout or task.directory


def checkpoint_ref(task: Task, number: int, commit: str) -> str:
    # The hash in the name: refs outlive a deleted .orc/, whose task numbers then start again.
    return f"refs/orc/{task.id}/{number}-{commit[:8]}"


def rescue_commit(task: Task, root: str, commit: str) -> str:
    """Keep a commit of a task that is being removed. Gives its ref."""
    ref = f"refs/orc/removed/{task.id}-{commit[:8]}"
    git(root, "update-ref", ref, commit)
    return ref


def has_passed_on(task: Task, checkout: str, commit: str) -> bool:
    passed = (each["commit"] for each in task.rewindable if each.get("passed"))
    known = filter(functools.partial(resolve_commit, checkout), passed)
    return any(not changed_files(checkout, each, commit) for each in known)


def add_checkpoint(task: Task, checkout: str, commit: str, label: str) -> Json:
    number = max((each["number"] for each in task.checkpoints), default=0) + 1
    git(checkout, "update-ref", checkpoint_ref(task, number, commit), commit)
    checkpoint = {
        "number": number,
        "label": label,
        "commit": commit,
        "time": timestamp(),
        "phase": task.phase,
        "finished": list(task.finished),
        "iteration": task.iteration,
        "session": task.session_id if task.briefed else None,
    }
    # The check passed on the files that Claude left, and says nothing of later edits.
    if task.passed and (label == f"after {task.phase}" or has_passed_on(task, checkout, commit)):
        checkpoint["passed"] = True
    task.checkpoints.append(checkpoint)
    task.snapshot = commit
    return checkpoint


def take_checkpoint(task: Task, label: str, tree: Optional[str] = None) -> Optional[Json]:
    """Save the task's files, uncommitted and untracked ones too. None outside git."""
    checkout = task_checkout(task)
    if not checkout:
        return None
    tree = tree or present_tree(checkout)
    commit = commit_tree(checkout, tree, f"{task.id}: {label}", ORC_IDENTITY)
    return add_checkpoint(task, checkout, commit, label)


def choose_checkpoint(task: Task, checkout: str, wanted: Optional[str]) -> Json:
    """By number, label or hash; without one, the latest that differs from the files now."""
    tree = None if wanted else present_tree(checkout)
    for each in reversed(task.rewindable):
        if tree and changed_files(checkout, tree, each["commit"]):
            return each
        by_hash = wanted and len(wanted) >= 7 and each["commit"].startswith(wanted)
        if by_hash or (wanted or "").lower() in (str(each["number"]), each["label"]):
            return each
    what = f"no checkpoint {one_line(wanted)}" if wanted else "no checkpoint with other files"
    advice = f"They are listed by: {orc_line('show', task.id)}"
    raise OrcError(f"{task.id} has {what}. {advice}", "missing")


def rewind_position(task: Task, checkpoint: Json) -> None:
    task.snapshot, task.merged = checkpoint["commit"], None
    task.passed = checkpoint.get("passed") is True
    task.is_set_up = task.is_set_up and checkpoint["label"] != "start"
    task.phase, task.finished = checkpoint["phase"], list(checkpoint["finished"])
    task.iteration, task.session_id = checkpoint["iteration"], checkpoint["session"]
    task.briefed, task.adopt_latest, task.last_summary = bool(task.session_id), False, None
    task.phase_sessions.pop(task.phase, None)
    if task.session_id:
        task.phase_sessions[task.phase] = task.session_id


def fresh_worktree_name(task: Task) -> str:
    """Never one used before: the client would reset that name's branch and drop its commits."""
    return f"{task.id.lower()}-{os.urandom(3).hex()}"


def furnish_worktree(root: str, path: str) -> None:
    """Give a worktree that orc made what Claude gives its own."""
    import shutil

    sparse = CLAUDE.worktree_setting(root, "sparsePaths")
    if sparse and ask_git(path, "sparse-checkout", "init", "--cone") is not None:
        git(path, "sparse-checkout", "set", *sparse)
    for name in CLAUDE.worktree_setting(root, "symlinkDirectories"):
        if os.path.isdir(f"{root}/{name}") and not os.path.lexists(f"{path}/{name}"):
            os.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
            os.symlink(f"{root}/{name}", f"{path}/{name}")
    if not os.path.isfile(f"{root}/.worktreeinclude"):
        return
    named = git_names(root, "ls-files", "--others", "--ignored", "--exclude-from=.worktreeinclude")
    listed = "".join(f"./{name}\0" for name in named if not name.endswith("/"))
    ignored = run_git(root, "check-ignore", "-z", "--stdin", stdin=listed).stdout
    for name in os.fsdecode(ignored).split("\0")[:-1]:
        if not os.path.lexists(f"{path}/{name}") and not os.path.islink(f"{root}/{name}"):
            os.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
            shutil.copy2(f"{root}/{name}", f"{path}/{name}")


def plan_worktree(task: Task, notify: Notify) -> None:
    """Get ready for the one launch that has the client make the task's worktree.

    The client's first turn follows at once, at the worktree's top. So for a task that has a set-up,
    or that began in a subfolder, orc makes it.
    """
    place = locate(task.directory)
    if not place.root or not place.checkout:
        return  # the client's own error says what is wrong
    path = f"{place.root}{CLAUDE_WORKTREES}/{task.worktree}"
    task.subfolder = task.directory[len(place.checkout) + 1 :]
    if task.base_commit and os.path.isfile(f"{path}/.git") and not locate(path).problem:
        enter_worktree(task, path, notify)  # an earlier launch made it, and died before saying so
        return
    if task.base_commit or not task.worktree:
        task.worktree = fresh_worktree_name(task)
    task.base_commit = resolve_commit(task.directory, "HEAD")
    task.base_branch = current_branch(task.directory)
    hide_worktrees_folder(place.root)
    left = [line[3:] for line in git_names(task.directory, "status", "--porcelain", "--no-renames")]
    if left:
        names = ", ".join(left[:5]) + (", …" if left[5:] else "")
        notify(f"Its worktree starts from the last commit, without your uncommitted files: {names}")
    if task.base_commit and (task.setup or task.subfolder):
        path = f"{place.root}{CLAUDE_WORKTREES}/{task.worktree}"
        branch = f"worktree-{task.worktree}"
        with one_at_a_time(Store(place.root)):
            git(place.root, "worktree", "add", "--lock", "-b", branch, path, task.base_commit)
        furnish_worktree(place.root, path)
        enter_worktree(task, path, notify)


def enter_worktree(task: Task, path: str, notify: Notify) -> None:
    if not locate(path).worktree or locate(path).checkout == locate(task.directory).checkout:
        raise OrcError(f"Claude Code started in {path}, not in a new worktree. Check its version.")
    task.origin, task.directory, task.branch = task.directory, path, current_branch(path)
    if task.base_commit:
        words = ("--no-gpg-sign", "-p", task.base_commit, f"{task.base_commit}^{{tree}}")
        start = git(path, "commit-tree", *words, env=ORC_IDENTITY)
        add_checkpoint(task, path, start, "start").update(iteration=0, session=None)
    os.makedirs(task.folder, exist_ok=True)
    notify(f"Working in {task.folder}, on the branch {task.branch}.")


def mend_worktree(task: Task, notify: Notify) -> None:
    """Rebuild the task's worktree if it is gone. Any other missing folder is an error."""
    problem = task_problem(task, locate(task.directory))
    if not problem:
        os.makedirs(task.folder, exist_ok=True)  # git keeps no empty subfolder
        return
    root = locate(task.origin).root if task.origin else None
    if not root or not task.branch:
        advice = f"Put it back, or name its new place: {orc_line('continue', '--select')}"
        raise OrcError(f"{task.id} cannot run. {problem}: {task.directory}. {advice}")
    skipped = rebuild_worktree(root, task.directory, task.branch, task.snapshot)
    furnish_worktree(root, task.directory)
    os.makedirs(task.folder, exist_ok=True)
    task.is_set_up = False
    source = f"{task.branch} and its last checkpoint" if task.snapshot else task.branch
    notify(f"{problem}: rebuilt {task.directory} from {source}.")
    if skipped:
        versions = f"The checkpoint's versions are in the commit {task.snapshot}."
        notify(f"The branch has other versions of {', '.join(skipped)}, which stay. {versions}")


def task_repository(task: Task) -> str:
    root = locate(task.origin or task.directory).root
    if not root:
        raise OrcError(f"{task.id} is not in a git repository, so it has no record of its files.")
    return root


def latest_files(task: Task) -> Optional[str]:
    """A tree or commit of the task's files: as they are, or for a lost worktree as last saved."""
    checkout = task_checkout(task)
    # In a shared folder, what changed after the task stopped is not its work.
    current = task.origin or task.status in ("running", "interrupted")
    return present_tree(checkout) if checkout and current else task.snapshot


def worktree_tip(task: Task) -> Optional[str]:
    if task_checkout(task):
        return resolve_commit(task.directory, "HEAD")
    last_seen = task.snapshot and f"{task.snapshot}^"
    return resolve_commit(task_repository(task), task.branch or "") or last_seen


class Changes(NamedTuple):
    """A task's own work, between two trees. `diff` shows it, and `merge` brings exactly it."""

    start: str
    end: str
    merged: bool = False  # there is nothing new, and this is what its last merge brought


def task_changes(task: Task) -> Optional[Changes]:
    root, end = task_repository(task), latest_files(task)
    if (not task.checkpoints and not task.origin) or not end:
        return None
    if task.origin:
        # Once the base branch has been merged into it, that branch's changes are not its own.
        merging = resolve_commit(task.directory, "MERGE_HEAD") if task_checkout(task) else None
        tips = filter(None, (worktree_tip(task), merging))
        start = ask_git(root, "merge-base", f"refs/heads/{task.base_branch}", *tips)
        start = start or task.base_commit or "HEAD"
        if not task.merged or changed_files(root, start, end):
            return Changes(start, end)
    if task.merged:
        return Changes(task.merged_from or task.base_commit or task.merged, task.merged, True)
    return Changes((task.rewindable or task.checkpoints)[0]["commit"], end)


def diff_text(task: Task, changes: Optional[Changes], *words: str) -> str:
    if not changes:
        return ""
    return git(task_repository(task), "diff-tree", "-r", "-M", *changes[:2], *words)


def diff_files(task: Task, changes: Optional[Changes], patch: str) -> list[Json]:
    """Each file of a patch, with its true name and what became of it."""
    fields, files = iter(diff_text(task, changes, "-z", "--name-status").split("\0")[:-1]), []
    sections = iter(re.split(r"(?m)^diff --git .*\n", patch)[1:])
    kinds = {"A": "new", "D": "deleted", "R": "renamed"}
    for status in fields:
        old = next(fields) if status[0] == "R" else None
        # A file that became a link, or the reverse, has two sections.
        text = "".join(itertools.islice(sections, 2 if status == "T" else 1))
        files.append(
            {
                "name": next(fields),
                "old_name": old,
                "change": kinds.get(status[0], "changed"),
                "patch": text,
            }
        )
    return files


def unsaved_work(task: Task) -> list[str]:
    """The changes and commits that exist only in the task's worktree or on its branch."""
    root, tip, files = task_repository(task), worktree_tip(task), latest_files(task)
    if not tip:
        return []
    own = f"--exclude={task.branch}"
    tips = filter(None, (tip, resolve_commit(root, task.branch or "")))
    elsewhere = ("--not", own, "--branches", "--tags", "--remotes")
    commits = git(root, "log", "--format=commit %h %s", *tips, *elsewhere)
    changes = changed_files(root, tip, files) if files else []
    lines = [*(f"{letter} {name}" for letter, name in changes), *commits.splitlines()]
    if task_checkout(task):
        lines += [f"work in the repository {name}" for name in nested_work(task.directory)]
    elif list_folder(task.directory):
        lines.append(f"the files left in {task.directory}")
    return lines


def refuse_unmergeable(task: Task, changes: Changes) -> None:
    """Where a merge would succeed and yet bring only a part of the work."""
    path, go = task.directory, f"cd {shell_word(task.directory)} &&"
    operation = unfinished_operation(path) or (git(path, "ls-files", "--unmerged") and "merge")
    if operation:
        way = "git bisect reset" if operation == "bisect" else f"git {operation} --continue"
        advice = f"Finish or abort it, then merge again:\n  {go} {way}"
        raise OrcError(f"a {operation} is under way in {task.id}'s worktree. {advice}", "busy")
    if (
        task.branch
        and resolve_commit(path, task.branch)
        and not is_ancestor(path, task.branch, "HEAD")
    ):
        advice = f"Go back to it, or merge it there:\n  {go} git merge {shell_word(task.branch)}"
        raise OrcError(f"the worktree lacks commits of its branch. {advice}", "busy")
    before = tree_entries(path, changes.start)
    modules = ask_git(path, "config", "-f", ".gitmodules", "--get-regexp", r"\.path$") or ""
    for name in nested_repositories(path):
        if not is_gitlink(before.get(name)) and f".path {name}\n" not in f"{modules}\n":
            away = shell_line(
                ["mv", f"{name}/.git", f"{git_folder(path)}/{os.path.basename(name)}.git"]
            )
            advice = f"Make it a submodule, or plain files, then merge again:\n  {go} {away}"
            raise OrcError(
                f"{name} is a repository of its own, and would arrive empty. {advice}", "busy"
            )
    for name in nested_work(path):
        advice = f"Commit and push it in {path}/{name}, then merge again."
        raise OrcError(f"the submodule {name} has work that a merge would leave. {advice}", "busy")


def commit_files(task: Task, message: str, env: dict[str, str], hooks: bool) -> None:
    """Commit all that is in the worktree. Its index stays as it is."""
    with staged_files(task.directory) as staged:
        if run_git(
            task.directory, "diff-index", "--cached", "--quiet", "HEAD", env=staged
        ).returncode:
            words = (
                *hook_flags(task_repository(task), hooks),
                "commit",
                "--no-gpg-sign",
                "-F",
                "-",
            )
            env = {**env, "GIT_INDEX_FILE": staged["GIT_INDEX_FILE"]}
            git(task.directory, *words, env=env, stdin=message)


def merge_worktree(task: Task, saved: Saved, message: Optional[str], hooks: bool) -> None:
    """Merge into the base branch, or change nothing."""
    root, path, branch = task_repository(task), task.directory, task.base_branch or ""
    env = {} if ask_git(path, "var", "GIT_COMMITTER_IDENT") else ORC_IDENTITY
    subject = f"{clip(one_line(task.title), 72)} ({task.id})"
    base, head = git(root, "rev-parse", f"refs/heads/{branch}"), git(path, "rev-parse", "HEAD")
    saved.note(base=base, head=head, index=git(path, "write-tree"))
    advice = (
        f"If a hook refused it, mend that or skip it: {orc_line('merge', task.id, '--no-verify')}"
    )
    try:
        commit_files(task, message or subject, env, hooks)
        work = git(path, "rev-parse", "HEAD")
        merged = work
        if not is_ancestor(root, base, work) or (message and work == head):
            merged = merged_commit(root, base, work, message or f"Merge {subject}", env, hooks)
        saved.hold(root, merged, base, saved.commit("index"))
        saved.note(work=work, merged=merged)
        advice = "Commit, stash or finish what you were doing, then merge again."
        move_branch(root, branch, base, merged)
    except OrcError as error:
        git(path, "reset", "--quiet", "--soft", head)
        if error.kind == "busy":
            steps = f"git add -A && git commit -m {task.id}; git merge {shell_word(branch)}"
            advice = "Resolve it in the worktree, commit, and merge again:"
            advice += f"\n  cd {shell_word(path)} && {steps}"
        raise OrcError(
            f"{task.id} was not merged: {error}. No branch changed. {advice}", "busy"
        ) from None
    git(path, "reset", "--quiet", work)


def bulky_ignored(task: Task) -> dict[str, int]:
    """The largest ignored files and folders, until the rest is small enough to save.

    One with a repository in it is always saved.
    """
    sizes, bulky = dict[str, int](), {}
    for entry in ignored_names(task.directory) if task_checkout(task) else ():
        name, path = entry.rstrip("/"), f"{task.directory}/{entry.rstrip('/')}"
        if any(folder in sizes for folder in folders_above(name)):
            continue
        if not is_real_folder(path):
            sizes[name] = os.lstat(path).st_size
        elif not any(".git" in folders + files for _, folders, files in os.walk(path)):
            sizes[name] = folder_size(path)
    total = sum(sizes.values())
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if total > IGNORED_LIMIT:
            bulky[name] = sizes[name]
            total -= sizes[name]
    return bulky


def is_copy_of(path: str, original: str) -> bool:
    import filecmp

    if os.path.islink(path):
        return os.path.islink(original) and os.readlink(path) == os.readlink(original)
    if os.path.isdir(path):
        return all(is_copy_of(f"{path}/{n}", f"{original}/{n}") for n in os.listdir(path))
    return os.path.isfile(original) and filecmp.cmp(path, original, shallow=False)


def stow_worktree(task: Task, saved: Saved, dropped: Iterable[str]) -> None:
    """Move the worktree and git's record of it into the entry, whole, and delete its branch.

    Only then are files deleted: the `dropped` ones, and those that git's index has as they are.
    """
    import shutil

    root, path, clean = task_repository(task), task.directory, list[str]()
    tip = resolve_commit(root, f"refs/heads/{task.branch}")
    saved.note(tip=tip)
    saved.hold(root, tip)
    if task_checkout(task):
        rows = [line.split(None, 4) for line in git_names(path, "ls-files", "--stage", "-v")]
        names = [line.partition("\t")[2] for line in git_names(path, "ls-files", "--stage")]
        staged = {f"{row[3]}/{name}": f"{row[1]} {row[2]}" for row, name in zip(rows, names)}
        saved.hold(root, tree_of(path, staged), resolve_commit(path, "HEAD"))
        edited = set(git_names(path, "diff", "--name-only", "--no-renames"))
        plain = (n for row, n in zip(rows, names) if row[0] == "H" and row[1].startswith("100"))
        edited.update(filtered(path, names))
        clean = [name for name in plain if name not in edited]
        write_atomic(f"{saved.folder}/from-index", os.fsencode("\0".join(clean)))
    record = worktree_records(root).get(path)
    saved.note(record=record and os.path.basename(record))
    for source, name in ((path, "worktree"), (record, "record")):
        if source and os.path.lexists(source):
            shutil.move(source, f"{saved.folder}/{name}")
    for name in (*clean, *dropped):
        place = f"{saved.folder}/worktree/{name}"
        if is_real_folder(place):
            shutil.rmtree(place)
        else:
            remove_file(place)
    if task.branch and task.branch != task.base_branch and not checkout_of(root, task.branch):
        ask_git(root, "branch", "-D", task.branch)


def unstow_worktree(task: Task, saved: Saved) -> None:
    import shutil

    root, path, tip = task_repository(task), task.directory, saved.commit("tip")
    record = f"{git_folder(root)}/worktrees/{os.path.basename(member(saved.facts, 'record', str))}"
    moves = {f"{saved.folder}/record": record, f"{saved.folder}/worktree": path}
    moves = {source: target for source, target in moves.items() if os.path.lexists(source)}
    for target in filter(os.path.lexists, moves.values()):
        raise OrcError(f"{target} is in the way. Move it, then undo again.", "busy")
    if tip and task.branch and resolve_commit(root, f"refs/heads/{task.branch}") != tip:
        git(root, "branch", task.branch, tip)
    if is_within(path, root + CLAUDE_WORKTREES):
        hide_worktrees_folder(root)
    for source, target in moves.items():
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(source, target)
    if os.path.exists(f"{saved.folder}/from-index"):
        # The project may have been moved since.
        write_atomic(f"{path}/.git", os.fsencode(f"gitdir: {record}\n"), mode=0o644)
        write_atomic(f"{record}/gitdir", os.fsencode(f"{path}/.git\n"), mode=0o644)
        with open(f"{saved.folder}/from-index", "rb") as file:
            names = os.fsdecode(file.read()).split("\0")
        absent = "\0".join(name for name in names if not os.path.lexists(f"{path}/{name}"))
        git(path, "checkout-index", "-u", "-z", "--stdin", stdin=absent)


# User commands ####################################################################################

COMMAND_SECONDS = {"setup": 1800, "verify": 1800, "notify": 60}
COMMAND_NAMES = {"setup": "set-up", "verify": "check", "notify": "notification"}
OUTPUT_TAIL = 8 * KB
CONFIGURABLE = ("setup", "verify", "notify", "worktree", "model", "allow", "timeout")


def configured(directory: str) -> Json:
    """The values of `git config orc.NAME`. A clone or an agent could plant any that is tracked."""
    words = ("config", "-z", "--show-origin", "--get-regexp", r"^orc\.")
    fields, checkout = (ask_git(directory, *words) or "").split("\0"), locate(directory).checkout
    values: Json = {}
    for origin, setting in zip(fields[::2], fields[1::2]):
        key, has_value, value = setting.removeprefix("orc.").partition("\n")
        path = real_path(os.path.join(checkout or directory, origin.partition(":")[2]))
        if key not in CONFIGURABLE:
            continue
        if origin.startswith("file:") and path != real_path(os.path.expanduser("~/.gitconfig")):
            tops = (top for top in locate(directory)[:2] if top and is_within(path, top))
            if any(ask_git(top, "ls-files", "--", f":(literal){path}") for top in tops):
                advice = f"Remove it there, and set it with: git config orc.{key} VALUE"
                raise OrcError(f"orc.{key} is set in the tracked file {path}. {advice}")
        if key == "worktree":
            value = {"1": "true", "0": "false"}.get(value, value) if has_value else "true"
        values[key] = [*values.get(key, []), value] if key == "allow" else value
    return values


def commands_digest(task: Task) -> Optional[str]:
    commands = [task.setup, task.verify, task.notify]
    if not any(commands):
        return None
    import hashlib

    return hashlib.sha256(json.dumps(commands).encode()).hexdigest()


def accept_commands(task: Task) -> None:
    """Noted outside the project, since a clone or an agent could write a task's state too."""
    digest = commands_digest(task)
    if digest:
        set_mark("accepted", digest, "commands")


def are_accepted(task: Task) -> bool:
    digest = commands_digest(task)
    return not digest or digest in member(read_marks(), "accepted", dict)


def command_lines(task: Task) -> list[str]:
    return [f"{name}: {getattr(task, name)}" for name in COMMAND_SECONDS if getattr(task, name)]


class Ran(NamedTuple):
    failure: Optional[str]  # in words; None if it succeeded
    output: str  # its end
    stopped: bool = False  # by us, for a pause

    def event(self, kind: str, command: str) -> Json:
        text = f"The {COMMAND_NAMES[kind]} {self.failure or 'succeeded'}: {command}"
        return {"text": text, "command": kind, "failed": bool(self.failure), "output": self.output}


def run_user_command(store: Store, task: Task, kind: str, must_stop: Callable[[], bool]) -> Ran:
    import subprocess
    import tempfile

    facts = {"TASK": task.id, "STATUS": task.status, "TITLE": task.title, "REASON": task.reason}
    env = {f"ORC_{k}": printable(value or "")[:8000] for k, value in facts.items()}
    folder = task.folder if os.path.isdir(task.folder) else store.root
    seconds = float(COMMAND_SECONDS[kind])
    with contextlib.suppress(KeyError, ValueError, OrcError):
        seconds = as_positive_amount(configured(folder)["timeout"])
    deadline, failure, stopped = time.monotonic() + seconds, None, False
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            ["sh", "-c", getattr(task, kind)],
            cwd=folder,
            env={**os.environ, **env, "PWD": folder},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        wait_until(lambda: process.poll() is not None or must_stop(), seconds)
        if process.poll() is None:
            stopped = time.monotonic() < deadline
            failure = "was stopped" if stopped else f"ran past its time limit of {seconds:g} s"
            signal_group(process.pid, "SIGTERM")
            wait_until(lambda: process.poll() is not None, 3)
            signal_group(process.pid, "SIGKILL")
        if process.wait() and not failure:
            failure = f"failed with exit status {process.returncode}"
        output.seek(max(os.fstat(output.fileno()).st_size - OUTPUT_TAIL, 0))
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.read().decode(errors="replace"))
    return Ran(failure, text.strip(), stopped)


class Notification:
    """Around a run and its lease, so that the command runs once the task is free to act on."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pending: list[tuple[Task, Optional[int]]] = []

    def plan(self, task: Task) -> None:
        """While the lease is still held. A lock tells others that the command is yet to end."""
        if task.notify and task.status in ("completed", "blocked", "failed"):
            self.pending.append((task, try_lock(self.store.path(task.id, "notify.lock"))))

    def __enter__(self) -> "Notification":
        return self

    def __exit__(self, *details: object) -> None:
        for task, lock in self.pending:
            send_notification(self.store, task)
            if lock is not None:
                os.close(lock)


def send_notification(store: Store, task: Task) -> None:
    interrupts: list[bool] = []

    def must_stop() -> bool:
        return bool(interrupts) or os.path.exists(store.path(task.id, "stop"))

    with contextlib.suppress(OSError, OrcError), handling_signals(lambda: interrupts.append(True)):
        if are_accepted(task):
            ran = run_user_command(store, task, "notify", must_stop)
            store.log(task.id, "ran", **ran.event("notify", task.notify or ""))


def is_notifying(store: Store, name: str) -> bool:
    return is_locked(store.path(name, "notify.lock"))


# Runner ###########################################################################################

PAUSE_SECONDS = 60.0  # how long a pause waits for the running tool
TAKEOVER_SECONDS = 10.0
TAKEN_OVER = "It was taken over from elsewhere."
QUEUE_RETRIES = 10  # the client's own limit; told to outwait usage limits, it would try 300 times
SUMMARY_LIMIT = 16_000


class Stop(NamedTuple):
    status: str
    reason: Optional[str] = None


class Runner:
    """Drives one task, whose lease its caller holds, until it is complete or has to stop."""

    def __init__(self, store: Store, task: Task, show: Callable[[Json], None]) -> None:
        self.store, self.task, self.show = store, task, show
        self.stop_file = store.path(task.id, "stop")
        self.request: Json = {}  # how to stop, once that has been asked for
        self.interrupts = 0
        self.resumed = True
        self.refused = False  # whether the last iteration had a call denied
        self.announced: Optional[str] = None
        self.limit = task.max_iterations  # of this run's iterations in the phase

    def emit(self, kind: str, text: str = "", **facts: Any) -> None:
        self.show(self.store.log(self.task.id, kind, text, **facts))

    def interrupt(self) -> None:
        """Called in a signal handler, so it only counts."""
        self.interrupts += 1

    def ask_to_stop(self, status: str, seconds: float, **facts: Any) -> None:
        self.request = {"status": status, "deadline": time.time() + seconds, **facts}
        with contextlib.suppress(OSError):  # then the deadline stops it
            self.store.request_stop(self.task.id, status, seconds, **facts)

    def stop_requested(self) -> bool:
        if self.interrupts and not self.request:
            self.ask_to_stop("paused", PAUSE_SECONDS)
            self.emit("notice", "Pausing once the running tool is done. Ctrl+C again stops it now.")
        if os.path.exists(self.stop_file):
            self.request = {**self.request, **peek_json(self.stop_file), "asked": True}
        return bool(self.request)

    def is_overdue(self) -> bool:
        return self.interrupts > 1 or time.time() >= member(self.request, "deadline", float)

    def requested_stop(self) -> Stop:
        status = self.request.get("status")
        reason = member(self.request, "reason", str) or None
        return Stop(status if status in ("queued", "failed") else "paused", reason)

    def run(self) -> Task:
        task = self.task
        with handling_signals(self.interrupt):
            try:
                stop = self.run_phases()
            except (OSError, OrcError) as error:
                stop = Stop("failed", explain(error))
            self.checkpoint(f"after {task.phase}" if stop.status == "completed" else stop.status)
            task.move_to(*stop)
            if stop.status == "queued":
                task.not_before = member(self.request, "not_before", str) or None
                if self.request.get("yields") or not task.queue_order:
                    task.queue_order = time.time_ns()
            self.store.save(task)
            remove_file(self.stop_file)
            self.emit("status", task.reason or "", status=task.status, cost=task.cost)
        return task

    def checkpoint(self, label: str) -> None:
        try:
            take_checkpoint(self.task, label)
        except (OSError, OrcError) as error:
            with contextlib.suppress(OSError):
                self.emit("notice", f"No checkpoint was taken: {explain(error)}")

    def run_phases(self) -> Stop:
        task = self.task
        if not task.rewindable:
            self.checkpoint("start")
        # A resume after the last allowed iteration grants as many again.
        self.limit = task.max_iterations * (task.iteration // task.max_iterations + 1)
        while not task.is_done:
            if self.stop_requested():
                return self.requested_stop()
            stop = self.prepare_folder()
            if not stop:
                stop = self.check() if task.is_reported else self.advance()
            if stop:
                return stop
        return Stop("completed")

    def advance(self) -> Optional[Stop]:
        task = self.task
        if task.budget_left <= 0:
            return self.out_of_budget()
        if task.phase in task.finished:
            task.enter_next_phase()
            self.limit = task.max_iterations
            task.use_conversation(new_conversation_id(), briefed=False)
        return self.iterate()

    def run_command(self, kind: str) -> Ran:
        self.store.save(self.task)
        command = getattr(self.task, kind)
        self.emit("notice", f"Running the {COMMAND_NAMES[kind]}: {command}")
        ran = run_user_command(self.store, self.task, kind, self.stop_requested)
        self.emit("ran", **ran.event(kind, command))
        return ran

    def prepare_folder(self) -> Optional[Stop]:
        task, notify = self.task, functools.partial(self.emit, "notice")
        mend_worktree(task, notify)
        if task.awaits_worktree:
            plan_worktree(task, notify)
        if not task.setup or task.is_set_up or task.awaits_worktree:
            return None
        ran = self.run_command("setup")
        if ran.stopped:
            return self.requested_stop()
        if ran.failure:
            return Stop(
                "failed", f"Its set-up {ran.failure}: {task.setup}\n{ran.output[-2000:]}".strip()
            )
        task.is_set_up = True
        return None

    def check(self) -> Optional[Stop]:
        """Claude says that it is done. If the check does not agree, Claude hears why."""
        task = self.task
        ran = self.run_command("verify")
        task.passed = not ran.failure
        if ran.stopped or task.passed:
            return None
        task.finished.remove(task.phase)
        task.tell(
            f"The task is not done: its check `{task.verify}` {ran.failure}. Mend the cause, and"
            f" leave the check as it is. The end of its output:\n<output>\n{ran.output}\n</output>"
        )
        if task.iteration < self.limit:
            return None
        spent = f"After {count(task.iteration, 'iteration')} its check still {ran.failure}."
        return Stop("blocked", f"{spent} Resuming grants {task.max_iterations} more.")

    def out_of_budget(self) -> Stop:
        spent = f"The budget of ${self.task.budget:g} is spent (${self.task.cost:.4f} so far)."
        return Stop("blocked", f"{spent} Resuming grants as much again.")

    def prompt(self, resuming: bool) -> str:
        task = self.task
        if task.briefed and resuming:
            return continuation_prompt(task, self.resumed)
        specs = {}
        for name in task.specs:
            try:
                specs[name] = read_spec(self.store, task, name)
            except FileNotFoundError:
                specs[name] = "(This file was not found.)"
                self.emit("notice", f"The spec file {name} was not found.")
        lead = "Resuming after a stop. Continue from where you were.\n\n" if resuming else ""
        return lead + phase_prompt(task, specs)

    def iterate(self) -> Optional[Stop]:
        """One call of the client. None means: go on."""
        task = self.task
        pid = CLAUDE.open_in(task.session_id)
        if pid:
            return Stop("paused", f"Its conversation was opened in Claude Code (pid {pid}).")
        resuming = bool(
            task.session_id and put_back(CLAUDE, task.session_id, [Shelf(self.store.shelf)])
        )
        if task.session_id and not resuming and CLAUDE.copies(task.session_id):
            task.use_conversation(new_conversation_id(), briefed=False)  # a stub holds the old id
        task.iteration, task.passed = task.iteration + 1, False
        prompt = without_mentions(self.prompt(resuming), task.folder)
        task.last_prompt, task.last_activity, self.resumed = clip(prompt, 2000), timestamp(), False
        self.store.save(task)  # with the id, before the client can write anything under it
        self.announce()
        self.emit("phase", phase=task.phase, iteration=task.iteration, limit=self.limit)
        said = task.pending or ("Continue." if task.briefed and resuming else task.title)
        self.emit("prompt", clip(prompt, 20_000), said=said)
        call = Call(self)
        with call.made(prompt, resuming) as outcome:
            return self.conclude(outcome, call)

    def announce(self) -> None:
        if self.task.session_id and self.task.session_id != self.announced:
            self.announced = self.task.session_id
            self.emit("session", self.announced)

    def conclude(self, outcome: Outcome, call: "Call") -> Optional[Stop]:
        task = self.task
        if outcome.kind == "answered" and outcome.text:
            task.last_summary = clip(outcome.text, 2000)
        if outcome.report:
            self.emit("report", outcome.text, status=outcome.report, cost=task.cost)
        if outcome.report == "complete":
            task.summaries[task.phase] = clip(outcome.text, SUMMARY_LIMIT)
            task.finished.append(task.phase)
            self.store.save(task)  # now, since a checkpoint can take a while
            if task.phase != task.phases[-1]:  # the last one waits for the client's closing hooks
                self.checkpoint(f"after {task.phase}")
            return None
        if outcome.report == "blocked":
            return Stop("blocked", clip(outcome.text, SUMMARY_LIMIT))
        if self.stop_requested() and (outcome.kind != "answered" or task.iteration < self.limit):
            return self.requested_stop()
        if outcome.kind == "budget":
            task.budget_from = min(task.budget_from, max(task.cost - (task.budget or 0), 0))
            return self.out_of_budget()
        if outcome.kind == "missing":
            task.use_conversation(new_conversation_id(), briefed=False)
            self.emit("notice", "Claude Code cannot open that conversation. Starting fresh.")
            return None if call.resuming else Stop("failed", outcome.text)
        if outcome.kind == "stopped":
            return Stop("paused", "Claude Code was stopped by a hook or a signal.")
        if outcome.kind == "failed":
            advice = f"\nTo run it without a worktree: {orc_line('run', task.id, '--no-worktree')}"
            return Stop(
                "failed", clip(outcome.text, 2000) + (advice if task.awaits_worktree else "")
            )
        refused_before, self.refused = self.refused, bool(call.denied)
        in_vain = (refused_before or self.refused) and not call.worked
        if in_vain or (refused_before and self.refused):
            return Stop("blocked", "It cannot go on without a permission that was denied.")
        if task.iteration >= self.limit:
            spent = f"{count(task.iteration, 'iteration')} did not finish the {task.phase} phase."
            return Stop("blocked", f"{spent} Resuming grants {task.max_iterations} more.")
        return None


class Call:
    """Follows one call of the client: records what it does, and stops it when it must."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.store, self.task = runner, runner.store, runner.task
        self.result: Json = {}
        self.denied: list[str] = []
        self.worked = False  # whether any tool call succeeded
        self.resuming = self.answered = self.shelved = False
        self.waiting = False  # between retries there is no tool to wait for
        self.reporting = False  # whether the running tool is the report

    @contextlib.contextmanager
    def made(self, prompt: str, resuming: bool) -> Iterator[Outcome]:
        """After a report the block runs at once, so its checkpoint overlaps the client's exit."""
        runner, task, self.resuming = self.runner, self.task, resuming
        flags = headless_flags(task, runner.stop_file, resuming)
        lease = self.store.path(task.id, "client.lease")
        client = Client(flags, task.folder, lease, queued=task.queue_order is not None)
        stream = client.messages(prompt)

        def follow(until_report: bool) -> Optional[Outcome]:
            for message in stream:
                if message:
                    self.handle(message)
                elif runner.stop_requested() and (self.waiting or runner.is_overdue()):
                    client.stop()
                if until_report and message is self.result:
                    outcome = judge(message, 0, "")
                    if outcome.report:
                        return outcome
            return None

        try:
            reported = follow(until_report=True)
            yield reported or judge(self.result, *client.close())
            if reported:
                follow(until_report=False)
        finally:
            client.close()
            task.last_activity = timestamp()
            self.shelve()

    def take_result(self, result: Json) -> None:
        task, self.result = self.task, result
        task.last_activity = timestamp()
        if task.session_id and total_cost(result):
            task.costs[task.session_id] = round(total_cost(result), 6)
        for call, rules in denied_calls(result):
            if call not in self.denied:
                self.denied.append(call)
                with contextlib.suppress(ValueError):
                    task.needs = list(dict.fromkeys(task.needs + as_tools(rules)))
                if (
                    rules == ["Bash"]
                    and re.fullmatch(r"Bash [^()*\n]{1,290}", call)
                    and is_os_text(call)
                ):
                    task.needs_exactly = list(
                        dict.fromkeys([*task.needs_exactly, f"Bash({call[5:]})"])
                    )
                self.runner.emit("denied", call, allow=",".join(rules))

    def shelve(self) -> None:
        try:
            self.shelved = keep_conversation(self.store, self.task.session_id or "")
        except (OSError, OrcError) as error:
            self.shelved = True
            self.runner.emit("notice", f"No copy of the conversation was kept: {explain(error)}")

    def handle(self, message: Json) -> None:
        runner, started = self.runner, started_conversation(message)
        retry, reset = retry_notice(message), limit_reset(message)
        if started:
            self.confirm(*started)
        elif message.get("type") == "result":
            self.take_result(message)
        elif reset and self.task.queue_order:
            # A reset that is already past, by a wrong clock, must not make the queue spin.
            self.waiting = True
            until = timestamp(reset + 0.5 if reset > time.time() else time.time() + 60)
            reason = f"Usage limit reached. It resets at {local_time(until)}."
            runner.ask_to_stop("queued", 0, not_before=until, reason=reason)
        elif retry:
            self.waiting = True
            runner.emit("retry", retry[1])
            if self.task.queue_order and retry[0] > QUEUE_RETRIES:
                runner.ask_to_stop("failed", 0, reason=retry[1].partition(";")[0])
        elif fallback_notice(message):
            runner.emit("notice", fallback_notice(message))
        for turn in turns_of(message):
            self.record(turn, nested=bool(message.get("parent_tool_use_id")))

    def confirm(self, session_id: str, directory: str) -> None:
        """Take the conversation id and the folder from the client's own report."""
        task = self.task
        if task.awaits_worktree:
            enter_worktree(task, directory, functools.partial(self.runner.emit, "notice"))
        elif directory and not is_same_folder(directory, task.folder):
            raise OrcError(f"Claude Code started in {directory}, not in {task.folder}.")
        elif session_id == task.session_id:
            return
        if session_id != task.session_id:
            task.use_conversation(session_id, briefed=task.briefed and self.resuming)
        self.store.save(task)
        self.runner.announce()

    def record(self, turn: Turn, nested: bool) -> None:
        task = self.task
        if turn.kind in ("reply", "tool", "thinking"):
            self.waiting = False
            if not self.answered:
                self.answered, task.briefed, task.pending, task.undone = True, True, None, None
                self.store.save(task)
            if not self.shelved:
                self.shelve()
        if turn.kind == "reply" and not nested:
            task.last_summary = clip(turn.text, 2000)
        if turn.kind == "tool":
            self.reporting = turn.tool == REPORT_TOOL
        is_work = turn.kind in ("tool", "result") and not self.reporting
        if is_work or turn.kind in ("reply", "error"):
            self.worked = self.worked or (turn.kind == "result" and not turn.failed)
            event = turn.event()
            self.runner.emit(event.pop("type"), event.pop("text"), **event)


# Leases ###########################################################################################


def already_running(name: str, holder: Json) -> OrcError:
    if holder.get("role") == "attach":
        return OrcError(
            f"Task {name} is currently running in interactive Claude (attached by pid"
            f" {holder.get('pid')}). Leave that session first.",
            "busy",
        )
    since = local_time(holder.get("since"), "%H:%M")
    return OrcError(
        f"Task {name} is currently running (pid {holder.get('pid')}, since {since}).\n\nOptions:\n"
        f"  • Wait for it to pause or complete, or pause it: {orc_line('pause', name)}\n"
        f"  • Force takeover: {orc_line('resume', name, '--force')}\n"
        "    (This interrupts the current execution)",
        "running",
    )


def wait_for_lease(store: Store, name: str, grace: Optional[float], reason: str) -> int:
    began = since = time.monotonic()
    asked = 0  # the runner that has been asked to stop
    while True:
        with contextlib.suppress(FileNotFoundError):
            descriptor = try_lock(store.path(name, "lease"))
            if descriptor is not None:
                return descriptor
        store.resolve(name)  # which says so if it was removed meanwhile
        holder, waited = store.holder(name), time.monotonic() - began
        if holder.get("role") == "runner" and grace is not None and waited < grace + 30:
            if holder.get("pid") != asked:
                asked, since = member(holder, "pid", int), time.monotonic()
                store.request_stop(name, "paused", max(grace - waited, 0), reason=reason)
            elif asked > 1 and time.monotonic() > since + grace + 20:
                signal_process(asked, "SIGKILL")  # it hangs, or was suspended with Ctrl+Z
        elif holder and waited > (120 if holder["role"] == "edit" else 0.3):
            raise already_running(name, holder)
        time.sleep(0.02)


def take_lease(
    store: Store, name: str, notify: Notify, grace: Optional[float] = None, reason: str = ""
) -> Lease:
    """Become the task's only writer. With `grace`, a runner gets that many seconds to stop."""
    store.create()
    descriptor = wait_for_lease(store, name, grace, reason)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        store.resolve(name)
        lease = Lease(store, name, descriptor, "edit")
        stop_stray_client(store, name, notify)
        remove_file(store.path(name, "stop"))
        on_failure.pop_all()
    return lease


def stop_stray_client(store: Store, name: str, notify: Notify) -> None:
    pid = store.stray_client(name)
    if not pid:
        return
    notify(f"Stopping the Claude Code process (pid {pid}) that outlived its runner.")
    store.request_stop(name, "paused", 0)  # its hook still watches this file
    for signal_name, seconds in (("", TAKEOVER_SECONDS / 2), ("SIGTERM", 5), ("SIGKILL", 5)):
        if signal_name:
            signal_group(pid, signal_name)
        if wait_until(lambda: not store.stray_client(name), seconds):
            return
    raise OrcError(f"Claude Code (pid {pid}) does not stop. End it, then try again.", "busy")


def hold_back(store: Store, name: str) -> None:
    """For a pause that overtakes a run which was started before it, and has no lease yet."""
    facts = {"order": birth_order(), "time": time.time()}
    write_atomic(store.path(name, "hold"), json.dumps(facts).encode(), durable=False)


def is_held_back(store: Store, name: str) -> bool:
    hold = peek_json(store.path(name, "hold"))
    recent = abs(time.time() - member(hold, "time", float)) < 60
    return recent and birth_order() < member(hold, "order", list)


def refuse_if_open(task: Task) -> None:
    pid = CLAUDE.open_in(task.session_id)
    if pid:
        raise OrcError(
            f"Task {task.id} is currently running: its conversation is open in Claude Code"
            f" (pid {pid}). Leave that session first; --force stops only orc's own runner.",
            "busy",
        )


@contextlib.contextmanager
def editing(store: Store, name: str, notify: Notify) -> Iterator[Task]:
    """A stopped task, under its lease, saved afterwards."""
    with take_lease(store, name, notify):
        task = store.load(name)
        yield task
        store.save(task)


def mend_and_save(store: Store, task: Task, notify: Notify) -> None:
    """Saved at once, since a rebuilt worktree needs its set-up again whatever happens next."""
    was_set_up = task.is_set_up
    mend_worktree(task, notify)
    if was_set_up != task.is_set_up:
        store.save(task)


def logging_to(store: Store, name: str, notify: Notify) -> Notify:
    def notice(text: str) -> None:
        store.log(name, "notice", text)
        notify(text)

    return notice


# File actions #####################################################################################


def journal_of(store: Store) -> Journal:
    return Journal(store.vault, store.root)


def save_task(store: Store, name: str, operation: str, batch: str = "") -> Saved:
    """Begin an entry with the task's state as it is stored."""
    saved = journal_of(store).begin(operation, name, batch=batch)
    for file in TASK_FILES if operation == "rm" else TASK_FILES[:1]:
        with contextlib.suppress(FileNotFoundError):
            copy_file(store.path(name, file), f"{saved.folder}/{file}")
    return saved


def undo_line(name: str) -> str:
    return f"Undo it with: {orc_line('undo', name)}"


def rewindable_checkout(store: Store, task: Task, notify: Notify) -> str:
    refuse_if_open(task)
    task_repository(task)  # which refuses outside git
    mend_and_save(store, task, notify)
    checkout = task_checkout(task)
    if not checkout or not task.rewindable:
        merged = "is merged and its worktree is gone. Undo it with git revert."
        why = merged if task.merged else "has no checkpoints yet. Run it first."
        raise OrcError(f"{task.id} {why}")
    for other in store.tasks():
        if other.status == "running" and task_checkout(other) == checkout:
            raise OrcError(f"{other.id} is running in the same folder. Pause it first.", "busy")
    return checkout


def reset_effect(task: Task, reset: Reset) -> tuple[str, bool]:
    """What it would change, in words, and whether some of that is not the task's work."""
    verbs = {"A": "bring back", "D": "delete"}
    stopped = task.snapshot if task.status != "interrupted" else None
    since = {
        name for _, name in changed_files(reset.checkout, stopped or reset.present, reset.present)
    }
    lines, foreign = [], False
    for letter, name in reset.changes():
        foreign = foreign or name in since
        note = "  (changed since the task stopped)" if name in since else ""
        lines.append(f"{verbs.get(letter, 'revert'):10} {one_line(name)}{note}")
    files = f"{count(len(lines), 'file')}:{indented(lines)}" if lines else "no file."
    return f"changes {files}", foreign


Proceed = Callable[[bool, Reset], bool]  # hears whether changes not the task's are affected


def rewind_task(
    store: Store, task: Task, wanted: Optional[str], notify: Notify, proceed: Proceed
) -> None:
    """The caller holds the lease."""
    checkout = rewindable_checkout(store, task, notify)
    checkpoint = choose_checkpoint(task, checkout, wanted)
    target = f"checkpoint {checkpoint['number']} ({checkpoint['label']})"
    reset = Reset.plan(checkout, checkpoint["commit"])
    effect, foreign = reset_effect(task, reset)
    notify(f"Rewinding {task.id} to {target} {effect}")
    if not proceed(foreign, reset):
        return
    present = take_checkpoint(task, "before rewind", reset.present) or {}
    if foreign:
        present["foreign"] = True  # so that it outlives the task
    if task.status in ("blocked", "failed"):
        present.update(status=task.status, reason=task.reason)
    store.save(task)
    saved = save_task(store, task.id, "rewind")
    saved.note(files=present["commit"])
    reset.copy_filtered(f"{saved.folder}/filtered")
    reset.apply()
    rewind_position(task, checkpoint)
    stopped = "paused" if task.session_id else "created"
    task.move_to("completed" if task.is_done else stopped)
    if checkpoint.get("status") in ("blocked", "failed"):  # as it was before an earlier rewind
        task.status, task.reason = checkpoint["status"], member(checkpoint, "reason", str) or None
    task.undone = None
    if task.session_id:
        task.undone = (
            f"The user rewound this task to {target} of {checkpoint['time']}. What was done after"
            f" that is undone, though you may remember it. Check the files. It {clip(effect, 3000)}"
        )
    store.save(task)
    store.log(task.id, "notice", f"Rewound to {target}.")
    forward = orc_line("rewind", task.id, str(present["number"]))
    notify(f"{undo_line(task.id)}\nThose files stay a checkpoint too: {forward}")


def merge_task(
    store: Store,
    name: str,
    notify: Notify,
    message: Optional[str] = None,
    hooks: bool = True,
    batch: str = "",
) -> str:
    with editing(store, name, notify) as task, one_at_a_time(store):
        if not task.origin:
            why = "is already merged" if task.merged else "has no worktree, so nothing to merge"
            raise OrcError(f"{name} {why}. See its changes with: {orc_line('diff', name)}")
        refuse_if_open(task)
        mend_and_save(store, task, notify)
        root, branch, changes = task_repository(task), task.base_branch, task_changes(task)
        if not changes or not resolve_commit(root, f"refs/heads/{branch}"):
            lost = f"{branch}, where it began, is gone" if branch else "it began on no branch"
            raise OrcError(
                f"{lost}. Commit in {task.directory}, then merge {task.branch} yourself."
            )
        refuse_unmergeable(task, changes)
        outcome = f"{name} has nothing that is not already in {branch}."
        if not changes.merged and changed_files(root, *changes[:2]):
            if changed_files(root, task.snapshot or changes.start, changes.end):
                take_checkpoint(task, "before merge", changes.end)  # a hook may rewrite files
                store.save(task)
            saved = save_task(store, name, "merge", batch)
            try:
                merge_worktree(task, saved, message, hooks)
            except OrcError:
                saved.delete(root)
                raise
            task.merged_from, outcome = changes.start, f"Merged {name} into {branch}."
            take_checkpoint(task, "merged")
        task.merged = git(task.directory, "rev-parse", "HEAD")
    if task.status != "completed":
        outcome += f" It is still {task.status}."
    store.log(name, "notice", outcome)
    return outcome


Consent = Callable[[str], bool]  # to deleting what cannot be saved


def remove_task(
    store: Store, name: str, force: bool, notify: Notify, consent: Consent, batch: str = ""
) -> str:
    """Its conversations stay with Claude, as hidden rows. In a shared folder its files stay too."""
    with take_lease(store, name, notify), one_at_a_time(store):
        try:
            task = store.load(name)
        except OrcError as error:
            if not force:
                advice = f"To remove it unread: {orc_line('rm', name, '--force')}"
                raise OrcError(f"{error}\n{advice}") from None
            save_task(store, name, "rm", batch)
            copy_file(store.path(name), f"{store.folder}/{name}.unreadable.yaml")
            store.discard(name)
            return f"Removed {name}. Any worktree that it had is left. {undo_line(name)}"
        refuse_if_open(task)
        rescue, dropped = "", dict[str, int]()
        if task.origin:
            refuse_if_in_use(store, task)
            work = unsaved_work(task)
            if work and not force:
                raise unmerged_work(task, work)
            dropped = unsaveable(task, force, consent)
            rescue = rescue_work(task, notify) if work else ""
            store.save(task)
        saved, shelf = save_task(store, name, "rm", batch), Shelf(store.shelf)
        for session_id in task.conversations:
            ref = put_back(CLAUDE, session_id, [shelf])  # in case ours is the last copy
            if ref:
                Shelf(f"{saved.folder}/conversations").put(ref)
        if task.origin:
            stow_worktree(task, saved, dropped)
        for session_id in task.conversations:
            set_mark("hidden", session_id, timestamp(precise=True))
            for each in (shelf, Shelf(f"{store.vault}/conversations")):
                each.forget(CLAUDE, session_id)
        store.discard(name)
        rescue = discard_checkpoints(task, saved) + rescue
    return f"Removed {name}.{deleted_note(dropped)} {undo_line(name)}{rescue}"


def checkpoint_refs(task: Task) -> dict[str, Optional[str]]:
    return {checkpoint_ref(task, c["number"], c["commit"]): c["commit"] for c in task.checkpoints}


def discard_checkpoints(task: Task, saved: Saved) -> str:
    """Gives the way back to those that hold the user's own work."""
    root = locate(task.origin or task.directory).root
    if not root or not task.checkpoints:
        return ""
    rescue = ""
    for each in task.checkpoints:
        if each.get("foreign") and resolve_commit(root, each["commit"]):
            ref = rescue_commit(task, root, each["commit"])
            rescue += f"\nYour own changes that a rewind took away are kept at {ref}."
    saved.hold(root, *checkpoint_refs(task).values())
    set_refs(root, dict.fromkeys(checkpoint_refs(task)))
    return rescue


def refuse_if_in_use(store: Store, task: Task) -> None:
    for other in store.tasks():
        inside = other.id != task.id and is_within(other.directory, task.directory)
        if inside and other.status != "completed":
            advice = "Finish or remove that first."
            raise OrcError(f"{other.id} works in its worktree. {advice}", "busy")


def unmerged_work(task: Task, work: list[str]) -> OrcError:
    listed = indented(map(one_line, work[:50]))
    return OrcError(
        f"{task.id}'s worktree has work that exists nowhere else:{listed}"
        f"\nMerge it: {orc_line('merge', task.id)}"
        f"\nOr remove it anyway: {orc_line('rm', task.id, '--force')}",
        "busy",
    )


def rescue_work(task: Task, notify: Notify) -> str:
    """Keep unmerged work for good. Gives the way back to it."""
    mend_worktree(task, notify)
    root, commit = task_repository(task), (take_checkpoint(task, "removed") or {})["commit"]
    ref, tip = rescue_commit(task, root, commit), resolve_commit(root, task.branch or "")
    if tip and not is_ancestor(root, tip, commit):  # the worktree had left its branch
        rescue_commit(task, root, tip)
    back = shell_line(["git", "branch", f"recovered-{task.id.lower()}", ref], root)
    return f"\nIts work is also kept at {ref}. To get it back as a branch:\n  {back}"


def unsaveable(task: Task, force: bool, consent: Consent) -> dict[str, int]:
    """The ignored files that would be deleted for good, once that is agreed to."""
    bulky, root = bulky_ignored(task), task_repository(task)
    unique = [
        n for n in bulky if not force and not is_copy_of(f"{task.directory}/{n}", f"{root}/{n}")
    ]
    listed = indented(f"{one_line(name)} ({byte_size(bulky[name])})" for name in unique)
    problem = f"{task.id}'s worktree has ignored files that are too large to save:{listed}"
    if unique and not consent(problem):
        raise OrcError(f"{problem}\nMove them away, or delete them for good with --force.", "busy")
    return bulky


def deleted_note(dropped: dict[str, int]) -> str:
    return f" Too large to save, and deleted: {', '.join(dropped)}." if dropped else ""


def is_merged(task: Task) -> bool:
    if not task.origin or task.status in ("running", "queued") or not task.base_branch:
        return False
    tip = worktree_tip(task)
    by_hand = task.status == "completed" and tip != task.base_commit
    if not tip or not (task.merged or by_hand) or CLAUDE.open_in(task.session_id):
        return False
    return is_ancestor(task_repository(task), tip, task.base_branch) and not unsaved_work(task)


def clean_worktree(
    store: Store,
    name: str,
    dry_run: bool,
    force: bool,
    notify: Notify,
    consent: Consent,
    batch: str,
) -> Optional[tuple[int, dict[str, int]]]:
    """Remove a merged task's worktree. Gives its size, and what was too large to save."""
    with take_lease(store, name, notify), one_at_a_time(store):
        task = store.load(name)
        if not is_merged(task):
            return None
        refuse_if_in_use(store, task)
        size, dropped = folder_size(task.directory), unsaveable(task, force, consent)
        if not dry_run:
            saved = save_task(store, name, "clean", batch)
            task.merged = worktree_tip(task)
            stow_worktree(task, saved, dropped)
            size = max(size - folder_size(f"{saved.folder}/worktree"), 0)
            task.directory, task.origin = task.origin or store.root, None
            task.isolated, task.worktree, task.is_set_up = False, None, False
            task.checkpoints = [{**each, "cleaned": True} for each in task.checkpoints]
            store.save(task)
    return size, dropped


# Undo #############################################################################################


class Undoing(NamedTuple):
    """Taking one entry back. A reversal says what it will do, and does it if `proceed` agrees."""

    store: Store
    saved: Saved
    notify: Notify
    proceed: Callable[[bool], bool]  # hears if changes that came later are affected
    tips: dict[str, str]  # where branches are once the entries before it are undone

    def earlier(self) -> Task:
        return self.store.read(self.saved.subject, f"{self.saved.folder}/state.yaml")

    def announce(self, effect: str, foreign: bool = False) -> bool:
        saved = self.saved
        when = local_time(saved.facts.get("time"))
        self.notify(f"Undoing the {saved.operation} of {saved.subject} ({when}) {effect}")
        return self.proceed(foreign)

    def restore_state(self, present: Task) -> None:
        """Checkpoints and costs that came since are not forgotten."""
        task = self.earlier()
        known = {each["number"] for each in task.checkpoints}
        later = [each for each in present.checkpoints if each["number"] not in known]
        if self.saved.operation == "clean":  # they are of another folder
            later = [{**each, "cleaned": True} for each in later]
        task.checkpoints += later
        task.costs, task.allow = {**task.costs, **present.costs}, present.allow
        if present.last_activity != task.last_activity and self.saved.operation == "rewind":
            task.undone = "The user took back the rewind, and all since is undone. Check the files."
        self.store.save(task)
        self.store.log(task.id, "notice", f"The {self.saved.operation} was undone.")


def undo_rm(undoing: Undoing) -> bool:
    store, saved, name = undoing.store, undoing.saved, undoing.saved.subject
    worktree = ", with its worktree and branch" if "tip" in saved.facts else ""
    if not undoing.announce(f"brings back the task and its log{worktree}."):
        return False
    task = Task(name, store.root)
    with contextlib.suppress(OrcError):  # it was removed unread
        task = undoing.earlier()
    with one_at_a_time(store):
        if worktree:
            unstow_worktree(task, saved)
        root = locate(task.origin or task.directory).root
        if root and task.checkpoints:
            set_refs(root, checkpoint_refs(task))
    for session_id in task.conversations:
        put_back(CLAUDE, session_id, [Shelf(f"{saved.folder}/conversations")])
        keep_conversation(store, session_id)
        set_mark("hidden", session_id, None)
    if store.is_vacant(name):
        store.revive(name, saved.folder)
    return True


def undo_clean(undoing: Undoing, task: Task) -> bool:
    if not undoing.announce("brings back its worktree and branch."):
        return False
    unstow_worktree(undoing.earlier(), undoing.saved)
    undoing.restore_state(task)
    return True


def undo_rewind(undoing: Undoing, task: Task) -> bool:
    checkout = rewindable_checkout(undoing.store, task, undoing.notify)
    reset = Reset.plan(checkout, undoing.saved.commit("files"))
    effect, foreign = reset_effect(task, reset)
    if not undoing.announce(effect, foreign):
        return False
    (take_checkpoint(task, "before undo", reset.present) or {}).update(foreign=foreign)
    undoing.store.save(task)
    reset.copy_filtered(f"{undoing.saved.folder}/filtered-since")
    reset.apply()
    if os.path.isdir(f"{undoing.saved.folder}/filtered"):
        move_over(f"{undoing.saved.folder}/filtered", checkout)
    undoing.restore_state(task)
    return True


def undo_merge(undoing: Undoing, task: Task) -> bool:
    saved, root, branch = undoing.saved, task_repository(task), task.base_branch or ""
    base, merged, work, head = map(saved.commit, ("base", "merged", "work", "head"))
    tip = undoing.tips.get(branch) or resolve_commit(root, f"refs/heads/{branch}")
    is_in = bool(merged and tip and is_ancestor(root, merged, tip))
    if is_in and (tip != merged or git(root, "branch", "--remotes", "--contains", merged)):
        why = "has later commits on top of" if tip != merged else "was pushed with"
        words = ["-m", "1", merged] if merged != work else [f"{base}..{merged}"]
        way = shell_line(["git", "revert", *words], checkout_of(root, branch) or root)
        if merged == work and git(root, "rev-list", "--merges", f"{base}..{merged}"):
            words = ["git", "diff-tree", "-p", "--binary", merged, base]  # no revert can do it
            way = f"{shell_line(words, checkout_of(root, branch) or root)} | git apply --3way"
        raise OrcError(
            f"{branch} {why} {task.id}'s merge, so it is not rewritten. To take the changes out,"
            f" run on {branch}:\n  {way}",
            "busy",
        )
    lines = (
        [f"{letter} {one_line(n)}" for letter, n in changed_files(root, merged, base)]
        if is_in
        else []
    )
    if is_in:
        undoing.tips[branch] = base
    effect = f"moves {branch} back to {base[:8]}:{indented(lines)}"
    if not undoing.announce(effect if is_in else f"marks it as not merged; {branch} stays."):
        return False
    if is_in:
        move_branch(root, branch, merged, base)
    if task_checkout(task) and task.origin and resolve_commit(task.directory, "HEAD") == work:
        if git(task.directory, "write-tree") == git(root, "rev-parse", f"{work}^{{tree}}"):
            git(task.directory, "reset", "--quiet", saved.commit("index"), "--", ".")
            git(task.directory, "reset", "--quiet", "--soft", head)
    earlier = undoing.earlier()
    task.merged, task.merged_from = earlier.merged, earlier.merged_from
    take_checkpoint(task, "merge undone")
    undoing.store.save(task)
    undoing.store.log(task.id, "notice", "The merge was undone.")
    return True


def on_stopped_task(reverse: Callable[[Undoing, Task], bool]) -> Callable[[Undoing], bool]:
    def run(undoing: Undoing) -> bool:
        store, name = undoing.store, undoing.store.resolve(undoing.saved.subject)
        with take_lease(store, name, undoing.notify), one_at_a_time(store):
            task = store.load(name)
            refuse_if_open(task)
            return reverse(undoing, task)

    return run


REVERSALS = {
    "rm": undo_rm,
    "clean": on_stopped_task(undo_clean),
    "rewind": on_stopped_task(undo_rewind),
    "merge": on_stopped_task(undo_merge),
}


def undoable(store: Store, name: Optional[str], problems: list[str]) -> list[Saved]:
    """The newest first."""
    entries = (each for each in journal_of(store).entries(problems) if not each.facts.get("undone"))
    known = (e for e in entries if e.operation in REVERSALS and task_name(e.subject) == e.subject)
    return [each for each in known if name in (None, each.subject)]


def revive_lost(store: Store, name: str) -> None:
    """A task that went with `.orc/`."""
    store.revive(name, f"{store.vault}/tasks/{name}")
    with contextlib.suppress(OrcError):
        task = store.load(name)
        if is_within(task.directory, store.root + CLAUDE_WORKTREES):
            hide_worktrees_folder(store.root)
        for session_id in task.conversations:
            put_back(CLAUDE, session_id, [Shelf(f"{store.vault}/conversations")])
            keep_conversation(store, session_id)


def undo(
    store: Store, name: Optional[str], notify: Notify, proceed: Callable[[bool], bool]
) -> None:
    """The latest command's changes, or the latest change to one task."""
    lost = [each for each in store.lost_names() if name in (None, each)]
    if lost:
        notify(f"Undoing the deletion of .orc/ brings back {', '.join(lost)}.")
        for each in lost if proceed(False) else ():
            revive_lost(store, each)
        return
    problems: list[str] = []
    entries = undoable(store, name, problems)
    for problem in problems:
        notify(problem)
    if not entries:
        raise OrcError(f"there is nothing to undo{f' for {name}' if name else ''}.", "missing")
    batch = [each for each in entries if each.facts.get("batch") == entries[0].facts.get("batch")]
    tips: dict[str, str] = {}
    for saved in batch:
        if REVERSALS[saved.operation](Undoing(store, saved, notify, proceed, tips)):
            saved.note(undone=timestamp())  # its refs stay until it expires


# Task actions #####################################################################################

OFFERED = ("setup", "verify", "notify", "allow", "permission_mode")  # an archive only offers these
TEXT_LIMIT = 64 * KB  # of a title or a message
# The options of a new task, named as in the HTTP API: the attribute that each one sets.
TASK_OPTIONS = {
    "weight": "weight",
    "model": "model",
    "permission_mode": "permission_mode",
    "allow": "allow",
    "max_iterations": "max_iterations",
    "budget": "budget",
    "worktree": "isolated",
    "setup": "setup",
    "verify": "verify",
    "notify": "notify",
}


def checked_option(name: str, check: Callable[[Any], T], value: Any) -> T:
    try:
        return check(value)
    except ValueError as error:
        raise OrcError(f"{name.replace('_', '-')} should be {error}.", "usage", name) from None


def as_filter(agent: Optional[str], since: Optional[str], until: Optional[str]) -> Filter:
    return Filter(
        checked_option("agent", as_choice(AGENTS), agent) if agent else None,
        checked_option("since", lambda text: typed_time(text, False), since) if since else None,
        checked_option("until", lambda text: typed_time(text, True), until) if until else None,
    )


def checked_text(name: str, value: Any) -> str:
    text = checked_option(name, as_text, value).strip() if isinstance(value, str) else ""
    if not text or len(text) > TEXT_LIMIT:
        wanted = f"{name} should be text of 1 to {TEXT_LIMIT:,} characters."
        raise OrcError(f"{wanted} Longer text goes in a spec file.", "usage", name)
    return text


def register(store: Store, task: Task) -> Task:
    """Give a task its number and its first state."""
    task.id, task.created_at = store.take_name(), timestamp()
    task.phase = task.phases[0]
    if task.isolated and not task.worktree:
        task.worktree = fresh_worktree_name(task)
    store.save(task)
    with contextlib.suppress(OSError, OrcError):  # only `--all` needs it
        set_mark("projects", store.root, "tasks")
    return task


def create_task(store: Store, here: str, options: Json) -> tuple[Store, Task]:
    """`options` has `title`, `directory`, `spec` and those of TASK_OPTIONS. Paths start `here`.

    A task in another repository is filed there, so its store comes with it.
    """

    def path_of(text: str) -> str:
        return real_path(os.path.join(here, os.path.expanduser(text)))

    task = Task("", path_of(checked_option("directory", as_path, options.get("directory") or "")))
    task.title = checked_text("title", options.get("title"))
    if not os.path.isdir(task.directory):
        raise OrcError(f"{task.directory} is not a directory. Create it, or name another.")
    root, defaults = locate(task.directory).root, configured(task.directory)
    store = Store(root) if root else store
    if not root:
        defaults.pop("worktree", None)
    for option, attribute in TASK_OPTIONS.items():
        label, value = option, options.get(option)
        if value is None or (value == "" and option not in COMMAND_SECONDS):
            label, value = f"git config orc.{option}", defaults.get(option)
        if value not in (None, ""):
            check = as_new_tools if option == "allow" else TASK_FIELDS[attribute][1]
            setattr(task, attribute, checked_option(label, check, value))
    if task.isolated and not root:
        advice = "Run `git init` and commit there, or leave out --worktree."
        raise OrcError(
            f"a worktree needs a git repository, and {task.directory} is in none. {advice}"
        )
    for path in map(path_of, checked_option("spec", as_list(as_path), options.get("spec") or [])):
        if not os.path.isfile(path):
            raise OrcError(f"the spec file {path} was not found. Check its path.")
        read_text(path, SPEC_LIMIT)
        task.specs.append(store.relative(path))
    accept_commands(task)
    return store, register(store, task)


def import_orbital(row: Session) -> tuple[Store, str]:
    """The task for one of orbital's sessions, made on first use."""
    home = row.project or ""
    store = Store.around(home)
    store.create()
    with locked(f"{store.folder}/import.lock"):
        for task in store.tasks():
            if task.imported_from == row.id:
                return store, task.id
        task = Task("", row.directory or home)
        task.title = f"{row.name}: {', '.join(row.specs)}" if row.specs else row.name
        task.imported_from, task.adopt_latest, task.weight = row.id, True, "trivial"
        task.specs = [store.relative(os.path.join(home, name)) for name in row.specs]
        if row.source.endswith(ORBITAL_WORKTREES):
            task.isolated, task.origin = True, home
            task.worktree = re.sub(r"^\W+|[/\0]", "", row.worktree or "") or None
            task.branch = current_branch(task.directory)
            with contextlib.suppress(ValueError):
                task.branch = task.branch or as_branch(row.branch or "")
                task.base_branch = as_branch(orbital_base_branch(row))
                task.base_commit = ask_git(task.directory, "merge-base", task.base_branch, "HEAD")
        return store, register(store, task).id


def bring_back(store: Store, task: Task, notify: Notify) -> Optional[Ref]:
    """The task's conversation, put back if Claude has deleted it."""
    session_id = task.session_id or ""
    was_there = CLAUDE.find(session_id)
    ref = put_back(CLAUDE, session_id, [Shelf(store.shelf), Shelf.users()])
    if ref and not was_there:
        notify("Claude had deleted this conversation; restored it from orc's copy.")
    return ref


def plan_adoption(store: Store, task: Task, notify: Notify) -> None:
    """With no stored id, take the folder's latest conversation, unless it is someone else's."""
    latest = CLAUDE.latest_in(task.folder)
    owner = next((t.id for t in store.tasks() if latest in t.conversations), task.id)
    pid = CLAUDE.open_in(latest)
    task.briefed = False
    if pid or owner != task.id:
        why = f"belongs to {owner}" if owner != task.id else f"is running (pid {pid})"
        notify(f"No conversation id is stored, and the latest one here {why}. Starting fresh.")
        task.adopt_latest = False
    else:
        notify("No conversation id is stored; using --continue, the latest one in its folder.")


def settle_conversation(
    store: Store, task: Task, notify: Notify, if_lost: Callable[[Task], str], proceed: Proceed
) -> None:
    """Make sure that the task has a conversation to go on in, or an id for a new one."""
    ref = bring_back(store, task, notify) if task.session_id else None
    summary = CLAUDE.summary(ref) if ref else None
    spoken_since = summary and summary.updated_at[:19] > (task.last_activity or "9")[:19]
    if task.phase in task.finished and (task.pending or spoken_since):
        task.finished.remove(task.phase)  # the phase has something new to take in
    if ref or task.phase in task.finished:
        return
    if task.session_id and task.briefed:
        choice, lost = if_lost(task), f"Session {task.session_id} not found or expired."
        if choice == "rewind":
            rewind_to_latest(store, task, notify, proceed)
        elif choice == "ask":
            raise OrcError(lost, "lost")
        elif choice == "cancel":
            raise OrcError("cancelled", "cancelled")
        notify(f"{lost} Starting fresh from {task.phase} phase...")
    elif task.adopt_latest and not task.awaits_worktree:
        plan_adoption(store, task, notify)
        if task.adopt_latest:
            return
    if task.phase not in task.finished:
        task.use_conversation(new_conversation_id(), briefed=False)


def rewind_to_latest(store: Store, task: Task, notify: Notify, proceed: Proceed) -> None:
    own = [each for each in task.rewindable if not each["label"].startswith("before ")]
    if not own:
        raise OrcError(f"{task.id} has no checkpoint to rewind to. Start fresh instead.")
    rewind_task(store, task, str(own[-1]["number"]), notify, proceed)
    task.undone = None  # a new conversation remembers nothing
    if task.phase in task.finished and task.pending:
        task.finished.remove(task.phase)


def start_fresh(task: Task) -> str:
    """The answer about a lost conversation where nobody can be asked."""
    return "fresh"


def apply_run_options(task: Task, options: Json, notify: Notify) -> None:
    if options.get("message") is not None:
        task.tell(checked_text("message", options["message"]))
    elif task.status == "completed" and not (options.get("allow") or options.get("accept")):
        follow_up = orc_line("resume", task.id, "--message", "TEXT")
        raise OrcError(f"{task.id} is completed. Send it a follow-up: {follow_up}")
    granted = checked_option("allow", as_new_tools, options.get("allow") or [])
    if granted and task.briefed and task.session_id:
        task.tell(f"These are allowed now, so try again what was denied: {', '.join(granted)}")
    task.allow, task.needs, task.needs_exactly = list(dict.fromkeys(task.allow + granted)), [], []
    if options.get("budget") is not None:
        task.budget = checked_option("budget", as_positive_amount, options["budget"])
        task.budget_from = task.cost
    elif task.budget_left <= 0 and not options.get("queued"):
        task.budget_from = task.cost
        notify(f"The budget was spent; granting another ${task.budget:g}.")
    if options.get("no_worktree"):
        if task.origin:
            raise OrcError(f"{task.id} already has its worktree. Run it without --no-worktree.")
        task.isolated, task.worktree, task.base_commit = False, None, None


def offer_text(task: Task) -> str:
    listed = indented(f"{name}: {one_line(', '.join(each))}" for name, each in task.offered.items())
    line = orc_line("resume", task.id, "--accept")
    return f"{task.id} came with these, which are not in force:{listed}\nTo accept them: {line}"


def accept_offer(task: Task) -> None:
    for name in (each for each in OFFERED if task.offered.get(each)):
        value = task.offered[name] if name == "allow" else task.offered[name][0]
        setattr(task, name, checked_option(name, TASK_FIELDS[name][1], value))
    task.offered = {}
    accept_commands(task)


def check_takeover(store: Store, name: str, options: Json) -> None:
    """Refuse now, while the runner works on, what `begin` would refuse once it is stopped."""
    check_client_for_tasks()
    apply_run_options(store.load(name), options, lambda text: None)


def point_out_rivals(store: Store, task: Task, notify: Notify) -> None:
    for name in filter(store.has_runner, store.names()):
        with contextlib.suppress(OSError, OrcError):
            if shared_folder(store.read(name)) == shared_folder(task):
                notify(f"{name} is running in the same folder, so their changes will mix.")


def begin(
    lease: Lease,
    options: Json,
    notify: Notify,
    if_lost: Callable[[Task], str] = start_fresh,
    proceed: Proceed = lambda foreign, reset: True,
) -> Task:
    """Check everything, then mark the task as running. The caller then runs or detaches it.

    `options` may have `message`, `allow`, `budget`, `no_worktree`, `accept` and `queued`.
    `if_lost` answers fresh, rewind, cancel or ask when the conversation is gone.
    """
    store = lease.store
    task = store.load(lease.name)
    notify = logging_to(store, task.id, notify)
    check_client_for_tasks()
    refuse_if_open(task)
    if options.get("accept"):
        accept_offer(task)
    if task.offered:
        notify(offer_text(task))
    if not are_accepted(task):
        listed, line = indented(command_lines(task)), orc_line("resume", task.id, "--accept")
        raise OrcError(
            f"{task.id} has commands that you did not give orc:{listed}\nTo run them: {line}"
        )
    for remark in task.remarks:
        notify(remark)
    apply_run_options(task, options, notify)
    if task.merged and task.branch and not task.origin:
        notify(f"Its worktree was removed after the merge, so it goes on in {task.directory}.")
        task.branch = None
    mend_and_save(store, task, notify)
    if not task.isolated:
        point_out_rivals(store, task, notify)
    settle_conversation(store, task, notify, if_lost, proceed)
    if not options.get("queued"):
        task.queue_order = None
    task.merged = None
    task.move_to("running")
    lease.label("runner")
    store.save(task)
    store.log(task.id, "status", status="running")
    return task


def detach(lease: Lease) -> None:
    """Hand a begun task and its lease to a process of its own."""
    store, name = lease.store, lease.name
    words = ["_runner", store.root, name, str(lease.descriptor)]
    pid = spawn_self(words, "/", store.path(name, "runner.log"), [lease.descriptor])
    lease.label("runner", pid)


def pause_task(store: Store, name: str, notify: Notify, seconds: float = PAUSE_SECONDS) -> Task:
    """Returns once the task is saved. One that finishes first stays finished."""
    stoppable = ("running", "queued", "interrupted", "paused")
    active = store.holder(name).get("role") in ("edit", "runner")  # an edit may be a run's start
    if is_notifying(store, name) and not active:
        store.request_stop(name, "paused", 0)
        wait_until(lambda: not is_notifying(store, name), 10)
        return store.load(name)
    task = store.load(name)
    if not active and task.status not in stoppable:
        raise OrcError(f"{name} is not running; it is {task.status}.", "busy")
    if task.status == "paused" and not active:
        return task
    with take_lease(store, name, notify, grace=seconds):
        task = store.load(name)
        if task.status in ("queued", "interrupted"):
            if task.status == "interrupted":
                take_checkpoint(task, "paused")
            set_aside(store, task)
    return task


def set_aside(store: Store, task: Task) -> None:
    task.move_to("paused" if task.session_id else "created")
    store.save(task)
    store.log(task.id, "status", status=task.status, cost=task.cost)


def attach_task(store: Store, name: str, notify: Notify, grace: Optional[float]) -> Task:
    """Open the task's conversation in interactive Claude, as its only writer."""
    import subprocess

    program = CLAUDE.executable()
    with take_lease(store, name, notify, grace) as lease:
        task, starts = store.load(name), store.path(name, "starts.jsonl")
        refuse_if_open(task)
        mend_and_save(store, task, notify)
        if not task.session_id or not bring_back(store, task, notify):
            advice = f"Start one: {orc_line('run', name)}"
            raise OrcError(f"{name} has no conversation to open. {advice}")
        if task.status in ("queued", "interrupted"):
            set_aside(store, task)
        lease.label("attach")
        remove_file(starts)
        store.log(name, "notice", "Opened in interactive Claude.")
        with handling_signals(lambda: None):  # they are Claude's to handle; we have yet to save
            subprocess.call([program, *interactive_flags(task, starts)], cwd=task.folder)
            for session_id in cleared_into(starts):
                keep_conversation(store, task.session_id)
                task.use_conversation(session_id, briefed=False)
                logging_to(store, name, notify)(f"After /clear, its conversation is {session_id}.")
            store.save(task)
            keep_conversation(store, task.session_id)
            take_checkpoint(task, "attached")
            store.save(task)
            remove_file(starts)
    return task


def resume_words(task: Task) -> list[str]:
    words = ["resume", task.id]
    if task.needs:
        words += ["--allow", ",".join(task.needs)]
    in_claudes_words = task.reason and task.reason[:1000] in (task.last_summary or "")
    if task.status == "blocked" and in_claudes_words:
        words += ["--message", "ANSWER"]
    elif task.status == "completed" and not task.needs:
        words += ["--message", "TEXT"]
    return words


def claude_line(task: Task) -> Optional[str]:
    if not task.session_id or task_problem(task, locate(task.directory)):
        return None
    return Launch(CLAUDE, task.folder, CLAUDE.resume_words(task.session_id)).line


def describe_task(task: Task) -> Json:
    """The object of `orc show --json` and of the HTTP API."""
    same = "title status reason weight phase iteration max_iterations session_id worktree"
    same += " branch base_branch model permission_mode allow needs created_at updated_at paused_at"
    same += " not_before phase_sessions summaries checkpoints setup verify notify offered"
    same += " needs_exactly queue_order"
    return {
        "task_id": task.id,
        **{name: getattr(task, name) for name in same.split()},
        "directory": task.folder,
        "verified": task.passed if task.verify else None,
        "summary": task.closing_summary,
        "cost_usd": task.cost,
        "budget_usd": task.budget,
        "spec_files": task.specs,
        "phases": task.phases,
        "finished_phases": task.phases if task.status == "completed" else task.finished,
        "merged": bool(task.merged),
        "problem": task_problem(task, locate(task.directory)),
        "commands": {"orc": orc_line("resume", task.id), "claude": claude_line(task)},
    }


def describe_session(task: Task) -> Json:
    """The object of `orc session --json`."""
    claude = task.session_id and " ".join(["claude", *CLAUDE.resume_words(task.session_id)])
    return {
        "task_id": task.id,
        "session_id": task.session_id,
        "status": task.status,
        "phase": task.phase,
        "paused_at": task.paused_at,
        "resume_commands": {"orc": f"orc resume {task.id}", "claude": claude},
    }


# Row actions ######################################################################################


def shelves_of(row: Session) -> list[Shelf]:
    folders = [Shelf.users().folder, Store(row.project or row.directory or "/").shelf]
    folders += re.findall(r".*/\.orc/conversations(?=/)", row.source)
    return list(map(Shelf, dict.fromkeys(folders)))


def restored(row: Session) -> Ref:
    """A row's conversation where its client looks. A kept one is put back first."""
    agent, session_id = AGENTS[row.agent], row.session_id or ""
    agent.prepare(session_id)
    ref = row.ref
    if agent.has_files:
        if ref and not session_id.startswith(ref.id):  # a kept copy that goes on under a new id
            put_back(agent, (agent.summary(ref) or row).id, shelves_of(row))
        ref = put_back(agent, session_id, shelves_of(row)) if session_id else None
    if not ref:
        advice = f"Go on with: {orc_line('resume', row.id, '--message', 'TEXT')}"
        advice = advice if row.kind == "task" else "Pick another session."
        raise OrcError(f"the conversation of {row.id} is gone. {advice}")
    return ref


def conversation_launch(row: Session, extra: Sequence[str] = (), *, fork: bool = False) -> Launch:
    """How to open a conversation's row, or a task's."""
    agent, directory = AGENTS[row.agent], row.directory or ""
    words = agent.resume_words(row.session_id or "", directory, fork)
    return Launch(agent, directory, [*words, *extra])


def conversation_events(ref: Ref, start: int = 0) -> Iterator[Json]:
    turns = AGENTS[ref.agent].turns(ref, start)
    return paired({"offset": turn.at, **turn.event()} for turn in turns if turn.is_shown)


def end_client(agent: Agent, session_id: str) -> None:
    """On this signal it saves its conversation and leaves."""
    pid = agent.live().get(session_id)
    if pid:
        signal_process(pid, "SIGTERM")
        if not wait_until(lambda: session_id not in agent.live() and not process_start(pid), 15):
            raise OrcError(f"{agent.label} (pid {pid}) does not stop. End it yourself.", "busy")


def set_hidden(row: Session, hidden: bool) -> None:
    set_mark("hidden", row.key, row.updated_at if hidden else None)


def rebuild_session(row: Session, notify: Notify) -> None:
    root, directory = row.project or "", row.directory or ""
    if row.kind == "task":
        with editing(Store(root), row.id, notify) as task:
            mend_worktree(task, notify)
        return
    known = (top for top in worktree_records(root) if is_within(directory, top))
    place = locate(directory)
    top = (place.checkout if place.worktree else next(known, None)) or directory
    rebuild_worktree(root, top, row.branch or "")
    furnish_worktree(root, top)
    os.makedirs(directory, exist_ok=True)
    notify(f"Rebuilt {top} from the branch {row.branch}.")


def move_session(row: Session, typed: str, moved: str, notify: Notify) -> Session:
    """Remember its new folder. `moved` is its id, or the old folder, which takes others along."""
    new = real_path(os.path.expanduser(typed)) if typed else "That"
    if not typed or not os.path.isdir(new):
        raise OrcError(f"{new} is not a directory. Name one that exists.")
    if row.kind == "task":
        with editing(Store(row.project or ""), row.id, notify) as task:
            task.directory = new
    else:
        AGENTS[row.agent].move(row.id, new)
        set_mark("moved", moved, new)
    return row._replace(directory=new)


def apply_remedy(row: Session, remedy: str, folder: str, notify: Notify) -> Optional[Session]:
    """Do what the dialog offered. Gives the row to resume, or None once it is removed."""
    if remedy == "remove":
        if row.source.endswith(ORBITAL_WORKTREES):
            remove_orbital_entry(row)
        else:
            set_hidden(row, True)
        return None
    if remedy == "repair":
        notify(run_repair_script("--repair", row.id).strip())
    elif remedy == "rebuild":
        rebuild_session(row, notify)
    elif remedy == "main":
        row = move_session(row, row.project or "", row.id, notify)
    elif remedy in ("move", "here"):
        row = move_session(row, folder.strip(), row.directory or row.id, notify)
    if not os.path.isdir(row.directory or ""):
        raise OrcError(f"{FOLDER_GONE}: {row.directory}. Put it back first.")
    return row._replace(reason=None, remedies=())


def is_last_copy(row: Session) -> bool:
    """Whether only a shelf still has all of the conversation."""
    return row.kind == "conversation" and not is_within(row.source, AGENTS[row.agent].root())


def why_not_kept(row: Session) -> Optional[str]:
    if row.kind == "task":
        return f"{row.id}'s conversations are already kept, for as long as the task exists."
    if row.kind != "conversation":
        return f"{row.id} needs no keeping: nothing deletes it unasked."
    return None


def set_kept(row: Session, kept: bool) -> None:
    agent, shelf = AGENTS[row.agent], Shelf.users()
    if not row.ref or row.kind != "conversation":
        raise OrcError(why_not_kept(row) or "")
    if not row.id.startswith(row.ref.id):
        row = row._replace(ref=restored(row))
    if kept and row.ref:
        shelf.put(row.ref)
    else:
        shelf.forget(agent, row.id)


# Mending ##########################################################################################


class Report(NamedTuple):
    id: str
    findings: list[Finding]

    @property
    def health(self) -> str:
        effects = {finding.effect for finding in self.findings}
        if effects & {"left_out", "refused"}:
            return "damaged"
        return "unknown" if "unknown" in effects else "healthy"

    def to_json(self) -> Json:
        findings = [finding.to_json() for finding in self.findings]
        return {"id": self.id, "health": self.health, "findings": findings}


def conversation_ref(row: Session) -> Optional[Ref]:
    """Also of a task. It puts nothing back."""
    if row.ref or not row.session_id:
        return row.ref
    found = (shelf.find(CLAUDE, row.session_id) for shelf in shelves_of(row))
    return CLAUDE.find(row.session_id) or next(filter(None, found), None)


def file_findings(ref: Ref) -> list[Finding]:
    try:
        return AGENTS[ref.agent].findings(ref)
    except (OSError, OrcError) as error:
        return [Finding("unreadable", "unknown", explain(error))]


def check_rows(survey: Survey, rows: list[Session]) -> list[Report]:
    refs = [conversation_ref(row) for row in rows]
    files = [ref for ref in refs if ref and AGENTS[ref.agent].has_files]
    batches = on_all_cores(file_findings, files, [cost_of(r) * 8 for r in files], survey.progress)
    found, reports = dict(itertools.chain.from_iterable(batches)), []
    health = functools.cache(lambda name: survey.health(AGENTS[name]) or {})
    for row, ref in zip(rows, refs):
        findings = [Finding("missing", "unknown", "It has no conversation to check.")]
        if ref in found:
            findings = found[ref]
        elif ref:
            verdict, problem = health(ref.agent).get(
                row.id, ("not_examined", "Its store was refused.")
            )
            effect = {"stuck": "refused", "not_examined": "unknown"}.get(verdict, "note")
            remedy = "Repair it with opencode_repair.py." if verdict == "stuck" else ""
            findings = (
                [Finding(verdict, effect, problem, 0, remedy)] if verdict != "healthy" else []
            )
        reports.append(Report(row.id, findings))
    return reports


def users_journal() -> Journal:
    """For conversations, which belong to no one repository."""
    return Journal(data_folder())


def refuse_if_live(agent: Agent, session_id: str) -> None:
    pid = agent.live().get(session_id)
    if pid:
        raise OrcError(f"{agent.label} has {session_id} open (pid {pid}). Leave it first.", "busy")


@contextlib.contextmanager
def rewriting(row: Session) -> Iterator[None]:
    """Around a deliberate change to a conversation. Its kept copies follow the change."""
    agent, session_id = AGENTS[row.agent], row.session_id or ""
    refuse_if_live(agent, session_id)
    shelves = [*shelves_of(row), Shelf(f"{Store(row.project or '/').vault}/conversations")]
    keeping = [shelf for shelf in shelves if shelf.find(agent, session_id)]
    yield
    for shelf in keeping:
        ref = agent.find(session_id)
        if ref:
            shelf.forget(agent, session_id)
            shelf.put(ref)


def replace_unchanged(ref: Ref, lines: Iterable[bytes]) -> None:
    def checked_lines() -> Iterator[bytes]:
        yield from lines
        if (stamp_of(ref.location) or ())[:3] != ref.stamp[:3]:
            raise OrcError("something wrote to it meanwhile, so nothing was changed.", "busy")

    write_atomic(ref.location, checked_lines(), mode=os.stat(ref.location).st_mode & 0o777)


def repair_row(row: Session, force: bool, dry_run: bool) -> tuple[Report, list[Finding]]:
    """What was found, and those findings that were mended, or would be."""
    agent, ref = AGENTS[row.agent], conversation_ref(row) if dry_run else restored(row)
    if not ref:
        raise OrcError(f"{row.id} has no conversation to repair.")
    report = Report(row.id, agent.findings(ref, force))
    mended = [each for each in report.findings if each.edits and (force or not each.needs_force)]
    if mended and not dry_run:
        with rewriting(row):
            saved = users_journal().begin("repair", row.session_id or "", task=row.key)
            copy_file(ref.location, f"{saved.folder}/before")
            replace_unchanged(ref, edited_lines(ref.location, (e for m in mended for e in m.edits)))
            with Lines(ref.location) as lines:
                saved.note(size=lines.size, fingerprint=lines.fingerprint(lines.size))
    return report, mended


def mend_row(row: Session, force: bool) -> str:
    """Of any agent. Gives what was done, in words."""
    if not AGENTS[row.agent].has_files:
        return run_repair_script("--repair", row.id, *["--force"] * force)
    mended = repair_row(row, force, False)[1]
    return (
        f"Repaired:{indented(each.remedy for each in mended)}" if mended else "Nothing was changed."
    )


def repairs_of(session_id: Optional[str]) -> list[Saved]:
    """That can be undone, the newest first. With None, of every conversation."""
    entries = (each for each in users_journal().entries([]) if each.operation == "repair")
    own = (each for each in entries if session_id in (None, each.subject))
    return [each for each in own if "size" in each.facts and not each.facts.get("undone")]


def undo_repair(row: Session, saved: Saved, notify: Notify, dry_run: bool) -> None:
    ref, size, backup = restored(row), member(saved.facts, "size", int), f"{saved.folder}/before"
    with Lines(ref.location) as lines:
        same = lines.size >= size and lines.fingerprint(size) == saved.facts.get("fingerprint")
        if not same or any(turn.is_shown for turn in AGENTS[ref.agent].turns(ref, size)):
            where = f"The file as it was before the repair is {backup}"
            raise OrcError(
                f"{row.id} has gone on since, and those turns would be lost. {where}", "busy"
            )
        notes = lines.read(size, lines.size)
    notify(
        f"Undoing the repair of {row.id} ({local_time(saved.facts.get('time'))}) puts"
        " its old file back."
    )
    if not dry_run:
        with rewriting(row), open(backup, "rb") as file:
            replace_unchanged(ref, itertools.chain(file, [notes]))
        saved.note(undone=timestamp())


# Hand-over ########################################################################################

RETOLD_CHARACTERS = 300_000  # well inside the smallest context of the four clients' models


def retold(turn: Turn) -> Optional[Message]:
    """Thinking and signatures stay behind. A tool call becomes a line of text."""
    if turn.abandoned or (not turn.text.strip() and turn.kind != "tool"):
        return None
    if turn.kind in ("prompt", "command"):
        return Message("user", turn.text)
    if turn.kind == "reply":
        return Message("assistant", turn.text)
    if turn.kind == "tool" and turn.tool != REPORT_TOOL:
        paths = changed_paths(turn)
        what = f"changed {', '.join(paths)}" if paths else clip(one_line(turn.text[:1000]), 200)
        return Message("assistant", f"[Used {turn.tool}: {what}]")
    if turn.kind == "tool":
        return Message("assistant", member(turn.arguments, "summary", str) or "[Reported]")
    if turn.kind == "result" and turn.failed:
        return Message("assistant", f"[A call failed: {clip(one_line(turn.text[:1000]), 200)}]")
    return None


def retelling(turns: Iterable[Turn], room: int = RETOLD_CHARACTERS) -> tuple[list[Message], str]:
    """Messages that take turns, from the user's to the assistant's; and what was left out."""
    messages, summary, note = list[Message](), "", ""
    prompts = []  # their places among the messages
    for turn in turns:
        message = retold(turn)
        if message and turn.kind == "prompt":
            prompts.append(len(messages))
        summary = turn.text if turn.kind == "summary" else summary
        messages += filter(None, [message])
    if sum(len(each.text) for each in messages) > room:
        opening = next(iter(prompts), 0)
        head = [Message("user", shortened(messages[opening].text, room // 4))]
        if summary:
            head.append(
                Message("user", f"[Summary of the earlier part:]\n{shortened(summary, room // 4)}")
            )
        left, tail = room - sum(len(each.text) for each in head), list[Message]()
        for role, text in reversed(messages[opening + 1 :]):
            text = shortened(text, room // 4)
            left -= len(text)
            if left < 0:
                break
            tail.append(Message(role, text))
        missing = count(len(messages) - len(tail) - 1, "turn")
        note = (
            f"It is too long to go whole: {missing} after the first prompt were left out, and any"
            f" of over {room // 4:,} characters cut."
        )
        messages = [*head, Message("user", f"[{note}]"), *reversed(tail)]
    runs = itertools.groupby(messages, key=lambda message: message.role)
    messages = [Message(role, "\n\n".join(each.text for each in run)) for role, run in runs]
    if messages and messages[0].role != "user":
        messages.insert(0, Message("user", "[The first prompt is not known.]"))
    if messages and messages[-1].role == "user":
        messages.append(Message("assistant", "[This was not answered yet.]"))
    return messages, note


def hand_over(row: Session, agent: Agent, notify: Notify) -> Session:
    """A new conversation for that agent, in the same folder. The original is only read."""
    ref, source = conversation_ref(row), AGENTS[row.agent]
    if not os.path.isdir(row.directory or ""):
        advice = f"Recover it first: {orc_line('continue', '--session', row.id)}"
        raise OrcError(f"{FOLDER_GONE}: {row.directory}. {advice}")
    messages, note = retelling(source.turns(ref) if ref else ())
    if not messages:
        raise OrcError(f"{row.id} has no conversation to hand over.")
    title = f"{clip(one_line(row.name), 80)} (from {source.label})"
    name = agent.write(title, row.directory or "", messages)
    if note:
        notify(note)
    return row._replace(id=name, session_id=name, agent=agent.name, kind=agent.kind, name=title)


# Archives #########################################################################################

ARCHIVE_VERSION = 1
ARCHIVE_ENDING = ".orc.tar.gz"
ARCHIVE_BYTES, ARCHIVE_FILES = 2048 * MB, 50_000  # unpacked
ARCHIVE_NAMES = r"manifest\.json|work\.bundle|task/(?:state\.yaml|events\.jsonl)|conversations/.+"


def bundle_work(row: Session, task: Optional[Task], path: str, notify: Notify) -> Json:
    """The commits that no remote has, and on top of them one with the uncommitted work."""
    place = locate(row.directory or "/")
    root, snapshot = place.root, task and task.snapshot
    if place.checkout and not place.problem:
        root, tree = place.checkout, present_tree(place.checkout)
        entries = tree_entries(root, tree)
        archives = set(git_names(root, "ls-files", "--others", "--", f"*{ARCHIVE_ENDING}"))
        if archives:  # of other conversations, which are not to travel with this one
            tree = tree_of(
                root, {name: each for name, each in entries.items() if name not in archives}
            )
        snapshot = commit_tree(root, tree, "Uncommitted work", ORC_IDENTITY)
        left = [*ignored_names(root), *nested_work(root)]
        left = [
            name
            for name in left
            if not re.search(r"(^|/)\.(orc|claude/worktrees)/|^\.claude/$", name)
        ]
        if left:
            notify(
                "Ignored files and nested repositories stay"
                f" here:{indented(map(one_line, left[:30]))}"
            )
    head = root and snapshot and resolve_commit(root, f"{snapshot}^")
    if not root or not snapshot or not head:
        notify("No files go with it: its folder is gone, or is in no git repository with a commit.")
        return {}
    start = f"refs/orc/export/{os.urandom(4).hex()}"
    commits = [snapshot, *(each["commit"] for each in (task.rewindable if task else ()))]
    refs = {f"{start}/{each}": each for each in commits if resolve_commit(root, each)}
    set_refs(root, dict(refs))
    try:
        git(root, "bundle", "create", path, *refs, "--not", "--remotes")
    finally:
        set_refs(root, dict.fromkeys(refs))
    subfolder = (row.directory or "")[len(place.checkout or row.directory or "") + 1 :]
    return {
        "head": head,
        "snapshot": snapshot,
        "subfolder": subfolder,
        "branch": current_branch(root),
    }


def pack_row(row: Session, folder: str, notify: Notify) -> None:
    agent, store = AGENTS[row.agent], Store(row.project or "/")
    task = store.load(row.id) if row.kind == "task" else None
    names = task.conversations if task else [row.session_id]
    refs = {name: conversation_ref(row._replace(session_id=name)) for name in names}
    if not any(refs.values()):
        raise OrcError(f"{row.id} has no conversation to export. Run it first.")
    make_private_folder(f"{folder}/conversations")
    ids = []
    for ref in filter(None, refs.values()):
        ids.append((agent.summary(ref) or ref).id)
        if agent.has_files:
            copy_conversation(
                ref,
                f"{folder}/conversations/{agent.relative_path(ref.location.removesuffix(LINK))}",
            )
        else:
            home = row.directory if os.path.isdir(row.directory or "") else None
            write_records(
                f"{folder}/conversations/{ref.id}.json", [OPENCODE.export(ref.id, home or "/")]
            )
    for file in TASK_FILES if task else ():
        if os.path.exists(store.path(row.id, file)):
            grow_copy(store.path(row.id, file), f"{folder}/task/{file}")
    work = bundle_work(row, task, f"{folder}/work.bundle", notify)
    manifest = {"version": ARCHIVE_VERSION, "agent": row.agent, "title": row.name, "work": work}
    write_records(f"{folder}/manifest.json", [{**manifest, "conversations": ids}])


def export_row(row: Session, output: IO[bytes], notify: Notify) -> None:
    """A tar.gz, with its manifest first."""
    import gzip
    import tarfile
    import tempfile

    with tempfile.TemporaryDirectory(prefix="orc-export-") as folder:
        pack_row(row, folder, notify)
        paths = [f"{top}/{name}" for top, _, names in os.walk(folder) for name in sorted(names)]
        if folder_size(folder) > ARCHIVE_BYTES:
            advice = "Push the repository's commits, or move large files away."
            raise OrcError(f"it is over the limit of {ARCHIVE_BYTES // MB:,} MB. {advice}")
        with gzip.GzipFile("", "wb", 6, output) as packed, tarfile.open(
            None, "w|", packed
        ) as archive:
            for path in paths:
                entry = tarfile.TarInfo(os.path.relpath(path, folder))
                entry.size, entry.mode, entry.mtime = os.path.getsize(path), 0o600, int(time.time())
                with open(path, "rb") as file:
                    archive.addfile(entry, file)


def bad_archive(cause: str) -> OrcError:
    return OrcError(f"the archive is refused, and nothing was written: {cause}. Export it again.")


class Bounded:
    """A stream that refuses any one large read, which only a false header could ask for."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, 0

    def read(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise bad_archive("it has more in it than its entries declare")
        return data


def unpack_archive(source: IO[bytes], folder: str) -> None:
    """Into a scratch folder. Only plain files with expected names get there."""
    import gzip
    import tarfile

    total = 0
    try:
        stream: Any = Bounded(gzip.GzipFile("", "rb", fileobj=source))  # type: ignore[arg-type]
        stream.left = MB
        with tarfile.open(None, "r|", stream) as archive:
            for number, entry in enumerate(archive):
                name, total = entry.name, total + entry.size
                leaves = {"", ".", ".."} & set(name.split("/")) or not is_os_text(name)
                leaves = leaves or name.count("/") > 16
                if leaves or not entry.isreg() or not re.fullmatch(ARCHIVE_NAMES, name):
                    if entry.isdir() and not leaves:
                        continue
                    raise bad_archive(f"{one_line(name)[:100]} is a link, or has no place in it")
                if total > ARCHIVE_BYTES or number >= ARCHIVE_FILES:
                    raise bad_archive(
                        f"it is past the limit of {ARCHIVE_BYTES // MB:,} MB or"
                        f" {ARCHIVE_FILES:,} files"
                    )
                stream.left, file = entry.size + MB, archive.extractfile(entry)
                assert file
                make_private_folder(os.path.dirname(f"{folder}/{name}"))
                write_atomic(
                    f"{folder}/{name}", iter(functools.partial(file.read, MB), b""), durable=False
                )
        while stream.read(64 * KB):  # gzip's checksum is at the very end
            pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise bad_archive(f"it is cut short, damaged or not orc's ({error})") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise bad_archive("it has a file and a folder of one name") from None


class Archive:
    """What an unpacked archive holds, with every value checked."""

    def __init__(self, folder: str) -> None:
        self.folder, manifest = folder, peek_json(f"{folder}/manifest.json")
        if manifest.get("version") != ARCHIVE_VERSION:
            version = one_line(str(manifest.get("version")))[:20]
            raise bad_archive(
                f"its version, {version}, is not one that this orc knows; upgrade orc"
                if manifest
                else "it has no manifest"
            )
        work = member(manifest, "work", dict)
        try:
            self.agent = AGENTS[as_choice(AGENTS)(manifest.get("agent"))]
            as_id = (
                as_conversation
                if self.agent.has_files
                else as_matching(OPENCODE_ID.pattern, "an id")
            )
            self.ids = as_list(as_id)(manifest.get("conversations") or "")
            self.head, self.snapshot = (
                as_commit(work.get(k)) if work else "" for k in ("head", "snapshot")
            )
            self.subfolder = as_subfolder(work["subfolder"]) if work.get("subfolder") else ""
            self.branch = as_branch(work["branch"]) if work.get("branch") else None
        except ValueError as error:
            raise bad_archive(f"its manifest lacks {error}") from None
        self.task = None
        if os.path.exists(f"{folder}/task/state.yaml") and self.agent is CLAUDE:
            try:
                self.task = load_task(read_text(f"{folder}/task/state.yaml", STATE_LIMIT), "", "")
            except OrcError as error:
                raise bad_archive(f"its task cannot be read ({error})") from None
        if self.task:  # it may not lay claim to conversations that are here already
            task = self.task
            task.costs = {name: cost for name, cost in task.costs.items() if name in self.ids}
            task.phase_sessions = {p: n for p, n in task.phase_sessions.items() if n in self.ids}
            task.adopt_latest = False
            for holder in task.checkpoints:
                holder["session"] = holder["session"] if holder["session"] in self.ids else None
            if task.session_id not in self.ids:
                task.use_conversation(new_conversation_id(), briefed=False)
        self.turns = {name: history(self.turns_of(name)) for name in self.ids}

    def ref(self, session_id: str) -> Ref:
        ref = self.agent.find(session_id, f"{self.folder}/conversations")
        if not ref:
            raise bad_archive(f"it lacks the conversation {session_id}")
        return ref

    def document(self, session_id: str) -> Json:
        document = peek_json(f"{self.folder}/conversations/{session_id}.json", ARCHIVE_BYTES)
        if member(document.get("info"), "id", str) != session_id:
            raise bad_archive(f"it lacks the session {session_id}")
        return document

    def turns_of(self, session_id: str) -> Iterator[Turn]:
        if self.agent.has_files:
            return self.agent.turns(self.ref(session_id))
        return OPENCODE.exported_turns(self.document(session_id))


def history(turns: Iterable[Turn]) -> list[int]:
    """What tells whether one copy of a conversation is the beginning of another."""
    own = (turn for turn in turns if turn.is_speech or turn.kind == "tool")
    return [zlib.crc32(turn.text.encode(errors="replace")) for turn in own]


# Import ###########################################################################################


class Import:
    """Puts an archive's work in a new worktree, and its conversations and its task with that."""

    def __init__(self, archive: Archive, here: str, notify: Notify) -> None:
        self.archive, self.agent, self.here, self.notify = archive, archive.agent, here, notify
        self.store, self.survey = Store.around(here), Survey(here, True)
        rows = [
            *self.survey.rows(hidden=True, slow=False),
            *conversation_rows(self.survey, of_tasks=True),
        ]
        rows += database_rows(self.survey)
        self.rows = {
            row.id: row for row in reversed(rows) if row.ref and row.agent == self.agent.name
        }
        self.names = {name: name for name in archive.ids}  # each one's id here
        self.outgrown: list[Session] = []  # replaced by a longer copy with another id

    def relation(self, name: str) -> str:
        """How the copy here stands to the archive's: absent, behind, same, ahead or apart."""
        row, theirs = self.rows.get(self.names[name]), self.archive.turns[name]
        if not row or not row.ref:
            return "absent"
        ours = history(self.agent.turns(row.ref))
        if ours == theirs[: len(ours)]:
            return "same" if ours == theirs else "behind"
        return "ahead" if theirs == ours[: len(theirs)] else "apart"

    def choose_names(self) -> set[str]:
        """Where both have grown, the archive's go on under new ids. Gives the relations then."""
        import hashlib

        while True:
            relations = set(map(self.relation, self.names))
            # OpenCode 2 imports nothing under an id that it has.
            blocked = "behind" in relations and not self.agent.has_files and OPENCODE.is_second()
            if not (blocked or "apart" in relations or {"ahead", "behind"} <= relations):
                return relations
            for name, last in self.names.items():
                if blocked and last in self.rows:
                    self.outgrown.append(self.rows[last])
                seed = hashlib.sha256(last.encode()).digest()
                self.names[name] = (
                    new_conversation_id(seed) if UUID.match(name) else name[:16] + seed[:7].hex()
                )

    def owner(self) -> Optional[Task]:
        return next(
            (t for t in self.store.tasks() if set(t.conversations) & {*self.names.values()}), None
        )

    def try_bundle(self, root: str, bundle: str) -> None:
        """In a scratch store of objects, so that a bad one leaves nothing in the repository."""
        archive, scratch = self.archive, f"{self.archive.folder}/objects"
        objects = os.path.join(root, git(root, "rev-parse", "--git-path", "objects"))
        make_private_folder(f"{scratch}/info")
        write_atomic(f"{scratch}/info/alternates", os.fsencode(objects), durable=False)

        def ask(*words: str) -> str:
            done = run_git(root, *words, env={"GIT_OBJECT_DIRECTORY": scratch})
            return "" if done.returncode else os.fsdecode(done.stdout).strip()

        ask("bundle", "unbundle", bundle)
        if ask("rev-parse", "--verify", f"{archive.snapshot}^") != archive.head:
            raise bad_archive("its bundle is damaged, or lacks the commits that its manifest names")
        for name in folders_above(f"{archive.subfolder}/x") if archive.subfolder else ():
            is_file = ask("cat-file", "-t", f"{archive.snapshot}:{name}") == "blob"
            if is_file or os.path.basename(name).lower() == ".git":
                raise bad_archive(f"its conversation's folder, {one_line(name)}, is no folder")

    def fetch_work(self) -> str:
        """Gives what tells this work from other work."""
        archive = self.archive
        root = locate(self.here).root
        bundle = f"{self.archive.folder}/work.bundle"
        if not archive.snapshot:
            return ""
        if not root:
            raise OrcError(
                f"{self.here} is in no git repository. Import it in a clone, or"
                " name one with --dir."
            )
        done = run_git(root, "bundle", "verify", bundle)
        if done.returncode:
            said = one_line(os.fsdecode(done.stderr))[:300]
            raise OrcError(
                f"this repository cannot take its commits ({said}). Run `git fetch`, or"
                " import it in a clone of the same project."
            )
        self.try_bundle(root, bundle)
        git(root, "bundle", "unbundle", bundle)
        return f"{archive.head} {git(root, 'rev-parse', archive.snapshot + '^{tree}')}"

    def is_there(self, work: str, row: Session) -> bool:
        """Whether that work is in the conversation's folder, or was put there before."""
        place = locate(row.directory or "/")
        if place.problem or not work:
            return not place.problem
        if member(read_marks().get("imported"), row.id, str) == work:
            return True
        top = place.checkout
        return top is not None and work == f"{resolve_commit(top, 'HEAD')} {present_tree(top)}"

    def make_worktree(self) -> str:
        archive, root = self.archive, self.store.root
        name = f"import-{os.urandom(3).hex()}"
        path = f"{root}{CLAUDE_WORKTREES}/{name}"
        hide_worktrees_folder(root)
        with one_at_a_time(self.store):
            git(
                root,
                *NO_HOOKS,
                "worktree",
                "add",
                "--lock",
                "-b",
                f"worktree-{name}",
                path,
                archive.head,
            )
        Reset.plan(path, archive.snapshot).apply()
        changed = (
            n
            for _, n in changed_files(
                root, resolve_commit(root, "HEAD") or archive.head, archive.snapshot
            )
        )
        settings = [
            n
            for n in changed
            if re.search(
                r"(^|/)(\.(claude|codex|gemini|opencode|mcp\.json)|opencode\.jsonc?)(/|$)", n
            )
        ]
        if settings:
            self.notify(
                "It changes an agent's settings, which can run commands. Read them"
                f" first:{indented(map(one_line, settings[:20]))}"
            )
        return path

    def place_work_alone(self, name: str, work: str) -> bool:
        if member(read_marks().get("imported"), name, str) == work:
            return False
        top = self.make_worktree()
        set_mark("imported", name, work)
        self.notify(f"The conversation here has more turns, and stays. The archive's files: {top}")
        return True

    def relocated_lines(self, path: str, directory: str) -> Iterator[bytes]:
        with open(path, "rb") as file:
            for line in [file.read()] if path.endswith(".json") else file:
                for old, new in self.names.items():
                    line = line.replace(old.encode(), new.encode())
                record = record_at(line.decode("utf-8-sig", "replace").strip(), 0)
                moved = self.agent.relocated(record, directory) if record else record
                if moved is not None:
                    yield line if moved == record else as_line(moved) + b"\n"

    def place_file(self, name: str, directory: str) -> None:
        agent, new, ref = self.agent, self.names[name], self.archive.ref(name)
        relative = os.path.relpath(ref.location, f"{self.archive.folder}/conversations")
        relative = (
            relative.replace(name, new) if name in relative else relative.replace(name[:8], new[:8])
        )
        target, old = agent.home_path(relative, directory), self.rows.get(new)
        with rewriting(old) if old else contextlib.nullcontext():
            earlier = restored(old).location if old else None
            if earlier:
                saved = users_journal().begin("import", new)
                copy_conversation(
                    agent.ref(earlier, ref.id),
                    f"{saved.folder}/conversations/{agent.relative_path(earlier)}",
                )
            for source in (ref.location, *([earlier] if earlier else ())):
                for path in agent.side_files(source):
                    inner = os.path.relpath(path, os.path.dirname(source)).replace(name, new)
                    place = f"{os.path.dirname(target)}/{inner}"
                    if not inner.startswith("..") and (
                        source != earlier or not os.path.exists(place)
                    ):
                        grow_copy(path, place)
            make_private_folder(os.path.dirname(target))
            # With the same turns, the file here may have a newer title or a repair.
            source = earlier if earlier and self.relation(name) == "same" else ref.location
            write_atomic(target, self.relocated_lines(source, directory))
            if earlier and earlier != target:
                os.unlink(earlier)

    def place_session(self, name: str, directory: str) -> None:
        text, new = json.dumps(self.archive.document(name)), self.names[name]
        if new != name:  # its messages and parts need new ids too, in the same order
            text = re.sub(r'"((?:msg|prt)_\w{12})(\w{7})\w{7}"', rf'"\1\g<2>{new[-7:]}"', text)
        OPENCODE.load(json.loads(text.replace(name, new)), directory)

    def adapted(self, task: Task, top: str, present: Optional[Task]) -> Task:
        """The archive's task as it is to be here. Its commands and permissions are only offered."""
        blank, store = present or Task("", ""), self.store
        task.offered = {}
        for name in OFFERED:
            value = getattr(task, name)
            if value and value != getattr(blank, name):
                task.offered[name] = value if isinstance(value, list) else [value]
            setattr(task, name, getattr(blank, name))
        task.specs = [
            n
            for n in task.specs
            if all(is_within(real_path(os.path.join(f, n)), f) for f in (top, store.root))
        ]
        task.directory, task.origin, task.imported_from, task.merged = top, None, None, None
        task.queue_order, task.not_before, task.is_set_up, task.isolated = None, None, False, False
        if task.status in ("running", "queued", "interrupted"):
            task.status = "paused"
        task.checkpoints = [c for c in task.rewindable if resolve_commit(top, c["commit"])]
        task.worktree = task.branch = task.snapshot = None
        if self.archive.snapshot:
            wanted = (task.base_branch, self.archive.branch, current_branch(store.root))
            task.base_branch = next((b for b in wanted if b in local_branches(store.root)), None)
            task.isolated, task.origin, task.subfolder = True, store.root, self.archive.subfolder
            task.worktree, task.branch = os.path.basename(top), current_branch(top)
            task.base_commit = resolve_commit(top, task.base_commit or "") or self.archive.head
        return task

    def place_task(self, archived: Task, top: str, present: Optional[Task]) -> Task:
        text = dump_task(archived)
        for old, new in self.names.items():
            text = text.replace(old, new)
        store, task = self.store, self.adapted(load_task(text, "", ""), top, present)
        task.document.pop("task_id", None)
        task.id = present.id if present else store.take_name()
        if present:
            save_task(store, task.id, "import")
        if present and present.origin:
            self.notify(f"Its earlier worktree is left as it is: {present.directory}")
        if self.archive.snapshot:
            set_refs(top, checkpoint_refs(task))
            take_checkpoint(task, "imported")
        if os.path.exists(f"{self.archive.folder}/task/events.jsonl"):
            copy_file(
                f"{self.archive.folder}/task/events.jsonl", store.path(task.id, "events.jsonl")
            )
        store.save(task)
        store.log(task.id, "notice", "Imported.")
        set_mark("projects", store.root, "tasks")
        for session_id in task.conversations:
            keep_conversation(store, session_id)
        return task

    def run(self) -> Json:
        """Gives `id`, `directory` and whether anything `changed`."""
        archive, relations = self.archive, self.choose_names()
        if not self.agent.has_files:
            OPENCODE.refuse_other_generation(archive.document(archive.ids[0]))
        name, owner, work = self.names[archive.ids[0]], self.owner(), self.fetch_work()
        row = self.rows.get(name)
        if row and relations <= {"same", "ahead"}:
            result = {"id": owner.id if owner else name, "directory": row.directory}
            if self.is_there(work, row) or ("ahead" in relations and not work):
                return {**result, "changed": False}
            if "ahead" in relations:
                return {**result, "changed": self.place_work_alone(name, work)}
        for each in self.names.values():
            refuse_if_live(self.agent, each)
        with take_lease(self.store, owner.id, self.notify) if owner else contextlib.nullcontext():
            top = self.make_worktree() if work else self.here
            directory = real_path(f"{top}/{archive.subfolder}")
            directory = directory if is_within(directory, top) else top
            archive.subfolder = directory[len(top) + 1 :]
            os.makedirs(directory, exist_ok=True)
            for old in (each for each in archive.ids if self.relation(each) != "ahead"):
                place = self.place_file if self.agent.has_files else self.place_session
                place(old, directory)
            task = archive.task or owner
            task = task and self.place_task(task, top, owner)
        set_mark("imported", name, work)
        if row and row.directory != directory and not owner:
            self.notify(f"It has moved there from {row.directory}, which is left as it is.")
        for outgrown in self.outgrown:
            set_hidden(outgrown, True)
        if name != archive.ids[0] and not self.outgrown:
            self.notify(
                f"It has gone on both here and there, so both are kept. This one is {name}."
            )
        if task and task.offered:
            self.notify(offer_text(task))
        return {"id": task.id if task else name, "directory": directory, "changed": True}


# Queue ############################################################################################


def queue_of(tasks: Iterable[Task]) -> list[Task]:
    """The tasks that wait or that a dispatcher started, first in first."""
    members = [task for task in tasks if task.status == "queued" or task.queue_order]
    live = [task for task in members if task.status in ("queued", "running", "interrupted")]
    return sorted(live, key=lambda task: task.queue_order or 0)


def enqueue(store: Store, name: str, notify: Notify) -> Task:
    with editing(store, name, notify) as task:
        if task.status == "completed":
            raise OrcError(f"{name} is completed, so there is nothing to queue.")
        if task.status != "queued":
            if task.budget_left <= 0:
                task.budget_from = task.cost
            task.move_to("queued")
            task.queue_order = time.time_ns()
            store.log(name, "status", status="queued")
    return task


def dequeue(store: Store, name: str, notify: Notify) -> None:
    with editing(store, name, notify) as task:
        if task.status != "queued" and not task.queue_order:
            raise OrcError(f"{name} is not in the queue; it is {task.status}.")
        set_aside(store, task)


class Watcher:
    """A store's tasks, read again only when their files change. Cheap enough to poll."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tasks: dict[str, Task] = {}
        self.errors: dict[str, str] = {}  # of those that cannot be read
        self.stamps: dict[str, Stamp] = {}
        self.pulse: Optional[int] = None
        self.next_scan = self.next_probe = 0.0

    def poll(self, *, thorough: bool = False) -> set[str]:
        """The ids of the tasks that have changed or gone since the last call."""
        now, changed = time.monotonic(), set()
        try:
            pulse = os.stat(self.store.tasks_folder).st_mtime_ns
        except OSError:
            pulse = 0
        if thorough or pulse != self.pulse or now >= self.next_scan:  # hand edits give no pulse
            self.pulse, self.next_scan, stamps = pulse, now + 3, {}
            for name in list_folder(self.store.tasks_folder):
                with contextlib.suppress(OSError):
                    stamps[name] = file_stamp(os.stat(self.store.path(name)))
            changed = {n for n in {*stamps, *self.stamps} if stamps.get(n) != self.stamps.get(n)}
            self.stamps = stamps
        if thorough or now >= self.next_probe:  # nor does a runner's death
            self.next_probe = now + 0.5
            running = (name for name, task in self.tasks.items() if task.status == "running")
            changed |= {name for name in running if not self.store.has_runner(name)}
        for name in changed:
            self.tasks.pop(name, None)
            self.errors.pop(name, None)
            try:
                if task_name(name) == name:
                    self.tasks[name] = self.store.load(name)
            except (OSError, OrcError) as error:
                if not isinstance(error, FileNotFoundError):
                    self.errors[name] = explain(error)
        return changed


class Dispatcher:
    """Starts queued tasks. It keeps no state that matters, so any number may run, or be killed."""

    def __init__(self, store: Store, parallel: int, slice_seconds: Optional[float] = None) -> None:
        self.store, self.parallel, self.slice_seconds = store, parallel, slice_seconds
        self.watcher = Watcher(store)
        self.crashes: dict[str, int] = {}

    def queue(self) -> list[Task]:
        return queue_of(self.watcher.tasks.values())

    def resumes_at(self) -> Optional[str]:
        """When the usage limit resets. It is the account's, so every task waits for it."""
        latest = max((task.not_before or "" for task in self.queue()), default="")
        return latest if latest > timestamp() else None

    def step(self) -> None:
        self.watcher.poll()
        waiting = [task for task in self.queue() if task.status != "running"]
        if not waiting or self.resumes_at():
            return
        turn = try_lock(f"{self.store.folder}/queue.lock")  # the choice and the claim are one step
        if turn is None:
            return
        try:
            self.watcher.poll(thorough=True)
            if not self.resumes_at():  # a task may have met the limit since the first look
                self.fill_slots()
        finally:
            os.close(turn)

    def fill_slots(self) -> None:
        running = [task for task in self.watcher.tasks.values() if task.status == "running"]
        for task in [task for task in self.queue() if task.status != "running"]:
            folder = shared_folder(task)
            rivals = [other for other in running if folder and shared_folder(other) == folder]
            ours = [other for other in running if other.queue_order]
            if rivals or len(ours) >= self.parallel:
                ended = self.end_slice([other for other in rivals or ours if other.queue_order])
                if ended or not rivals:
                    return
            elif CLAUDE.open_in(task.session_id) in (None, self.store.stray_client(task.id)):
                running += self.start(task.id)

    def end_slice(self, candidates: list[Task]) -> bool:
        """Ask the one that has run longest to make way, if its time is up."""
        if not self.slice_seconds or not candidates:
            return False
        # The lease is labelled as its runner starts.
        starts = {
            task.id: os.path.getmtime(self.store.path(task.id, "lease")) for task in candidates
        }
        name = min(starts, key=starts.__getitem__)
        began = starts[name]
        if time.time() - began < self.slice_seconds:
            return False
        client = self.store.path(name, "client.lease")
        if not os.path.exists(client) or os.path.getmtime(client) < began:
            return False  # however short the slice, it gets to call the client once
        if not os.path.exists(self.store.path(name, "stop")):
            reason = "Its time slice ended while others waited."
            self.store.request_stop(name, "queued", 10 * PAUSE_SECONDS, yields=True, reason=reason)
        return True

    def count_crash(self, name: str) -> None:
        self.crashes[name] = self.crashes.get(name, 0) + 1
        if self.crashes[name] > 3:
            del self.crashes[name]
            raise OrcError(f"Its runner keeps dying. See {self.store.path(name, 'runner.log')}")

    def start(self, name: str) -> list[Task]:
        """The task, if it was started."""
        store = self.store
        if store.holder(name):
            return []
        notify = logging_to(store, name, lambda text: None)
        with contextlib.suppress(OrcError), take_lease(store, name, notify) as lease:
            task = store.load(name)
            if not queue_of([task]):
                return []
            try:
                if task.status == "interrupted":
                    self.count_crash(name)
                if not task.queue_order:  # queued by hand, in its state file
                    task.queue_order = time.time_ns()
                    store.save(task)
                started = begin(lease, {"queued": True}, lambda text: None)
                detach(lease)
                return [started]
            except (OSError, OrcError) as error:
                if not task.session_id and not task.adopt_latest:  # or it would seem to have run
                    task.use_conversation(new_conversation_id(), briefed=False)
                task.move_to("failed", explain(error))
                store.save(task)
                store.log(name, "status", task.reason or "", status="failed", cost=task.cost)
                if task.notify:
                    spawn_self(["_notify", store.root, name], "/", store.path(name, "runner.log"))
        return []

    def suspend_all(self, seconds: float) -> list[str]:
        """Ask every task that the queue runs to stop and keep its place. Gives their ids."""
        self.watcher.poll(thorough=True)
        names = [task.id for task in self.queue() if task.status == "running"]
        for name in names:
            self.store.request_stop(name, "queued", seconds, reason="The queue was stopped.")
        return names


# Status ###########################################################################################

STATES = ("waiting", "failed", "interrupted", "review", "idle", "open", "working", "queued")
TASK_STATES = {"blocked": "waiting", "running": "working", "completed": "review"}


def is_settled(store: Store, name: str) -> bool:
    """Told from its bytes, since a status bar cannot wait for hundreds of states to be parsed."""
    with open(store.path(name), "rb") as file:
        data = file.read(STATE_LIMIT)
    if b"\nstatus: completed\n" in data:
        return b"\n  merged: " in data or b"origin: " not in data
    return b"\nstatus: paused\n" in data or b"\nstatus: created\n" in data


class Activity(NamedTuple):
    """All that is going on. It is quick to get, and equal for as long as nothing changes."""

    tasks: dict[tuple[str, str], tuple[str, Optional[str], Optional[str]]]
    clients: list[Presence]
    problems: list[str]

    @classmethod
    def now(cls, here: str) -> "Activity":
        """By project and id, each task's state, its conversation and when it last changed."""
        tasks, problems, roots = {}, [], [Store.around(here).root]
        try:
            roots += member(read_marks(), "projects", dict)
        except (OSError, OrcError) as error:
            problems.append(explain(error))
        for store in map(Store, dict.fromkeys(roots)):
            names: list[str] = []
            try:
                names = store.names()
            except OSError as error:
                problems.append(explain(error))
            for name in names:
                try:
                    task = None if is_settled(store, name) else store.load(name)
                except (OSError, OrcError) as error:
                    problems.append(explain(error))
                    continue
                state = task and TASK_STATES.get(task.status, task.status)
                if (
                    task
                    and state in STATES
                    and (state != "review" or (task.origin and not task.merged))
                ):
                    tasks[store.root, name] = str(state), task.session_id, task.updated_at
        clients = [each for agent in AGENTS.values() for each in agent.presences()]
        # A task's own client tells no more than its lease does.
        own = {
            session for state, session, _ in tasks.values() if state in ("working", "interrupted")
        }
        clients = [each for each in clients if not each.session_id or each.session_id not in own]
        attached = {each.session_id for each in clients if each.session_id}
        return cls(
            {key: facts for key, facts in tasks.items() if facts[1] not in attached},
            clients,
            problems,
        )

    def short(self) -> str:
        states = [facts[0] for facts in self.tasks.values()] + [each.state for each in self.clients]
        parts = [
            f"{states.count(state)} {state}"
            for state in STATES
            if state in states and state != "open"
        ]
        return " · ".join(parts + [f"{len(self.problems)} unreadable"] * bool(self.problems))


class Standing(NamedTuple):
    """One row of the status."""

    row: Session
    state: str
    since: str
    waiting_for: Optional[str] = None
    detail: str = ""
    words: tuple[str, ...] = ()  # of the command that deals with it; ID stands for its name
    pid: Optional[int] = None
    cost: float = 0.0
    command: str = ""

    def to_json(self) -> Json:
        own = {
            name: getattr(self, name)
            for name in ("state", "waiting_for", "since", "detail", "command", "pid")
        }
        return {**self.row.to_json(), **own, "cost_usd": self.cost}


def review_detail(task: Task) -> tuple[str, bool]:
    """Its size and its check, and whether there is anything to merge."""
    try:
        size = diff_text(task, task_changes(task), "--shortstat").strip()
    except (OSError, OrcError) as error:
        return f"Its changes cannot be read: {explain(error)}", True
    numbers = {word[0]: int(number) for number, word in re.findall(r"(\d+) (\w+)", size)}
    if size:
        size = f"{count(numbers['f'], 'file')}, +{numbers.get('i', 0)} -{numbers.get('d', 0)}"
    check = "no check"
    if task.verify:
        check = "check passed" if task.passed else "check not passed"
    denied = " · permissions were denied" if task.needs else ""
    return f"{size or 'nothing to merge'} · {check}{denied}", bool(size)


def task_standing(row: Session, task: Task, state: str) -> Standing:
    detail, words = task.reason or "", ("resume", "ID", *resume_words(task)[2:])
    since = task.updated_at
    if state == "review":
        detail, has_changes = review_detail(task)
        words = ("merge" if has_changes else "rm", "ID")
    elif state == "working":
        detail, words = f"{task.phase}, iteration {task.iteration}", ("log", "ID", "-f")
        since = Store(row.project or "").holder(task.id).get("since")
    elif state == "queued":
        words = ("queue", "run")
    waiting_for = task.reason or "an answer" if state == "waiting" else None
    return Standing(
        row,
        state,
        sortable_time(since or row.updated_at),
        waiting_for,
        detail,
        words,
        None,
        task.cost,
    )


def open_question(row: Session) -> str:
    """The tool call that has no result yet."""
    ref, calls = conversation_ref(row), {}
    with contextlib.suppress(OSError):
        if ref and AGENTS[ref.agent].appends:
            with Lines(ref.location) as lines:
                start = lines.tail_start(MB)
            for turn in AGENTS[ref.agent].turns(ref, start, "deep"):
                if turn.kind == "tool":
                    calls[turn.call] = f"{turn.tool} {turn.text[:500]}"
                elif turn.kind == "result":
                    calls.pop(turn.call, None)
                elif turn.kind == "prompt":
                    calls.clear()
    return next(iter(calls.values()), "")


def client_standing(client: Presence, rows: list[Session]) -> Standing:
    own = (row for row in rows if row.agent == client.agent and row.session_id)
    row = next((row for row in own if row.session_id == client.session_id), None)
    if not row:  # it has had no prompt yet, or its process does not tell which conversation it has
        agent, place = AGENTS[client.agent], locate(client.directory or "/")
        now = client.since or timestamp(precise=True)
        name = client.session_id or f"pid-{client.pid}"
        title = "New conversation" if client.session_id else f"A client (pid {client.pid})"
        row = Session(
            name,
            agent.kind,
            title,
            client.session_id,
            client.directory,
            place.worktree,
            None,
            now,
            now,
        )
        row = row._replace(
            agent=agent.name,
            project=place.root or client.directory,
            reason=open_elsewhere(client.pid, agent),
        )
    detail = "Its client does not tell what it is doing." if client.state == "open" else ""
    if client.state == "waiting":
        detail = ": ".join(filter(None, [client.waiting_for, open_question(row)]))
    since = client.since or row.updated_at
    return Standing(
        row, client.state, since, client.waiting_for, detail, ("jump", "ID"), client.pid
    )


def standings(survey: Survey, activity: Activity) -> list[Standing]:
    """Those who need the person most come first, and of those, who has waited longest."""
    rows, found = survey.rows(hidden=True, slow=False), []
    if any(not AGENTS[each.agent].has_files for each in activity.clients):
        rows += database_rows(survey)
    for row in rows:
        facts = activity.tasks.get((row.project or "", row.id))
        if facts:
            with contextlib.suppress(OSError, OrcError):  # it was removed just now
                found.append(task_standing(row, Store(row.project or "").load(row.id), facts[0]))
    rows += conversation_rows(survey, of_tasks=True)
    found += [client_standing(client, rows) for client in activity.clients]
    found.sort(key=lambda each: (STATES.index(each.state), each.since))
    for at, handle in enumerate(survey.handles([each.row for each in found])):
        row, words = found[at].row, [handle if word == "ID" else word for word in found[at].words]
        elsewhere = (
            row.project
            if "ID" not in found[at].words and row.project != survey.store.root
            else None
        )
        found[at] = found[at]._replace(command=shell_line([*own_name(), *words], elsewhere))
    return found


def current_standings(activity: Activity, here: str) -> list[Standing]:
    return standings(Survey(here, True), activity) if activity.tasks or activity.clients else []


# Panes ############################################################################################


def own_tmux_socket() -> str:
    """Empty outside tmux."""
    return os.environ.get("TMUX", "").rsplit(",", 2)[0]


class Pane(NamedTuple):
    socket: str
    id: str

    @property
    def is_on_own_server(self) -> bool:
        return os.path.realpath(own_tmux_socket() or "/") == os.path.realpath(self.socket)

    def tmux(self, *words: str) -> list[str]:
        return ["tmux", "-S", self.socket, *words, "-t", self.id]


def pane_of(pid: int) -> Optional[Pane]:
    """The pane that really holds the process. A pane's name alone could be another server's."""
    inherited = (
        v[5:].rsplit(",", 2)[0] for v in proc_file(pid, "environ") or () if v[:5] == "TMUX="
    )
    line = ancestry(pid)
    for address in dict.fromkeys([*inherited, own_tmux_socket(), ""]):
        server = ["-S", address] if address else ["-L", "default"]
        form = "#{pane_pid} #{pane_id} #{socket_path}"
        for entry in program_answer("tmux", *server, "list-panes", "-a", "-F", form, seconds=5)[
            1
        ].splitlines():
            shell, name, path = entry.split(" ", 2)
            if int(shell) in line:
                return Pane(path, name)
    return None


def show_pane(pane: Pane) -> bool:
    """Make it its session's current one. True if the person's own tmux client now shows it."""
    for verb in ("select-window", "select-pane"):
        program_answer(*pane.tmux(verb))
    return pane.is_on_own_server and not program_answer(*pane.tmux("switch-client"))[0]


def open_window(title: str, launch: Launch, session: Optional[str]) -> str:
    """In that tmux session, or a new one, whose id it gives. A shell outlasts the client."""
    settings = (f"{name}={value}" for name, value in launch.agent.environment().items())
    command = ["env", *settings, launch.agent.executable(), *launch.words]
    script = 'cd "$0" && "$@"; exec "${SHELL:-sh}"'
    name = re.sub(r"[#;\\]", " ", clip(one_line(title), 24)).strip()  # tmux gives these a meaning
    where = ["new-session"] if session is None else ["new-window"]
    where += ["-t", f"{session}:"] if session else []
    words = [
        *where,
        "-d",
        "-P",
        "-F",
        "#{session_id}",
        "-n",
        name,
        "sh",
        "-c",
        script,
        f"{launch.directory}/.",
    ]
    status, answer, errors = program_answer(
        "tmux", *words, *(re.sub(r";$", r"\\;", w) for w in command)
    )
    if status:
        raise OrcError(
            f"tmux could not open a window: {errors}. Use --print, and open them yourself."
        )
    return answer


# Reopening ########################################################################################


class Reopenable(NamedTuple):
    row: Session
    how: str  # killed, shut down, or for a task, interrupted

    @property
    def line(self) -> str:
        row = self.row
        if self.how == "interrupted":
            return shell_line([*own_name(), "queue", "add", row.id], row.project)
        if row.reason:
            return orc_line("continue", "--session", row.id)  # which offers the ways back
        return conversation_launch(row).line


def reopenable(survey: Survey) -> list[Reopenable]:
    """Worked out from what the clients left behind, so nothing has to have run before the crash."""
    rows, ended = survey.rows(slow=False), {}
    for agent in AGENTS.values():
        ended.update(
            agent.cut_off(
                [
                    ref
                    for ref in survey.refs
                    if ref.agent == agent.name and ref not in survey.shelved
                ]
            )
        )
    found = [Reopenable(row, "interrupted") for row in rows if row.status == "interrupted"]
    others = (row for row in rows if row.status != "interrupted" and not row.is_live)
    return [
        Reopenable(row, ended[row.session_id]) for row in others if row.session_id in ended
    ] + found


# Selector #########################################################################################

Line = list[tuple[str, str]]  # pieces of text, each with the name of its style
Size = tuple[int, int]  # lines, columns
Trail = Sequence[tuple[str, list[int]]]  # ever longer starts of a query, each with its rows

SMALLEST = (10, 40)
REMEDY_LABELS = {
    "rebuild": ("r", "Rebuild the worktree from its branch, and resume"),
    "here": ("t", "This folder is its new place: resume here"),
    "main": ("m", "Resume in the main checkout"),
    "move": ("p", "Name the folder's new place, and resume"),
    "jump": ("g", "Jump to its terminal"),
    "fork": ("f", "Fork it: resume a copy"),
    "takeover": ("o", "Take it over: stop it there, and resume here"),
    "repair": ("r", "Repair it (a backup is made first), and resume"),
    "remove": ("y", "Yes, remove"),
    "back": ("n", "No, go back"),
}
KEY_HELP = (
    ("↑ ↓  j k", "move"),
    ("PgUp PgDn", "move by a page"),
    ("Home End  g G", "first, last"),
    ("Enter", "resume; on a greyed row, remove or recover it"),
    ("/", "filter by title, folder, branch and what was said"),
    ("Tab  a", "this project or all projects"),
    ("s", "keep it from Claude's clean-up, or stop keeping it"),
    ("?", "these keys"),
    ("q  Esc", "quit (Esc first clears a filter)"),
)


class Picker(NamedTuple):
    """The selector's whole state. `effect` asks the terminal's loop for something impure."""

    rows: list[Session]
    words: list[str]  # each row's `words`, folded once
    places: dict[str, int]  # each row's index, by its key
    shown: list[Session]
    everywhere: bool = False
    now: float = 0
    page: int = 5
    cursor: int = 0
    top: int = 0
    query: str = ""
    passages: Optional[dict[str, str]] = None  # content matches by row key; None while searching
    near: bool = False  # whether the passages are only the closest matches
    mode: str = "list"  # or filter, help, dialog, folder
    choice: int = 0
    folder: str = ""
    notice: str = ""
    effect: Optional[str] = None  # quit, resume, scope, keep, complete, or a remedy
    trail: Trail = ()

    @property
    def row(self) -> Optional[Session]:
        return self.shown[self.cursor] if self.shown else None


def indexed(rows: list[Session]) -> Json:
    """The fields of a Picker that come from its rows."""
    places = {row.key: index for index, row in enumerate(rows)}
    return {"rows": rows, "words": [row.words for row in rows], "places": places, "trail": ()}


def with_rows(state: Picker, rows: list[Session]) -> Picker:
    """New rows under the same filter. The highlight stays on its row."""
    return refiltered(state._replace(**indexed(rows)), state.row)


def narrowed(trail: Trail, query: str, texts: list[str]) -> Trail:
    """The trail up to that query. A key looks only at the rows that the query before it left."""
    query = fold(query)
    trail = [step for step in trail if query.startswith(step[0])] or [("", [*range(len(texts))])]
    before, hits = trail[-1]
    for word in set(query.split()).difference(before.split()):
        hits = [index for index in hits if word in texts[index]]
    return trail if query == before else [*trail, (query, hits)]


def refiltered(state: Picker, follow: Optional[Session] = None) -> Picker:
    trail = narrowed(state.trail, state.query, state.words)
    hits = trail[-1][1]
    spoken = {state.places[key] for key in state.passages or () if key in state.places}
    if not state.near:
        hits = hits + sorted(spoken.difference(hits))
    if not hits and state.passages is not None:
        in_folder = matching(state.rows, state.query, folders=True)
        hits = [state.places[row.key] for row in in_folder] or sorted(spoken)
    cursor, held = min(state.cursor, max(len(hits) - 1, 0)), follow and state.places.get(follow.key)
    if isinstance(held, int) and held in hits:
        cursor = hits.index(held)
    every = len(hits) == len(state.rows) and not state.passages
    shown = state.rows if every else [state.rows[at] for at in hits]
    return state._replace(shown=shown, cursor=cursor, trail=trail)


def choices_for(row: Session) -> list[str]:
    return [*row.remedies, "back"]


def edited(text: str, key: str) -> str:
    if key == "backspace":
        return text[:-1]
    if key == "ctrl-u":
        return ""
    if key == "ctrl-w":
        return re.sub(r"[^ /]*[ /]*$", "", text, count=1)
    return text + key if len(key) == 1 and printable(key) == key and len(text) < 1000 else text


def update(state: Picker, key: str) -> Picker:
    state = state._replace(effect=None, notice="")
    if key == "ctrl-c":
        return state._replace(effect="quit")
    if state.mode == "help":
        return state._replace(mode="list")
    if state.mode in ("dialog", "folder"):
        return update_dialog(state, key) if state.row else state._replace(mode="list")
    if state.mode == "list":
        key = {"j": "down", "k": "up", "g": "home", "G": "end", "a": "tab"}.get(key, key)
    last = len(state.shown)
    steps = {"down": 1, "up": -1, "page-down": state.page, "page-up": -state.page}
    step = {**steps, "home": -last, "end": last}.get(key)
    if step is not None:
        return state._replace(cursor=max(min(state.cursor + step, last - 1), 0))
    if key == "enter" and state.row:
        if state.row.reason:
            return state._replace(mode="dialog", choice=len(state.row.remedies))
        return state._replace(effect="resume")
    if key == "tab":
        return state._replace(effect="scope", everywhere=not state.everywhere, passages=None)
    if key == "esc" and (state.query or state.mode == "filter"):
        return refiltered(state._replace(mode="list", query="", passages=None), state.row)
    if state.mode == "filter":
        query = edited(state.query, key)
        if query == state.query:
            return state
        return refiltered(state._replace(query=query, passages=None, cursor=0))
    if key in ("q", "esc"):
        return state._replace(effect="quit")
    if key == "s" and state.row:
        return state._replace(effect="keep")
    if key in list("123456789") and int(key) <= last:
        return state._replace(cursor=int(key) - 1)
    return state._replace(mode={"/": "filter", "?": "help"}.get(key, "list"))


def update_dialog(state: Picker, key: str) -> Picker:
    if state.mode == "folder":
        if key in ("enter", "tab"):
            return state._replace(effect="move" if key == "enter" else "complete")
        if key == "esc":
            return state._replace(mode="dialog")
        return state._replace(folder=edited(state.folder, key))
    choices = choices_for(state.shown[state.cursor])
    if key in ("left", "up", "h", "k", "right", "down", "l", "j", "tab"):
        step = -1 if key in ("left", "up", "h", "k") else 1
        choice = state.choice + step
        choice = choice % len(choices) if key == "tab" else max(min(choice, len(choices) - 1), 0)
        return state._replace(choice=choice)
    shortcuts = {REMEDY_LABELS[choice][0]: choice for choice in choices}
    current = choices[min(state.choice, len(choices) - 1)]
    chosen = {**shortcuts, "enter": current, "esc": "back", "q": "back"}.get(key.lower())
    if chosen == "move":
        return state._replace(mode="folder", folder="")
    return leave_dialog(state, chosen) if chosen else state


def leave_dialog(state: Picker, choice: str) -> Picker:
    return state._replace(mode="list", effect=None if choice == "back" else choice)


def layout(size: Size) -> tuple[int, int, int]:
    """The list's height and width, and the height of a preview below it (0: beside, or none)."""
    body = size[0] - 4
    if size[1] >= 140:
        return body, size[1] * 11 // 20, 0
    below = min(body // 3, 12) if body >= 15 else 0
    return body - below, size[1], below


def row_note(state: Picker, row: Session) -> Optional[tuple[str, str]]:
    if row.reason:
        return f"{'' if row.is_live else '⚠ '}{one_line(row.reason)}", "grey"
    said = (state.passages or {}).get(row.key)
    if said and (state.near or said != row.name):
        return f"{'Closest: ' * state.near}“{one_line(said)}”", "accent"
    return (f"⚠ {one_line(row.warning)}", "warn") if row.warning else None


def scrolled(state: Picker, size: Size) -> Picker:
    """The state with the highlighted row in sight."""
    height = layout(size)[0]
    top, room = state.cursor + 1, height
    while top > min(state.top, state.cursor) and state.shown:
        room -= 3 if row_note(state, state.shown[top - 1]) else 2
        if room < 0:
            break
        top -= 1
    return state._replace(top=min(top, state.cursor), page=max(height // 2 - 1, 1))


def row_mark(row: Session) -> tuple[str, str]:
    """A glyph and its style. ✓ is for what is in order, and ⚠ for what cannot be resumed."""
    if row.is_live:
        return "● ", "accent"
    if row.reason:
        return "⚠ ", "warn"
    if row.status == "failed":
        return "✗ ", "bad"
    if row.status in ("blocked", "interrupted") or (row.status and row.warning):
        return "! ", "warn"
    return "✓ ", "ok"


def row_title(row: Session) -> str:
    name = one_line(row.name[:400])
    label = f"{row.id} " if row.kind == "task" else ""
    if row.agent != "claude":
        label = f"{AGENTS[row.agent].label}: "
    if not row.worktree:
        return name if name == row.id else label + name
    if row.kind == "orbital":
        return f"⎇ {name} (worktree)"
    return f"⎇ {one_line(row.worktree)} (worktree)  {label}{name}"


def row_details(row: Session, with_folder: bool) -> str:
    details = [
        row.status,
        row.merged and "merged",
        row.branch and f"Branch: {row.branch}",
        row.specs and f"Specs: {', '.join(row.specs)}",
        row.kept and row.kind == "conversation" and "kept",
        (with_folder or (row.directory != row.project and not row.worktree)) and row.directory,
    ]
    return one_line(" · ".join(detail for detail in details if isinstance(detail, str) and detail))


def row_lines(state: Picker, index: int, cells: int) -> list[Line]:
    row, chosen = state.shown[index], index == state.cursor
    number = f"[{index + 1}] "
    bar, indent = ("▌ " if chosen else "  ", "accent"), " " * len(number)
    plain, faint = "bold" if chosen else "", "dim"
    if row.reason and not row.is_live:
        plain = faint = "grey"
    when = f" {age(row.updated_at, state.now)} "
    title = pad(row_title(row), cells - 2 - len(number) - len(when))
    details = row_details(row, state.everywhere) or (row.id[:8] if row.reason else "")
    mark, style = row_mark(row)
    verdict = {"✓ ": "✓ Valid  ", "● ": "● Live  ", "⚠ ": ""}.get(mark, mark)
    lines = [
        [("❯ " if chosen else "  ", "accent"), (number, faint), (title, plain), (when, faint)],
        [bar, (indent, ""), (verdict, style), (details, faint)],
    ]
    note = row_note(state, row)
    return [*lines, [bar, (indent, ""), note]] if note else lines


def speaker_name(agent: str) -> str:
    return AGENTS[agent].label.split()[0]


def preview_lines(row: Optional[Session], turns: Sequence[Turn], size: Size) -> list[Line]:
    """The end of the conversation. Each turn gets a share, so that a long reply hides none."""
    lines: list[Line] = []
    most, name = max(size[0] // 3, 1), f"{speaker_name(row.agent if row else 'claude')}: "
    for turn in turns:
        speaker = ("You:".ljust(len(name)), "accent")
        if turn.kind == "reply":
            speaker = (name, "ok")
        wrapped = wrap(one_line(turn.text[: (most + 1) * size[1]]), max(size[1] - len(name) - 2, 1))
        if len(wrapped) > most:
            wrapped[most - 1 :] = [wrapped[most - 1] + "…"]
        for at, text in enumerate(wrapped):
            lines.append([(" ", ""), (" " * len(name), "") if at else speaker, (text, "")])
    if row and not turns:
        lines = [[(f" {one_line(text)}", "dim")] for text in (row.id, row.directory or "")]
    return lines[-size[0] :]


def fitted(line: Line, cells: int, fill: bool = False) -> Line:
    result = []
    for text, style in line:
        text = clip(text, cells)
        cells -= width(text)
        result.append((text, style))
    return [*result, (" " * cells, "")] if fill else result


def list_body(state: Picker, size: Size, turns: Sequence[Turn]) -> list[Line]:
    height, cells, below = layout(size)
    lines: list[Line] = []
    for index in range(state.top, len(state.shown)):
        more = row_lines(state, index, cells)
        if len(lines) + len(more) > height:
            break
        lines += more
    if not state.shown:
        searching = state.query and state.passages is None
        hint = "" if state.everywhere else " Tab looks in every project."
        lines = [[], [("   Searching…" if searching else f"   No sessions match.{hint}", "dim")]]
    lines += [[]] * (height - len(lines))
    if below:
        preview = preview_lines(state.row, turns, (below - 1, cells))
        return [*lines, [("─" * cells, "dim")], *preview]
    if cells < size[1]:
        preview = preview_lines(state.row, turns, (height, size[1] - cells - 1)) + [[]] * height
        return [[*fitted(a, cells, True), ("│", "dim"), *b] for a, b in zip(lines, preview)]
    return lines


def dialog_text(row: Session) -> tuple[str, list[str]]:
    """The dialog's title and paragraphs."""
    said = [
        f'The session "{clip(one_line(row.name), 60)}" cannot be resumed:',
        one_line(row.reason or ""),
    ]
    if row.reason in (WORKTREE_GONE, WORKTREE_HOLLOW, FOLDER_GONE) and row.directory:
        said.append(one_line(row.directory))
    if row.is_live:
        return "Session Is Live", [f'"{clip(one_line(row.name), 60)}" is in use.', *said[1:]]
    if "remove" not in row.remedies:
        return "Session Not Available", said
    if row.source.endswith(ORBITAL_WORKTREES):
        effect = "That deletes its entry in worktree-state.json."
    else:
        effect = "That only hides its row; nothing is deleted."
    if "here" in row.remedies:
        question = "If its folder was renamed or moved, point it at the new place."
        return "Point Session at Its New Folder?", [*said, "", question]
    if "repair" in row.remedies:
        return "Repair Stuck Session?", [*said, "", "Repair it? Removing only hides its row."]
    return "Remove Stale Session?", [*said, "", f"Remove this stale entry? {effect}"]


def dialog_body(state: Picker, row: Session, size: Size) -> list[Line]:
    def button(choice: str) -> Line:
        chosen = choices[min(state.choice, len(choices) - 1)] == choice
        label = f"[{REMEDY_LABELS[choice][1]}]"
        return [(" ❯" if chosen else "  ", "accent"), (label, "chosen" if chosen else "")]

    choices = choices_for(row)
    ways = [choice for choice in choices if choice not in ("remove", "back")]
    buttons = [[*button(way), (f" {REMEDY_LABELS[way][0]}", "dim")] for way in ways]
    buttons.append([piece for choice in choices[len(ways) :] for piece in button(choice)])
    if state.mode == "folder":
        typed = state.folder[-(size[1] - 16) :]
        buttons = [[("  New place: ", "accent"), (typed, ""), (" ", "chosen")]]
    texts = [line for text in dialog_text(row)[1] for line in wrap(text, size[1] - 4) or [""]]
    lines: list[Line] = [[], *([(f"  {text}", "")] for text in texts), []]
    room = size[0] - 4 - len(buttons)
    return (lines if len(lines) <= room else lines[1 : room + 1]) + buttons


def view(state: Picker, size: Size, turns: Sequence[Turn] = ()) -> list[Line]:
    """Exactly `size[0]` lines, none wider than `size[1]`. `turns` ends the highlighted row."""
    if size[0] < SMALLEST[0] or size[1] < SMALLEST[1]:
        return ([fitted([("Window too small", "")], size[1])] + [[]] * size[0])[: size[0]]
    title, tally = "orc continue - Select Session", f"{len(state.shown):,}/{len(state.rows):,}"
    scope = f"{'all projects' if state.everywhere else 'this project'} · {tally} "
    keys = "↑/↓ navigate  ⏎ select  / filter  Tab scope  ? keys  q quit"
    if state.mode == "help":
        body: list[Line] = [[(f"  {key:15}", "accent"), (what, "")] for key, what in KEY_HELP]
        title, scope, keys = "Keys", "", "Any key goes back"
    elif state.mode in ("dialog", "folder") and state.row:
        body, title, scope = dialog_body(state, state.row, size), dialog_text(state.row)[0], ""
        keys = "←/→ choose  ⏎ confirm  y remove  n back"
        if "remove" not in state.row.remedies:
            keys = keys.replace("  y remove", "")
        keys = "Tab complete  ⏎ confirm  Esc back" if state.mode == "folder" else keys
    else:
        body = list_body(state, size, turns)
    footer = [(f" {keys}", "dim")]
    if state.notice:
        footer = [(f" {one_line(state.notice)}", "warn")]
    elif state.mode == "filter" or (state.query and state.mode == "list"):
        busy = "  searching content…" if state.query.strip() and state.passages is None else ""
        caret = (" ", "chosen" if state.mode == "filter" else "")
        typed = one_line(state.query + ".")[:-1]  # with a space at its end, if it has one
        footer = [(" / ", "accent"), (typed, "bold"), caret, (busy, "dim")]
    head = [(pad(f" {title}", max(size[1] - len(scope), 31)), "bold"), (scope, "dim")]
    rule = [("━" * size[1], "dim")]
    body = (body + [[]] * size[0])[: size[0] - 4]
    return [fitted(line, size[1]) for line in (head, rule, *body, rule, footer)]


# Console ##########################################################################################

COLOURS = {
    "bold": 1,
    "dim": 2,
    "grey": 2,
    "bad": 31,
    "ok": 32,
    "warn": 33,
    "accent": 36,
    "match": 7,
}
# Each stand-in is as wide as its glyph.
ASCII_GLYPHS = str.maketrans(
    {**dict(zip("━─│▌❯⎇✓✗⚠●↑↓←→·•…“”", '=-||>Y+x!*^v<>-*~""')), "⏎": ">", "⏳": "..", "⏸": "="}
)


@functools.cache
def is_ascii_locale() -> bool:
    # Python turns the C locale into UTF-8 for itself, but the terminal may really be ASCII.
    names = [os.environ.get(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG")]
    if sys.flags.utf8_mode and names[1] in ("C.UTF-8", "C.utf8", "UTF-8"):
        names[1] = ""
    chosen = next(filter(None, names), "")
    return chosen in ("C", "POSIX") or "utf" not in sys.stdout.encoding.lower()


def for_locale(text: str) -> str:
    if text.isascii() or not is_ascii_locale():
        return text
    text = text.replace("⏎ ", "Enter ").translate(ASCII_GLYPHS)
    return "".join(c if c.isascii() else "?" * character_width(c) for c in text)


def paint(text: str, style: str, stream: Optional[TextIO] = None) -> str:
    """Printable text, in colour if the stream is a terminal that wants it."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    if plain or style not in COLOURS or not (stream or sys.stdout).isatty():
        return printable(text)
    return f"\x1b[{COLOURS[style]}m{printable(text)}\x1b[0m"


def write_line(text: str = "", stream: Optional[TextIO] = None) -> None:
    """For text that has been through `paint` or `printable`."""
    stream = stream or sys.stdout
    print(for_locale(text) if stream.isatty() else text, file=stream, flush=True)


def say(text: str = "", style: str = "") -> None:
    write_line(paint(text, style))


def notice(text: str, style: str = "") -> None:
    write_line(paint(text, style, sys.stderr), sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Sequence[Session]) -> None:
    """A JSON array with a line for each row: readable, and far quicker than `indent`."""
    for at in range(0, len(rows), 25):
        text = json.dumps([row.to_json() for row in rows[at : at + 25]], check_circular=False)
        # Inside a string a quote has a backslash before it, so this is found between rows only.
        sys.stdout.write((",\n" if at else "[\n") + text[1:-1].replace('}, {"id":', '},\n{"id":'))
    print("\n]" if rows else "[]")


def terminal_size(stream: Optional[TextIO] = None) -> Size:
    try:
        columns, lines = os.get_terminal_size((stream or sys.stdout).fileno())
    except (OSError, ValueError):
        return 1000, 1000
    return lines or 24, columns or 80


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> str:
    """The answer, without its spaces. The end of input cancels."""
    print(for_locale(question), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise OrcError("cancelled", "cancelled")
    return answer.strip()


def confirm(question: str) -> None:
    """Cancels unless the answer is yes. Without a terminal the command itself is the answer."""
    if can_ask() and ask(f"{question} [y/N] ").lower() not in ("y", "yes"):
        raise OrcError("cancelled", "cancelled")


def choose(labels: Sequence[str], default: int) -> int:
    for number, label in enumerate(labels, 1):
        notice(f"  {number}. {label}")
    while True:
        answer = ask(f"\nChoice [{default + 1}]: ") or str(default + 1)
        if answer in map(str, range(1, len(labels) + 1)):
            return int(answer) - 1
        notice(f"Type a number from 1 to {len(labels)}.")


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Shown on a terminal once the work has taken a noticeable time."""
    due, drawn = time.monotonic() + 0.4, False

    def show(share: float) -> None:
        nonlocal due, drawn
        if time.monotonic() >= due:
            due, drawn = time.monotonic() + 0.05, True
            bar = ("#" * int(share * 20)).ljust(20, "-")
            print(f"\r{label} [{bar}] {share:4.0%}", end="", file=sys.stderr, flush=True)

    try:
        yield show if sys.stderr.isatty() else no_progress
    finally:
        if drawn:
            print("\r" + " " * (len(label) + 28) + "\r", end="", file=sys.stderr, flush=True)


def tell_terminal(code: str) -> bool:
    """Send a control code. False if there is no terminal."""
    stream = next((each for each in (sys.stderr, sys.stdout) if each.isatty()), None)
    if stream:
        print(code, end="", file=stream, flush=True)
    return stream is not None


def ring_bell() -> None:
    tell_terminal("\a")


def copy_to_clipboard(text: str) -> None:
    import base64
    import subprocess

    # Over SSH those programs would fill the clipboard of the wrong machine.
    remote = os.environ.get("SSH_TTY") or os.environ.get("SSH_CONNECTION")
    programs = ("pbcopy", "wl-copy", "xclip -selection clipboard", "xsel -ib", "clip.exe")
    for command in () if remote else map(str.split, programs):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            quiet = subprocess.DEVNULL  # xclip stays behind, and would keep a pipe open
            data = text.encode()
            subprocess.run(command, input=data, stdout=quiet, stderr=quiet, timeout=5, check=True)
            return
    if not tell_terminal(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a"):
        advice = "Install wl-copy, xclip or xsel, or copy it by hand"
        raise OrcError(f"no clipboard here. {advice}: {text}")
    notice(f"Sent to the terminal. Some, such as Apple's, ignore that; then copy: {text}", "dim")


def table_lines(rows: Sequence[Session], survey: Survey, plain: bool = False) -> Iterator[str]:
    return itertools.chain.from_iterable(table_rows(rows, survey, plain))


def table_rows(rows: Sequence[Session], survey: Survey, plain: bool = False) -> Iterator[list[str]]:
    """Each row's lines. On a terminal each is cut to its width, the title last of all."""
    now, columns = time.time(), 1000 if plain else terminal_size()[1]
    names, narrow = [one_line(name) for name in survey.handles(rows)], columns < 120
    age_of = short_age if narrow else age
    ages = [age_of(row.updated_at, now) for row in rows]
    # One long id, such as OpenCode's, moves only its own row.
    id_width = max((len(name) for name in names if len(name) <= 20 or not narrow), default=0)
    age_width, project_width = max(map(len, ages), default=0), 14 * (narrow and survey.everywhere)
    titles = [row_title(row).replace(f"{row.id} ", "", 1) for row in rows]
    room = columns - id_width - age_width - project_width - 8
    title_width = min(max(map(width, titles), default=0), max(room * 3 // 4, 20), 70)
    for name, when, title, row in zip(names, ages, titles, rows):
        project = (
            pad(one_line(os.path.basename(row.project or "")), 12) + "  " if project_width else ""
        )
        line = [
            row_mark(row),
            (f"{name:{id_width}}  {when:{age_width}}  {project}", "dim"),
            (pad(title, title_width), "grey" if row.reason and not row.is_live else ""),
            ("  hidden · " if row.hidden else "  ", "dim"),
            (row_details(row, survey.everywhere and not narrow), "dim"),
        ]
        pieces = (paint(text, "" if plain else style) for text, style in fitted(line, columns))
        lines = ["".join(pieces).rstrip()]
        for text in filter(None, (row.reason, row.warning)):
            style = "dim" if text.startswith(RUNNING) else "warn"
            for piece in wrap(one_line(text), columns - 4):
                lines.append(paint(f"    {piece}", "" if plain else style))
        yield lines


def event_line(event: Json, brief: bool, speaker: str = "Claude") -> tuple[str, str]:
    """An event of a log as text and a style; no text for one that a brief view leaves out."""
    kind, text = event["type"], member(event, "text", str)
    shown = clip(one_line(text[:2000]), 300) if brief else text
    cost = f" (${member(event, 'cost', float):.4f} so far)" if event.get("cost") else ""
    rules = member(event, "allow", str)
    mark = "✓" if event.get("status") == "complete" else "•"
    if kind == "phase":
        iteration = f"{event.get('iteration')}/{event.get('limit')}"
        return f"\n⏳ {event.get('phase')} [iteration {iteration}]", "bold"
    if kind == "denied":
        advice = f"To permit it: --allow {shell_word(rules)}{wide_warning([rules])}"
        return f"⚠ Denied: {shown}\n  {advice}", "warn"
    if kind == "ran":
        output = member(event, "output", str).splitlines()
        if brief:
            output = output[-10:] if event.get("failed") else []
        mark, style = ("✗", "bad") if event.get("failed") else ("✓", "ok")
        return f"{mark} {text}{indented(output)}", style
    if kind == "status":
        return "" if brief else f"[{event.get('status')}]{cost} {text}".rstrip(), "bold"
    return {
        "session": (f"Session ID: {text}", "dim"),
        "prompt": ("" if brief else f"\nYou: {event.get('said') or text}\n", "accent"),
        "command": ("" if brief else f"You: {text}", "accent"),
        "reply": (f"> {shown}" if brief else f"{speaker}: {text}", ""),
        "tool": (f"> {event.get('tool')} {clip(one_line(text), 300)}", "dim"),
        "result": (f"  ✗ {clip(one_line(text), 300)}" if event.get("failed") else "", "bad"),
        "report": (f"{mark} {event.get('status')}: {shown}{cost}", "ok"),
        "retry": (f"⚠ {shown}", "warn"),
        "error": (f"✗ {shown}", "bad"),
    }.get(kind, (text, "warn"))


SECRETS = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|\b(?:sk|pk|rk)[-_][\w-]{16,}|\b(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|npm_"
    r"|hf_|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
    r"|(?P<before>(?i:\bbearer +|(?:key|token|secret|passw(?:or)?d)[\"']? {0,3}[=:] {0,3}[\"']?))"
    r"(?=[^\s\"']{0,200}\d)[\w.+/=~!@#$%^&*-]{8,}"
    r"|(?P<user>://[^\s/:@]{1,100}:)[^\s/@]{1,200}(?=@)"
)


def masked(text: str) -> str:
    """Without what looks like a key or a token. It cannot know every kind."""
    return re.sub(SECRETS, lambda match: f"{match['before'] or match['user'] or ''}[masked]", text)


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{text}\n{fence}\n" if text else ""


def edit_diff(given: Json) -> str:
    """What an editing tool was given, as the lines of a diff."""
    signs = dict.fromkeys(("old_string", "oldString"), "-")
    signs.update(dict.fromkeys(("new_string", "newString", "content", "new_source"), "+"))
    signs.update(edits="", patchText="")
    pairs = ((sign, member(given, key, str)) for key, sign in signs.items())
    return "\n".join(sign + line for sign, text in pairs for line in text.splitlines())


def event_markdown(event: Json, speaker: str = "Claude") -> str:
    kind, text = event["type"], member(event, "text", str)
    if kind in ("prompt", "command", "reply"):
        mark = " (abandoned)" if event.get("abandoned") else ""
        return f"## {speaker if kind == 'reply' else 'You'}{mark}\n\n{text}\n"
    if kind in ("tool", "result"):
        label = f"**{event.get('tool')}**\n\n" if kind == "tool" else ""
        return label + fenced(text) + fenced(edit_diff(member(event, "input", dict)), "diff")
    line = event_line(event, brief=False)[0].strip()
    return "> " + line.replace("\n", "\n> ") + "\n" if line else ""


# Terminal #########################################################################################


class Choice(NamedTuple):
    row: Session
    way: str = ""  # for a live one: jump, fork or takeover


def key_names() -> dict[Any, str]:
    import curses

    names: dict[Any, str] = {"\n": "enter", "\r": "enter", "\t": "tab", "\x1b": "esc"}
    names.update({"\x7f": "backspace", "\b": "backspace", "\x03": "ctrl-c", "\x04": "ctrl-c"})
    names.update({"\x0e": "down", "\x10": "up", "\x15": "ctrl-u", "\x17": "ctrl-w"})
    for name in ("up", "down", "left", "right", "home", "end", "enter", "backspace", "resize"):
        names[getattr(curses, f"KEY_{name.upper()}")] = name
    return {**names, curses.KEY_NPAGE: "page-down", curses.KEY_PPAGE: "page-up"}


# Terminals also send these for keys that their TERM describes otherwise.
ESCAPED_KEYS = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end"}
ESCAPED_KEYS.update({"1~": "home", "7~": "home", "4~": "end", "8~": "end"})
ESCAPED_KEYS.update({"5~": "page-up", "6~": "page-down"})


def supports_curses() -> bool:
    """Whether the terminal on stderr can show the full selector."""
    lines, columns = terminal_size(sys.stderr)
    if lines < SMALLEST[0] or columns < SMALLEST[1]:
        return False
    try:
        import curses
    except ImportError:
        return False
    try:
        curses.setupterm(fd=sys.stderr.fileno())
    except curses.error:
        return False
    return bool(curses.tigetstr("cup"))


class Screen:
    """A curses window that draws `Line`s and names keys."""

    def __init__(self, window: "curses.window") -> None:
        import curses

        self.window, self.keys = window, key_names()
        self.decoder = codecs.getincrementaldecoder(window.encoding)("replace")
        self.ahead: Any = None  # what followed an Esc, and was no part of a key's code
        self.styles = {"bold": curses.A_BOLD, "chosen": curses.A_REVERSE}
        self.styles.update(dim=curses.A_DIM, grey=curses.A_DIM)
        with contextlib.suppress(curses.error):
            curses.curs_set(0)
        with contextlib.suppress(curses.error):
            if not os.environ.get("NO_COLOR") and curses.has_colors():
                curses.start_color()
                curses.use_default_colors()
                colours = {"bad": 1, "ok": 2, "warn": 3, "accent": 6}
                colours.update({"grey": 240, "dim": 245} if curses.COLORS >= 256 else {})
                for pair, (style, colour) in enumerate(colours.items(), 1):
                    curses.init_pair(pair, colour, -1)
                    self.styles[style] = curses.color_pair(pair)

    def draw(self, lines: list[Line]) -> None:
        import curses

        self.window.erase()
        columns = self.window.getmaxyx()[1]
        for y, line in enumerate(lines):
            x = 0
            for text, style in line:
                text = prefix_within(for_locale(text), columns - x)
                with contextlib.suppress(curses.error, UnicodeError):  # the last cell raises
                    self.window.addstr(y, x, text, self.styles.get(style, 0))
                x += width(text)
        self.window.refresh()

    def read(self, milliseconds: int) -> Any:
        """A character or a key's number. Not by `get_wch`, which some Pythons for macOS lack."""
        self.window.timeout(milliseconds)
        for code in iter(self.window.getch, -1):
            text = self.decoder.decode(bytes([code])) if code < 256 else None
            if text != "":
                return text[-1] if text else code
        if not os.isatty(0):
            raise KeyboardInterrupt  # the terminal is gone
        return None

    def key(self, milliseconds: int) -> Optional[str]:
        key = self.ahead or self.read(milliseconds)
        self.ahead = self.read(0) if key == "\x1b" else None
        if self.ahead in ("[", "O"):
            self.ahead, rest = None, ""
            while len(rest) < 16 and (not rest or rest[-1] in "0123456789;"):
                rest += str(self.read(0) or "?")
            return ESCAPED_KEYS.get(rest, "unknown")
        return key and self.keys.get(key, key if isinstance(key, str) else "unknown")


@contextlib.contextmanager
def full_screen(stream: TextIO) -> Iterator["curses.window"]:
    """Curses on that stream's terminal, which is restored on every way out."""
    import curses
    import locale

    def cancel() -> None:
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "")
        stack.enter_context(handling_signals(cancel, "SIGTERM", "SIGHUP", "SIGQUIT"))
        stdout = os.dup(1)
        stack.callback(os.close, stdout)
        stack.callback(os.dup2, stdout, 1)
        os.dup2(stream.fileno(), 1)
        for name in ("LINES", "COLUMNS"):  # with these, curses would ignore a resize
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        if "ESCDELAY" not in os.environ:
            os.environ["ESCDELAY"] = "25"
            stack.callback(os.environ.pop, "ESCDELAY")
        window = curses.initscr()
        try:
            curses.noecho()
            curses.cbreak()
            window.keypad(True)
            yield window
        finally:
            with contextlib.suppress(curses.error):
                window.keypad(False)
                curses.endwin()


def completed_folder(text: str) -> str:
    parent, start = os.path.split(text)
    folder = os.path.expanduser(parent) or "."
    with contextlib.suppress(OSError):
        names = [n + "/" for n in os.listdir(folder) if os.path.isdir(os.path.join(folder, n))]
        fitting = [name for name in names if name.startswith(start)]
        return os.path.join(parent, os.path.commonprefix(fitting) or start)  # noqa: RUF071
    return text


def new_place(row: Session, survey: Survey) -> str:
    """Where in this project a conversation of its old folder belongs."""
    parts, root = (row.directory or "").split("/"), survey.root or survey.here
    gone = next((n for n in range(2, len(parts) + 1) if not os.path.isdir("/".join(parts[:n]))), 0)
    below = os.path.join(root, *parts[gone:])
    return below if gone and os.path.isdir(below) else survey.here


def spoken_matches(survey: Survey, query: str) -> Json:
    """The fields of a Picker that come from the first content matches."""
    rows = search_apart(survey, query)
    passages = {row.key: row.snippet or "" for row in rows}
    return {"passages": passages, "near": any(row.approximate for row in rows)}


class Selection:
    """Runs a Picker: carries out its effects, and feeds it what arrives in the background.

    `missing` says what the rows still lack: "rest" after a glance, "slow" sources, or nothing.
    """

    def __init__(self, survey: Survey, rows: list[Session], query: str, missing: str = "") -> None:
        self.survey, self.missing = survey, missing
        blank = Picker([], [], {}, [], survey.everywhere, time.time(), query=query)
        self.state = with_rows(blank, rows)
        self.notices: list[str] = []
        self.jobs: dict[str, list[Any]] = {}  # the name of each: its result, once it is there
        self.searching: tuple[str, bool] = ("", False)
        self.previews: dict[str, list[Turn]] = {}

    def start(self, name: str, work: Callable[[], Any]) -> None:
        import threading

        result = self.jobs[name] = []

        def run() -> None:
            try:
                result.append(work())
            except (OSError, OrcError, ValueError):
                result.append({})

        sys.setswitchinterval(0.0005)  # so that a key never waits long for this thread
        threading.Thread(target=run, daemon=True).start()

    def resurveyed(self) -> Survey:
        return Survey(self.survey.here, self.state.everywhere, only=self.survey.only)

    def more_rows(self, missing: str, rows: list[Session]) -> Json:
        if missing == "rest":
            self.survey = self.resurveyed()
            return indexed(self.survey.rows(slow=False))
        slow = self.survey.slow_rows()
        return indexed(newest_first(rows + slow)) if slow else {}

    def tend_jobs(self) -> None:
        """Called whenever no key is waiting."""
        state, jobs = self.state, self.jobs
        wanted = (state.query, state.everywhere)
        if state.mode in ("list", "filter"):  # nothing may move under an open dialog
            if jobs.get("rows"):
                self.missing = "slow" if self.missing == "rest" else ""
                state = refiltered(state._replace(**jobs.pop("rows")[0]), state.row)
            if jobs.get("search"):
                found = jobs.pop("search")[0] or {"passages": {}, "notice": "The search failed."}
                if self.searching == wanted:
                    state = refiltered(state._replace(**found), state.row)
        if self.missing and "rows" not in jobs:
            self.start("rows", lambda: self.more_rows(self.missing, state.rows))
        if state.query.strip() and state.passages is None and "search" not in jobs:
            self.searching = wanted
            self.start("search", lambda: spoken_matches(self.survey, wanted[0]))
        self.state = state

    def set_rows(self, rows: list[Session], notice: str = "") -> None:
        self.jobs.pop("rows", None)  # it began before this change, so it is started again
        self.state = with_rows(self.state, rows)._replace(notice=notice)

    def preview(self, row: Optional[Session]) -> list[Turn]:
        if not row or not row.session_id:
            return []
        if row.key not in self.previews:
            if len(self.previews) > 100:
                self.previews.clear()
            self.previews[row.key] = []
            with contextlib.suppress(OSError, OrcError):
                ref = row.ref or CLAUDE.find(row.session_id)
                turns = AGENTS[row.agent].recent(ref) if ref else []
                self.previews[row.key] = [turn._replace(text=turn.text[:4000]) for turn in turns]
        return self.previews[row.key]

    def toggle_kept(self, row: Session) -> None:
        if row.kept and is_last_copy(row):
            raise OrcError(f"This is its last copy. To delete it: keep --forget {row.id[:8]}")
        set_kept(row, not row.kept)
        changed = row._replace(kept=not row.kept, warning=None)
        said = "Kept from Claude's clean-up." if changed.kept else "No longer kept."
        if not changed.kept:
            self.missing = "rest"  # a new survey tells whether it is about to expire
        self.set_rows([changed if each is row else each for each in self.state.rows], said)

    def perform(self) -> Optional[Choice]:
        """Carry out the state's effect. Gives the session to resume, once there is one."""
        state = self.state
        effect, row = state.effect, state.row
        if effect == "quit":
            raise OrcError("selection cancelled", "cancelled")
        try:
            if effect == "scope":
                self.survey, self.missing = self.resurveyed(), "slow"
                self.set_rows(self.survey.rows(slow=False))
            elif effect == "complete":
                self.state = state._replace(folder=completed_folder(state.folder))
            elif effect == "keep" and row:
                self.toggle_kept(row)
            elif effect == "resume" and row:
                return Choice(row)
            elif effect and row:
                folder = new_place(row, self.survey) if effect == "here" else state.folder
                mended = apply_remedy(row, effect, folder, self.notices.append)
                if mended:
                    return Choice(mended, effect if row.is_live else "")
                others = [each for each in state.rows if each is not row]
                self.set_rows(others, f"Removed {row.name}")
        except (OSError, OrcError) as error:
            self.state = state._replace(notice=explain(error))
            self.notices.append(explain(error))
        return None

    def run_in_curses(self) -> Choice:
        with full_screen(sys.stderr) as window:  # so that `$(orc continue --print)` works
            screen = Screen(window)
            while True:
                size = screen.window.getmaxyx()
                self.state = scrolled(self.state, size)
                screen.draw(view(self.state, size, self.preview(self.state.row)))
                drawn, key = self.state, None
                while not key and self.state is drawn:
                    typing = self.state.query and self.state.passages is None
                    patience = 10 if self.missing else 1000
                    key = screen.key(150 if typing else patience)
                    if not key:
                        self.tend_jobs()
                while key:  # all that was typed ahead, before the next redraw
                    self.state = self.state if key == "resize" else update(self.state, key)
                    choice = self.perform() if key != "resize" else None
                    if choice:
                        return choice
                    key = screen.key(0)

    def run_plainly(self) -> Choice:
        """A numbered list and typed answers, for a terminal that can do no more."""
        if self.missing:
            self.set_rows(self.resurveyed().rows())
        while True:
            state = self.state
            if state.query and state.passages is None:
                state = refiltered(state._replace(**spoken_matches(self.survey, state.query)))
            if not state.rows:
                raise OrcError("no session to continue in this directory")
            for index in range(min(len(state.shown), 20)):
                for line in row_lines(state._replace(cursor=-1), index, 80):
                    notice("".join(text for text, _ in line).rstrip())
            if len(state.shown) > 20:
                notice(f"  and {len(state.shown) - 20:,} more")
            answer = ask("Select a session by number (other text filters, q quits): ")
            if answer.lower() == "q":
                raise OrcError("selection cancelled", "cancelled")
            if not answer.isdecimal() or not 0 < int(answer[:9]) <= len(state.shown):
                self.state = refiltered(state._replace(query=answer, passages=None))
                continue
            self.state = update(state._replace(cursor=int(answer) - 1), "enter")
            if self.state.mode == "dialog":
                self.state = self.plain_dialog(self.state)
            choice = self.perform()
            if choice:
                return choice
            self.notices.clear()
            notice(self.state.notice)

    def plain_dialog(self, state: Picker) -> Picker:
        row = state.shown[state.cursor]
        title, paragraphs = dialog_text(row)
        notice("\n".join(["", title, "", *paragraphs, ""]))
        choices = choices_for(row)
        chosen = choices[choose([REMEDY_LABELS[each][1] for each in choices], len(choices) - 1)]
        folder = ask("New place: ") if chosen == "move" else ""
        return leave_dialog(state._replace(folder=folder), chosen)

    def run(self) -> Choice:
        try:
            return self.run_in_curses() if supports_curses() else self.run_plainly()
        finally:
            for text in self.notices:
                notice(text)


# Page #############################################################################################

ICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">
<rect width="32" height="32" rx="8" fill="#4f52d9"/>
<path d="M23 12a8 8 0 1 0 1 4M24 7v6h-6" fill="none" stroke="#fff" stroke-width="3"
 stroke-linecap="round" stroke-linejoin="round"/></svg>
"""

HTML = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>orc</title>
<link rel="icon" href="/icon.svg">
<link rel="stylesheet" href="/app.css">
<script src="/app.js" defer></script>
</head>
<body>
<header class="top">
  <a class="brand" href="/"><img src="/icon.svg" alt="" width="24" height="24">orc</a>
  <span id="project" class="project"></span>
  <nav aria-label="Views"><a href="/">Tasks</a><a href="/sessions">Sessions</a></nav>
  <span id="connection" class="connection" role="status"></span>
</header>
<main id="view"></main>
<dialog id="dialog" aria-labelledby="dialog-title"></dialog>
<div id="toast" class="toast" role="status" aria-live="polite"></div>
<noscript>This page needs JavaScript.</noscript>
</body>
</html>
"""

CSS = """
:root {
  --page: #f6f7f9; --card: #fff; --well: #eef0f4; --line: #dcdfe6; --text: #1b1e27;
  --faint: #5d6475; --accent: #4f52d9; --on-accent: #fff; --ok: #17753a; --warn: #8f5c00;
  --bad: #c2262e; --shadow: 0 1px 2px #1b1e2710;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1116; --card: #181b23; --well: #20242e; --line: #2e3340; --text: #e6e8ee;
    --faint: #99a0b2; --accent: #9295ff; --on-accent: #12132b; --ok: #56c878; --warn: #e3b04b;
    --bad: #ff7f84; --shadow: none;
  }
}
* { box-sizing: border-box; }
html { scroll-padding-top: 60px; }
[hidden] { display: none !important; }
body {
  margin: 0; background: var(--page); color: var(--text);
  font: 14px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
}
h1, h2, h3, p { margin: 0; overflow-wrap: anywhere; }
h1 { font-size: 20px; line-height: 1.3; }
h2 { font-size: 13px; }
a { color: inherit; text-decoration: none; }
code, pre { font: 12.5px/1.55 var(--mono); overflow-wrap: anywhere; }
pre { margin: 0; padding: 10px 12px; background: var(--well); border-radius: 6px; overflow: auto; }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; }
main { max-width: 1400px; margin: auto; padding: 24px; }
.faint { color: var(--faint); }
.small { font-size: 12px; }
.row { display: flex; flex-wrap: wrap; align-items: center; gap: 8px; }
.stack { display: grid; grid-template-columns: minmax(0, 1fr); align-content: start; gap: 12px; }
.push { margin-left: auto; }
.cut { min-width: 0; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.panel {
  padding: 16px; background: var(--card); border: 1px solid var(--line); border-radius: 10px;
  box-shadow: var(--shadow);
}

.top {
  position: sticky; top: 0; z-index: 2; display: flex; align-items: center; gap: 16px;
  height: 52px; padding: 0 24px; background: var(--card); border-bottom: 1px solid var(--line);
}
.brand { display: flex; align-items: center; gap: 8px; font-size: 16px; font-weight: 700; }
.project { overflow: hidden; color: var(--faint); text-overflow: ellipsis; white-space: nowrap; }
.project:not(:empty)::before { content: "/"; margin: 0 8px 0 -6px; color: var(--line); }
.project { margin-right: 16px; font-family: var(--mono); font-size: 13px; }
.top nav { display: flex; gap: 4px; }
.top nav a { padding: 5px 12px; border-radius: 6px; color: var(--faint); font-weight: 500; }
.top nav a[aria-current] { background: var(--well); color: var(--text); }
.connection { margin-left: auto; color: var(--warn); font-size: 12px; white-space: nowrap; }
.connection::before { content: "● "; }
.connection.live { color: var(--ok); }

button, input, select, textarea { color: inherit; font: inherit; }
button {
  padding: 5px 11px; background: var(--card); border: 1px solid var(--line); border-radius: 6px;
  max-width: 100%; font-size: 13px; font-weight: 500; overflow-wrap: anywhere; cursor: pointer;
}
button:hover { background: var(--well); }
button[aria-busy] { opacity: .55; cursor: progress; }
button.primary { background: var(--accent); border-color: var(--accent); color: var(--on-accent); }
button.danger { color: var(--bad); }
button.quiet { text-align: left; }
button.quiet { padding: 0; background: none; border: 0; color: var(--accent); font-size: 12px; }
input, select, textarea {
  width: 100%; padding: 6px 10px; background: var(--page); border: 1px solid var(--line);
  border-radius: 6px;
}
textarea { display: block; resize: vertical; }
.field { display: grid; flex: 1 1 170px; gap: 3px; }
.field > span { color: var(--faint); font-size: 12px; font-weight: 500; }
.fields { display: flex; flex-wrap: wrap; align-items: end; gap: 12px; }
.fields > button, .fields .switch { min-height: 35px; }
.fields select, .fields input:not([role]) { height: 35px; }
.switch { display: inline-flex; align-items: center; gap: 8px; cursor: pointer; }
.switch input {
  width: 34px; height: 20px; margin: 0; padding: 0; border: 0; border-radius: 10px;
  background: radial-gradient(circle, #fff 7px, #0000 7.5px) 0 / 20px no-repeat var(--faint);
  appearance: none; cursor: pointer; transition: background-position .12s;
}
.switch input:checked { background-color: var(--accent); background-position: 14px; }
summary { cursor: pointer; }
form details[open] > summary { margin-bottom: 8px; }

.running, .working, .renamed { --tone: var(--accent); }
.completed, .complete, .review, .new { --tone: var(--ok); }
.waiting, .paused, .blocked, .interrupted, .denied, .retry { --tone: var(--warn); }
.failed, .error, .deleted { --tone: var(--bad); }
.created, .queued, .notice, .continue { --tone: var(--faint); }
.badge {
  padding: 1px 9px; border-radius: 20px; color: var(--tone, var(--faint)); font-size: 12px;
  font-weight: 600; background: color-mix(in srgb, var(--tone, var(--faint)) 12%, transparent);
}
.tag { padding: 0 7px; border: 1px solid var(--line); border-radius: 5px; font-size: 12px; }
.note {
  padding: 8px 12px; border-left: 3px solid var(--tone); border-radius: 4px;
  background: color-mix(in srgb, var(--tone) 9%, transparent);
  overflow-wrap: anywhere; white-space: pre-wrap;
}
.note > b { color: var(--tone); }

.board { display: grid; grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 16px; }
.board h2 { padding: 8px 2px 0; }
.board .none { padding: 18px; border: 1px dashed var(--line); border-radius: 10px; }
.card { gap: 10px; padding: 14px; }
.card h3 { font-size: 14px; }
.card h3 a:hover { color: var(--accent); }
.clamp { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3; }
.clamp { overflow: hidden; }
.empty { justify-items: center; padding: 48px 16px; text-align: center; }
.empty p { max-width: 54ch; }
.track { display: flex; margin: 0; padding: 0; list-style: none; }
.track li { display: grid; flex: 1 1 auto; gap: 4px; color: var(--faint); font-size: 11.5px; }
.track li + li { margin-left: 4px; }
.track li::before { content: ""; height: 5px; background: var(--line); border-radius: 3px; }
.track .done::before { background: var(--ok); }
.track [aria-current] { color: var(--text); font-weight: 600; }
.track [aria-current]::before { background: var(--tone); }
@media (prefers-reduced-motion: no-preference) {
  .running .track [aria-current]::before { animation: pulse 1.6s steps(8) infinite; }
}
@keyframes pulse { 50% { opacity: .35; } }

.split {
  display: grid; grid-template-columns: minmax(0, 1fr) 300px; align-items: start; gap: 16px;
}
.facts { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 6px 12px; margin: 0; }
.facts dt { color: var(--faint); }
.facts dd { margin: 0; overflow-wrap: anywhere; }
.tabs { display: flex; gap: 18px; margin-top: -6px; border-bottom: 1px solid var(--line); }
.tabs button { padding: 6px 0 9px; background: none; border: 0; border-radius: 0; }
.tabs [aria-selected=true] { box-shadow: 0 2px var(--accent); }
.tabs [aria-selected=false] { color: var(--faint); }
.scroller { height: max(300px, 100vh - 380px); padding: 3px; overflow: auto; }
.log { gap: 8px; }
.log .phase { padding-top: 10px; color: var(--faint); font-size: 12px; font-weight: 600; }
.log .phase::after { content: ""; flex: 1; border-top: 1px solid var(--line); }
.log .prompt { padding: 10px 12px; background: var(--well); border-radius: 8px; }
.log .prompt pre { background: var(--card); }
.log .who { color: var(--faint); font-size: 12px; font-weight: 600; }
.prose { gap: 6px; }
.prose p { white-space: pre-wrap; }
.prose p code { padding: 1px 5px; background: #8882; border-radius: 4px; }
.tool { border: 1px solid var(--line); border-radius: 6px; }
.tool summary { padding: 4px 10px; font-size: 13px; }
.tool summary code { margin-left: 8px; color: var(--faint); }
.tool > div { gap: 4px; padding: 0 10px 10px; }
.tool pre { max-height: 320px; white-space: pre-wrap; }
.tool.failed { border-color: var(--bad); }
.tool.failed b { color: var(--bad); }
.diff pre { display: grid; padding: 0; background: none; }
.diff pre span { padding: 0 10px; }
.diff .added { background: color-mix(in srgb, var(--ok) 14%, transparent); }
.diff .removed { background: color-mix(in srgb, var(--bad) 14%, transparent); }
.diff .hunk { background: var(--well); color: var(--faint); }
.diff.tool pre { max-height: none; white-space: pre; }

.sessions { grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); }
.sessions .scroller { height: max(300px, 100vh - 250px); }
.session { display: grid; grid-template-columns: minmax(0, 1fr); padding: 8px 10px; }
.session { border-radius: 8px; overflow-wrap: anywhere; }
.session:hover, .session[aria-current] { background: var(--well); }
.session .row { flex-wrap: nowrap; white-space: nowrap; }
.session.invalid b { color: var(--faint); font-weight: 400; }
.reason { color: var(--warn); }
.filters { flex-wrap: wrap; }
.filters select { flex: 1; width: auto; }
.back { display: none; color: var(--accent); }
.reader .scroller { height: max(300px, 100vh - 340px); }
.abandoned { opacity: .6; }
.syntax { color: var(--faint); font-weight: 400; }
mark { background: #f5c54277; color: inherit; border-radius: 2px; }
.current mark { background: #f5c542; color: #1b1e27; }
.standing { display: grid; grid-template-columns: 96px minmax(0, 1fr) auto; gap: 2px 12px; }
.standing { align-items: start; }
.standing .badge { justify-self: start; }
.standing > .small { grid-column: 2 / -1; overflow-wrap: anywhere; }
.standing a:hover { color: var(--accent); }

dialog {
  width: min(520px, 100vw - 24px); padding: 20px; background: var(--card); color: inherit;
  border: 1px solid var(--line); border-radius: 12px; box-shadow: 0 16px 48px #0005;
}
dialog::backdrop { background: #0b0d1288; }
dialog h2 { font-size: 17px; }
dialog p, dialog pre { white-space: pre-wrap; }
.option { display: grid; gap: 2px; padding: 10px 14px; font-size: 14px; text-align: left; }
.option span { font-size: 12.5px; font-weight: 400; opacity: .85; overflow-wrap: anywhere; }
.toast {
  position: fixed; bottom: 20px; left: 50%; z-index: 3; max-width: 90vw; padding: 8px 16px;
  background: var(--text); color: var(--page); border-radius: 8px; transform: translateX(-50%);
}
.toast { width: max-content; pointer-events: none; }
.toast:empty { padding: 0; }
.toast button { margin-left: 12px; color: var(--text); pointer-events: auto; }

@media (max-width: 1100px) { .board { grid-template-columns: repeat(2, minmax(0, 1fr)); } }
@media (max-width: 760px) {
  main { padding: 12px; }
  .top { gap: 10px; padding: 0 12px; }
  .project, .board .vacant, .sessions.reading > :first-child { display: none; }
  .sessions:not(.reading) > :last-child { display: none; }
  .back { display: block; }
  .standing { grid-template-columns: auto minmax(0, 1fr); }
  .standing > .small, .standing > .faint { grid-column: 1 / -1; }
  .connection { min-width: 0; overflow: hidden; text-overflow: ellipsis; }
  .board, .split { grid-template-columns: minmax(0, 1fr); }
  button { padding: 8px 12px; }
  input, select, textarea { font-size: 16px; }
}
"""

JAVASCRIPT = r"""
"use strict";

// Elements ---------------------------------------------------------------------------------------

const $ = (id) => document.getElementById(id);
const present = (items) => items.flat(Infinity).filter((item) => item || item === 0);

// The only way that anything gets into the page. Strings become text nodes, never markup.
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value || value === "") node.setAttribute(name, value);
  }
  node.append(...present(rest));
  return node;
}

// Replace what a node holds. The keyboard's focus stays on the same control, or in the same card.
function fill(node, ...children) {
  const focused = node.contains(document.activeElement) && document.activeElement;
  const card = focused && focused.closest("[data-task]")?.dataset.task;
  node.replaceChildren(...present(children));
  if (!focused) return;
  const scope = (card && node.querySelector(`[data-task="${card}"]`)) || node;
  const controls = [...scope.querySelectorAll("a, button")];
  const twin = controls.find((each) => each.textContent === focused.textContent) || controls[0];
  (focused.isConnected ? focused : twin)?.focus({ preventScroll: true });
}

// Runs an action once at a time, and shows its error.
async function attempt(control, action) {
  if (control.hasAttribute("aria-busy")) return;
  control.setAttribute("aria-busy", "true");
  try {
    await action();
  } catch (error) {
    showError(error);
  } finally {
    control.removeAttribute("aria-busy");
  }
}

// The second click of a double click may land on whatever has taken the first one's place.
function button(label, action, kind = "") {
  const onclick = (event) => event.detail < 2 && attempt(node, action);
  const node = h(`button${kind}`, { type: "button", onclick }, label);
  return node;
}

function option(label, detail, action, kind = "") {
  const choose = () => { $("dialog").close(); return action(); };
  return button([label, h("span", detail)], choose, `.option${kind}`);
}

function showDialog(title, body, leave = "Cancel") {
  const close = button(leave, () => $("dialog").close(), ".push");
  fill($("dialog"), h(".stack", h("h2", { id: "dialog-title" }, title), body, h(".row", close)));
  $("dialog").close();
  $("dialog").showModal();
}

// An option of the API is named as the form labels it.
function errorNote({ message, field: name }) {
  const label = name && document.querySelector(`[name="${CSS.escape(name)}"]`)?.closest("label");
  const text = label ? label.firstChild.textContent + message.slice(name.length) : message;
  return h(".note.error", { role: "alert" }, text);
}

// In a dialog that is open, so that what was typed there stays; else in one of its own.
function showError(error) {
  if (!$("dialog").open) return showDialog("That did not work", errorNote(error), "Close");
  $("dialog").querySelector("[role=alert]")?.remove();
  $("dialog-title").after(errorNote(error));
}

// An offer stays beside later messages, until it is used, replaced or half a minute old.
function toast(text, offer) {
  const line = h("div", text, offer);
  if (offer) $("toast").querySelector("button")?.parentNode.remove();
  $("toast").append(line);
  setTimeout(() => line.remove(), offer ? 30000 : 4000);
  return line;
}

// Gives a function for requests whose answer counts only if no later one has been made.
function latestOnly() {
  let last = 0;
  return async (request, use, fail) => {
    const mine = ++last;
    const [act, value] = await request.then((answer) => [use, answer], (error) => [fail, error]);
    if (mine === last) act(value);
  };
}

// A control whose value outlasts navigation and a reload, until its draft is dropped.
function drafted(key, control) {
  const name = `${project.root} ${key}`;
  const property = control.type === "checkbox" ? "checked" : "value";
  control[property] = JSON.parse(sessionStorage.getItem(name)) ?? control[property];
  control.dataset.draft = name;
  control.addEventListener("input", () => {
    sessionStorage.setItem(name, JSON.stringify(control[property]));
    for (const twin of boxesOf(name)) if (twin !== control) twin.value = control.value;
  });
  return control;
}

function dropDraft(key) {
  const name = `${project.root} ${key}`;
  sessionStorage.removeItem(name);
  for (const box of boxesOf(name)) box.value = "";
}

const boxesOf = (draft) =>
  [...document.querySelectorAll("textarea")].filter((box) => box.dataset.draft === draft);

async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
    toast(`${what} copied`);
  } catch {
    showDialog("Copy it from here", [h("pre", text)], "Close");
  }
}

function ageText(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
  const [unit, length] = units.find(([, size]) => seconds >= size) || [];
  const number = Math.floor(seconds / length);
  return unit ? `${number} ${unit}${number === 1 ? "" : "s"} ago` : "just now";
}

const ago = (time) =>
  time && h("time", { datetime: time, title: new Date(time).toLocaleString() }, ageText(time));
const money = (amount) => `$${amount.toFixed(amount && amount < 0.1 ? 4 : 2)}`;
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const field = (label, control) => h("label.field", h("span", label), control);
const toggle = (label, attributes) =>
  h("label.switch", h("input", { type: "checkbox", role: "switch", ...attributes }), label);
const emptyState = (title, ...body) => h(".panel.stack.empty", h("h1", title), body);

function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.target.form.querySelector("button.primary").click();
  }
}

// The server -------------------------------------------------------------------------------------

const tasks = new Map();
const unreadable = new Map();  // each such task's error
let overview = { rows: [], problems: [] };  // what `orc status` shows
let project = null;
let view = {};  // of the current address: `refresh` and `events`, and `feed` for the socket's query
let socket = null;
let reconnection;

// The one way to ask the server. Each request names the project that this page was opened for.
async function api(path, { query, body, method = body ? "POST" : "GET", token } = {}) {
  const headers = { Authorization: `Bearer ${token ?? localStorage.getItem("orc-token")}` };
  const address = `/api${path}?${queryText({ project: project?.root, ...query })}`;
  const response = await fetch(address, { method, headers, body: JSON.stringify(body) })
    .catch(() => { throw new Error("The server does not answer. Start it with: orc serve"); });
  const value = await response.json();
  if (response.ok) return value;
  throw Object.assign(new Error(value.error), value, { status: response.status });
}

const queryText = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));

// A link's token replaces the stored one only if it works.
async function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  try {
    await api("/project", { token: token.replace(/[^!-~]/g, "?") });
    localStorage.setItem("orc-token", token);
  } catch (error) {
    if (error.status !== 401) throw error;
  }
  history.replaceState(null, "", location.pathname + location.search);
}

function showConnection(text) {
  $("connection").textContent = text;
  $("connection").classList.toggle("live", text === "Live");
}

function disconnect() {
  clearTimeout(reconnection);
  if (socket) socket.onclose = socket.onmessage = null;
  socket?.close();
}

function forget(id) {
  tasks.delete(id);
  unreadable.delete(id);
}

// Each connection starts with every task, then the lines after the last one that the view has.
function connect() {
  disconnect();
  const access = { token: localStorage.getItem("orc-token"), project: project.root };
  const query = queryText({ ...access, ...(view.feed?.() || { quiet: true }) });
  const seen = new Set();
  let ready = false;
  socket = new WebSocket(`ws://${location.host}/api/events?${query}`);
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.type === "event") return view.events?.([message.event]);
    const { type, task_id: id, task, pausing } = message;
    forget(id);
    if (type === "task") tasks.set(id, { ...task, pausing });
    if (type === "unreadable") unreadable.set(id, message.error);
    seen.add(id);
    if (type === "ready") {
      [...tasks.keys(), ...unreadable.keys()].filter((each) => !seen.has(each)).forEach(forget);
      ready = true;
      showConnection("Live");
    }
    if (ready) refresh();
  };
  socket.onclose = () => {
    showConnection("Reconnecting…");
    reconnection = setTimeout(reconnect, 700);
  };
}

async function reconnect() {
  const current = view;
  try {
    project = await api("/project");
    if (view.task) await api(`/tasks/${view.task}`);
    if (view === current) connect();
  } catch (error) {
    if (view !== current) return;
    if (error.status) route();
    else reconnection = setTimeout(reconnect, 700);
  }
}

function refresh() {
  const waiting = overview.rows.filter((row) => row.state === "waiting").length;
  const alert = waiting ? `(${waiting}) Needs you · ` : "";
  document.title = `${alert}${view.task ? `${view.task} · ` : ""}orc`;
  view.refresh?.();
}

// Clients that were started by hand send us nothing, so the status has to be asked for.
async function followStatus() {
  if (socket?.readyState === WebSocket.OPEN) {
    const answer = await api("/status", { query: { seen: overview.stamp } })
      .catch((error) => ({ rows: [], problems: [`The status is unknown: ${error.message}`] }));
    if (answer.rows) {
      overview = answer;
      refresh();
    }
  }
  setTimeout(followStatus, overview.stamp ? 1500 : 300);
}

// What can be done to a task ---------------------------------------------------------------------

const act = (task, verb, body = {}) => api(`/tasks/${task.task_id}/${verb}`, { body });
const taskName = (task) => h("p.clamp", h("b", task.task_id), ` - ${task.title}`);

const messageKey = (task) => `message ${task.task_id}`;

// A message that is typed in the task's box goes along, whichever button resumes it.
async function resume(task, body = {}) {
  const typed = JSON.parse(sessionStorage.getItem(`${project.root} ${messageKey(task)}`));
  try {
    await act(task, "resume", { if_lost: "ask", message: typed?.trim() || null, ...body });
    dropDraft(messageKey(task));
    $("dialog").close();
    if (body.force) toast("Taking over…");
  } catch (error) {
    if (error.kind === "lost") return lostDialog(task, body, error.message);
    if (error.kind === "running") return takeoverDialog(task, body);
    throw error;
  }
}

function takeoverDialog(task, body) {
  showDialog("Task is currently running", [
    taskName(task),
    h(".note.blocked", "Only one process may write to a conversation. Wait for it to pause or ",
      "complete, or take it over."),
    option("Force takeover", "Interrupts the current execution, then resumes it here",
      () => resume(task, { ...body, force: true, if_lost: "fresh" }), ".danger"),
  ]);
}

function lostDialog(task, body, message) {
  showDialog("Conversation not found", [
    h(".note.blocked", message),
    option("Start fresh from current phase", "The files stay as they are",
      () => resume(task, { ...body, if_lost: "fresh" }), ".primary"),
    task.checkpoints.length > 0 &&
      option("Rewind to previous checkpoint", "You see first what that changes", () =>
        rewindDialog(task, task.checkpoints.findLast((each) => !each.label.startsWith("before ")),
          () => resume(task, { ...body, if_lost: "fresh" }))),
  ]);
}

// Asking for the session also puts back a transcript that Claude has cleaned up.
const copyForClaude = (task, text, what) =>
  Promise.all([copy(text, what), api(`/tasks/${task.task_id}/session`)]);

function resumeDialog(task) {
  const id = task.session_id;
  showDialog("Resume Task", [
    taskName(task),
    h("p.faint", `${capital(task.status)} at: ${task.phase} phase, iteration ${task.iteration}`),
    option("Resume in UI", "Continue managed execution with live monitoring",
      () => resume(task), ".primary"),
    option("Copy CLI Command", h("code", task.commands.orc),
      () => copy(`${project.cd} && ${task.commands.orc}`, "Command")),
    id && option("Copy Claude Session ID", [h("code", id), h("br"), "For: claude --resume <id>"],
      () => copyForClaude(task, id, "Session ID")),
  ]);
}

function messageForm(task, label) {
  const box = h("textarea", {
    rows: 2, name: "message", dir: "auto", required: true, onkeydown: submitOnControlEnter });
  const send = () => box.reportValidity() && resume(task, { message: box.value });
  return h("form.fields",
    field(label, drafted(messageKey(task), box)), button("Send", send, ".primary"));
}

function continueDialog(task) {
  showDialog("Continue Task",
    [taskName(task), messageForm(task, "Follow up, in the task's own conversation")]);
}

function offerUndo(text, undo) {
  const line = toast(text, button("Undo", async () => {
    await undo();
    line.remove();
    toast("Undone");
  }));
}

async function rewindDialog(task, { number: checkpoint }, then) {
  const { message, expect } = await act(task, "rewind", { checkpoint, dry_run: true });
  async function rewind() {
    await act(task, "rewind", { checkpoint, expect });
    offerUndo("Rewound", () => act(task, "undo"));
    await then?.();
  }
  showDialog("Rewind",
    [h("pre", message), option("Rewind", "The present is saved first", rewind, ".primary")]);
}

async function merge(task) {
  const { message } = await act(task, "merge");
  if (message.startsWith("Merged")) offerUndo(message, () => act(task, "undo"));
  else toast(message);
}

function mergeDialog(task) {
  showDialog("Merge an unfinished task?", [
    taskName(task),
    option("Merge what it has so far", `It is ${task.status}, not completed`, () => merge(task)),
  ]);
}

function removeDialog(task, refusal) {
  async function remove() {
    const request = { method: "DELETE", body: { force: Boolean(refusal) } };
    try {
      const { message } = await api(`/tasks/${task.task_id}`, request);
      await go("/");
      offerUndo(`Removed ${task.task_id}`, () => act(task, "undo"));
      if (refusal) showDialog("Removed", h("pre", message), "Close");
    } catch (error) {
      if (refusal || !error.message.includes("--force") || error.kind === "running") throw error;
      removeDialog(task, error.message);
    }
  }
  const effect = refusal ? "Despite what is said above" : "This can be undone for 30 days";
  showDialog("Remove Task", [
    taskName(task),
    refusal && h("pre", refusal),
    option(refusal ? "Remove anyway" : "Remove", effect, remove, ".danger"),
  ]);
}

// The narrowest permission comes first, and the widest says what it is.
function allowButtons(task) {
  const offer = (label, allow) => button(`Allow ${label}`, () => resume(task, { allow }));
  if (!task.needs.includes("Bash")) {
    return task.needs.length > 0 && offer(task.needs.join(", "), task.needs);
  }
  const narrow = [...task.needs_exactly, ...task.needs.filter((rule) => rule !== "Bash")];
  return [
    task.needs_exactly.length > 0 && offer(narrow.join(", "), narrow),
    offer("every command", task.needs),
  ];
}

async function queue(task) {
  await act(task, "queue");
  toast(project.dispatching ? "Queued" : "Queued. Start the queue with: orc queue run");
}

function taskActions(task, everything) {
  const { status, session_id: id } = task;
  const pause = (body) => act(task, "pause", body);
  if (status === "running") {
    return [
      !task.pausing && button("Pause", () => pause({}), ".primary"),
      (everything || task.pausing) && button("Stop now", () => pause({ force: true })),
      everything && button("Resume", () => resume(task)),
    ];
  }
  const start = {
    created: () => button("Run", () => resume(task), ".primary"),
    queued: () => button("Run now", () => resume(task)),
    completed: () => button("Continue", () => continueDialog(task), ".primary"),
  }[status] || (() => button("Resume", () => resumeDialog(task), ".primary"));
  const stopped = !["created", "queued", "completed"].includes(status);
  const done = status === "completed";
  return [
    start(),
    (stopped || done) && allowButtons(task),
    status === "failed" && task.worktree && !task.branch &&
      button("Run without worktree", () => resume(task, { no_worktree: true })),
    status === "queued" && button("Unqueue", () => act(task, "pause")),
    (status === "created" || (everything && stopped)) && button("Queue", () => queue(task)),
    task.branch && !task.merged && (everything || done) &&
      button("Merge", () => (done ? merge : mergeDialog)(task)),
    id && (stopped || everything) && [
      button("Copy Session ID", () => copyForClaude(task, id, "Session ID")),
      task.commands.claude &&
        button("Open in Claude", () => copyForClaude(task, task.commands.claude, "Command")),
    ],
    everything && id && h("a.tag", { href: sessionAddress(task.task_id, project.root) },
      "Check, export or hand over"),
    everything && button("Remove", () => removeDialog(task), ".danger"),
  ];
}

// The board --------------------------------------------------------------------------------------

const COLUMNS = [
  ["To do", ["created", "queued"]],
  ["Running", ["running"]],
  ["Waiting for you", ["paused", "blocked", "failed", "interrupted"]],
  ["Done", ["completed"]],
];

const badge = ({ status, pausing }) =>
  h(`span.badge.${status}`, pausing ? "Pausing" : capital(status));

function phaseTrack(task) {
  return h("ol.track", { "aria-label": "Phases" }, task.phases.map((phase) => {
    const done = task.finished_phases.includes(phase);
    const current = !done && phase === task.phase && task.status !== "created";
    return h(done ? "li.done" : "li", { "aria-current": current && "step" }, phase);
  }));
}

function taskNotes(task) {
  const problem = task.problem && task.problem + (task.branch ? ". Resuming rebuilds it." : "");
  const denied = task.status === "completed" && task.needs.length > 0;
  return [
    present([problem, task.reason]).map((text) => h(".note.small", { dir: "auto" }, text)),
    denied && h(".note.small.denied", "Permissions were denied, so work may be undone."),
  ];
}

function checkText({ verified, status }) {
  if (verified === null) return status === "completed" && "No check was run";
  return verified ? "✓ Check passed" : status !== "created" && "Check has not passed";
}

function card(task) {
  const { task_id: id, status } = task;
  const when = status === "running"
    ? [`Iteration ${task.iteration} · created `, ago(task.created_at)]
    : [`${capital(status)} `, ago(task.paused_at || task.updated_at)];
  const waiting = COLUMNS[2][1].includes(status);
  return h(`article.panel.stack.card.${status}`, { "data-task": id, "aria-label": id },
    h(".row", h("code.faint", id), badge(task), h("span.tag.faint.push", task.weight)),
    h("h3.clamp", { dir: "auto" }, h("a", { href: `/tasks/${id}` }, task.title)),
    phaseTrack(task),
    taskNotes(task),
    status === "blocked" && messageForm(task, "Your answer"),
    status === "completed" && task.summary && h(".small.clamp", { dir: "auto" }, task.summary),
    checkText(task) && h(".small.faint", checkText(task)),
    waiting && task.session_id && h(".small.faint.cut", "Session ", h("code", task.session_id)),
    task.worktree && h(".small.faint.cut", `Worktree ${task.worktree}`, task.merged && " · merged"),
    h(".row.small.faint", h("span", when), h("span.push", money(task.cost_usd))),
    h(".row", taskActions(task, false)));
}

function unreadableCard([id, error]) {
  const remove = () => removeDialog({ task_id: id, title: "its state cannot be read" });
  return h("article.panel.stack.card.failed", { "data-task": id, "aria-label": id },
    h(".row", h("code.faint", id), h("span.badge", "Unreadable")),
    h(".note.small", error), h(".row", button("Remove", remove, ".danger")));
}

function creationForm() {
  const { defaults } = project;
  const input = (name, placeholder, more) =>
    h("input", { name, placeholder, value: [defaults[name]].flat().join(","), ...more });
  const weights = Object.entries(project.weights).map(([name, phases]) =>
    h("option", { value: name, selected: name === "small" }, `${name}: ${phases.join(", ")}`));

  async function create(start) {
    if (!form.reportValidity()) return;
    const values = Object.fromEntries(new FormData(form));
    const spec = present(values.spec.split(",").map((name) => name.trim()));
    const body = { ...values, spec, worktree: form.elements.worktree.checked };
    // A task in another repository is filed there, where only this request can start it.
    const atOnce = values.directory && { [start === queue ? "queue" : "run"]: true };
    const task = await api("/tasks", { body: { ...body, ...atOnce } });
    const { title } = form.elements;
    const typedSince = title.value.replace(values.title, "");
    for (const { name } of controls) dropDraft(`new ${name}`);
    form.reset();
    title.value = typedSince;
    title.dispatchEvent(new Event("input"));
    if (task.project) toast(`${task.task_id} is filed in ${task.project}`);
    if (!atOnce) await start(task);
  }

  // Enter runs it. In the title, Shift+Enter begins a new line.
  function onkeydown(event) {
    const typing = event.target.matches("textarea, input:not([role])") && !event.isComposing;
    if (event.key !== "Enter" || event.shiftKey || !typing) return;
    event.preventDefault();
    run.click();
  }

  const run = button("Run now", () => create(resume), ".primary");
  const placeholder = "What should Claude do? Shift+Enter begins a new line.";
  const form = h("form.panel.stack", { "aria-label": "New task", autocomplete: "off", onkeydown },
    field("Title",
      h("textarea", { name: "title", rows: 2, dir: "auto", required: true, placeholder })),
    h(".fields",
      field("Check command", input("verify", "make test")),
      field("Weight", h("select", { name: "weight" }, weights)),
      toggle("Worktree", { name: "worktree", checked: /^(true|yes|on)$/i.test(defaults.worktree) }),
      button("Queue", () => create(queue)), run),
    h("details", h("summary.small.faint", "More options"), h(".fields",
      field("Working directory", input("directory", project.root)),
      field("Set-up command", input("setup", "npm ci")),
      field("Spec files", input("spec", "docs/plan.md, …")),
      field("Allowed tools", input("allow", "Bash(npm test:*)")),
      field("Model", input("model", "Claude's default")),
      field("Budget in USD", input("budget", "none", { inputmode: "decimal" })))));
  const controls = [...form.querySelectorAll("[name]")];
  for (const control of controls) drafted(`new ${control.name}`, control);
  const options = form.querySelector("details");  // nothing that is set stays folded away
  options.open = [...options.querySelectorAll("input")].some((each) => each.value);
  return form;
}

const folderName = (path) => (path || "").split("/").pop();

function standingNode(row) {
  const command = button(h("code", row.command),
    () => copy(`${project.cd} && ${row.command}`, "Command"), ".quiet");
  return h(".standing",
    h(`span.badge.${row.state}`, capital(row.state)),
    h("a.cut", { href: rowAddress(row) }, h("b", { dir: "auto" }, row.name)),
    h("span.faint", `${folderName(row.project)} · `, ago(row.since)),
    row.detail && h(".small.clamp", { dir: "auto" }, row.detail),
    h(".small", command));
}

function statusPanel({ rows, problems }) {
  const cost = rows.reduce((sum, row) => sum + row.cost_usd, 0);
  return rows.length + problems.length > 0 && h("section.panel.stack", { "aria-label": "Status" },
    h(".row", h("h2", "Now, in all projects"),
      cost > 0 && h("span.small.faint.push", `These tasks cost ${money(cost)} so far`)),
    rows.map(standingNode), problems.map((text) => h(".note.error.small", text)));
}

// The queue in the order in which it will run; all else with the newest first.
function boardOrder(a, b) {
  const place = (task) => task.status === "queued" ? task.queue_order || 0 : Number.MAX_VALUE;
  return place(a) - place(b) || b.task_id.localeCompare(a.task_id, "en", { numeric: true });
}

function boardView() {
  const [now, board] = [h("div"), h("div")];
  const cards = new WeakMap();  // a task's object is replaced whenever the task changes
  const cardOf = (task) => cards.get(task) || cards.set(task, card(task)).get(task);
  let drawn;

  function column([title, statuses]) {
    const own = [...tasks.values()].filter((task) => statuses.includes(task.status));
    const broken = statuses.includes("failed") ? [...unreadable].map(unreadableCard) : [];
    const nodes = [...own.sort(boardOrder).map(cardOf), ...broken];
    return h(nodes.length ? "section.stack" : "section.stack.vacant", { "aria-label": title },
      h("h2", `${title} `, h("span.faint", nodes.length)),
      nodes.length ? nodes : h(".none.small.faint", "Nothing here"));
  }

  const welcome = () => emptyState("No tasks yet",
    h("p.faint", "Describe one above and run it. You can pause it at any time, and pick the ",
      "same conversation up here, in a terminal, or in Claude itself."),
    h("pre", `${project.orc} new "Fix the login timeout" --run`));

  return {
    node: h(".stack", now, creationForm(), board),
    refresh() {
      if (drawn !== overview) fill(now, statusPanel(drawn = overview));
      now.hidden = !now.firstChild;
      const focused = document.activeElement;  // a card that is moved loses the focus
      fill(board, tasks.size + unreadable.size ? h(".board", COLUMNS.map(column)) : welcome());
      if (board.contains(focused)) focused.focus({ preventScroll: true });
    },
  };
}

// Transcripts ------------------------------------------------------------------------------------

// Fenced code, `code`, **bold** and headings are styled. Every character stays, marks too.
function prose(text) {
  const paragraphs = text.split(/(^ *```[^`\n]*\n[^]*?\n *``` *$)/m).map((piece, index) => {
    if (index % 2 === 0) return piece.trim() && h("p", { dir: "auto" }, inline(piece.trim()));
    const [, opening, code, closing] = piece.match(/^([^\n]*\n)([^]*)(\n[^\n]*)$/);
    return h("pre", h("span.syntax", opening), code, h("span.syntax", closing));
  });
  return h(".stack.prose", paragraphs);
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,4} .+)/m).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return h(piece[0] === "`" ? "code" : "b", piece);
  });
}

function speaker(name, { time, abandoned }) {
  const when = Date.parse(time) && new Date(time).toLocaleString();
  return h(".who", present([name, when, abandoned && "abandoned by a rewind"]).join(" · "));
}

function promptNode(event) {
  const { text, said } = event;
  const details = said && h("details.small", h("summary.faint", "The whole prompt"), prose(text));
  return h(".prompt.stack.prose", speaker("Prompt", event), prose(said || text), details);
}

function markTerms(node, terms) {
  const literal = (term) => term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = new RegExp(`(${terms.map(literal).join("|")})`, "iu");
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts.filter((each) => !each.parentNode.matches(".who"))) {
    const pieces = text.data.split(pattern);
    text.replaceWith(...pieces.map((piece, index) => index % 2 ? h("mark", piece) : piece));
  }
}

function toolNode({ tool, text, input }) {
  const inputs = Object.entries(input || {}).map(([name, value]) =>
    [h(".small.faint", name), h("pre", value)]);
  return h("details.tool", h("summary.cut", h("b", tool), h("code", text)), h(".stack", inputs));
}

const marked = (kind, title, ...body) => h(`.note.${kind}`, title && h("b", `${title} `), body);

const EVENT_NODES = {
  phase: (event) => h(".row.phase", `${event.phase} · iteration ${event.iteration}/${event.limit}`),
  prompt: promptNode,
  command: (event) => h(".prompt", speaker("Command", event), h("code", event.text)),
  reply: (event) => h(".stack.prose", speaker("Reply", event), prose(event.text)),
  tool: toolNode,
  result: (event) => toolNode({ tool: "Result", text: "", input: { output: event.text } }),
  report: (event) => marked(event.status, `${capital(event.status)}.`, event.text),
  denied: (event) => marked("denied", "Denied.", h("code", event.text), "\nTo permit it: ",
    h("code", `--allow '${event.allow}'`)),
  error: (event) => marked("error", "Error.", event.text),
  retry: (event) => marked("retry", "Retrying.", event.text),
  notice: (event) => marked("notice", "", event.text),
  ran: (event) => marked(event.failed ? "failed" : "complete", "", event.text,
    event.output && h("pre", event.output)),
  status: (event) => !["running", "blocked"].includes(event.status) &&
    h(".row.small.faint", badge(event), event.text),
};

// Shows a page of a log. `load(query)` fetches another; `add` takes live events.
function transcript(first, load) {
  const list = h(".stack.log", { role: "log", "aria-live": "off" });
  const earlier = button("Show earlier", async () => {
    const page = await load({ before: start });
    const height = node.scrollHeight;
    list.prepend(...nodesOf(page.events, []));
    setStart(page.start);
    node.scrollTop += node.scrollHeight - height;
  }, ".quiet");
  const later = button("Show later", async () => {
    const page = await load({ from: next });
    list.append(...nodesOf(page.events, unanswered));
    setNext(page.next);
  }, ".quiet");
  const node = h(".scroller", { tabindex: "0", "aria-label": "Transcript" }, earlier, list, later);
  const unanswered = [];
  let start, next, last = -1, following = !first.matches?.length, scrolling = false;
  const setNext = (offset) => { next = offset; later.hidden = !offset; };
  const setStart = (offset) => { start = offset; earlier.hidden = !offset; };
  node.addEventListener("scroll", () => {
    if (!scrolling) following = node.scrollHeight - node.scrollTop - node.clientHeight < 40;
  });

  // A result goes into the fold of its call; in an old log without ids, of the oldest open one.
  function nodesOf(events, calls) {
    for (const { offset } of events) last = Math.max(last, offset);
    return present(events.map((event) => {
      if (["phase", "prompt", "status"].includes(event.type)) calls.length = 0;
      const own = Math.max(calls.findIndex((each) => each.dataset.call === event.call), 0);
      const [call] = event.type === "result" ? calls.splice(own, 1) : [];
      if (call) {
        call.classList.toggle("failed", event.failed);
        if (event.failed) call.querySelector("b").prepend("✗ ");
        call.lastChild.append(h(".small.faint", "result"), h("pre", event.text || "(none)"));
        return null;
      }
      const made = EVENT_NODES[event.type]?.(event);
      if (made) made.dataset.offset = event.offset ?? "";
      if (event.abandoned) made?.classList.add("abandoned");
      if (made && first.matches?.includes(event.offset)) markTerms(made, first.terms);
      if (event.type === "tool") {
        made.dataset.call = event.call || "";
        calls.push(made);
      }
      return made;
    }));
  }

  function add(events) {
    list.append(...nodesOf(events, unanswered));
    while (following && list.childElementCount > 3000 && list.firstChild.dataset.offset) {
      setStart(Number(list.firstChild.dataset.offset));
      list.firstChild.remove();
    }
    if (!following || scrolling) return;
    scrolling = true;
    requestAnimationFrame(() => { node.scrollTop = node.scrollHeight; scrolling = false; });
  }

  // Whether the turn at that offset is on this page; then it is brought into sight.
  function reveal(offset) {
    const turn = list.querySelector(`[data-offset="${offset}"]`);
    list.querySelector(".current")?.classList.remove("current");
    turn?.classList.add("current");
    (turn?.querySelector("mark") || turn)?.scrollIntoView({ block: "center" });
    return Boolean(turn);
  }

  setStart(first.start);
  setNext(first.next);
  add(first.events);
  return { node, add, reveal, reachesEnd: () => !next, last: () => last };
}

// One task ---------------------------------------------------------------------------------------

function diffFile({ name, old_name: old, change, patch }, wasOpen) {
  const lines = patch.trimEnd().split("\n");
  const changes = lines.slice(Math.max(lines.findIndex((line) => line.startsWith("@@")), 0));
  const tally = (sign) => changes.filter((line) => line[0] === sign).length;
  const kinds = { "+": ".added", "-": ".removed", "@": ".hunk" };
  const body = h("pre");
  for (const line of changes) body.append(h(`span${kinds[line[0]] || ""}`, line || " "));
  const title = [h("b", old ? `${old} → ${name}` : name), " ",
    change !== "changed" && h(`span.badge.${change}`, change),
    patch && h("code", `+${tally("+")} −${tally("-")}`)];
  const facts = { open: wasOpen ?? changes.length < 500, "data-name": name };
  return h("details.tool.diff", facts, h("summary.cut", title), body);
}

function showDiff(panel, { files, truncated, merged }) {
  const open = new Map([...panel.children].map((each) => [each.dataset.name, each.open]));
  const top = panel.scrollTop;
  fill(panel,
    merged && marked("notice", "", "It is merged, and has nothing new. This is what it brought."),
    files.map((file) => diffFile(file, open.get(file.name))),
    !files.length && h("p.faint", "No changes."),
    truncated && marked("notice", "", "Cut at 2 MB. See the rest with: orc diff"));
  panel.scrollTop = top;
}

function sidebar(task) {
  const facts = [
    ["Weight", task.weight],
    ["Iteration", task.iteration > 0 && `${task.iteration} of ${task.phase}`],
    ["Cost", money(task.cost_usd) + (task.budget_usd ? ` (budget $${task.budget_usd})` : "")],
    ["Created", ago(task.created_at)],
    ["Session", task.session_id && h("code", task.session_id)],
    ["Folder", h("code", task.directory)],
    ["Branch", task.branch && h("code", task.branch, task.merged && " (merged)")],
    ["Specs", task.spec_files.join(", ")],
    ["Allowed", task.allow.join(", ")],
    ["Set-up", task.setup && h("code", task.setup)],
    ["Check", task.verify && [h("code", task.verify), h("br"), checkText(task)]],
  ].filter(([, value]) => value);
  const checkpoints = task.checkpoints.map((each) => h(".row",
    h("span", `${each.number}. ${each.label}`), h("span.small.faint.push", ago(each.time)),
    task.status !== "running" && !each.cleaned &&
      button("Rewind", () => rewindDialog(task, each), ".quiet")));
  return [
    h(`.panel.stack.${task.status}`, phaseTrack(task),
      h("dl.facts", facts.map(([name, value]) => [h("dt", name), h("dd", value)]))),
    task.summary && h(".panel.stack", h("h2", "Claude's summary"), prose(task.summary)),
    checkpoints.length > 0 && h(".panel.stack", h("h2", "Checkpoints"), checkpoints.reverse()),
  ];
}

async function taskView(name) {
  const [loaded, page] = await Promise.all([api(`/tasks/${name}`), api(`/tasks/${name}/events`)]);
  const id = loaded.task_id;
  const log = transcript(page, (query) => api(`/tasks/${id}/events`, { query }));
  const changes = h(".scroller.stack", { hidden: true, tabindex: "0", "aria-label": "Changes" });
  const latest = latestOnly();
  let changesDue, shownDiff;

  // Files change without any event, by a running tool or by hand, so an open tab keeps asking.
  async function loadChanges() {
    clearTimeout(changesDue);
    if (changes.hidden || !changes.isConnected) return;
    await latest(api(`/tasks/${id}/diff`), (diff) => {
      if (JSON.stringify(diff) !== shownDiff) showDiff(changes, diff);
      shownDiff = JSON.stringify(diff);
    }, (error) => {
      shownDiff = null;
      fill(changes, errorNote(error));
    });
    clearTimeout(changesDue);
    changesDue = setTimeout(loadChanges, 1500);
  }

  const tabs = [["Transcript", log.node], ["Changes", changes]].map(([label, panel], index) =>
    h("button", { role: "tab", "aria-selected": String(!index), onclick() {
      tabs.forEach((tab, at) => tab.setAttribute("aria-selected", at === index));
      log.node.hidden = changes.hidden = true;
      panel.hidden = false;
      loadChanges();
    } }, label));
  const [head, side] = [h(".stack"), h("aside.stack")];
  const form = messageForm(loaded, "Message");
  const main = h(".panel.stack", h(".tabs", { role: "tablist" }, tabs), log.node, changes, form);
  let offset = page.end, drawn;
  tasks.set(id, loaded);
  return {
    task: id,
    node: h(".stack", head, h(".split", main, side)),
    feed: () => ({ task: id, after: offset }),
    events(events) {
      log.add(events.filter((event) => event.offset > offset));
      offset = Math.max(offset, events.at(-1).offset);
    },
    refresh() {
      const task = tasks.get(id);
      const title = unreadable.has(id) ? `${id} cannot be read` : `${id} was removed`;
      if (!task) return fill($("view"), emptyState(title, h("p", unreadable.get(id))));
      if (!this.node.isConnected) fill($("view"), this.node);
      if (task === drawn) return;
      drawn = task;
      fill(head,
        h(".row", h("code.faint", id), badge(task), h(".row.push", taskActions(task, true))),
        h("h1.clamp", { dir: "auto" }, task.title), h(`.stack.${task.status}`, taskNotes(task)));
      head.lastChild.hidden = !head.lastChild.firstChild;
      fill(side, sidebar(task));
      form.hidden = task.status === "running";
      form.querySelector("span").textContent =
        { blocked: "Your answer", completed: "Follow up" }[task.status] || "Resume with a message";
    },
  };
}

// Every session ----------------------------------------------------------------------------------

const parameters = () => Object.fromEntries(new URLSearchParams(location.search));
const homeOf = (row) => row.kind === "conversation" ? row.directory : row.project;

// An id may be in two folders, and every project has a TASK-001, so an address names the place.
const sessionAddress = (id, home, more) => `/sessions/${id}?${queryText({ ...more, in: home })}`;

function rowAddress(row, more = {}) {
  const own = row.kind === "task" && row.project === project.root;
  return own && !more.q ? `/tasks/${row.id}` : sessionAddress(row.id, homeOf(row), more);
}

function sessionLink(row) {
  const here = parameters();
  const isOpen = location.pathname === `/sessions/${row.id}` &&
    [undefined, homeOf(row)].includes(here.in);
  const where = present([project.agents[row.agent], row.kind === "task" && row.id, row.worktree,
    row.branch, row.directory !== project.root && !row.worktree && row.directory,
    row.kept && row.kind !== "task" && "kept"]);
  const live = row.reason?.startsWith("Session is currently running");
  const facts = { href: rowAddress(row, here), "aria-current": isOpen, tabindex: "-1" };
  return h(row.valid || live ? "a.session" : "a.session.invalid", facts,
    h(".row", h("b.cut", { dir: "auto" }, row.name),
      h("span.small.faint.push", ago(row.updated_at))),
    h(".small.faint.cut", live && "● Live · ", where.join(" · ")),
    row.snippet && row.snippet !== row.name && h(".small", { dir: "auto" }, `“${row.snippet}”`),
    present([!live && row.reason, row.warning]).map((text) => h(".small.reason", `⚠ ${text}`)));
}

async function download({ name, base64, message }) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/gzip" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  if (message) showDialog("Exported", h("pre", message), "Close");
}

function handOverDialog(commands) {
  showDialog("Continue with another agent", Object.entries(commands).map(([name, command]) =>
    option(`Copy the command for ${project.agents[name]}`, h("code", command),
      () => copy(command, "Command"))));
}

// What a check found, with the repair. `ask(route, options)` asks about this conversation.
function healthNodes({ health, findings, can_undo: canUndo }, ask, reload) {
  const mendable = findings.filter((each) => each.remedy && each.effect !== "note");
  const force = mendable.some((each) => each.needs_force);
  const change = (route, body) => async () => {
    toast((await ask(route, { body })).message.split("\n")[0]);
    await reload();
  };
  const tone = { healthy: "complete", damaged: "error" }[health] || "notice";
  return marked(tone, `${capital(health)}.`, findings.map((each) => `${each.text} `),
    mendable.length > 0 &&
      button(force ? "Repair: I did not rewind it" : "Repair", change("/repair", { force })),
    canUndo && button("Undo the repair", change("/undo", {})));
}

function matchStepper(matches, show) {
  const position = h("span.small.faint");
  let at = 0;
  function step(by) {
    at = (at + by + matches.length) % matches.length;
    fill(position, `Match ${at + 1} of ${matches.length}`);
    return show(matches[at]);
  }
  const stepper = (label, by) =>  // unlike other buttons, these take quick clicks
    h("button", { type: "button", onclick: () => step(by).catch(showError) }, label);
  return { node: h(".row", position, stepper("Previous", -1), stepper("Next", 1)), step };
}

// One conversation. Its buttons exist only once its own page has come.
function conversationView(page, ask, reload) {
  const { session: row, command, matches, hand_over: others } = page;
  const [health, turns] = [h("div", { hidden: true }), h("div")];
  const load = (query) => ask("", { query });
  let log;
  const showPage = (shown) => fill(turns, (log = transcript(shown, load)).node);

  async function showMatch(offset) {
    if (log.reveal(offset)) return;
    showPage(await load({ from: offset }));
    log.reveal(offset);
  }

  async function check(asked) {
    const report = await ask("/check");
    health.hidden = !asked && report.health !== "damaged" && !report.can_undo;
    fill(health, healthNodes(report, ask, () => reload(true)));
  }

  async function catchUp() {
    if (!log.reachesEnd()) return;
    const shown = log;
    const { events } = await load({ from: shown.last() + 1 });
    if (!page.events.length && events.length) return reload();
    shown.add(events.filter((each) => each.offset > shown.last()));
  }

  showPage(page);
  const stepper = matches.length > 0 && matchStepper(matches, showMatch);
  const own = row.kind === "task" && row.project === project.root;
  const nodes = [
    h("h1.clamp", { dir: "auto" }, row.name),
    h("code.faint.cut", { title: command }, command),
    h(".row",
      button("Copy resume command", () => copy(command, "Command"), ".primary"),
      page.events.length > 0 && [
        button("Check", () => check(true)),
        button("Export", () => ask("/export").then(download)),
        button("Continue with…", () => handOverDialog(others)),
      ],
      own && h("a.tag", { href: `/tasks/${row.id}` }, "Open the task")),
    row.reason && marked("blocked", "", row.reason),
    health,
    stepper?.node,
    page.events.length ? turns : h("p.faint", "Nothing was said here."),
  ];
  return { nodes, check, catchUp, shown: () => stepper && stepper.step(0) };
}

// The list is one stop for Tab; the arrows move within it.
function moveInList(event, list, search) {
  const links = [...list.querySelectorAll("a.session")];
  const at = links.indexOf(document.activeElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1 }[event.key];
  if (to === undefined || event.target.matches("select")) return;
  event.preventDefault();
  (to < 0 ? search : links[to])?.focus();
}

function sessionsView() {
  const choice = (name, label, options) =>
    h("select", { name, "aria-label": label, onchange: changed },
      Object.entries(options).map(([value, text]) => h("option", { value }, text)));
  const search = h("input", { type: "search", name: "q", "aria-label": "Search", dir: "auto",
    placeholder: "Search titles and what was said  ( / )", oninput: changed });
  const periods = { "": "Any time", today: "Today", "7d": "Last 7 days", "30d": "Last 30 days" };
  if (parameters().since) periods[parameters().since] ??= `Since ${parameters().since}`;
  const filters = [
    choice("agent", "Agent", { "": "All agents", ...project.agents }),
    choice("since", "Last used", periods),
  ];
  const scope = toggle("All projects", { name: "all", onchange: changed });
  const list = h(".scroller", { tabindex: "-1" }, "Loading…");
  const reader = h(".panel.stack.reader", { tabindex: "-1" });
  const onkeydown = (event) => moveInList(event, list, search);
  const side = h(".panel.stack", { onkeydown }, search, h(".row.filters", filters, scope), list);
  const node = h(".split.sessions", side, reader);
  const [latestRows, latestPage] = [latestOnly(), latestOnly()];
  let rows = null, asked, limit = 200, timer, reading;

  function draw() {
    if (!rows) return;
    const links = rows.slice(0, limit).map(sessionLink);
    const focused = list.contains(document.activeElement) && document.activeElement.pathname;
    (links.find((link) => link.hasAttribute("aria-current")) || links[0])
      ?.setAttribute("tabindex", "0");
    fill(list,
      rows.some((row) => row.approximate) && marked("notice", "", "No exact match. The closest:"),
      links,
      rows.length > limit && button("Show more", () => { limit += 500; draw(); }),
      rows.filter((row) => row.snippet).length >= project.most_hits &&
        marked("notice", "", `Only the first ${project.most_hits} matches are here. Add a word.`),
      !rows.length && h("p.faint", "No sessions found."));
    if (focused && !list.contains(document.activeElement)) {
      links.find((link) => link.pathname === focused)?.focus({ preventScroll: true });
    }
  }

  // What was said comes first, with its snippets; then rows that match by branch or folder.
  async function find({ q, agent, since, all }) {
    const ask = (more) => api("/sessions", { query: { q, agent, since, all, ...more } });
    const [named, hits] = await Promise.all([ask(), q ? ask({ content: true, fuzzy: true }) : []]);
    const sure = hits.filter((row) => !row.approximate || !named.length);
    const known = new Set(sure.map((row) => rowAddress(row)));
    return [...sure, ...named.filter((row) => !known.has(rowAddress(row)))];
  }

  function load() {
    const show = (found) => {
      if (JSON.stringify(found) === JSON.stringify(rows)) return;
      rows = found;
      draw();
    };
    const fail = (error) => { rows = null; fill(list, errorNote(error)); };
    return latestRows(find(parameters()), show, fail);
  }

  function changed() {
    const values = Object.fromEntries([search, ...filters].map((each) => [each.name, each.value]));
    const query = queryText({ ...parameters(), ...values, all: scope.firstChild.checked });
    history.replaceState(null, "", `${location.pathname}?${query}`);
    asked = listQuery();
    clearTimeout(timer);
    const name = location.pathname.split("/")[2];
    timer = setTimeout(() => Promise.all([load(), name && read(name)]), 200);
  }

  function read(name, checked) {
    const { q, in: home } = parameters();
    const ask = (route, { query, body } = {}) =>
      api(`/sessions/${name}${route}`, { query: { q, in: home, ...query }, body });
    const back = h("a.back", { href: `/sessions?${listQuery()}` }, "← All sessions");
    const reload = (again) => Promise.all([load(), read(name, again)]);
    reading = null;
    fill(reader, name && back, h("p.faint.empty", name ? "Loading…" : "Choose a session."));
    return latestPage(name ? ask("") : Promise.resolve(), (page) => {
      if (!page) return;
      reading = conversationView(page, ask, reload);
      fill(reader, back, reading.nodes);
      reading.shown();
      if (page.events.length) reading.check(checked).catch(showError);
    }, (error) => fill(reader, back, errorNote(error)));
  }

  function open(name) {
    const here = parameters();
    for (const control of [search, ...filters]) control.value = here[control.name] || "";
    scope.firstChild.checked = /^(true|yes|on)$/i.test(here.all);
    node.classList.toggle("reading", Boolean(name));
    if (asked !== listQuery()) load();
    asked = listQuery();
    draw();
    read(name);
    if (name) reader.focus({ preventScroll: true });
  }

  // Escape goes back a step: from the conversation to the list, then it empties the search.
  function onkey(event) {
    if (event.key === "/" && !event.target.matches("input, textarea")) {
      event.preventDefault();
      if (!search.offsetParent) go(`/sessions?${listQuery()}`);
      search.focus();
    } else if (event.key === "Escape" && !side.contains(event.target)) {
      const address = list.querySelector("[aria-current]")?.getAttribute("href");
      go(`/sessions?${listQuery()}`);
      [...list.querySelectorAll("a")].find((a) => a.getAttribute("href") === address)?.focus();
    }
  }

  async function keepFresh() {
    if (view.node !== node) return;
    if (!document.hidden) await Promise.all([load(), reading?.catchUp().catch(() => {})]);
    setTimeout(keepFresh, parameters().q ? 15000 : 3000);
  }

  setTimeout(keepFresh, 3000);
  return { node, open, onkey };
}

const listQuery = () => String(queryText({ ...parameters(), in: null }));

// Addresses --------------------------------------------------------------------------------------

let visits = 0;

async function route() {
  const [, section, name] = location.pathname.split("/");
  const visit = ++visits;
  for (const link of document.querySelectorAll("nav a")) {
    const here = (link.pathname === "/sessions") === (section === "sessions");
    here ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current");
  }
  if (section === "sessions" && view.open && !location.hash) return view.open(name);
  disconnect();
  view = {};
  try {
    await takeToken();
    project = await api("/project");
    $("project").textContent = folderName(project.root);
    const views = { "": boardView, tasks: name ? taskView : boardView, sessions: sessionsView };
    if (!Object.hasOwn(views, section)) {
      throw Object.assign(new Error("There is no such page."), { status: 404 });
    }
    const made = await views[section](name);
    if (visit !== visits) return;
    view = made;
    fill($("view"), view.node);
    view.open?.(name);
    if (tasks.size) refresh();
    connect();
  } catch (error) {
    if (visit !== visits) return;
    showConnection("Not connected");
    const title = { 401: "This browser needs the link", 404: "Not found" }[error.status];
    const other = error.kind === "project" && button("Open that project", () => {
      location.href = "/";
    });
    fill($("view"), emptyState(title || "Something is wrong", errorNote(error), other));
    if (!error.status) reconnection = setTimeout(route, 2000);
  }
}

function go(path) {
  history.pushState(null, "", path);
  return route();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.metaKey || event.ctrlKey || event.shiftKey) return;
  event.preventDefault();
  go(link.pathname + link.search);
});
document.addEventListener("keydown", (event) => {
  if ($("dialog").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (view.onkey) return view.onkey(event);
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    go("/sessions").then(() => document.querySelector("[type=search]")?.focus());
  }
});
addEventListener("popstate", () => {
  $("dialog").close();
  route();
});
setInterval(() => {
  for (const time of document.querySelectorAll("time")) time.textContent = ageText(time.dateTime);
}, 30000);
route();
followStatus();
"""


# Routes ###########################################################################################

DIFF_LIMIT = 2 * MB
PAGE_BYTES, PAGE_EVENTS = 128 * KB, 200  # of a log, and of a conversation, in one answer
ERROR_STATUSES = {"missing": 404, "busy": 409, "running": 409, "lost": 409}
as_offset = as_number(int, 0, "a whole number", most=2**50)


class Request(NamedTuple):
    store: Store
    name: str  # the `:id` of the route
    query: dict[str, str]
    body: Json

    @property
    def task(self) -> str:
        return self.store.resolve(self.name)

    def number(self, key: str, default: int) -> int:
        return int(checked_option(key, as_offset, self.query.get(key, default)))

    def flag(self, key: str) -> bool:
        return checked_option(key, as_flag, self.body.get(key) or self.query.get(key) or False)

    def notify(self, text: str) -> None:
        self.store.log(self.task, "notice", text)

    def find_row(self) -> tuple[Survey, Session]:
        """`in` is its folder or its project, since an id may be in two."""
        survey, home = Survey(self.store.root, True), self.query.get("in")
        return survey, survey.find(f"{home}:{self.name}" if home else self.name)

    def described(self) -> Json:
        return describe_task(self.store.load(self.task))


def running_server(store: Store) -> Json:
    """The `pid`, `port`, `token` and `dispatch` of the project's server; empty if it has none."""
    path = f"{store.folder}/server.lease"
    label = peek_json(path) if is_locked(path) else {}
    return label if label.get("port") else {}


def route_create(request: Request) -> Json:
    store = request.store
    run, queue = request.flag("run"), request.flag("queue")
    spec = request.body.get("spec") or request.body.get("spec_files")
    directory = request.body.get("directory") or request.body.get("dir")
    options = {**request.body, "spec": spec, "directory": directory}
    store, task = create_task(store, store.root, options)
    elsewhere = {} if store.root == request.store.root else {"project": store.root}
    request = request._replace(store=store, name=task.id, body={})
    if queue:
        route_queue(request)
    elif run:
        route_resume(request)
    return {**request.described(), **elsewhere}


def route_resume(request: Request) -> Json:
    """Returns once the task has its runner. A takeover, which has to wait, goes on behind."""
    import threading

    store, name, body = request.store, request.task, request.body
    options = {key: body.get(key) for key in ("message", "allow", "budget") if body.get(key) != ""}
    options["no_worktree"] = request.flag("no_worktree")
    as_answer = as_choice(("fresh", "rewind", "ask"))
    if_lost = checked_option("if_lost", as_answer, body.get("if_lost") or "fresh")

    def start(grace: Optional[float]) -> None:
        with take_lease(store, name, request.notify, grace, TAKEN_OVER) as lease:
            begin(lease, options, lambda text: None, lambda task: if_lost)
            detach(lease)

    def take_over() -> None:
        try:
            start(TAKEOVER_SECONDS)
        except (OSError, OrcError) as error:
            with contextlib.suppress(OSError):
                store.log(name, "error", f"The takeover failed: {explain(error)}")

    if request.flag("force") and store.has_runner(name):
        check_takeover(store, name, options)
        threading.Thread(target=take_over, daemon=False).start()  # it outlasts `serve --stop`
    else:
        start(None)
    return request.described()


def route_queue(request: Request) -> Json:
    return describe_task(enqueue(request.store, request.task, request.notify))


def route_pause(request: Request) -> Json:
    seconds = 0 if request.flag("force") else PAUSE_SECONDS
    task = pause_task(request.store, request.task, request.notify, seconds)
    return {
        "status": task.status,
        "session_id": task.session_id,
        "paused_at": task.paused_at,
        "can_resume": task.status != "completed",
    }


def route_session(request: Request) -> Json:
    task = request.store.load(request.task)
    if task.session_id and task.status != "running":
        bring_back(request.store, task, request.notify)
    return describe_session(task)


def route_events(request: Request) -> Json:
    """The last events, or those just before an offset."""
    store, name = request.store, request.task
    end = min(request.number("before", 2**50), store.log_size(name))
    start = 0
    if end > PAGE_BYTES:
        with Lines(store.path(name, "events.jsonl")) as lines:
            start = lines.line_start(end - PAGE_BYTES)
    events, end = store.events(name, start, end)
    return {"events": events, "start": start, "end": end}


def route_diff(request: Request) -> Json:
    task = request.store.load(request.task)
    changes = task_changes(task)
    diff = diff_text(task, changes, "--patch")
    facts = {
        "files": diff_files(task, changes, diff[:DIFF_LIMIT]),
        "merged": bool(changes and changes.merged),
    }
    return {"diff": diff[:DIFF_LIMIT], "truncated": len(diff) > DIFF_LIMIT, **facts}


def route_rewind(request: Request) -> Json:
    store, name, wanted = request.store, request.task, request.body.get("checkpoint")
    said: list[str] = []
    shown: list[str] = []

    def proceed(foreign: bool, reset: Reset) -> bool:
        shown.append(reset.present)
        if request.body.get("expect") not in (None, reset.present):
            raise OrcError("files have changed since the preview. Look at it again.", "busy")
        return not request.flag("dry_run")

    with take_lease(store, name, request.notify):
        wanted = None if wanted is None else checked_option("checkpoint", as_text, wanted)
        rewind_task(store, store.load(name), wanted, said.append, proceed)
    return {"message": "\n".join(said), "expect": shown[0]}


def route_merge(request: Request) -> Json:
    text, hooks = request.body.get("message"), not request.flag("no_verify")
    message = checked_text("message", text) if text else None
    return {"message": merge_task(request.store, request.task, request.notify, message, hooks)}


def route_remove(request: Request) -> Json:
    store, force = request.store, request.flag("force")
    return {"message": remove_task(store, request.task, force, request.notify, lambda text: False)}


def route_undo(request: Request) -> Json:
    said: list[str] = []
    name, dry_run = task_name(request.name) or request.task, request.flag("dry_run")
    undo(request.store, name, said.append, lambda foreign: not dry_run)
    return {"message": "\n".join(said)}


def route_sessions(request: Request) -> list[Json]:
    only, query = as_filter(*map(request.query.get, Filter._fields)), request.query.get("q", "")
    survey = Survey(request.store.root, request.flag("all"), only=only)
    if not request.flag("content"):
        return [row.to_json() for row in named_by(survey.rows(), query)]
    rows = search_apart(survey, query, request.flag("fuzzy")) if query.strip() else []
    return [row.to_json() for row in rows]


def turns_to_show(row: Session, query: str) -> tuple[list[Json], list[int], list[str]]:
    """With the matches and their terms. Of a task's conversations, the first that has a match."""
    names = [row.session_id]
    if row.kind == "task" and query:
        names = [*Store(row.project or "").load(row.id).conversations]
    found: list[tuple[list[Json], list[int], list[str]]] = []
    for ref in filter(None, (conversation_ref(row._replace(session_id=name)) for name in names)):
        events = list(conversation_events(ref))
        found.append((events, *matching_places(events, query)))
    return next((each for each in found if each[1]), found[0] if found else ([], [], []))


def route_conversation(request: Request) -> Json:
    """A row, its commands, and a page of turns: the last, or before an offset, or from one on."""
    row, root = request.find_row()[1], request.store.root
    every, matches, terms = turns_to_show(row, request.query.get("q", ""))
    offsets, before = sorted({event["offset"] for event in every}), request.number("before", 2**50)
    shown = [at for at in offsets if at < before][-PAGE_EVENTS:]
    if "from" in request.query:
        shown = [at for at in offsets if at >= request.number("from", 0)][:PAGE_EVENTS]
    elif matches and "before" not in request.query:
        shown = offsets[max(offsets.index(matches[0]) - 10, 0) :][:PAGE_EVENTS]
    events = [event for event in every if shown and shown[0] <= event["offset"] <= shown[-1]]
    words = [
        *own_name(),
        "continue",
        "--session",
        f"{row.directory}:{row.id}" if row.is_conversation else row.id,
    ]
    home = root if row.is_conversation else row.project
    command = shell_line([*own_name(), "continue", "--session", row.id], home)
    if not row.reason and row.is_conversation and not is_last_copy(row):
        command = conversation_launch(row).line
    others = {
        n: shell_line([*words, "--with", n], home) for n in AGENTS if n != row.agent and every
    }
    return {
        "session": row.to_json(),
        "command": command,
        "events": events,
        "start": shown[0] if shown and shown[0] != offsets[0] else 0,
        "next": next((at for at in offsets if shown and at > shown[-1]), None),
        "matches": matches,
        "terms": terms,
        "hand_over": others,
    }


def route_check(request: Request) -> Json:
    survey, row = request.find_row()
    undoable = bool(row.session_id and repairs_of(row.session_id))
    return {**check_rows(survey, [row])[0].to_json(), "can_undo": undoable}


def route_repair(request: Request) -> Json:
    message = mend_row(request.find_row()[1], request.flag("force"))
    return {**route_check(request), "message": message}


def route_undo_repair(request: Request) -> Json:
    row, said = request.find_row()[1], list[str]()
    for saved in repairs_of(row.session_id or "")[:1]:
        undo_repair(row, saved, said.append, False)
    if not said:
        raise OrcError(f"there is nothing to undo for {row.id}.", "missing")
    return {"message": said[0]}


def route_export(request: Request) -> Json:
    import base64
    import io

    row, archive, said = request.find_row()[1], io.BytesIO(), list[str]()
    export_row(row, archive, said.append)
    if archive.tell() > 200 * MB:
        raise OrcError(f"it is too large for a browser. Run: {orc_line('export', row.id)}")
    data = base64.b64encode(archive.getvalue()).decode()
    return {"name": row.id + ARCHIVE_ENDING, "base64": data, "message": "\n".join(said)}


def route_status(request: Request) -> Json:
    """`rows` is null if nothing has changed since the answer whose `stamp` is given as `seen`."""
    activity = Activity.now(request.store.root)
    stamp, rows = f"{zlib.crc32(ascii(activity).encode()):08x}", None
    if stamp != request.query.get("seen"):
        rows = [each.to_json() for each in current_standings(activity, request.store.root)]
    return {"stamp": stamp, "rows": rows, "problems": activity.problems}


def route_project(request: Request) -> Json:
    root = request.store.root
    dispatching = bool(running_server(request.store).get("dispatch"))
    commands = {"orc": orc_line(), "cd": shell_line(["cd", root])}
    defaults: Json = {}
    with contextlib.suppress(OrcError):  # creating a task says what is wrong
        defaults = configured(root)
    facts = {
        "agents": {name: agent.label for name, agent in AGENTS.items()},
        "most_hits": LIVE_HITS,
    }
    facts_of_form = {"weights": PHASES, "defaults": defaults}
    return {"root": root, **commands, "dispatching": dispatching, **facts, **facts_of_form}


ROUTES: dict[str, Callable[[Request], Any]] = {
    "GET /api/project": route_project,
    "GET /api/tasks": lambda request: [describe_task(task) for task in request.store.tasks()],
    "POST /api/tasks": route_create,
    "GET /api/tasks/:id": Request.described,
    "DELETE /api/tasks/:id": route_remove,
    "POST /api/tasks/:id/run": route_resume,
    "POST /api/tasks/:id/resume": route_resume,
    "POST /api/tasks/:id/queue": route_queue,
    "POST /api/tasks/:id/pause": route_pause,
    "GET /api/tasks/:id/session": route_session,
    "GET /api/tasks/:id/events": route_events,
    "GET /api/tasks/:id/diff": route_diff,
    "POST /api/tasks/:id/merge": route_merge,
    "POST /api/tasks/:id/rewind": route_rewind,
    "POST /api/tasks/:id/undo": route_undo,
    "GET /api/sessions": route_sessions,
    "GET /api/sessions/:id": route_conversation,
    "GET /api/sessions/:id/check": route_check,
    "POST /api/sessions/:id/repair": route_repair,
    "POST /api/sessions/:id/undo": route_undo_repair,
    "GET /api/sessions/:id/export": route_export,
    "GET /api/status": route_status,
}


def answer(
    store: Store, method: str, path: str, query: dict[str, str], data: bytes
) -> tuple[int, Any]:
    """The status and the JSON for an authorised request to the API."""
    parts = path.split("/")
    name = parts[3] if len(parts) > 3 else ""
    pattern = "/".join([*parts[:3], ":id", *parts[4:]]) if name else path.rstrip("/")
    route = ROUTES.get(f"{method} {pattern}")
    if not route:
        return 404, {"error": f"no route {method} {path}"}
    try:
        body = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        return 400, {"error": "the body should be a JSON object"}
    try:
        return 201 if route is route_create else 200, route(Request(store, name, query, body))
    except OrcError as error:
        field = {"field": error.field} if error.field else {}
        return ERROR_STATUSES.get(error.kind, 400), {
            "error": str(error),
            "kind": error.kind,
            **field,
        }
    except OSError as error:
        return 500, {"error": explain(error)}


# Sockets ##########################################################################################

TEXT, CLOSE, PING, PONG = 1, 8, 9, 10  # the kinds of frame
FRAME_LIMIT = 4 * KB  # a page sends us nothing but pings and goodbyes


def frame(opcode: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([0x80 | opcode, size]) + payload
    marker, digits = (126, 2) if size < 2**16 else (127, 8)
    return bytes([0x80 | opcode, marker]) + size.to_bytes(digits, "big") + payload


def take_frame(buffer: bytearray) -> Optional[tuple[int, bytes]]:
    """Remove a client's first frame, if all of it is there. ValueError if it breaks the rules."""
    if len(buffer) < 2:
        return None
    size, digits = buffer[1] & 0x7F, {126: 2, 127: 8}.get(buffer[1] & 0x7F, 0)
    if len(buffer) < 2 + digits:
        return None
    size = int.from_bytes(buffer[2 : 2 + digits], "big") if digits else size
    if not buffer[1] & 0x80 or size > FRAME_LIMIT:
        raise ValueError("unmasked, or too long")
    start = 6 + digits
    if len(buffer) < start + size:
        return None
    opcode, mask = buffer[0] & 0x0F, buffer[start - 4 : start]
    payload = bytes(byte ^ mask[at % 4] for at, byte in enumerate(buffer[start : start + size]))
    del buffer[: start + size]
    return opcode, payload


def answer_frames(connection: "socket.socket", received: bytearray) -> bool:
    """Read what has arrived. False once the peer has left, or has broken the rules."""
    data = connection.recv(4 * KB)
    received += data
    try:
        for opcode, payload in iter(functools.partial(take_frame, received), None):
            if opcode in (CLOSE, PING):
                connection.sendall(frame(CLOSE if opcode == CLOSE else PONG, payload[:125]))
            if opcode == CLOSE:
                return False
    except ValueError:
        return False
    return bool(data)


class Hub:
    """Watches the store for all pages at once, and wakes each one's thread on a change."""

    def __init__(self, store: Store) -> None:
        import threading

        self.store, self.watcher, self.lock = store, Watcher(store), threading.Lock()
        self.listeners: set[int] = set()  # a pipe to each
        # Each task's message and its log's size. Replaced whole, so readers need no lock.
        self.messages: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self.warm: dict[str, float] = {}  # whose logs may be growing, and until when
        self.surroundings: dict[str, tuple[bool, bool, bool]] = {}
        self.last_use = time.monotonic()

    def changed_outside(self, everything: bool) -> set[str]:
        """Those whose folder has come or gone, or that were asked to stop. No state tells that."""
        changed = set()
        for name, task in self.watcher.tasks.items():
            if everything or task.status == "running":
                pausing = task.status == "running" and os.path.exists(self.store.path(name, "stop"))
                facts = (
                    pausing,
                    os.path.exists(f"{task.directory}/.git"),
                    os.path.isdir(task.directory),
                )
                if self.surroundings.get(name) != facts:
                    self.surroundings[name] = facts
                    changed.add(name)
        return changed

    def poll(self, *, thorough: bool = False) -> None:
        with self.lock:
            now, scan = time.monotonic(), self.watcher.next_scan
            changed, tasks = self.watcher.poll(thorough=thorough), self.watcher.tasks
            changed |= self.changed_outside(bool(changed) or scan != self.watcher.next_scan)
            if changed:
                messages = {n: m for n, m in self.messages.items() if n not in changed}
                for name in changed & set(self.watcher.errors):
                    error = {
                        "type": "unreadable",
                        "task_id": name,
                        "error": self.watcher.errors[name],
                    }
                    messages[name] = json.dumps(error).encode()
                for name in changed & set(tasks):
                    task = describe_task(tasks[name])
                    news = {"type": "task", "task_id": name, "status": task["status"], "task": task}
                    messages[name] = json.dumps(
                        {**news, "pausing": self.surroundings[name][0]}
                    ).encode()
                    self.warm[name] = now + (float("inf") if task["status"] == "running" else 1)
                self.messages = messages
            self.warm = {n: until for n, until in self.warm.items() if until > now and n in tasks}
            names = self.warm if scan == self.watcher.next_scan else tasks
            sizes = {name: self.store.log_size(name) for name in names}
            if changed or any(self.sizes.get(name) != size for name, size in sizes.items()):
                self.sizes = {**self.sizes, **sizes}
                for pipe in self.listeners:
                    with contextlib.suppress(BlockingIOError):
                        os.write(pipe, b"!")

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        try:
            with self.lock:
                self.listeners.add(writing)
            yield reading
        finally:
            with self.lock:
                self.listeners.discard(writing)
            os.close(reading)
            os.close(writing)
            self.last_use = time.monotonic()


class Feed:
    """What one WebSocket has yet to be sent. It reads the logs itself, so nothing piles up."""

    def __init__(self, hub: Hub, only: Optional[str], after: Optional[int], lines: bool) -> None:
        hub.poll(thorough=True)
        self.hub, self.only, self.lines = hub, only, lines
        self.sent: dict[str, bytes] = {}
        self.offsets = dict(hub.sizes)
        if only and after is not None:
            self.offsets[only] = min(after, hub.sizes.get(only, 0))

    def news(self) -> list[bytes]:
        messages, sizes, found = self.hub.messages, self.hub.sizes, []
        if messages is not self.sent:
            found += [text for name, text in messages.items() if self.sent.get(name) is not text]
            gone = (name for name in self.sent if name not in messages)
            found += [json.dumps({"type": "removed", "task_id": name}).encode() for name in gone]
            self.sent = messages
        followed = [self.only] if self.only else list(sizes)
        for name in followed if self.lines else ():
            start = self.offsets.get(name, 0)
            if sizes.get(name, 0) > start:
                events, self.offsets[name] = self.hub.store.events(name, start)
                wrapped = ({"type": "event", "task_id": name, "event": each} for each in events)
                found += [json.dumps(each).encode() for each in wrapped]
        return found

    def pump(self, connection: "socket.socket") -> None:
        import selectors

        received = bytearray()
        with self.hub.listening() as bell, selectors.DefaultSelector() as waiting:
            waiting.register(bell, selectors.EVENT_READ)
            waiting.register(connection, selectors.EVENT_READ)
            news = [*self.news(), b'{"type": "ready"}']
            while True:
                if news:
                    connection.sendall(b"".join(frame(TEXT, text) for text in news))
                ready = [key.fileobj for key, _ in waiting.select(0 if news else 20)]
                if bell in ready:
                    os.read(bell, 4 * KB)
                if connection in ready and not answer_frames(connection, received):
                    return
                if not ready and not news:
                    connection.sendall(frame(PING, b""))  # finds a peer that is gone
                news = self.news()


# Server ###########################################################################################

BODY_LIMIT = 1_000_000
IDLE_SECONDS = 600  # until a server that nobody asked for leaves
SOCKET_ROUTE = "/api/events"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
ASSETS = {
    "/app.css": ("text/css", CSS),
    "/app.js": ("text/javascript", JAVASCRIPT),
    "/icon.svg": ("image/svg+xml", ICON),
}
as_port = as_number(int, 0, "a port, from 0 to 65535", most=65535)


def is_local_request(host: str, origin: Optional[str]) -> bool:
    """Any port will do, since `ssh -L` changes it. A foreign name is DNS rebinding."""
    local = re.fullmatch(r"(?ai)(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", host)
    return bool(local) and (origin is None or origin.lower() == f"http://{host.lower()}")


def access_token() -> str:
    chosen = os.environ.get("ORC_TOKEN")
    if chosen:
        return checked_option("ORC_TOKEN", as_matching(r"[!-~]{1,256}", "printable ASCII"), chosen)
    path = f"{data_folder()}/token"
    make_private_folder(data_folder())
    with locked(f"{data_folder()}/marks.lock"):
        if not os.path.exists(path) or not read_text(path, KB).strip():
            write_atomic(path, os.urandom(16).hex().encode() + b"\n")
    return read_text(path, KB).strip()


class Exchange:
    """One HTTP request: who may ask, and what they get. `handler` is http.server's."""

    def __init__(self, handler: Any, hub: Hub, token: str) -> None:
        import urllib.parse

        self.handler, self.hub, self.token = handler, hub, token
        path, _, query = handler.path.partition("?")
        self.path, self.query = urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query))
        self.header: Callable[[str], Optional[str]] = handler.headers.get

    def send(self, status: int, kind: str, text: str) -> None:
        data = text.encode()
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(data))}
        self.send_head(status, {**headers, **SECURITY_HEADERS, "Connection": "close"})
        if self.handler.command != "HEAD":
            self.handler.connection.sendall(data)

    def send_head(self, status: int, headers: dict[str, str]) -> None:
        self.handler.send_response_only(status)
        for name, value in headers.items():
            self.handler.send_header(name, value)
        self.handler.end_headers()
        self.handler.close_connection = True

    def refuse(self, status: int, text: str, **facts: str) -> None:
        import socket

        self.send(status, "application/json", json.dumps({"error": text, **facts}))
        # Closing over unread bytes resets the connection, and the client would lose the answer.
        connection, deadline = self.handler.connection, time.monotonic() + 2
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(1)
        while time.monotonic() < deadline and connection.recv(256 * KB):
            pass

    def is_authorised(self) -> bool:
        import hmac

        scheme, _, given = (self.header("Authorization") or "").partition(" ")
        if scheme.lower() != "bearer":  # a browser cannot put a header on a WebSocket
            given = self.query.get("token", "") if self.path == SOCKET_ROUTE else ""
        return hmac.compare_digest(given.strip().encode(errors="replace"), self.token.encode())

    def respond(self) -> None:
        method, length = self.handler.command, self.header("Content-Length") or "0"
        if not is_local_request(self.header("Host") or "", self.header("Origin")):
            return self.refuse(403, "only a page of this server, on localhost, may use it")
        self.hub.last_use = time.monotonic()
        if not is_within(self.path, "/api"):
            page = re.fullmatch(r"/|/(?:tasks|sessions)(?:/[\w-]+)?/?", self.path)
            asset = ("text/html", HTML) if page else ASSETS.get(self.path)
            if not asset and method == "GET" and "text/html" in (self.header("Accept") or ""):
                return self.send(404, "text/html", HTML)  # which says so in words
            if not asset or method not in ("GET", "HEAD"):
                return self.refuse(404, "no such page")
            return self.send(200, *asset)
        if not self.is_authorised():
            return self.refuse(401, "this needs the token. Open the link that `orc serve` prints.")
        if not re.fullmatch(r"[0-9]{1,18}", length) or self.header("Transfer-Encoding"):
            return self.refuse(400, "a body needs a Content-Length")
        if int(length) > BODY_LIMIT:
            return self.refuse(413, "the body is over the limit of 1 MB")
        meant, root = self.query.get("project"), self.hub.store.root
        if meant is not None and meant != os.fsencode(root).decode(errors="replace"):
            return self.refuse(409, f"this server is for {root}, not for {meant}.", kind="project")
        if self.path == SOCKET_ROUTE:
            return self.upgrade()
        data = self.handler.rfile.read(int(length))
        status, value = answer(self.hub.store, method, self.path, self.query, data)
        return self.send(status, "application/json", json.dumps(value))

    def upgrade(self) -> None:
        import base64
        import hashlib

        key, request = self.header("Sec-WebSocket-Key"), Request(self.hub.store, "", self.query, {})
        if not key or (self.header("Upgrade") or "").lower() != "websocket":
            return self.refuse(400, "this route is a WebSocket")
        try:
            only = self.hub.store.resolve(self.query["task"]) if "task" in self.query else None
            after = request.number("after", 0) if "after" in self.query else None
            feed = Feed(self.hub, only, after, lines=not request.flag("quiet"))
        except OrcError as error:
            return self.refuse(ERROR_STATUSES.get(error.kind, 400), str(error))
        digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        accept = {"Sec-WebSocket-Accept": base64.b64encode(digest).decode()}
        self.send_head(101, {"Upgrade": "websocket", "Connection": "Upgrade", **accept})
        return feed.pump(self.handler.connection)


def default_port() -> int:
    return int(checked_option("ORC_PORT", as_port, os.environ.get("ORC_PORT") or 8080))


def listen(hub: Hub, token: str, port: Optional[int]) -> Any:
    """A server on loopback. Only a port given by flag is insisted on."""
    import http.server
    import socket
    import socketserver

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 15, True

        def respond(self) -> None:
            Exchange(self, hub, token).respond()

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = respond  # noqa: N815

        def handle(self) -> None:
            with contextlib.suppress(OSError):  # the client went away
                super().handle()

        def log_message(self, *details: Any, **named: Any) -> None:
            """A request's line may hold the token."""

    class Server(socketserver.ThreadingTCPServer):  # HTTPServer would look up our name in DNS
        allow_reuse_address, daemon_threads, request_queue_size = True, True, 128

    first = default_port() if port is None else port
    for number in range(first, min(first + 100, 65536) if port is None else first + 1):
        try:
            # `localhost` may be ::1 too, and macOS lets us bind beside a listener on all addresses.
            socket.create_connection(("localhost", number), 1).close()
        except OSError:
            with contextlib.suppress(OSError):
                return Server(("127.0.0.1", number), Handler)
    raise OrcError(f"cannot listen on port {first}: it is taken or reserved. Give another --port.")


def server_link(server: Json, path: str = "/") -> str:
    import urllib.parse

    token = urllib.parse.quote(server["token"], "")
    return f"http://localhost:{server['port']}{path}#token={token}"


def stop_server(store: Store) -> bool:
    server = running_server(store)
    if server:
        signal_process(server["pid"], "SIGTERM")
        if not wait_until(lambda: running_server(store).get("pid") != server["pid"], 10):
            raise OrcError(f"the server (pid {server['pid']}) does not stop. End it by hand.")
    return bool(server)


def monitor_link(store: Store, name: str, *, start: bool) -> Optional[str]:
    """The task's page. With `start`, a server is started if the project has none."""
    server: Optional[Json] = running_server(store)
    if not server and start and os.environ.get("ORC_WEB") != "0":
        with contextlib.suppress(OSError):
            store.create()
            pid = spawn_self(["_server", store.root], "/", f"{store.folder}/server.log")
            wait_until(lambda: running_server(store) or not process_start(pid), 5)
            server = running_server(store)
    return server_link(server, f"/tasks/{name}") if server else None


def open_in_browser(link: str) -> None:
    import threading
    import webbrowser

    threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def serve(
    store: Store, port: Optional[int], announce: Callable[[str, bool], None], *, dispatch: bool
) -> None:
    """Until a signal. One that does not dispatch was not asked for, and leaves when idle."""
    import threading

    store.create()
    token, other = access_token(), running_server(store)
    if dispatch and other and not other["dispatch"]:
        stop_server(store)
        port = other["port"] if port is None else port  # its open pages reconnect to us
    lease = wait_until(lambda: running_server(store) or try_lock(f"{store.folder}/server.lease"), 5)
    if not isinstance(lease, int):
        if not lease:
            raise OrcError("another server is starting for this project. Try again.", "busy")
        if port and port != lease["port"]:
            advice = f"Stop it first: {orc_line('serve', '--stop')}"
            raise OrcError(f"this project is already served on port {lease['port']}. {advice}")
        announce(server_link(lease), False)
        return
    label_lock(lease)  # wipes the last server's label
    hub, stopped = Hub(store), []
    with listen(hub, token, port) as server, handling_signals(lambda: stopped.append(True)):
        label = {"port": server.server_address[1], "token": token, "dispatch": dispatch}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        if dispatch:
            threading.Thread(target=dispatch_for_ever, args=[store], daemon=True).start()
        label_lock(lease, pid=os.getpid(), **label)
        announce(server_link(label), True)
        while not stopped and os.path.isdir(store.folder):
            with contextlib.suppress(OSError):
                hub.poll()
            if hub.listeners or hub.warm:
                hub.last_use = time.monotonic()
            elif not dispatch and time.monotonic() > hub.last_use + IDLE_SECONDS:
                break
            watched = 0.02 if hub.warm else 0.05
            time.sleep(watched if hub.listeners else 0.2)
        server.shutdown()
    os.close(lease)


def dispatch_for_ever(store: Store) -> None:
    dispatcher = Dispatcher(store, parallel=2)
    while True:
        with contextlib.suppress(OSError, OrcError):  # a full disk may be put right meanwhile
            dispatcher.step()
        time.sleep(0.25)


# Task commands ####################################################################################

DONE, FAILED, BAD_USAGE, STOPPED_SHORT, CANCELLED = 0, 1, 2, 3, 130


def working_folder() -> str:
    try:
        return composed(os.getcwd())
    except FileNotFoundError:  # a worktree deleted under the shell: the very case we are here for
        gone = os.environ.get("PWD", "")
        if os.path.isabs(gone):
            return real_path(gone)
        raise OrcError("the current folder has been deleted. Change to another.") from None


def named_task(text: str) -> tuple[Store, str]:
    """A task of this project, or as `PROJECT:TASK-001` of another."""
    store = Store.around(working_folder())
    if ":" not in text:
        return store, store.resolve(text)
    row = Survey(working_folder(), True).find(text)
    return Store(row.project or ""), Store(row.project or "").resolve(row.id)


def named_row(text: str) -> Optional[Session]:
    """What a command was given, if that is not a task."""
    store, name = Store.around(working_folder()), task_name(text)
    if name and (len(text) < 8 or not text.isdecimal() or not store.is_vacant(name)):
        return None
    row = Survey(working_folder(), True).find(text)
    return None if row.kind == "task" else row


def command_new(run: bool, queue: bool, no_worktree: bool, **options: Any) -> int:
    here = working_folder()
    if options["title"] == "-":
        options["title"] = sys.stdin.buffer.read(4 * TEXT_LIMIT + 4).decode("utf-8-sig", "replace")
        options["title"] = options["title"].replace("\r\n", "\n")
    options["worktree"] = False if no_worktree else options["worktree"] or None
    store, task = create_task(Store.around(here), here, options)
    print(task.id, flush=True)
    elsewhere = None if store.root == Store.around(here).root else store.root
    if elsewhere:
        notice(f"It is filed in {elsewhere}, the repository that it works in.")
    if queue:
        enqueue(store, task.id, notice)
    if run:
        return run_task(store, task.id, {})
    if sys.stderr.isatty():
        start = shell_line(
            [*own_name(), *(("queue", "run") if queue else ("run", task.id))], elsewhere
        )
        notice(f"{'Queued' if queue else 'Created'}. Start it with: {start}", "dim")
    return DONE


def ask_about_lost(task: Task) -> str:
    notice(f"⚠  Session {task.session_id} not found or expired.\n\nOptions:", "warn")
    labels = ("Start fresh from current phase", "Rewind to previous checkpoint", "Cancel")
    return ("fresh", "rewind", "cancel")[choose(labels, 0)]


def opening_lines(store: Store, task: Task, resumed: bool) -> Iterator[tuple[str, str]]:
    verb = f"Resuming {task.id} from {task.phase} phase" if resumed else f"Starting task {task.id}"
    yield f"{verb}...", "bold"
    if task.session_id:
        yield f"Session ID: {task.session_id}", ""
    link = monitor_link(store, task.id, start=sys.stdout.isatty())
    if link:
        yield f"\nMonitor in browser: {link}", ""


def offer_repair(row: Session, asking: bool) -> None:
    """Check the one conversation that is about to open."""
    ref = conversation_ref(row)
    if not ref or not AGENTS[ref.agent].has_files:
        return
    found = [each for each in file_findings(ref) if each.effect != "note"]
    for finding in found:
        verdict = "could not be checked" if finding.effect == "unknown" else "is damaged"
        notice(f"⚠ This conversation {verdict}. {finding.text}", "warn")
    mendable = [each for each in found if each.edits]
    doubtful = any(each.needs_force for each in mendable)
    if mendable and asking and can_ask() and not AGENTS[ref.agent].live().get(row.session_id or ""):
        answer = ask(
            f"Repair it first? A backup is made. {'[y/N]' if doubtful else '[Y/n]'} "
        ).lower()
        if answer in ("y", "yes") or not (answer or doubtful):
            repair_row(row, doubtful, False)
            notice(f"Repaired. {undo_line(row.id)}")
    elif mendable:
        notice(f"To repair it: {orc_line('repair', row.id, *['--force'] * doubtful)}")


def offer_task_repair(store: Store, name: str, asking: bool) -> None:
    task = store.load(name)
    if task.session_id and task.status != "running":
        row = Session(name, "task", task.title, task.session_id, task.folder, None, None, "", "")
        offer_repair(row._replace(project=store.root), asking)


def run_task(store: Store, name: str, options: Json, asking: bool = True) -> int:
    """Start or resume a task, here or detached."""
    offer_task_repair(store, name, asking)
    grace = TAKEOVER_SECONDS if options.get("force") else None
    if grace and store.has_runner(name):
        check_takeover(store, name, options)
        notice(f"Taking {name} over from its runner...")

    def show(text: str, style: str = "", write: Callable[[str, str], None] = say) -> None:
        try:
            if text:
                write(text, style)
        except OSError:  # the pipe or the terminal is closed, and nobody can see it work
            runner.interrupts = runner.interrupts or 1

    def show_event(event: Json) -> None:
        text, style = event_line(event, brief=True)
        show(text, style, notice if event["type"] in ("notice", "error") else say)

    def proceed(foreign: bool, reset: Reset) -> bool:
        if reset.changes():
            confirm("Rewind?")
        return True

    with Notification(store) as notification, take_lease(
        store, name, notice, grace, TAKEN_OVER
    ) as lease:
        before = store.load(name)
        if is_held_back(store, name):
            notice(f"{name} was paused before it could begin, and is still {before.status}.")
            return STOPPED_SHORT
        if_lost = ask_about_lost if asking and can_ask() else start_fresh
        task = begin(lease, options, notice, if_lost, proceed)
        runner = Runner(store, task, show_event)
        runner.announced = task.session_id
        with handling_signals(runner.interrupt):
            if options.get("detach"):
                detach(lease)
            for line in opening_lines(store, task, bool(before.session_id or before.adopt_latest)):
                show(*line)
            if options.get("detach"):
                show(
                    "Running in the background. Follow it with:"
                    f" {orc_line('log', handle_of(store, name), '-f')}"
                )
                return DONE
            show("Press Ctrl+C to pause (session preserved)", "dim")
            notification.plan(runner.run())
    return report_stop(task, handle_of(store, name))


def handle_of(store: Store, name: str) -> str:
    """What names the task from here."""
    return name if store.root == Store.around(working_folder()).root else f"{store.root}:{name}"


def next_steps(task: Task, name: str) -> list[tuple[str, str]]:
    """Commands that make sense now, each with what it is for."""
    if task.status == "running":
        follow, pause = orc_line("log", name, "-f"), orc_line("pause", name)
        return [(follow, "Follow"), (pause, "Pause"), (orc_line("attach", name), "Step in")]
    done, steps = task.status == "completed", []
    if task.status == "queued":
        steps.append((orc_line("queue", "run"), "Work through the queue"))
    if task.status in ("created", "queued"):
        return [*steps, (orc_line("run", name), "Start it now")]
    if done and task.checkpoints:
        steps.append((orc_line("diff", name), "See what changed"))
    if done and task.origin and not task.merged:
        steps.append((orc_line("merge", name), "Merge it"))
    purpose = "Follow up" if done else "Continue in orc"
    steps.append(
        (orc_line("resume", name, *resume_words(task)[2:]), purpose + wide_warning(task.needs))
    )
    line = claude_line(task) if task.briefed or CLAUDE.find(task.session_id or "") else None
    return [*steps, (line, "Direct Claude session")] if line else steps


def say_steps(steps: list[tuple[str, str]]) -> None:
    column = min(max(len(command) for command, _ in steps), 50)
    for command, purpose in steps:
        write_line(f"  {printable(command):{column}}  {paint(f'# {purpose}', 'dim')}")


def report_stop(task: Task, name: str) -> int:
    ring_bell()
    if task.reason == TAKEN_OVER:
        say(f"\n{task.id} was taken over from elsewhere. Follow it: {orc_line('log', name, '-f')}")
        return STOPPED_SHORT
    reason = f": {task.reason}" if task.reason else "."
    if task.status == "failed":
        notice(f"\norc: {task.id} failed{reason}", "bad")
    elif task.status == "completed":
        checked = " Its check passed." if task.verify else ""
        mark, style = ("!", "warn") if task.needs else ("✓", "ok")
        say(f"\n{mark} {task.id} completed.{checked}", style)
    else:
        say(f"\n⏸ {task.id} is {task.status}{reason}", "warn")
    say(f"Cost: ${task.cost:.4f}")
    say_steps(next_steps(task, name))
    if task.needs:
        say(f"⚠ {denial_warning(task, name)}", "warn")
    return {"completed": DONE, "failed": FAILED}.get(task.status, STOPPED_SHORT)


def command_run(name: str, **options: Any) -> int:
    return run_task(*named_task(name), options)


def run_detached(root: str, name: str, descriptor: str) -> int:
    """What `detach` starts. It inherits the lease."""
    store = Store(root)
    with Notification(store) as notification, Lease(store, name, int(descriptor), "runner"):
        notification.plan(Runner(store, store.read(name), lambda event: None).run())
    return DONE


def command_pause(name: str, timeout: float) -> int:
    store, name = named_task(name)
    hold_back(store, name)
    if store.has_runner(name):
        notice(f"Pausing {name} once its running tool is done. Ctrl+C stops it now.", "dim")
    elif store.load(name).status == "queued":
        notice(f"Taking {name} out of the queue.", "dim")
    try:
        task = pause_task(store, name, notice, timeout)
    except KeyboardInterrupt:
        task = pause_task(store, name, notice, 0)
    session = f" Session: {task.session_id}" if task.session_id else ""
    say(f"{name} is {task.status}.{session}")
    say_steps(next_steps(task, handle_of(store, name)))
    return DONE


def say_facts(*facts: tuple[str, Any]) -> None:
    for label, value in facts:
        if value:
            say(f"{label + ':':12}{value}")


def show_row(row: Session, as_json: bool) -> int:
    if as_json:
        print_json(row.to_json())
        return DONE
    say(f"{row.id} - {one_line(row.name)}", "bold")
    say("─" * 32, "dim")
    say_facts(
        ("Agent", AGENTS[row.agent].label),
        ("Problem", row.reason),
        ("Warning", row.warning),
        ("Directory", row.directory),
        ("Worktree", row.worktree),
        ("Branch", row.branch),
        ("Specs", ", ".join(row.specs)),
        ("Begun", local_time(row.created_at)),
        ("Last used", local_time(row.updated_at)),
    )
    say("\nNext:")
    reading = [(orc_line("log", row.id), "Read it")] if row.ref else []
    say_steps([(orc_line("continue", "--session", row.id), "Resume it"), *reading])
    return DONE


def command_show(name: str, as_json: bool) -> int:
    row = named_row(name)
    if row:
        return show_row(row, as_json)
    store, name = named_task(name)
    task = store.load(name)
    if as_json:
        print_json(describe_task(task))
        return DONE
    say(f"{name} - {one_line(task.title)}", "bold")
    say("─" * 32, "dim")
    stray = task.status == "interrupted" and store.stray_client(name)
    budget = f" of ${task.budget_from + task.budget:g}" if task.budget else ""
    say_facts(
        ("Status", task.status),
        ("Reason", task.reason),
        ("Note", stray and f"Claude Code (pid {stray}) works on alone; resuming stops it first."),
        ("Problem", task_problem(task, locate(task.directory))),
        ("Phase", f"{task.phase} (iteration {task.iteration})"),
        ("Phases", f"{' → '.join(task.phases)} ({task.weight})"),
        ("Session", task.session_id),
        ("Paused at", task.paused_at and local_time(task.paused_at)),
        ("Directory", task.folder),
        (
            "Worktree",
            f"{task.worktree} (merged)" if task.worktree and task.merged else task.worktree,
        ),
        ("Branch", task.branch),
        ("Specs", ", ".join(task.specs)),
        ("Allowed", ",".join(task.allow)),
        ("Denied", denial_warning(task, handle_of(store, name))),
        ("Set-up", task.setup),
        (
            "Check",
            task.verify and f"{task.verify} ({'passed' if task.passed else 'has not passed'})",
        ),
        ("Notify", task.notify),
        ("Offered", task.offered and offer_text(task)),
        ("Cost", f"${task.cost:.4f}{budget}"),
        ("Summary", task.closing_summary),
        *(("Warning", remark) for remark in task.remarks),
    )
    if task.checkpoints:
        say("\nCheckpoints:")
    for each in task.checkpoints:
        when = local_time(each["time"])
        say(f"  {each['number']:>2}  {when}  {each['commit'][:8]}  {each['label']}")
    say("\nNext:" if task.status in ("running", "created") else "\nResume options:")
    link = monitor_link(store, name, start=sys.stdout.isatty())
    idle = f"http://localhost:{default_port()}/tasks/{name}"
    web = (link, "Resume in UI") if link else (idle, f"Resume in UI, after: {orc_line('serve')}")
    say_steps([*next_steps(task, handle_of(store, name)), web])
    return DONE


def command_session(name: str, opening: bool, as_json: bool, copy: bool) -> int:
    store, name = named_task(name)
    task = store.load(name)
    if opening:
        if task.status == "running":
            raise OrcError(f"{name} is currently running. Step in with: {orc_line('attach', name)}")
        say("Opening Claude Code with session...")
        return step_in(store, name, None)
    if task.session_id and task.status != "running":
        bring_back(store, task, notice)  # so that the printed command works
    if as_json:
        print_json(describe_session(task))
    elif copy:
        if not task.session_id:
            raise OrcError(f"{name} has no session yet. Start one: {orc_line('run', name)}")
        copy_to_clipboard(task.session_id)
        say("Session ID copied to clipboard.")
    else:
        say(f"Task:     {name}\nSession:  {task.session_id or 'none yet'}")
        say(f"Phase:    {task.phase}\nStatus:   {task.status}")
        other = orc_line("session", name, "--open") if task.session_id else orc_line("run", name)
        say(f"\nResume with:\n  {claude_line(task) or other}")
    return DONE


def step_in(store: Store, name: str, grace: Optional[float]) -> int:
    if not sys.stdin.isatty():
        instead = orc_line("resume", name, "--message", "TEXT")
        notice(f"Interactive Claude needs a terminal. Without one, use: {instead}", "warn")
    offer_task_repair(store, name, True)
    task = attach_task(store, name, notice, grace)
    if task.status != "completed" and can_ask():
        with contextlib.suppress(KeyboardInterrupt):
            if ask(f"Resume managed execution of {name}? [Y/n] ").lower() in ("", "y", "yes"):
                return run_task(store, name, {})
    say(f"{name} is {task.status}.")
    say_steps(next_steps(task, handle_of(store, name)))
    return DONE


def command_rewind(name: str, dry_run: bool, checkpoint: Optional[str]) -> int:
    store, name = named_task(name)

    def proceed(foreign: bool, reset: Reset) -> bool:
        if foreign and not dry_run:
            confirm("Some of that is not the task's work. Rewind it too?")
        return not dry_run

    with take_lease(store, name, notice):
        rewind_task(store, store.load(name), checkpoint, say, proceed)
    return DONE


def command_diff(name: str, stat: bool, paths: list[str]) -> int:
    store, name = named_task(name)
    task, here = store.load(name), working_folder()
    changes, place = task_changes(task), locate(here)
    top = (place.root == task_repository(task) and place.checkout) or here
    paths = [p if p.startswith(":") else os.path.relpath(os.path.join(here, p), top) for p in paths]
    diff = diff_text(task, changes, "--stat" if stat else "--patch", "--", *paths)
    if diff and changes and changes.merged:
        notice(f"{name} is merged, and has nothing new. This is what it brought.", "dim")
    if not diff:
        notice(f"{name} has changed nothing{' there' if paths else ''}.")
    elif not sys.stdout.isatty():  # byte for byte, for `git apply`
        sys.stdout.buffer.write(os.fsencode(diff) + b"\n")
    else:
        styles = {"+": "ok", "-": "bad", "@": "accent", "d": "bold"}
        for line in diff.split("\n"):
            say(line.rstrip("\r"), styles.get(line[:1], ""))
    return DONE


def for_each_task(names: list[str], act: Callable[[Store, str, str], str]) -> int:
    """One that fails does not stop the rest. `act` also gets what marks them as one command."""
    status, batch = DONE, str(time.time_ns())
    tasks = {(store.root, name): store for store, name in map(named_task, names)}
    for (_, name), store in tasks.items():
        try:
            say(act(store, name, batch))
        except OrcError as error:
            if error.kind == "cancelled":
                raise
            notice(f"orc: {error}")
            status = FAILED
    return status


def command_merge(names: list[str], message: Optional[str], no_verify: bool) -> int:
    def merge(store: Store, name: str, batch: str) -> str:
        task = store.load(name)
        if task.origin and task.status not in ("completed", "running"):
            confirm(f"{name} is {task.status}, not completed. Merge what it has so far?")
        return merge_task(store, name, notice, message, not no_verify, batch)

    message = None if message is None else checked_text("message", message)
    return for_each_task(names, merge)


def consent_to_delete(problem: str) -> bool:
    if can_ask():
        notice(problem, "warn")
        confirm("Delete them for good?")
    return can_ask()


def command_rm(names: list[str], force: bool) -> int:
    return for_each_task(
        names,
        lambda store, name, batch: remove_task(
            store, name, force, notice, consent_to_delete, batch
        ),
    )


def command_clean(dry_run: bool, force: bool) -> int:
    store, sizes, batch = Store.around(working_folder()), [], str(time.time_ns())
    consent = (lambda problem: False) if dry_run else consent_to_delete
    for task in store.tasks():
        try:
            done = is_merged(task) and clean_worktree(
                store, task.id, dry_run, force, notice, consent, batch
            )
        except (OSError, OrcError) as error:
            notice(f"{task.id} was left as it is: {explain(error)}")
            continue
        if done:
            sizes.append(done[0])
            verb = "Would remove" if dry_run else "Removed"
            say(f"{verb} the worktree of {task.id}: {task.directory}{deleted_note(done[1])}")
    if not sizes:
        say("No merged task has a worktree to remove.")
    elif dry_run:
        say(f"Would free up to {byte_size(sum(sizes))}.")
    else:
        say(f"Freed {byte_size(sum(sizes))}. Undo it with: {orc_line('undo')}")
    return DONE


# Queue commands ###################################################################################


def queue_line(task: Task, doing: str = "") -> str:
    if task.status == "running":
        doing = f"{task.phase} {task.iteration}  {doing}"
    else:
        doing = task.reason or ""
    title, doing = pad(one_line(task.title), 32), one_line(doing[:300])
    return f"{task.id}  {task.status:11}  {title}  ${task.cost:.2f}  {doing}".rstrip()


def note_empty_queue() -> None:
    notice(f"The queue is empty. Add to it with: {orc_line('queue', 'add', 'ID')}")


def command_queue(as_json: bool) -> int:
    tasks = queue_of(Store.around(working_folder()).tasks())
    if as_json:
        print_json([{"id": task.id, **describe_task(task)} for task in tasks])
    elif tasks:
        say("\n".join(map(queue_line, tasks)))
    else:
        note_empty_queue()
    return DONE


def command_queue_add(names: list[str]) -> int:
    for store, name in [named_task(text) for text in names]:
        enqueue(store, name, notice)
        say(f"Queued {name}.")
    return DONE


def command_queue_remove(names: list[str]) -> int:
    for store, name in [named_task(text) for text in names]:
        dequeue(store, name, notice)
        say(f"Took {name} out of the queue.")
    return DONE


class QueueBoard:
    """A live line for each task on a terminal; elsewhere a line for each change."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.store = dispatcher, dispatcher.store
        self.tasks: dict[str, Task] = {}  # every one that has been in the queue meanwhile
        self.offsets: dict[str, int] = {}
        self.doing: dict[str, str] = {}
        self.drawn: list[str] = []
        self.note = ""
        self.live = sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"

    def refresh(self, note: str = "") -> None:
        until = self.dispatcher.resumes_at()
        if until and not note:
            note = f"Waiting for the usage limit to reset at {local_time(until)}."
        changes = [note] if note and note != self.note else []
        self.note = note
        for name in dict.fromkeys([*self.tasks, *(task.id for task in self.dispatcher.queue())]):
            before, task = self.tasks.get(name), self.dispatcher.watcher.tasks.get(name)
            if not task:
                self.tasks.pop(name, None)
                continue
            self.tasks[name] = task
            if not before or (before.status, before.phase) != (task.status, task.phase):
                changes.append(queue_line(task))
                if before and task.status in ("completed", "failed", "blocked"):
                    ring_bell()
            if self.live and task.status == "running":
                self.follow(name)
        if self.live:
            self.draw()
        elif changes:
            say("\n".join(changes))

    def follow(self, name: str) -> None:
        start = self.offsets.get(name, self.store.log_size(name))
        events, self.offsets[name] = self.store.events(name, start)
        for event in events:
            if event["type"] in ("tool", "reply", "retry"):
                self.doing[name] = event_line(event, brief=True)[0]

    def draw(self) -> None:
        height, columns = terminal_size()
        styles = {"completed": "ok", "failed": "bad", "blocked": "warn", "queued": "dim"}
        tasks = list(self.tasks.values())
        if len(tasks) > height - 3:
            tasks = sorted(tasks, key=lambda task: task.status != "running")[: max(height - 3, 1)]
        texts = [(queue_line(t, self.doing.get(t.id, "")), styles.get(t.status, "")) for t in tasks]
        texts.append((self.note or "Ctrl+C pauses everything.", "dim"))
        lines = [paint(clip(for_locale(text), columns - 1), style) for text, style in texts]
        if lines != self.drawn:
            back = f"\x1b[{len(self.drawn)}A" if self.drawn else ""
            write_line(f"\r{back}\x1b[J" + "\n".join(lines))
            self.drawn = lines


def wind_down(board: QueueBoard, interrupts: list[None]) -> None:
    """Suspend what the queue runs: gently, and at once after another interrupt."""
    dispatcher, store = board.dispatcher, board.store
    names = dispatcher.suspend_all(PAUSE_SECONDS)
    while any(store.holder(name) and os.path.exists(store.path(name, "stop")) for name in names):
        if len(interrupts) > 1:
            dispatcher.suspend_all(0)
            del interrupts[1:]
        with contextlib.suppress(OSError):
            board.refresh("Pausing once the running tools are done. Ctrl+C stops them now.")
        time.sleep(0.1)
    dispatcher.watcher.poll(thorough=True)


def command_queue_run(parallel: int, minutes: Optional[float], detach: bool) -> int:
    store = Store.around(working_folder())
    dispatcher = Dispatcher(store, parallel, minutes and minutes * 60)
    board = QueueBoard(dispatcher)
    interrupts: list[None] = []
    dispatcher.watcher.poll()
    if not dispatcher.queue():
        note_empty_queue()
        return DONE
    check_client_for_tasks()
    if detach:
        words = [
            "queue",
            "run",
            f"--parallel={parallel}",
            *([f"--slice={minutes}"] if minutes else []),
        ]
        pid = spawn_self(words, store.root, f"{store.folder}/queue.log")
        say(f"The queue runs in the background. Watch it with: {orc_line('queue')}")
        say(f"Pause it with: kill {pid}")
        return DONE
    with handling_signals(lambda: interrupts.append(None)):
        board.refresh()
        while dispatcher.queue() and not interrupts:
            dispatcher.step()
            board.refresh()
            time.sleep(0.1)
        if interrupts:
            wind_down(board, interrupts)
        for name in board.tasks:
            while not interrupts and (is_notifying(store, name) or store.has_runner(name)):
                if store.is_vacant(name) or store.load(name).status == "running":
                    break  # someone has resumed it
                time.sleep(0.02)
    paused = f"Paused. Carry on with: {orc_line('queue', 'run')}"
    board.refresh(paused if interrupts else "The queue is empty.")
    for task in board.tasks.values():
        if task.status in ("failed", "blocked") or task.needs:
            say(f"\n{task.id} is {task.status}: {task.reason or 'but calls were denied.'}")
            say_steps([step for step in next_steps(task, task.id) if " resume " in step[0]][:1])
    statuses = {task.status for task in board.tasks.values()}
    if "failed" in statuses:
        return FAILED
    return DONE if statuses <= {"completed"} else STOPPED_SHORT


def command_serve(stop: bool, opening: bool, port: Optional[int]) -> int:
    store = Store.around(working_folder())
    if stop:
        stopped = stop_server(store)
        say("Stopped the server." if stopped else "No server is running for this project.")
        return DONE

    def announce(link: str, ours: bool) -> None:
        say(f"{'Serving' if ours else 'Already serving'} {store.root} at {link}")
        if ours:
            notice("It dispatches the queue. Ctrl+C stops the server; tasks go on.", "dim")
        if opening:
            open_in_browser(link)

    serve(store, port, announce, dispatch=True)
    return DONE


# Session commands #################################################################################


def look_around(everywhere: bool, only: Filter = EVERYTHING) -> Survey:
    with progress_bar("Reading conversations") as progress:
        survey = Survey(working_folder(), everywhere, progress, only)
        survey.index.refresh(survey.refs, progress)
    return survey


def report_notes(survey: Survey) -> None:
    for note in dict.fromkeys(survey.notes):
        notice(f"orc: warning: {note}", "warn")
    survey.notes.clear()


def command_list(
    query: list[str],
    everywhere: bool,
    only: Filter,
    hidden: bool,
    limit: Optional[int],
    as_json: bool,
) -> int:
    survey = look_around(everywhere, only)
    rows = named_by(survey.rows(hidden=hidden), " ".join(query))[:limit]
    report_notes(survey)
    if as_json:
        print_rows(rows)
    elif rows:
        write_line("\n".join(table_lines(rows, survey)))
    else:
        hint = "" if everywhere else f" For every project: {orc_line('list', '--all')}"
        notice(f"No sessions match.{hint}" if query or any(only) else f"No sessions.{hint}")
    return DONE


class Picking(NamedTuple):
    """How `continue` comes to one row. It starts nothing that the person has not picked."""

    query: str = ""
    everywhere: bool = False
    only: Filter = EVERYTHING
    select: bool = False
    interactive: bool = False

    def candidates(self, rows: list[Session], survey: Survey) -> str:
        more = [f"and {len(rows) - 15:,} more"] if len(rows) > 15 else []
        return indented([*table_lines(rows[:15], survey, plain=True), *more])

    def by_worktree(self, name: str) -> Choice:
        rows = named_by(look_around(self.everywhere, self.only).rows(), self.query)
        own = [row for row in rows if row.worktree == name]
        if not own:
            known = ", ".join(sorted({row.worktree for row in rows if row.worktree}))
            hint = f"\nWith sessions: {known}" if known else ""
            raise OrcError(f"worktree not found: {name}{hint}")
        if own[0].reason:
            advice = f"To recover or remove it: {orc_line('continue', '--select')}"
            raise OrcError(f'worktree "{name}" is invalid: {own[0].reason}\n{advice}')
        return Choice(own[0])

    def by_row(self, row: Session) -> Choice:
        if row.hidden:
            set_hidden(row, False)
        if not row.reason:
            return Choice(row)
        if not self.interactive:
            again = orc_line("continue", "--session", row.id)
            advice = f"For the ways back, run in a terminal: {again}"
            raise OrcError(f'session "{row.id}" is invalid: {row.reason}\n{advice}')
        selection = Selection(Survey(working_folder(), False), [row], "")
        selection.state = update(selection.state, "enter")
        return selection.run()

    def by_query(self) -> Choice:
        # Once the selector is certain to open, it fetches what is missing behind its first screen.
        if self.interactive and not self.query and not any(self.only):
            survey = Survey(working_folder(), self.everywhere, glance=True)
            rows = survey.rows(slow=False) if len(survey.refs) == FEW_FILES else []
            if len(valid_rows(rows)) > 1:
                return Selection(survey, rows, "", missing="rest").run()
        survey = look_around(self.everywhere, self.only)
        rows = survey.rows(slow=False)
        found = matching(rows, self.query)
        if self.interactive and ((self.select and found) or len(valid_rows(found)) > 1):
            report_notes(survey)
            return Selection(survey, rows, self.query, missing="slow").run()
        rows = newest_first(rows + survey.slow_rows())
        report_notes(survey)
        named = [row for row in rows if len(self.query) >= 8 and row.id.startswith(self.query)]
        if len(named) == 1:
            return self.by_row(named[0])
        found, spoken = self.matches(survey, rows)
        valid = valid_rows(found)
        unbegun = any(row.status in ("created", "queued") and not row.session_id for row in valid)
        if len(valid) == 1 and not unbegun and not (self.select and self.interactive):
            if len(found) > 1:
                more = orc_line("continue", "--select", *(["--all"] if self.everywhere else []))
                notice(f"Skipped {count(len(found) - 1, 'invalid session')}; see {more}", "dim")
            return Choice(valid[0])
        if not found and not spoken:
            return self.among_orphans(survey)
        if not self.interactive:
            raise self.unclear(found, spoken, survey)
        return Selection(survey, rows, self.query).run()

    def matches(self, survey: Survey, rows: list[Session]) -> tuple[list[Session], list[Session]]:
        """The rows that the query names; else those in which it, or a word like it, was said."""
        found, phrases = matching(rows, self.query), phrases_in(self.query)
        if found or not phrases:
            return found, []
        with progress_bar("Searching") as survey.progress:
            search = Search(survey)
            spoken = search.exactly(phrases)
            found = [] if spoken else matching(rows, self.query, folders=True)
            return found, spoken or ([] if found else search.nearly(phrases))

    def unclear(self, found: list[Session], spoken: list[Session], survey: Survey) -> OrcError:
        """What is said in the selector's stead."""
        advice = (
            "Name one with --session ID or --continue-worktree NAME, or narrow it with a QUERY."
        )
        problem, valid = "multiple sessions found", valid_rows(found)
        if spoken and spoken[0].approximate:
            problem = "nothing matches exactly; the closest"
        elif spoken:
            problem = f"{problem if len(spoken) > 1 else 'one session found'}, by what was said"
        elif len(valid) == 1:
            problem = "no session to continue, only a task that was never started"
            advice = f"To start it: {orc_line('continue', '--session', survey.handles(valid)[0])}"
        elif not valid:
            problem = "no valid sessions to resume"
            advice = (
                f"To recover or remove them, run in a terminal: {orc_line('continue', '--select')}"
            )
        return OrcError(f"{problem}:{self.candidates(spoken or found, survey)}\n{advice}")

    def among_orphans(self, survey: Survey) -> Choice:
        """With nothing here, this may be the new place of a folder that has gone."""
        message = "no session to continue in this directory"
        if self.query:
            message += f" that matches {json.dumps(self.query, ensure_ascii=False)}"
        if self.everywhere:
            raise OrcError(message, "missing")
        world = Survey(survey.here, True, only=self.only)
        elsewhere = named_by(world.rows(), self.query)
        gone = [
            row for row in elsewhere if row.reason == FOLDER_GONE and row.remedies[:1] == ("move",)
        ]
        if gone and self.interactive:
            rows = [row._replace(remedies=("here", *row.remedies)) for row in gone]
            selection = Selection(survey, rows, "")
            said = "None here. These have lost their folder; was it this one?"
            selection.state = selection.state._replace(notice=said)
            if len(rows) == 1:
                selection.state = update(selection.state, "enter")
            return selection.run()
        if gone:
            message += f"\nThese have lost their folder:{self.candidates(gone, world)}"
            message += (
                f"\nIf it was this one, point them here in a terminal: {orc_line('continue')}"
            )
        if len(elsewhere) > len(gone):
            hint = orc_line("continue", "--all", *self.query.split())
            message += (
                f"\nOther projects have {count(len(elsewhere) - len(gone), 'session')}: {hint}"
            )
        raise OrcError(message, "missing")


def valid_rows(rows: list[Session]) -> list[Session]:
    return [row for row in rows if not row.reason]


def command_continue(
    query: list[str],
    everywhere: bool,
    only: Filter,
    session: Optional[str],
    continue_worktree: Optional[str],
    select: bool,
    non_interactive: bool,
    printing: bool,
    extra: list[str],
    other: Optional[str],
) -> int:
    interactive = can_ask() and (sys.stdout.isatty() or printing) and not non_interactive
    picking = Picking(" ".join(query), everywhere, only, select, interactive)
    agent = other and AGENTS[checked_option("with", as_choice(AGENTS), other)]
    choice = None
    if agent and (session or len(query) == 1):  # one that is live or stuck can be retold too
        try:
            choice = Choice(Survey(working_folder(), True, only=only).find(session or query[0]))
        except OrcError as error:
            if session or error.kind != "missing":
                raise
    elif session is not None:
        choice = picking.by_row(Survey(working_folder(), True, only=only).find(session))
    elif continue_worktree is not None:
        choice = picking.by_worktree(continue_worktree)
    choice = choice or picking.by_query()
    if not agent:
        return go_on(choice, interactive, printing, extra)
    if not printing:
        agent.executable()
    row = hand_over(choice.row, agent, notice)
    notice(f'Wrote "{row.name}" ({row.id}) for {agent.label}.', "dim")
    return start_client(conversation_launch(row, extra), printing)


def jump_to(pid: Optional[int], row: Session) -> int:
    if not pid or not process_start(pid):
        raise OrcError(
            f"no client has {row.id} open. Resume it: {orc_line('continue', '--session', row.id)}"
        )
    pane, title = pane_of(pid), clip(one_line(row.name), 60)
    if not pane:
        say(f'"{title}" is not in tmux.')
        say_facts(("Terminal", terminal_of(pid) or "none"), ("Pid", pid), ("Folder", row.directory))
    elif show_pane(pane):
        say(f'Switched to "{title}".')
    elif sys.stdin.isatty() and sys.stdout.isatty() and not pane.is_on_own_server:
        attach_tmux(pane.tmux("attach-session"))
    else:
        say(
            f'"{title}" is selected in tmux. See it with: {shell_line(pane.tmux("attach-session"))}'
        )
    return DONE


def attach_tmux(command: list[str]) -> None:
    """In this process's place; also from inside another tmux server."""
    os.execvpe(
        "tmux", command, {name: value for name, value in os.environ.items() if name != "TMUX"}
    )


def go_on(
    choice: Choice, interactive: bool, printing: bool = False, extra: Sequence[str] = ()
) -> int:
    row, forcing = choice.row, choice.way == "takeover"
    if choice.way == "jump":
        return jump_to(CLAUDE.open_in(row.session_id), row)
    if forcing and row.status != "running":
        end_client(AGENTS[row.agent], row.session_id or "")
    if row.is_conversation or row.status == "completed":
        return open_conversation(choice, interactive, printing, extra)
    if extra:
        raise OrcError(f"{row.name} runs as a task, which takes no CLAUDE_ARGS.", "usage")
    if printing:
        words = ("resume", row.id) if row.kind == "task" else ("continue", "--session", row.id)
        print(shell_line([*own_name(), *words], row.project, CLAUDE.environment()))
        return DONE
    if row.kind == "task":
        return run_task(Store(row.project or ""), row.id, {"force": forcing}, asking=interactive)
    store, name = import_orbital(row)
    notice(f"Resuming {one_line(row.name)} as {name}.")
    return run_task(store, name, {}, asking=interactive)


def open_conversation(choice: Choice, asking: bool, printing: bool, extra: Sequence[str]) -> int:
    row, fork = choice.row, choice.way == "fork"
    agent = AGENTS[row.agent]
    pid = None if fork else agent.live().get(row.session_id or "")
    if pid:  # since the selector opened
        raise OrcError(f'session "{row.id}" is invalid: {open_elsewhere(pid, agent)}', "busy")
    offer_repair(row._replace(ref=restored(row)), asking)
    launch = conversation_launch(row, extra, fork=fork)
    if not printing:
        agent.executable()  # which says how to get it
    verb, title = "Forking" if fork else "Resuming", clip(one_line(row.name), 70)
    notice(f'{verb} "{title}" ({row.id}) in {one_line(launch.directory)}', "dim")
    return start_client(launch, printing)


def start_client(launch: Launch, printing: bool) -> int:
    """In this process's place."""
    import signal

    if printing:
        print(launch.line)
        return DONE
    program, command = launch.agent.executable(), [launch.agent.program(), *launch.words]
    os.chdir(launch.directory)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and exec would keep that
    try:
        os.execve(program, command, {**os.environ, "PWD": launch.directory})
    except OSError as error:
        raise OrcError(f"cannot start {program}: {error.strerror}. Reinstall it.") from None


def go_on_in(row: Session) -> int:
    interactive = can_ask() and sys.stdout.isatty()
    return go_on(Picking(interactive=interactive).by_row(row), interactive)


def command_resume(name: str, **options: Any) -> int:
    row = named_row(name)
    if not row:
        return command_run(name, **options)
    if any(options.values()):
        advice = (
            f"Give its client's own after --: {orc_line('continue', '--session', row.id, '--')}"
        )
        raise OrcError(f"those options are for tasks, and {row.id} is none. {advice}", "usage")
    return go_on_in(row)


def command_attach(name: str) -> int:
    row = named_row(name)
    if row:
        return go_on_in(row)
    store, name = named_task(name)
    if store.has_runner(name):
        notice("⚠  Attaching to running session. Orc execution will pause.", "warn")
    return step_in(store, name, PAUSE_SECONDS)


def marked_snippet(row: Session, spellings: Sequence[str]) -> str:
    text = one_line(row.snippet or "")
    spans = (match_span(text, one_line(word)) for word in spellings)
    start, end = next(filter(None, spans), (0, 0))
    match = paint(text[start:end], "match")
    if match and match == text[start:end]:  # there is no colour
        match = f"[{match}]"
    return text[:start] + match + text[end:]


def command_search(
    phrases: list[str],
    everywhere: bool,
    only: Filter,
    deep: bool,
    fuzzy: bool,
    limit: Optional[int],
    as_json: bool,
) -> int:
    with progress_bar("Searching") as progress:
        survey = Survey(working_folder(), everywhere, progress, only)
        search = Search(survey, deep, limit)
        rows = search.exactly(phrases)
        if not rows and (fuzzy or not as_json):
            rows = search.nearly(phrases)
    report_notes(survey)
    if as_json:
        print_rows(rows)
    elif rows:
        if rows[0].approximate:
            notice(
                f"No exact match. Showing the closest: {', '.join(search.spellings[:5])}", "warn"
            )
        for row, lines in zip(rows, table_rows(rows, survey)):
            write_line("\n".join([*lines, f"    {marked_snippet(row, search.spellings)}"]))
    else:
        hints = [] if everywhere else ["--all looks in every project"]
        hints += [] if deep else ["--deep also in thinking, tools and subagents"]
        notice(f"No match. ({'; '.join(hints)}.)" if hints else "No match.")
    return DONE if rows else FAILED


def say_kept(rows: list[Session]) -> None:
    shelf = Shelf.users()
    for row in rows:
        copy = shelf.find(AGENTS[row.agent], row.id) or row.ref
        files = [copy.location, *AGENTS[row.agent].side_files(copy.location)] if copy else []
        size = byte_size(sum(map(os.path.getsize, files)))
        say(f"{row.id}  {size:>9}  {clip(one_line(row.name), 60)}")
    say(f"{count(len(rows), 'conversation')} kept in {shelf.folder}")


def command_keep(names: list[str], everything: bool, forget: bool) -> int:
    survey = look_around(True)
    every = [row for row in survey.rows(hidden=True, slow=False) if row.kind == "conversation"]
    every += [row for row in conversation_rows(survey, of_tasks=True) if row.kept]
    if forget and not names and not everything:
        raise OrcError("--forget needs the ids to forget, or --all.", "usage")
    for row in every:  # the copies catch up
        if row.kept and row.ref and not forget and not is_last_copy(row):
            Shelf.users().put(row.ref)
    if not names and not everything:
        say_kept([row for row in every if row.kept])
        return DONE
    for row in list(map(survey.find, names)) or [row for row in every if row.kept == forget]:
        title, verb = clip(one_line(row.name), 60), "Forgot" if forget else "Kept"
        if forget and is_last_copy(row):
            confirm(f'Its client has deleted "{title}". Delete the last copy too?')
            verb = "Deleted the last copy of"
        if why_not_kept(row) and not forget:
            say(why_not_kept(row) or "")
        else:
            set_kept(row, not forget)
            say(f'{verb} "{title}" ({row.id})')
    return DONE


def task_log(store: Store, name: str, follow: bool) -> Iterator[Json]:
    offset = 0
    while True:
        # The lease first: a runner writes its last event just before it lets go.
        active = follow and (store.holder(name) or store.load(name).status == "queued")
        events, end = store.events(name, offset)
        yield from paired(events)
        if end == offset and not active:
            return
        if end == offset:
            time.sleep(0.05)
        offset = end


def conversation_log(row: Session, follow: bool) -> Iterator[Json]:
    agent, ref, last = AGENTS[row.agent], row.ref, -1
    while ref:
        seen = last
        for event in conversation_events(ref, max(seen, 0)):
            if event["offset"] > seen:
                last = max(last, event["offset"])
                yield event
        stamp = ref.stamp if follow else None
        while ref and stamp == ref.stamp:
            time.sleep(0.1 if agent.appends else 0.5)
            ref = agent.ref(ref.location, ref.id) if agent.has_files else agent.find(row.id)
        ref = ref if follow else None


def command_log(name: str, follow: bool, markdown: bool, raw: bool, as_json: bool) -> int:
    if as_json and follow:
        raise OrcError("--json gives one value, so it cannot follow. Leave one out.", "usage")
    row = named_row(name)
    if row:
        title, speaker, events = row.name, speaker_name(row.agent), conversation_log(row, follow)
    else:
        store, name = named_task(name)
        title, speaker = f"{name}: {store.load(name).title}", "Claude"
        events = task_log(store, name, follow)
    if as_json:
        print_json(list(events))
        return DONE
    mask = masked if markdown and not raw else str
    say(f"# {mask(one_line(title))}\n" if markdown else one_line(title), "bold")
    if row and not row.ref:
        notice("It has no conversation yet.")
    for event in events:
        text, style = event_line(event, False, speaker)
        if markdown:
            text, style = mask(event_markdown(event, speaker)), ""
        elif text and event.get("abandoned"):
            text, style = f"(abandoned) {text.strip()}", "dim"
        if text:
            say(text, style)
    return DONE


# Status commands ##################################################################################

STATE_STYLES = {
    "waiting": "warn",
    "failed": "bad",
    "interrupted": "warn",
    "review": "ok",
    "working": "accent",
}


def standing_lines(standing: Standing, columns: int) -> list[Line]:
    row, state = standing.row, standing.state
    waited = short_age(standing.since, time.time())
    project = pad(one_line(os.path.basename(row.project or "")), 12)
    head = [(f"{state:11} ", STATE_STYLES.get(state, "dim")), (f"{waited:>3}  {project}  ", "dim")]
    lines = [
        fitted(
            [*head, (row_title(row._replace(worktree=None)), "bold" if state == "waiting" else "")],
            columns,
        )
    ]
    details = wrap(clip(one_line(standing.detail[:2000]), 3 * (columns - 8)), max(columns - 4, 1))
    lines += [[(f"    {text}", "")] for text in details]
    return [*lines, [(f"    {one_line(standing.command)}", "dim")]]


def status_ending(found: list[Standing]) -> str:
    tasks = [each for each in found if each.row.kind == "task"]
    if not tasks:
        return "" if found else "Nothing is running, and nothing needs you."
    return (
        f"The {count(len(tasks), 'task')} shown cost"
        f" ${sum(each.cost for each in tasks):.2f} so far."
    )


def watch_view(found: list[Standing], cursor: int, note: str, size: Size) -> list[Line]:
    blocks = [
        [
            [("❯ " if at == cursor and not n else "  ", "accent"), *line]
            for n, line in enumerate(standing_lines(each, size[1] - 2))
        ]
        for at, each in enumerate(found)
    ]
    room, first = max(size[0] - 4, 1), 0
    while first < cursor and sum(map(len, blocks[first : cursor + 1])) > room:
        first += 1
    body = [line for block in blocks[first:] for line in block] + [[]] * room
    rule, keys = [("━" * size[1], "dim")], f" ↑/↓ move  ⏎ jump  q quit   {status_ending(found)}"
    footer = [(f" {one_line(note)}", "warn")] if note else [(keys, "dim")]
    return [
        fitted(line, size[1])
        for line in ([(" orc status", "bold")], rule, *body[:room], rule, footer)
    ]


def watch_status() -> int:
    import curses

    found: list[Standing] = []
    waiting: Optional[set[tuple[str, str]]] = None
    cursor, note, seen = 0, "", None
    with full_screen(sys.stderr) as window:
        screen = Screen(window)
        while True:
            activity = Activity.now(working_folder())
            if activity != seen:
                chosen = found[cursor].row.key if found else None
                seen, found = activity, current_standings(activity, working_folder())
                cursor = next((at for at, each in enumerate(found) if each.row.key == chosen), 0)
                before = waiting
                waiting = {(e.row.key, e.since) for e in found if e.state == "waiting"}
                if before is not None and waiting - before:
                    curses.beep()
            screen.draw(
                watch_view(
                    found, cursor, note or next(iter(activity.problems), ""), window.getmaxyx()
                )
            )
            key = screen.key(500)
            note = "" if key else note
            step = {"down": 1, "j": 1, "up": -1, "k": -1}.get(key or "", 0)
            cursor = max(min(cursor + step, len(found) - 1), 0)
            if key in ("q", "esc", "ctrl-c"):
                return DONE
            if key == "enter" and found:
                target = found[cursor]
                pane = pane_of(target.pid) if target.pid else None
                if not target.pid:
                    note = f"It has no terminal. Run: {target.command}"
                elif not pane or not show_pane(pane):
                    break
    return jump_to(target.pid, target.row)


def command_status(as_json: bool = False, short: bool = False, watch: bool = False) -> int:
    if watch and (as_json or short or not can_ask() or not supports_curses()):
        raise OrcError("--watch needs a terminal, and goes with no other flag.", "usage")
    if watch:
        return watch_status()
    activity = Activity.now(working_folder())
    if short:
        if activity.short():
            write_line(activity.short())
        return DONE
    found = current_standings(activity, working_folder())
    for problem in activity.problems:
        notice(f"orc: warning: {problem}", "warn")
    if as_json:
        print_json([each.to_json() for each in found])
        return DONE
    for line in (line for each in found for line in standing_lines(each, terminal_size()[1])):
        write_line("".join(paint(text, style) for text, style in line).rstrip())
    if status_ending(found) and (found or not activity.problems):
        say(status_ending(found), "dim")
    return DONE


def command_jump(name: Optional[str]) -> int:
    found = current_standings(Activity.now(working_folder()), working_folder())
    if name:
        named = [each for each in found if each.pid and each.row.id.startswith(name)]
        row = named[0].row if len(named) == 1 else Survey(working_folder(), True).find(name)
        found = [each for each in found if each.row.key == row.key]
        if not found:
            return jump_to(None, row)
    else:
        found = sorted((e for e in found if e.state == "waiting"), key=lambda each: not each.pid)
        if not found:
            raise OrcError(
                f"nothing is waiting for you. See what is going on: {orc_line('status')}"
            )
    if found[0].pid:
        return jump_to(found[0].pid, found[0].row)
    say(
        f"{found[0].row.id} is a task, which has no terminal. {found[0].detail}\n "
        f" {found[0].command}"
    )
    return DONE


def pick_several(found: list[Reopenable]) -> list[Reopenable]:
    for number, (row, how) in enumerate(found, 1):
        where = one_line(row.directory or "")
        notice(
            f"  {number}. {clip(row_title(row), 60)}  ({how},"
            f" {age(row.updated_at, time.time())})\n     {where}"
        )
    numbers = [str(number) for number in range(1, len(found) + 1)]
    while True:
        words = ask("Reopen which? Numbers, or none [all]: ").lower().replace(",", " ").split()
        if words in (["none"], ["n"], ["q"]):
            raise OrcError("cancelled", "cancelled")
        if words in ([], ["all"], ["a"], ["y"]):
            return found
        if set(words) <= set(numbers):
            return [each for number, each in zip(numbers, found) if number in words]
        notice(f"Type numbers from 1 to {len(found)}.")


def reopen_one(each: Reopenable, session: Optional[str]) -> Optional[str]:
    """Gives the tmux session that the next window goes in."""
    row = each.row
    if each.how == "interrupted":
        enqueue(Store(row.project or ""), row.id, notice)
        start = shell_line([*own_name(), "queue", "run", "--detach"], row.project)
        say(f"Queued {row.id}. Start it with: {start}")
    elif row.reason:
        raise OrcError(f"{row.reason}. For the ways back: {each.line}")
    elif find_program("tmux"):
        offer_repair(row._replace(ref=restored(row)), True)
        session = open_window(row.name, conversation_launch(row), session)
        say(f'Opened "{clip(one_line(row.name), 60)}" in {row.directory}')
    else:
        print(each.line)
    return session


def command_reopen(printing: bool, as_json: bool) -> int:
    survey = look_around(True)
    found, status = reopenable(survey), DONE
    report_notes(survey)
    if as_json:
        print_json(
            [{**each.row.to_json(), "ended": each.how, "command": each.line} for each in found]
        )
    elif not found:
        notice(
            "orc finds nothing that was cut off. For any other session:"
            f" {orc_line('continue', '--all')}"
        )
    elif printing:
        print("\n".join(each.line for each in found))
    else:
        session = "" if own_tmux_socket() else None
        for each in pick_several(found) if can_ask() else found:
            try:
                session = reopen_one(each, session)
            except (OSError, OrcError) as error:
                notice(f"orc: {each.row.id} was not reopened: {explain(error)}")
                status = FAILED
        if session and not own_tmux_socket():
            command = ["tmux", "attach-session", "-t", session]
            say(f"They are in tmux: {shell_line(command)}")
            if can_ask() and not status and all(each.how != "interrupted" for each in found):
                attach_tmux(command)
    return status


# Carry commands ###################################################################################


def say_findings(findings: Iterable[Finding], remedies: bool = False) -> None:
    for finding in findings:
        remedy = f" {finding.remedy}" if remedies else ""
        say(f"    {one_line(finding.text)}{remedy}", "dim" if finding.effect == "note" else "warn")


def command_check(names: list[str], everywhere: bool, as_json: bool) -> int:
    with progress_bar("Checking") as progress:
        survey = Survey(working_folder(), everywhere or bool(names), progress)
        rows = list(map(survey.find, names)) or [row for row in survey.rows() if row.session_id]
        if names and any(row.agent == "opencode" for row in rows):
            required_repair_command()
        reports = check_rows(survey, rows)
    unread = bool(survey.notes) and not names
    report_notes(survey)
    unwell = [report for report in reports if report.health != "healthy"]
    if as_json:
        print_json([report.to_json() for report in reports])
    for row, handle, report in () if as_json else zip(rows, survey.handles(rows), reports):
        if names or report.health != "healthy":
            mark, style = {"healthy": ("✓", "ok"), "damaged": ("✗", "bad")}.get(
                report.health, ("?", "warn")
            )
            say(f"{mark} {handle}  {report.health}  {clip(one_line(row.name), 60)}", style)
            say_findings(report.findings)
            mendable = [each for each in report.findings if each.remedy and each.effect != "note"]
            if mendable:
                force = ["--force"] * any(each.needs_force for each in mendable)
                say(f"    To repair it: {orc_line('repair', handle, *force)}")
    if not as_json and not names:
        say(
            f"{len(reports) - len(unwell):,} of"
            f" {count(len(reports), 'conversation')} found healthy."
        )
    return STOPPED_SHORT if unwell or unread else DONE


def run_repair_script_here(*words: str) -> int:
    import subprocess

    return subprocess.call([*required_repair_command(), *words])


def command_repair(name: str, force: bool, dry_run: bool, as_json: bool) -> int:
    row = Survey(working_folder(), True).find(name)
    if row.agent == "opencode":
        flags = {"--force": force, "--dry-run": dry_run, "--json": as_json}
        return run_repair_script_here("--repair", row.id, *filter(flags.get, flags))
    report, mended = repair_row(row, force, dry_run)
    left = [each for each in report.findings if each not in mended]
    if any(each.needs_force for each in left):
        advice = f"If you did not rewind it: {orc_line('repair', row.id, '--force')}"
        notice(f"Two writers cannot be told from a rewind here. {advice}")
    after = report
    if mended and not dry_run:  # checked again, not assumed
        after = Report(row.id, file_findings(restored(row)))
    if as_json:
        findings = [{**each.to_json(), "mended": each in mended} for each in report.findings]
        print_json(
            {
                **after.to_json(),
                "findings": findings,
                "repaired": after is not report,
                "dry_run": dry_run,
            }
        )
    elif mended:
        say(f"{'Would repair' if dry_run else 'Repaired'} {row.id}:")
        say_findings(mended, remedies=True)
        say("Nothing was changed." if dry_run else undo_line(row.id))
    else:
        say(
            f"{row.id} has nothing that orc {'can' if left else 'needs to'} mend."
            " Nothing was changed."
        )
    if left and not as_json:
        say("Left as it is:")
        say_findings(left)
    return DONE if mended and (dry_run or after.health == "healthy") else STOPPED_SHORT


def list_undoable(entries: list[Saved], lost: list[str]) -> int:
    lines = [f"{'':19}  {'lost':6}  {each}  (deleted with .orc/)" for each in lost]
    for saved in entries:
        lines.append(f"{local_time(saved.facts.get('time'))}  {saved.operation:6}  {saved.subject}")
    if lines:
        say("\n".join(lines))
    else:
        notice("There is nothing to undo.")
    return DONE


def command_undo(name: Optional[str], listing: bool, dry_run: bool) -> int:
    store, row = Store.around(working_folder()), named_row(name) if name else None
    if row and row.agent == "opencode":
        line = shell_line([*required_repair_command(), "--backups", row.id])
        raise OrcError(f"an OpenCode session is put back with --restore. For its backups: {line}")
    if name and not row and not task_name(name):
        store, name = named_task(name)
    name, problems = name and task_name(name), list[str]()
    entries = undoable(store, name, problems)
    lost = [n for n in store.lost_names() if name in (None, n)]
    repairs = [
        e for e in repairs_of(None) if not name or e.facts.get("task") == f"{store.root}:{name}"
    ]
    if row:
        entries, lost, repairs = [], [], repairs_of(row.id)
    elif not name and not listing:  # they are of any project, so they have to be named
        repairs = []
    entries = sorted(entries + repairs, key=lambda saved: saved.name, reverse=True)
    if listing:
        for problem in problems:
            notice(f"orc: warning: {problem}", "warn")
        return list_undoable(entries, lost)

    def proceed(foreign: bool) -> bool:
        if foreign and not dry_run:
            confirm("Some of that changed since. It is saved as a checkpoint first. Go on?")
        return not dry_run

    if entries and entries[0] in repairs and not lost:
        row = row or Survey(store.root, True).find(entries[0].subject)
        undo_repair(row, entries[0], say, dry_run)
    elif row:
        raise OrcError(f"there is nothing to undo for {row.id}.", "missing")
    else:
        undo(store, name, say, proceed)
    say("Nothing was changed." if dry_run else "Done.")
    return DONE


def command_export(name: str, output: Optional[str]) -> int:
    import shutil
    import tempfile

    row = Survey(working_folder(), True).find(name)
    if output == "-":
        if sys.stdout.isatty():
            raise OrcError("an archive is not for a terminal. Pipe it, or give -o FILE.", "usage")
        export_row(row, sys.stdout.buffer, notice)
        return DONE
    names = (
        f"{row.id}{f'-{number}' * (number > 1)}{ARCHIVE_ENDING}" for number in itertools.count(1)
    )
    path = output or next(each for each in names if not os.path.lexists(each))
    if os.path.isfile(path):
        with Lines(path) as lines:
            if lines.read(0, 2) not in (b"", b"\x1f\x8b"):
                raise OrcError(f"{path} is there, and is no archive. Name another file.")
    with tempfile.TemporaryFile() as archive:  # or it would be among the uncommitted work
        export_row(row, archive, notice)
        archive.seek(0)
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as file:
                shutil.copyfileobj(archive, file)
        else:
            write_atomic(path, iter(functools.partial(archive.read, MB), b""))
    say(path)
    return DONE


def command_import(file: str, directory: Optional[str], as_json: bool) -> int:
    import tempfile

    here = real_path(os.path.expanduser(directory or working_folder()))
    if not os.path.isdir(here):
        raise OrcError(f"{here} is not a directory. Name a clone of the project.")
    with tempfile.TemporaryDirectory(prefix="orc-import-") as folder:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb")
        ) as source:
            unpack_archive(source, folder)
        result = Import(Archive(folder), here, notice).run()
    if as_json:
        print_json(result)
        return DONE
    done = (
        "Imported {id} into"
        if result["changed"]
        else "Nothing was changed: all of {id} is already in"
    )
    say(f"{done.format(**result)} {result['directory']}")
    say(f"Go on with: {shell_line([*own_name(), 'continue', '--session', result['id']], here)}")
    return DONE


# Install ##########################################################################################

LAUNCHER_MARK = "# Made by `orc install`, which also upgrades and removes it."
LAUNCHERS = {"orc": "orc", "opencode-repair": "opencode_repair"}  # each one's module


def launcher_text(folder: str, module: str) -> str:
    """Python compiles a script at every run, but keeps the bytecode of a module."""
    start = f"#!{sys.executable} -IS"
    if len(start) > 120 or re.search(r"\s", sys.executable):  # too much for the first line
        start = f'#!/bin/sh\n"exec" {json.dumps(sys.executable)} "-IS" "$0" "$@"'
    lines = ["import gc, sys", f"sys.path.insert(0, {folder!r})", f"from {module} import main"]
    return "\n".join(
        [start, LAUNCHER_MARK, *lines, "status = main()", "gc.freeze()", "sys.exit(status)\n"]
    )


def is_launcher(path: str) -> bool:
    with contextlib.suppress(OSError, OrcError):
        return not os.path.islink(path) and LAUNCHER_MARK in read_text(path, 16 * KB).split("\n")
    return False


def uninstall(folder: str) -> None:
    import shutil

    ours = [path for path in (f"{folder}/{name}" for name in LAUNCHERS) if is_launcher(path)]
    for path in ours:
        os.unlink(path)
        say(f"Removed {path}")
    shutil.rmtree(f"{folder}/{INSTALLED}", ignore_errors=True)
    if not ours:
        say(f"Nothing of orc's is installed in {folder}.")


def command_install(to: str, remove: bool) -> int:
    import py_compile

    folder = os.path.abspath(os.path.expanduser(to))
    if remove:
        uninstall(folder)
        return DONE
    sources = {name: f"{os.path.dirname(SCRIPT)}/{module}.py" for name, module in LAUNCHERS.items()}
    sources = {
        name: path for name, path in {**sources, "orc": SCRIPT}.items() if os.path.isfile(path)
    }
    for path in (f"{folder}/{name}" for name in sources):
        if os.path.lexists(path) and not is_launcher(path):
            advice = "Nothing was changed. Move it away, or give another --to."
            raise OrcError(f"{path} is there, and is not one of orc's launchers. {advice}")
    modules = f"{folder}/{INSTALLED}"
    os.makedirs(modules, exist_ok=True)
    for name, source in sources.items():
        target = f"{modules}/{LAUNCHERS[name]}.py"
        with open(source, "rb") as file:
            write_atomic(target, file.read(), mode=0o644)
        py_compile.compile(target)
        write_atomic(
            f"{folder}/{name}", launcher_text(modules, LAUNCHERS[name]).encode(), mode=0o755
        )
        say(f"Installed {folder}/{name}")
    if real_path(folder) not in map(real_path, os.get_exec_path()):
        line = f'export PATH={shell_word(folder)}:"$PATH"'
        notice(f"That folder is not on PATH. Add this to your shell's profile: {line}", "warn")
    return DONE


# Doctor ###########################################################################################


def check_client() -> Iterator[tuple[str, str, str]]:
    try:
        program = CLAUDE.executable()
    except OrcError as error:
        yield "bad", "Claude Code", str(error)
        return
    status, version, errors = program_answer(program, "--version")
    if status:
        yield "bad", "Claude Code", f"{program} does not run ({errors or version}). Reinstall it."
        return
    try:
        refuse_old_client(version)
    except OrcError as error:
        yield "bad", "Claude Code", str(error)
        return  # it might take `auth status` for a prompt
    yield "ok", "Claude Code", f"{version} at {program}"
    status, answer, _ = program_answer(program, "auth", "status")
    method = member(parse_record(answer.encode()), "authMethod", str)
    if status:
        yield "bad", "Sign-in", "not signed in. Run `claude auth login`, or set ANTHROPIC_API_KEY."
    else:
        yield "ok", "Sign-in", f"signed in ({method})" if method else "signed in"


def check_machine() -> Iterator[tuple[str, str, str]]:
    import importlib.util

    yield "ok", "orc", f"{__version__} at {SCRIPT}, on Python {sys.version.split()[0]}"
    status, version, _ = program_answer("git", "--version")
    if status or tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 27):
        found = "not found" if status else version
        yield "warn", "git", f"{found}. Install git 2.27 or newer for checkpoints and worktrees."
    else:
        yield "ok", "git", version
    if not importlib.util.find_spec("_curses"):
        yield "warn", "curses", "missing, so the selector is a plain list. Install Python's curses."


def check_other_agents(rows: list[Session]) -> Iterator[tuple[str, str, str]]:
    for agent in (each for each in AGENTS.values() if each is not CLAUDE):
        own = [row for row in rows if row.agent == agent.name]
        stuck = sum("repair" in row.remedies for row in own)
        unchecked = [row.warning for row in own if row.warning]
        found = f"{count(len(own), 'session')} in {agent.root()}"
        if stuck:
            yield "warn", agent.label, f"{found}, {stuck} stuck. Run opencode_repair.py."
        elif unchecked:
            yield "warn", agent.label, f"{found}. {unchecked[0]}"
        elif own and not find_program(agent.program()):
            yield "warn", agent.label, f"{found}, but `{agent.name}` is not on PATH."
        elif own:
            yield "ok", agent.label, found


def check_stores() -> Iterator[tuple[str, str, str]]:
    survey = look_around(True)
    rows = survey.rows()
    found = count(sum(each.ref.agent == "claude" for each in survey.conversations), "conversation")
    advice = "" if rows else ". If they are elsewhere, set CLAUDE_CONFIG_DIR."
    yield "ok", "Conversations", f"{found} in {CLAUDE.home()}{advice}"
    period = f"Claude deletes them after {survey.cleanup_days('claude'):g} days"
    expiring = sum(bool(row.warning) for row in rows if row.kind == "conversation")
    if expiring:
        advice = f"Run `{orc_line('keep', '--all')}`, or raise cleanupPeriodDays in settings.json."
        yield "warn", "Clean-up", f"{period}; {expiring} within a week. {advice}"
    else:
        yield "ok", "Clean-up", f"{period} (cleanupPeriodDays)"
    yield from check_other_agents(rows)
    for label, folder, what in (
        ("Tasks", survey.store.folder, count(len(survey.store.names()), "task")),
        ("Kept", data_folder(), count(len(survey.kept), "conversation")),
        ("Cache", survey.index.folder, byte_size(folder_size(survey.index.folder))),
    ):
        existing = folder
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if os.access(existing, os.W_OK):
            yield "ok", label, f"{what} in {folder}"
        else:
            yield "warn", label, f"{existing} is not writable. Check its owner and permissions."
    invalid = sum("remove" in row.remedies and "repair" not in row.remedies for row in rows)
    if invalid:
        advice = f"Recover or remove them: {orc_line('continue', '--all', '--select')}"
        yield "warn", "Stale", f"{count(invalid, 'session')} cannot be resumed. {advice}"
    yield from (("warn", "Unreadable", note) for note in dict.fromkeys(survey.notes))


def command_doctor() -> int:
    styles = []
    for check in (check_machine, check_client, check_stores):
        for style, label, text in check():
            styles.append(style)
            mark = paint({"ok": "✓", "warn": "⚠", "bad": "✗"}[style], style)
            write_line(f"{mark} {label:14} {one_line(text)}")
    return FAILED if "bad" in styles else DONE


# Command line #####################################################################################

Argument = tuple[tuple[str, ...], Json]


# Each shell passes the words so far to `orc _complete`, which prints what may come next.
COMPLETION_SCRIPTS = {
    "bash": """_orc() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        COMPREPLY+=("$(printf %q "$word")")
    done < <(ORC _complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _orc orc orc.py""",
    "zsh": """#compdef orc orc.py
_orc() {
    local -a found
    found=(${(f)"$(ORC _complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -U -- $found; else _files; fi
}
if [[ $funcstack[1] == _orc ]]; then
    _orc "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
    compdef _orc orc orc.py
fi""",
    "fish": """function __orc_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -e words[1]
    set -l found (ORC _complete $words "$current" 2>/dev/null)
    if set -q found[1]; printf '%s\\n' $found; else; __fish_complete_path "$current"; end
end
complete -c orc -f -a '(__orc_complete)'
complete -c orc.py -f -a '(__orc_complete)'""",
}


def command_completion(shell: str) -> int:
    print(COMPLETION_SCRIPTS[shell].replace("ORC", orc_line()))
    return DONE


class Command(NamedTuple):
    run: Callable[..., int]  # it takes its arguments by name
    help: str
    arguments: Sequence[Argument] = ()
    exclusive: Sequence[str] = ()  # flags of which only one may be given


def option(names: str, text: str, value: str = "", **more: Any) -> Argument:
    """A switch, or with `value` (its name in the help) an option or a positional argument."""
    kind = {"metavar": value} if value else {"action": "store_true"}
    return tuple(names.split()), {"help": text, **kind, **more}


def checked(check: Callable[[Any], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        import argparse

        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"should be {error}") from None

    return convert


TASK = option("name", "a task: TASK-001, task-1 or 1", "ID")
TASKS = option("names", "tasks: TASK-001, task-1 or 1", "ID", nargs="+")
SESSION = option("name", "a task, or a conversation's id or unique prefix", "ID")
QUERY = option("query", "words of the title, folder or branch", "QUERY", nargs="*")
ALL = option("--all", "every project, not only this one", dest="everywhere")
AS_JSON = option("--json", "print JSON", dest="as_json")
FILTER = (
    option("--agent", f"only this agent's: {', '.join(AGENTS)}", "NAME"),
    option("--since", "last used since then: 2d, 3h, yesterday or a date", "WHEN"),
    option("--until", "last used until then", "WHEN"),
)
LIMIT = option("--limit", "at most this many rows", "N", type=checked(as_count))
DETACH = option("--detach", "run in the background")
ACCEPT = option("--accept", "accept commands that reached the task from elsewhere")
DRY_RUN = option("--dry-run", "say what would change, and change nothing")
ALLOW = option("--allow", "tools to permit, such as 'Bash(npm test:*)'", "TOOLS", action="append")
BUDGET = option("--budget", "stop once this much is spent", "USD", type=checked(as_positive_amount))

COMMANDS = {
    "status": Command(
        command_status,
        "show who needs you, in all projects",
        [
            AS_JSON,
            option("--short", "one line, for a prompt or a status bar"),
            option("--watch", "redraw in place; Enter jumps"),
        ],
        exclusive=("--json", "--short"),
    ),
    "jump": Command(
        command_jump,
        "go to the terminal of the conversation that has waited longest",
        [option("name", "this one instead", "ID", nargs="?")],
    ),
    "reopen": Command(
        command_reopen,
        "bring back what was open before a reboot or a crash",
        [option("--print", "only print the commands", dest="printing"), AS_JSON],
        exclusive=("--print", "--json"),
    ),
    "continue": Command(
        command_continue,
        "pick a session and resume it; arguments after -- go to its client",
        [
            QUERY,
            ALL,
            *FILTER,
            option("--session", "this session, by id or unique prefix, in any project", "ID"),
            option("--continue-worktree", "this worktree's newest session", "NAME"),
            option("--select", "show the selector even for one valid session"),
            option("--non-interactive", "never ask; fail if the choice is not clear"),
            option("--with", "go on in a copy for another agent", "AGENT", dest="other"),
            option("--print", "print the command instead of running it", dest="printing"),
        ],
        exclusive=("--session", "--continue-worktree"),
    ),
    "list": Command(
        command_list,
        "list sessions, newest activity first",
        [
            QUERY,
            ALL,
            *FILTER,
            option("--hidden", "also the rows that were removed"),
            LIMIT,
            AS_JSON,
        ],
    ),
    "search": Command(
        command_search,
        "find a conversation by what was said",
        [
            option("phrases", "each must occur; quote a phrase", "TEXT", nargs="+"),
            ALL,
            *FILTER,
            option("--deep", "also thinking, tool calls, tool output and subagents"),
            option("--fuzzy", "with --json: the closest matches, if none is exact"),
            LIMIT,
            AS_JSON,
        ],
    ),
    "keep": Command(
        command_keep,
        "protect conversations from Claude's clean-up, or list the kept ones",
        [
            option("names", "conversations, by id or unique prefix", "ID", nargs="*"),
            option("--all", "every conversation of every project", dest="everything"),
            option("--forget", "stop keeping them"),
        ],
    ),
    "log": Command(
        command_log,
        "read a task's log or any conversation",
        [
            SESSION,
            option("-f --follow", "go on printing as it grows"),
            option("--markdown", "as Markdown, with edits, and with keys and tokens masked"),
            option("--raw", "with --markdown: mask nothing"),
            AS_JSON,
        ],
        exclusive=("--markdown", "--json"),
    ),
    "check": Command(
        command_check,
        "say whether conversations would load whole",
        [option("names", "default: this project's", "ID", nargs="*"), ALL, AS_JSON],
    ),
    "repair": Command(
        command_repair,
        "mend a damaged conversation, after a backup",
        [
            SESSION,
            option("--force", "also where two writers cannot be told from a rewind"),
            DRY_RUN,
            AS_JSON,
        ],
    ),
    "export": Command(
        command_export,
        "put a conversation, its task and its work in one archive",
        [SESSION, option("-o --output", "the archive; - is stdout", "FILE")],
    ),
    "import": Command(
        command_import,
        "take an archive in, with its work in a new worktree",
        [
            option("file", "the archive; - is stdin", "FILE"),
            option("--dir", "a clone of the project (default: here)", "DIR", dest="directory"),
            AS_JSON,
        ],
    ),
    "new": Command(
        command_new,
        "create a task and print its id",
        [
            option("title", "what Claude is to do; - reads it from stdin", "TITLE"),
            option(
                "--spec", "files that describe it; after TITLE", "FILE", nargs="+", action="extend"
            ),
            option("--weight", "trivial, small (default), medium or large", "W"),
            option("--dir", "the folder to work in (default: this one)", "DIR", dest="directory"),
            option("--model", "Claude's model", "M"),
            option("--permission-mode", "Claude's mode (default: acceptEdits)", "M"),
            ALLOW,
            option("--max-iterations", "for each phase (default: 30)", "N"),
            BUDGET,
            option("--worktree", "work in a git worktree of its own"),
            option("--no-worktree", "not, though `git config orc.worktree` says so"),
            option("--setup", "a command to run in its folder before the first turn", "CMD"),
            option("--verify", "a command that has to pass before it is completed", "CMD"),
            option("--notify", "a command to run when it completes, blocks or fails", "CMD"),
            option("--run", "start it now"),
            option("--queue", "add it to the queue"),
        ],
        exclusive=("--run", "--queue"),
    ),
    "run": Command(
        command_run,
        "run a task",
        [
            TASK,
            DETACH,
            ACCEPT,
            option("--no-worktree", "run in its folder, though it asked for a worktree"),
        ],
    ),
    "pause": Command(
        command_pause,
        "pause a task once its running tool is done",
        [
            TASK,
            option(
                "--timeout",
                "stop it hard after this long (default: 60)",
                "SECONDS",
                type=checked(as_amount),
                default=PAUSE_SECONDS,
            ),
        ],
    ),
    "resume": Command(
        command_resume,
        "continue a task's own conversation",
        [
            TASK,
            option("--force", "take it over from a running orc"),
            option("--message", "an answer, or a follow-up", "TEXT"),
            ALLOW,
            BUDGET,
            DETACH,
            ACCEPT,
        ],
    ),
    "attach": Command(command_attach, "pause a task and talk to its Claude yourself", [TASK]),
    "show": Command(
        command_show, "show a task, its checkpoints and what to do next", [TASK, AS_JSON]
    ),
    "session": Command(
        command_session,
        "show, copy or open a task's conversation",
        [
            TASK,
            option("--copy", "copy its id"),
            option("--open", "open it in Claude", dest="opening"),
            AS_JSON,
        ],
        exclusive=("--copy", "--open", "--json"),
    ),
    "diff": Command(
        command_diff,
        "show all that a task changed",
        [
            TASK,
            option("paths", "only these", "PATH", nargs="*"),
            option("--stat", "only a summary"),
        ],
    ),
    "merge": Command(
        command_merge,
        "merge tasks' worktrees into the branches that they began on",
        [
            TASKS,
            option("-m --message", "the commit's message", "MESSAGE"),
            option("--no-verify", "skip the repository's commit hooks"),
        ],
    ),
    "rewind": Command(
        command_rewind,
        "put a task and its files back to a checkpoint",
        [
            TASK,
            option(
                "checkpoint", "its number (default: the last that differs)", "CHECKPOINT", nargs="?"
            ),
            DRY_RUN,
        ],
    ),
    "rm": Command(
        command_rm,
        "remove tasks and their worktrees",
        [TASKS, option("--force", "even with unmerged work, or ignored files too large to save")],
    ),
    "clean": Command(
        command_clean,
        "remove the worktrees of merged tasks",
        [DRY_RUN, option("--force", "even with ignored files too large to save")],
    ),
    "undo": Command(
        command_undo,
        "take back the latest rm, clean, rewind, merge or repair",
        [
            option("name", "only this task's, or this conversation's repair", "ID", nargs="?"),
            option("--list", "show what can be undone", dest="listing"),
            DRY_RUN,
        ],
    ),
    "queue": Command(command_queue, "show the queue", [AS_JSON]),
    "queue add": Command(command_queue_add, "add tasks to the queue", [TASKS]),
    "queue remove": Command(command_queue_remove, "take tasks out of the queue", [TASKS]),
    "queue run": Command(
        command_queue_run,
        "work until the queue is empty",
        [
            DETACH,
            option(
                "--parallel",
                "tasks at a time (default: 2)",
                "N",
                type=checked(as_positive),
                default=2,
            ),
            option(
                "--slice",
                "suspend a task after this long if others wait",
                "MINUTES",
                dest="minutes",
                type=checked(as_positive_amount),
            ),
        ],
    ),
    "serve": Command(
        command_serve,
        "serve the web page, and dispatch the queue",
        [
            option(
                "--port",
                "default: ORC_PORT, else 8080 or the next free one",
                "PORT",
                type=checked(as_port),
            ),
            option("--open", "open it in a browser", dest="opening"),
            option("--stop", "stop this project's server"),
        ],
    ),
    "install": Command(
        command_install,
        "put orc and opencode-repair on the PATH, or upgrade them",
        [
            option("--to", "the folder (default: ~/.local/bin)", "DIR", default="~/.local/bin"),
            option("--remove", "take them away again"),
        ],
    ),
    "doctor": Command(command_doctor, "check the client, git and the stores"),
    "completion": Command(
        command_completion,
        "print a completion script",
        [option("shell", "bash, zsh or fish", "SHELL", choices=tuple(COMPLETION_SCRIPTS))],
    ),
}


def overview() -> str:
    lines = [f"  {name:14}{command.help}" for name, command in COMMANDS.items()]
    head = "usage: orc COMMAND [OPTIONS]\n\nFind, check and resume coding agents' conversations."
    tail = "Each command has --help. `orc --version` prints the version."
    return "\n".join([head, "", *lines, "", tail])


def split_command(words: list[str]) -> tuple[str, list[str]]:
    length = 2 if " ".join(words[:2]) in COMMANDS else 1
    return " ".join(words[:length]), words[length:]


def build_parser(name: str) -> "argparse.ArgumentParser":
    import argparse

    command = COMMANDS[name]
    formatter = functools.partial(argparse.HelpFormatter, width=min(terminal_size()[1], 100) - 2)
    related = [other for other in COMMANDS if other.startswith(f"{name} ")]
    parser = argparse.ArgumentParser(
        f"orc {name}",
        description=command.help,
        epilog=f"See also: {', '.join(related)}" if related else None,
        formatter_class=formatter,
        allow_abbrev=False,
    )
    group = parser.add_mutually_exclusive_group() if command.exclusive else parser
    for names, details in command.arguments:
        (group if names[0] in command.exclusive else parser).add_argument(*names, **details)
    return parser


def completions(words: list[str]) -> list[str]:
    """What may stand in the place of the last word."""
    *before, current = words or [""]
    name, rest = split_command(before)
    flag = rest[-1] if rest else ""
    arguments = COMMANDS[name].arguments if name in COMMANDS else ()
    fixed = {
        "--weight": PHASES,
        "--permission-mode": PERMISSION_MODES,
        "--agent": AGENTS,
        "--with": AGENTS,
    }
    found: Iterable[str] = ()
    if not before:
        found = [*(name for name in COMMANDS if " " not in name), "--help", "--version"]
    elif flag in fixed:
        found = fixed[flag]
    elif flag == "--continue-worktree":
        found = filter(None, (row.worktree for row in look_around(False).rows(slow=False)))
    elif current.startswith("-"):
        found = ["--help", *(each for names, _ in arguments for each in names)]
    elif flag != "--session" and any(flag in names and "metavar" in d for names, d in arguments):
        found = ()
    elif name in ("continue", "log", "keep", "check", "repair", "export", "jump"):
        rows = look_around(False).rows()
        found = [row.id for row in rows if name != "keep" or row.kind == "conversation"]
    elif TASK in arguments or TASKS in arguments:
        found = Store.around(working_folder()).names()
    elif not rest:
        found = [other.split()[1] for other in COMMANDS if other.startswith(f"{name} ")]
        found += COMPLETION_SCRIPTS if name == "completion" else ()
    fitting = (word for word in found if word.lower().startswith(current.lower()))
    return [word for word in dict.fromkeys(fitting) if word.isprintable()]


def unknown_command(name: str) -> OrcError:
    import difflib

    problem = f"unknown command `{name}`." if name else "give a command."
    for close in difflib.get_close_matches(name, COMMANDS, 1):
        problem += f" Did you mean `{close}`?"
    return OrcError(f"{problem}\n\n{overview()}", "usage")


def dispatch(words: list[str]) -> int:
    name, rest = split_command(words)
    if name in ("-h", "--help", "help"):
        if split_command(rest)[0] in COMMANDS:
            return dispatch([*rest, "--help"])
        print(overview())
        return DONE
    if name in ("-V", "--version"):
        print(f"orc {__version__}")
        return DONE
    if words == ["status", "--short"]:  # a prompt runs this, and argparse would be much of its time
        return command_status(short=True)
    if not words and sys.stdout.isatty():
        status = command_status()
        say(f"For every command: {orc_line('--help')}", "dim")
        return status
    # These are how orc calls itself, and are no part of its interface.
    if name == "_complete":
        sys.stdout.writelines(f"{word}\n" for word in completions(rest))
        return DONE
    if name == "_search" and len(rest) == 1:
        print(answer_search(rest[0]))
        return DONE
    if name == "_runner" and len(rest) == 3:
        return run_detached(*rest)
    if name == "_notify" and len(rest) == 2:
        send_notification(Store(rest[0]), Store(rest[0]).load(rest[1]))
        return DONE
    if name == "_server" and len(rest) == 1:
        serve(Store(rest[0]), None, lambda link, ours: None, dispatch=False)
        return DONE
    if name not in COMMANDS:
        raise unknown_command(name)
    extra: list[str] = []
    if name in ("continue", "diff") and "--" in rest[1 if name == "diff" else 0 :]:
        rest, extra = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    parser = build_parser(name)
    args, left_over = parser.parse_known_args(rest)
    if left_over:  # words on both sides of a flag, or a mistake; this way takes longer
        args = parser.parse_args(rest) if "--" in rest else parser.parse_intermixed_args(rest)
    given = vars(args)
    if "agent" in given:
        given["only"] = as_filter(*map(given.pop, Filter._fields))
    if name == "continue":
        given["extra"] = extra
    elif extra:
        given["paths"] += extra
    return COMMANDS[name].run(**given)


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Run one command, given its words without the program's name. Returns the exit status."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed; and the next file opened would take its number
            setattr(sys, name, open(os.devnull, mode))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    gc.set_threshold(100_000)  # rows hold no cycles, and looking for them slows a listing
    try:
        status = dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except SystemExit as leaving:  # argparse's
        return leaving.code if isinstance(leaving.code, int) else FAILED
    except KeyboardInterrupt:
        return CANCELLED
    except BrokenPipeError:
        for descriptor in (1, 2):  # or the flush at exit would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return DONE
    except (OSError, OrcError) as error:
        with contextlib.suppress(OSError):
            notice(f"orc: {explain(error)}")
        return {"usage": BAD_USAGE, "cancelled": CANCELLED}.get(getattr(error, "kind", ""), FAILED)


if __name__ == "__main__":
    exit_status = main()
    gc.freeze()  # spares the collection on the way out
    sys.exit(exit_status)
